"""Runs Graft and the peer (transformers + PEFT) on a workload, each in a process of its own."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
GRAFT = ROOT / "build" / "bin" / "graft"
# Makes malloc keep freed memory, in huge pages, so that PyTorch's steps take few page faults.
TUNED_MALLOC = "glibc.malloc.mmap_threshold=4294967296:glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1"
# Where the processor multiplies bf16, that is the peer's fastest precision.
HAS_BF16 = re.search("avx512_bf16|amx_bf16", Path("/proc/cpuinfo").read_text()) is not None


@dataclass(frozen=True)
class Workload:
    model: Path
    data: Path
    steps: int
    batch_size: int = 8
    adapter: Path | None = None  # The initial adapter, which both sides share.


@dataclass
class Result:
    """One contender's runs."""

    speeds: list[float] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    planned_mib: float | None = None

    def add(self, report: dict[str, Any]) -> None:
        timed = report["steps"][1:]  # The first step warms up.
        self.speeds.append(sum(step["tokens"] for step in timed) / sum(step["seconds"] for step in timed))
        self.peaks.append(report["peak_memory_bytes"])
        self.losses = [step["loss"] for step in report["steps"]]
        if "planned_memory_bytes" in report:
            self.planned_mib = report["planned_memory_bytes"] / 2**20

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    @property
    def peak_mib(self) -> float:
        return statistics.median(self.peaks) / 2**20


Contender = Callable[[Workload], dict[str, Any]]


def output_of(*command: object, env: dict[str, str] | None = None) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, text=True, env=os.environ | (env or {}), check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def graft(*flags: object) -> Contender:
    def run(work: Workload) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            command = [GRAFT, "train", "--model", work.model, "--data", work.data, "--output", folder, "--json"]
            command += ["--max-steps", work.steps, "--batch-size", work.batch_size, "--no-shuffle"]
            command += ["--schedule", "constant", "--warmup-steps", 0, "--max-length", 8192]
            command += ["--init-adapter", work.adapter] if work.adapter and "--method" not in flags else []
            report: dict[str, Any] = json.loads(output_of(*command, *flags))
            lines = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
            return report | {"steps": [line for line in lines if "loss" in line]}

    return run


def peer(*flags: object, tuned_malloc: bool = True) -> Contender:
    def run(work: Workload) -> dict[str, Any]:
        command = [sys.executable, ROOT / "bench" / "peer.py", "--model", work.model]
        command += ["--adapter", work.adapter] if work.adapter else []
        command += ["--data", work.data, "--steps", work.steps, "--batch-size", work.batch_size]
        report: dict[str, Any] = json.loads(
            output_of(*command, *flags, env={"GLIBC_TUNABLES": TUNED_MALLOC} if tuned_malloc else None)
        )
        return report

    return run


def check_losses(name: str, losses: list[float], exact: list[float], tolerance: float) -> None:
    """A speed counts only if both sides computed the same thing, so each loss is compared with the fp32 peer's."""
    worst = max(abs(a / b - 1) for a, b in zip(losses, exact, strict=True))
    if not worst <= tolerance:
        sys.exit(f"{name}: a loss differs from the fp32 peer's by {worst:.1e}")
    print(f"{name}: every loss is within {worst:.0e} of the fp32 peer's.", flush=True)


def race(work: Workload, contenders: dict[str, Contender], rounds: int) -> dict[str, Result]:
    """Runs the contenders in turn, so that a slow spell of the machine affects all of them."""
    results = {name: Result() for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            results[name].add(contender(work))
            print(f"  {name}: {results[name].speeds[-1]:.1f} tokens/s", file=sys.stderr, flush=True)
    return results


@dataclass(frozen=True)
class Start:
    # The time from starting the program to the start of step 1: when its line appears, less the step's own time.
    seconds: float
    peak_bytes: int  # The peak memory up to the end of that step.


def first_step(*flags: object) -> Start:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        start = time.perf_counter()
        with subprocess.Popen(
            list(map(str, [GRAFT, "train", "--output", folder, *flags])), stderr=subprocess.DEVNULL
        ) as process:
            while not (metrics.exists() and metrics.read_text().endswith("\n")):
                if process.poll() is not None:
                    sys.exit("graft train ended before its first step")
                time.sleep(0.01)
            elapsed = time.perf_counter() - start
            peak_kib = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
            process.kill()
        return Start(elapsed - json.loads(metrics.read_text().splitlines()[0])["seconds"], int(peak_kib) << 10)
