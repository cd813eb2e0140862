"""The peer: transformers + PEFT, set up for speed. Trains for a few steps and prints one line of JSON."""

import argparse
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

Row = dict[str, list[int]]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_row_by_row(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Attention for packed rows. Unlike a mask, it computes no scores between different rows."""
    pieces = zip(*(tensor.split(options["lengths"].tolist(), dim=2) for tensor in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = [attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2) for q, k, v in pieces]
    return torch.cat(outputs, dim=1), None


def packs(rows: list[Row], most_tokens: int) -> Iterator[list[Row]]:
    pack: list[Row] = []
    for row in rows:
        if pack and sum(len(each["input_ids"]) for each in [*pack, row]) > most_tokens:
            yield pack
            pack = []
        pack.append(row)
    yield pack


def summed_loss(model: Any, rows: list[Row], packed: bool) -> torch.Tensor:
    """Returns the summed loss, computing logits only for the trained tokens."""
    ids = torch.tensor([list(itertools.chain.from_iterable(row["input_ids"] for row in rows))])
    labels = torch.tensor([label for row in rows for label in [*row["labels"][1:], -100]])
    lengths = [len(row["input_ids"]) for row in rows]
    options = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None], "lengths": torch.tensor(lengths)}
    hidden = model.model(input_ids=ids, use_cache=False, **(options if packed else {})).last_hidden_state[0]
    trained = labels != -100
    return torch.nn.functional.cross_entropy(model.lm_head(hidden[trained]), labels[trained], reduction="sum")


def peak_memory_bytes() -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--adapter", type=Path, help="the LoRA adapter to start from; without one, all weights train")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--compile", action="store_true", help="torch.compile each layer")
    parser.add_argument("--pack", type=int, default=0, help="tokens in a pass; 0 is one row at a time")
    parser.add_argument("--bf16", action="store_true", help="bf16 weights, under autocast")
    parser.add_argument("--autocast", action="store_true", help="fp32 weights, under bf16 autocast")
    parser.add_argument("--lr", type=float, default=2e-4)
    args = parser.parse_args()

    transformers.AttentionInterface.register("row_by_row", attend_row_by_row)
    attention = "row_by_row" if args.pack else "sdpa"
    base = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16 if args.bf16 else torch.float32, attn_implementation=attention
    )
    model = peft.PeftModel.from_pretrained(base, args.adapter, is_trainable=True) if args.adapter else base
    model.train()
    if args.compile:
        for layer in base.model.layers:
            layer.compile(dynamic=True)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=args.lr, weight_decay=0, fused=True)

    with args.data.open() as lines:
        rows = [json.loads(line) for line in itertools.islice(lines, args.steps * args.batch_size)]
    steps = []
    for batch in map(list, itertools.batched(rows, args.batch_size)):
        start = time.perf_counter()
        trained_tokens = sum(label != -100 for row in batch for label in row["labels"][1:])
        loss = 0.0
        for pack in packs(batch, args.pack):
            with torch.autocast("cpu", dtype=torch.bfloat16, enabled=args.bf16 or args.autocast):
                part = summed_loss(base, pack, args.pack > 0) / trained_tokens
            part.backward()
            loss += part.item()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens = sum(len(row["input_ids"]) for row in batch)
        steps.append({"loss": loss, "tokens": tokens, "seconds": time.perf_counter() - start})
    print(json.dumps({"steps": steps, "peak_memory_bytes": peak_memory_bytes()}))


if __name__ == "__main__":
    main()
