"""The peer for pretraining: transformers' GPT-2, set up for speed. Prints one line of JSON."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from peer import peak_memory_bytes


def attend_causally(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """SDPA that never gets a mask tensor, which transformers may build when it is compiled."""
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("plan", type=Path, help="the batches and rates, from pretraining.py")
    parser.add_argument("--compile", action="store_true", help="torch.compile the model and its loss")
    parser.add_argument("--bf16", action="store_true", help="train under bf16 autocast")
    args = parser.parse_args()
    plan = torch.load(args.plan)
    transformers.AttentionInterface.register("causal", attend_causally)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation="causal"
    ).train()

    def mean_loss(batch: torch.Tensor) -> torch.Tensor:
        logits = model(batch[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    training_loss = torch.compile(mean_loss) if args.compile else mean_loss
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": plan["flags"]["weight_decay"]},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, plan["flags"]["adam_beta2"]), fused=True)

    steps = []
    for batch, rate in zip(plan["training"], plan["rates"], strict=True):
        start = time.perf_counter()
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=args.bf16):
            loss = training_loss(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"loss": loss.item(), "tokens": batch[:, 1:].numel(), "seconds": time.perf_counter() - start})
    with torch.no_grad():
        eval_loss = torch.stack([mean_loss(batch) for batch in plan["validation"]]).mean().item()
    print(json.dumps({"steps": steps, "eval_loss": eval_loss, "peak_memory_bytes": peak_memory_bytes()}))


if __name__ == "__main__":
    main()
