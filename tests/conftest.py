"""Fixtures that all the folders of tests share."""

import collections
import functools
import os
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest
from availability import skip_unless_ci

ROOT = Path(__file__).resolve().parents[1]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks two thirds of each `sampled` test's cases as slow. A hash picks them, because every third case of a grid
    could miss some of its values altogether."""
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            cases[item.function].append(item)
    for grid in cases.values():
        grid.sort(key=lambda item: zlib.crc32(item.name.encode()))
        for item in grid[(len(grid) + 2) // 3 :]:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    """Not the user's own."""
    os.environ["GRAFT_TOKEN_CACHE"] = str(tmp_path_factory.mktemp("tokens"))


@pytest.fixture(scope="session")
def build():
    """The build folder: programs are in bin/, and the tests' probes in tests/bin/."""
    return Path(os.environ.get("GRAFT_BUILD", ROOT / "build"))


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets, kept beside the checkout."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        skip_unless_ci(f"{folder} is missing")
    return folder


@pytest.fixture(scope="session")
def download():
    """download(name, weights=True) gives a hub model's folder. A failed download skips the test, or fails it in CI."""
    from huggingface_hub import snapshot_download

    @functools.cache
    def fetch(name, weights=True):
        patterns = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json"]
        patterns += ["vocab.json", "merges.txt"] + (["model.safetensors"] if weights else [])
        try:
            return Path(snapshot_download(name, allow_patterns=patterns))
        except Exception as error:
            skip_unless_ci(f"{name} can't be downloaded: {error}")

    return fetch


@pytest.fixture(scope="session")
def smollm(download):
    from harness import SMOLLM

    return download(SMOLLM)


@pytest.fixture(scope="module")
def tune(build):
    from torchtune_harness import Tune

    return Tune(build)


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """A folder with a test authority (trusted/ca.pem) and a certificate for 127.0.0.1 that it signed."""
    folder = tmp_path_factory.mktemp("tls")
    (folder / "trusted").mkdir()
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for command in [
        f"{new} -subj /CN=authority -keyout ca.key -out trusted/ca.pem",
        f"{new} -subj /CN=hub -keyout hub.key -out hub.pem -CA trusted/ca.pem -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1",
        "rehash trusted",
    ]:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright
    from serving_harness import PATIENCE

    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        skip_unless_ci("Chromium is not installed")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, timeout=PATIENCE * 1000)


@pytest.fixture
def graft(build, tmp_path):
    from harness import Graft

    return Graft(build, tmp_path)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Keeps the folders that Graft makes for GGUF files out of the user's cache."""
    monkeypatch.setenv("GRAFT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family) gives the folder of a random model. Tests must not change it."""
    from harness import make_model

    return functools.cache(lambda family: make_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def rows_file(tmp_path):
    from harness import make_rows, write_rows

    return write_rows(tmp_path / "rows.jsonl", make_rows(7))
