"""Times tensor parallelism's overlap modes on two ranks, in network namespaces joined by a throttled link."""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROGRAM = Path(__file__).resolve().parents[1] / "build" / "bench" / "overlap_bench"
GPT2_124M = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
LABELS = {
    "none": "plain",
    "batch": "batch",
    "weight": "weight",
    "hybrid": "hybrid",
    "uncoupled": "collectives left out",
}
COMMUNICATION_SHARE = 0.3  # The target share of communication in a step without overlap.
LOSS_TOLERANCE = 1e-4
# The token bucket's size: about 2 ms of traffic, and enough to pass TCP's 64 KiB segments without splitting them.
BURST_BYTES = 96 * 1024
DEVICE = "veth0"
ADDRESSES = ("10.0.0.1", "10.0.0.2")  # They exist only inside the namespaces.


class Unavailable(Exception):
    """This machine or user can't make the link."""


@dataclass(frozen=True)
class Step:
    mode: str
    seconds: float
    loss: float
    summed_bytes: int


def configure(*command: object) -> str:
    words = list(map(str, command))
    try:
        return subprocess.run(words, check=True, capture_output=True, text=True).stdout
    except FileNotFoundError:
        raise Unavailable(f"it needs `{words[0]}`, from iproute2") from None
    except subprocess.CalledProcessError as error:
        raise Unavailable(
            f"it needs root (CAP_SYS_ADMIN and CAP_NET_ADMIN) and a kernel with veth and tbf, but `{' '.join(words)}` "
            f"said: {error.stderr.strip()}"
        ) from None


@dataclass(frozen=True)
class Link:
    namespaces: Sequence[str]

    def throttle(self, bits_per_second: float) -> None:
        bucket = ["tbf", "rate", f"{bits_per_second:.0f}bit", "burst", BURST_BYTES, "limit", "32mb"]
        for namespace in self.namespaces:
            configure("tc", "-n", namespace, "qdisc", "replace", "dev", DEVICE, "root", *bucket)

    def start_ranks(
        self, cleanup: contextlib.ExitStack, command: Sequence[object], **streams: Any
    ) -> list[subprocess.Popen[bytes]]:
        """Starts a rank in each namespace, on a core of its own. `cleanup` kills them."""
        variables = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
        variables |= {"GLOO_SOCKET_IFNAME": DEVICE, "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        # However a machine numbers its hyper-threads, the first and the last are on different cores.
        cores = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
        processes = []
        for rank, (namespace, core) in enumerate(zip(self.namespaces, cores, strict=True)):
            words = ["ip", "netns", "exec", namespace, "taskset", "--cpu-list", core, *command]
            environment = os.environ | variables | {"RANK": str(rank)}
            processes.append(cleanup.enter_context(subprocess.Popen(list(map(str, words)), env=environment, **streams)))
            cleanup.callback(processes[-1].kill)
        return processes

    def bytes_sent(self) -> int:
        """Returns the bytes sent so far, in whichever direction has carried fewer."""
        shown = (configure("ip", "-n", name, "-json", "-stats", "link", "show", DEVICE) for name in self.namespaces)
        return min(int(json.loads(text)[0]["stats64"]["tx"]["bytes"]) for text in shown)


@contextlib.contextmanager
def private_link() -> Iterator[Link]:
    if len(os.sched_getaffinity(0)) < 2:
        raise Unavailable("it needs two cores")
    first, second = names = [f"graft-overlap-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            configure("ip", "netns", "add", name)
            cleanup.callback(configure, "ip", "netns", "delete", name)  # The veth pair is deleted with them.
        configure(
            "ip", "-n", first, "link", "add", "name", DEVICE, "type", "veth", "peer", "name", DEVICE, "netns", second
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            configure("ip", "-n", name, "address", "add", f"{address}/30", "dev", DEVICE)
            for device in ("lo", DEVICE):
                configure("ip", "-n", name, "link", "set", "dev", device, "up")
        yield Link(names)


@dataclass(frozen=True)
class Ranks:
    link: Link
    command: Sequence[object]

    def take_steps(self, modes: Sequence[str]) -> list[Step]:
        sent_before = self.link.bytes_sent()
        with contextlib.ExitStack() as cleanup:
            output = cleanup.enter_context(tempfile.TemporaryFile("w+"))
            processes = self.link.start_ranks(cleanup, [*self.command, *modes], stdout=output)
            while (statuses := [process.poll() for process in processes]) != [0, 0]:
                if any(statuses):
                    sys.exit(f"{self.command[0]} failed")
                time.sleep(0.5)
            output.seek(0)
            lines = map(json.loads, output)
            steps = [Step(line["mode"], line["seconds"], line["loss"], line["summed_bytes"]) for line in lines]
        # Between two ranks, an all-reduce sends its tensor's size in each direction.
        if self.link.bytes_sent() - sent_before < sum(step.summed_bytes for step in steps if step.mode != "uncoupled"):
            sys.exit("the sums didn't cross the throttled link")
        return steps


def median_seconds(steps: Sequence[Step], mode: str) -> float:
    return statistics.median(step.seconds for step in steps if step.mode == mode)


def choose_rate(ranks: Ranks) -> float:
    """Returns the link's rate in bits a second, estimated from the bytes and then corrected by a trial for
    overheads."""
    free = ranks.take_steps(["none", "uncoupled"])
    bits = 8 * free[0].summed_bytes
    rate = bits / (median_seconds(free, "uncoupled") * COMMUNICATION_SHARE / (1 - COMMUNICATION_SHARE))
    ranks.link.throttle(rate)
    trial = ranks.take_steps(["none", "uncoupled"] * 2)
    computing = median_seconds(free + trial, "uncoupled")
    correction = (median_seconds(trial, "none") - computing) / (
        computing * COMMUNICATION_SHARE / (1 - COMMUNICATION_SHARE)
    )
    return rate * min(max(correction, 0.5), 2)


@contextlib.contextmanager
def gpt2_ranks(
    link: Link, rows: int = 4, length: int = 256, blocks: int = 12, program: Path = PROGRAM
) -> Iterator[Ranks]:
    with tempfile.TemporaryDirectory() as model:
        (Path(model) / "config.json").write_text(json.dumps(GPT2_124M | {"n_layer": blocks}))
        yield Ranks(link, [program, model, rows, length])


def usual_rate(link: Link) -> float:
    """Returns the rate that this benchmark has on this machine with its default sizes."""
    with gpt2_ranks(link) as ranks:
        return choose_rate(ranks)


def print_table(steps: Sequence[Step]) -> None:
    plain, computing = median_seconds(steps, "none"), median_seconds(steps, "uncoupled")
    print("| | seconds a step | range | times plain | of the speed without collectives | communication's share |")
    print("|---|---|---|---|---|---|")
    for mode, label in LABELS.items():
        times = [step.seconds for step in steps if step.mode == mode]
        seconds = statistics.median(times)
        cells = [label, f"{seconds:.2f}", f"{min(times):.2f} to {max(times):.2f}", f"{plain / seconds:.2f}"]
        print("| " + " | ".join([*cells, f"{computing / seconds:.0%}", f"{1 - computing / seconds:.0%}"]) + " |")
    print(flush=True)


def check_losses(steps: Sequence[Step]) -> None:
    """A speed counts only if the mode computed the same thing. Without collectives the loss means nothing."""
    plain = next(step.loss for step in steps if step.mode == "none")
    gaps = [(step.mode, abs(step.loss - plain)) for step in steps if step.mode != "uncoupled"]
    for mode, gap in gaps:
        if not gap <= LOSS_TOLERANCE:
            sys.exit(f"{mode}: a loss differs from the plain one by {gap:.1e}")
    print(f"Every mode's loss is within {max(gap for _, gap in gaps):.0e} of the plain one.\n", flush=True)


def measure(rounds: int = 3, rows: int = 4, length: int = 256, blocks: int = 12, program: Path = PROGRAM) -> bool:
    """Prints the table. If it can't be measured here, prints why and returns False."""
    if not program.exists():
        sys.exit(f"{program} is missing; `make bench` builds it")
    try:
        with private_link() as link, gpt2_ranks(link, rows, length, blocks, program) as ranks:
            rate = choose_rate(ranks)
            link.throttle(rate)
            steps = ranks.take_steps(list(LABELS) * rounds)
    except Unavailable as reason:
        print(f"Overlap isn't measured: {reason}.\n", flush=True)
        return False
    print(
        f"GPT-2's 124M shape with {blocks} blocks, {rows} rows of {length} tokens, two ranks of one core. A plain step "
        f"sums {steps[0].summed_bytes / 2**20:.0f} MiB over {rate / 1e6:.0f} Mbit/s each way. Medians of {rounds}.\n"
    )
    print_table(steps)
    check_losses(steps)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--blocks", type=int, default=12)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Remove the namespaces on SIGTERM too.
    sys.exit(0 if measure(**vars(parser.parse_args())) else 1)


if __name__ == "__main__":
    main()
