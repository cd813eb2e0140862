"""Jobs on the local back end, through graft.trainer and `graft job`."""

import base64
import io
import json
import os
import re
import signal
import sys
import time
import zipfile
from pathlib import Path

import controller
import psutil
import pytest
import workers
import yaml
from api_server import load_documents
from jobs_harness import AWKWARD, QLORA, ROOT, ROWS, TOKEN, check_tuned, example, run
from mock_hub import Handler, Server

from graft import trainer as t
from graft.trainer import options

pytest_plugins = ["jobs_harness"]
pytestmark = pytest.mark.usefixtures("isolated")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFT_JOBS", str(tmp_path / "jobs"))
    return tmp_path / "jobs"


@pytest.fixture
def client(folder):
    client = t.TrainerClient()
    yield client
    for job in client.list_jobs():
        client.delete_job(job.name, force=True)


def finish(client, name, status="Complete"):
    job = client.wait_for_job_status(name, {"Complete", "Failed"}, polling_interval=0.05)
    assert job.status == status, [job.message, *("\n".join(client.get_job_logs(name, s.name)) for s in job.steps)]
    return job


def results(client, name):
    lines = [line for step in finish(client, name).steps for line in client.get_job_logs(name, step.name)]
    return [json.loads(line.removeprefix("result ")) for line in lines if line.startswith("result ")]


def test_two_torch_workers_average_a_gradient(client):
    name = client.train(trainer=t.TorchTrainer(workers.torch_worker, {"rows": [1.0, 3.0]}, num_nodes=2, max_restarts=0))
    assert results(client, name) == [(2 * 1 + 2 * 9) / 2] * 2


def test_two_mpi_workers_sum(client):
    arguments = {"library": f"{sys.prefix}/lib/libmpi.so", "rows": [1.0, 3.0], "text": AWKWARD}
    env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    env |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}
    trainer = t.MPITrainer(workers.mpi_worker, arguments, num_nodes=2)
    assert (
        results(client, client.train(trainer=trainer, runtime_config=t.RuntimeConfig(env=env))) == [[4.0, AWKWARD]] * 2
    )


@pytest.mark.parametrize(
    ("trainer", "worker", "expected"),
    [("JAXTrainer", "jax_worker", (2 * 1 + 2 * 9) / 2), ("XGBoostTrainer", "xgboost_worker", [1.0, 3.0])],
)
def test_two_workers_outlive_a_client_in_another_python(client, cluster_programs, trainer, worker, expected):
    script = f"from graft.trainer import *; import workers; print(TrainerClient().train(trainer={trainer}("
    script += f"workers.{worker}, {{'rows': [1.0, 3.0]}}, num_nodes=2)))"
    path = f"{os.environ['PYTHONPATH']}:{ROOT}/tests/jobs"
    name = run(cluster_programs / "python", "-c", script, PYTHONPATH=path, JAX_PLATFORMS="cpu").strip()
    assert results(client, name) == [pytest.approx(expected)] * 2


def test_a_failing_worker_fails_the_job_and_stops_the_other(client):
    def worker():
        import os
        import time

        if os.environ["JAX_PROCESS_ID"] == "1":
            raise KeyError("no such column")
        time.sleep(600)

    name = client.train(trainer=t.JAXTrainer(worker, num_nodes=2))
    with pytest.raises(RuntimeError, match="Failed: node-1 ended with status 1"):
        client.wait_for_job_status(name, polling_interval=0.05)
    assert [step.status for step in client.get_job(name).steps] == ["Failed", "Failed"]
    assert list(client.get_job_logs(name, "node-1"))[-1] == "KeyError: 'no such column'"
    assert "node-0 was ended by signal 15" in [event.message for event in client.get_job_events(name)]
    assert "node-1 ended with status 1" in run("graft", "job", "wait", name, status=1)
    assert "no such column" in run("graft", "job", "logs", name, "--step", "node-1")


def test_the_qlora_example_trains_with_only_its_import_changed(client, folder, example_model):
    model, hub = example_model
    name = run(sys.executable, "-c", example("qlora_example.py", "graft"), ACCESS_TOKEN="unrelated").strip()
    job = finish(client, name)
    assert [step.name for step in job.steps] == ["dataset-initializer", "model-initializer", "node-0"]
    check_tuned(Path(job.workspace) / "output", model, ROWS // 32, **QLORA)
    assert {seen.headers.get("Authorization") for seen in hub.seen} == {None, f"Bearer {TOKEN}"}
    assert not any(TOKEN.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    with pytest.raises(ValueError, match="force=True"):
        client.delete_job(name)


def test_the_runtimes_train_with_their_own_commands(client, example_model, tmp_path):
    from harness import read_metrics
    from hub_user import contents
    from torchtune_harness import make_qwen

    qwen = make_qwen(tmp_path / "qwen", hidden_size=64, head_dim=8)
    example_model[1].publish("Qwen/Qwen2.5-1.5B-Instruct", contents(qwen))
    check_tuned(Path(finish(client, client.train("torchtune-qwen2.5-1.5b")).workspace) / "output", qwen, ROWS // 4)

    sources = ["--model-uri", "hf://meta-llama/Llama-3.2-1B-Instruct", "--dataset-uri", "hf://tatsu-lab/alpaca"]
    name = run("graft", "job", "submit", "--framework", "graft", *sources).strip()
    assert len(read_metrics(Path(finish(client, name).workspace) / "output")) == 6 * -(-ROWS // 8)  # Small data.


def test_a_system_prompt_reaches_tune_as_text(client, example_model):
    prompt = "Note: a=b, ${seed} \\${seed} # " + AWKWARD
    dataset = t.TorchTuneInstructDataset(t.DataFormat.PARQUET, "train[:4]", new_system_prompt=prompt)
    sources = t.Initializer(t.HuggingFaceDatasetInitializer("hf://tatsu-lab/alpaca/data"))
    trainer = t.BuiltinTrainer(t.TorchTuneConfig(dataset_preprocess_config=dataset))
    name = finish(client, client.train("torchtune-llama3.2-1b", sources, trainer)).name
    (line,) = (line for line in client.get_job_logs(name) if "new_system_prompt: " in line)
    assert json.loads(line.split(": ", 1)[1]) == prompt


def test_lora_on_two_nodes_is_lora_on_one(client, graft, tiny, rows_file, tmp_path):
    from harness import read_metrics

    settings = {"batch_size": 4, "epochs": 2, "lr": 3e-3, "precision": "fp32", "lora_targets": ["q_proj", "up_proj"]}
    name = client.train(trainer=t.GraftTrainer(model=tiny("llama"), data=rows_file, options=settings, num_nodes=2))
    graft("train", model=tiny("llama"), data=rows_file, output=tmp_path / "alone", **settings)
    output = Path(finish(client, name).workspace) / "output"
    losses = [[line["loss"] for line in read_metrics(each)] for each in (output, tmp_path / "alone")]
    assert len(losses[0]) == 4 and losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert not any("loss" in line for line in client.get_job_logs(name, "node-1"))  # It was a rank, and not a copy.


def test_another_objective_runs_as_a_job(client, graft, tiny, tmp_path):
    from harness import read_metrics, write_rows

    pairs = [{"prompt_ids": [3, 4 + i], "chosen_ids": [5, 6], "rejected_ids": [7 + i]} for i in range(8)]
    inputs = {"model": tiny("llama"), "data": write_rows(tmp_path / "pairs.jsonl", pairs)}
    settings = {"objective": "dpo", "loss_type": ["sigmoid", "sft"], "batch_size": 4, "epochs": 2, "precision": "fp32"}
    name = client.train(trainer=t.GraftTrainer(options=settings, num_nodes=2, **inputs))
    graft("train", output=tmp_path / "alone", **inputs, **settings)
    runs = Path(finish(client, name).workspace) / "output", tmp_path / "alone"
    margins = [[line["rewards/margins"] for line in read_metrics(each)] for each in runs]
    assert margins[0][-1] > 0 and margins[0] == pytest.approx(margins[1], abs=1e-5)


def test_graft_takes_one_process_for_all_the_cpus(client):
    def processes(**settings):
        manifest = client.train(trainer=t.GraftTrainer(**settings), dry_run=True)
        return yaml.safe_load(manifest)["spec"]["trainer"].get("numProcPerNode")

    assert processes(resources_per_node={"cpu": 8}) == 1
    assert processes(resources_per_node={"cpu": 8}, num_proc_per_node=2) == 2
    assert processes(resources_per_node={"cpu": 8, "gpu": 2}) is None


def test_pretraining_reads_what_the_initializers_fetched(client, graft, example_model, tmp_path):
    from harness import read_metrics
    from hub_user import contents

    model, hub = example_model
    (tmp_path / "text.txt").write_text("the token file text return path " * 100)
    (tmp_path / "corpus").mkdir()
    graft("corpus", tokenizer=model, data=tmp_path / "text.txt", output=tmp_path / "corpus/text")
    hub.publish("acme/corpus", contents(tmp_path / "corpus"), kind="datasets")
    sources = t.Initializer(
        t.HuggingFaceDatasetInitializer("hf://acme/corpus"),
        t.HuggingFaceModelInitializer("hf://meta-llama/Llama-3.2-1B-Instruct"),
    )
    settings = {"from_scratch": True, "train_iters": 6, "lr": 1e-2, "seq_length": 16, "micro_batch_size": 2}
    trainer = t.GraftTrainer(task="pretrain", data=f"{t.DATASET_PATH}/text", options=settings, num_nodes=2)
    output = Path(finish(client, client.train(initializer=sources, trainer=trainer)).workspace) / "output"
    losses = [line["loss"] for line in read_metrics(output)]
    assert len(losses) == 6 and losses[-1] < losses[0] - 1 and (output / "model.safetensors").exists()


def test_tune_gets_the_controllers_command_and_variables(client, tmp_path, monkeypatch):
    (tmp_path / "graft").write_text("#!/bin/sh\n")
    (tmp_path / "tune").write_text('#!/bin/sh\nprintf "%s\\n" tune "$@"; env | grep ^PET_ | sort\n')
    for program in ("graft", "tune"):
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("PET_MASTER_ADDR", "the client's")
    methods = [None, t.LoraConfig(quantize_base=False), t.LoraConfig(quantize_base=True, use_dora=True)]
    cases = [(method, resources) for method in methods for resources in (None, {"cpu": 3}, {"gpu": 1}, {"gpu": 2})]
    runtimes = load_documents(ROOT / "deploy/runtimes/torchtune.yaml")
    for index, (method, resources) in enumerate([(t.LoraConfig(quantize_base=True), {"gpu": 1, "cpu": 4}), *cases]):
        runtime = runtimes[index % len(runtimes)]
        trainer = t.BuiltinTrainer(t.TorchTuneConfig(peft_config=method, resources_per_node=resources))
        request = {"runtime": runtime["metadata"]["name"], "trainer": trainer, "options": [options.Name("a")]}
        command, variables = controller.node(yaml.safe_load(client.train(**request, dry_run=True)), runtime)
        job = finish(client, client.train(**request))
        lines = [line.replace(job.workspace, "/workspace") for line in client.get_job_logs("a")]
        lines = [re.sub(r"127\.0\.0\.1:\d+", "a-node-0-0.a:29500", line) for line in lines]
        assert lines == command + sorted(f"{name}={value}" for name, value in variables.items())
        client.delete_job("a")


class Index(Handler):
    """Has one package, for those with the password."""

    def do_GET(self):
        known = self.headers["Authorization"] == "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()
        body = io.BytesIO()
        if self.path.endswith(".whl"):
            with zipfile.ZipFile(body, "w") as wheel:
                wheel.writestr("tiny_extra.py", "ANSWER = 42")
                wheel.writestr("tiny_extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny-extra\nVersion: 1")
                wheel.writestr("tiny_extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
                wheel.writestr("tiny_extra-1.dist-info/RECORD", "")
        else:
            body.write(b'<a href="/tiny_extra-1-py3-none-any.whl">it</a>')
        self.send_response(200 if known else 404)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body.getvalue())))
        self.end_headers()
        self.wfile.write(body.getvalue())


def test_arguments_packages_and_variables_stay_data(client, folder, tmp_path):
    def worker(given):
        import json
        import os

        import tiny_extra

        indented = """
        $(A) EOM"""
        print("result", json.dumps([given, indented, tiny_extra.ANSWER, *map(os.environ.get, "ABC")]))

    with Server(Index) as index:
        pip = t.PipConfig([index.url.replace("//", f"//me:{TOKEN}@")], install_as_user=True)
        config = t.RuntimeConfig(["tiny-extra>=1; python_version>'3'"], {"A": AWKWARD}, pip, {"B": AWKWARD})
        given = {AWKWARD: [None, 1.5, True]}
        trainer = t.CustomTrainer(worker, {"given": given}, packages_to_install=["loses"], env={"A": "loses", "C": "c"})
        name = client.train("jax-distributed", trainer=trainer, runtime_config=config)
        assert results(client, name) == [[given, "\n        $(A) EOM", 42, AWKWARD, AWKWARD, "c"]]

        config.packages = [f"a; touch {tmp_path}/ran", f"$(touch {tmp_path}/ran)"]
        name = finish(client, client.train("jax-distributed", trainer=trainer, runtime_config=config), "Failed").name
        assert "Invalid requirement" in "".join(client.get_job_logs(name)) and not (tmp_path / "ran").exists()
    assert not any(TOKEN in file.read_text() for file in folder.rglob("*") if file.is_file())
    assert not list(Path(sys.prefix).glob("lib/*/site-packages/tiny_extra*")) and not list(folder.rglob("tiny_extra*"))


def test_a_command_runs_once_for_each_worker(client, tmp_path):
    command = ["sh", "-c", 'printf %s "$1" >"$0/$RANK$OMPI_COMM_WORLD_RANK"', tmp_path, AWKWARD + "${local_rank}"]
    config = t.RuntimeConfig(env={"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"})
    for kind in (t.TorchTrainer, t.MPITrainer):
        finish(client, client.train(trainer=kind(command=command, num_proc_per_node=2), runtime_config=config))
        for rank in "01":
            assert (tmp_path / rank).read_text() == command[-1]
            (tmp_path / rank).unlink()


def test_a_second_tier_trainer_and_a_users_runtime(client, folder, capsys):
    class EchoTrainer(t.BaseTrainer):
        supported_frameworks = ("echo", "absent")

        def get_command(self):
            return ["echo"]

        def get_framework_args(self):
            return {"word": ["a", "b"], "loud": True, "quiet": False, "level": 0}

        def validate_runtime(self, runtime):
            super().validate_runtime(runtime)
            if self.num_nodes:
                raise ValueError("one node only")

    with pytest.raises(ValueError, match=r"EchoTrainer needs a runtime for echo or absent.*jax-distributed \(jax\)"):
        client.train(trainer=EchoTrainer())
    folder.mkdir()
    (folder / "echo.yaml").write_text(run("graft", "runtime", "get", "jax-distributed").replace("jax", "echo"))
    with pytest.raises(ValueError, match="one node only"):
        client.train(trainer=EchoTrainer(num_nodes=2))
    name = client.train(**t.TrainJobTemplate(EchoTrainer()))
    assert list(client.get_job_logs(name, follow=True)) == ["--word=a --word=b --loud --level=0"]
    client.get_runtime_packages(client.get_runtime("torch-distributed"))
    assert "pytest" in capsys.readouterr().out and len(client.list_jobs()) == 1


def sleeper(client, *extras):
    """Returns a job that has started, and its processes. One of them has left its session and lost its parent."""
    script = "(setsid sleep 600 & echo $!); echo $$; exec sleep 600"
    name = client.train(trainer=t.JAXTrainer(command=["sh", "-c", script]), options=extras)
    lines = client.get_job_logs(name, follow=True)
    return name, [psutil.Process(int(next(lines))) for _ in range(2)]


def test_deleting_a_job_ends_its_processes(client, folder):
    name, processes = sleeper(client)
    with pytest.raises(TimeoutError, match="is Running"):
        client.wait_for_job_status(name, timeout=0.2, polling_interval=0.1)
    run("graft", "job", "delete", name)
    assert not any(process.is_running() for process in processes) and not list(folder.iterdir())
    (folder / "mine").mkdir()
    for absent in (name, "mine"):
        with pytest.raises(RuntimeError, match="no job"):
            client.delete_job(absent)
    with pytest.raises(ValueError, match="can't be a job's name"):
        client.delete_job("..")


def test_a_deadline_a_lost_supervisor_and_a_newer_record(client, folder):
    name = client.train(trainer=t.JAXTrainer(command=["sleep", "600"]), options=[options.ActiveDeadlineSeconds(1)])
    assert finish(client, name, "Failed").message == "it ran past its deadline"

    name, (detached, worker) = sleeper(client)
    record = json.loads((folder / name / "job.json").read_text())
    os.kill(record["supervisor"], signal.SIGKILL)
    detached.kill()
    assert "supervisor was killed" in finish(client, name, "Failed").message
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.05)

    (folder / name / "job.json").write_text(json.dumps(record | {"version": 2}))
    with pytest.raises(ValueError, match="has version 2"):
        client.get_job(name)
    assert len(client.list_jobs()) == 1


def test_the_command_line(client):
    script = 'echo "$JAX_PROCESS_ID/$JAX_NUM_PROCESSES $A ${#EXAMPLE_TOKEN} $1"'
    submit = ["graft", "job", "submit", "--name", "a", "--framework", "jax", "--num-nodes", 2, "--env", "A=b=[c]"]
    assert run(*submit, "--secret", "EXAMPLE_TOKEN", "--", "sh", "-c", script, "sh", "--help") == "a\n"
    assert run("graft", "job", "logs", "a", "--step", "node-1", "--follow") == f"1/2 b=[c] {len(TOKEN)} --help\n"
    assert json.loads(run("graft", "job", "wait", "a", "--json"))["status"] == "Complete"
    assert re.search(r"node-1 +Succeeded", run("graft", "job", "get", "a"))
    assert re.search(r"^a +Complete +jax-distributed +2 ", run("graft", "job", "list"), re.MULTILINE)
    assert json.loads(run("graft", "job", "events", "a", "--json"))[-1]["reason"] == "Complete"
    assert len(json.loads(run("graft", "runtime", "list", "--json"))) == 8
    for words, length in ((["epochs=2", "~seed"], 2), (["a_recipe", "--config=mine.yaml"], 4)):
        manifest = run(*submit[:3], "--runtime", "torchtune-llama3.2-1b", "--dry-run", "--", "tune", "run", *words)
        assert len(yaml.safe_load(manifest)["spec"]["trainer"]["command"]) == length
    assert "already" in run(*submit, "--", "true", status=2)
    assert "node-0, node-1" in run("graft", "job", "logs", "a", "--step", "node-2", status=2)
    assert "only a variable's name" in run(*submit, "--secret", f"A={TOKEN}", status=2)
    assert "no cluster is configured" in run("graft", "job", "list", "--namespace", "a", status=2)
    assert "not UTF-8" in run("graft", "job", "submit", "--", "graft", "\udcff", status=2)


def tune(runtime="llama3.2-1b", **settings):
    return {"runtime": f"torchtune-{runtime}", "trainer": t.BuiltinTrainer(t.TorchTuneConfig(**settings))}


def shell(kind=t.JAXTrainer, words=("true",), **settings):
    return {"trainer": kind(command=words, **settings)}


def patch(job, container):
    pod = options.PodTemplatePatch(spec=options.PodSpecPatch(containers=[container]))
    jobs = [options.ReplicatedJobPatch(job, options.JobTemplatePatch(spec=options.JobSpecPatch(pod)))]
    template = options.JobSetTemplatePatch(spec=options.JobSetSpecPatch(jobs))
    return shell() | {"options": [options.RuntimePatch(options.TrainingRuntimeSpecPatch(template))]}


def uses_a_global():
    print(ROWS)


def with_env(kind, name):
    return shell(kind) | {"runtime_config": t.RuntimeConfig(env={name: "1"})}


QUANTIZED = t.LoraConfig(quantize_base=True)
TUNE_RUN = options.TrainerCommand(["tune", "run"])
REFUSED = {
    "several runtimes fit.*1b.*3b.*1.5b": tune() | {"runtime": None},
    "several nodes only": tune(num_nodes=2),
    "refuses QLoRA for qwen": tune("qwen2.5-1.5b", peft_config=QUANTIZED),
    "one GPU or one process": tune(peft_config=QUANTIZED, resources_per_node={"cpu": "1500m"}),
    "can't install packages": tune() | {"runtime_config": t.RuntimeConfig(["a"])},
    "output_dir is the runtime's": tune()
    | {"trainer": None, "options": [TUNE_RUN, options.TrainerArgs(["output_dir=a"])]},
    "from the runtime's name": {"runtime": "graft-distributed", "options": [TUNE_RUN]},
    "need a CustomTrainerContainer": shell() | {"options": [TUNE_RUN]},
    "needs a BuiltinTrainer": tune() | {"trainer": t.CustomTrainerContainer("a")},
    "JAXTrainer needs a runtime for jax": shell() | {"runtime": "torch-distributed"},
    "PET_NNODES is set by": with_env(t.TorchTrainer, "PET_NNODES"),
    "DMLC_TASK_ID is set by": with_env(t.XGBoostTrainer, "DMLC_TASK_ID"),
    "plm_rsh_args is set by": with_env(t.MPITrainer, "OMPI_MCA_plm_rsh_args"),
    "can't be a variable's name": with_env(t.JAXTrainer, "A B"),
    "num_nodes is 0": shell(num_nodes=0),
    "both nvidia.com/gpu and": shell(resources_per_node={"gpu": 1, "mig-1g.5gb": 1}),
    "must be a quantity": shell(resources_per_node={"memory": "8GB"}),
    '"gpus" is not cpu': shell(resources_per_node={"gpus": 1}),
    "129 entries": shell(words=["true"] * 129),
    "more than a process": shell(words=["true", "a" * (1 << 17)]),
    "must be a list": shell(words="python train.py"),
    "not a program on PATH": shell(words=["no-such-program"]),
    "pip install 'graft-llm": shell(words=["graft"]) | {"runtime_config": t.RuntimeConfig(env={"PATH": "/none"})},
    "start of another program": shell(t.MPITrainer, ["echo", ":"]),
    "both a function and a command": shell(func=workers.jax_worker, func_args={"rows": []}),
    "needs a function or a command": shell(words=None),
    "uses ROWS from outside": shell(words=None, func=uses_a_global),
    "written with `def`": shell(words=None, func=lambda: 1),
    "don't fit jax_worker": shell(words=None, func=workers.jax_worker),
    "can't be written as a literal": shell(words=None, func=workers.jax_worker, func_args={"rows": Path()}),
    "is not a package": shell() | {"runtime_config": t.RuntimeConfig(["--index-url=a"])},
    "has a password": tune() | {"initializer": t.Initializer(model=t.S3ModelInitializer("s3://me:word@a/b"))},
    "can't be a job's name": shell() | {"options": [options.Name("1.a")]},
    "must be 1 shorter": tune() | {"options": [options.Name("a" * 34)]},
    "has no model-initializer": shell() | {"initializer": t.Initializer(model=t.S3ModelInitializer("s3://a/b"))},
    "must be like hf://": tune() | {"initializer": t.Initializer(model=t.HuggingFaceModelInitializer("a/b"))},
    'the job "launcher"': patch("launcher", options.ContainerPatch("node")),
    "not among the containers": patch("node", options.ContainerPatch("other")),
    "can't set the variables of node": patch("node", options.ContainerPatch("node", [{"name": "A", "value": "b"}])),
    "local back end has none": patch("node", options.ContainerPatch("node")),
    "can't run its image": {"trainer": t.CustomTrainerContainer("a")},
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_jobs_are_refused_before_anything_is_created(client, folder, message):
    with pytest.raises(ValueError, match=message):
        client.train(**REFUSED[message])
    assert not folder.exists()
