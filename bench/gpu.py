"""Times LoRA, QLoRA and DoRA on a GPU beside transformers + PEFT, with random weights in real models' shapes."""

import argparse
import collections
import contextlib
import gzip
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

METHODS = ["lora", "qlora", "dora"]
# Dense bf16 FLOP/s, from NVIDIA's data sheets, by the start of the device's name.
PEAKS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200 NVL": 835e12, "NVIDIA H200": 989e12, "NVIDIA A100": 312e12}
FAILED = "FAILED: see above"

Result = dict[str, Any] | str  # The measurements, or the reason why there are none.


@dataclass(frozen=True)
class Shape:
    family: str
    hidden: int
    intermediate: int
    blocks: int
    heads: int
    head_size: int
    vocabulary: int
    tied: bool = True
    key_value_heads: int = 8

    def config(self) -> dict[str, Any]:
        return {
            "model_type": self.family,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.blocks,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_value_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 4096,
        }

    def flop_per_token(self, length: int) -> int:
        """Counts 4 FLOP for each frozen weight (the forward pass and the input's gradient), plus causal attention."""
        widths = 2 * (self.heads + self.key_value_heads) * self.head_size + 3 * self.intermediate
        attention = 6 * length * self.heads * self.head_size
        return 4 * self.hidden * (self.blocks * widths + self.vocabulary) + self.blocks * attention

    def shrunk(self) -> "Shape":
        sizes = {"hidden": self.hidden // 32, "intermediate": self.intermediate // 64, "heads": self.heads // 8}
        return replace(self, blocks=2, head_size=16, vocabulary=256, key_value_heads=1, **sizes)  # type: ignore[arg-type]


SHAPES = {
    "Llama-3.2-1B": Shape("llama", 2048, 8192, 16, 32, 64, 128256),
    "Qwen3-0.6B": Shape("qwen3", 1024, 3072, 28, 16, 128, 151936),
    "Qwen3-1.7B": Shape("qwen3", 2048, 6144, 28, 16, 128, 151936),
    "Qwen3-8B": Shape("qwen3", 4096, 12288, 36, 32, 128, 151936, tied=False),
}


def missing(*packages: str) -> str:
    return ", ".join(package for package in packages if importlib.util.find_spec(package) is None)


def peak_rate(device: str) -> tuple[float, str]:
    """Returns the device's peak FLOP/s, and the source of that figure."""
    name = torch.cuda.get_device_name() if device == "cuda" else "this CPU"
    for start, rate in PEAKS.items():
        if name.startswith(start):
            return rate, f"the data sheet of the {name}"
    matrix = torch.randn((8192 if device == "cuda" else 256,) * 2, dtype=torch.bfloat16, device=device)
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * len(matrix) ** 3 / min(seconds), f"a bf16 product measured on {name}"


def measure_ours(build: Path, file: Path) -> Result:
    """Runs Graft in a process of its own, so that its peak memory is measured alone."""
    run = subprocess.run([build / "tests/bin/engine_run", file], capture_output=True, text=True, check=False)
    if run.returncode != 0:
        print(run.stderr, file=sys.stderr)
        return FAILED
    found: Result = json.loads(run.stdout)
    return found


class Peer:
    """Runs gpu_peer.py, which is started when it is first needed, and again after a failure."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[str] | None = None

    def measure(self, file: Path, method: str) -> Result:
        if absent := missing("transformers", "peft", *(["bitsandbytes"] if method == "qlora" else [])):
            return f"not run: it needs {absent}"
        if self.process is None:
            command: list[str | Path] = [sys.executable, Path(__file__).with_name("gpu_peer.py")]
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self.process.stdin and self.process.stdout
        print(file, file=self.process.stdin, flush=True)
        if line := self.process.stdout.readline():
            found: Result = json.loads(line)
            return found
        self.close()
        return FAILED

    def close(self) -> None:
        if self.process:
            self.process.communicate()
        self.process = None


def describe(found: Result, tokens_at_peak: float) -> str:
    if isinstance(found, str):
        return found
    rate = statistics.median(step["tokens"] / step["seconds"] for step in found["steps"][1:])
    planned = f"{found['planned_memory_bytes'] / 2**30:.1f}" if "planned_memory_bytes" in found else "-"
    return (
        f"{rate:>9.0f}{rate / tokens_at_peak:>9.1%}{found['peak_memory_bytes'] / 2**30:>7.1f}"
        f"{planned:>9}{found['micro_batch_tokens']:>13}{found['recomputed_blocks']:>12}"
    )


def summarize_trace(trace: Path, device: str) -> None:
    """Prints where a step's time went, and compresses the trace."""
    events = json.loads(trace.read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == ("kernel" if device == "cuda" else "cpu_op")]
    if not kernels:
        sys.exit(f"{trace} has no kernels; the profiler may lack the right to use CUPTI")
    durations = collections.defaultdict(list)
    for kernel in kernels:
        durations[kernel["name"]].append(kernel["dur"] / 1000)
    span = (max(each["ts"] + each["dur"] for each in kernels) - min(each["ts"] for each in kernels)) / 1000
    print(f"{len(kernels)} launches took {sum(map(sum, durations.values())):.1f} ms of a step of {span:.1f} ms:")
    for name, times in sorted(durations.items(), key=lambda entry: -sum(entry[1]))[:25]:
        print(f"{sum(times):9.2f} ms {len(times):6} times  {name[:140]}")
    trace.with_suffix(".json.gz").write_bytes(gzip.compress(trace.read_bytes()))
    trace.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build/gpu-check"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at tiny sizes")
    parser.add_argument("--models", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--steps", type=int, default=3, choices=range(2, 101), metavar="N", help="the first is untimed")
    parser.add_argument("--profile", type=Path, metavar="DIR", help="trace Graft's last step there, and skip the peer")
    args = parser.parse_args()

    length, batch_size = (2048, 8) if args.device == "cuda" else (16, 2)
    peak, source = peak_rate(args.device)
    if args.device == "cpu":
        print("A rehearsal, with shrunk shapes and emulated kernels: the figures mean nothing.")
    print(f"Rank 16, {batch_size} rows of {length} tokens a step. The peak is {peak / 1e12:.3g} TFLOP/s, by {source}.")
    print(f"{'':<28} tokens/s  of peak    GiB  planned  micro-batch  recomputed")
    failed = False
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Peer()) as peer:
        file = Path(folder) / "jobs.json"
        for name in args.models:
            shape = SHAPES[name] if args.device == "cuda" else SHAPES[name].shrunk()
            (Path(folder) / "config.json").write_text(json.dumps(shape.config()))
            for method in args.methods:
                job = {"model": folder, "random_weights": True, "method": method, "clip": 1.0, "steps": args.steps}
                job |= {"batch_size": batch_size, "length": length}
                trace = args.profile / f"{name}-{method}.json" if args.profile else None
                job |= {"trace": str(trace)} if trace else {}
                file.write_text(json.dumps({"device": args.device, "precision": "bf16", "jobs": [job]}))
                ours = measure_ours(args.build, file)
                theirs = "not run while profiling" if trace else peer.measure(file, method)
                for who, found in (("Graft", ours), ("PEFT", theirs)):
                    row = describe(found, peak / shape.flop_per_token(length))
                    print(f"{name:<14}{method:<7}{who:<7}{row}", flush=True)
                failed |= FAILED in (ours, theirs)
                if trace and ours != FAILED:
                    summarize_trace(trace, args.device)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
