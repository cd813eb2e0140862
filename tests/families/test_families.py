"""Every model family and each of its settings, against transformers and PEFT."""

import pytest
import torch
import transformers
from harness import (
    IDS,
    edit_config,
    load_model,
    logit_error,
    make_model,
    make_rows,
    mean_loss,
    read_metrics,
    write_rows,
)
from megatron_harness import write_corpus
from tiny_configs import FAMILIES, LLAMA3, MIXED_LAYERS
from training import compare_training

PLAIN = {"rope_type": "default", "rope_theta": 500.0}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 4.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.7, "factor": 2.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
PHI3_LONG = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 40}


def by_layer(full, sliding=PLAIN):
    return {"full_attention": full, "sliding_attention": sliding | {"rope_theta": 30.0}}


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "rope_parameters", LLAMA3 | {"rope_theta": 10000.0}),
        ("llama", "rope_parameters", PLAIN),
        ("llama", "rms_norm_eps", 0.01),
        ("llama", "attention_bias", True),
        ("llama", "mlp_bias", True),
        ("llama", "hidden_act", "gelu_pytorch_tanh"),
        ("mistral", "sliding_window", 5),
        ("mixtral", "num_experts_per_tok", 3),
        ("mixtral", "sliding_window", 17),
        ("mixtral", "rope_parameters", PLAIN | {"rope_theta": 10000.0}),
        ("granite", "embedding_multiplier", 3.0),
        ("granite", "attention_multiplier", 0.2),
        ("granite", "residual_multiplier", 0.6),
        ("granite", "logits_scaling", 2.0),
        ("granite", "attention_bias", True),
        ("gpt2", "layer_norm_epsilon", 0.01),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "activation_function", "silu"),
        ("gpt_bigcode", "scale_attn_weights", False),
        ("qwen2", "use_sliding_window", True),
        ("qwen2", "layer_types", MIXED_LAYERS),
        ("qwen3", "attention_bias", True),
        ("gemma2", "query_pre_attn_scalar", 20),
        ("gemma2", "attn_logit_softcapping", 2.0),
        ("gemma2", "final_logit_softcapping", 3.0),
        ("gemma2", "sliding_window", 17),
        ("gemma2", "hidden_activation", "silu"),
        ("gemma2", "layer_types", MIXED_LAYERS[::-1]),
        ("gemma3_text", "layer_types", MIXED_LAYERS),
        ("gemma3_text", "final_logit_softcapping", 3.0),
        ("gemma3_text", "rope_parameters", by_layer(LINEAR)),
        ("phi3", "sliding_window", 17),
        ("ministral3", "sliding_window", 17),
        ("qwen3_5_text", "attention_bias", True),
        ("qwen3_5_text", "rms_norm_eps", 0.01),
        ("qwen3_5_text", "rope_parameters", PLAIN),
        ("gemma4_text", "sliding_window", 5),
        ("gemma4_text", "final_logit_softcapping", 2.0),
        ("gemma4_text", "rms_norm_eps", 0.01),
        ("gemma4_text", "attention_bias", True),
        ("gemma4_text", "hidden_activation", "silu"),
        ("gemma4_text", "rope_parameters", by_layer(PLAIN | PROPORTIONAL)),
        ("qwen3_moe", "norm_topk_prob", True),
        ("qwen3_moe", "attention_bias", True),
        ("lfm2", "norm_eps", 0.01),
        ("lfm2", "rope_parameters", PLAIN),
        ("smollm3", "no_rope_layers", [0, 1, 1, 1]),
        ("smollm3", "rope_parameters", PLAIN),
        ("lfm2_moe", "norm_topk_prob", False),
        ("lfm2_moe", "routed_scaling_factor", 1.7),
        ("olmo3", "sliding_window", 5),
        ("olmo3", "layer_types", MIXED_LAYERS * 2),
        ("olmo3", "attention_bias", True),
        ("glm4", "rope_parameters", PLAIN),
        ("glm4_moe", "use_qk_norm", True),
        ("glm4_moe", "topk_group", 2),
        ("glm4_moe", "norm_topk_prob", False),
        ("glm4_moe_lite", "routed_scaling_factor", 1.2),
        ("glm4_moe_lite", "rope_interleave", False),
        ("deepseek_v2", "topk_method", "group_limited_greedy"),
        ("deepseek_v2", "routed_scaling_factor", 1.6),
        ("deepseek_v3", "topk_group", 2),
        ("deepseek_v3", "attention_bias", True),
        ("deepseek_v3", "rope_parameters", YARN | {"mscale": 0.7, "mscale_all_dim": 2.0}),
        ("gpt_oss", "sliding_window", 5),
        ("gpt_oss", "layer_types", MIXED_LAYERS[::-1]),
        ("gpt_oss", "num_experts_per_tok", 2),
        ("granitemoehybrid", "position_embedding_type", "rope"),
        ("granitemoehybrid", "residual_multiplier", 0.6),
        ("granitemoehybrid", "time_step_limit", [0.5, 0.9]),
        ("granitemoehybrid", "mamba_proj_bias", True),
        ("nemotron_h", "time_step_min", 0.09),
        ("nemotron_h", "use_bias", True),
        ("nemotron_h", "layer_norm_epsilon", 0.01),
        ("falcon_h1", "mamba_rms_norm", True),
        ("falcon_h1", "mamba_norm_before_gate", False),
        ("falcon_h1", "projectors_bias", True),
        ("falcon_h1", "mlp_bias", True),
        ("falcon_h1", "key_multiplier", 0.6),
        ("falcon_h1", "ssm_multipliers", [1.2, 0.9, 0.7, 1.4, 0.5]),
        ("falcon_h1", "mlp_multipliers", [1.3, 0.8]),
    ],
)
def test_each_setting_matches_and_matters(graft, tmp_path, family, key, value):
    model = make_model(tmp_path / "model", family, **{key: value})
    expected = load_model(model)
    assert logit_error(graft, expected, model=model) < 1e-4
    edit_config(model, lambda config: config.pop(key))
    assert logit_error(graft, expected, model=model) > 1e-2


@pytest.mark.parametrize(
    ("family", "settings", "dropped"),
    [
        ("llama", {"rope_parameters": LINEAR}, "rope_type"),
        ("llama", {"rope_parameters": LLAMA3}, "rope_type"),
        ("qwen2", {"rope_parameters": YARN}, "rope_type"),
        ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.5}}, "attention_factor"),
        ("qwen2", {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 1.0}}, "mscale"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 1.5}}, "beta_fast"),
        ("qwen3", {"rope_parameters": YARN | {"beta_slow": 0.1}}, "beta_slow"),
        ("qwen3", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("phi3", PHI3_LONG, "rope_type"),
        ("phi3", PHI3_LONG | {"rope_parameters": LONGROPE | {"attention_factor": 0.8}}, "attention_factor"),
        ("phi3", {}, "partial_rotary_factor"),
        ("qwen3_5_text", {"rope_parameters": YARN}, "rope_type"),
        ("qwen3_5_text", {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ],
)
def test_each_rope_setting_matches_and_matters(graft, tmp_path, family, settings, dropped):
    model = make_model(tmp_path / "model", family, **settings)
    expected = load_model(model)
    for length in (40, 41, 100):
        assert logit_error(graft, expected, IDS[:length], model=model) < 1e-4
    edit_config(model, lambda config: (config["rope_parameters"].pop(dropped), config.pop(dropped, None)))
    assert logit_error(graft, expected, model=model) > 1e-2


def older_rope(config):
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["rope_scaling"]["type"] = config["rope_scaling"].pop("rope_type").replace("longrope", "su")
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)


def older_gemma3(config):
    config["rope_local_base_freq"] = config["rope_parameters"]["sliding_attention"]["rope_theta"]
    config["rope_parameters"] = config["rope_parameters"]["full_attention"]
    config["sliding_window_pattern"] = 2
    older_rope(config)


def published_gemma4(config):
    del config["per_layer_config"]
    config |= {"global_head_dim": 16, "num_global_key_value_heads": 1}


def published_lfm2(config):
    older_rope(config)
    config |= {"full_attn_idxs": [1], "block_ff_dim": config.pop("intermediate_size")}
    config["tie_embedding"] = config.pop("tie_word_embeddings")


@pytest.mark.parametrize(
    ("family", "settings", "respell"),
    [
        ("llama", {}, older_rope),
        ("qwen2", {"rope_parameters": YARN}, older_rope),
        ("gemma2", {}, older_rope),
        ("phi3", PHI3_LONG, older_rope),
        ("gemma3_text", {"rope_parameters": by_layer(LINEAR)}, older_gemma3),
        ("gemma4_text", {}, published_gemma4),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}, published_gemma4),
        ("lfm2", {"block_ffn_dim_multiplier": 1.5, "tie_word_embeddings": False}, published_lfm2),
    ],
)
def test_older_spelling_of_the_config(graft, tmp_path, family, settings, respell):
    model = make_model(tmp_path / "model", family, **settings)
    expected = load_model(model)
    edit_config(model, respell)
    assert logit_error(graft, expected, model=model) < 1e-4


def test_heads_that_alternate_are_not_read_as_gpt2s(graft, tmp_path):
    model = make_model(tmp_path / "model", "gpt_bigcode", multi_query=False)
    assert logit_error(graft, load_model(model), model=model) < 1e-4
    compare_training(graft, tmp_path, model, "lora", make_rows(8), steps=6)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_on_both_kinds_of_kernel(graft, tiny, family):
    for kernels in ("fused", "reference"):
        assert logit_error(graft, load_model(tiny(family)), model=tiny(family), kernels=kernels) < 1e-4


@pytest.mark.sampled
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama", "gpt2"}))
def test_twenty_steps(graft, tmp_path, tiny, family, method):
    options = {"micro_batch_tokens": 1, "recompute_blocks": 1}
    compare_training(graft, tmp_path, tiny(family), method, make_rows(14), **options)


# These families have mixers that Llama lacks.
OTHER_MIXERS = ["gemma4_text", "lfm2", "qwen3_5_text", "falcon_h1", "olmo3", "glm4"]


@pytest.mark.sampled
@pytest.mark.parametrize("method", ["dora", "qlora", "qdora"])
@pytest.mark.parametrize("family", OTHER_MIXERS)
def test_the_other_methods(graft, tmp_path, tiny, family, method):
    compare_training(graft, tmp_path, tiny(family), method, make_rows(8), steps=6)


@pytest.mark.parametrize("family", OTHER_MIXERS)
def test_integer_precisions_track_fp32(graft, tmp_path, tiny, rows_file, family):
    def losses(precision):
        run = tmp_path / precision
        graft("train", model=tiny(family), data=rows_file, output=run, max_steps=5, lr=3e-3, precision=precision)
        return [line["loss"] for line in read_metrics(run)]

    exact = losses("fp32")
    assert losses("int16") == pytest.approx(exact, rel=1e-3)
    assert losses("int8") == pytest.approx(exact, rel=3e-2)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "gemma4_text"])
def test_it_learns_from_scratch(graft, tmp_path, tiny, family):
    corpus = write_corpus(tmp_path / "corpus", [list(range(3 + start % 7, 40)) for start in range(200)])
    options = {"data_path": corpus, "split": "1,0,0", "seq_length": 32, "micro_batch_size": 4, "train_iters": 30}
    graft("pretrain", model=tiny(family), from_scratch=True, output=tmp_path / "run", lr=1e-2, **options)
    losses = [line["loss"] for line in read_metrics(tmp_path / "run")]
    assert losses[-1] < losses[0] / 3
    trained = load_model(tmp_path / "run")
    rates = [each for name, each in trained.named_parameters() if name.endswith("A_log")]
    assert family == "gemma4_text" or rates[0].std() > 0.1
    assert logit_error(graft, trained, model=tmp_path / "run") < 1e-4


def test_the_padding_tokens_embedding_takes_no_gradient_from_the_input(graft, tmp_path):
    model = make_model(tmp_path / "model", "llama", pad_token_id=5)
    compare_training(graft, tmp_path, model, "full", make_rows(8), steps=6)


def test_an_adapter_balances_the_experts_when_the_config_says_so(graft, tmp_path):
    model = make_model(tmp_path / "model", "mixtral", output_router_logits=True)
    run, _ = compare_training(graft, tmp_path, model, "lora", make_rows(4), steps=4)
    start = graft.json("eval", adapter=tmp_path / "start", data=tmp_path / "rows.jsonl")
    assert read_metrics(run)[0]["loss"] > start["loss"] + 0.9


def test_longrope_treats_each_row_as_if_alone(graft, tmp_path):
    model = make_model(tmp_path / "model", "phi3", **PHI3_LONG)
    rows = [{"input_ids": IDS[:length], "labels": [-100] * 20 + IDS[20:length]} for length in (30, 40, 41, 90)]
    reference = load_model(model)
    counts = [len(row["input_ids"]) - 20 for row in rows]
    expected = sum(mean_loss(reference, [row]).item() * count for row, count in zip(rows, counts, strict=True))
    result = graft.json("eval", model=model, data=write_rows(tmp_path / "rows.jsonl", rows), precision="fp32")
    assert result["loss"] == pytest.approx(expected / sum(counts), rel=1e-5)


@pytest.mark.parametrize(("family", "settings"), [("gemma2", {}), ("mixtral", {}), ("phi3", PHI3_LONG)])
def test_generation_past_windows_and_the_original_context(graft, tmp_path, download, family, settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(download("openai-community/gpt2", weights=False))
    model = make_model(tmp_path / "model", family, vocab_size=len(tokenizer), **settings)
    tokenizer.save_pretrained(model)
    prompt = " ".join(map(str, range(30)))
    ids, reference = tokenizer(prompt)["input_ids"], load_model(model).eval()
    with torch.no_grad():
        for _ in range(20):
            ids.append(reference(torch.tensor([ids]), logits_to_keep=1).logits.argmax().item())
    assert graft.json("generate", model=model, prompt=prompt, raw=True, max_tokens=20)["tokens"] == ids[-20:]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models_are_as_close_to_exact_as_transformers(graft, download, name):
    """Their logits reach 40 and 130, where two correct fp32 programs differ by about 1e-4. So both are compared with
    fp64."""
    folder = download(name)
    ids = transformers.AutoTokenizer.from_pretrained(folder)("Two small teas and a bun to go, please.")["input_ids"]
    model = load_model(folder).eval()
    with torch.no_grad():
        single, exact = (model.to(dtype)(torch.tensor([ids])).logits[0] for dtype in (torch.float32, torch.float64))
    ours = graft.probe(ids, model=folder)["logits"]
    errors = [(a - b).abs().max().item() for a, b in [(ours, single), (ours, exact), (single, exact)]]
    print(f"relative to transformers {errors[0]:.1e}; to fp64, ours {errors[1]:.1e} and theirs {errors[2]:.1e}")
    assert errors[1] < max(1e-4, 2 * errors[2])


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope_type"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("llama", {"quantization_config": {"load_in_8bit": True}}, "load_in_8bit"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("nemotron_h", {"moe_latent_size": 8}, "moe_latent_size"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("llama", {"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("phi3", {"rope_scaling": LONGROPE}, "short_factor"),
        ("gpt_bigcode", {"add_cross_attention": True}, "add_cross_attention"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 1e30}}, "at most 1"),
        ("llama", {"num_hidden_layers": 10**9}, "at most 4096"),
        ("mixtral", {"num_local_experts": 10**9}, "at most 4096"),
    ],
)
def test_other_mathematics_is_refused_by_name(graft, tmp_path, tiny, rows_file, family, settings, named):
    (tmp_path / "config.json").write_text((tiny(family) / "config.json").read_text())
    edit_config(tmp_path, lambda config: (config.pop("partial_rotary_factor", None), config.update(settings)))
    assert named in graft("train", 2, model=tmp_path, data=rows_file, dry_run=True).stderr
