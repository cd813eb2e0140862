"""The manual's promise that a model which can't be downloaded skips its tests visibly, and fails them in CI."""

import os
import shutil
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("ci", "status", "summary"), [("", 0, "1 skipped"), ("true", 1, "1 failed")])
def test_a_failed_download_is_a_failure_only_in_ci(pytestconfig, tmp_path, ci, status, summary):
    tests = pytestconfig.rootpath / "tests"
    shutil.copy(tests / "conftest.py", tmp_path)
    (tmp_path / "test_download.py").write_text("def test(download):\n    download('acme/absent')\n")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-rsf"],
        cwd=tmp_path,
        env=os.environ | offline | {"CI": ci, "PYTHONPATH": str(tests / "support")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout
    assert summary in result.stdout
    assert "acme/absent can't be downloaded" in result.stdout
