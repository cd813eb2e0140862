"""Runs `graft serve`, and talks to it with the official client."""

import contextlib
import http.client
import json
import os
import re
import resource
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import openai
from harness import flags
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 300  # A timeout in seconds, which only a hang reaches.


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self):
        return json.loads(self.text)


class Server:
    def __init__(self, process, log_file, key):
        self.process, self.log_file, self.key = process, log_file, key
        self.name, self.url, self.host, port = wait_for(self.announcement, "the server to start").groups()
        self.port = int(port)
        self.client = openai.OpenAI(base_url=self.url + "/v1", api_key=key or "none", max_retries=0, timeout=PATIENCE)

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def announcement(self):
        assert self.process.poll() is None, self.log
        return re.search(r"^Serving (.+) at (http://(\S+):(\d+))\s", self.log, re.MULTILINE)

    def send(self, path, body=None, method=None, headers=None):
        """Sends a request, and returns the connection unread. A dict is sent as JSON, and a header of None is left
        out."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=PATIENCE)
        usual = {"Content-Type": "application/json", "Authorization": self.key and f"Bearer {self.key}"}
        headers = {name: value for name, value in (usual | (headers or {})).items() if value is not None}
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def request(self, path, body=None, **options):
        """Sends a raw request, for what the official client can't send."""
        with contextlib.closing(self.send(path, body, **options)) as connection:
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read().decode())

    def load(self, name, path, **options):
        return self.request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **options})

    def unload(self, name):
        return self.request("/v1/unload_lora_adapter", {"lora_name": name})

    def complete(self, prompt, model=None, **options):
        """Returns the first choice, greedy by default. Its `token_ids` end with the stop token, if there is one."""
        extras = {"temperature": 0, "return_token_ids": True, "return_tokens_as_token_ids": True} | options
        return self.client.completions.create(model=model or self.name, prompt=prompt, extra_body=extras).choices[0]

    def metrics(self):
        """Returns /metrics as Prometheus's client parses it: samples with a name, labels and a value."""
        families = text_string_to_metric_families(self.request("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """Returns the sum of the metric's samples that have these labels."""
        samples = [sample for sample in self.metrics() if sample.name == name]
        assert samples, f"/metrics has no {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def steps_mixing(self, models):
        """Returns how many batches so far have held at least this many different models, which must be from 2 to 9."""
        samples = [sample for sample in self.metrics() if sample.name == "graft:models_per_step_bucket"]
        up_to = {float(sample.labels["le"]): sample.value for sample in samples}
        return up_to[float("inf")] - up_to[models - 1]


@contextlib.contextmanager
def serve(build, model, adapters=None, env=None, cwd=None, limits=None, **options):
    """Runs a server. `adapters` maps names to folders, `limits` maps resources to rlimits, and `options` are flags."""

    def set_limits():
        for kind, limit in limits.items():
            resource.setrlimit(kind, (limit, limit))

    modules = [f"{name}={folder}" for name, folder in (adapters or {}).items()] or None
    command = [build / "bin" / "graft", "serve", model, *flags({"port": 0, "lora_modules": modules} | options)]
    with tempfile.NamedTemporaryFile() as log:
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": log,
            "stderr": log,
            "preexec_fn": set_limits if limits else None,
        }
        with subprocess.Popen(command, env=os.environ | (env or {}), cwd=cwd, **streams) as process:
            try:
                server = Server(process, Path(log.name), options.get("api_key"))
                with server.client:
                    yield server
            finally:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(60)
                process.kill()
