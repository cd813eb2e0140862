"""Each of PEFT's LoRA features: loaded, trained and saved."""

import json

import peft
import pytest
import torch
from harness import edit_config, grown, load_model, logit_error, make_adapter, make_rows
from safetensors.torch import load_file, save_file
from tiny_configs import VOCABULARY
from training import compare_training

TABLES = ["q_proj", "embed_tokens", "lm_head"]
# A family, PEFT's settings, and the same as options of `graft train`.
FEATURES = {
    "lora": ("gpt2", {}, {}),
    "dora": ("gpt2", {"use_dora": True}, {"method": "dora"}),
    "rslora": ("llama", {"use_rslora": True}, {"rslora": True}),
    "patterns": (
        "llama",
        {"rank_pattern": {r"1\.self_attn\.[qk]_proj": 2, "q_proj": 7}, "alpha_pattern": {"mlp.up_proj": 3.5}},
        {"rank_pattern": [r"1\.self_attn\.[qk]_proj=2", "q_proj=7"], "alpha_pattern": "mlp.up_proj=3.5"},
    ),
    "regex": (
        "llama",
        {"target_modules": r".*0\.\w{3,9}\.(v|up)_proj"},
        {"lora_targets": r".*0\.\w{3,9}\.(v|up)_proj"},
    ),
    "layers": (
        "gpt2",
        {"layers_to_transform": [1], "target_modules": ["mlp.c_proj", "c_fc"]},
        {"layers_to_transform": 1, "lora_targets": "mlp.c_proj,c_fc"},
    ),
    "tables": ("llama", {"target_modules": TABLES}, {"lora_targets": TABLES}),
    "tied-tables": ("gemma2", {"target_modules": TABLES}, {"lora_targets": TABLES}),
    "dora-tables": ("gemma2", {"target_modules": TABLES, "use_dora": True}, {"lora_targets": TABLES, "method": "dora"}),
    "positions": ("gpt2", {"target_modules": ["wte", "wpe"]}, {"lora_targets": "wte,wpe"}),
    "saved": ("qwen3", {"modules_to_save": ["norm", "0.mlp"]}, {"modules_to_save": "norm,0.mlp"}),
    "saved-head": ("qwen3", {"modules_to_save": ["lm_head"]}, {"modules_to_save": "lm_head"}),
    "saved-embedding": ("gpt2", {"modules_to_save": ["wte", "c_fc"]}, {"modules_to_save": "wte,c_fc"}),
    "saved-and-tied": (
        "qwen3",
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": "embed_tokens", "ensure_weight_tying": True},
    ),
    "token-rows": ("llama", {"trainable_token_indices": [9, 5]}, None),
    "tied-token-rows": ("gemma2", {"trainable_token_indices": [9, 5]}, None),
    "own-token-rows": ("qwen3", {"trainable_token_indices": {"embed_tokens": [9, 5], "lm_head": [13]}}, None),
    "lora-bias": ("qwen2", {"lora_bias": True}, {"lora_bias": True}),
    "all-biases": ("gpt2", {"bias": "all", "target_modules": ["c_fc"]}, {"train_bias": "all", "lora_targets": "c_fc"}),
    "adapted-biases": (
        "qwen2",
        {"bias": "lora_only", "lora_bias": True, "target_modules": ["v_proj", "o_proj"]},
        {"train_bias": "lora_only", "lora_bias": True, "lora_targets": "v_proj,o_proj"},
    ),
    "experts": ("mixtral", {}, {}),
    "gate-and-up": ("mixtral", {"target_modules": ["w1", "w3"]}, {"lora_targets": "w1,w3"}),
    "down-and-router": (
        "mixtral",
        {"target_modules": ["w2", "q_proj"], "modules_to_save": ["gate"]},
        {"lora_targets": "w2,q_proj", "modules_to_save": "gate"},
    ),
}


def shapes(adapter):
    tensors = load_file(adapter / "adapter_model.safetensors")
    return {name: tensor.shape for name, tensor in tensors.items() if not name.endswith("base_layer.weight")}


@pytest.mark.sampled
@pytest.mark.parametrize("feature", FEATURES)
def test_we_load_and_train_what_peft_saves(graft, tmp_path, tiny, feature):
    family, settings, _ = FEATURES[feature]
    settings = dict(settings)
    method = "dora" if settings.pop("use_dora", False) else "lora"
    run, _ = compare_training(graft, tmp_path, tiny(family), method, make_rows(8), steps=6, adapter=settings)
    for adapter in (tmp_path / "start", run):
        expected = peft.PeftModel.from_pretrained(load_model(tiny(family)), adapter)
        assert logit_error(graft, expected, adapter=adapter) < 1e-4
    assert logit_error(graft, load_model(tiny(family)), adapter=run) > 1e-2


@pytest.mark.sampled
@pytest.mark.parametrize("feature", [name for name, (_, _, options) in FEATURES.items() if options is not None])
def test_our_options_mean_what_pefts_do(graft, tmp_path, tiny, rows_file, feature):
    family, settings, options = FEATURES[feature]
    theirs, run = make_adapter(tmp_path / "theirs", tiny(family), **settings), tmp_path / "run"
    options |= {"lora_rank": 5, "lora_alpha": 12, "max_steps": 4, "lr": 0.01}
    graft("train", model=tiny(family), data=rows_file, output=run, **options)
    assert shapes(run) == shapes(theirs)
    assert logit_error(graft, load_model(tiny(family)), adapter=run) > 1e-2
    assert logit_error(graft, peft.PeftModel.from_pretrained(load_model(tiny(family)), run), adapter=run) < 1e-4
    (theirs / "adapter_model.safetensors").write_bytes((run / "adapter_model.safetensors").read_bytes())
    assert logit_error(graft, peft.PeftModel.from_pretrained(load_model(tiny(family)), theirs), adapter=run) < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": TABLES},
        {"target_modules": TABLES, "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [VOCABULARY, VOCABULARY + 1]},
    ],
    ids=["frozen", "adapted", "adapted-and-tied", "saved", "token-rows"],
)
def test_we_load_an_adapter_whose_vocabulary_grew(graft, tmp_path, tiny, family, settings):
    size = VOCABULARY + 3
    adapter = make_adapter(tmp_path / "adapter", tiny(family), vocabulary=size, **settings)
    expected = peft.PeftModel.from_pretrained(grown(load_model(tiny(family)), size), adapter)
    assert logit_error(graft, expected, list(range(size - 20, size)), adapter=adapter) < 1e-4


def test_we_load_an_adapter_for_each_expert(graft, tmp_path, tiny):
    """transformers 4 had a module for each expert. Today's PEFT converts such adapters when it loads them."""
    adapter = make_adapter(tmp_path / "adapter", tiny("mixtral"), target_modules=["q_proj"])
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / "adapter_model.safetensors").items()}
    modules = {f"experts.{e}.w{i}": (104, 64) if i != 2 else (64, 104) for e in range(4) for i in (1, 2, 3)}
    for module, (out, size) in (modules | {"gate": (4, 64)}).items():
        for layer in range(2):
            path = f"base_model.model.model.layers.{layer}.block_sparse_moe.{module}"
            tensors[path + ".lora_A.weight"] = torch.randn(5, size) * 0.1
            tensors[path + ".lora_B.weight"] = torch.randn(out, 5) * 0.1
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit_config(
        adapter, lambda config: config["target_modules"].extend(["w1", "w2", "w3", "gate"]), "adapter_config.json"
    )
    expected = peft.PeftModel.from_pretrained(load_model(tiny("mixtral")), adapter)
    assert logit_error(graft, expected, adapter=adapter) < 1e-4


def test_rslora_of_rank_and_alpha_16_scales_by_4(graft, tmp_path, tiny):
    adapter = make_adapter(tmp_path / "adapter", tiny("llama"), r=16, lora_alpha=64)
    expected = peft.PeftModel.from_pretrained(load_model(tiny("llama")), adapter)
    edit_config(adapter, lambda config: config.update(lora_alpha=16), "adapter_config.json")
    assert logit_error(graft, expected, adapter=adapter) > 1e-2
    edit_config(adapter, lambda config: config.update(use_rslora=True), "adapter_config.json")
    assert logit_error(graft, expected, adapter=adapter) < 1e-4


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t, c: t.update({"model.x.lora_A.weight": t.pop(Q + ".lora_A.weight")}), "model.x.lora_A.weight"),
        (lambda t, c: t.pop(Q + ".lora_B.weight"), "q_proj.lora_B.weight is missing"),
        (lambda t, c: t.update({Q.replace("0", "7") + ".lora_A.weight": torch.ones(5, 64)}), "layers.7.self_attn"),
        (lambda t, c: t.update({Q + ".lora_B.bias": torch.ones(96)}), "q_proj.lora_B.bias can't be applied"),
        (lambda t, c: t.update({Q + ".base_layer.bias": torch.ones(96)}), "q_proj.base_layer.bias can't be applied"),
        (lambda t, c: t.update({Q + ".lora_magnitude_vector": torch.ones(96)}), "lora_magnitude_vector can't be"),
        (lambda t, c: t.update({"base_model.model.lm_head.weight": torch.ones(212, 64)}), "rows in both"),
        (lambda t, c: t[Q + ".lora_B.weight"].fill_(float("nan")), "q_proj.lora_B.weight holds NaN"),
        (lambda t, c: c.update(rank_pattern={"q_proj": 4}), "q_proj.lora_A.weight has the shape"),
        (lambda t, c: c.update(alpha_pattern={"(?i)Q_PROJ": 4}), "alpha_pattern"),
        (lambda t, c: c.update(trainable_token_indices=[3]), "trainable_tokens_delta is missing"),
        (lambda t, c: c.update(init_lora_weights="olora"), "alters the base weights"),
        (lambda t, c: c.update(layer_replication=[[0, 2], [1, 2]]), "layer_replication"),
    ],
)
def test_an_adapter_is_applied_whole_or_refused(graft, tmp_path, tiny, rows_file, change, named):
    adapter = make_adapter(tmp_path / "adapter", tiny("llama"))
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / "adapter_model.safetensors").items()}
    edit_config(adapter, lambda config: change(tensors, config), "adapter_config.json")
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert named in graft("eval", 2, adapter=adapter, data=rows_file).stderr


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("llama", {"rank_pattern": "wq=4"}, "'wq' matches none"),
        ("llama", {"rank_pattern": "q_proj=1.5"}, "such as q_proj=8"),
        ("llama", {"lora_targets": "(q_proj"}, "not a regular expression"),
        ("llama", {"layers_to_transform": "0,2"}, "layers 0 to 1"),
        ("llama", {"modules_to_save": "classifier"}, "'classifier' matches no module"),
        ("llama", {"modules_to_save": "up_proj", "method": "qlora"}, "keeps in NF4"),
        ("llama", {"train_bias": "all"}, "--lora-bias adds biases"),
        ("llama", {"lora_bias": True, "method": "dora"}, "with DoRA"),
        ("llama", {"lora_targets": "lm_head", "embedding_multiple": 8}, "LoRA on lm_head"),
        ("qwen3", {"modules_to_save": "lm_head", "embedding_multiple": 8}, "both"),
        ("mixtral", {"method": "dora"}, "--lora-targets q_proj"),
        ("mixtral", {"lora_targets": "w1"}, "name both"),
    ],
)
def test_what_peft_could_not_load_is_refused_before_training(graft, tiny, rows_file, family, options, named):
    assert named in graft("train", 2, model=tiny(family), data=rows_file, dry_run=True, **options).stderr


def test_every_kind_of_parameter_resumes(graft, tmp_path, tiny, rows_file):
    options = {"model": tiny("gpt2"), "data": rows_file, "lora_bias": True, "train_bias": "all", "lora_dropout": 0.1}
    options |= {"modules_to_save": "ln_f,wpe", "embedding_multiple": 8, "schedule": "constant", "warmup_steps": 0}
    graft("train", output=tmp_path / "whole", max_steps=6, **options)
    graft("train", output=tmp_path / "broken", max_steps=3, **options)
    graft("train", config=tmp_path / "broken" / "run.yaml", max_steps=6, resume=True)
    whole, broken = ((tmp_path / run / "adapter_model.safetensors").read_bytes() for run in ("whole", "broken"))
    assert whole == broken
    assert json.loads((tmp_path / "whole" / "added_tokens_info.json").read_text())["num_new_tokens"] == 5
