"""Tells scikit-build-core what `graft-llm[train]` and `graft-llm[cuda]` require.

A published wheel requires the published engine of its own version. One that is built from source requires the engine
that the same source builds, since no index has that one.
"""

import os
import re
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
ENGINES = {"train": ("graft-llm-engine", "python/engine"), "cuda": ("graft-llm-engine-cuda", "python/engine-cuda")}


def git(*words: str) -> str:
    return subprocess.run(["git", "-C", ROOT, *words], capture_output=True, text=True, check=False).stdout.strip()


def cloned_from() -> str | None:
    """Returns pip's URL for this commit, if this is an unchanged clone. pip deletes its own clone after installing, but
    may keep the wheel."""
    if not (ROOT / ".git").exists() or git("status", "--porcelain", "--untracked-files=no"):
        return None
    origin = git("remote", "get-url", "origin")
    if "://" not in origin or not git("branch", "--remotes", "--contains", "HEAD", "origin/*"):
        return None
    url = re.sub(r"^(https?://)[^/]*@", r"\1", origin)  # The wheel's metadata must hold no credentials.
    url = url.replace("file:///", "file://localhost/")  # Before 24.1, pip refuses a requirement with no host.
    return f"git+{url}@{git('rev-parse', 'HEAD')}"


def requirement(name: str, folder: str) -> str:
    if os.environ.get("GRAFT_PUBLISHED") == "1":
        (version,) = re.findall(r"project\(graft VERSION ([0-9.]+)", (ROOT / "CMakeLists.txt").read_text())
        return f"{name}=={version}"
    url = cloned_from()
    return f"{name} @ {url}#subdirectory={folder}" if url else f"{name} @ {(ROOT / folder).as_uri()}"


def dynamic_metadata(*_: Any) -> dict[str, list[str]]:
    return {extra: [requirement(*engine)] for extra, engine in ENGINES.items()}
