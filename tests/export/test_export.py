"""`graft export` and `graft train --export`: their options, and what a failure leaves behind."""

import fcntl
import os
import resource
import shutil
import signal
import subprocess

import peft
import pytest
from export_harness import contents, error_between, export, make_chat_model, refusal, teach
from harness import load_model, make_adapter

SCALED = {"alpha_pattern": {"q_proj": 3}}  # So that vLLM needs it rewritten.


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny):
    return make_adapter(tmp_path_factory.mktemp("adapter"), tiny("llama"), **SCALED)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def run(tmp_path, adapter):
    for name in ("run", "run/checkpoint-1", "run/checkpoint-2"):
        shutil.copytree(adapter, tmp_path / name)
    return tmp_path / "run"


@pytest.mark.parametrize("words", ["RUN --to vllm --in-place", "--to vllm --in-place RUN", "--in-place --to=vllm RUN"])
def test_the_run_may_be_named_anywhere(graft, run, words):
    subprocess.run([graft.program, "export", *words.replace("RUN", ".").split()], cwd=run, check=True)
    assert (run / "as-trained").is_dir()


@pytest.mark.parametrize(
    ("to", "options", "named"),
    [
        ("merged", {"in_place": True}, "--in-place is for"),
        ("merged", {"output": None}, "--output is required"),
        ("merged", {"dtype": "q8_0"}, "--to gguf"),
        ("vllm", {"merge": True}, "--to merged"),
        ("vllm", {"in_place": True, "dtype": "bf16"}, "give --output"),
    ],
)
def test_options_that_would_be_ignored_are_refused(graft, run, to, options, named):
    assert named in refusal(graft, run, to, **options)


def test_an_output_must_be_new_or_empty(graft, tmp_path, run):
    for occupied in (run, run / "README.md"):
        assert "not an empty folder" in refusal(graft, run, "merged", output=occupied)
    (tmp_path / "empty").mkdir()
    identity = (tmp_path / "empty").stat().st_ino  # It may be a mount point, which no rename can replace.
    folder, _ = export(graft, run, "merged", "empty")
    assert folder.stat().st_ino == identity
    assert contents(folder) == contents(export(graft, run, "merged", "run/new/folder")[0])


@pytest.mark.parametrize(("to", "in_place"), [("merged", False), ("gguf", False), ("vllm", False), ("vllm", True)])
def test_a_full_disk_leaves_nothing_behind(graft, tmp_path, run, to, in_place):
    before = contents(tmp_path)
    output = None if in_place else tmp_path / "new" / "export"
    result = subprocess.run(
        graft.command("export", adapter=run, to=to, in_place=in_place, output=output),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    assert result.returncode == 1 and "File too large" in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("in_place", [False, True])
def test_one_bad_folder_leaves_the_others_as_they_were(graft, run, in_place):
    os.truncate(run / "checkpoint-2" / "adapter_model.safetensors", 5000)
    assert "checkpoint-2" in refusal(graft, run, "vllm", in_place=in_place)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_link_out_of_an_adapter_is_not_copied(graft, tmp_path, run, in_place):
    (run / ".git").mkdir()
    targets = {"key": tmp_path / "key", "remote": run / ".git/config", "NOTICE": tmp_path / ("0f" * 20)}
    for name, target in targets.items():
        target.write_text(name)
        (run / name).symlink_to(target)
    graft("export", adapter=run, to="vllm", **{"in_place": True} if in_place else {"output": tmp_path / "export"})
    folder = run / "as-trained" if in_place else tmp_path / "export"
    assert [name for name in targets if (folder / name).exists() and not (folder / name).is_symlink()] == ["NOTICE"]


def test_a_template_that_links_out_of_its_folder_is_refused(graft, tmp_path, run):
    (tmp_path / "key").write_text("secret")
    (run / "chat_template.jinja").symlink_to(tmp_path / "key")
    assert "chat_template.jinja: is a link out of its folder" in refusal(graft, run, "merged")


def test_a_signal_leaves_nothing_behind(graft, tmp_path, run):
    config = run / "adapter_config.json"
    text = config.read_text()
    config.unlink()
    os.mkfifo(config)  # The export waits here, with its temporary folder made.
    with subprocess.Popen(graft.command("export", adapter=run, to="merged", output=tmp_path / "export")) as process:
        with config.open("w") as pipe:
            process.send_signal(signal.SIGTERM)
            pipe.write(text)
        assert process.wait() == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == [run]


def test_in_place_spares_a_live_run_and_an_earlier_original(graft, run, adapter):
    descriptor = os.open(run, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert "a run is using it" in refusal(graft, run, "vllm", in_place=True)
    os.close(descriptor)
    graft("export", adapter=run, to="vllm", in_place=True)
    shutil.copytree(adapter, run, dirs_exist_ok=True)
    assert "as-trained" in refusal(graft, run, "vllm", in_place=True)


def test_a_run_resumes_after_an_export_in_place(graft, chat_model):
    options = {"add_tokens": "<done>", "lora_bias": True, "schedule": "constant", "warmup_steps": 0}
    unbroken = teach(graft, chat_model, {"hi": "<done>"}, "unbroken", max_steps=6, **options)
    run = teach(graft, chat_model, {"hi": "<done>"}, max_steps=3, **options)
    assert graft.json("export", adapter=run, to="vllm-0.11", in_place=True)["rewritten"] == 2
    teach(graft, chat_model, {"hi": "<done>"}, max_steps=6, resume=True, **options)
    assert (run / "adapter_model.safetensors").read_bytes() == (unbroken / "adapter_model.safetensors").read_bytes()
    assert not (run / "new_embeddings.safetensors").exists() and not list(run.glob("damaged-*"))


@pytest.mark.parametrize(
    ("target", "options", "file"),
    [
        ("merged", {"method": "qdora"}, "model.safetensors"),
        ("vllm", {"lora_rank": 64}, "adapter_model.safetensors"),
        ("vllm-0.11", {"add_tokens": "<done>", "lora_bias": True}, "new_embeddings.safetensors"),
        ("gguf", {"lora_rank": 64}, "adapter.gguf"),
        ("gguf-merged", {"method": "dora"}, "model.gguf"),
    ],
)
def test_training_ends_with_the_export(graft, chat_model, target, options, file):
    run = teach(graft, chat_model, {"hi": "yo"}, max_steps=3, export=target, **options)
    expected, _ = export(graft, run, target.removesuffix("-merged"), merge=target == "gguf-merged")
    assert (run / target / file).read_bytes() == (expected / file).read_bytes()


@pytest.mark.parametrize(
    ("target", "options", "named"),
    [
        ("vllm", {"method": "dora"}, "DoRA"),
        ("gguf", {"method": "dora"}, "DoRA"),
        ("vllm", {"modules_to_save": "lm_head"}, "head"),
        ("vllm-0.11", {"modules_to_save": "embed_tokens,lm_head", "add_tokens": "<done>"}, "base's own rows"),
        ("vllm", {"add_tokens": "<done>"}, "new tokens"),
        ("vllm", {"lora_bias": True}, "biases"),
        ("vllm", {"method": "full"}, "whole model"),
        ("merged", {"lora_bias": True, "lora_targets": "lm_head"}, "lm_head has no bias"),
    ],
)
def test_a_run_that_its_target_cannot_take_never_starts(graft, tmp_path, chat_model, rows_file, target, options, named):
    result = graft("train", 2, model=chat_model, data=rows_file, output=tmp_path / "run", export=target, **options)
    assert f"--export {target}" in result.stderr and named in result.stderr
    assert not (tmp_path / "run").exists()


def test_a_resumed_run_replaces_its_own_export_but_no_other_folder(graft, tmp_path, tiny, rows_file):
    run = tmp_path / "run"
    options = {"model": tiny("llama"), "data": rows_file, "output": run, "lr": 0.01, "resume": True}
    for steps in (3, 3, 6):
        graft("train", max_steps=steps, export="merged", **options)
        expected = peft.PeftModel.from_pretrained(load_model(tiny("llama")), run)
        assert error_between(load_model(run / "merged"), expected) < 1e-4
    export(graft, run, "vllm", "run/vllm")
    assert "in the way" in graft("train", 2, max_steps=9, export="vllm", **options).stderr
