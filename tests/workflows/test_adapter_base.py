"""An adapter records its base, and isn't put on another one unasked."""

import shutil
import subprocess
import warnings
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from export_harness import export, refusal
from harness import Graft, edit_config, load_model, make_adapter, make_model, make_rows, write_rows
from serving_harness import PATIENCE, serve
from test_quantized import quantized
from torchtune_harness import Tune, alpaca_rows, make_llama, model_overrides

RELEASED = Path(__file__).parents[1] / "released" / "0.1"
FLAG = "--allow-different-base"


@pytest.fixture(scope="module")
def files(build, tmp_path_factory):
    """A base; another that differs in one matrix; and a LoRA and a QLoRA run on the first."""
    root = tmp_path_factory.mktemp("bases")
    model, rows = make_model(root / "model", "llama", torch.bfloat16), write_rows(root / "rows.jsonl", make_rows(4))
    other = load_model(model)
    other.model.layers[1].mlp.up_proj.weight.data += 0.01
    other.bfloat16().save_pretrained(root / "other")
    for method in ("lora", "qlora"):
        Graft(build, root)("train", model=model, data=rows, output=root / method, method=method, max_steps=2, lr=0.01)
    return SimpleNamespace(
        root=root, model=model, other=root / "other", rows=rows, lora=root / "lora", qlora=root / "qlora"
    )


def failure_to_serve(graft, **options):
    command = graft.command("serve", port=0, **options)
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE / 10)
    assert result.returncode == 2, result.stderr
    return result.stderr


def test_other_weights_are_refused_until_asked_for(graft, tmp_path, files):
    on_other = {"model": files.other, "adapter": files.lora}
    commands = [
        ("eval", on_other | {"data": files.rows}),
        ("export", on_other | {"to": "vllm", "output": tmp_path / "export"}),
        ("train", {"model": files.other, "init_adapter": files.lora, "data": files.rows, "dry_run": True}),
    ]
    for name, options in commands:
        assert FLAG in graft(name, 2, **options).stderr
        assert "other weights" in graft(name, allow_different_base=True, **options).stderr
    assert FLAG in graft("generate", 2, prompt="hi", **on_other).stderr
    assert FLAG in failure_to_serve(graft, model=files.other, lora_modules=f"tuned={files.lora}")


def test_the_record_travels_with_the_weights_and_peft_passes_over_it(graft, tmp_path, files):
    bare = tmp_path / "bare"
    bare.mkdir()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(export(graft, files.qlora, "vllm", name)[0] / name, bare)
    assert FLAG in graft("eval", 2, model=files.other, adapter=bare, data=files.rows).stderr
    assert graft.json("eval", adapter=bare, data=files.rows) == graft.json("eval", adapter=files.qlora, data=files.rows)
    base = load_model(files.model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        peft.PeftModel.from_pretrained(base, bare)


def test_the_same_weights_are_accepted_in_any_form(graft, tmp_path, files):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        copy = tmp_path / str(dtype)
        load_model(files.model).to(dtype).save_pretrained(copy, max_shard_size="50kB")
        edit_config(copy, lambda config: config.update(max_position_embeddings=256))
        assert "warning" not in graft("eval", model=copy, adapter=files.lora, data=files.rows).stderr
    in_nf4 = quantized(files.model, tmp_path / "nf4", bnb_4bit_use_double_quant=True)
    assert "warning" not in graft("eval", model=in_nf4, adapter=files.qlora, data=files.rows).stderr
    assert "--quantization nf4" in graft("eval", 2, model=in_nf4, adapter=files.lora, data=files.rows).stderr


def test_an_adapter_without_a_record_goes_on_any_base_that_it_fits(graft, tmp_path, files):
    adapter = make_adapter(tmp_path / "adapter", files.model)
    assert "warning" not in graft("eval", model=files.other, adapter=adapter, data=files.rows).stderr


def test_a_run_of_release_0_1_tells_its_quantisation(graft):
    options = {"model": RELEASED / "model", "adapter": RELEASED / "qdora", "data": RELEASED / "rows.jsonl"}
    assert graft.json("eval", **options) == graft.json("eval", quantization="nf4", **options)
    assert "trained on NF4" in graft("eval", quantization="none", **options).stderr


def test_a_server_refuses_an_adapter_for_another_quantisation_until_told(build, graft, files):
    assert "--quantization nf4" in failure_to_serve(graft, model=files.model, lora_modules=f"tuned={files.qlora}")
    with serve(build, files.model, adapter_dir=files.root, threads=1) as server:
        refused = server.load("q", "qlora")
        assert refused.status == 400 and "--quantization nf4" in refused.text
        assert server.load("l", "lora").status == 200
    with serve(build, files.other, adapter_dir=files.root, threads=1, quantization="nf4") as server:
        refused = server.load("q", "qlora")
        assert refused.status == 400 and FLAG in refused.text
    with serve(build, files.other, {"q": files.qlora}, threads=1, allow_different_base=True) as server:
        assert "other weights" in server.log and "trained on NF4" in server.log


def test_a_gguf_adapter_for_nf4_weights_is_refused_until_told(graft, tmp_path, files):
    assert "--merge" in refusal(graft, files.qlora, "gguf")
    for quantization in ("nf4", "none"):
        assert (
            export(graft, files.qlora, "gguf", quantization, quantization=quantization)[0] / "adapter.gguf"
        ).exists()
    options = {"model": files.model, "data": files.rows, "method": "qlora", "export": "gguf"}
    assert "gguf-merged" in graft("train", 2, output=tmp_path / "run", **options).stderr


def test_an_epoch_of_tune_knows_its_base(build, graft, tmp_path, files):
    model, epoch = make_llama(tmp_path / "model"), tmp_path / "out" / "epoch_0"
    rows = write_rows(tmp_path / "alpaca.jsonl", alpaca_rows(4))
    overrides = ["dataset=torchtune.datasets.alpaca_dataset", "dataset.source=json", f"dataset.data_files={rows}"]
    overrides += ["batch_size=2", "gradient_accumulation_steps=1", "lr_scheduler.num_warmup_steps=0", "device=cpu"]
    recipe = ["lora_finetune_single_device", "--config", "llama3_2/1B_qlora_single_device"]
    Tune(build)("run", *recipe, *model_overrides(model), *overrides, f"output_dir={epoch.parent}")
    adapter = next(epoch.rglob("adapter_config.json")).parent
    options = {"adapter": adapter, "data": files.rows}
    assert graft.json("eval", **options) == graft.json("eval", quantization="nf4", **options)
    assert export(graft, adapter, "merged")[1]["quantization"] == "nf4"
    assert FLAG in graft("eval", 2, model=epoch, **options).stderr  # Those weights already have the update.


def test_an_adapter_is_not_applied_to_the_merged_weights_beside_it(graft, tmp_path, files):
    both = make_adapter(shutil.copytree(files.other, tmp_path / "both"), files.model)
    assert "already be merged" in graft("eval", 2, model=both, adapter=both, data=files.rows).stderr


def test_a_base_that_has_moved_is_asked_for(graft, tmp_path, files):
    run = shutil.copytree(files.lora, tmp_path / "run")
    edit_config(
        run, lambda config: config.update(base_model_name_or_path=str(tmp_path / "gone")), "adapter_config.json"
    )
    assert "--model" in graft("eval", 2, adapter=run, data=files.rows).stderr
    folder, _ = export(graft, run, "vllm", model=files.model)
    assert "gone" not in (folder / "adapter_config.json").read_text()
