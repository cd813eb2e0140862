"""A run's length, flags over files, the verdict on its result, and large steps."""

import json
import random
import shutil

import pytest
import torch
import yaml
from harness import Graft, load_model, make_model, make_rows, mean_loss, read_metrics, result_of, write_rows
from megatron_harness import random_documents, write_corpus
from safetensors.torch import load_file


@pytest.fixture
def options(tmp_path, tiny, rows_file):
    return {"model": tiny("llama"), "data": rows_file, "output": tmp_path / "run", "threads": 1}


def id_rows(count, length, vocabulary=200):
    rng = random.Random(count)
    return [{"input_ids": rng.choices(range(3, vocabulary), k=length)} for _ in range(count)]


@pytest.mark.parametrize(
    ("rows", "length", "batch_size", "epochs"),
    [(160, 20, 8, 5), (160, 20, 16, 10), (7, 20, 8, 20), (800, 20, 8, 1), (500, 101, 64, 2), (6000, 20, 512, 1)],
)
def test_small_data_gets_more_epochs_and_large_data_one(graft, tmp_path, options, rows, length, batch_size, epochs):
    options |= {"data": write_rows(tmp_path / "sized.jsonl", id_rows(rows, length)), "batch_size": batch_size}
    plan = graft("train", epochs=None, dry_run=True, **options).stdout
    assert f"steps:   {epochs * -(-rows // batch_size)} of {batch_size} rows: {epochs} epoch" in plan


def test_a_resumed_run_keeps_its_length_and_run_yaml_the_chosen_one(graft, tmp_path, options):
    run = options["output"]
    graft("train", epochs=3, save_every=1, **options)
    expected = result_of(run)
    shutil.rmtree(run / "checkpoint-3")
    graft("train", epochs=None, resume=True, **options)
    assert result_of(run) == expected
    assert "Nothing was left to train" in graft("train", epochs=None, resume=True, **options).stdout

    assert graft.json("train", epochs=None, **options | {"output": tmp_path / "chosen"})["steps"] == 20
    assert yaml.safe_load((tmp_path / "chosen" / "run.yaml").read_text())["epochs"] == 20


def test_epochs_beat_the_files_steps_and_the_warm_up_follows(graft, tmp_path, options):
    options |= {"batch_size": 1, "schedule": "wsd"}
    graft("train", max_steps=4, **options)
    config = options["output"] / "run.yaml"
    graft("train", config=config, epochs=6, output=tmp_path / "from-file")
    graft("train", epochs=6, **options | {"output": tmp_path / "from-flags"})
    assert result_of(tmp_path / "from-file") == result_of(tmp_path / "from-flags")
    assert graft.json("train", config=config, epochs=2, resume=True)["steps"] == len(read_metrics(config.parent)) == 14


def test_a_flag_beats_its_alternatives_in_the_file(graft, tmp_path, options, rows_file):
    graft("train", schedule="wsd", decay_steps=1, eval_split=0.3, max_steps=2, **options)
    config, other = options["output"] / "run.yaml", tmp_path / "other"
    model = make_model(tmp_path / "gpt", "gpt2", attn_pdrop=0.25)
    graft("train", config=config, output=other, model=model, method="full", schedule="linear", eval_data=rows_file)
    used = json.loads((other / "checkpoint-2" / "checkpoint.json").read_text())["state"]["run"]["settings"]
    expected = {"lora-rank": None, "decay-steps": None, "eval-split": None, "attention-dropout": 0.25}
    assert expected.items() <= used.items()


@pytest.mark.parametrize("chosen", ["int16", "int16-bf16", "int16-int8"])
def test_the_reference_kernels_drop_a_files_integer_precision(graft, tmp_path, options, chosen):
    (tmp_path / "run.yaml").write_text(f"precision: {chosen}\n")
    options |= {"config": tmp_path / "run.yaml", "dry_run": True}
    assert graft.json("train", **options)["precision"] == chosen
    assert graft.json("train", kernels="reference", **options)["precision"] == "fp32"


@pytest.fixture
def megatron(tmp_path):
    write_corpus(tmp_path / "corpus", random_documents(40, 16, vocabulary=40))
    shape = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "seq_length": 12, "vocab_size": 40}
    steps = {"train_iters": 10, "micro_batch_size": 2, "lr": 1e-3, "eval_iters": 0, "threads": 1}
    return shape | steps | {"data_path": tmp_path / "corpus", "output": tmp_path / "gpt"}


def test_megatrons_flags_beat_the_file_too(graft, tmp_path, megatron):
    graft("pretrain", lr_warmup_fraction=0.5, bf16=True, **megatron)
    graft("pretrain", config=tmp_path / "gpt/run.yaml", output=tmp_path / "a", lr_warmup_iters=2, precision="fp32")
    graft("pretrain", lr_warmup_iters=2, **megatron | {"output": tmp_path / "b"})
    assert result_of(tmp_path / "a") == result_of(tmp_path / "b")


def test_a_megatron_flag_that_would_change_the_result_is_an_error(graft, megatron):
    megatron["dry_run"] = True
    assert "--vocab-size 128" in graft("pretrain", 2, make_vocab_size_divisible_by=128, **megatron).stderr
    assert "is not one of" in graft("pretrain", 2, tokenizer_type="BertWordPieceLowerCase", **megatron).stderr
    graft("pretrain", make_vocab_size_divisible_by=8, tokenizer_type="NullTokenizer", use_flash_attn=True, **megatron)


@pytest.fixture(scope="module")
def taught(build, tiny, tmp_path_factory):
    """A model that has learned its rows, and so has something to lose."""
    folder = tmp_path_factory.mktemp("taught")
    data = write_rows(folder / "rows.jsonl", id_rows(8, 12))
    options = {"data": data, "output": folder / "model", "threads": 1}
    Graft(build, folder)("train", model=tiny("llama"), method="full", lr=3e-3, max_steps=25, **options)
    return {"model": folder / "model", "data": data, "threads": 1, "warmup_steps": 0}


@pytest.mark.parametrize("extra", [{"max_steps": 5, "nproc": 2}, {"max_steps": 1, "export": "merged"}])
def test_a_run_that_diverges_fails(graft, tmp_path, taught, extra):
    result = graft("train", 1, output=tmp_path / "run", lr=2, **taught | extra)
    assert "far worse than it began" in result.stderr and not result.stdout
    assert (tmp_path / "run" / "adapter_model.safetensors").exists() and not (tmp_path / "run" / "merged").exists()


def test_pretraining_that_diverges_fails(graft, megatron):
    assert "far worse than it began" in graft("pretrain", 1, **megatron | {"lr": 2}).stderr


def test_patience_never_keeps_what_is_worse_than_the_start(graft, tmp_path, taught):
    run = tmp_path / "run"
    options = taught | {"precision": "fp32"}
    result = graft("train", 1, output=run, lr=2, max_steps=9, eval_data=taught["data"], patience=2, **options)
    assert "nothing was learned" in result.stderr
    start, *later = read_metrics(run, "eval_loss")
    rows = [row | {"labels": row["input_ids"]} for row in id_rows(8, 12)]
    expected = mean_loss(load_model(taught["model"]), rows).item()
    assert start == {"step": 0, "eval_loss": pytest.approx(expected, rel=1e-3)} and len(later) == 2
    assert not any(each.any() for name, each in load_file(run / "adapter_model.safetensors").items() if "_B" in name)


def test_a_run_that_overfits_says_so_first_and_a_good_one_does_not(graft, tmp_path, taught, rows_file):
    options = taught | {"lr": 0.01, "max_steps": 8, "output": tmp_path / "forgets", "resume": True}
    options |= {"data": rows_file, "eval_data": taught["data"]}
    assert graft("train", **options).stdout.startswith("The run ended worse than it began: the validation loss rose")
    assert graft.json("train", **options)["worse_than_start"]
    good = graft.json("train", **options | {"eval_data": rows_file, "output": tmp_path / "learns"})
    assert not good["worse_than_start"] and good["eval_loss"] < good["start_eval_loss"]


@pytest.fixture
def narrow(tmp_path):
    """Little arithmetic for each token."""
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    shape |= {"num_key_value_heads": 1, "vocab_size": 16}
    return lambda family: make_model(tmp_path / family, family, **shape)


@pytest.mark.slow
@pytest.mark.unsanitized
def test_memory_does_not_grow_with_the_batch_size(graft, tmp_path, narrow):
    options = {"model": narrow("llama"), "data": write_rows(tmp_path / "many.jsonl", id_rows(16_000, 64, 16))}
    options |= {"threads": 1, "max_steps": 1, "hidden_dropout": 0.1, "micro_batch_tokens": 4096}
    small, large = (graft.json("train", output=tmp_path / str(n), batch_size=n, **options) for n in (64, 16_000))
    assert large["peak_memory_bytes"] < small["peak_memory_bytes"] + (32 << 20)
    assert large["peak_memory_bytes"] < 1.05 * large["planned_memory_bytes"]


@pytest.mark.parametrize(("family", "nproc"), [("llama", 2), ("mixtral", None)])
def test_a_step_of_several_chunks_has_the_gradient_of_the_whole(graft, tmp_path, narrow, family, nproc):
    """The rows are a few, repeated, so their mean loss is that of the few."""
    few = [{key: [min(i, i % 16) for i in ids] for key, ids in row.items()} for row in make_rows(7)]
    copies = 150_000 * (nproc or 1) // sum(len(row["input_ids"]) for row in few)
    model, run = narrow(family), tmp_path / "run"
    data = write_rows(tmp_path / "many.jsonl", [row for row in few for _ in range(copies)])
    options = {"method": "full", "batch_size": 7 * copies, "no_shuffle": True, "lr": 0, "clip_grad": 0}
    options |= {"precision": "fp32"}
    graft("train", model=model, data=data, output=run, nproc=nproc, threads=1, micro_batch_tokens=4096, **options)

    reference = load_model(model)
    reference.config.output_router_logits = family == "mixtral"
    loss = mean_loss(reference, few)
    loss.backward()
    (step,) = read_metrics(run)
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-4)
    norm = torch.cat([each.grad.flatten() for each in reference.parameters()]).norm().item()
    assert step["grad_norm"] == pytest.approx(norm, rel=1e-3)
