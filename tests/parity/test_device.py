"""The CUDA backend's gradients against transformers + PEFT: emulated, or with GRAFT_DEVICE=cuda on the GPU."""

import functools
import json
import os
import subprocess

import peft
import pytest
import torch
from harness import load_model, make_adapter, make_model, make_rows, mean_loss
from safetensors.torch import load_file
from tiny_configs import FAMILIES, MIXTURES

DEVICE = os.environ.get("GRAFT_DEVICE", "cpu")
ROWS = make_rows(3)
METHODS = ["dora", "full", "lora"]
# Mixtures take LoRA, because transformers names their trained experts otherwise than a checkpoint does.
CASES = [(family, "lora" if family in MIXTURES else METHODS[index % 3]) for index, family in enumerate(FAMILIES)]


def reference_step(job, dtype):
    """Returns transformers' loss, and each trained tensor's gradient under the name that it is saved by."""
    model = load_model(job["model"]).to(dtype)
    if job["adapter"]:
        model = peft.PeftModel.from_pretrained(model, job["adapter"], is_trainable=True)
    loss = mean_loss(model, ROWS)
    loss.backward()
    gradients = {name: each.grad.float() for name, each in model.named_parameters() if each.requires_grad}
    return loss.item(), peft.get_peft_model_state_dict(model, gradients) if job["adapter"] else gradients


def distance(gradients, expected):
    assert gradients.keys() == expected.keys()
    error = sum((gradients[name] - tensor).square().sum() for name, tensor in expected.items())
    return (error / sum(tensor.square().sum() for tensor in expected.values())).sqrt().item()


def run_jobs(build, precision, listed, **layout):
    file = listed[0]["output"] / "jobs.json"
    file.write_text(json.dumps({"device": DEVICE, "precision": precision, "jobs": listed} | layout, default=str))
    result = subprocess.run([build / "tests" / "bin" / "engine_run", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return list(map(json.loads, result.stdout.splitlines()))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    made = {}
    for family, method in CASES:
        folder = tmp_path_factory.mktemp(family)
        # Flash attention takes heads whose size is a multiple of 8.
        model = make_model(folder / "model", family, **({"head_dim": 16} if "head_dim" in FAMILIES[family] else {}))
        adapter = None if method == "full" else make_adapter(folder / "start", model, use_dora=method == "dora")
        made[family] = {"model": model, "adapter": adapter, "method": method, "rows": ROWS, "steps": 1}
    return made


@pytest.fixture(scope="module")
def engine(build, jobs, tmp_path_factory):
    """engine(precision) returns Graft's loss and gradients for each family, in the form that reference_step has."""

    @functools.cache
    def run(precision, families=tuple(FAMILIES), fully_sharded=False, **layout):
        outputs = [tmp_path_factory.mktemp("run") for _ in families]
        listed = [
            jobs[family] | {"output": output, "fully_sharded": fully_sharded}
            for family, output in zip(families, outputs, strict=True)
        ]
        steps = {}
        for family, output, report in zip(families, outputs, run_jobs(build, precision, listed, **layout), strict=True):
            state = load_file(output / "checkpoint-1" / "optimizer.safetensors")
            # After one step, AdamW's running mean is a tenth of the gradient.
            means = {name.removeprefix("mean."): 10 * each for name, each in state.items() if name.startswith("mean.")}
            steps[family] = report["steps"][0]["loss"], means
        return steps

    return run


def assert_exact(step, job):
    expected_loss, expected = reference_step(job, torch.float32)
    assert step[0] == pytest.approx(expected_loss, rel=1e-4)
    assert distance(step[1], expected) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_is_exact(engine, jobs, family):
    assert_exact(engine("fp32")[family], jobs[family])


# Mixtures are left out: rounding sends some of their tokens to another expert, and no tolerance covers that.
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in MIXTURES])
def test_bf16_errs_about_as_much_as_transformers_does(engine, jobs, family):
    loss, gradients = engine("bf16")[family]
    expected_loss, expected = reference_step(jobs[family], torch.float32)
    _, theirs = reference_step(jobs[family], torch.bfloat16)
    assert loss == pytest.approx(expected_loss, rel=5e-3)
    assert 1e-4 < distance(gradients, expected) < 1.5 * distance(theirs, expected)


def test_a_resumed_run_takes_the_same_steps(build, jobs, tmp_path_factory):
    job, first, resumed, whole = jobs["llama"], *(tmp_path_factory.mktemp("run") for _ in range(3))
    listed = [job | {"output": first, "steps": 2}, job | {"output": resumed, "steps": 4, "resume": first}]
    _, ours, expected = run_jobs(build, "bf16", [*listed, job | {"output": whole, "steps": 4}])
    losses = [step["loss"] for step in expected["steps"]]
    # Flash attention's backward pass uses atomics, so a GPU's steps don't repeat to the bit.
    assert [step["loss"] for step in ours["steps"]] == pytest.approx(losses[2:], rel=1e-3 if DEVICE == "cuda" else 0)
    assert losses[3] < losses[2] < losses[0]


needs_two_devices = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")


@needs_two_devices
@pytest.mark.parametrize("layout", [{}, {"tensor_parallel_size": 2}, {"fully_sharded": True}], ids=str)
def test_two_ranks(engine, jobs, layout):
    for family, step in engine("fp32", ("llama", "mistral"), ranks=2, **layout).items():
        assert_exact(step, jobs[family])


@needs_two_devices
def test_gathering_in_bf16_changes_no_gradient(engine):
    """Each rank takes the same rows either way, and a product rounds its weight to bf16 in any case."""
    families = ("llama", "mistral", "qwen3", "qwen3_moe")
    sharded = engine("bf16", families, ranks=2, fully_sharded=True)
    for family, (loss, gradients) in engine("bf16", families, ranks=2).items():
        assert sharded[family][0] == pytest.approx(loss, rel=1e-3 if DEVICE == "cuda" else 1e-6)
        assert distance(sharded[family][1], gradients) < (2e-2 if DEVICE == "cuda" else 1e-5)
