"""`graft export --to merged` against transformers and PEFT."""

import json
import os
import subprocess

import peft
import pytest
import torch
from export_harness import (
    CUSTOM_TEMPLATE,
    END_OF_TURN,
    error_between,
    export,
    make_chat_model,
    prompt_ids,
    refusal,
    reply,
    teach,
)
from harness import IDS, grown, load_model, logits_of, make_adapter, make_model, write_rows
from safetensors.torch import load_file
from tiny_configs import FAMILIES, VOCABULARY


def features(embedding, block):
    tables = [block, embedding, "lm_head"]
    return {
        "scales": {"use_rslora": True, "rank_pattern": {block: 2}, "alpha_pattern": {rf"1\..*{block}": 3.5}},
        "regex": {"target_modules": rf".*\.1\..*{block}"},
        "layers": {"target_modules": [block], "layers_to_transform": [0]},
        "tables": {"target_modules": tables},
        "dora": {"target_modules": tables, "use_dora": True},
        "saved": {"modules_to_save": ["lm_head", block, "norm" if embedding != "wte" else "ln_f"]},
        "saved-and-tied": {"modules_to_save": [embedding], "ensure_weight_tying": True},
        "token-rows": {"trainable_token_indices": [IDS[0], VOCABULARY + 1], "vocabulary": VOCABULARY + 3},
        "lora-bias": {"lora_bias": True},
        "all-biases": {"bias": "all", "target_modules": [block]},
        "adapted-biases": {"bias": "lora_only", "target_modules": [block]},
    }


FEATURES = {"llama": features("embed_tokens", "up_proj"), "gpt2": features("wte", "c_fc")}
ANSWERS = {"hi": "yo", "bye": "see you", "2+2": "four", "sky": "blue"}


def check_merge(graft, model, **settings):
    adapter = make_adapter(graft.scratch / "adapter", model, **settings)
    expected = peft.PeftModel.from_pretrained(grown(load_model(model), settings.get("vocabulary")), adapter)
    folder, report = export(graft, adapter, "merged")
    assert not (folder / "adapter_config.json").exists()
    assert error_between(load_model(folder), expected) < 1e-4
    assert (logits_of(load_model(model), IDS) - logits_of(expected, IDS)[:, :VOCABULARY]).abs().max() > 1e-2
    assert report["logit_drift"]["max"] < 1e-4


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_merges(graft, tiny, family):
    check_merge(graft, tiny(family))


@pytest.mark.parametrize("feature", FEATURES["llama"])
@pytest.mark.parametrize("family", FEATURES)
def test_every_feature_merges(graft, tmp_path, tiny, family, feature):
    needs_biases = family == "llama" and feature.endswith("biases")
    model = make_model(tmp_path / "model", family, attention_bias=True, mlp_bias=True) if needs_biases else tiny(family)
    check_merge(graft, model, **FEATURES[family][feature])


def test_a_bias_with_nowhere_to_go_is_refused(graft, tmp_path, tiny):
    adapter = make_adapter(tmp_path / "adapter", tiny("mistral"), lora_bias=True)
    assert "q_proj has no bias" in refusal(graft, adapter, "merged")


def test_weights_are_rounded_to_the_bases_type_or_the_chosen_one(graft, tmp_path):
    model = make_model(tmp_path / "model", "llama", torch.bfloat16)
    adapter = make_adapter(tmp_path / "adapter", model)
    exact, _ = export(graft, adapter, "merged", "exact", dtype="fp32")
    drifts = []
    for flag, dtype in [(None, torch.bfloat16), ("fp16", torch.float16)]:
        folder, report = export(graft, adapter, "merged", str(flag), dtype=flag)
        assert f"torch.{json.loads((folder / 'config.json').read_text())['dtype']}" == str(dtype)
        assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {dtype}
        assert 1 / 3 < report["logit_drift"]["max"] / error_between(load_model(folder), load_model(exact)) < 3
        drifts.append(report["logit_drift"]["max"])
    assert drifts[0] > 3 * drifts[1] > 1e-4


def test_a_value_that_overflows_fp16_is_refused(graft, tmp_path, tiny):
    adapter = make_adapter(tmp_path / "adapter", tiny("llama"), deviation=1e6, target_modules=["down_proj"])
    message = refusal(graft, adapter, "merged", dtype="fp16")
    assert "layers.0.mlp.down_proj.weight" in message and "bf16" in message


def test_transformers_reads_the_shards(graft, tmp_path, tiny):
    adapter = make_adapter(tmp_path / "adapter", tiny("llama"))
    folder, _ = export(graft, adapter, "merged", max_shard_size="100kB")
    shards = [load_file(path) for path in folder.glob("*.safetensors")]
    assert len(shards) > 3 and all(sum(tensor.nbytes for tensor in shard.values()) <= 100_000 for shard in shards)
    assert error_between(load_model(folder), peft.PeftModel.from_pretrained(load_model(tiny("llama")), adapter)) < 1e-4


@pytest.mark.unsanitized
def test_the_model_never_becomes_resident(graft, tmp_path, tiny):
    def peak(model, name):
        command = graft.command("export", model=model, to="merged", output=tmp_path / name)
        # A child's peak memory starts at its parent's size, so the program is started from a small shell.
        timed = [
            "bash",
            "-c",
            '"$@" >/dev/null & while grep -s VmHWM /proc/$!/status; do sleep 0.01; done; wait $!',
            "-",
        ]
        return int(subprocess.check_output(timed + command).split()[-2]) * 1024

    model = make_model(tmp_path / "model", "llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=16)
    size = os.path.getsize(model / "model.safetensors")
    assert peak(model, "large") - peak(tiny("llama"), "small") < size / 3


def test_a_fully_tuned_model_changes_its_type(graft, tmp_path, tiny, rows_file):
    graft("train", model=tiny("gpt2"), data=rows_file, output=tmp_path / "run", method="full")
    folder, _ = export(graft, tmp_path / "run", "merged", dtype="bf16")
    exact, rounded = load_model(tmp_path / "run").state_dict(), load_model(folder).state_dict()
    torch.testing.assert_close(rounded, exact, rtol=torch.finfo(torch.bfloat16).eps, atol=0)
    # A model with no update to preserve is simply rounded to the nearest value.
    plain, _ = export(graft, tiny("gpt2"), "merged", "plain", dtype="bf16")
    assert error_between(load_model(plain), load_model(tiny("gpt2")).bfloat16().float()) == 0
    assert "whole model" in refusal(graft, tmp_path / "run", "vllm")


@pytest.mark.parametrize(("method", "tied"), [("qlora", False), ("qdora", True)])
def test_a_quantised_run_merges_into_the_weights_it_was_trained_against(graft, tmp_path, method, tied):
    model = make_chat_model(tmp_path / "model", tie_word_embeddings=tied, head_dim=8, intermediate_size=128)
    run = teach(graft, model, ANSWERS, method=method)
    expected = peft.PeftModel.from_pretrained(load_model(model, nf4=True), run)
    folder, report = export(graft, run, "merged")
    assert report["quantization"] == "nf4" and report["logit_drift"]["max"] < 1e-4
    assert error_between(load_model(folder), expected) < 1e-4
    for prompt, answer in ANSWERS.items():
        assert reply(load_model(folder), folder, prompt) == answer + "</s>"

    other = tmp_path / "other"
    result = graft("export", adapter=run, to="merged", output=other, quantization="none")
    assert "unquantised weights" in result.stdout and "trained on NF4" in result.stderr
    assert error_between(load_model(other), expected) > 0.1


def test_the_template_and_its_stop_token_travel_with_every_export(graft, tmp_path):
    model = make_chat_model(tmp_path / "model")
    (tmp_path / "custom.jinja").write_text(CUSTOM_TEMPLATE)
    run = teach(graft, model, ANSWERS, chat_template=tmp_path / "custom.jinja")
    row = write_rows(tmp_path / "one.jsonl", [{"prompt": "hi", "completion": "yo"}])
    trained = graft.json("data", model=model, data=row, chat_template=tmp_path / "custom.jinja")
    (tmp_path / "custom.jinja").unlink()
    assert trained["input_ids"][-1] == END_OF_TURN and trained["input_ids"][:-3] != prompt_ids(model, "hi")

    merged, _ = export(graft, run, "merged", "merged")
    adapter, report = export(graft, run, "vllm", "vllm")
    assert report["serve"][-4:] == ["--tokenizer", str(adapter), "--generation-config", str(adapter)]
    for folder in (run, adapter, merged):
        loaded = load_model(merged) if folder == merged else peft.PeftModel.from_pretrained(load_model(model), folder)
        assert prompt_ids(folder, "hi") == trained["input_ids"][:-3]
        assert reply(loaded, folder, "hi") == "yo<end>"
        assert graft.json("generate", model=folder, prompt="hi")["text"] == "yo"
