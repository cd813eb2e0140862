"""What the tests of jobs share."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from mock_hub import Hub
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[2]
TOKEN = "hf_notarealtoken"
ROWS = 130
AWKWARD = "a b'c\"d\\e\n$HOME $(PATH) $$ `id` ${x} *;|& %s é\u2028 EOM\n"


@pytest.fixture(scope="module")
def isolated(build, tmp_path_factory):
    """No cluster, hub or index but those that a test sets up."""
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("home")
        for name in list(os.environ):
            if name.startswith(("KUBE", "PIP_", "HF_", "AWS_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        variables = {"KUBECONFIG": home / "none", "GRAFT_JOBS": home / "jobs", "HF_HOME": home, "HF_HUB_OFFLINE": 1}
        variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": 1, "AWS_EC2_METADATA_DISABLED": "true"}
        variables |= {"PATH": f"{build.resolve()}/bin:{os.environ['PATH']}", "PYTHONPATH": ROOT / "build/python"}
        variables |= {"EXAMPLE_TOKEN": TOKEN, "OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
        for name, value in variables.items():
            patch.setenv(name, str(value))
        yield patch


@pytest.fixture(scope="module")
def cluster_programs():
    script = ROOT / "scripts/environment.sh"
    return Path(subprocess.check_output([script, "cluster"], text=True).strip()) / "bin"


@pytest.fixture(scope="module")
def example_model(isolated, tmp_path_factory):
    """Serves a tiny model and Parquet rows under the names in Kubeflow's example, and gives the model's folder."""
    import torch
    from hub_user import contents
    from torchtune_harness import alpaca_rows, make_llama, write_parquet

    folder = tmp_path_factory.mktemp("example")
    model = make_llama(folder / "model", torch.bfloat16, hidden_size=64, head_dim=8)
    write_parquet(folder / "rows/data/train-00000-of-00001.parquet", alpaca_rows(ROWS))
    with Hub() as hub:
        hub.publish("meta-llama/Llama-3.2-1B-Instruct", contents(model))
        hub.publish("tatsu-lab/alpaca", contents(folder / "rows"), kind="datasets")
        isolated.setenv("HF_ENDPOINT", hub.url)
        isolated.delenv("HF_HUB_OFFLINE")
        yield model, hub


def run(*command, status=0, **variables):
    result = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    assert TOKEN not in result.stdout + result.stderr
    return result.stderr if status else result.stdout


def example(name, package):
    """A script of tests/jobs with its imports, and nothing else, changed."""
    return (ROOT / "tests/jobs" / name).read_text().replace("from kubeflow", f"from {package}")


def check_tuned(output, model, steps, **adapter):
    """torchtune's files are there, and the weights have moved. Returns the log."""
    from torchtune_harness import read_log

    log = read_log(output)
    assert [line["step"] for line in log] == list(range(1, steps + 1))
    epoch = max(output.glob("epoch_*"))
    (weights,) = epoch.glob("model*.safetensors")
    before, after = load_file(model / "model.safetensors"), load_file(weights)
    assert before.keys() == after.keys() and all(tensor.isfinite().all() for tensor in after.values())
    assert (epoch / "adapter/adapter_config.json").exists() == (epoch / "adapter_model.pt").exists() == bool(adapter)
    if adapter:
        config = json.loads((epoch / "adapter/adapter_config.json").read_text())
        config["target_modules"] = {name.split(".")[-1] for name in config["target_modules"]}
        assert {name: config[name] for name in adapter} == adapter
        moved = [
            b.any() for name, b in load_file(epoch / "adapter/adapter_model.safetensors").items() if "lora_B" in name
        ]
        assert moved and all(moved)
    else:
        assert all((before[name] != after[name]).any() for name in before if "proj" in name)
    return log


QLORA = {"r": 64, "use_dora": False, "target_modules": {f"{x}_proj" for x in [*"qkvo", "gate", "up", "down"]}}
