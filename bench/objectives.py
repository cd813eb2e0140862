"""DPO, distillation and GRPO beside TRL: their speed, and what they learn with Graft's default settings."""

import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import yaml
from contenders import GRAFT, HAS_BF16, ROOT, TUNED_MALLOC, Contender, Result, Workload, graft, output_of, race
from huggingface_hub import snapshot_download
from workloads import WORK, Workloads

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SEEDS = range(3)
Row = dict[str, Any]


def run_trl(objective: str, model: Path, data: Path, output: object, settings: Row, *flags: object) -> Row:
    command = [
        sys.executable,
        ROOT / "bench" / "trl_peer.py",
        objective,
        "--model",
        model,
        "--data",
        data,
        "--output",
        output,
    ]
    settings = {"bf16": HAS_BF16, "gradient_checkpointing": False} | settings
    text = output_of(*command, "--settings", json.dumps(settings), *flags, env={"GLIBC_TUNABLES": TUNED_MALLOC})
    report: Row = json.loads(text.splitlines()[-1])
    return report


def counting(tokens: int, contender: Contender) -> Contender:
    """Credits each step with the same tokens, however a contender counts a shared prompt."""

    def run(work: Workload) -> Row:
        report = contender(work)
        if any(step.get("completions/mean_length", 100) != 100 for step in report["steps"]):
            sys.exit("a completion ended early")
        return report | {"steps": [step | {"tokens": tokens} for step in report["steps"]]}

    return run


def trl(objective: str, rows: int, at_once: int, *flags: object, **settings: object) -> Contender:
    def run(work: Workload) -> Row:
        steps = {
            "max_steps": work.steps,
            "per_device_train_batch_size": at_once,
            "gradient_accumulation_steps": rows // at_once,
        }
        with tempfile.TemporaryDirectory() as folder:
            return run_trl(objective, work.model, work.data, folder, steps | settings, *flags)

    return run


def gsm8k_ids(loads: Workloads) -> Iterator[int]:
    return (token for line in loads.rows for token in json.loads(line)["input_ids"] if token > 16)  # No special ones.


def dpo_speed(loads: Workloads, rounds: int) -> dict[str, Result]:
    pairs, steps, ids = 4, 4, gsm8k_ids(loads)
    sizes = {"prompt_ids": 400, "chosen_ids": 100, "rejected_ids": 100}
    rows = [
        json.dumps({name: [next(ids) for _ in range(size)] for name, size in sizes.items()})
        for _ in range(pairs * steps)
    ]
    contenders = {"Graft": graft("--objective", "dpo"), "peer, a pair at once": trl("dpo", pairs, 1)}
    contenders |= {"peer, a pair at once, compiled": trl("dpo", pairs, 1, "--compile")}
    contenders |= {"peer, two at once, compiled": trl("dpo", pairs, 2, "--compile")}
    work = Workload(loads.model, loads.write("pairs", rows), steps, pairs)
    return race(work, {name: counting(pairs * 1000, each) for name, each in contenders.items()}, rounds)


def endless_copy(model: Path) -> Path:
    """Returns the model with an end token that it never writes, so that every completion has the full length."""
    folder = WORK / "endless"
    shutil.copytree(model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("special_tokens_map.json"))
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        config = json.loads((folder / name).read_text())
        config |= {"eos_token": "<empty_output>"} if name.startswith("tokenizer") else {"eos_token_id": 16}
        config.pop("chat_template", None)
        (folder / name).write_text(json.dumps(config))
    return folder


def grpo_speed(loads: Workloads, rounds: int) -> dict[str, Result]:
    import tokenizers

    tokenizer, ids, steps = tokenizers.Tokenizer.from_file(str(loads.model / "tokenizer.json")), gsm8k_ids(loads), 3
    rows = [json.dumps({"prompt": tokenizer.decode([next(ids) for _ in range(200)])}) for _ in range(steps)]
    reward = WORK / "letters.py"
    reward.write_text("def letters(completions): return [len(text) + i / 1000 for i, text in enumerate(completions)]")
    contenders = {
        "Graft": graft("--objective", "grpo", "--reward", f"{reward}:letters", "--max-completion-length", 100)
    }
    for at_once in (2, 8):
        contenders[f"peer, {at_once} at once"] = trl("grpo", 8, at_once, max_completion_length=100)
    contenders["peer, 2 at once, compiled"] = trl("grpo", 8, 2, "--compile", max_completion_length=100)
    work = Workload(endless_copy(loads.model), loads.write("prompts", rows), steps, 1)
    return race(work, {name: counting(8 * 300, each) for name, each in contenders.items()}, rounds)


def train(folder: Path, *flags: object) -> Row:
    shutil.rmtree(folder, ignore_errors=True)
    result: Row = json.loads(output_of(GRAFT, "train", "--output", folder, "--json", *flags))
    return result


def tokenised(model: Path, data: Path, objective: str) -> list[Row]:
    lines = output_of(GRAFT, "data", "--model", model, "--data", data, "--objective", objective, "--json").splitlines()
    return [json.loads(line) for line in lines]


def as_trl_pair(chosen: Row, rejected: Row) -> Row:
    answers = [[token for token in each["labels"] if token >= 0] for each in (chosen, rejected)]
    prompt = chosen["input_ids"][: chosen["labels"].index(answers[0][0])]
    return {"prompt_ids": prompt, "chosen_ids": answers[0], "rejected_ids": answers[1]}


def learning_beside_trl(loads: Workloads, objective: str) -> Iterator[list[object]]:
    """TRL gets the same tokens, adapter shape and schedule, and shuffles and initialises by its own seed. Graft
    scores both adapters on the held-out rows."""
    rows = json.loads((loads.gsm8k.parent / "llms-from-scratch" / "instruction-data-with-preference.json").read_text())
    random.Random(0).shuffle(rows)
    flags: list[object] = ["--model", loads.model, "--objective", objective]
    teacher: list[object] = []
    if objective == "distill":
        rows = [{name: row[name] for name in ("instruction", "input", "output")} for row in rows]
        teacher = ["--teacher", snapshot_download(TEACHER, allow_patterns=["*.json", "model.safetensors"])]
    held_out, training = (
        loads.write(name, list(map(json.dumps, part)))
        for name, part in {"held-out": rows[:300], "training": rows[300:]}.items()
    )
    ids = tokenised(loads.model, training, objective)
    ids = [as_trl_pair(*pair) for pair in batched(ids, 2)] if objective == "dpo" else ids
    ours, theirs = WORK / f"{objective}-run", WORK / f"{objective}-peer"
    for seed in SEEDS:
        result = train(ours, *flags, *teacher, "--data", training, "--eval-data", held_out, "--seed", seed)
        used = yaml.safe_load((ours / "run.yaml").read_text())
        settings = {
            "max_steps": result["steps"],
            "learning_rate": float(used["lr"]),
            "beta": used["beta"],
            "seed": seed,
        }
        settings |= {"lr_scheduler_type": "cosine", "warmup_steps": -(-3 * result["steps"] // 100)}
        settings |= {"lmbda": 0} if teacher else {}
        run_trl(
            objective, loads.model, loads.write("peer-rows", list(map(json.dumps, ids))), theirs, settings, *teacher
        )
        if objective == "dpo":
            scores = [
                output_of(
                    GRAFT,
                    "eval",
                    "--model",
                    loads.model,
                    "--adapter",
                    each,
                    "--data",
                    held_out,
                    "--objective",
                    "dpo",
                    "--json",
                )
                for each in (ours, theirs)
            ]
            yield [
                "DPO: chosen ranked first, %",
                seed,
                "",
                *(f"{100 * json.loads(each)['chosen_gained_more']:.1f}" for each in scores),
            ]
        else:
            start = ["--init-adapter", theirs, "--data", training, "--eval-data", held_out, "--max-steps", 1, "--lr", 0]
            peers = train(WORK / "scoring", *flags, *teacher, *start)["start_eval_loss"]
            yield [
                "distillation: divergence",
                seed,
                *(f"{each:.5f}" for each in (result["start_eval_loss"], result["eval_loss"], peers)),
            ]


def grpo_learning(loads: Workloads) -> Iterator[list[object]]:
    task = ROOT / "examples" / "grpo"
    for seed in SEEDS:
        start = time.perf_counter()
        flags = [
            "--data",
            task / "train.jsonl",
            "--eval-data",
            task / "test.jsonl",
            "--objective",
            "grpo",
            "--reward",
            "number",
        ]
        result = train(WORK / "grpo-run", "--model", loads.model, *flags, "--seed", seed)
        shares = [f"{100 * result[name]:.1f}" for name in ("start_eval_reward", "eval_reward")]
        yield [f"GRPO: right, %, in {time.perf_counter() - start:.0f} s", seed, *shares, ""]
