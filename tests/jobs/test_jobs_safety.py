"""Jobs keep credentials out of their manifests, keep their results, and restart as JobSet's source has it."""

import base64
import json
import random
import re
import sys

import pytest
import yaml
from api_server import GROUP, RUNTIMES, ApiServer, load_documents
from jobs_harness import AWKWARD, ROOT, TOKEN, run

pytest_plugins = ["jobs_harness"]
pytestmark = pytest.mark.usefixtures("isolated")

SHIPPED = [runtime for file in sorted((ROOT / "deploy/runtimes").glob("*.yaml")) for runtime in load_documents(file)]
SUBMIT = ["graft", "job", "submit"]
PRINT_ARGUMENTS = ["python", "-c", "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFT_JOBS", str(tmp_path / "jobs"))
    return tmp_path / "jobs"


def with_credentials(seed):
    """Random values, and the variables and arguments that carry them."""
    rng = random.Random(seed)
    values = []

    def value(prefix=""):
        values.append(prefix + "".join(rng.choices("abcdefghijkLMNOPQ0123456789", k=34)))
        return values[-1]

    names = ["DB_PASS", "GITHUB_PAT", "HF_TOKEN_READ", "COLOUR", "x"]
    variables = {name: value() for name in names} | {"EMPTY": "", "AWKWARD": AWKWARD}
    arguments = ["--hf-token", value(), f"--apiKey={value()}", f"metric_logger.api_key={value()}", value("hf_")]
    arguments += ["--data", f"https://host.invalid/a?sig={value()}&se=1", f"postgres://me:{value()}@host.invalid/a"]
    arguments += [f"train --db-pass {value()} {AWKWARD}", f"f(**{{'token': '{value()}'}})", f"-c{variables['x']}"]
    arguments += ["--password", value() + "==", "-H", f"Authorization: Bearer {value()}"]
    return values, variables, [*arguments, "--pad-token", "<pad>", "--max-tokens", "8"]


def test_credentials_reach_a_local_job_and_none_of_its_records(folder):
    values, variables, arguments = with_credentials(0)
    words = ["--name", "a", "--framework", "jax", "--env", *(f"{name}={value}" for name, value in variables.items())]
    manifest = run(*SUBMIT, *words, "--dry-run", "--", *PRINT_ARGUMENTS, *arguments)
    assert yaml.safe_load(manifest)["spec"]["trainer"]["command"][-4:] == arguments[-4:]
    run(*SUBMIT, *words, "--", sys.executable, *PRINT_ARGUMENTS[1:], *arguments)
    run("graft", "job", "wait", "a")
    assert not [value for value in values if value in manifest + (folder / "a/job.json").read_text()]
    given, environment = json.loads((folder / "a/node-0.log").read_text())
    assert given == arguments and variables.items() <= environment.items()


def test_delete_keeps_a_result_until_it_is_forced_or_moved(folder, tmp_path):
    def submit(name, script):
        words = ["--name", name, "--framework", "graft", "--no-launcher", "--env", "OUT=/workspace/output"]
        run(*SUBMIT, *words, "--", "sh", "-c", f'mkdir -p "$OUT/checkpoint-1"; cd "$OUT"; {script}')
        run("graft", "job", "wait", name, "--status", "Complete", "Failed")
        return folder / name / "workspace/output"

    for name, script in [("done", "touch metrics.jsonl"), ("failed", "touch checkpoint-1/a.safetensors; exit 1")]:
        output = submit(name, script)
        refusal = run("graft", "job", "delete", name, status=2)
        assert str(output) in refusal and "--force" in refusal and any(path.is_file() for path in output.rglob("*"))
    run("graft", "job", "delete", "failed", "--force")
    (folder / "done/workspace/output").rename(tmp_path / "kept")
    run("graft", "job", "delete", "done")
    submit("no-step", "touch run.yaml metrics.jsonl; exit 1")
    run("graft", "job", "delete", "no-step")
    assert not list(folder.iterdir())


def test_a_run_in_the_jobs_own_volume_resumes(folder):
    def resumes(*words):
        manifest = yaml.safe_load(run(*SUBMIT, "--dry-run", "--", "graft", *words))
        return manifest["spec"]["trainer"]["command"].count("--resume")

    assert resumes("train", "--output", "/workspace/output") == resumes("pretrain", "--output=/workspace/output/a") == 1
    assert resumes("train", "--resume", "--output", "/workspace/output") == 1
    assert resumes("train", "--output", "/workspace/../mine") == resumes("export", "--output", "/workspace/output") == 0


def test_a_pod_that_has_a_gpu_does_not_train_on_the_cpu_unasked(tiny, rows_file, tmp_path, monkeypatch):
    if "CPU only" not in run("graft", "generate", "--model", tiny("llama"), "--device", "cuda", status=2):
        pytest.skip("this build can use a GPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pod = {"NVIDIA_VISIBLE_DEVICES": "GPU-0123", "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    train = ["graft", "train", "--model", tiny("llama"), "--data", rows_file, "--max-steps", 1, "--threads", 1]
    train += ["--output", tmp_path / "run"]
    assert "CUDA=1" in run(*train, status=2, **pod) and not (tmp_path / "run/metrics.jsonl").exists()
    run(*train, "--device", "cpu", **pod)


@pytest.mark.parametrize(
    ("name", "parameters"), [("llama3.2-1b", 1.24e9), ("llama3.2-3b", 3.22e9), ("qwen2.5-1.5b", 1.55e9)]
)
def test_the_volume_holds_four_epochs_of_full_tuning(name, parameters):
    (runtime,) = (each for each in SHIPPED if each["metadata"]["name"] == f"torchtune-{name}")
    (claim,) = runtime["spec"]["template"]["spec"]["volumeClaimPolicies"][0]["templates"]
    size = int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi")) << 30
    model, checkpoint, epoch = 2, 12, 4  # Bytes a parameter.
    assert size * 0.95 > parameters * (model + 2 * checkpoint + 4 * epoch)  # A file system keeps some for itself.


@pytest.fixture(scope="module")
def api(cluster_programs, shared_data, tmp_path_factory):
    with ApiServer(cluster_programs, tmp_path_factory.mktemp("cluster"), shared_data / "kubeflow-crds") as server:
        for runtime in SHIPPED:
            server("POST", RUNTIMES, runtime)
        yield server


@pytest.fixture
def cluster(api, tmp_path, monkeypatch):
    """The paths of a namespace of its own, which `graft job` then uses."""
    name = f"n{len(api('GET', '/api/v1/namespaces')['items'])}"
    api("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    monkeypatch.setenv("KUBECONFIG", api.write_kubeconfig(tmp_path / "kubeconfig", name))
    return f"/api/v1/namespaces/{name}", f"{GROUP}/namespaces/{name}"


@pytest.mark.parametrize("name", [runtime["metadata"]["name"] for runtime in SHIPPED])
def test_the_jobs_that_jobset_makes_are_valid_and_restart_together(api, name):
    """The CRD checks only the shape of a Job's template, so each is also given to the API server as a Job."""
    jobset = api("GET", f"{RUNTIMES}/{name}")["spec"]["template"]["spec"]
    policy = jobset["failurePolicy"]
    assert policy["maxRestarts"] > 0 and policy["restartStrategy"] == "BlockingRecreate"
    (rule,) = policy["rules"]
    assert (rule["action"], rule["onJobFailureReasons"]) == ("FailJobSet", ["PodFailurePolicy"])
    assert re.fullmatch("[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?", rule["name"])  # JobSet's webhook asks for this.
    for part in jobset["replicatedJobs"]:
        spec = part["template"]["spec"] | {"completionMode": "Indexed", "completions": 1}
        claim = {"name": "initializer", "persistentVolumeClaim": {"claimName": "initializer-a"}}
        spec["template"]["spec"].setdefault("volumes", []).append(claim)
        job = {"metadata": {"name": f"{name.replace('.', '')}-{part['name']}"}, "spec": spec}
        stored = api("POST", "/apis/batch/v1/namespaces/default/jobs", job)["spec"]
        pod = stored["template"]["spec"]
        assert (stored["backoffLimit"], pod["restartPolicy"]) == (0, "Never")
        (on_exit,) = stored["podFailurePolicy"]["rules"]
        assert (on_exit["action"], on_exit["onExitCodes"]["values"]) == ("FailJob", [2])
        if part["name"] == "node":
            (mount,) = (each for each in pod["containers"][0]["volumeMounts"] if each["mountPath"] == "/dev/shm")
            assert {"name": mount["name"], "emptyDir": {"medium": "Memory"}} in pod["volumes"]
        elif "ReadWriteMany" in json.dumps(jobset["volumeClaimPolicies"]):
            assert pod["initContainers"][0]["securityContext"]["runAsUser"] == 0


def test_on_a_cluster_credentials_are_only_in_the_secret(api, cluster):
    core, group = cluster
    values, variables, arguments = with_credentials(1)
    words = ["--framework", "graft", "--no-launcher", "--dataset-uri", "hf://a/b", "--secret", "EXAMPLE_TOKEN"]
    words += ["--env", *(f"{name}={value}" for name, value in variables.items())]
    job = api("GET", f"{group}/trainjobs/{run(*SUBMIT, *words, '--', 'work', *arguments).strip()}")
    assert not [value for value in [*values, TOKEN] if value in json.dumps(job)]

    (secret,) = api("GET", f"{core}/secrets")["items"]
    trainer = job["spec"]["trainer"]
    keys = {variable["name"]: variable["valueFrom"]["secretKeyRef"]["key"] for variable in trainer["env"]}
    environment = {name: base64.b64decode(secret["data"][key]).decode() for name, key in keys.items()}

    def expand(word):  # As the kubelet does.
        return re.sub(r"\$\$|\$\((\w+)\)", lambda found: environment.get(found[1], "$"), word)

    assert variables.items() <= environment.items() and list(map(expand, trainer["command"])) == ["work", *arguments]


def test_on_a_cluster_delete_keeps_the_volume_of_a_job_that_has_trained(api, cluster):
    core, group = cluster

    def submit(name, output, condition=None):
        run(*SUBMIT, "--name", name, "--", "graft", "train", "--output", output)
        if condition:
            entry = {"type": condition, "status": "True", "reason": "Test", "message": ""}
            entry["lastTransitionTime"] = "2026-01-01T00:00:00Z"
            api("PATCH", f"{group}/trainjobs/{name}/status", {"status": {"conditions": [entry]}})
        return name

    labels = {"jobset.sigs.k8s.io/jobset-name": "failed", "jobset.sigs.k8s.io/replicatedjob-name": "node"}
    pod = {"metadata": {"name": "a", "labels": labels}, "spec": {"containers": [{"name": "node", "image": "x"}]}}
    api("POST", f"{core}/pods", pod)
    api("PATCH", f"{core}/pods/a/status", {"status": {"phase": "Failed"}})
    for name in (submit("done", "/workspace/output", "Complete"), submit("failed", "relative", "Failed")):
        assert f"PersistentVolumeClaim initializer-{name}" in run("graft", "job", "delete", name, status=2)
        run("graft", "job", "delete", name, "--force")
    for name in (submit("waiting", "/workspace/output"), submit("elsewhere", "/mnt/mine", "Complete")):
        run("graft", "job", "delete", name)
    assert not api("GET", f"{group}/trainjobs")["items"]


def test_a_namespaces_runtimes_outlast_kubeflows_helm_chart(api, cluster, cluster_programs):
    """The chart's installer applies and labels its own runtimes, and deletes others that have its label."""
    _, group = cluster
    name, label = "torchtune-llama3.2-3b", "trainer.kubeflow.org/managed-by"
    (runtime,) = (each for each in SHIPPED if each["metadata"]["name"] == name)
    assert runtime["metadata"]["labels"][label] != "runtimes-installer"
    api("PATCH", f"{RUNTIMES}/{name}", {"metadata": {"labels": {label: "runtimes-installer"}}})
    api("POST", f"{group}/trainingruntimes", runtime | {"kind": "TrainingRuntime"})
    script = f"from kubeflow.trainer import TrainerClient; TrainerClient().train({name!r})"
    run(cluster_programs / "python", "-c", script)
    run(*SUBMIT, "--runtime", name)
    assert [job["spec"]["runtimeRef"]["kind"] for job in api("GET", f"{group}/trainjobs")["items"]] == [
        "TrainingRuntime"
    ] * 2
