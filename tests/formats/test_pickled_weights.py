"""pytorch_model.bin and adapter_model.bin, as torch.save writes them; and adapter configs as other tools leave them."""

import dataclasses
import json
import os
import random
import shutil
import zipfile

import peft
import pytest
import torch
from harness import IDS, edit_config, load_model, logit_error, make_adapter
from safetensors.torch import load_file

BAD_INPUT = 2


def pickled(model, folder, tensors, shards=1, **options):
    """A copy of the model with these tensors as its only weights."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    if shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin", **options)
        return folder
    files = {name: f"pytorch_model-{i % shards + 1:05}-of-{shards:05}.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in tensors if files[name] == file}, folder / file, **options)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("qwen3", torch.bfloat16, {}),  # Its head shares the embedding's storage.
        ("llama", torch.float16, {"shards": 3}),
        ("gpt2", torch.float32, {"_use_new_zipfile_serialization": False}),
    ],
    ids=["tied", "shards", "legacy"],
)
def test_a_pickled_model_has_transformers_logits(graft, tmp_path, tiny, family, dtype, options):
    model = pickled(tiny(family), tmp_path / "model", load_model(tiny(family)).to(dtype).state_dict(), **options)
    assert logit_error(graft, load_model(model), model=model) < 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_any_layout_of_the_same_tensors_gives_the_same_logits(graft, tmp_path, tiny, seed):
    rng = random.Random(seed)
    tensors = load_file(tiny("llama") / "model.safetensors")
    flat = torch.cat([tensor.flatten() for tensor in tensors.values()]).split([t.numel() for t in tensors.values()])

    def stored(tensor, part_of_flat):
        layouts = [part_of_flat.view(tensor.shape), tensor.t().contiguous().t(), tensor.double()]
        return rng.choice([*layouts, torch.stack([-tensor, tensor], -1)[..., 1], torch.nn.Parameter(tensor.clone())])

    tensors = {name: stored(tensor, part) for (name, tensor), part in zip(tensors.items(), flat, strict=True)}
    options = {"pickle_protocol": 2 + seed % 4, "_use_new_zipfile_serialization": seed < 4}
    model = pickled(tiny("llama"), tmp_path / "model", tensors | {"model._extra_state": None}, **options)
    assert graft.probe(IDS, model=model)["logits"].equal(graft.probe(IDS, model=tiny("llama"))["logits"])


def test_a_zip64_archive(graft, tmp_path, tiny, monkeypatch):
    """A file of over 4 GiB has these records. Python's writer is made to use them for a small one."""
    model = pickled(tiny("llama"), tmp_path / "model", load_file(tiny("llama") / "model.safetensors"))
    original = (model / "pytorch_model.bin").rename(tmp_path / "original")

    def rewrite(compression):
        with zipfile.ZipFile(original) as old, zipfile.ZipFile(model / "pytorch_model.bin", "w", compression) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))

    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 300)
    rewrite(zipfile.ZIP_STORED)
    assert graft.probe(IDS, model=model)["logits"].equal(graft.probe(IDS, model=tiny("llama"))["logits"])
    rewrite(zipfile.ZIP_DEFLATED)
    assert "is compressed" in graft("generate", BAD_INPUT, model=model, prompt="a").stderr


def test_a_pickled_adapter_is_evaluated_continued_and_exported(graft, tmp_path, tiny, rows_file):
    base = pickled(tiny("llama"), tmp_path / "base", load_file(tiny("llama") / "model.safetensors"))
    usual = make_adapter(tmp_path / "usual", base, use_dora=True, modules_to_save=["lm_head"])
    expected = peft.PeftModel.from_pretrained(load_model(base), usual)
    adapter = tmp_path / "adapter"
    expected.save_pretrained(adapter, safe_serialization=False)
    assert not list(adapter.glob("*.safetensors"))
    assert logit_error(graft, expected, adapter=adapter) < 1e-4

    graft("train", model=base, init_adapter=adapter, data=rows_file, max_steps=1, output=tmp_path / "run", threads=1)
    graft("export", adapter=adapter, to="merged", dtype="fp32", output=tmp_path / "merged", threads=1)
    assert logit_error(graft, expected, model=tmp_path / "merged") < 1e-4


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_a_pickle_that_calls_anything_else_is_refused(graft, tmp_path, tiny, rows_file, options):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    tensors = load_file(tiny("llama") / "model.safetensors") | {"extra": MakesFolder()}
    model = pickled(tiny("llama"), tmp_path / "model", tensors, **options)
    assert '"posix.mkdir"' in graft("eval", BAD_INPUT, model=model, data=rows_file).stderr
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_truncated_pickle_is_refused(graft, tmp_path, tiny, rows_file, zipped):
    tensors = load_file(tiny("llama") / "model.safetensors")
    model = pickled(tiny("llama"), tmp_path / "model", tensors, _use_new_zipfile_serialization=zipped)
    for size in [(model / "pytorch_model.bin").stat().st_size - 1, 1000]:
        os.truncate(model / "pytorch_model.bin", size)
        assert "pytorch_model.bin: " in (error := graft("eval", BAD_INPUT, model=model, data=rows_file).stderr)
        assert "truncated" in error


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapter_settings_that_peft_ignores(graft, tmp_path, tiny, rows_file):
    adapter = make_adapter(tmp_path / "adapter", tiny("llama"))
    ignored = {"unsloth_training_method": "qlora", "trained_by": {"team": "search"}}
    ignored |= {"corda_config": dataclasses.asdict(peft.tuners.lora.config.CordaConfig())}
    ignored |= {"lora_ga_config": dataclasses.asdict(peft.LoraGAConfig()), "loftq_config": {"loftq_bits": 4}}
    edit_config(adapter, lambda config: config.update(ignored), "adapter_config.json")
    expected = peft.PeftModel.from_pretrained(load_model(tiny("llama")), adapter)
    assert logit_error(graft, expected, adapter=adapter) < 1e-4

    def error_with(**settings):
        changed = shutil.copytree(adapter, tmp_path / "changed", dirs_exist_ok=True)
        edit_config(changed, lambda config: config.update(settings), "adapter_config.json")
        return graft("eval", BAD_INPUT, adapter=changed, data=rows_file).stderr

    assert "alters the base weights" in error_with(init_lora_weights="corda")
    assert "trained_by" in error_with(peft_version="9.0.0")  # It could be a variant of that release.


def test_each_setting_of_peft_is_known(graft, tmp_path, tiny, rows_file):
    """One that PEFT has gained would be taken for another tool's, and ignored."""
    harmless = """task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode r
    target_modules exclude_modules lora_alpha lora_dropout fan_in_fan_out bias use_rslora modules_to_save
    init_lora_weights layers_to_transform layers_pattern rank_pattern alpha_pattern megatron_core loftq_config
    trainable_token_indices eva_config corda_config lora_ga_config use_dora qalora_group_size runtime_config lora_bias
    target_parameters ensure_weight_tying""".split()  # noqa: SIM905
    adapter = make_adapter(tmp_path / "adapter", tiny("llama"))
    config = json.loads((adapter / "adapter_config.json").read_text())
    for name in {field.name for field in dataclasses.fields(peft.LoraConfig)} - set(harmless):
        (adapter / "adapter_config.json").write_text(json.dumps(config | {name: True, "peft_version": None}))
        assert f"{name} = true isn't supported" in graft("eval", BAD_INPUT, adapter=adapter, data=rows_file).stderr
