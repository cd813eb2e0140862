"""--report-to, against the real MLflow server and W&B's own library, and against servers that fail."""

import base64
import http.server
import json
import socket
import subprocess
import threading

import pytest
from harness import read_metrics
from integrations import QUIET, free_port, programs, request, running

SECRET = "not-a-real-secret"


@pytest.fixture
def train(graft, tmp_path, tiny, rows_file, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = {"model": tiny("llama"), "data": rows_file, "output": tmp_path / "my run", "eval_split": 0.3}
    return lambda tracker, status=0, **more: graft("train", status, report_to=tracker, resume=True, **options | more)


def assert_secret_is_nowhere(folder, result):
    assert SECRET not in result.stdout + result.stderr
    assert not any(SECRET.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())


def curve(run, key):
    return [(line["step"], line[key]) for line in read_metrics(run, key)]


@pytest.mark.slow
def test_mlflow_has_the_settings_and_the_curves_across_a_resume_and_an_outage(train, tmp_path, monkeypatch):
    port, home = free_port(), tmp_path / "mlflow"
    home.mkdir()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}/")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "tea & é")
    assert "MLflow lacks" in train("mlflow", max_steps=3).stderr
    command = ["mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    with running([*command, "--backend-store-uri", "sqlite:///mlflow.db"], port, home) as url:
        api = f"{url}/api/2.0/mlflow"
        request(f"{api}/experiments/search", {"max_results": 1})  # The first request sets the database up.
        for steps in (6, 400):
            assert "MLflow" not in train("mlflow", max_steps=steps).stderr
        experiment = request(f"{api}/experiments/get-by-name?experiment_name=tea%20%26%20%C3%A9")["experiment"]
        [run] = request(f"{api}/runs/search", {"experiment_ids": [experiment["experiment_id"]]})["runs"]
        assert (run["info"]["run_name"], run["info"]["status"]) == ("my run", "FINISHED")
        settings, tags = ({each["key"]: each["value"] for each in run["data"][kind]} for kind in ("params", "tags"))
        assert (settings["lora_rank"], settings["max_steps"], tags["max_steps"]) == ("16", "6", "400")
        for tag, key in [("train/loss", "loss"), ("eval/loss", "eval_loss"), ("train/learning_rate", "lr")]:
            history = request(
                f"{api}/metrics/get-history?run_id={run['info']['run_id']}&metric_key={tag}&max_results=999"
            )
            points = sorted((each.get("step", 0), each["value"]) for each in history["metrics"])
            assert points == curve(tmp_path / "my run", key)


READ_WANDB = """
import json, sys
from wandb.proto import wandb_internal_pb2
import struct
data, at, pending = open(sys.argv[1], "rb").read(), 7, b""
while at + 7 <= len(data):  # The file is a LevelDB log, in blocks of 32 KiB.
    if 32768 - at % 32768 < 7:
        at += 32768 - at % 32768
        continue
    _, size, kind = struct.unpack_from("<IHB", data, at)
    pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
    if kind in (1, 4):
        record, pending = wandb_internal_pb2.Record.FromString(pending), b""
        items = [*record.history.item, *record.config.update]
        values = {each.key or "/".join(each.nested_key): json.loads(each.value_json) for each in items}
        print(json.dumps(values | ({"id": record.run.run_id} if record.run.run_id else {})))
"""


@pytest.mark.slow
def test_wandb_has_the_settings_and_the_curves_offline(train, tmp_path, monkeypatch):
    variables = {"GRAFT_PYTHON": programs() / "python", "WANDB_API_KEY": SECRET.ljust(40, "0"), "HOME": tmp_path}
    for name, value in (QUIET | variables | {"WANDB_DIR": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    for steps in (3, 6):
        result = train("wandb", max_steps=steps)
        assert "W&B" not in result.stderr
    assert_secret_is_nowhere(tmp_path, result)
    ids = set()
    for file in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")):
        lines = subprocess.check_output([programs() / "python", "-c", READ_WANDB, file], text=True).splitlines()
        records = list(map(json.loads, lines))
        ids |= {record["id"] for record in records if "id" in record}
    assert len(ids) == 1 and any(record.get("lora_rank") == "16" for record in records)
    for tag, key in [("train/loss", "loss"), ("eval/loss", "eval_loss")]:
        assert [(each["train/global_step"], each[tag]) for each in records if tag in each] == curve(
            tmp_path / "my run", key
        )


class Failing(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.authorizations.add(self.headers["Authorization"])
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps({"runs": SECRET}).encode())

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("status", "login"), [(500, "token"), (200, "password")])
def test_a_failing_server_stops_nothing_and_learns_only_its_own_secret(train, tmp_path, monkeypatch, status, login):
    with http.server.HTTPServer(("127.0.0.1", 0), Failing) as server:
        server.status, server.authorizations = status, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv(f"MLFLOW_TRACKING_{login.upper()}", SECRET)
        if login == "password":
            monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
        result = train("mlflow", max_steps=3)
        server.shutdown()
    basic = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
    assert server.authorizations == {f"Bearer {SECRET}" if login == "token" else basic}
    assert result.stderr.count("training goes on") == 1
    assert_secret_is_nowhere(tmp_path, result)


def test_a_server_that_never_answers_is_abandoned(train, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{SECRET}@127.0.0.1:{silent.getsockname()[1]}")
        result = train("mlflow", max_steps=3)
    assert "MLflow lacks" in result.stderr and len(read_metrics(tmp_path / "my run")) == 3
    assert_secret_is_nowhere(tmp_path, result)


@pytest.mark.parametrize(
    ("tracker", "named"), [("mlflow", "MLFLOW_TRACKING_URI"), ("wandb", "no wandb package"), ("comet", "mlflow, wandb")]
)
def test_a_tracker_that_is_not_set_up_is_refused_before_step_1(train, tmp_path, monkeypatch, tracker, named):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("GRAFT_PYTHON", "false")
    assert named in train(tracker, 2).stderr
    assert not (tmp_path / "my run").exists()
