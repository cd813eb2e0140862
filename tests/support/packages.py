"""Python packages that only a few tests need. Each is installed once, apart from the test environment."""

import fcntl
import hashlib
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from availability import skip_unless_ci

# No client may report on its use, or look anything up.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
OFFLINE |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "WANDB_MODE": "disabled", "NO_PROXY": "127.0.0.1"}


def made_once(name, make):
    folder = Path(sys.prefix).with_name(f"package-{hashlib.sha256(f'{sys.prefix} {name}'.encode()).hexdigest()[:12]}")
    folder.mkdir(exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            try:
                make(folder)
            except subprocess.CalledProcessError as error:
                skip_unless_ci(f"{name} can't be installed: {error}")
            (folder / ".complete").touch()
    return folder


def run_with(requirement, *arguments):
    """Runs Python with the package on top of the test environment's, and returns what it prints."""

    def install(folder):
        subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", requirement], check=True)

    command = [made_once(requirement, install) / "bin/python", *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | OFFLINE, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def source_of(name, version):
    """Returns the folder of a package's source distribution."""

    def download(folder):
        options = ["--quiet", "--no-deps", "--no-binary", name, "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, f"{name}=={version}"], check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")

    return made_once(f"source of {name} {version}", download) / f"{name}-{version}"
