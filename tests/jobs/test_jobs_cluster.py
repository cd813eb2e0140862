"""The runtimes, the unmodified Kubeflow SDK and our client, against a real kube-apiserver."""

import base64
import copy
import json
import sys
import threading
import time
import uuid

import controller
import pytest
import yaml
from api_server import GROUP, RUNTIMES, ApiServer, load_documents
from jobs_harness import AWKWARD, QLORA, ROOT, ROWS, TOKEN, check_tuned, example, run
from mock_hub import Handler, Server, tls_context
from workers import torch_worker

from graft import trainer as t
from graft.trainer import options

pytest_plugins = ["jobs_harness"]
pytestmark = pytest.mark.usefixtures("isolated")

SHIPPED = ["graft-distributed", "torchtune-llama3.2-1b", "torchtune-llama3.2-3b", "torchtune-qwen2.5-1.5b"]


@pytest.fixture(scope="module")
def api(cluster_programs, shared_data, tmp_path_factory):
    with ApiServer(cluster_programs, tmp_path_factory.mktemp("cluster"), shared_data / "kubeflow-crds") as server:
        for file in [*(ROOT / "deploy/runtimes").glob("*.yaml"), ROOT / "src/jobs/local/frameworks.yaml"]:
            for runtime in load_documents(file):
                server("POST", RUNTIMES, runtime)
        yield server


class Space:
    """A namespace, and a kubeconfig for it."""

    def __init__(self, api):
        self.api, self.name = api, f"n{uuid.uuid4().hex[:8]}"
        api("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        self.core, self.group = f"/api/v1/namespaces/{self.name}", f"{GROUP}/namespaces/{self.name}"
        self.kubeconfig = api.write_kubeconfig(api.folder / self.name, self.name)
        self.client = t.TrainerClient(t.KubernetesBackendConfig(config_file=self.kubeconfig))

    def client_with(self, user=None, **cluster):
        path = self.api.write_kubeconfig(self.api.folder / uuid.uuid4().hex, self.name, user, **cluster)
        return t.TrainerClient(t.KubernetesBackendConfig(config_file=path))

    def jobs(self):
        return {job["metadata"]["name"]: job for job in self.api("GET", f"{self.group}/trainjobs")["items"]}

    def secrets(self):
        return self.api("GET", f"{self.core}/secrets")["items"]

    def run_examples(self, python, package):
        """Returns the stored jobs, the QLoRA example's under "qlora"."""
        script = example("qlora_example.py", package) + example("other_examples.py", package)
        name = run(python, "-c", script, KUBECONFIG=self.kubeconfig).strip()
        return {"qlora" if each == name else each: job for each, job in self.jobs().items()}

    def add_pod(self, job, part, index, phase, suffix="m", **spec):
        labels = {"jobset.sigs.k8s.io/jobset-name": job, "jobset.sigs.k8s.io/replicatedjob-name": part}
        labels["batch.kubernetes.io/job-completion-index"] = str(index)
        container = {"name": "node" if part == "launcher" else part, "image": "x", "resources": {"limits": {"cpu": 2}}}
        name = f"{job}-{part}-0-{index}-{suffix}"
        pod = {"metadata": {"name": name, "labels": labels}, "spec": {"containers": [container], **spec}}
        self.api("POST", f"{self.core}/pods", pod)
        self.api("PATCH", f"{self.core}/pods/{name}/status", {"status": {"phase": phase}})
        return name

    def set_condition(self, job, kind, status="True"):
        condition = {"type": kind, "status": status, "reason": "Test", "message": "as set"}
        condition["lastTransitionTime"] = "2026-01-01T00:00:00Z"
        self.api("PATCH", f"{self.group}/trainjobs/{job}/status", {"status": {"conditions": [condition]}})


@pytest.fixture
def space(api):
    return Space(api)


@pytest.fixture(scope="module")
def sdk_jobs(api, cluster_programs):
    return Space(api).run_examples(cluster_programs / "python", "kubeflow")


def test_validation_is_strict(api):
    (runtime,) = load_documents(ROOT / "deploy/runtimes/graft.yaml")
    controller.container(runtime, "node")["comand"] = []
    with pytest.raises(AssertionError, match="unknown field.*comand"):
        api("POST", RUNTIMES, runtime)


@pytest.mark.parametrize(
    ("name", "recipe", "steps", "adapter"),
    [
        ("qlora", "lora_finetune_single_device", ROWS // 32, QLORA),
        ("dora", "lora_finetune_single_device", ROWS // 32, {"r": 8, "use_dora": True}),
        ("full", "full_finetune_single_device", 2 * (ROWS // 16), {}),
        ("two-processes", "lora_finetune_distributed", ROWS // 64, {"r": 64, "use_dora": False}),
    ],
)
def test_the_containers_of_a_job_from_the_sdk_train(
    api, sdk_jobs, example_model, tmp_path, name, recipe, steps, adapter
):
    job = sdk_jobs[name]
    runtime = api("GET", f"{RUNTIMES}/{job['spec']['runtimeRef']['name']}")
    containers = [controller.initializer(job, runtime, kind) for kind in ("dataset", "model")]
    for command, variables in [*containers, controller.node(job, runtime)]:
        run(*(word.replace("/workspace", str(tmp_path)) for word in command), **variables)
    assert recipe in command
    log = check_tuned(tmp_path / "output", example_model[0], steps, **adapter)
    if name == "full":
        assert sum(line["loss"] for line in log[steps // 2 :]) < sum(line["loss"] for line in log[: steps // 2])


def test_with_only_the_import_changed_the_jobs_are_the_same_but_for_their_secrets(space, sdk_jobs):
    ours = space.run_examples(sys.executable, "graft")
    assert TOKEN not in json.dumps(ours) and TOKEN in json.dumps(sdk_jobs)
    secrets = {secret["metadata"]["name"]: secret for secret in space.secrets()}

    def plain(job):
        spec = copy.deepcopy(job["spec"])
        for part in [spec["trainer"], *spec.get("initializer", {}).values()]:
            for variable in part.get("env", []):
                if reference := variable.pop("valueFrom", {}).get("secretKeyRef"):
                    secret = secrets[reference["name"]]
                    assert secret["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
                    variable["value"] = base64.b64decode(secret["data"][reference["key"]]).decode()
            part["env"] = {variable["name"]: variable["value"] for variable in part.get("env", [])}
        for amounts in spec["trainer"].get("resourcesPerNode", {}).values():
            amounts.update({name: str(amount) for name, amount in amounts.items()})
        return spec, job["metadata"].get("labels"), job["metadata"].get("annotations")

    assert {name: plain(job) for name, job in ours.items()} == {name: plain(job) for name, job in sdk_jobs.items()}


def test_each_trainer_finds_its_runtime_and_passes_validation(space):
    index = f"https://me:{TOKEN}@index.invalid/simple"
    config = t.RuntimeConfig(["a>=1"], {"HF_TOKEN": TOKEN, "A": AWKWARD}, t.PipConfig([index]), {"B": TOKEN})
    for kind in (t.TorchTrainer, t.MPITrainer, t.JAXTrainer, t.XGBoostTrainer):
        space.client.train(trainer=kind(torch_worker, {"rows": [1]}, num_nodes=2), runtime_config=config)
    keys = t.S3DatasetInitializer("s3://rows/a", access_key_id=TOKEN, secret_access_key=TOKEN)
    space.client.train(initializer=t.Initializer(keys), trainer=t.GraftTrainer(num_nodes=2, num_proc_per_node=8))
    expected = {f"{name}-distributed" for name in ("torch", "mpi", "jax", "xgboost", "graft")}
    assert {job.runtime.name for job in space.client.list_jobs()} == expected
    assert TOKEN not in json.dumps(space.jobs())
    assert sorted(len(secret["data"]) for secret in space.secrets()) == [2, 4, 4, 4, 4]


def test_a_dry_run_prints_what_would_be_stored_and_creates_nothing(space):
    words = ["--name", "first", "--secret", "EXAMPLE_TOKEN", "--env", "A=no", "B=1e3", "--resources", "gpu=1"]
    submit = ["graft", "job", "submit", "--kubeconfig", space.kubeconfig, *words]
    command = ["--", "graft", "train", "--add-tokens", AWKWARD, "0o7", "1_0", "on", "~", ""]
    printed = yaml.safe_load(run(*submit, "--dry-run", *command))
    assert not space.jobs() and not space.secrets()
    assert run(*submit, *command) == "first\n"
    stored = space.jobs()["first"]["spec"]["trainer"]
    for variable in stored["env"] + printed["spec"]["trainer"]["env"]:
        assert variable["valueFrom"]["secretKeyRef"].pop("name").startswith("first-")  # Its end is random.
    assert stored == printed["spec"]["trainer"]
    assert "already exists" in run(*submit, *command, status=2)
    assert "metadata.labels" in run(*submit, "--name", "second", "--labels", "a=b c", *command, status=2)
    assert len(space.jobs()) == len(space.secrets()) == 1


def test_a_namespace_hides_and_adds_runtimes_and_long_lists_are_whole(space):
    runtime = load_documents(ROOT / "src/jobs/local/frameworks.yaml")[0] | {"kind": "TrainingRuntime"}
    space.api("POST", f"{space.group}/trainingruntimes", runtime)
    name = space.client.train(trainer=t.TorchTrainer(command=["true"]))
    assert space.client.get_job(name).runtime.kind == t.RuntimeKind.TRAINING_RUNTIME

    runtime["metadata"]["name"] = "torch-large"
    space.api("POST", f"{space.group}/trainingruntimes", runtime)
    with pytest.raises(ValueError, match=r"several.*: torch-distributed \(torch\), torch-large \(torch\)$"):
        space.client.train(trainer=t.TorchTrainer(command=["true"]))
    space.api("DELETE", f"{space.group}/trainingruntimes/torch-distributed")
    assert [job.runtime.name for job in space.client.list_jobs()] == ["torch-distributed"]

    count = 260  # A page has 250.
    for index in range(count + 1):
        about = {"kind": "TrainJob", "name": name if index < count else "another", "namespace": space.name}
        event = {"metadata": {"name": f"e{index}"}, "involvedObject": about, "message": str(index)}
        event["firstTimestamp"] = f"2026-01-01T00:{index // 60:02}:{index % 60:02}Z"
        space.api("POST", f"{space.core}/events", event)
    assert [event.message for event in space.client.get_job_events(name)] == [str(index) for index in range(count)]


DESCRIBE = """
import dataclasses, json
from kubeflow.trainer import TrainerClient
def plain(value):
    if dataclasses.is_dataclass(value):
        added = ("message", "workspace", "command", "_RuntimeTrainer__command")
        return {name: plain(item) for name, item in vars(value).items() if name not in added}
    return sorted(map(plain, value), key=lambda item: item["name"]) if isinstance(value, list) else str(value)
client = TrainerClient()
print(json.dumps([plain(client.list_runtimes()), plain(client.list_jobs())]))
"""


def test_runtimes_jobs_and_steps_read_as_in_the_sdk(space, cluster_programs):
    def submit(name, kind=t.TorchTrainer):
        return space.client.train(trainer=kind(command=["true"], num_nodes=2), options=[options.Name(name)])

    space.add_pod(submit("running"), "node", 0, "Running")
    space.add_pod("running", "node", 1, "Succeeded")
    space.add_pod(submit("starting"), "node", 0, "Running")
    space.add_pod("starting", "node", 1, "Pending")
    space.add_pod("starting", "model-initializer", 0, "Succeeded")
    space.add_pod(submit("mpi", t.MPITrainer), "node", 0, "Running")
    space.add_pod("mpi", "launcher", 0, "Running")
    space.set_condition(submit("done"), "Complete")
    space.set_condition(submit("broken"), "Failed")

    theirs = run(cluster_programs / "python", "-c", DESCRIBE, KUBECONFIG=space.kubeconfig)
    ours = run(sys.executable, "-c", DESCRIBE.replace("kubeflow", "graft"), KUBECONFIG=space.kubeconfig)
    runtimes, jobs = json.loads(theirs)
    assert json.loads(ours) == [runtimes, jobs]
    assert set(SHIPPED) < {runtime["name"] for runtime in runtimes}
    assert [job["status"] for job in jobs] == ["Failed", "Complete", "Running", "Running", "Created"]

    space.set_condition("running", "Suspended", "False")  # The SDK reads a resumed job as Created.
    assert space.client.get_job("running").status == "Running"
    time.sleep(1.1)  # Creation times are in seconds. Of a step's pods, the SDK takes the first by name.
    newer = [space.add_pod("running", "node", index, "Pending", suffix) for index, suffix in enumerate("az")]
    assert [step.pod_name for step in space.client.get_job("running").steps] == newer
    with pytest.raises(RuntimeError, match="broken is Failed: as set"):
        space.client.wait_for_job_status("broken")
    finish = [lambda job: space.set_condition(job.name, "Complete")]
    assert space.client.wait_for_job_status("mpi", polling_interval=0.1, callbacks=finish).status == "Complete"
    space.client.delete_job("mpi")
    with pytest.raises(RuntimeError, match="no job mpi"):
        space.client.get_job("mpi")


def test_logs_stream_through_the_api_server(space, authority):
    first_line_read = threading.Event()

    class Kubelet(Handler):
        def do_GET(self):
            self.record()
            self.send_response(200)
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(b"one\ntw")
            self.wfile.flush()
            first_line_read.wait(120)
            self.wfile.write(b"o \xff\nthree" if first_line_read.is_set() else b"late")

    name = space.client.train(trainer=t.TorchTrainer(command=["true"], num_nodes=2))
    assert list(space.client.get_job_logs(name)) == []
    with Server(Kubelet, tls_context(authority)) as kubelet:
        status = {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}
        status["daemonEndpoints"] = {"kubeletEndpoint": {"Port": kubelet.server_port}}
        space.api("POST", "/api/v1/nodes", {"metadata": {"name": space.name}, "status": status})
        lines = space.client.get_job_logs(name, "node-1", follow=True)
        pod = space.add_pod(name, "node", 1, "Running", nodeName=space.name)
        assert next(lines) == "one"
        first_line_read.set()
        assert list(lines) == ["two \ufffd", "three"] == list(space.client.get_job_logs(name, "node-1"))[1:]
        assert kubelet.seen[0].path == f"/containerLogs/{space.name}/{pod}/node?follow=true"


def test_each_kind_of_credentials(space, tmp_path):
    api, token = space.api, space.api.tokens["admin"]
    (tmp_path / "token").write_text("expired\n")
    rotating = space.client_with({"tokenFile": str(tmp_path / "token")})
    with pytest.raises(RuntimeError, match="doesn't accept the credentials"):
        rotating.list_jobs()
    (tmp_path / "token").write_text(token + "\n")
    assert rotating.list_jobs() == []

    certificate, key = (api.folder / "client.pem").read_text(), (api.folder / "client.key").read_text()
    encoded = base64.b64encode(key.encode()).decode()
    assert space.client_with({"client-certificate": "client.pem", "client-key-data": encoded}).list_jobs() == []

    def calls_of_plugin(*answers):
        """It gives these in turn, and then the last again."""
        (tmp_path / "calls").write_text("")
        for number, answer in enumerate(answers, 1):
            (tmp_path / str(number)).write_text(json.dumps({"kind": "ExecCredential", "status": answer}))
        script = f'cd "$DIR"; echo "$KUBERNETES_EXEC_INFO" >>calls; cat $(wc -l <calls) 2>&- || cat {len(answers)}'
        plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}
        plugin |= {"env": [{"name": "DIR", "value": str(tmp_path)}], "provideClusterInfo": True}
        assert space.client_with({"exec": plugin}).list_jobs() == []  # Two requests.
        calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
        assert calls[0]["spec"]["cluster"]["server"] == api.url
        return len(calls)

    assert calls_of_plugin({"token": token, "expirationTimestamp": "2200-01-01T00:00:00Z"}) == 1
    assert calls_of_plugin({"token": token, "expirationTimestamp": "2020-01-01T00:00:00.5+02:00"}) == 2
    assert calls_of_plugin({"token": "revoked"}, {"clientCertificateData": certificate, "clientKeyData": key}) == 2
    with pytest.raises(RuntimeError, match="printed no ExecCredential"):
        calls_of_plugin({})


def test_the_server_is_verified(space, authority):
    assert space.client_with(**{"tls-server-name": "kubernetes.default"}).list_jobs() == []
    stranger = base64.b64encode((authority / "trusted/ca.pem").read_bytes()).decode()
    for cluster in ({"certificate-authority-data": stranger}, {"tls-server-name": "another.invalid"}):
        with pytest.raises(RuntimeError, match="certificate"):
            space.client_with(**cluster).list_jobs()
    for cluster in ({"insecure-skip-tls-verify": True}, {"server": space.api.url.replace("https", "http")}):
        with pytest.raises(ValueError, match="insecure-skip-tls-verify|https://"):
            space.client_with(**cluster)


def test_a_user_who_may_not_make_secrets_leaves_no_job(space):
    rbac = "/apis/rbac.authorization.k8s.io/v1"
    rule = {"apiGroups": ["trainer.kubeflow.org"], "resources": ["*"], "verbs": ["get", "list", "create"]}
    space.api("POST", f"{rbac}/clusterroles", {"metadata": {"name": "trains"}, "rules": [rule]})
    binding = {"roleRef": {"kind": "ClusterRole", "name": "trains"}, "subjects": [{"kind": "User", "name": "guest"}]}
    space.api("POST", f"{rbac}/clusterrolebindings", {"metadata": {"name": "trains"}} | binding)
    space.api.await_path(RUNTIMES, "guest")
    guest = space.client_with({"token": space.api.tokens["guest"]})
    with pytest.raises(RuntimeError, match="403.*secrets"):
        guest.train(trainer=t.GraftTrainer(), runtime_config=t.RuntimeConfig(secrets={"A": TOKEN}))
    assert not space.jobs()
    assert [guest.train(trainer=t.GraftTrainer())] == list(space.jobs())


def test_retries_respect_429_and_never_create_twice(space, authority):
    faults, times = [], []  # Each fault is the end of a path, a status and headers.

    class Relay(Handler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            times.append(time.monotonic())
            if faults and self.path.endswith(faults[0][0]):
                (_, status, headers), reply = faults.pop(0), b"{}"
            else:
                (status, reply), headers = space.api.request(self.command, self.path, body), {}
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(reply)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = do_DELETE = relay

    with Server(Relay, tls_context(authority)) as relay:
        trust = base64.b64encode((authority / "trusted/ca.pem").read_bytes()).decode()
        client = space.client_with(**{"server": relay.url, "certificate-authority-data": trust})
        create = "trainjobs?fieldValidation=Strict"
        faults += [("", 429, {"Retry-After": 1}), ("", 503, {}), (create, 429, {})]
        name = client.train(trainer=t.GraftTrainer())
        assert not faults and times[1] - times[0] >= 1 and list(space.jobs()) == [name]

        for fault in (create, "secrets?fieldValidation=Strict"):
            faults.append((fault, 500, {}))
            with pytest.raises(RuntimeError, match="answered 500"):
                client.train(trainer=t.GraftTrainer(), runtime_config=t.RuntimeConfig(secrets={"A": TOKEN}))
            assert list(space.jobs()) == [name]
    with pytest.raises(RuntimeError, match="Check the kubeconfig"):
        client.list_jobs()
