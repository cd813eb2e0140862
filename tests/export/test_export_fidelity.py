"""An export keeps what the run learned, says how much, and publishes nothing else."""

import json
import os
import shutil

import gguf
import peft
import pytest
import torch
import transformers
from export_harness import (
    CUSTOM_TEMPLATE,
    END_OF_TURN,
    contents,
    error_between,
    export,
    make_chat_model,
    refusal,
    reply,
    served,
    teach,
)
from harness import (
    IDS,
    Graft,
    edit_config,
    load_model,
    logits_of,
    make_adapter,
    make_model,
    make_rows,
    mean_loss,
    write_rows,
)
from llama_cpp_harness import Model, to_gguf
from safetensors.torch import load_file, save_file
from tiny_configs import VOCABULARY
from torchtune_harness import Tune, alpaca_rows, make_llama, model_overrides

ROWS = make_rows(8)
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 32}


@pytest.fixture(scope="module")
def faint(build, tmp_path_factory):
    """A bf16 base, and a run whose update is mostly below half a step of that type."""
    graft = Graft(build, tmp_path_factory.mktemp("faint"))
    model = make_model(graft.scratch / "model", "llama", torch.bfloat16, **WIDE)
    data, run = write_rows(graft.scratch / "rows.jsonl", ROWS), graft.scratch / "run"
    graft("train", model=model, data=data, output=run, max_steps=4, lr=1e-4, precision="fp32", threads=1)
    with torch.no_grad():
        losses = {"base": mean_loss(load_model(model), ROWS).item()}
        losses["run"] = mean_loss(peft.PeftModel.from_pretrained(load_model(model), run), ROWS).item()
    return model, run, losses


def kept_share(losses, loss):
    return (losses["base"] - loss) / (losses["base"] - losses["run"])


def llama_cpp_loss(file):
    with Model(file) as model:
        logits = torch.cat([model.logits(row["input_ids"], context=128)[:-1] for row in ROWS])
    return torch.nn.functional.cross_entropy(
        logits, torch.tensor([n for row in ROWS for n in row["labels"][1:]])
    ).item()


def test_the_default_merge_keeps_an_update_that_rounding_to_nearest_loses(graft, faint):
    model, run, losses = faint
    nearest = peft.PeftModel.from_pretrained(load_model(model), run).merge_and_unload().bfloat16().float()
    assert kept_share(losses, mean_loss(nearest, ROWS).item()) < 0.7

    folder, report = export(graft, run, "merged", threads=1)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert loaded.dtype == torch.bfloat16
    loss = mean_loss(loaded.float(), ROWS).item()
    assert kept_share(losses, loss) > 0.98
    assert {key: report["loss"][key] for key in ("base", "run", "export")} == pytest.approx(
        losses | {"export": loss}, abs=1e-4
    )
    assert contents(export(graft, run, "merged", "again", threads=2)[0]) == contents(folder)


def test_the_default_gguf_keeps_it_too(graft, faint):
    _, run, losses = faint
    folder, report = export(graft, run, "gguf", merge=True)
    assert gguf.GGUFReader(folder / "model.gguf").fields["general.file_type"].contents() == 32  # Mostly bf16.
    assert report["loss"]["export"] == pytest.approx(
        export(graft, run, "merged", "merged")[1]["loss"]["export"], abs=0.01
    )
    assert kept_share(losses, llama_cpp_loss(folder / "model.gguf")) > 0.98
    assert contents(export(graft, run, "gguf", "again", merge=True)[0]) == contents(folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_weight_goes_to_a_neighbour_and_the_update_survives_on_average(graft, tmp_path, dtype):
    model = make_model(tmp_path / "model", "llama", dtype, **WIDE)
    adapter = make_adapter(tmp_path / "adapter", model, deviation=torch.finfo(dtype).eps / 20)
    base = load_file(model / "model.safetensors")
    exact = load_file(export(graft, adapter, "merged", "exact", dtype="fp32")[0] / "model.safetensors")
    for name, rounded in load_file(export(graft, adapter, "merged")[0] / "model.safetensors").items():
        assert rounded.dtype == dtype
        beyond = rounded.nextafter((exact[name] - rounded).sign().to(dtype) * 1e4)
        assert ((exact[name] - rounded) * (beyond - exact[name]) >= 0).all(), name
        update = exact[name] - base[name]
        if update.any():
            assert ((rounded.float() - base[name]) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)
        else:
            assert rounded.equal(base[name])


def test_tunes_merged_epoch_keeps_the_update(build, tmp_path):
    model, output = make_llama(tmp_path / "model", torch.bfloat16), tmp_path / "out"
    rows = write_rows(tmp_path / "rows.jsonl", alpaca_rows(8))
    overrides = ["dataset=torchtune.datasets.alpaca_dataset", "dataset.source=json", f"dataset.data_files={rows}"]
    overrides += ["batch_size=2", "gradient_accumulation_steps=1", "lr_scheduler.num_warmup_steps=0", "device=cpu"]
    recipe = ["lora_finetune_single_device", "--config", "llama3_2/1B_lora_single_device", "optimizer.lr=3e-5"]
    Tune(build)("run", *recipe, *model_overrides(model), *overrides, f"output_dir={output}")
    adapter = next((output / "epoch_0").rglob("adapter_config.json")).parent
    exact = peft.PeftModel.from_pretrained(load_model(model), adapter).merge_and_unload().state_dict()
    base, (saved,) = load_model(model).state_dict(), map(load_file, (output / "epoch_0").glob("model*.safetensors"))
    update, kept = (torch.cat([(each[name] - base[name]).flatten() for name in saved]) for each in (exact, saved))
    assert kept @ update / (update @ update) == pytest.approx(1, abs=0.02)


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """An adapter whose whole effect lies in the difference of two large weights, which bf16 can't hold."""
    root = tmp_path_factory.mktemp("fragile")
    model = make_model(root / "model", "llama", torch.bfloat16)
    base = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    mlp = "model.layers.1.mlp."
    for name in ("gate_proj", "up_proj"):  # Two neurons are equal, and their outputs cancel.
        base[f"{mlp}{name}.weight"][1] = base[f"{mlp}{name}.weight"][0]
    base[mlp + "down_proj.weight"][:, :2] = torch.tensor([4096.0, -4096.0])
    (model / "model.safetensors").unlink()
    save_file(base, model / "model.safetensors", {"format": "pt"})
    return make_adapter(root / "adapter", model, deviation=0.5, target_modules=["down_proj"])


@pytest.mark.parametrize("to", ["merged", "gguf"])
@pytest.mark.parametrize("with_rows", [True, False], ids=["by-loss", "by-logits"])
def test_a_default_export_that_loses_the_gain_is_refused_and_a_chosen_type_goes_on(graft, fragile, to, with_rows):
    options = {"merge": to == "gguf"}
    if with_rows:  # The adapter's own likeliest continuations, on which it gains over its base.
        tuned = peft.AutoPeftModelForCausalLM.from_pretrained(fragile, dtype=torch.float32)
        texts = tuned.generate(torch.tensor(IDS[:8]).view(4, 2), max_new_tokens=20, min_new_tokens=20).tolist()
        options["data"] = write_rows(graft.scratch / "rows.jsonl", [{"input_ids": ids, "labels": ids} for ids in texts])
    message = refusal(graft, fragile, to, **options)
    assert "--dtype fp32" in message and ("of the adapter's gain" if with_rows else "KL divergence") in message
    lossy = export(graft, fragile, to, "lossy", dtype="bf16", **options)[1]
    exact = export(graft, fragile, to, "exact", dtype="fp32", **options)[1]
    if with_rows:
        assert lossy["loss"]["kept_gain"] < 0.98 and exact["loss"]["kept_gain"] == pytest.approx(1, abs=0.002)
    else:
        assert lossy["logit_drift"]["divergence"] > 0.05 and exact["logit_drift"]["divergence"] < 1e-4


def test_the_loss_of_q8_0_is_that_of_the_files_weights(graft, tmp_path, faint):
    _, run, _ = faint
    folder, report = export(graft, run, "gguf", merge=True, dtype="q8_0")
    exact = gguf.GGUFReader(to_gguf(graft, run, "exact", merge=True, dtype="fp32")[0], "r+")
    for wide, stored in zip(exact.tensors, gguf.GGUFReader(folder / "model.gguf").tensors, strict=True):
        wide.data[...] = gguf.dequantize(stored.data, stored.tensor_type)
    exact.data.flush()
    assert report["loss"]["export"] == pytest.approx(llama_cpp_loss(tmp_path / "exact/model.gguf"), abs=2e-4)
    assert abs(report["loss"]["export"] - report["loss"]["run"]) > 1e-3


@pytest.mark.parametrize("to", ["vllm", "gguf"])
def test_a_rounded_adapter_reports_its_loss(graft, faint, to):
    losses = export(graft, faint[1], to, dtype="bf16")[1]["loss"]
    assert losses["export"] != losses["run"] and losses["kept_gain"] == pytest.approx(1, abs=0.01)


def test_the_rows_are_the_runs_own_read_as_it_read_them_and_bounded(graft, tmp_path):
    model = make_chat_model(tmp_path / "model")
    data = write_rows(tmp_path / "rows.jsonl", [{"asked": f"{n} + 1", "told": str(n + 1)} for n in range(500)])
    run = tmp_path / "run"
    graft("train", model=model, data=data, columns="prompt=asked,completion=told", output=run, max_steps=2)
    assert 20 < export(graft, run, "merged")[1]["loss"]["rows"] < 200
    one = write_rows(tmp_path / "one.jsonl", [{"asked": "hi", "told": "yo"}])
    assert export(graft, run, "merged", "given", data=one)[1]["loss"]["trained_tokens"] == 3
    assert "absent.jsonl" in refusal(graft, run, "merged", data=tmp_path / "absent.jsonl")
    data.unlink()
    assert "loss" not in export(graft, run, "merged", "gone")[1]
    os.mkfifo(data)  # Nothing writes to it, so reading it would never end.
    assert export(graft, run, "gguf", "pipe", merge=True)[1]["logit_drift"]["tokens"] == 32


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_every_export_carries_the_trained_rows_of_an_existing_token(graft, tmp_path, tied):
    model = make_chat_model(tmp_path / "model", tie_word_embeddings=tied)
    (tmp_path / "custom.jinja").write_text(CUSTOM_TEMPLATE)
    run = teach(graft, model, {"hi": "yo"}, chat_template=tmp_path / "custom.jinja", add_tokens="<end>", max_steps=40)
    expected, ids = peft.PeftModel.from_pretrained(load_model(model), run), [*IDS[:20], END_OF_TURN, 5]
    merged, _ = export(graft, run, "merged", "merged")
    assert error_between(load_model(merged), expected, ids) < 1e-4
    assert reply(load_model(merged), merged, "hi") == "yo<end>"
    for target in ("vllm", "vllm-0.11"):
        folder, _ = export(graft, run, target, target)
        assert error_between(served(model, folder), expected, ids) < 1e-4
        assert error_between(peft.PeftModel.from_pretrained(load_model(model), folder), expected, ids) < 1e-4
    with Model(to_gguf(graft, run, "whole", merge=True)[0]) as whole:
        assert (whole.logits(ids) - logits_of(expected, ids)).abs().max() < 1e-4
        assert END_OF_TURN in whole.stops()
    if tied:
        assert "--merge" in refusal(graft, run, "gguf")
        return
    adapter, said = to_gguf(graft, run, "adapter")
    assert f"eot_token_id=int:{END_OF_TURN}" in said
    with Model(to_gguf(graft, model, "base", merge=True)[0]) as base:
        assert (base.logits(ids, adapter) - logits_of(expected, ids)).abs().max() < 1e-4


@pytest.mark.parametrize(
    "settings",
    [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [5, VOCABULARY]}],
    ids=["tables", "rows"],
)
def test_trained_older_rows_are_never_dropped_beside_new_tokens(graft, tmp_path, tiny, settings):
    adapter = make_adapter(tmp_path / "adapter", tiny("llama"), vocabulary=VOCABULARY + 1, **settings)
    for options in ({}, {"in_place": True}):
        message = refusal(graft, adapter, "vllm-0.11", **options)
        assert "of the base's own rows" in message and "merged" in message


def test_an_export_holds_only_known_files_and_no_home_path(graft, tmp_path, monkeypatch):
    home = tmp_path / "somebody"
    monkeypatch.setenv("HOME", str(home))
    model = make_chat_model(home / "model")
    edit_config(model, lambda config: config.update(_name_or_path=str(model)))
    edit_config(model, lambda config: config.update(name_or_path="/home/somebody/m"), "tokenizer_config.json")
    run, data = home / "run", write_rows(home / "rows.jsonl", [{"prompt": "hi", "completion": "yo"}])
    graft("train", model=model, data=data, output=run, max_steps=2)
    for folder in (model, run, run / "checkpoint-2"):
        for name in ("private.jsonl", "notes.md", "token.txt", "other.json"):
            (folder / name).write_text("somebody")
    (run / "README.md").write_text(f"From {model} and `/Users/somebody/rows`; see https://example.org/home/page\n")
    (run / "LICENSE").write_text("MIT")

    for name, to, merge in [("vllm", "vllm", 0), ("merged", "merged", 0), ("lora", "gguf", 0), ("whole", "gguf", 1)]:
        files = contents(export(graft, run, to, name, merge=bool(merge))[0])
        assert [path for path, data in files.items() if data and b"somebody" in data] == []
    folder = tmp_path / "vllm"
    assert (folder / "README.md").read_text() == "From ~/model and `~/rows`; see https://example.org/home/page\n"
    assert (folder / "LICENSE").exists()
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == "~/model"
    assert graft.json("eval", adapter=folder, data=data) == graft.json("eval", adapter=run, data=data)


def test_a_resumed_run_leaves_the_users_files_in_its_export(graft, tmp_path, tiny, rows_file):
    options = {
        "model": tiny("llama"),
        "data": rows_file,
        "output": tmp_path / "run",
        "export": "merged",
        "resume": True,
    }
    graft("train", max_steps=2, **options)
    weights = tmp_path / "run/merged/model.safetensors"
    kept = shutil.copy(weights, weights.with_name("mine.bin"))
    graft("train", max_steps=4, **options)
    assert kept.read_bytes() != weights.read_bytes()
