"""Progress reports to a local HTTPS server. Kubeflow's own status server has not been run."""

import json
import os
import subprocess
import threading
from datetime import UTC, datetime

import pytest
import yaml
from hub_user import TOKEN
from mock_hub import Handler, Server, tls_context

ROUTE = "/apis/trainer.kubeflow.org/v1alpha1/namespaces/team/trainjobs/job/status"


class StatusHandler(Handler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.record()
        self.server.reports.append(body)
        self.send_response(self.server.answer())
        self.send_header("Content-Length", 0)
        self.end_headers()


@pytest.fixture
def server(authority, tmp_path):
    with Server(StatusHandler, tls_context(authority)) as server:
        server.reports, server.answer = [], lambda: 200
        server.token = tmp_path / "token"
        server.token.write_text(TOKEN + "\n")
        server.variables = {
            "KUBEFLOW_TRAINER_SERVER_URL": server.url + ROUTE,
            "KUBEFLOW_TRAINER_SERVER_CA_CERT": str(authority / "trusted/ca.pem"),
            "KUBEFLOW_TRAINER_SERVER_TOKEN": str(server.token),
        }
        yield server


@pytest.fixture
def start(graft, tiny, rows_file, tmp_path, server):
    def run(**options):
        common = {"model": tiny("llama"), "data": rows_file, "output": tmp_path / "run", "threads": 1, "max_steps": 4}
        command = graft.command("train", **common | options)
        env = os.environ | server.variables
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return run


def finish(process, status=0):
    log = process.communicate(timeout=300)[0]
    assert process.returncode == status, log
    assert TOKEN not in log
    return log


def metrics_of(report):
    return {pair["name"]: pair["value"] for pair in report["trainerStatus"]["metrics"]}


def check(value, schema):
    """The part of OpenAPI's rules that this schema uses; and no unknown field."""
    assert type(value) is {"object": dict, "array": list, "string": str, "integer": int}[schema["type"]]
    if isinstance(value, dict):
        assert set(schema.get("required", [])) <= set(value)
        for key, item in value.items():
            check(item, schema["properties"][key])
    elif isinstance(value, list):
        assert len(value) <= schema.get("maxItems", len(value))
        for item in value:
            check(item, schema["items"])
    elif isinstance(value, str):
        assert schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", len(value))
    else:
        assert schema.get("minimum", value) <= value <= schema.get("maximum", 2**31 - 1)


def test_the_last_report_has_the_result_and_fits_the_crd(start, server, rows_file, tmp_path, shared_data):
    server.variables["https_proxy"] = server.url  # A pod's proxy is not used.
    assert "Kubeflow" not in finish(start(eval_data=rows_file, nproc=2))
    *_, step, validation = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    metrics = metrics_of(server.reports[-1])
    assert (metrics["step"], metrics["total_steps"]) == ("4", "4")
    for name in ["loss", "lr", "grad_norm", "eval_loss"]:
        assert float(metrics[name]) == pytest.approx((step | validation)[name], rel=1e-5)
    last = server.reports[-1]["trainerStatus"]
    assert last["estimatedRemainingSeconds"] == 0
    assert abs((datetime.now(UTC) - datetime.fromisoformat(last["lastUpdatedTime"])).total_seconds()) < 1500
    percentages = [report["trainerStatus"]["progressPercentage"] for report in server.reports]
    assert percentages == sorted(percentages)
    assert percentages.count(100) == 1  # One rank speaks.
    assert {(seen.path, seen.headers["Content-Type"]) for seen in server.seen} == {(ROUTE, "application/json")}

    (crd,) = (shared_data / "kubeflow-crds").glob("*trainjobs*.yaml")
    job = yaml.safe_load(crd.read_text())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    for report in server.reports:
        check(report, job["properties"]["status"])


def test_a_stopped_run_reports_its_step_with_the_newest_token(start, server, tmp_path):
    process = start(max_steps=10**6)

    def rotate_and_stop():
        server.answer = lambda: 200
        server.token.write_text("rotated")
        process.terminate()
        return 200

    server.answer = rotate_and_stop
    finish(process, status=143)
    steps = len((tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [seen.headers["Authorization"] for seen in server.seen][:2] == [f"Bearer {TOKEN}", "Bearer rotated"]
    assert metrics_of(server.reports[-1])["step"] == str(steps)
    assert server.reports[-1]["trainerStatus"]["progressPercentage"] == 0
    assert server.reports[-1]["trainerStatus"]["estimatedRemainingSeconds"] > 0


def test_training_does_not_wait_for_a_silent_server(start, server, tmp_path):
    released = threading.Event()
    server.answer = lambda: released.wait(300) and 200
    log = finish(start(max_steps=40))
    released.set()
    assert log.count("training goes on") == 1
    assert len(server.reports) < 40
    assert (tmp_path / "run/adapter_model.safetensors").exists()


@pytest.mark.parametrize("fault", ["HTTP 403", "certificate", "must name a file", "https://"])
def test_a_failure_is_one_warning(start, server, tmp_path, fault):
    name, value = {
        "HTTP 403": ("URL", server.url),
        "certificate": ("CA_CERT", ""),
        "must name a file": ("TOKEN", TOKEN),
        "https://": ("URL", server.url.replace("https", "http")),
    }[fault]
    server.variables[f"KUBEFLOW_TRAINER_SERVER_{name}"] = value
    server.answer = lambda: 403
    (warning,) = [line for line in finish(start()).splitlines() if "Kubeflow" in line]
    assert fault in warning
    assert bool(server.seen) == (fault == "HTTP 403")
    assert (tmp_path / "run/adapter_model.safetensors").exists()
