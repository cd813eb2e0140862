"""The demo's path for a machine that can't reach the hub, which is also a test of training from scratch."""

import os
import re
import subprocess
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.unsanitized
def test_without_the_hub_a_tiny_model_learns_the_task(build, tmp_path):
    script = Path(__file__).resolve().parents[2] / "examples" / "demo" / "run.sh"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    output = subprocess.run(
        [script, build, tmp_path], env=offline, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert "can't be reached" in output
    before, after = map(float, re.findall(r"exact match ([\d.]+)%", output))
    assert before == 0
    assert after >= 90
