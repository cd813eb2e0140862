"""One rank of fully_sharded.py's peer: PyTorch's FSDP2 on Gloo, with each block and the root as its units.

Usage: fully_sharded_peer.py MODEL ROWS LEARNING_RATE FOLDER. Each rank takes one row of each step.
"""

import json
import sys
import time
from pathlib import Path

import torch
import transformers
from torch import distributed
from torch.distributed.fsdp import fully_shard


def main(model_folder: str, rows_file: str, learning_rate: str, folder: str) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    mesh = distributed.device_mesh.init_device_mesh("cpu", (ranks,))
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    for module in [*model.model.layers, model.train()]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=float(learning_rate), weight_decay=0, fused=True)
    for line in Path(rows_file).read_text().splitlines()[rank::ranks]:
        start = time.perf_counter()
        ids = torch.tensor([json.loads(line)["input_ids"]])
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        distributed.all_reduce(total)
        if rank == 0:
            with (Path(folder) / "metrics.jsonl").open("a") as metrics:
                print(json.dumps({"loss": total.item() / ranks, "seconds": time.perf_counter() - start}), file=metrics)


if __name__ == "__main__":
    main(*sys.argv[1:])
