"""Times Graft's tokenizer against Hugging Face's `tokenizers`, on some texts and on ten copies of them.

Each run is a new process, so neither side starts with a warm cache. Only the encoding is timed, with every result kept.
Graft also gives spans; the peer is spared them (`encode_batch_fast`).
"""

import argparse
import array
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

RUNS = 3
SCALES = (1, 10)


def run_ours(program: Path, model: Path, texts: Path, threads: int, ids: Path | None = None) -> dict[str, float]:
    command = [str(part) for part in (program, model, texts, threads, ids) if part is not None]
    timings: dict[str, float] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return timings


def time_peer(model: Path, texts: Path, threads: int, ids: Path | None) -> float:
    os.environ |= {"RAYON_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "true"}
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    batch = texts.read_bytes().decode().split("\0")[:-1]
    start = time.perf_counter()
    encodings = tokenizer.encode_batch_fast(batch, add_special_tokens=False)
    seconds = time.perf_counter() - start
    if ids:
        ids.write_bytes(array.array("i", (token for encoding in encodings for token in [*encoding.ids, -1])).tobytes())
    return seconds


def run_peer(model: Path, texts: Path, threads: int, ids: Path | None = None) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(time_peer, model, texts, threads, ids).result()


def measure(program: Path, model: Path, texts: list[str], threads: int) -> dict[str, float]:
    """Returns median seconds (ours_1x, ours_10x, tokenizers_1x, tokenizers_10x, ours_load) and the tokens at 1x."""
    if any("\0" in text for text in texts):
        raise ValueError("a text holds a zero byte, which the benchmark uses to separate texts")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = {scale: folder / f"texts-{scale}" for scale in SCALES}
        for scale, file in files.items():
            file.write_bytes("".join(f"{text}\0" for text in texts).encode() * scale)

        run_ours(program, model, files[1], threads, folder / "ours")
        run_peer(model, files[1], threads, folder / "peer")
        ids = array.array("i", (folder / "ours").read_bytes())
        if ids.tobytes() != (folder / "peer").read_bytes():
            raise RuntimeError(f"{model}: Graft and tokenizers give different ids")

        samples: defaultdict[str, list[float]] = defaultdict(list)
        for _ in range(RUNS):
            for scale, file in files.items():
                ours = run_ours(program, model, file, threads)
                samples["ours_load"].append(ours["load_seconds"])
                samples[f"ours_{scale}x"].append(ours["seconds"])
                samples[f"tokenizers_{scale}x"].append(run_peer(model, file, threads))
    return {key: statistics.median(values) for key, values in samples.items()} | {"tokens": len(ids) - len(texts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("data", type=Path, nargs="+", help="JSON Lines files; each string field of a row is a text")
    parser.add_argument("--program", type=Path, default=Path("build/tests/bin/tokenize_bench"))
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    rows = [json.loads(line) for path in options.data for line in path.read_bytes().splitlines()]
    texts = [value for row in rows for value in row.values() if isinstance(value, str)]
    print(json.dumps(measure(options.program, options.model, texts, options.threads), indent=2))


if __name__ == "__main__":
    main()
