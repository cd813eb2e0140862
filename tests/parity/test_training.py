"""Training, step by step, against transformers + PEFT."""

import json

import peft
import pytest
import torch
import transformers
from harness import (
    load_model,
    logits_of,
    make_adapter,
    make_model,
    make_rows,
    mean_loss,
    read_metrics,
    train_reference,
    write_rows,
)
from safetensors.torch import load_file
from training import SETTINGS, compare_training


@pytest.mark.parametrize("method", ["lora", "dora", "qlora", "qdora", "full"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_twenty_steps(graft, tmp_path, tiny, family, method):
    compare_training(graft, tmp_path, tiny(family), method, make_rows(14))


@pytest.mark.parametrize(
    "options",
    [
        {"kernels": "reference"},
        {"micro_batch_tokens": 1, "recompute_blocks": 2, "threads": 1},
        {"adapter": {"use_rslora": True, "target_modules": ["k_proj", "up_proj"]}},
        {"settings": SETTINGS | {"clip_grad": 0}},
    ],
    ids=["reference-kernels", "row-by-row-recomputed", "rslora-on-some-modules", "no-clipping"],
)
def test_other_ways_to_train(graft, tmp_path, options):
    settings = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    model = make_model(tmp_path / "model", "llama", torch.bfloat16, **settings)
    compare_training(graft, tmp_path, model, "dora", make_rows(14), **options)


@pytest.mark.slow
@pytest.mark.unsanitized
def test_real_model(graft, tmp_path, smollm, shared_data):
    lines = graft("data", model=smollm, data=shared_data / "llms-from-scratch" / "instruction-data.json", json=True)
    rows = [json.loads(line) for line in lines.stdout.splitlines()[:40]]
    settings = SETTINGS | {"batch_size": 2, "lr": 2e-4}
    run, _ = compare_training(graft, tmp_path, smollm, "lora", rows, settings=settings, deviation=0.005)

    ids = rows[0]["input_ids"]
    expected = logits_of(peft.PeftModel.from_pretrained(load_model(smollm), run), ids)
    error = (graft.probe(ids, adapter=run)["logits"] - expected).abs().max()
    assert error <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant", "inverse-sqrt", "wsd"])
def test_schedules(graft, tmp_path, tiny, rows_file, schedule, warmup):
    names = {"constant": "constant_with_warmup", "inverse-sqrt": "inverse_sqrt", "wsd": "warmup_stable_decay"}
    decay = 5 if schedule == "wsd" else None
    options = {"schedule": schedule, "warmup_steps": warmup, "decay_steps": decay, "max_steps": 12, "lr": 0.01}
    graft("train", model=tiny("llama"), data=rows_file, output=tmp_path / "run", **options)

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    extra = {"num_decay_steps": decay} if decay else {}
    expected = transformers.get_scheduler(names.get(schedule, schedule), optimizer, warmup, 12, extra)
    rates = [line["lr"] for line in read_metrics(tmp_path / "run")]
    assert rates == pytest.approx([0.01 * expected.lr_lambdas[0](step) for step in range(12)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "settings"),
    [
        ("attention_dropout", {"attn_pdrop": 0.4}),
        ("hidden_dropout", {"resid_pdrop": 0.4, "embd_pdrop": 0.4}),
        ("lora_dropout", {}),
        ("lora_dropout", {"use_dora": True}),
    ],
    ids=["attention", "hidden", "lora", "dora"],
)
def test_dropout_has_the_same_effect_on_average(graft, tmp_path, tiny, option, settings):
    """The masks differ, so this compares means over 300 steps. Dropout moves them by many standard errors."""
    on_adapter = option == "lora_dropout"
    theirs = tiny("gpt2") if on_adapter else make_model(tmp_path / "model", "gpt2", **settings)
    adapter = make_adapter(tmp_path / "start", theirs, 0.3, **(settings | {"lora_dropout": 0.4} if on_adapter else {}))
    reference = peft.PeftModel.from_pretrained(load_model(theirs), adapter, is_trainable=True)
    rows = make_rows(2)
    expected = train_reference(reference, rows, 300, batch_size=2, lr=0, warmup_steps=0, weight_decay=0)

    def errors_apart(rate):
        run = tmp_path / f"run-{rate}"
        options = {"init_adapter": adapter, "max_steps": 300, "lr": 0, option: rate}
        graft("train", model=tiny("gpt2"), data=write_rows(tmp_path / "rows.jsonl", rows), output=run, **options)
        a, b = (torch.tensor([[s["loss"], s["grad_norm"]] for s in steps]) for steps in (read_metrics(run), expected))
        return ((a.mean(0) - b.mean(0)).abs() / ((a.var(0) + b.var(0)) / 300).sqrt()).max()

    assert errors_apart(0.4) < 4
    assert errors_apart(0) > 8


def test_validation_and_early_stopping_keep_the_best(graft, tmp_path, tiny, rows_file):
    held_out = make_rows(5, seed=1)
    run = tmp_path / "run"
    options = {"eval_data": write_rows(tmp_path / "held.jsonl", held_out), "eval_every": 2, "patience": 2}
    graft(
        "train",
        model=tiny("llama"),
        data=rows_file,
        output=run,
        max_steps=200,
        lr=0.01,
        lora_dropout=0.1,
        precision="fp32",
        **options,
    )

    losses = [line["eval_loss"] for line in read_metrics(run, "eval_loss")]
    assert losses.index(min(losses)) == len(losses) - 3
    reference = peft.PeftModel.from_pretrained(load_model(tiny("llama")), run).eval()
    assert min(losses) == pytest.approx(mean_loss(reference, held_out).item(), rel=1e-5)


@pytest.mark.unsanitized
def test_integer_gradients_err_less_than_bf16_autocast(graft, tmp_path, smollm, shared_data):
    lines = graft("data", model=smollm, data=shared_data / "gsm8k" / "test.jsonl", json=True, limit=1, max_length=120)
    rows = [json.loads(lines.stdout)]
    start = make_adapter(tmp_path / "start", smollm, 0.005, r=16, lora_alpha=32)
    data = write_rows(tmp_path / "rows.jsonl", rows)
    options = {"model": smollm, "data": data, "init_adapter": start, "max_steps": 1, "lr": 0, "clip_grad": 0}

    reference = peft.PeftModel.from_pretrained(load_model(smollm), start, is_trainable=True)
    trained = {name.replace(".default", ""): p for name, p in reference.named_parameters() if p.requires_grad}

    def gradient(autocast):
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=autocast):
            loss = mean_loss(reference, rows)
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(trained.values()))])

    exact = gradient(autocast=False)
    theirs = (gradient(autocast=True) - exact).norm() / exact.norm()
    for precision in ("int16", "int16-int8"):
        graft("train", output=tmp_path / precision, precision=precision, **options)
        # After one step, AdamW's running mean is a tenth of the gradient.
        means = load_file(tmp_path / precision / "checkpoint-1" / "optimizer.safetensors")
        ours = (torch.cat([10 * means["mean." + name].flatten() for name in trained]) - exact).norm() / exact.norm()
        print(f"relative error of the gradient: {precision} {ours:.2e}, bf16 autocast {theirs:.2e}")
        assert ours <= theirs


def test_full_tuning_by_default_sees_updates_that_are_smaller_than_a_step_of_bf16(graft, tmp_path, tiny):
    """The weights start as bf16 values, so bf16 products would round these updates away and the loss would not fall."""
    model = tmp_path / "model"
    load_model(tiny("llama")).bfloat16().save_pretrained(model)
    rows = make_rows(16)
    settings = {"batch_size": 16, "lr": 3e-5, "warmup_steps": 0, "weight_decay": 0}
    expected = [step["loss"] for step in train_reference(load_model(model), rows, 3, **settings)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    graft("train", model=model, data=data, output=tmp_path / "run", method="full", max_steps=3, **settings)
    losses = [step["loss"] for step in read_metrics(tmp_path / "run")]
    assert losses[0] - losses[-1] == pytest.approx(expected[0] - expected[-1], rel=0.1)
