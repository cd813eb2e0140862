"""A run as its user meets it: its files, resuming, the memory plan and bad input."""

import json
import re
import shutil
import signal
import subprocess
import time

import pytest
import yaml
from harness import make_adapter, make_rows, read_metrics, write_rows
from safetensors.torch import load_file, save_file

DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1, "batch_size": 2, "lr": 0.003}


def result_of(run):
    weights = run / ("model.safetensors" if (run / "config.json").exists() else "adapter_model.safetensors")
    return weights.read_bytes(), [(line["step"], line["loss"], line["lr"]) for line in read_metrics(run)]


@pytest.mark.parametrize("method", ["lora", "qdora", "full"])
def test_a_resumed_run_equals_an_unbroken_one(graft, tmp_path, tiny, rows_file, method):
    options = DROPOUT | {"model": tiny("llama"), "data": rows_file, "method": method, "max_steps": 12}
    options |= {"lora_dropout": None if method == "full" else 0.1, "save_every": 5, "keep": 3, "resume": True}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    graft("train", output=whole, **options)
    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("checkpoint-12"))
    (broken / "checkpoint-10" / "optimizer.safetensors").write_bytes(b"damaged")
    for weights in broken.glob("*.safetensors"):
        weights.unlink()

    log = graft("train", output=broken, **options).stderr  # Step 5 is inside the second epoch.
    assert "damaged checkpoint" in log
    assert re.search("resuming from .*checkpoint-5", log)
    assert result_of(broken) == result_of(whole)


def test_a_run_can_be_made_longer_but_not_different(graft, tmp_path, tiny, rows_file):
    options = DROPOUT | {"model": tiny("llama"), "data": rows_file, "schedule": "constant", "resume": True}
    graft("train", output=tmp_path / "whole", max_steps=12, **options)
    options["output"] = tmp_path / "parts"
    graft("train", max_steps=5, **options)
    assert "had 5 steps and now has 12" in graft("train", max_steps=12, **options).stderr
    assert result_of(tmp_path / "parts") == result_of(tmp_path / "whole")

    options["max_steps"] = 20
    assert "--lr was 0.003 and is 0.1" in graft("train", 2, **options | {"lr": 0.1}).stderr
    assert "the model has changed" in graft("train", 2, **options | {"model": tiny("gpt2")}).stderr
    assert "already holds a run" in graft("train", 2, **options | {"resume": False}).stderr
    write_rows(rows_file, make_rows(6) + make_rows(1, seed=9))
    assert "the training data has changed" in graft("train", 2, **options).stderr
    assert result_of(tmp_path / "parts") == result_of(tmp_path / "whole")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint(graft, tmp_path, tiny, rows_file, stop):
    run = tmp_path / "run"
    options = {"model": tiny("llama"), "data": rows_file, "output": run, "max_steps": 100_000, "resume": True}
    with subprocess.Popen(graft.command("train", **options)) as process:
        try:
            while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size):
                assert process.poll() is None
                time.sleep(0.01)
            unread = options | {"data": tmp_path / "missing.jsonl"}  # It is refused before the data is read.
            assert "another run is using it" in graft("train", 2, **unread).stderr
        finally:
            process.send_signal(stop)
    assert process.returncode == 128 + stop
    assert (run / f"checkpoint-{read_metrics(run)[-1]['step']}" / "checkpoint.json").exists()


def test_run_yaml_repeats_the_run(graft, tmp_path, tiny, rows_file):
    options = DROPOUT | {
        "method": "qlora",
        "epochs": 2,
        "eval_split": 0.3,
        "seed": 5,
        "schedule": "wsd",
        "rslora": True,
    }
    graft("train", model=tiny("gpt2"), data=rows_file, output=tmp_path / "first", **options)
    config = tmp_path / "first" / "run.yaml"
    assert yaml.safe_load(config.read_text())["lora_rank"] == 16
    graft("train", config=config, output=tmp_path / "second")
    assert result_of(tmp_path / "second") == result_of(tmp_path / "first")
    graft("train", config=config, output=tmp_path / "third", seed=6)
    assert result_of(tmp_path / "third") != result_of(tmp_path / "first")


def test_every_epoch_takes_every_row_once_in_a_new_order(graft, tmp_path, tiny, rows_file):
    graft("train", model=tiny("llama"), data=rows_file, output=tmp_path / "run", epochs=2, batch_size=1)
    lengths = [line["tokens"] for line in read_metrics(tmp_path / "run")]
    assert sorted(lengths[:7]) == sorted(lengths[7:]) == sorted(len(row["input_ids"]) for row in make_rows(7))
    assert lengths[:7] != lengths[7:]


@pytest.mark.unsanitized
def test_the_plan_recomputes_to_fit_or_refuses_with_what_would(graft, tmp_path, smollm):
    rows = [{"input_ids": [5, 6, 7]}] * 99 + [{"input_ids": list(range(2048))}]
    options = {"model": smollm, "data": write_rows(tmp_path / "rows.jsonl", rows), "output": tmp_path / "run"}
    assert graft.json("train", dry_run=True, max_memory="8GiB", **options)["recomputed_blocks"] == 0
    tight = graft.json("train", dry_run=True, max_memory="1200MiB", **options)
    assert tight["recomputed_blocks"] > 0
    assert tight["planned_memory_bytes"] <= 1200 << 20

    message = graft("train", 2, max_memory="700MiB", **options).stderr
    assert not (tmp_path / "run").exists()
    graft("train", dry_run=True, max_memory=re.search(r"--max-memory (\w+)", message)[1], **options)
    graft(
        "train", dry_run=True, max_memory="704MiB", max_length=re.search(r"--max-length (\d+)", message)[1], **options
    )


def test_a_resumed_run_keeps_its_plan(graft, tmp_path, tiny, rows_file):
    options = {"model": tiny("llama"), "data": rows_file, "output": tmp_path / "run"}
    graft("train", micro_batch_tokens=77, recompute_blocks=1, **options)
    plan = graft.json("train", resume=True, dry_run=True, **options)
    assert (plan["micro_batch_tokens"], plan["recomputed_blocks"]) == (77, 1)


def test_weights_that_are_not_finite_fail_the_run(graft, tmp_path, tiny, rows_file):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights = load_file(tiny("llama") / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][3, 3] = float("nan")
    save_file(weights, model / "model.safetensors")
    for precision in ["fp32", "int16", "int16-int8"]:
        run = tmp_path / precision
        log = graft("train", 1, model=model, data=rows_file, output=run, max_steps=9, precision=precision).stderr
        assert "rows.jsonl:3" in log
        assert [line["loss"] for line in read_metrics(run)] == ["nan"] * 3
        assert not list(run.rglob("*.safetensors"))


def set_keys(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def refusal(graft, folder, **options):
    result = graft("train", 2, output=folder / "run", **options)
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1
    assert not (folder / "run").exists()
    return result.stderr


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda model, data: data.unlink(), "rows.jsonl"),
        (lambda model, data: data.write_text(data.read_text() + '{"input_ids": [1, 2\n'), "rows.jsonl:8"),
        (lambda model, data: data.write_text('{"input_ids": [1, 999]}\n'), "rows.jsonl:1"),
        (lambda model, data: data.write_text('{"input_ids": [1, 2], "labels": [1, -100]}\n'), "learn"),
        (lambda model, data: shutil.rmtree(model), "model"),
        (lambda model, data: (model / "model.safetensors").unlink(), "model.safetensors"),
        (lambda model, data: truncate(model / "model.safetensors"), "truncated"),
        (lambda model, data: truncate(model / "config.json"), "config.json: not valid JSON"),
        (lambda model, data: set_keys(model / "config.json", model_type="mamba"), "mamba"),
        (lambda model, data: set_keys(model / "config.json", rope_scaling={"type": "dynamic"}), "dynamic"),
        (lambda model, data: set_keys(model / "config.json", hidden_size="64"), "hidden_size"),
        (lambda model, data: set_keys(model / "config.json", intermediate_size=96), "gate_proj.weight has the shape"),
        (
            lambda model, data: set_keys(model / "config.json", num_hidden_layers=3),
            "layers.2.self_attn.q_proj.weight is missing",
        ),
    ],
)
def test_bad_files_are_named_before_training(graft, tmp_path, tiny, rows_file, damage, named):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    damage(model, rows_file)
    assert named in refusal(graft, tmp_path, model=model, data=rows_file)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"lora_rnak": 4}, "did you mean --lora-rank?"),
        ({"learning_rate": 1e-3}, "did you mean --lr?"),
        ({"per_device_train_batch_size": 4}, "did you mean --batch-size?"),
        ({"lr": "fast"}, "--lr: 'fast' is not a number"),
        ({"lr": "nan"}, "--lr"),
        ({"batch_size": 0}, "--batch-size: 0 must be at least 1"),
        ({"method": "lorra"}, "not one of lora, qlora"),
        ({"lora_targets": "q_proj,wq"}, "'wq' matches no module"),
        ({"method": "full", "lora_rank": 4}, "trains no adapter"),
        ({"patience": 2}, "--patience needs validation data"),
        ({"max_memory": "lots"}, "not a size"),
        ({"device": "cuda"}, "CPU only"),
    ],
)
def test_bad_options_are_named(graft, tmp_path, tiny, rows_file, options, named):
    assert named in refusal(graft, tmp_path, model=tiny("llama"), data=rows_file, **options)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("lr: 0.1\nbatchsize: 3\n", "config.yaml:2: batchsize is not an option; did you mean batch_size?"),
        ("num_train_epochs: 3\n", "num_train_epochs is not an option; did you mean epochs?"),
        ("lr: 0.1\rbatchsize: 3\r", "config.yaml:2: batchsize is not an option"),
        ("lr:\u00a00.1\nseed: 3\n", "no-break space"),
    ],
)
def test_a_config_file_names_its_bad_line(graft, tmp_path, tiny, rows_file, text, named):
    (tmp_path / "config.yaml").write_bytes(text.encode())
    assert named in refusal(graft, tmp_path, model=tiny("llama"), data=rows_file, config=tmp_path / "config.yaml")


def test_an_output_that_holds_a_model_is_left_alone(graft, tiny, rows_file):
    result = graft("train", 2, model=tiny("llama"), data=rows_file, output=tiny("llama"), method="full", resume=True)
    assert "would overwrite its config.json" in result.stderr


def test_resume_never_replaces_a_result_that_it_cannot_continue(graft, tmp_path, tiny, rows_file):
    options = {"model": tiny("llama"), "data": rows_file, "output": tmp_path / "run"}
    graft("train", **options)
    (tmp_path / "only-checkpoints").mkdir()
    shutil.move(tmp_path / "run" / "checkpoint-1", tmp_path / "only-checkpoints")
    assert "would overwrite its adapter_config.json" in graft("train", 2, resume=True, **options).stderr
    assert "already holds a run" in graft("train", 2, **options | {"output": tmp_path / "only-checkpoints"}).stderr


def test_resume_notices_another_starting_adapter_or_validation_rhythm(graft, tmp_path, tiny, rows_file):
    options = {"model": tiny("llama"), "data": rows_file, "output": tmp_path / "run", "resume": True}
    options |= {"init_adapter": make_adapter(tmp_path / "a", tiny("llama")), "eval_split": 0.2, "patience": 3}
    graft("train", **options)
    other = make_adapter(tmp_path / "b", tiny("llama"), target_modules=["q_proj"])
    assert "the starting adapter has changed" in graft("train", 2, **options | {"init_adapter": other}).stderr
    assert "--eval-every was unset and is 5" in graft("train", 2, eval_every=5, **options).stderr


def test_a_run_that_diverges_at_its_end_fails(graft, tmp_path, tiny, rows_file):
    options = {"max_steps": 2, "warmup_steps": 0, "lr": 9e14, "lora_alpha": 9e14, "precision": "fp32"}
    assert (
        "stopped at step 2"
        in graft("train", 1, model=tiny("llama"), data=rows_file, output=tmp_path / "run", **options).stderr
    )


def test_a_run_keeps_the_templates_and_stop_tokens_of_its_base(graft, tmp_path, tiny, rows_file, smollm):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    start = make_adapter(tmp_path / "start", model)
    for folder in (model, start):  # The adapter has a tokenizer, but no template.
        shutil.copy(smollm / "tokenizer.json", folder)
    (model / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (model / name).write_text("{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}")
    set_keys(model / "generation_config.json", eos_token_id=[7, 9])

    options = {"model": model, "data": rows_file, "output": tmp_path / "run", "init_adapter": start, "resume": True}
    graft("train", **options)
    assert "resuming from" in graft("train", **options).stderr
    assert (tmp_path / "run" / "checkpoint-1" / "additional_chat_templates" / "tool_use.jinja").exists()
    assert json.loads((tmp_path / "run" / "generation_config.json").read_text())["eos_token_id"] == [2, 7, 9]
