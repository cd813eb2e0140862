"""`graft doctor`, and what the commands do without a GPU. It holds for a build with CUDA and for one without."""

import pytest


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize("options", [{}, {"kernels": "reference"}, {"precision": "fp32"}])
def test_doctor_names_what_a_run_then_uses(graft, tmp_path, tiny, rows_file, options):
    found = graft.json("doctor", **options)
    plan = graft("train", model=tiny("llama"), data=rows_file, output=tmp_path / "run", dry_run=True, **options)
    assert f"compute: {found['kernels']}," in plan.stdout
    assert (found["device"], found["gpus"], found["checks"]) == ("cpu", [], [])


def test_doctor_describes_the_build(graft, build):
    has_cuda = "GRAFT_CUDA:BOOL=ON" in (build / "CMakeCache.txt").read_text()
    found = graft.json("doctor")
    assert (found["cuda"] is not None, found["nccl"] is not None) == (has_cuda, has_cuda)
    assert found["version"] in graft("--version").stdout
    text = graft("doctor").stdout
    assert f"LibTorch {found['libtorch']}, {found['cuda'] or 'without CUDA'}" in text
    assert ("none found" if has_cuda else "not in this build") in text
    assert f"kernels: {found['kernels']}\n" in text


@pytest.mark.parametrize("command", ["doctor", "train", "pretrain", "eval", "generate", "serve"])
def test_device_cuda_is_refused_with_the_cause_and_the_way_out(graft, tmp_path, tiny, rows_file, command):
    model, output = tiny("llama"), tmp_path / "run"
    schedule = {"micro_batch_size": 1, "train_iters": 1, "lr": 1e-3}
    options = {
        "doctor": {},
        "train": {"model": model, "data": rows_file, "output": output},
        "pretrain": {"model": model, "data_path": "corpus", "output": output} | schedule,
        "eval": {"model": model, "data": rows_file},
        "generate": {"model": model, "prompt": "Hello"},
        "serve": {"model": model, "port": 0},
    }[command]
    message = graft(command, status=2, device="cuda", **options).stderr
    assert "--device cuda" in message and "use --device cpu" in message
    assert "make CUDA=1" in message or "no NVIDIA GPU was found" in message
    assert not output.exists()
