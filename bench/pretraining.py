"""Pretrains a small GPT on tinyshakespeare with Graft and with PyTorch, from the same weights, on the same samples."""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from contenders import GRAFT, HAS_BF16, ROOT, TUNED_MALLOC, Contender, Workload, check_losses, output_of, race

TEXT = ROOT.parent / "shared" / "data" / "tinyshakespeare" / "input.txt"
HEADER = ["", "tokens/s", "range", "of the best peer", "peak MiB", "validation loss", "of the peer's"]
VOCABULARY, LENGTH = 2048, 128
STEPS, TIMED_STEPS = 300, 40
# Only this many steps are compared. Near step 30 training amplifies rounding, and even two fp32 runs differ by 6e-3.
CHECKED_STEPS = 16
END = "<|endoftext|>"


def prepare(folder: Path, text: Path, hidden: int) -> tuple[Path, Path]:
    """Makes a byte-level BPE tokenizer, an untrained GPT-2, and a corpus with a document for each speech."""
    import tokenizers
    import torch
    import transformers

    model, rows, corpus = folder / "model", folder / "rows.jsonl", folder / "corpus"
    speeches = text.read_text().split("\n\n")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(speeches, vocab_size=VOCABULARY, special_tokens=[END], show_progress=False)
    tokenizer = tokenizers.Tokenizer.from_str(bpe.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END).save_pretrained(model)

    torch.manual_seed(0)
    shape = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": hidden, "n_layer": 4, "n_head": 4}
    # Without dropout the two runs can be compared step by step, and PyTorch has its fused attention.
    dropout = {"embd_pdrop": 0, "resid_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(
        **shape, **dropout, activation_function="gelu_pytorch_tanh", bos_token_id=0, eos_token_id=0
    )
    transformers.logging.disable_progress_bar()
    transformers.GPT2LMHeadModel(config).save_pretrained(model)

    rows.write_text("".join(json.dumps({"text": speech}) + "\n" for speech in speeches))
    output_of(GRAFT, "corpus", "--tokenizer", model, "--data", rows, "--output", corpus, "--append-eod")
    return model, corpus


def megatron_flags(work: Workload) -> dict[str, object]:
    flags: dict[str, object] = {"data_path": str(work.data), "split": "90,10", "seq_length": LENGTH}
    flags |= {"train_iters": work.steps, "global_batch_size": work.batch_size, "micro_batch_size": work.batch_size}
    flags |= {"lr": 2e-3, "min_lr": 2e-4, "lr_decay_style": "cosine", "lr_warmup_fraction": 0.1}
    # A short run follows the start of the long run's schedule, so it is just as stable.
    flags |= {"lr_decay_iters": max(work.steps, STEPS)}
    flags |= {"weight_decay": 0.1, "adam_beta2": 0.95}
    return flags | {"eval_interval": work.steps + 1, "eval_iters": max(1, work.steps // 10)}


def graft(precision: str) -> Contender:
    def run(work: Workload) -> dict[str, Any]:
        flags = megatron_flags(work) | {"model": work.model, "hidden_dropout": 0, "attention_dropout": 0}
        words = itertools.chain.from_iterable((f"--{name.replace('_', '-')}", value) for name, value in flags.items())
        with tempfile.TemporaryDirectory() as folder:
            report: dict[str, Any] = json.loads(
                output_of(GRAFT, "pretrain", "--output", folder, "--precision", precision, "--json", *words)
            )
            lines = list(map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines()))
        losses = [line["eval_loss"] for line in lines if "eval_loss" in line]
        return report | {"steps": [line for line in lines if "loss" in line], "eval_loss": losses[-1]}

    return run


def write_plan(work: Workload, path: Path) -> None:
    """Has megatron-core choose the peer's samples and learning rates beforehand, so that they cost it no time."""
    import torch

    sys.path.append(str(ROOT / "tests" / "support"))
    from megatron_harness import datasets, scheduled_rates

    flags: dict[str, Any] = megatron_flags(work)
    counts = [work.steps * work.batch_size, flags["eval_iters"] * work.batch_size]
    plan = {"flags": flags, "rates": scheduled_rates(**flags)}
    for name, count, dataset in zip(["training", "validation"], counts, datasets([*counts, 0], **flags), strict=False):
        samples = [dataset[index] for index in range(count)]
        ids = torch.stack([torch.cat([sample["tokens"], sample["labels"][-1:]]) for sample in samples])
        plan[name] = ids.view(-1, work.batch_size, LENGTH + 1)
    torch.save(plan, path)


def peer(*flags: str) -> Contender:
    def run(work: Workload) -> dict[str, Any]:
        plan = work.data.with_name(f"plan-{work.steps}.pt")
        if not plan.exists():
            write_plan(work, plan)
        command = [sys.executable, ROOT / "bench" / "pretraining_peer.py", work.model, plan, *flags]
        report: dict[str, Any] = json.loads(output_of(*command, env={"GLIBC_TUNABLES": TUNED_MALLOC}))
        return report

    return run


def measure(rounds: int, steps: int = STEPS, hidden: int = 256, text: Path = TEXT) -> list[list[object]]:
    """Returns the table's rows. Speeds come from short alternating runs, and losses from one long run of Graft and one
    of the best peer."""
    contenders: dict[str, Contender] = {}
    for precision in ["bf16", "fp32"] if HAS_BF16 else ["fp32"]:
        flags = ["--bf16"] if precision == "bf16" else []
        contenders[f"Graft, {precision}"] = graft(precision)
        contenders[f"peer, {precision}, compiled"] = peer("--compile", *flags)
        contenders[f"peer, {precision}, eager"] = peer(*flags)
    ours = [name for name in contenders if name.startswith("Graft")]
    with tempfile.TemporaryDirectory() as folder:
        model, corpus = prepare(Path(folder), text, hidden)
        results = race(Workload(model, corpus, min(steps, TIMED_STEPS)), contenders, rounds)
        best = max(contenders.keys() - ours, key=lambda name: results[name].speed)
        exact = results["peer, fp32, eager"].losses[:CHECKED_STEPS]
        for name in ours:
            check_losses(name, results[name].losses[:CHECKED_STEPS], exact, 1e-4 if name.endswith("fp32") else 1e-3)
        losses = {name: contenders[name](Workload(model, corpus, steps))["eval_loss"] for name in (*ours, best)}
    return [
        [
            name,
            f"{result.speed:.0f}",
            f"{min(result.speeds):.0f} to {max(result.speeds):.0f}",
            f"{result.speed / results[best].speed:.2f}",
            f"{result.peak_mib:.0f}",
            f"{losses[name]:.4f}" if name in losses else "",
            f"{losses[name] / losses[best] - 1:+.2%}" if name in ours else "",
        ]
        for name, result in results.items()
    ]


def main() -> None:
    from run import table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--text", type=Path, default=TEXT)
    table(HEADER, measure(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
