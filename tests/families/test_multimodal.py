"""A multimodal checkpoint trains as its text tower, and what comes out loads in the checkpoint's own class."""

import json

import peft
import pytest
import torch
import transformers
from harness import IDS, edit_config, load_model, logit_error, logits_of, make_adapter, make_model, make_rows
from llama_cpp_harness import Model, refusal, to_gguf
from safetensors.torch import load_file, save_file
from tiny_configs import MULTIMODAL
from training import compare_training


def tower_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: each for name, each in tensors.items() if "vis" in name or "projector" in name or "mtp" in name}


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert ours
    assert all(torch.equal(ours[name], each) for name, each in theirs.items())


def rename_tensors(file, rename):
    save_file({rename(name): each.clone() for name, each in load_file(file).items()}, file, {"format": "pt"})


@pytest.mark.sampled
@pytest.mark.parametrize("family", MULTIMODAL)
def test_lora_trains_as_in_peft_and_every_export_keeps_it(graft, tmp_path, tiny, family):
    model = tiny(family)
    assert logit_error(graft, load_model(model), model=model) < 1e-4
    run, _ = compare_training(graft, tmp_path, model, "lora", make_rows(14))
    assert "AutoModelForImageTextToText" in (run / "README.md").read_text()
    adapted = peft.PeftModel.from_pretrained(load_model(model), run)
    assert all("language_model" in name for name, _ in adapted.named_parameters() if "lora_" in name)
    assert logit_error(graft, adapted, adapter=run) < 1e-4

    graft("export", adapter=run, to="merged", output=tmp_path / "merged")
    expected = logits_of(adapted, IDS)
    assert (logits_of(load_model(tmp_path / "merged"), IDS) - expected).abs().max() < 1e-4
    assert_same_tensors(tower_tensors(tmp_path / "merged"), tower_tensors(model))

    if family == "muse_glimmer":
        assert "has no GGUF form" in refusal(graft, run)
        return
    tolerance = 1e-2 if family.startswith("gemma") else 1e-4  # ggml reads GELU from an f16 table.
    merges = family == "gemma4"  # llama.cpp would ignore the update to per_layer_model_projection.
    with Model(to_gguf(graft, run if merges else model, "base", merge=True)[0]) as base:
        logits = base.logits(IDS[:40], None if merges else to_gguf(graft, run, "adapter")[0])
    assert (logits - expected[:40]).abs().max() < tolerance


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_a_fully_tuned_model_keeps_its_towers_and_its_processor(graft, tmp_path, family):
    model = make_model(tmp_path / "model", family)
    (model / "preprocessor_config.json").write_text('{"size": 28}')
    if family == "qwen3_5":  # Its published checkpoints have layers that transformers neither loads nor saves.
        tensors = {name: each.clone() for name, each in load_file(model / "model.safetensors").items()}
        save_file(tensors | {"mtp.fc.weight": torch.ones(2, 3)}, model / "model.safetensors", {"format": "pt"})
    run, _ = compare_training(graft, tmp_path, model, "full", make_rows(8), steps=4)
    graft("export", model=run, to="merged", output=tmp_path / "merged")
    for folder in (run, tmp_path / "merged"):
        assert_same_tensors(tower_tensors(folder), tower_tensors(model))
        assert json.loads((folder / "preprocessor_config.json").read_text()) == {"size": 28}


@pytest.mark.parametrize(
    ("family", "prefix"),
    [("gemma3", "language_model.model."), ("mistral3", "language_model.model."), ("qwen2_5_vl", "model.")],
)
def test_the_published_layout_and_the_loaded_one_are_the_same_model(graft, tmp_path, rows_file, family, prefix):
    published = make_model(tmp_path / "published", family)
    assert prefix + "norm.weight" in load_file(published / "model.safetensors")
    load_model(published).save_pretrained(tmp_path / "loaded", save_original_format=False)
    assert "model.language_model.norm.weight" in load_file(tmp_path / "loaded" / "model.safetensors")
    graft("train", model=published, data=rows_file, output=tmp_path / "run", max_steps=2, lr=1e-3)
    adapted = peft.PeftModel.from_pretrained(load_model(published), tmp_path / "run")
    assert logit_error(graft, adapted, model=tmp_path / "loaded", adapter=tmp_path / "run") < 1e-4


def flatten_as_published(config):
    config |= config.pop("text_config") | {"model_type": config["model_type"]}
    parameters = config.pop("rope_parameters")
    config["rope_theta"] = parameters["rope_theta"]
    config["rope_scaling"] = {"type": "mrope", "mrope_section": parameters["mrope_section"]}


def leave_out_defaults(config):
    for key in ("num_attention_heads", "hidden_activation", "attention_bias", "tie_word_embeddings"):
        config["text_config"].pop(key, None)
    config.pop("tie_word_embeddings")


@pytest.mark.parametrize(
    ("family", "settings", "respell"),
    [
        ("qwen2_vl", {}, flatten_as_published),
        ("gemma3", {"final_logit_softcapping": 3.0}, leave_out_defaults),
        ("mistral3", {"model_type": "mistral", "rope_parameters": None, "sliding_window": None}, lambda _: None),
    ],
)
def test_published_configs(graft, tmp_path, family, settings, respell):
    model = make_model(tmp_path / "model", family, **settings)
    edit_config(model, respell)
    assert logit_error(graft, load_model(model), model=model) < 1e-4


def test_an_adapter_for_the_text_class_is_read_too(graft, tmp_path, tiny):
    text_only = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3_5"))
    adapted = peft.get_peft_model(text_only, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    for name, parameter in adapted.named_parameters():
        parameter.data *= 0.2 if "lora_B" in name else 1
    adapted.save_pretrained(tmp_path / "adapter")
    assert not any("language_model" in name for name in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    assert logit_error(graft, adapted, model=tiny("qwen3_5"), adapter=tmp_path / "adapter") < 1e-4


def test_an_adapter_from_before_transformers_renamed_the_towers(graft, tmp_path, tiny):
    adapter = make_adapter(tmp_path / "adapter", tiny("gemma3"))
    expected = peft.PeftModel.from_pretrained(load_model(tiny("gemma3")), adapter)
    older = "base_model.model.language_model.model."
    rename_tensors(adapter / "adapter_model.safetensors", lambda name: older + name.split("language_model.")[1])
    assert logit_error(graft, expected, adapter=adapter) < 1e-4


def test_updates_to_the_vision_tower_are_refused_unless_they_are_zero(graft, tmp_path, tiny, rows_file):
    model = tiny("gemma3")
    adapter = make_adapter(tmp_path / "adapter", model, target_modules=["q_proj"])
    assert "isn't part of the text model" in graft("eval", 2, adapter=adapter, data=rows_file).stderr
    file = adapter / "adapter_model.safetensors"
    save_file({name: each * ("vision" not in name or "lora_A" in name) for name, each in load_file(file).items()}, file)
    assert logit_error(graft, peft.PeftModel.from_pretrained(load_model(model), adapter), adapter=adapter) < 1e-4


def test_saved_modules_and_new_rows_stay_in_the_text_tower(graft, tmp_path, tiny, rows_file):
    model, run = tiny("mistral3"), tmp_path / "run"
    options = {"modules_to_save": "norm", "embedding_multiple": 8, "max_steps": 3, "lr": 1e-3}
    graft("train", model=model, data=rows_file, output=run, **options)
    base = load_model(model)
    base.resize_token_embeddings(216, mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(base, run)
    assert logit_error(graft, adapted, adapter=run) < 1e-4
    graft("export", adapter=run, to="merged", output=tmp_path / "merged")
    assert logit_error(graft, load_model(tmp_path / "merged"), adapter=run) < 1e-4
