"""Measures how a run's start-up time and memory depend on the number of rows, with and without the token cache."""

import csv
import json
import os
import random
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow.parquet
from contenders import first_step
from workloads import Workloads

SIZES = (50_000, 500_000)
HEADER = ["", "rows", "file MiB", "cold: seconds", "peak MiB", "cached: seconds", "peak MiB", "cache MiB"]


def generate(words: list[str], count: int) -> list[dict[str, str]]:
    """The rows have a bounded length, so that the longest, which decides a run's memory, is similar at any count."""
    rng = random.Random(0)
    return [
        {"instruction": " ".join(rng.choices(words, k=10)), "output": " ".join(rng.choices(words, k=15))}
        for _ in range(count)
    ]


def write(path: Path, rows: list[dict[str, str]]) -> None:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(loads: Workloads, rounds: int) -> list[list[object]]:
    words = [word for text in loads.texts()[:1000] for word in text.split() if word.isalpha()]
    rows = generate(words, max(SIZES))
    lines: list[list[object]] = []
    for suffix in ("jsonl", "csv", "parquet"):
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                data = Path(folder) / f"rows.{suffix}"
                write(data, rows[:size])
                flags = ["--model", loads.model, "--data", data, "--batch-size", 1, "--no-shuffle"]
                cold, cached = [], []
                for cache in (Path(folder) / str(each) for each in range(rounds)):
                    with mock.patch.dict(os.environ, GRAFT_TOKEN_CACHE=str(cache)):
                        cold.append(first_step(*flags))
                        cached.append(first_step(*flags))
                line: list[object] = [suffix, size, data.stat().st_size >> 20]
                for starts in (cold, cached):
                    line.append(f"{statistics.median(start.seconds for start in starts):.2f}")
                    line.append(max(start.peak_bytes for start in starts) >> 20)
                lines.append([*line, sum(path.stat().st_size for path in cache.iterdir()) >> 20])
    return lines
