"""Times `graft generate --data` beside transformers' batched generate with PEFT, on 1,000 rows.

Run as a program, this is the peer: predicting.py ADAPTER ROWS BATCH_SIZE DTYPE
"""

import csv
import json
import random
import statistics
import sys
import time
from pathlib import Path

from contenders import GRAFT, HAS_BF16, ROOT, TUNED_MALLOC, output_of

HEADER = ["", "seconds", "range", "times the best peer", "replies equal to Graft's"]
ROWS = 1000
MOST_TOKENS = 32


def answer_with_transformers(adapter: str, rows: str, batch_size: str, dtype: str) -> None:
    """The adapter is merged and the rows are sorted by length, since both make it faster. Loading is not timed."""
    import peft
    import torch
    import transformers

    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=getattr(torch, dtype)).merge_and_unload()
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter, padding_side="left")
    start = time.perf_counter()
    prompts = [json.loads(line)["prompt"] for line in Path(rows).read_text().splitlines()]
    order = sorted(range(len(prompts)), key=lambda index: len(tokenizer.tokenize(prompts[index])))
    replies: dict[int, str] = {}
    for first in range(0, len(order), int(batch_size)):
        batch = order[first : first + int(batch_size)]
        chats = [[{"role": "user", "content": prompts[index]}] for index in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)[
            :, inputs["input_ids"].shape[1] :
        ]
        replies |= dict(zip(batch, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True))
    print(json.dumps({"seconds": time.perf_counter() - start, "replies": [replies[i] for i in sorted(replies)]}))


def measure(model: Path, work: Path, rounds: int) -> list[list[object]]:
    """The adapter is the tutorial's. Each prompt has a random number and parts of two tickets, so that none repeats."""
    tickets, adapter, rows = ROOT / "examples/tickets/train.csv", work / "tickets", work / "prompts.jsonl"
    flags = ["--prompt-template", "{{ subject }}: {{ body }}", "--completion-template", '{{ {"team": team} | tojson }}']
    output_of(
        GRAFT,
        "train",
        "--model",
        model,
        "--data",
        tickets,
        "--output",
        adapter,
        "--lr",
        1e-3,
        "--epochs",
        2,
        "--resume",
        *flags,
    )
    with tickets.open(newline="") as file:
        known = list(csv.DictReader(file))
    rng = random.Random(0)
    prompts = [
        f"#{rng.randrange(10**5)} {rng.choice(known)['subject']}: {rng.choice(known)['body']}" for _ in range(ROWS)
    ]
    rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))

    seconds: dict[str, list[float]] = {}
    replies = {}
    dtype = "bfloat16" if HAS_BF16 else "float32"
    for _ in range(rounds):
        start = time.perf_counter()
        lines = output_of(GRAFT, "generate", "--adapter", adapter, "--data", rows, "--max-tokens", MOST_TOKENS)
        seconds.setdefault("Graft", []).append(time.perf_counter() - start)
        replies["Graft"] = [json.loads(line)["prediction"] for line in lines.splitlines()]
        for size in (16, 32):  # Batches of 128 took 1.6 times as long.
            name = f"peer, {dtype}, batches of {size}"
            report = json.loads(
                output_of(sys.executable, __file__, adapter, rows, size, dtype, env={"GLIBC_TUNABLES": TUNED_MALLOC})
            )
            seconds.setdefault(name, []).append(report["seconds"])
            replies[name] = report["replies"]
    best = min(statistics.median(each) for name, each in seconds.items() if name != "Graft")
    return [
        [
            name,
            f"{statistics.median(each):.1f}",
            f"{min(each):.1f} to {max(each):.1f}",
            f"{best / statistics.median(each):.2f}",
            sum(ours == theirs for ours, theirs in zip(replies["Graft"], replies[name], strict=True)),
        ]
        for name, each in seconds.items()
    ]


if __name__ == "__main__":
    answer_with_transformers(*sys.argv[1:])
