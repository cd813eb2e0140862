"""`graft pretrain` in one process, against Megatron's loop written with PyTorch, transformers and megatron-core."""

import json
import math
import shutil
import statistics
import subprocess

import pytest
import tokenizers
import torch
import transformers
from harness import load_model, logits_of, make_model, read_metrics
from megatron_harness import datasets, loss_scales, pretrain_reference, random_documents, scheduled_rates, write_corpus
from tiny_configs import VOCABULARY

END_OF_DOCUMENT = ["eod_mask_loss", "reset_position_ids", "reset_attention_mask"]
SHAPE = {"num_layers": 3, "hidden_size": 96, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Two corpora, in which a sample spans about three documents and twenty steps go past an epoch."""
    folder = tmp_path_factory.mktemp("corpora")
    return [write_corpus(folder / f"c{seed}", random_documents(150, 16, seed)) for seed in range(2)]


@pytest.fixture
def flags(corpora):
    data = {"data_path": corpora[0], "split": "8,1,1", "seq_length": 24, "eval_iters": 0}
    steps = {"train_iters": 20, "micro_batch_size": 2, "global_batch_size": 4, "lr": 3e-3, "weight_decay": 0.3}
    return data | steps


def losses(lines):
    return [line["loss"] for line in lines]


def check_steps(run, expected, tolerance=1e-4):
    for step, (ours, theirs) in enumerate(zip(read_metrics(run), expected.steps, strict=True), 1):
        assert ours["step"] == step
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=tolerance), ours
        assert ours["lr"] == pytest.approx(theirs["lr"], rel=1e-9), ours
        if not ours.get("skipped"):
            assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=10 * tolerance), ours


def check_weights(run, start, trained):
    before, saved = load_model(start).state_dict(), load_model(run).state_dict()
    for name, after in trained.state_dict().items():
        error, change = saved[name] - after, after - before[name]
        if name.endswith("c_attn.bias"):  # The keys' bias has no gradient, so AdamW magnifies rounding there.
            error, change = error.view(3, -1)[::2], change.view(3, -1)[::2]
        assert error.norm() <= 0.01 * change.norm(), name


def compare(graft, model, flags):
    run, reference = graft.scratch / "run", load_model(model)
    result = graft("pretrain", model=model, output=run, **flags)
    expected = pretrain_reference(reference, **flags)
    check_steps(run, expected)
    check_weights(run, model, reference)
    return run, expected, result


def result_of(run):
    lines = [line | {"seconds": None} for line in read_metrics(run, "step")]
    return lines, (run / "model.safetensors").read_bytes()


def stopped_copy(run, step):
    """Returns a copy of the run as if it had stopped just after saving at `step`, except that it keeps all the
    metrics."""
    copy = run.with_name("stopped")
    shutil.copytree(run / f"checkpoint-{step}", copy / f"checkpoint-{step}")
    shutil.copy(run / "metrics.jsonl", copy)
    return copy


@pytest.mark.sampled
@pytest.mark.parametrize("options", [[], *([name] for name in END_OF_DOCUMENT), END_OF_DOCUMENT], ids="+".join)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_twenty_steps(graft, tiny, flags, family, options):
    run, _, _ = compare(graft, tiny(family), flags | dict.fromkeys(options, True))
    if len(options) == 1:  # As a control, the reference without this option must give other losses.
        without = pretrain_reference(load_model(tiny(family)), **flags)
        assert losses(read_metrics(run)) != pytest.approx(losses(without.steps), rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batch_size": 1, "global_batch_size": 5, "eod_mask_loss": True, "clip_grad": 0, "seed": 7},
        {"micro_batch_size": 4, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_eps": 1e-3, "clip_grad": 0.1},
        {"weight_decay_incr_style": "linear", "start_weight_decay": 1.0, "end_weight_decay": 9.0},
        {"weight_decay_incr_style": "cosine", "start_weight_decay": 1.0, "end_weight_decay": 9.0},
    ],
    ids=["accumulated", "adam", "linear-weight-decay", "cosine-weight-decay"],
)
def test_other_settings(graft, tiny, flags, options):
    compare(graft, tiny("gpt2"), flags | options)


@pytest.mark.parametrize(
    ("style", "options"),
    [
        ("constant", {"lr_warmup_iters": 3, "lr_decay_iters": 9}),
        ("linear", {"lr_warmup_fraction": 0.21, "lr_decay_iters": 9, "lr_warmup_init": 1e-3}),
        ("cosine", {"lr_warmup_iters": 2, "lr_warmup_init": 1e-3}),
        ("inverse-square-root", {"lr_warmup_iters": 2, "lr_decay_iters": 9}),
        ("inverse-square-root", {}),
        ("WSD", {"lr_wsd_decay_iters": 5, "lr_warmup_fraction": 0.1}),
        ("WSD", {"lr_wsd_decay_iters": 5, "lr_wsd_decay_style": "linear", "lr_decay_iters": 9}),
        ("WSD", {"lr_wsd_decay_iters": 5, "lr_wsd_decay_style": "cosine"}),
        ("WSD", {"lr_wsd_decay_iters": 5, "lr_wsd_decay_style": "minus_sqrt"}),
    ],
)
def test_learning_rates(graft, tmp_path, tiny, flags, style, options):
    flags |= {"train_iters": 12, "min_lr": 5e-4, "lr_decay_style": style} | options
    graft("pretrain", model=tiny("gpt2"), output=tmp_path / "run", **flags)
    assert [line["lr"] for line in read_metrics(tmp_path / "run")] == pytest.approx(scheduled_rates(**flags), rel=1e-9)


def test_a_blend_with_validation_test_and_log(graft, tiny, corpora, flags):
    flags |= {"data_path": [3, corpora[0], 1, corpora[1]], "eval_interval": 7, "eval_iters": 2, "eod_mask_loss": True}
    flags |= {"log_interval": 5, "log_num_zeros_in_grad": True, "json": True}
    run, expected, result = compare(graft, tiny("llama"), flags)
    assert read_metrics(run, "eval_loss") == [pytest.approx(line, rel=1e-4) for line in expected.validations]
    report = json.loads(result.stdout)
    assert report["eval_loss"] == pytest.approx(expected.validations[-1]["eval_loss"], rel=1e-4)
    assert report["test_loss"] == read_metrics(run, "test_loss")[0]["test_loss"]
    assert report["test_loss"] == pytest.approx(expected.test_loss, rel=1e-4)
    assert report["parameters_on_ranks"] == [load_model(run).num_parameters()]

    steps = read_metrics(run)
    assert [line["num_zeros"] for line in steps] == [line["num_zeros"] for line in expected.steps]
    assert [(line["consumed_samples"], line["tokens"]) for line in steps] == [(4 * n, 4 * 24) for n in range(1, 21)]
    logged = [line for line in result.stderr.splitlines() if line.startswith("iteration")]
    assert len(logged) == 4
    heading, *fields = logged[1].removesuffix(" |").split(" | ")
    assert heading.split() == ["iteration", "10/", "20"]
    assert {name: float(value) for name, value in (field.split(":") for field in fields)} == {
        "consumed samples": 40,
        "elapsed time per iteration (ms)": pytest.approx(200 * sum(line["seconds"] for line in steps[5:10]), abs=0.06),
        "learning rate": pytest.approx(steps[9]["lr"], rel=1e-3),
        "global batch size": 4,
        "lm loss": pytest.approx(statistics.mean(losses(steps[5:10])), rel=1e-6),
        "loss scale": 1,
        "grad norm": pytest.approx(steps[9]["grad_norm"], abs=1e-3),
        "num zeros": steps[9]["num_zeros"],
        "number of skipped iterations": 0,
        "number of nan iterations": 0,
    }


def test_a_resumed_run_equals_an_unbroken_one(graft, tmp_path, corpora, flags):
    """From scratch and with dropout. The corpus may move, but not change."""
    flags |= SHAPE | {"vocab_size": VOCABULARY, "save_interval": 8, "keep": 3, "eval_interval": 5, "eval_iters": 1}
    whole = tmp_path / "whole"
    graft("pretrain", save=whole, **flags)
    stopped = stopped_copy(whole, 8)
    assert "corpus has changed" in graft("pretrain", 2, load=stopped, **flags | {"data_path": corpora[1]}).stderr
    assert "--seed was 1234" in graft("pretrain", 2, load=stopped, seed=1, **flags).stderr

    graft("pretrain", load=stopped, save=tmp_path / "elsewhere", **flags)
    lines, weights = result_of(whole)
    assert result_of(tmp_path / "elsewhere") == ([line for line in lines if line["step"] > 8], weights)
    flags["data_path"] = write_corpus(tmp_path / "moved", random_documents(150, 16))
    graft("pretrain", output=stopped, resume=True, **flags)
    assert result_of(stopped) == (lines, weights)


def test_a_resumed_run_chooses_between_two_schedules(graft, tmp_path, tiny, flags):
    flags |= {"model": tiny("gpt2"), "train_iters": 8, "save_interval": 4, "lr_decay_style": "cosine"}
    graft("pretrain", save=tmp_path / "first", **flags)
    stopped = stopped_copy(tmp_path / "first", 4)
    changed = flags | {"load": stopped, "train_iters": 10, "lr": 1e-3, "lr_decay_style": "linear"}
    assert "max_lr was 0.003 and is 0.001" in graft("pretrain", 2, **changed).stderr
    assert "lr_decay_steps was 32" in graft("pretrain", 2, load=stopped, **flags | {"train_iters": 10}).stderr

    for choice, rates in [
        ("override", scheduled_rates(**changed)),
        ("use-checkpoint", scheduled_rates(**flags | {"train_iters": 10, "lr_decay_iters": 8})),
    ]:
        command = graft.command("pretrain", save=tmp_path / choice, **changed)
        subprocess.run([*command, f"--{choice}-opt_param-scheduler"], check=True)
        lines = read_metrics(tmp_path / choice)
        assert [line["lr"] for line in lines] == pytest.approx(rates[4:], rel=1e-9)
        assert [line["consumed_samples"] for line in lines] == [20, 24, 28, 32, 36, 40]


@pytest.mark.parametrize("family", ["llama", "gpt2", None])
def test_new_weights_are_megatrons(graft, tmp_path, tiny, flags, family):
    source = {"model": tiny(family), "from_scratch": True} if family else SHAPE | {"vocab_size": VOCABULARY}
    graft("pretrain", output=tmp_path / "run", init_method_std=0.05, **source, **flags | {"train_iters": 1, "lr": 0})
    model = load_model(tmp_path / "run")
    corners = set()
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            assert (weight == name.endswith("weight")).all(), name
            continue
        adds_to_the_residual = name.split(".")[-2] in ("c_proj", "o_proj", "down_proj")
        normal = weight.detach() / 0.05 * (math.sqrt(2 * model.config.num_hidden_layers) if adds_to_the_residual else 1)
        error = 5 / math.sqrt(weight.numel())  # Five standard errors, for a moment of variance 1.
        assert abs(normal.mean()) < error, name
        assert abs(normal.square().mean() - 1) < error * math.sqrt(2), name
        assert abs(normal.pow(4).mean() - 3) < error * math.sqrt(96), name
        assert normal[0, 0].item() not in corners, name
        corners.add(normal[0, 0].item())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bf16_errs_no_more_than_autocast(graft, tmp_path, tiny, flags, family):
    graft("pretrain", model=tiny(family), output=tmp_path / "run", bf16=True, **flags)
    exact, autocast = (pretrain_reference(load_model(tiny(family)), bf16=bf16, **flags) for bf16 in (False, True))
    check_steps(tmp_path / "run", autocast, tolerance=5e-3)
    ours, theirs = (
        math.dist(losses(lines), losses(exact.steps)) for lines in (read_metrics(tmp_path / "run"), autocast.steps)
    )
    assert 0.05 * theirs < ours < 2 * theirs


def test_fp16_overflows_skips_and_resumes(graft, tmp_path, tiny, flags):
    scaler = {"initial_loss_scale": 2**21, "loss_scale_window": 2}
    flags |= {"train_iters": 30, "lr_warmup_iters": 4}
    options = flags | scaler | {"model": tiny("gpt2"), "fp16": True, "save_interval": 1, "keep": 30, "log_interval": 30}
    run = tmp_path / "run"
    log = graft("pretrain", output=run, **options).stderr
    lines = read_metrics(run)
    overflows = [line.get("skipped", False) for line in lines]
    skipped = [line["step"] for line in lines if line.get("skipped")]
    assert skipped[:2] == [1, 2] and all(lines[step - 1]["grad_norm"] in ("inf", "nan") for step in skipped)
    assert [line["loss_scale"] for line in lines] == loss_scales(overflows, **scaler)
    assert f"number of skipped iterations: {len(skipped):3}" in log
    # A skipped step uses up its samples, and changes nothing else.
    check_steps(run, pretrain_reference(load_model(tiny("gpt2")), skipped, **flags), tolerance=1e-3)

    # At this step the scale has grown until it overflows again, and half of the hysteresis is used up.
    again = next(step for step in skipped if step > 1 and step - 1 not in skipped)
    for step in (again - 2, again):
        stopped = stopped_copy(run, step)
        graft("pretrain", output=stopped, resume=True, **options | {"save_interval": None})
        assert result_of(stopped) == result_of(run)
        shutil.rmtree(stopped)


def test_a_constant_loss_scale_changes_only_rounding(graft, tiny, flags):
    run, _, _ = compare(graft, tiny("llama"), flags | {"loss_scale": 1000})
    assert {line["loss_scale"] for line in read_metrics(run)} == {1000}


@pytest.mark.parametrize("files", [False, True], ids=["tokenizer", "vocab-file"])
def test_from_text_to_a_model_that_others_take(graft, tmp_path, flags, files):
    texts = [f"{number} is {'odd' if number % 2 else 'even'}." for number in range(200)]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, vocab_size=280, special_tokens=["<|endoftext|>"], show_progress=False)
    vocabulary, merges = bpe.save_model(str(tmp_path))
    transformers.GPT2Tokenizer(vocabulary, merges).save_pretrained(tokenizer := tmp_path / "tokenizer")
    graft("corpus", tokenizer=tokenizer, data=data, output=tmp_path / "corpus", append_eod=True)

    flags |= SHAPE | {"data_path": tmp_path / "corpus", "train_iters": 40, "reset_attention_mask": True}
    (no_tokenizer := tmp_path / "empty").mkdir()
    assert "has no tokenizer" in graft("pretrain", 2, **flags | {"tokenizer": no_tokenizer, "dry_run": True}).stderr
    flags |= {"vocab_file": vocabulary, "merge_file": merges} if files else {"tokenizer": tokenizer}
    flags |= {"ffn_hidden_size": 100, "max_position_embeddings": 32, "untie_embeddings_and_output_weights": files}
    idle = {"DDP_impl": "local", "dataloader_type": "single", "empty_unused_memory_level": 1}
    graft("pretrain", save=(run := tmp_path / "run"), **flags, **idle)
    assert read_metrics(run)[-1]["loss"] < read_metrics(run)[0]["loss"] / 2

    model, loaded = transformers.AutoModelForCausalLM.from_pretrained(run, output_loading_info=True)
    assert not any(loaded.values())
    assert (model.config.n_inner, model.config.n_positions, model.config.eos_token_id) == (100, 32, 0)
    assert (model.lm_head.weight is model.transformer.wte.weight) != files
    ids = transformers.AutoTokenizer.from_pretrained(run)(texts[123]).input_ids
    assert ids == bpe.encode(texts[123]).ids
    torch.testing.assert_close(graft.probe(ids, model=run)["logits"], logits_of(model, ids), atol=1e-4, rtol=0)
    graft("train", model=run, data=data, output=tmp_path / "tuned", max_steps=1)
    assert read_metrics(tmp_path / "tuned")[0]["loss"] < read_metrics(run)[0]["loss"] * 0.6

    graft("pretrain", config=run / "run.yaml", output=tmp_path / "again")
    assert result_of(tmp_path / "again") == result_of(run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch_size": 5}, "--global-batch-size 5 must be a multiple of --micro-batch-size 2"),
        ({"lr_warmup_iters": 20}, "--lr-warmup-iters must be below"),
        ({"lr_warmup_iters": 2, "lr_warmup_fraction": 0.1}, "are alternatives"),
        ({"lr_decay_style": "WSD"}, "--lr-wsd-decay-iters"),
        ({"min_lr": 1}, "must not exceed --lr"),
        ({"start_weight_decay": 0.1}, "--weight-decay-incr-style"),
        ({"fp16": True, "bf16": True}, "--fp16 and --bf16"),
        ({"num_layers": 2}, "--model and --num-layers"),
        ({"model": None, **SHAPE}, "--vocab-size"),
        ({"model": None, "vocab_size": 100, **SHAPE}, "outside the model's vocabulary of 100"),
        ({"seq_length": 129}, "only 128 positions"),
        ({"eod_id": VOCABULARY, "eod_mask_loss": True}, "--eod-id"),
        ({"data_path": "missing"}, "missing.idx: no such file"),
        ({"load": "missing"}, "--load missing: has no whole checkpoint"),
        ({"max_memory": "1MiB"}, "--max-memory"),
        ({"dataloader_type": "cyclic"}, "--dataloader-type: 'cyclic'"),
        ({"rampup_batch_size": 2}, "--rampup-batch-size is not an option"),
    ],
)
def test_bad_flags_are_named_before_anything_is_written(graft, tmp_path, tiny, flags, options, message):
    options = flags | {"model": tiny("gpt2"), "output": tmp_path / "run"} | options
    assert message in graft("pretrain", 2, **options).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_a_samples_last_token_is_only_a_label(graft, tmp_path, flags, family):
    """As an input, it would push LongRoPE past its original context, and count in the experts' load-balancing loss."""
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
    longrope = {"rope_parameters": rope, "original_max_position_embeddings": flags["seq_length"]}
    model = make_model(tmp_path / "model", family, **longrope if family == "phi3" else {"output_router_logits": True})
    graft("pretrain", model=model, output=tmp_path / "run", **flags | {"train_iters": 1})
    samples = datasets([4, 0, 0], **flags)[0]
    batch = torch.utils.data.default_collate([samples[index] for index in range(4)])
    expected = load_model(model)(batch["tokens"], labels=batch["labels"], shift_labels=batch["labels"]).loss
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_longer_run_warns_when_the_lighter_corpus_of_a_blend_is_reordered(graft, tmp_path, tiny, corpora, flags):
    small = write_corpus(tmp_path / "small", random_documents(20, 16))
    flags |= {"model": tiny("gpt2"), "data_path": [0.7, corpora[0], 0.3, small], "output": tmp_path / "run"}
    graft("pretrain", **flags | {"train_iters": 3})
    flags |= {"resume": True, "dry_run": True}
    assert "new order" not in graft("pretrain", **flags | {"train_iters": 3}).stderr
    longer = graft.command("pretrain", **flags | {"train_iters": 10}) + ["--override-opt_param-scheduler"]
    assert "new order" in subprocess.run(longer, capture_output=True, text=True, check=True).stderr


def test_a_new_gpt_ends_with_the_tokenizers_eos_and_resumes_from_its_run_yaml(graft, tmp_path, smollm, flags):
    tokenizer = shutil.copytree(smollm, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("*.safetensors"))
    (tokenizer / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    flags |= SHAPE | {"tokenizer": tokenizer, "eod_mask_loss": True, "train_iters": 1}
    graft("pretrain", output=tmp_path / "run", **flags)
    assert json.loads((tmp_path / "run" / "config.json").read_text())["eos_token_id"] == 2
    assert "resuming" in graft("pretrain", config=tmp_path / "run" / "run.yaml", resume=True).stderr
