"""Drives hub_probe, and checks on every run that the token is not printed."""

import subprocess
from pathlib import Path

TOKEN = "hf_notarealtoken"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class User:
    """Runs the probe in an empty home, with no variables but those given."""

    def __init__(self, program, home, hub):
        self.program, self.home = program, home
        self.cache = home / ".cache/huggingface/hub"
        self.repo = self.cache / "models--acme--tiny"
        self.env = {"HOME": home, "HF_ENDPOINT": hub.url}

    def start(self, source="acme/tiny", kind="model", **env):
        env = {key: str(value) for key, value in (self.env | env).items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([self.program, kind, source], env=env, cwd=self.home, **pipes)

    def finish(self, process, status=0):
        out, self.log = process.communicate(timeout=120)
        assert process.returncode == status, self.log
        assert TOKEN not in out + self.log
        return out.splitlines()

    def run(self, *args, **env):
        return self.finish(self.start(*args, **env))

    def model(self, *args, **env):
        return contents(self.run(*args, **env)[0])

    def error(self, status, *args, **env):
        self.finish(self.start(*args, **env), status)
        return self.log.splitlines()[-1]
