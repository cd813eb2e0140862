"""Mixtures of many small experts: both layouts on disk, shared experts, and what PEFT adapts."""

import json
import shutil

import peft
import pytest
import torch
from harness import (
    IDS,
    load_model,
    logit_error,
    logits_of,
    make_adapter,
    make_model,
    make_rows,
    read_metrics,
    result_of,
)
from llama_cpp_harness import Model, to_gguf
from safetensors.torch import load_file, save_file
from serving_harness import serve
from test_serving import LAYOUTS, Family, check_until_mixed
from tiny_configs import GEMMA4_EXPERTS, MISTRAL4, MIXTURES
from training import compare_training

SHARED = "qwen3_5_moe_text"
ONLY_STACKED = ["gpt_oss", "granitemoehybrid"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.sampled
@pytest.mark.parametrize("family", [*sorted(set(MIXTURES) - set(ONLY_STACKED)), "qwen3_5_moe"])
def test_stacked_experts_and_separate_ones_are_the_same_model(graft, tmp_path, tiny, rows_file, family):
    stacked, separate = tmp_path / "stacked", tmp_path / "separate"
    load_model(tiny(family)).save_pretrained(stacked, save_original_format=False)
    graft("export", model=stacked, to="merged", output=separate)
    for folder, dimensions in [(stacked, 3), (separate, 2)]:
        tensors = load_file(folder / "model.safetensors")
        assert {each.dim() for name, each in tensors.items() if ".experts." in name} == {dimensions}
    graft("train", model=stacked, data=rows_file, output=tmp_path / "run", max_steps=2, lr=1e-3)
    adapted = peft.PeftModel.from_pretrained(load_model(separate), tmp_path / "run")
    for folder in (stacked, separate):
        assert logit_error(graft, adapted, model=folder, adapter=tmp_path / "run") < 1e-4


# PEFT raises an error on Nemotron's all-linear.
@pytest.mark.sampled
@pytest.mark.parametrize("family", sorted(set(MIXTURES) - {"nemotron_h"}))
def test_all_linear_adapts_what_peft_adapts(graft, tmp_path, tiny, rows_file, family):
    graft("train", model=tiny(family), data=rows_file, output=tmp_path / "run", max_steps=1, lora_rank=3)
    theirs = peft.get_peft_model(load_model(tiny(family)), peft.LoraConfig(r=3, target_modules="all-linear"))
    shapes = [
        {name: each.shape for name, each in tensors.items()}
        for tensors in (
            load_file(tmp_path / "run" / "adapter_model.safetensors"),
            peft.get_peft_model_state_dict(theirs),
        )
    ]
    assert shapes[0] == shapes[1]


def test_beside_a_shared_expert_the_others_are_adapted_only_by_name(graft, tmp_path, tiny, rows_file):
    model = tiny(SHARED)
    for targets, parameters in [("down_proj", []), (",".join(STACKS), sorted(STACKS))]:
        run = tmp_path / targets
        graft("train", model=model, data=rows_file, output=run, max_steps=2, lr=1e-2, lora_targets=targets)
        assert (json.loads((run / "adapter_config.json").read_text()).get("target_parameters") or []) == parameters
        assert logit_error(graft, peft.PeftModel.from_pretrained(load_model(model), run), adapter=run) < 1e-4

    adapter = {"target_parameters": [*STACKS, "gate.weight"]}
    run, reference = compare_training(graft, tmp_path, model, "lora", make_rows(8), steps=6, adapter=adapter)
    with Model(to_gguf(graft, model, "base", merge=True)[0]) as base:
        logits = base.logits(IDS[:40], to_gguf(graft, run, "adapter")[0])
    assert (logits - logits_of(peft.PeftModel.from_pretrained(load_model(model), run), IDS[:40])).abs().max() < 1e-4


@pytest.mark.parametrize("family", [*ONLY_STACKED, "lfm2_moe"])
def test_stacks_that_are_adapted_by_name(graft, tmp_path, tiny, family):
    model = tiny(family)
    run, _ = compare_training(
        graft, tmp_path, model, "lora", make_rows(8), steps=6, adapter={"target_parameters": STACKS}
    )
    expected = logits_of(peft.PeftModel.from_pretrained(load_model(model), run), IDS[:40])
    with Model(to_gguf(graft, model, "base", merge=True)[0]) as base:
        assert (base.logits(IDS[:40], to_gguf(graft, run, "adapter")[0]) - expected).abs().max() < 1e-4
    graft("export", adapter=run, to="merged", output=tmp_path / "merged")
    assert (logits_of(load_model(tmp_path / "merged"), IDS[:40]) - expected).abs().max() < 1e-4


@pytest.mark.sampled
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma4_text", GEMMA4_EXPERTS),
        ("mistral3", MISTRAL4),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ],
    ids=["gemma4", "mistral4", "dense-layers"],
)
def test_mixtures_that_are_a_setting_of_another_family(graft, tmp_path, family, settings, method):
    model = make_model(tmp_path / "model", family, **settings)
    assert logit_error(graft, load_model(model), model=model) < 1e-4
    compare_training(graft, tmp_path, model, method, make_rows(14))


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_a_fully_tuned_mixture_resumes_to_the_same_bits(graft, tmp_path, tiny, rows_file, family):
    options = {"model": tiny(family), "data": rows_file, "method": "full", "max_steps": 4, "save_every": 2}
    graft("train", output=tmp_path / "whole", **options)
    shutil.copytree(tmp_path / "whole" / "checkpoint-2", tmp_path / "run" / "checkpoint-2")
    shutil.copy(tmp_path / "whole" / "metrics.jsonl", tmp_path / "run")
    graft("train", output=tmp_path / "run", resume=True, **options)
    assert result_of(tmp_path / "run") == result_of(tmp_path / "whole")


@pytest.mark.parametrize(
    ("family", "target"),
    [("deepseek_v3", "shared_experts.up_proj"), ("nemotron_h", "out_proj"), ("falcon_h1", "out_proj")],
)
def test_an_adapter_that_peft_could_not_load_is_refused(graft, tmp_path, tiny, rows_file, family, target):
    options = {"model": tiny(family), "data": rows_file, "output": tmp_path / "run", "max_steps": 2, "lr": 1e-2}
    assert "PEFT" in graft("train", 2, lora_targets=target, **options).stderr
    graft("train", **options)
    adapted = peft.PeftModel.from_pretrained(load_model(tiny(family)), tmp_path / "run")
    assert logit_error(graft, adapted, adapter=tmp_path / "run") < 1e-4


def test_the_routers_weights_apply_to_each_experts_lora_bias(graft, tmp_path, tiny):
    """The weights sum to 1, so a bias that every expert has is added to the layer's output once."""
    adapter = make_adapter(tmp_path / "adapter", tiny("mixtral"), target_modules=["q_proj"], lora_bias=True)
    expected = peft.PeftModel.from_pretrained(load_model(tiny("mixtral")), adapter)
    bias = torch.linspace(-0.3, 0.3, 64)
    expected.base_model.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + bias * 12 / 5)
    file = adapter / "adapter_model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    for expert in range(4):
        module = f"base_model.model.model.layers.0.block_sparse_moe.experts.{expert}.w2"
        tensors[f"{module}.lora_A.weight"] = torch.zeros(5, 104)
        tensors[f"{module}.lora_B.weight"] = torch.zeros(64, 5)
        tensors[f"{module}.lora_B.bias"] = bias.clone()
    save_file(tensors, file)
    assert logit_error(graft, expected, adapter=adapter) < 1e-4


@pytest.mark.sampled
@pytest.mark.parametrize("family", [SHARED, "gpt_oss", "granitemoehybrid", "nemotron_h"])
def test_dora_beside_the_experts(graft, tmp_path, tiny, family):
    compare_training(graft, tmp_path, tiny(family), "dora", make_rows(8), steps=6)


def test_a_sliding_window_applies_to_every_layer(graft, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_moe", use_sliding_window=True, sliding_window=9)
    assert logit_error(graft, load_model(model), model=model) < 1e-4


@pytest.mark.sampled
@pytest.mark.parametrize("family", sorted(set(MIXTURES) - {"mixtral"}))
def test_qlora_is_lora_on_the_dequantised_model(graft, tmp_path, tiny, rows_file, family):
    """transformers leaves stacked experts unquantised, so it is given the values that Graft's NF4 stands for."""
    graft("export", model=tiny(family), to="merged", quantization="nf4", output=tmp_path / "dequantised")
    options = {"data": rows_file, "max_steps": 4, "lr": 3e-3, "precision": "fp32"}
    graft("train", model=tiny(family), output=tmp_path / "qlora", method="qlora", **options)
    adapted = peft.PeftModel.from_pretrained(load_model(tmp_path / "dequantised"), tmp_path / "qlora")
    assert logit_error(graft, adapted, adapter=tmp_path / "qlora") < 1e-4
    graft("train", model=tmp_path / "dequantised", output=tmp_path / "lora", **options)
    ours, plain = ([line["loss"] for line in read_metrics(tmp_path / run)] for run in ("qlora", "lora"))
    assert ours == pytest.approx(plain, rel=1e-5)


@pytest.mark.parametrize("layout", ["one", "fully-sharded"])
def test_serving_mixed_adapters(build, tmp_path, layout):
    kinds = {"lora": {}, "dora": {"use_dora": True}, "experts": {"target_parameters": STACKS}}
    served = Family(tmp_path, make_model(tmp_path / "model", SHARED), kinds)
    with serve(build, served.model, served.adapters, max_num_batched_tokens=29, **LAYOUTS[layout]) as server:
        check_until_mixed(served, server, len(served.references), tokens=20)
