"""Weights that are overwritten in place, as `cp` does, or truncated, while a run or a server uses them."""

import os
import shutil
import signal
import subprocess

import pytest
from export_harness import make_chat_model
from harness import make_adapter, read_metrics, result_of
from serving_harness import serve, wait_for

STEPS = 150


def overwrite(file):
    """With other weights of the same shapes."""
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    file.write_bytes(content[:start] + content[start + 4 :] + content[start : start + 4])


def truncate(file):
    os.truncate(file, 0)


@pytest.mark.parametrize(("method", "change"), [("lora", overwrite), ("qdora", truncate)])
def test_a_run_is_unaffected(graft, tmp_path, tiny, rows_file, method, change):
    model = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    options = {"model": model, "data": rows_file, "method": method, "max_steps": STEPS, "batch_size": 2, "threads": 1}
    graft("train", output=tmp_path / "unbroken", **options)

    run = tmp_path / "run"
    with subprocess.Popen(graft.command("train", output=run, **options), stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: (run / "metrics.jsonl").exists() and read_metrics(run), "the first step")
        process.send_signal(signal.SIGSTOP)
        steps_before = len(read_metrics(run))
        change(model / "model.safetensors")
        process.send_signal(signal.SIGCONT)
    assert process.returncode == 0 and steps_before < STEPS
    assert result_of(run) == result_of(tmp_path / "unbroken")


@pytest.mark.parametrize(("method", "change"), [("lora", overwrite), ("full", overwrite), ("qlora", truncate)])
def test_a_change_before_the_first_step_stops_the_run(graft, tmp_path, tiny, rows_file, method, change):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    pipe, run = tmp_path / "pipe.jsonl", tmp_path / "run"
    os.mkfifo(pipe)
    words = graft.command("train", model=model, data=pipe, output=run, max_steps=2, threads=1, method=method)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        with pipe.open("w") as rows:  # The run opens its data after its weights.
            change(model / "model.safetensors")
            rows.write(rows_file.read_text())
        assert "while it was being read" in process.stderr.read()
    assert process.returncode == 1
    assert not list(run.glob("checkpoint-*")) and not ((run / "metrics.jsonl").exists() and read_metrics(run))


@pytest.mark.parametrize(
    ("options", "change"), [({}, overwrite), ({"quantization": "nf4", "tensor_parallel_size": 2}, truncate)]
)
def test_a_server_is_unaffected(build, tmp_path, options, change):
    model = make_chat_model(tmp_path / "model", tie_word_embeddings=False)
    inside = tmp_path / "adapters"
    early = make_adapter(inside / "early", model)
    # It uses the base's embedding, which each rank then needs whole.
    late = make_adapter(inside / "late", model, modules_to_save=["lm_head"], target_modules=["embed_tokens", "q_proj"])
    options = options | {"served_model_name": "base", "threads": 1, "kv_cache_memory_bytes": "16MiB"}
    with serve(build, model, {"early": early}, adapter_dir=inside, **options) as server:

        def answers(*names):
            return [server.complete([1, 5, 9], name, max_tokens=4, logprobs=1).logprobs for name in names]

        assert server.load("late", late).status == 200
        expected = answers("base", "early", "late")
        assert server.unload("late").status == 200
        answers("base")  # Which drops the adapter's weights.

        change(model / "model.safetensors")
        change(early / "adapter_model.safetensors")
        assert server.load("late", late).status == 200
        assert answers("base", "early", "late") == expected
