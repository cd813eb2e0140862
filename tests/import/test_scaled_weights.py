"""Checkpoints in FP8 and MXFP4, against transformers, which dequantises them."""

import peft
import pytest
import torch
from harness import edit_config, load_model, logit_error, make_model, make_rows, read_metrics
from safetensors.torch import load_file, save_file
from training import compare_training


def in_fp8(model, block):
    """Stores the blocks' projections as DeepSeek's are (with a block size) or as Ministral's (with one scale each)."""
    tensors = {name: each.clone() for name, each in load_file(model / "model.safetensors").items()}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("proj.weight") and "vision" not in name]:
        weight = tensors[name]
        sizes = block or weight.shape
        scales = (torch.rand(len(weight) // sizes[0], weight.shape[1] // sizes[1], generator=generator) + 1) / 300
        each = scales.repeat_interleave(sizes[0], 0).repeat_interleave(sizes[1], 1)
        tensors[name] = (weight / each).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = scales if block else scales.view(())
        if not block:
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    settings = {
        "quant_method": "fp8",
        "weight_block_size": block,
        "activation_scheme": "dynamic" if block else "static",
    }
    edit_config(model, lambda config: config.update(quantization_config=settings))
    return model


def in_mxfp4(model):
    tensors = {name: each.clone() for name, each in load_file(model / "model.safetensors").items()}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[name + "_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8, generator=generator)
        tensors[name + "_scales"] = torch.randint(121, 124, blocks, dtype=torch.uint8, generator=generator)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    edit_config(model, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    return model


KINDS = {
    "fp8 blocks": lambda folder: in_fp8(make_model(folder, "qwen3", head_dim=16, intermediate_size=96), [8, 16]),
    "fp8 tensors": lambda folder: in_fp8(make_model(folder, "mistral3"), None),
    "fp8 experts": lambda folder: in_fp8(make_model(folder, "qwen3_moe", head_dim=16), [8, 8]),
    "mxfp4": lambda folder: in_mxfp4(make_model(folder, "gpt_oss", intermediate_size=64)),
}


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    return KINDS[request.param](tmp_path_factory.mktemp("scaled"))


def test_logits_training_and_merging(graft, tmp_path, model):
    for kernels in ("fused", "reference"):
        assert logit_error(graft, load_model(model), model=model, kernels=kernels) < 1e-4
    run, _ = compare_training(graft, tmp_path, model, "lora", make_rows(8), steps=6)
    assert logit_error(graft, peft.PeftModel.from_pretrained(load_model(model), run), adapter=run) < 1e-4
    graft("export", adapter=run, to="merged", dtype="fp32", output=tmp_path / "merged")
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()
    assert logit_error(graft, load_model(tmp_path / "merged"), adapter=run) < 1e-4


def test_shards_and_integer_precisions(graft, tmp_path, model, rows_file):
    def losses(name, **options):
        graft("train", model=model, data=rows_file, output=tmp_path / name, max_steps=3, lr=1e-3, **options)
        return [line["loss"] for line in read_metrics(tmp_path / name)]

    exact = losses("exact", precision="fp32")
    assert losses("shards", precision="fp32", nproc=2, tensor_parallel_size=2) == pytest.approx(exact, rel=1e-4)
    assert losses("parts", precision="fp32", nproc=3, fully_sharded=True) == pytest.approx(exact, rel=1e-4)
    assert losses("int8", precision="int8") == pytest.approx(exact, rel=3e-2)


def test_full_tuning_is_refused(graft, model, rows_file):
    assert "stored in" in graft("train", 2, model=model, data=rows_file, method="full", dry_run=True).stderr


def test_scales_of_the_wrong_shape_are_refused(graft, tmp_path, rows_file):
    model = KINDS["fp8 blocks"](tmp_path / "model")
    edit_config(model, lambda config: config["quantization_config"].update(weight_block_size=[16, 16]))
    assert "weight_block_size calls for" in graft("eval", 2, model=model, data=rows_file).stderr


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"group_size": 64, "bits": 4}, "MLX"),
    ],
)
def test_other_formats_are_named_with_what_to_use(graft, tmp_path, tiny, rows_file, settings, named):
    (tmp_path / "config.json").write_text((tiny("llama") / "config.json").read_text())
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    message = graft("eval", 2, model=tmp_path, data=rows_file).stderr
    assert named in message and "GGUF" in message and "--method qlora" in message
