"""Fully sharded ranks must take the same steps as one process. test_layouts.py has the five methods and pretraining."""

import json
import random
import time

import pytest
import torch
from harness import make_adapter, make_model, make_rows, read_metrics, write_rows
from layouts import SHARDED, STEPS, assert_same_run, weights
from objective_harness import make_answers, make_chat_model, make_labelled, make_pairs, make_prompts, write_reward
from ranks import Jobs, is_gone, until
from tiny_configs import GEMMA4_EXPERTS


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", {}, {"method": "qdora", "micro_batch_tokens": 1}),
        ("llama", {"pad_token_id": 150}, {"method": "full", "kernels": "reference"}),
        ("llama", {}, {"method": "full", "precision": "fp16", "patience": 9, "eval_every": 2}),
        ("llama", {}, {"lora_targets": "q_proj,down_proj,embed_tokens,lm_head", "method": "dora"}),
        ("qwen3", {}, {"lora_targets": "embed_tokens,lm_head", "method": "dora"}),
        ("qwen3", {}, {"modules_to_save": "norm,up_proj,embed_tokens", "ensure_weight_tying": True}),
        ("qwen3", {}, {"modules_to_save": "embed_tokens"}),
        ("qwen3", {}, {"embedding_multiple": 8}),
        ("qwen3_5_moe_text", {}, {"method": "full"}),
        ("gemma4_text", GEMMA4_EXPERTS, {"method": "full"}),
        ("gemma4", {}, {"method": "dora", "recompute_blocks": 3}),
        ("gpt2", {}, {"method": "full"}),
        ("mixtral", {}, {"method": "qlora"}),
        ("gpt_oss", {}, {"method": "full"}),
        ("deepseek_v3", {}, {}),
        ("lfm2_moe", {}, {"method": "full"}),
        ("falcon_h1", {}, {"method": "full"}),
    ],
)
def test_families_and_adapter_features(graft, tmp_path, family, settings, options):
    model = make_model(tmp_path / "model", family, **settings)
    data = write_rows(tmp_path / "rows.jsonl", make_rows(20))
    options = STEPS | {"model": model, "data": data, "max_steps": 6} | options
    graft("train", output=tmp_path / "alone", **options)
    graft("train", output=tmp_path / "run", **options, **SHARDED["sharded3"])
    assert_same_run(tmp_path / "run", tmp_path / "alone", tolerance=1e-4 if options["precision"] == "fp32" else 2e-3)


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["sharded3", "sharded2-tp2"])
@pytest.mark.parametrize(
    ("objective", "method", "family"),
    [
        ("dpo", "full", "llama"),
        ("dpo", "dora", "qwen3"),
        ("kto", "lora", "llama"),
        ("orpo", "full", "qwen3"),
        ("simpo", "lora", "llama"),
        ("distill", "full", "llama"),
        ("distill-own-samples", "qlora", "llama"),
        ("grpo", "full", "qwen3"),
        ("grpo", "lora", "deepseek_v3"),
    ],
)
def test_objectives_with_ranks_that_run_out_of_work(graft, tmp_path, objective, method, family, layout):
    """Two rows a step leave one of three ranks with none, and rollouts end at different times. GRPO takes two
    steps on each sample, and scores it with the reference only for the first."""
    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 16} if method == "qlora" else {}
    model = make_chat_model(tmp_path / "model", family, **shape)
    options = STEPS | {"model": model, "method": method, "batch_size": 2, "max_steps": 4, "micro_batch_tokens": 1}
    options |= {"objective": objective.split("-")[0], "lr": 1e-3}
    makers = {"kto": make_labelled, "distill": make_answers, "distill-own-samples": make_prompts, "grpo": make_prompts}
    rows = makers.get(objective, make_pairs)(10)
    if objective.startswith("distill"):
        options["teacher"] = make_chat_model(tmp_path / "teacher", "qwen3")
    if objective == "grpo":
        options |= {"reward": write_reward(tmp_path), "beta": 0.1, "num_generations": 3, "num_iterations": 2}
    if makers.get(objective) is make_prompts:
        options["max_completion_length"] = 10
    if method == "dora":
        options["init_adapter"] = make_adapter(tmp_path / "start", model, use_dora=True)
    options["data"] = write_rows(tmp_path / "rows.jsonl", rows)
    graft("train", output=tmp_path / "alone", **options)
    graft("train", output=tmp_path / "run", **options, **SHARDED[layout])
    assert_same_run(tmp_path / "run", tmp_path / "alone", floor=1e-6)


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_the_plan_divides_the_weights_and_names_the_option(graft, tmp_path, rows_file, method):
    model = make_model(tmp_path / "model", "llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=24)
    options = {"model": model, "data": rows_file, "method": method, "nproc": 4, "dry_run": True, "precision": "fp32"}
    options |= {"recompute_blocks": 24, "micro_batch_tokens": 1}
    whole = graft.json("train", **options)["planned_memory_bytes"]
    sharded = graft.json("train", fully_sharded=True, **options)["planned_memory_bytes"]
    bytes_of_a_weight = {"full": 16, "lora": 4, "qlora": 0.5}[method]
    assert whole - sharded > 0.6 * bytes_of_a_weight * 24 * 3 * 512 * 2048

    options["max_memory"] = f"{(whole + sharded) // 2**21}MiB"
    assert "; or with --fully-sharded" in graft("train", 2, **options).stderr
    graft("train", fully_sharded=True, **options)
    assert "--fully-sharded" not in graft("train", 2, **options | {"max_memory": "10MiB"}).stderr


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
def test_kills_during_gathers_and_saves_resume_to_the_same_bits(graft, tmp_path, tiny, rows_file, seed):
    """A tiny model's step is nearly all collectives. Every other kill waits for a checkpoint to be half written."""
    ranks, rng = 3, random.Random(seed)
    options = STEPS | {"model": tiny("qwen3"), "data": rows_file, "max_steps": 150, "save_every": 3, "resume": True}
    options |= {"method": ["full", "qdora", "lora"][seed], "hidden_dropout": 0.1, "fully_sharded": True, "threads": 1}
    graft("train", output=tmp_path / "whole", nproc=ranks, **options)
    run = tmp_path / "run"

    def saved():
        return max((int(path.name.split("-")[1]) for path in run.glob("checkpoint-*")), default=0)

    with Jobs(tmp_path) as jobs:
        for kill in range(2 * ranks):
            before = saved()
            started = jobs.by_hand(graft.command("train", output=run, **options), ranks)
            started[0].runs_until(lambda: saved() > before)  # noqa: B023
            time.sleep(rng.uniform(0, 0.02))
            while kill % 2 == 1 and not (run / ".unfinished-checkpoint").exists():
                assert not is_gone(started[0].process)
            started.pop(kill % ranks).process.kill()
            killed_at = time.monotonic()
            until(lambda: all(is_gone(job.process) for job in started))  # noqa: B023
            assert time.monotonic() - killed_at < 30
            assert any(f"rank {kill % ranks} " in job.ends(1).stderr for job in started)
    assert "resuming" in graft("train", output=run, nproc=ranks, **options).stderr

    expected = weights(tmp_path / "whole")
    assert all(torch.equal(tensor, expected[name]) for name, tensor in weights(run).items())
    losses = [[line["loss"] for line in read_metrics(each)] for each in (run, tmp_path / "whole")]
    assert losses[0] == losses[1]
    files = [
        json.loads((each / "checkpoint-150" / "checkpoint.json").read_text()) for each in (run, tmp_path / "whole")
    ]
    assert files[0]["files"]["optimizer.safetensors"] == files[1]["files"]["optimizer.safetensors"]
