"""Checkpoints that bitsandbytes has quantised, and NF4 experts."""

import bitsandbytes
import pytest
import torch
import transformers
from harness import load_model, logit_error, make_model, make_rows, mean_loss
from safetensors.torch import load_file, save_file
from training import compare_training


def quantized(model, folder, **settings):
    usual = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
    config = transformers.BitsAndBytesConfig(**usual | settings)
    transformers.AutoModelForCausalLM.from_pretrained(
        model, quantization_config=config, device_map="cpu"
    ).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["down_proj"]}),
        ("phi3", {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.float32}),
        ("gpt2", {"bnb_4bit_use_double_quant": True}),
        ("llama", {"bnb_4bit_quant_type": "fp4"}),
        ("gpt2", {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True}),
    ],
    ids=["exact-scales", "head-but-not-down", "stored-as-floats", "transposed", "fp4", "fp4-double"],
)
def test_logits(graft, tmp_path, tiny, family, settings):
    model = quantized(tiny(family), tmp_path / "model", **settings)
    assert logit_error(graft, load_model(model), model=model) < 1e-4
    assert logit_error(graft, load_model(tiny(family)), model=model) > 1e-2


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_training(graft, tmp_path, tiny, rows_file, kind):
    model = quantized(tiny("llama"), tmp_path / "model", bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=True)
    refusal = graft("train", 2, model=model, data=rows_file, method="full", dry_run=True).stderr
    assert f"stored in {kind.upper()}" in refusal
    run, _ = compare_training(graft, tmp_path, model, "dora", make_rows(8), steps=6)
    assert 'method: "qdora"' in (run / "run.yaml").read_text()
    exported = graft.json("export", adapter=run, to="merged", dtype="fp32", output=tmp_path / "merged")
    assert exported["quantization"] == kind


def test_fp4_stays_fp4_in_shards_and_in_every_backend(graft, tmp_path, rows_file):
    original = make_model(tmp_path / "original", "llama", intermediate_size=128)
    model = quantized(original, tmp_path / "model", bnb_4bit_quant_type="fp4")
    expected = mean_loss(load_model(model), make_rows(7)).item()
    layouts = [{"nproc": 2, "tensor_parallel_size": 2}, {"nproc": 3, "fully_sharded": True}]
    for number, options in enumerate([{"kernels": "reference"}, *layouts]):
        options |= {"max_steps": 1, "batch_size": 7, "precision": "fp32", "threads": 1}
        run = graft.json("train", model=model, data=rows_file, output=tmp_path / str(number), **options)
        assert run["loss"] == pytest.approx(expected, abs=1e-4)


def test_an_adapter_is_refused_on_the_other_four_bit_format(graft, tmp_path, tiny, rows_file):
    bases = {kind: quantized(tiny("llama"), tmp_path / kind, bnb_4bit_quant_type=kind) for kind in ("fp4", "nf4")}
    for kind, base in bases.items():
        graft("train", model=base, data=rows_file, output=tmp_path / f"on-{kind}", max_steps=1, lr=1e-6)
        graft("eval", adapter=tmp_path / f"on-{kind}", data=rows_file)
    for trained, base in [("fp4", tiny("llama")), ("nf4", bases["fp4"])]:
        options = {"model": base, "adapter": tmp_path / f"on-{trained}", "data": rows_file}
        graft("eval", 2, **options)
        assert "was trained on" in graft("eval", allow_different_base=True, **options).stderr
    assert "trained on FP4" in graft("eval", 2, model=tiny("llama"), adapter=tmp_path / "on-fp4", data=rows_file).stderr


@pytest.mark.parametrize("part", ["", ".absmax", ".nested_absmax", ".quant_map", ".quant_state.bitsandbytes__nf4"])
def test_a_short_tensor_is_named(graft, tmp_path, tiny, rows_file, part):
    model = quantized(tiny("llama"), tmp_path / "model", bnb_4bit_use_double_quant=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    name = "model.layers.1.mlp.up_proj.weight" + part
    save_file(tensors | {name: tensors[name][:-1]}, model / "model.safetensors")
    assert name in graft("eval", 2, model=model, data=rows_file).stderr


def test_each_expert_is_quantised_but_not_the_router(graft, tiny):
    expected = load_model(tiny("mixtral"))
    for name, parameter in expected.named_parameters():
        if "proj" in name:
            for matrix in parameter.data.view(
                -1, 104 if "gate_up" in name else parameter.shape[-2], parameter.shape[-1]
            ):
                codes, state = bitsandbytes.functional.quantize_4bit(matrix, quant_type="nf4", compress_statistics=True)
                matrix.copy_(bitsandbytes.functional.dequantize_4bit(codes, state))
    assert logit_error(graft, expected, model=tiny("mixtral"), quantization="nf4") < 1e-4
