"""Follows a run's metrics.jsonl and gives its lines to Weights & Biases. The program embeds this file and runs it.

Standard input is a file whose first line describes the run. A second line, the exit code, says that the run has ended.
This prints a line once W&B has answered.
"""

import json
import os
import time
from typing import Any

import wandb

STEP = "train/global_step"


def given_lines() -> list[str]:
    return os.pread(0, 1 << 24, 0).decode().splitlines()


def point_of(line: dict[str, Any], curves: list[list[str]], bookkeeping: list[str]) -> dict[str, float]:
    """The common curves have tags of their own, and an objective's metrics keep their names."""
    known = {key for _, key, _ in curves} | set(bookkeeping)
    own = [
        [f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}", key, ""] for key in line if key not in known
    ]
    return {
        tag: float(line[key]) / (float(line[divisor]) or float("nan") if divisor else 1)
        for tag, key, divisor in curves + own
        if key in line and (not divisor or divisor in line)
    }


def main() -> None:
    given = json.loads(given_lines()[0])
    os.environ.setdefault("WANDB_RUN_ID", given["id"])
    os.environ.setdefault("WANDB_NAME", given["name"])
    os.environ.setdefault("WANDB_PROJECT", "graft")
    run = wandb.init(resume="allow", settings=wandb.Settings(console="off", silent=True))
    run.config.update(given["settings"], allow_val_change=True)
    run.define_metric("*", step_metric=STEP)
    last_step = run.summary.get(STEP, -1)
    print("ready", flush=True)
    with open(given["metrics"]) as metrics:
        text = ""
        while True:
            ending = given_lines()[1:]
            *lines, text = (text + metrics.read()).split("\n")
            for line in map(json.loads, lines):
                if line["step"] > last_step:
                    run.log(point_of(line, given["curves"], given["bookkeeping"]) | {STEP: line["step"]})
            if ending:
                break
            time.sleep(0.2)
    run.finish(exit_code=int(ending[0]))


main()
