"""GGUF models and adapters in llama.cpp, against transformers and PEFT by their logits."""

import gguf
import harness
import numpy as np
import peft
import pytest
import torch
from harness import edit_config, load_model, logits_of, make_adapter, make_model
from llama_cpp_harness import Model, refusal, to_gguf
from safetensors.torch import load_file, save_file
from tiny_configs import FAMILIES, LLAMA3

IDS = harness.IDS[:40]
SLIDING, FULL = "sliding_attention", "full_attention"


def rope(kind="default", **parameters):
    return {"rope_type": kind, "rope_theta": 300.0, **parameters}


LINEAR = rope("linear", factor=3.0)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=32)


def longrope(waves):
    factors = {"short_factor": [1 + i / 4 for i in range(waves)], "long_factor": [2.0 + i for i in range(waves)]}
    return rope("longrope", original_max_position_embeddings=24, **factors)


def model_of(folder, family, **settings):
    """Makes a tiny model, by default without the sliding windows that llama.cpp ignores."""
    plain = {"sliding_window": None} if family in ("mistral", "phi3", "qwen2") else {}
    return make_model(folder, family, **plain | settings)


def tolerance(family):
    """ggml reads GELU from an f16 table, whose relative error is 5e-4, so families with GELU need more room."""
    return 1e-2 if family.startswith(("gpt", "gemma")) else 1e-4


# llama.cpp would ignore an update to these.
IGNORED = ["per_layer_model_projection", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]


def gguf_targets(family):
    """Returns --lora-targets for an adapter that llama.cpp applies in full."""
    if "kv_lora_rank" in FAMILIES[family]:
        return "o_proj,gate_proj,up_proj,down_proj"
    if family.startswith("glm4"):
        return "q_proj,k_proj,v_proj"
    return "q_proj,o_proj,up_proj,per_layer_projection" if family == "gemma4_text" else None


def distance(ours, theirs):
    return (ours - theirs).abs().max().item()


def adapted(model, adapter):
    return peft.PeftModel.from_pretrained(load_model(model), adapter)


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
def test_adapter_and_merged_model(graft, tmp_path, family):
    model = model_of(tmp_path / "model", family)
    left_out = {"deepseek_v2": ["q_proj"], "glm4": ["o_proj", "down_proj"], "glm4_moe": ["o_proj"]}.get(family, [])
    adapter = make_adapter(tmp_path / "peft", model, exclude_modules=IGNORED + left_out)
    expected = logits_of(adapted(model, adapter), IDS)
    with Model(to_gguf(graft, model, "base", merge=True)[0]) as base:
        assert distance(base.logits(IDS), logits_of(load_model(model), IDS)) < tolerance(family)
        assert distance(base.logits(IDS), expected) > 0.3
        assert distance(base.logits(IDS, to_gguf(graft, adapter, "adapter")[0]), expected) < tolerance(family)
    with Model(to_gguf(graft, adapter, "merged", merge=True)[0]) as merged:
        assert distance(merged.logits(IDS), expected) < tolerance(family)


def deep(blocks):
    """At the 27B model's depth, llama.cpp scales attention by another rule."""
    return {"num_hidden_layers": blocks, "layer_types": None, "query_pre_attn_scalar": 8, "head_dim": 4}


# Each case is a family, its settings, and (as a control) settings that give other logits from the same weights.
SETTINGS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3}, {"rope_parameters": rope()}),
    "linear": ("llama", {"rope_parameters": LINEAR}, {"rope_parameters": rope()}),
    "yarn by table": ("granite", {"rope_parameters": YARN | {"beta_slow": 0.1}}, {"rope_parameters": YARN}),
    "yarn": ("qwen2", {"rope_parameters": YARN}, {"rope_parameters": YARN | {"attention_factor": 1.0}}),
    "yarn's amplitude": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.4}}, {"rope_parameters": YARN}),
    "partial": ("phi3", {}, {"partial_rotary_factor": 1.0, "rope_parameters": rope(rope_theta=1e4)}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {"attention_bias": False, "mlp_bias": False}),
    "heads alternate": ("gpt_bigcode", {"multi_query": False}, None),
    "no scale": ("gpt_bigcode", {"scale_attn_weights": False}, {"scale_attn_weights": True}),
    "scale by depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {"scale_attn_by_inverse_layer_idx": False}),
    "gemma2's scale": ("gemma2", {"query_pre_attn_scalar": 3}, {"query_pre_attn_scalar": 12}),
    "gemma3's scale": ("gemma3_text", {"query_pre_attn_scalar": 3}, {"query_pre_attn_scalar": 12}),
    "gemma2 27b": ("gemma2", deep(46), {"query_pre_attn_scalar": 28}),
    "period": (
        "gemma2",
        {"num_hidden_layers": 4, "layer_types": [SLIDING, SLIDING, FULL, SLIDING]},
        {"layer_types": [SLIDING, FULL] * 2},
    ),
    "gemma2's linear": ("gemma2", {"rope_parameters": LINEAR}, {"rope_parameters": rope()}),
    "gemma2's yarn": ("gemma2", {"rope_parameters": YARN}, {"rope_parameters": rope()}),
    "no windows": ("gemma2", {"layer_types": [FULL] * 2, "sliding_window": 5}, {"layer_types": [SLIDING, FULL]}),
    "gemma3's ropes": (
        "gemma3_text",
        {"layer_types": [SLIDING, FULL], "rope_parameters": {FULL: LINEAR, SLIDING: rope(rope_theta=20.0)}},
        {"rope_parameters": {FULL: LINEAR, SLIDING: rope(rope_theta=1e4)}},
    ),
    "gemma3's yarn": (
        "gemma3_text",
        {"layer_types": [SLIDING, FULL], "rope_parameters": {FULL: YARN, SLIDING: rope()}},
        {"rope_parameters": {FULL: rope(), SLIDING: rope()}},
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", SETTINGS)
def test_settings(graft, tmp_path, name):
    family, settings, others = SETTINGS[name]
    model = model_of(tmp_path / "model", family, **settings)
    adapter = make_adapter(tmp_path / "peft", model)
    with Model(to_gguf(graft, model, "base", merge=True)[0]) as base:
        ours = base.logits(IDS, to_gguf(graft, adapter, "adapter")[0])
    assert distance(ours, logits_of(adapted(model, adapter), IDS)) < tolerance(family)
    if others:
        edit_config(model, lambda config: config.update(others))
        assert distance(ours, logits_of(adapted(model, adapter), IDS)) > 10 * tolerance(family)


@pytest.mark.parametrize(("family", "waves"), [("phi3", 3), ("llama", 6)])
def test_longrope_is_short_by_default_and_long_in_a_long_context(graft, tmp_path, family, waves):
    settings = {"original_max_position_embeddings": 24} if family == "phi3" else {}
    model = model_of(tmp_path / "model", family, rope_parameters=longrope(waves), **settings)
    file, said = to_gguf(graft, model, "base", merge=True)
    assert "long_factor" in said
    with Model(file) as base:
        assert base.context_length == 24
        assert distance(base.logits(IDS[:24]), logits_of(load_model(model), IDS[:24])) < 1e-4
        assert distance(base.logits(IDS, context=512), logits_of(load_model(model), IDS)) < 1e-4
        assert distance(base.logits(IDS[:24], context=512), base.logits(IDS[:24])) > 0.1


@pytest.mark.parametrize("family", ["mistral", "phi3"])
def test_context_ends_at_a_window_that_llama_cpp_ignores(graft, tmp_path, family):
    model = model_of(tmp_path / "model", family, sliding_window=20)
    file, said = to_gguf(graft, model, "base", merge=True)
    assert "ignores sliding_window" in said
    with Model(file) as base:
        assert base.context_length == 20
        ours, theirs = base.logits(IDS, context=256), logits_of(load_model(model), IDS)
    assert distance(ours[:20], theirs[:20]) < 1e-4
    assert distance(ours[20], theirs[20]) > 1e-2


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("gpt2", {"activation_function": "silu"}, "activation_function"),
        ("qwen2", {"head_dim": 12}, "head_dim"),
        ("qwen2", {"rope_parameters": LLAMA3}, "rope_type = llama3"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("gemma4_text", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 2.0}}, "beta_fast"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma2", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("gemma2", {"layer_types": [SLIDING, SLIDING]}, "layer_types"),
        ("gemma3_text", {"rope_parameters": {FULL: rope(), SLIDING: LINEAR}}, SLIDING),
        ("gemma3_text", {"rope_parameters": {FULL: YARN | {"attention_factor": 2.0}, SLIDING: rope()}}, "attention_f"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(graft, tmp_path, family, settings, named):
    assert named in refusal(graft, model_of(tmp_path / "model", family, **settings), merge=True)


ADAPTERS = {
    "scales": {"use_rslora": True, "r": 64, "rank_pattern": {"k_proj": 3}, "alpha_pattern": {r"1\.mlp\.up_proj": 40}},
    "tables": {"target_modules": ["embed_tokens", "lm_head"]},
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapter_features(graft, tmp_path, name):
    model = model_of(tmp_path / "model", "llama", tie_word_embeddings=False)
    adapter = make_adapter(tmp_path / "peft", model, **ADAPTERS[name])
    expected = logits_of(adapted(model, adapter), IDS)
    with Model(to_gguf(graft, model, "base", merge=True)[0]) as base:
        assert distance(base.logits(IDS, to_gguf(graft, adapter, "adapter")[0]), expected) < 1e-4
        assert distance(base.logits(IDS), expected) > 0.3


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "trained bias"),
        ({"modules_to_save": ["lm_head"]}, "whole weight of lm_head"),
        ({"modules_to_save": ["input_layernorm"]}, "whole weight of model.layers.0.input_layernorm"),
        ({"trainable_token_indices": [5, 9]}, "token rows"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "tied"),
    ],
)
def test_what_an_adapter_cannot_hold_is_refused_and_merges(graft, tmp_path, settings, named):
    model = model_of(tmp_path / "model", "llama", tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
    adapter = make_adapter(tmp_path / "peft", model, **settings)
    message = refusal(graft, adapter)
    assert named in message and "--merge" in message
    with Model(to_gguf(graft, adapter, "merged", merge=True)[0]) as merged:
        assert distance(merged.logits(IDS), logits_of(adapted(model, adapter), IDS)) < 1e-4


def edit_weights(file, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(tensors)
    file.unlink()
    save_file(tensors, file, {"format": "pt"})


def test_a_saved_table_that_is_not_the_bases_is_refused(graft, tmp_path):
    model = model_of(tmp_path / "model", "llama", tie_word_embeddings=False)
    adapter = make_adapter(tmp_path / "peft", model, target_modules=["lm_head"])
    name = "base_model.model.lm_head.base_layer.weight"
    edit_weights(adapter / "adapter_model.safetensors", lambda tensors: tensors[name][7].zero_())
    assert "whole weight of lm_head" in refusal(graft, adapter)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"method": "dora"}, "DoRA"),
        ({"modules_to_save": "lm_head"}, "whole weight of lm_head"),
        ({"lora_bias": True}, "lora_bias"),
    ],
)
def test_training_for_gguf_is_refused_before_step_1(graft, tiny, rows_file, tmp_path, options, named):
    run = tmp_path / "run"
    message = graft("train", status=2, model=tiny("llama"), data=rows_file, output=run, export="gguf", **options).stderr
    assert named in message and "--merge" in message
    assert not (run / "metrics.jsonl").exists()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_training_exports_an_adapter_of_any_rank(graft, rows_file, tmp_path, family):
    model, run = model_of(tmp_path / "model", family), tmp_path / "run"
    graft("train", model=model, data=rows_file, output=run, export="gguf", lora_rank=64, max_steps=4, lr=1e-2)
    (file,) = run.rglob("adapter.gguf")
    expected = logits_of(adapted(model, run), IDS)
    with Model(to_gguf(graft, model, "base", merge=True)[0]) as base:
        assert distance(base.logits(IDS, file), expected) < 1e-4
        assert distance(base.logits(IDS), expected) > 0.3


def awkward_values(tensors):
    """Plants zeros, a block too small for an f16 scale, and each halfway point between codes with its neighbours."""
    table = tensors["model.embed_tokens.weight"]
    table[0], table[1] = 0, table[1] * 1e-20
    halves = torch.arange(-126.5, 127)
    near = torch.cat([halves, halves.nextafter(halves * 2), halves.nextafter(halves * 0)])
    blocks = table[2:].view(-1, 32)[:25]
    blocks[:, 0], blocks[:, 1:] = 127, near.repeat(2)[: 25 * 31].view(25, 31)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "q8_0"])
def test_bytes_equal_the_gguf_packages(graft, tmp_path, dtype):
    model = model_of(tmp_path / "model", "mixtral", intermediate_size=104, vocab_size=17001)
    edit_weights(model / "model.safetensors", awkward_values)
    exact = gguf.GGUFReader(to_gguf(graft, model, "exact", merge=True)[0])
    rounded = gguf.GGUFReader(to_gguf(graft, model, "rounded", merge=True, dtype=dtype)[0])
    wanted = dtype.upper().replace("FP", "F")
    assert rounded.fields["general.file_type"].contents() == gguf.LlamaFileType["MOSTLY_" + wanted]
    for theirs, ours in zip(exact.tensors, rounded.tensors, strict=True):
        kind = "F16" if dtype == "q8_0" and "ffn_down" in ours.name else wanted
        kind = "F32" if "norm" in ours.name or "ffn_gate_inp" in ours.name else kind
        assert ours.tensor_type.name == kind, ours.name
        assert ours.data.tobytes() == gguf.quantize(np.array(theirs.data), ours.tensor_type).tobytes(), ours.name


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "q8_0"])
def test_rounded_adapters_run(graft, tmp_path, dtype):
    model = model_of(tmp_path / "model", "llama")
    adapter = make_adapter(tmp_path / "peft", model)
    expected = logits_of(adapted(model, adapter), IDS)
    with Model(to_gguf(graft, model, "base", merge=True)[0]) as base:
        ours = base.logits(IDS, to_gguf(graft, adapter, "adapter", dtype=dtype)[0])
        assert 0 < distance(ours, expected) < distance(base.logits(IDS), expected) / 20


@pytest.mark.parametrize(
    ("value", "dtype", "cause"),
    [(7e4, "fp16", "overflows fp16"), (1e7, "q8_0", "overflows q8_0"), (float("nan"), "bf16", "not finite")],
)
def test_values_that_the_type_cannot_hold_are_refused(graft, tmp_path, value, dtype, cause):
    model = model_of(tmp_path / "model", "llama")
    edit_weights(
        model / "model.safetensors", lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3].fill_(value)
    )
    message = refusal(graft, model, merge=True, dtype=dtype)
    assert "blk.1.ffn_up.weight" in message and cause in message
