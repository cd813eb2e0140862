"""Measures `--fully-sharded`: its memory beside one process, and its speed beside FSDP2 over a throttled link."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import overlap
from contenders import GRAFT, TUNED_MALLOC, Workload, graft
from huggingface_hub import snapshot_download
from workloads import Workloads

Table = tuple[list[str], list[list[object]]]
LEARNING_RATE = 1e-5
LOSS_TOLERANCE = 1e-4
TIMED_STEPS = 2


def memory(loads: Workloads) -> Table:
    """Every process takes micro-batches of one row of 512 tokens."""
    model = Path(snapshot_download("HuggingFaceTB/SmolLM2-360M-Instruct", allow_patterns=["*.json", "*.safetensors"]))
    work = replace(loads.dense(length=512, steps=2, batch_size=4), model=model, adapter=None)
    flags = ["--method", "full", "--micro-batch-tokens", 512, "--recompute-blocks", 0]
    alone, sharded = graft(*flags)(work), graft(*flags, "--nproc", 4, "--fully-sharded")(work)
    rows: list[list[object]] = []
    for name, report in (("one process", alone), ("the largest of four ranks", sharded)):
        peak, planned = report["peak_memory_bytes"], report["planned_memory_bytes"]
        share = peak / alone["peak_memory_bytes"]
        rows.append(
            [name, f"{peak / 2**20:.0f}", f"{share:.0%}", f"{planned / 2**20:.0f}", f"{peak / planned - 1:+.1%}"]
        )
    return ["full tuning, 360M", "peak MiB", "of one process", "planned MiB", "beyond the plan"], rows


@dataclass(frozen=True)
class Timing:
    seconds: float  # These two are for one step.
    sent_bytes: float
    losses: list[float]


def our_command(work: Workload, folder: str) -> list[object]:
    command: list[object] = [GRAFT, "train", "--model", work.model, "--data", work.data, "--output", folder]
    command += ["--method", "full", "--fully-sharded", "--precision", "fp32", "--threads", 1, "--no-shuffle"]
    command += ["--batch-size", work.batch_size, "--max-steps", work.steps, "--weight-decay", 0]
    return [*command, "--lr", LEARNING_RATE, "--schedule", "constant", "--warmup-steps", 0, "--max-length", 2048]


def peer_command(work: Workload, folder: str) -> list[object]:
    program = Path(__file__).with_name("fully_sharded_peer.py")
    return [
        "env",
        f"GLIBC_TUNABLES={TUNED_MALLOC}",
        sys.executable,
        program,
        work.model,
        work.data,
        LEARNING_RATE,
        folder,
    ]


def time_steps(link: overlap.Link, command: Callable[[Workload, str], Sequence[object]], work: Workload) -> Timing:
    """Follows the run's metrics.jsonl. The first step warms up, and the ranks are stopped before they save."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        log = cleanup.enter_context(tempfile.TemporaryFile("w+"))
        processes = link.start_ranks(cleanup, command(work, folder), stdout=log, stderr=subprocess.STDOUT)
        metrics = Path(folder) / "metrics.jsonl"

        def bytes_sent_by(step: int) -> int:
            while not metrics.exists() or metrics.read_text().count("\n") < step:
                if any(process.poll() is not None for process in processes):
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.05)
            return link.bytes_sent()

        before, after = bytes_sent_by(1), bytes_sent_by(1 + TIMED_STEPS)
        steps = [json.loads(line) for line in metrics.read_text().splitlines()[: 1 + TIMED_STEPS]]
    seconds = statistics.mean(step["seconds"] for step in steps[1:])
    return Timing(seconds, (after - before) / TIMED_STEPS, [step["loss"] for step in steps])


def speed(loads: Workloads, rounds: int) -> Table:
    """The link has the rate that the overlap benchmark chooses, unless LINK_MBITS gives one."""
    work = loads.dense(length=1024, steps=TIMED_STEPS + 2, batch_size=2)
    sides = {"Graft": our_command, "FSDP2": peer_command}
    with overlap.private_link() as link:
        free = {name: time_steps(link, command, work) for name, command in sides.items()}
        rate = float(os.environ.get("LINK_MBITS", "0")) * 1e6 or overlap.usual_rate(link)
        link.throttle(rate)
        taken = [{name: time_steps(link, command, work) for name, command in sides.items()} for _ in range(rounds)]
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(free["Graft"].losses, free["FSDP2"].losses, strict=True))
    if not gap <= LOSS_TOLERANCE:
        sys.exit(f"the two sides' losses differ by {gap:.1e}")

    rows: list[list[object]] = []
    for name in sides:
        seconds = statistics.median(each[name].seconds for each in taken)
        ratio = statistics.median(each["FSDP2"].seconds / each[name].seconds for each in taken)
        sent = statistics.median(each[name].sent_bytes for each in taken)
        # Without overlap, throttling would add all the time that the bytes take on the link.
        hidden = 1 - (seconds - free[name].seconds) / (8 * sent / rate)
        cells = [f"{seconds:.2f}", f"{ratio:.2f}", f"{free[name].seconds:.2f}", f"{sent / 2**20:.0f}", f"{hidden:.0%}"]
        rows.append([name, *cells])
    header = [f"at {rate / 1e6:.0f} Mbit/s", "seconds a step", "times FSDP2", "unthrottled", "MiB sent", "wait hidden"]
    return header, rows
