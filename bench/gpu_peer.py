"""The peer of gpu.py: transformers + PEFT in bf16, on random weights.

For each line of standard input, which names a file with one job, it prints a line of JSON. One process takes them
all, since the imports last longer than most jobs.
"""

import contextlib
import gc
import json
import sys
import time
from pathlib import Path
from typing import Any

import peer
import peft
import torch
import transformers


def quantize(model: Any, device: str) -> None:
    """Quantises the layers to NF4, as from_pretrained does under a BitsAndBytesConfig."""
    import bitsandbytes

    nf4 = {"quant_type": "nf4", "compress_statistics": True}
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, torch.nn.Linear):
            with torch.device("meta"):
                narrow = bitsandbytes.nn.Linear4bit(*module.weight.shape[::-1], False, torch.bfloat16, **nf4)
            narrow.weight = bitsandbytes.nn.Params4bit(module.weight.data, False, module=narrow, **nf4).to(device)
            model.model.layers.set_submodule(name, narrow)
    model.is_loaded_in_4bit = True


def make_model(job: dict[str, Any], device: str) -> Any:
    with torch.device(device):
        config = transformers.AutoConfig.from_pretrained(job["model"])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
        if job["method"] == "qlora":
            quantize(model, device)
        lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", use_dora=job["method"] == "dora")
        return peft.get_peft_model(model, lora).train()


def train(model: Any, job: dict[str, Any], device: str, rows_at_once: int) -> list[dict[str, float]]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=2e-4, weight_decay=0, fused=True)
    ids = torch.randint(model.config.vocab_size, (job["batch_size"], job["length"]), device=device)
    steps = []
    for _ in range(job["steps"]):
        start = time.perf_counter()
        optimizer.zero_grad()
        for rows in ids.split(rows_at_once):
            with torch.autocast(device, torch.bfloat16):
                loss = model(input_ids=rows, labels=rows, use_cache=False).loss * len(rows) / len(ids)
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, job["clip"])
        optimizer.step()
        steps.append({"grad_norm": norm.item(), "tokens": ids.numel(), "seconds": time.perf_counter() - start})
    return steps


def measure(job: dict[str, Any], device: str) -> dict[str, Any] | str:
    """Measures a job with the largest micro-batch that fits in memory."""
    model = make_model(job, device)
    for rows_at_once, recomputes in [(8, False), (4, False), (2, False), (1, False), (2, True)]:
        if recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if device == "cuda":
            model.zero_grad()
            release_memory()
            torch.cuda.reset_peak_memory_stats()
        try:
            steps = train(model, job, device, rows_at_once)
        except torch.OutOfMemoryError:
            continue
        return {
            "steps": steps,
            "micro_batch_tokens": min(rows_at_once, job["batch_size"]) * job["length"],
            "recomputed_blocks": model.config.num_hidden_layers if recomputes else 0,
            "peak_memory_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else peer.peak_memory_bytes(),
        }
    return "out of memory, even when recomputing"


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    for line in sys.stdin:
        file = json.loads(Path(line.strip()).read_text())
        with contextlib.redirect_stdout(sys.stderr):
            result = measure(file["jobs"][0], file["device"])
        release_memory()  # Free the GPU before answering, since Graft runs next.
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
