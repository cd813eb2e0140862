"""The peer for the objectives: TRL's own trainers, with PEFT. It prints its steps and its peak memory as JSON."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

import datasets
import peft
import torch
import transformers
import trl
from peer import peak_memory_bytes
from trl.experimental.gkd import GKDConfig, GKDTrainer


class Timer(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.ends = [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def letters(completions: list[str], **_: Any) -> list[float]:
    """A reward that differs within every group, so that no completion can be skipped."""
    return [len(text) + index / 1000 for index, text in enumerate(completions)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", choices=["dpo", "distill", "grpo"])
    for name in ("model", "data", "output"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--teacher", type=Path)
    parser.add_argument("--settings", type=json.loads, required=True, help="the fields of TRL's config")
    parser.add_argument("--compile", action="store_true", help="torch.compile each layer")
    args = parser.parse_args()

    def load(folder: Path) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16 if args.settings["bf16"] else torch.float32
        )

    transformers.set_seed(args.settings.get("seed", 0))
    base, tokenizer = load(args.model), transformers.AutoTokenizer.from_pretrained(args.model)
    for layer in base.model.layers if args.compile else []:
        layer.compile(dynamic=True)
    kind, config, more = trl.DPOTrainer, trl.DPOConfig, {}
    if args.objective == "grpo":
        kind, config, more = trl.GRPOTrainer, trl.GRPOConfig, {"reward_funcs": letters}
    if args.objective == "distill":
        kind, config = GKDTrainer, GKDConfig
        more = {"teacher_model": load(args.teacher), "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer)}
    settings = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    timer = Timer()
    trainer = type(
        kind.__name__, (kind,), {"_prepare_dataset": lambda _, rows, *rest, **others: rows}
    )(  # They are tokenised.
        model=base,
        args=config(output_dir=args.output, **settings | args.settings),
        train_dataset=datasets.Dataset.from_list([json.loads(line) for line in args.data.read_text().splitlines()]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[timer],
        **more,
    )
    trainer.train()
    peak = peak_memory_bytes()
    trainer.model.save_pretrained(args.output)
    lines = [line for line in trainer.state.log_history if "loss" in line]
    steps = [
        line | {"seconds": end - start} for line, start, end in zip(lines, timer.ends, timer.ends[1:], strict=False)
    ]
    print(json.dumps({"steps": steps, "peak_memory_bytes": peak}))


if __name__ == "__main__":
    main()
