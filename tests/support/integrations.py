"""Starts MLflow and Ollama on the loopback address, with their telemetry and their cloud features turned off."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import urllib.request
from pathlib import Path

from serving_harness import wait_for

ROOT = Path(__file__).resolve().parents[2]
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "OLLAMA_NO_CLOUD": "1", "OLLAMA_NOHISTORY": "1"}
QUIET |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}


@functools.cache
def programs():
    return Path(subprocess.check_output([ROOT / "scripts/environment.sh", "integrations"], text=True).strip()) / "bin"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def request(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    asked = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked, timeout=120) as reply:
        return json.load(reply)


def variables_for(home):
    return QUIET | {"HOME": str(home), "PATH": f"{programs()}:{os.defpath}"}


@contextlib.contextmanager
def running(command, port, home, **variables):
    def is_listening():
        assert process.poll() is None, (home / "server.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (home / "server.log").open("w") as log:
        options = {"env": variables_for(home) | variables, "cwd": home, "stdout": log, "stderr": log}
        with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
            try:
                wait_for(is_listening, command[0])
                yield f"http://127.0.0.1:{port}"
            finally:
                os.killpg(process.pid, signal.SIGKILL)
