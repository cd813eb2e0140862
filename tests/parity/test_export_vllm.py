"""The vLLM layouts: against PEFT, and against transformers with vLLM's arithmetic."""

import json
import shlex
import shutil

import peft
import pytest
import torch
from export_harness import (
    TOKENS,
    contents,
    error_between,
    export,
    make_chat_model,
    refusal,
    reply,
    served,
    teach,
)
from harness import IDS, grown, load_model, logit_error, make_adapter, make_model
from safetensors.torch import load_file, save_file
from tiny_configs import VOCABULARY

PATTERNS = {"rank_pattern": {"q_proj": 9, "up_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 3.5}}
TABLES = ["q_proj", "embed_tokens", "lm_head"]
GROWN = VOCABULARY + 3
WITH_NEW_TOKENS = list(range(GROWN - 20, GROWN))
# The target, and PEFT's settings.
ADAPTERS = {
    "plain": ("vllm", {}),
    "rslora": ("vllm-0.12", {"use_rslora": True}),
    "patterns": ("vllm-0.12", PATTERNS | {"use_rslora": True}),
    "tables": ("vllm-0.12", {"target_modules": TABLES}),
    "token-rows": ("vllm-0.12", {"trainable_token_indices": {"embed_tokens": IDS[:7], "lm_head": [4]}}),
    "lora-bias": ("vllm-0.11", PATTERNS | {"lora_bias": True}),
    "all-biases": ("vllm-0.11", {"bias": "all", "target_modules": ["q_proj", "lm_head"]}),
    "both-biases": ("vllm-0.11", {"bias": "lora_only", "lora_bias": True, "target_modules": ["v_proj", "down_proj"]}),
}


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("biased"), "llama", attention_bias=True, mlp_bias=True)


def assert_converting_again_changes_nothing(graft, folder, target):
    before = contents(folder)
    assert graft.json("export", adapter=folder, to=target, in_place=True)["rewritten"] == 0
    assert contents(folder) == before
    assert contents(export(graft, folder, target, "again")[0]) == before


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_export_means_the_same_to_vllm_peft_and_graft(graft, tmp_path, biased, name):
    target, settings = ADAPTERS[name]
    adapter = make_adapter(tmp_path / "adapter", biased, **settings)
    expected = peft.PeftModel.from_pretrained(load_model(biased), adapter)
    folder, report = export(graft, adapter, target)
    assert error_between(served(biased, folder), expected) < 1e-4
    assert error_between(peft.PeftModel.from_pretrained(load_model(biased), folder), expected) < 1e-4
    assert logit_error(graft, expected, adapter=folder) < 1e-4
    assert ("--enable-lora-bias" in report["serve"]) == ("bias" in name)
    assert_converting_again_changes_nothing(graft, folder, target)


@pytest.mark.parametrize(("rank", "limit"), [(5, 8), (17, 32), (64, 64)])
def test_the_command_to_serve_with_has_room_for_the_rank(graft, tmp_path, tiny, rank, limit):
    adapter = make_adapter(tmp_path / "adapter", tiny("llama"), rank_pattern={"q_proj": rank})
    output = tmp_path / "it's here"
    printed = graft("export", adapter=adapter, to="vllm", output=output).stdout.splitlines()[-1]
    flags = ["--enable-lora", "--max-lora-rank", str(limit), "--lora-modules", f"tuned={output}"]
    assert shlex.split(printed) == ["vllm", "serve", str(tiny("llama")), *flags]


@pytest.mark.parametrize(
    ("family", "target", "settings", "named"),
    [
        ("llama", "vllm-0.11", {"use_dora": True}, "DoRA"),
        ("llama", "vllm-0.12", {"use_dora": True}, "DoRA"),
        ("llama", "vllm-0.11", {"modules_to_save": ["lm_head"]}, f"{VOCABULARY} of the base's own rows"),
        ("llama", "vllm-0.12", {"modules_to_save": ["lm_head"]}, f"{VOCABULARY} of the base's own rows"),
        ("qwen3", "vllm-0.12", {"trainable_token_indices": [5, 9]}, "2 of the base's own rows"),
        ("gemma2", "vllm-0.11", {"target_modules": TABLES}, "head of gemma2 models"),
        ("llama", "vllm-0.11", {"modules_to_save": ["norm"]}, "whole weight of model.layers.0.input_layernorm"),
        ("llama", "vllm-0.12", {"vocabulary": GROWN}, "new tokens"),
        ("llama", "vllm-0.11", {"vocabulary": VOCABULARY + 513}, "513 new tokens"),
        ("llama", "vllm-0.12", {"lora_bias": True}, "biases"),
        ("llama", "vllm-0.11", {"lora_bias": True, "target_modules": ["lm_head"]}, "bias of lm_head"),
        ("llama", "vllm-0.12", {"r": 513, "target_modules": ["q_proj"]}, "rank of 513"),
        ("gpt_bigcode", "vllm-0.11", {"bias": "all"}, "bias of transformer.h.0.ln_1"),
        ("gpt_bigcode", "vllm-0.12", {"target_modules": ["wpe"]}, "transformer.wpe"),
        ("mixtral", "vllm-0.12", {}, "--lora-targets q_proj"),
    ],
)
def test_what_vllm_cannot_apply_is_refused(graft, tmp_path, tiny, family, target, settings, named):
    message = refusal(graft, make_adapter(tmp_path / "adapter", tiny(family), **settings), target)
    assert named in message and "merged" in message


@pytest.mark.parametrize(("family", "targets"), [("gpt2", ["c_attn"]), ("gemma2", TABLES)])
def test_a_family_that_vllm_cannot_adapt_is_named(graft, tmp_path, tiny, family, targets):
    adapter = make_adapter(tmp_path / "adapter", tiny(family), target_modules=targets)
    assert f"{family} models" in graft("export", adapter=adapter, to="vllm", output=tmp_path / "export").stderr


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_a_taught_token_is_emitted_from_every_layout(graft, tmp_path, tied):
    model = make_chat_model(tmp_path / "model", tie_word_embeddings=tied)
    run = teach(graft, model, {"hi": "yo<done>", "<done>": "ok"}, add_tokens="<done>", embedding_multiple=8)
    merged, _ = export(graft, run, "merged", "merged")
    folder, report = export(graft, run, "vllm-0.11")
    assert "--tokenizer" in report["serve"]
    rows = load_file(folder / "new_embeddings.safetensors")
    assert rows["input_embeddings"].shape == rows["output_embeddings"].shape == (264 - TOKENS, 64)
    for prompt, answer in {"hi": "yo<done>", "<done>": "ok"}.items():
        assert reply(load_model(merged), merged, prompt) == answer + "</s>"
        assert reply(served(model, folder), folder, prompt) == answer + "</s>"
    for each in (run, merged, folder, folder / "checkpoint-80"):
        assert graft.json("generate", model=each, prompt="hi")["tokens"][-1] == TOKENS
    assert_converting_again_changes_nothing(graft, folder, "vllm-0.11")


def test_a_new_token_inside_a_roomy_table_is_not_dropped(graft, tmp_path):
    model = make_chat_model(tmp_path / "model", rows=TOKENS + 1)
    run = teach(graft, model, {"hi": "<a><b>"}, add_tokens=["<a>", "<b>"], max_steps=2)
    assert "new token '<a>'" in refusal(graft, run, "vllm-0.11")


def make_fms_run(folder, model, dtype=torch.float32, **settings):
    """Writes a run as fms-hf-tuning does after adding tokens, with whole embeddings in the result and each
    checkpoint."""
    for name, deviation in {".": 0.05, "checkpoint-5": 0.02, "checkpoint-10": 0.04}.items():
        weights = make_adapter(folder / name, model, deviation, GROWN, **settings) / "adapter_model.safetensors"
        save_file({name: tensor.to(dtype, copy=True) for name, tensor in load_file(weights).items()}, weights)
    (folder / "added_tokens_info.json").write_text(json.dumps({"num_new_tokens": 3, "new_embedding_size": GROWN}))
    (folder / "checkpoint-5" / "trainer_state.json").write_text("{}")
    (folder / "checkpoint-5" / "optimizer.pt").write_text("moments")
    return folder


@pytest.mark.parametrize(
    ("tied", "settings"),
    [(False, {}), (True, {}), (False, {"target_modules": TABLES})],
    ids=["untied", "tied", "adapted"],
)
def test_fms_hf_tunings_whole_tables_leave_every_folder(graft, tmp_path, tied, settings):
    model = make_model(tmp_path / "model", "llama", tie_word_embeddings=tied)
    run = make_fms_run(tmp_path / "run", model, **settings)
    original = shutil.copytree(run, tmp_path / "original")
    output = tmp_path / "export"
    graft("export", adapter=run, to="vllm-0.11", output=output)
    assert contents(run) == contents(original)
    assert (output / "checkpoint-5" / "trainer_state.json").exists() and not list(output.rglob("optimizer.pt"))

    assert "as-trained" in graft("export", adapter=run, to="vllm-0.11", in_place=True).stdout
    for name in (".", "checkpoint-5", "checkpoint-10"):
        expected = peft.PeftModel.from_pretrained(grown(load_model(model), GROWN), original / name)
        assert error_between(served(model, output / name), expected, WITH_NEW_TOKENS) < 1e-4
        for file in ("adapter_config.json", "adapter_model.safetensors", "new_embeddings.safetensors"):
            assert (run / name / file).read_bytes() == (output / name / file).read_bytes()
    assert contents(run / "checkpoint-5" / "as-trained") == contents(original / "checkpoint-5")
    assert graft.json("export", adapter=run, to="vllm-0.11", in_place=True)["rewritten"] == 0


def test_rounded_tables_keep_their_type_and_do_not_count_as_trained(graft, tmp_path, tiny):
    run = make_fms_run(tmp_path / "run", tiny("llama"), torch.bfloat16)
    for name in ("adapter_config.json", "adapter_model.safetensors"):  # A run may have only checkpoints.
        (run / name).unlink()
    graft("export", adapter=run, to="vllm-0.11", output=tmp_path / "export")
    tables = load_file(run / "checkpoint-10" / "adapter_model.safetensors")
    expected = {
        "input_embeddings": tables["base_model.model.model.embed_tokens.weight"][-3:],
        "output_embeddings": tables["base_model.model.lm_head.weight"][-3:],
    }
    rows = load_file(tmp_path / "export" / "checkpoint-10" / "new_embeddings.safetensors")
    torch.testing.assert_close(rows, expected, rtol=0, atol=0)
