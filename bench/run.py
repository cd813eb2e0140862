"""Measures Graft beside its peers and prints Markdown tables. docs/performance.md has the method and the figures."""

import argparse
import itertools
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import accuracy
import fully_sharded
import gguf_bases
import large_data
import objectives
import overlap
import predicting
import pretraining
import serving
import soak
import tokenizing
from contenders import HAS_BF16, ROOT, Contender, Result, Workload, check_losses, first_step, graft, peer, race
from workloads import WORK, Workloads

DEFAULT, FP32, INT8 = graft(), graft("--precision", "fp32"), graft("--precision", "int8")
BEST_PEER = peer("--compile", "--pack", 4096, *(["--bf16"] if HAS_BF16 else []))
FP32_PEER = peer("--pack", 4096)


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print(flush=True)


def print_speeds(results: dict[str, Result]) -> None:
    best = max(result.speed for name, result in results.items() if "peer" in name)
    table(
        ["", "tokens/s", "range", "of the best peer", "peak MiB", "planned MiB"],
        (
            [
                name,
                f"{r.speed:.0f}",
                f"{min(r.speeds):.0f} to {max(r.speeds):.0f}",
                f"{r.speed / best:.2f}",
                f"{r.peak_mib:.0f}",
                f"{r.planned_mib:.0f}" if r.planned_mib else "",
            ]
            for name, r in results.items()
        ),
    )


def side_by_side(work: Workload, rounds: int, others: dict[str, Contender]) -> None:
    best = f"best peer, {'bf16' if HAS_BF16 else 'fp32'}"
    results = race(work, {"LoRA, default": DEFAULT, best: BEST_PEER, "LoRA, int8": INT8} | others, rounds)
    print_speeds(results)
    exact = [step["loss"] for step in FP32_PEER(work)["steps"]] if HAS_BF16 else results[best].losses
    for name, tolerance in {"LoRA, fp32": 1e-4, "LoRA, default": 1e-3, "LoRA, int8": 3e-2, best: 3e-2}.items():
        if name in results:
            check_losses(name, results[name].losses, exact, tolerance)
    print()


OTHER_METHODS = {"DoRA": graft("--method", "dora"), "QLoRA": graft("--method", "qlora")}


def standard(loads: Workloads, rounds: int) -> None:
    side_by_side(loads.standard(steps=4), rounds, OTHER_METHODS | {"LoRA, fp32": FP32})


def standard_1b(loads: Workloads, rounds: int) -> None:
    side_by_side(loads.standard_1b(steps=3), rounds, OTHER_METHODS)


def race_family(work: Workload, rounds: int, pack: int = 0) -> None:
    """By default the peer takes one row at a time, because on a CPU a recurrent state would run on from one packed row
    to the next."""
    flags = ["--pack", str(pack), *(["--bf16"] if HAS_BF16 else [])]
    peers = {"peer, compiled": peer("--compile", *flags), "peer, eager": peer(*flags)}
    results = race(work, {"LoRA, default": DEFAULT, "LoRA, int8": INT8} | peers, rounds)
    print_speeds(results)
    # This run isn't timed, and with the tuned allocator a mixture in fp32 would need more than 22 GiB.
    exact = [step["loss"] for step in peer("--pack", pack, tuned_malloc=False)(work)["steps"]]
    for name, result in results.items():
        check_losses(name, result.losses, exact, 1e-3 if name == "LoRA, default" else 3e-2)
    print()


def qwen3_5(loads: Workloads, rounds: int) -> None:
    race_family(loads.on_qwen3_5(loads.standard(steps=3, batch_size=4)), rounds)


def lfm2(loads: Workloads, rounds: int) -> None:
    race_family(loads.on_lfm2(loads.standard(steps=3, batch_size=4)), rounds)


def experts(loads: Workloads, rounds: int) -> None:
    race_family(loads.on_experts(loads.standard(steps=3)), rounds, pack=4096)


def rows_512(loads: Workloads, rounds: int) -> None:
    side_by_side(loads.dense(512, steps=2, batch_size=4), rounds, {})


def rows_2048(loads: Workloads, rounds: int) -> None:
    side_by_side(loads.dense(2048, steps=2, batch_size=1), rounds, {})


def full(loads: Workloads, rounds: int) -> None:
    """There are two bf16 peers. One keeps fp32 weights, as Graft does. The other's are bf16, which loses the smallest
    updates."""
    work, rate = replace(loads.standard(steps=4), adapter=None), ["--lr", 2e-5]
    peers = {"fp32 weights under autocast": ["--autocast"], "bf16 weights": ["--bf16"]} if HAS_BF16 else {"fp32": []}
    contenders = {"full, default": graft("--method", "full", *rate)}
    contenders |= {f"peer, {name}": peer("--compile", "--pack", 4096, *rate, *flags) for name, flags in peers.items()}
    results = race(work, contenders, rounds)
    print_speeds(results)
    exact = [step["loss"] for step in peer("--pack", 4096, *rate)(work)["steps"]]
    check_losses("full, default", results["full, default"].losses, exact, 3e-3)
    print()


def threads(loads: Workloads, rounds: int) -> None:
    """Two one-thread programs share nothing but the machine, so they show the most that a second core can give."""
    one = graft("--threads", 1)

    def two_programs(work: Workload) -> dict[str, Any]:
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(one, [work, work])
        steps = zip(first["steps"], second["steps"], strict=True)
        return first | {"steps": [a | {"seconds": 1 / (1 / a["seconds"] + 1 / b["seconds"])} for a, b in steps]}

    contenders = {"one thread": one, "two threads": graft("--threads", 2)}
    results = race(loads.standard(steps=3), contenders | {"two programs of one thread": two_programs}, rounds)
    single = results["one thread"].speed
    table(
        ["", "tokens/s", "of one thread"],
        ([n, f"{r.speed:.0f}", f"{r.speed / single:.2f}"] for n, r in results.items()),
    )


MEMORY_HEADER = ["", "peak MiB", "planned MiB", "plan's error", "blocks recomputed", "tokens/s, last step"]


def memory_row(name: str, work: Workload, contender: Contender = DEFAULT) -> list[object]:
    report = contender(work)
    peak, planned, last = report["peak_memory_bytes"], report["planned_memory_bytes"], report["steps"][-1]
    speed = last["tokens"] / last["seconds"]
    return [
        name,
        peak >> 20,
        planned >> 20,
        f"{planned / peak - 1:+.1%}",
        report["recomputed_blocks"],
        f"{speed:.0f}",
    ]


def memory(loads: Workloads, rounds: int) -> None:
    """Runs each case once, since peak memory doesn't vary."""

    rows = [memory_row(f"GSM8K, {size} rows a step", loads.standard(1, size)) for size in (8, 64)]
    rows += [memory_row(f"a row of {length} tokens", loads.dense(length, 1, 1)) for length in (2048, 4096, 8192)]
    rows.append(
        memory_row("a row of 2048 tokens, --max-memory 1GiB", loads.dense(2048, 1, 1), graft("--max-memory", "1GiB"))
    )
    rows.append(memory_row("GSM8K, full fine-tuning", loads.standard(2, 4), graft("--method", "full")))
    qlora = graft("--method", "qlora", "--lora-rank", 64, "--max-memory", "2.5GiB")
    rows.append(
        memory_row(
            "Llama-3.2-1B's shape, QLoRA rank 64, 512 tokens, --max-memory 2.5GiB",
            replace(loads.dense(512, 2, 1), model=loads.llama_1b(), adapter=None),
            qlora,
        )
    )
    table(MEMORY_HEADER, rows)


def long_rows(loads: Workloads, rounds: int) -> None:
    """Every block is recomputed, so that the plan makes the same choice at each length."""
    families = {"Qwen3.5-0.8B": loads.on_qwen3_5, "LFM2-350M": loads.on_lfm2, "128 experts": loads.on_experts}
    rows = [
        memory_row(f"{name}, {length} tokens", on(loads.dense(length, 1, 1)), graft("--recompute-blocks", 99))
        for name, on in families.items()
        for length in (2048, 4096, 8192)
    ]
    table(MEMORY_HEADER, rows)


def gguf(loads: Workloads, rounds: int) -> None:
    """Trains on a quantised file, beside the same weights in bf16."""
    files = dict(zip(["Q4_K_M", "bf16"], gguf_bases.llama_1b(loads), strict=True))

    def on_file(file: Path, *flags: object) -> Contender:
        return lambda work: graft(*flags)(replace(work, model=file, adapter=None))

    results = race(loads.dense(512, 3, 1), {name: on_file(file) for name, file in files.items()}, rounds)
    plain = results["bf16"].speed
    table(
        ["1B", "tokens/s", "range", "of bf16", "peak MiB"],
        (
            [
                n,
                f"{r.speed:.0f}",
                f"{min(r.speeds):.0f} to {max(r.speeds):.0f}",
                f"{r.speed / plain:.2f}",
                round(r.peak_mib),
            ]
            for n, r in results.items()
        ),
    )
    large = on_file(gguf_bases.llama_8b(loads), "--max-memory", "8GiB")
    table(MEMORY_HEADER, [memory_row("8B in Q4_K_M, --max-memory 8GiB", loads.dense(512, 2, 1), large)])


def start(loads: Workloads, rounds: int) -> None:
    def seconds(*flags: object) -> str:
        times = [first_step(*flags, "--batch-size", 1).seconds for _ in range(rounds)]
        return f"{statistics.median(times):.1f} ({min(times):.1f} to {max(times):.1f})"

    small = ["--model", loads.model, "--data", loads.gsm8k / "train.jsonl"]
    large = ["--model", loads.llama_1b(), "--data", loads.write("tokenised", loads.rows)]  # It has no tokenizer.
    table(
        ["seconds to the first step", "135M", "1B"],
        ([m, seconds(*small, "--method", m), seconds(*large, "--method", m)] for m in ("lora", "dora", "qlora")),
    )


def tokenizer(loads: Workloads, rounds: int) -> None:
    program = ROOT / "build" / "bench" / "tokenize_bench"
    times = tokenizing.measure(program, loads.model, loads.texts(), len(os.sched_getaffinity(0)))
    rows: list[list[object]] = [
        [name, f"{times[name + '_1x']:.3f}", f"{times[name + '_10x']:.3f}"] for name in ("ours", "tokenizers")
    ]
    table(["", "GSM8K, seconds", "ten times GSM8K"], rows)


def many_rows(loads: Workloads, rounds: int) -> None:
    table(large_data.HEADER, large_data.measure(loads, rounds))


def pretrain(loads: Workloads, rounds: int) -> None:
    table(pretraining.HEADER, pretraining.measure(rounds))


def domino(loads: Workloads, rounds: int) -> None:
    overlap.measure(rounds)


def sharded_memory(loads: Workloads, rounds: int) -> None:
    table(*fully_sharded.memory(loads))


def sharded_speed(loads: Workloads, rounds: int) -> None:
    try:
        table(*fully_sharded.speed(loads, rounds))
    except overlap.Unavailable as reason:
        print(f"It isn't measured: {reason}.\n", flush=True)


def predict(loads: Workloads, rounds: int) -> None:
    table(predicting.HEADER, predicting.measure(loads.model, WORK, rounds))


def serve(loads: Workloads, rounds: int) -> None:
    table(*serving.beside_llama(loads, rounds))


def serve_quantised(loads: Workloads, rounds: int) -> None:
    for kind in ("Q4_K_M", "Q8_0"):
        table(*serving.beside_llama(loads, rounds, kind))


def serve_constraints(loads: Workloads, rounds: int) -> None:
    for clients in (1, 16):
        table(*serving.constraints(loads, rounds, clients))


def serve_many(loads: Workloads, rounds: int) -> None:
    table(*serving.many_adapters(loads, rounds))


def serve_bias(loads: Workloads, rounds: int) -> None:
    table(*serving.biases(loads, rounds))


def by_model(measure: Callable[[str], dict[str, str]]) -> None:
    columns = {size: measure(size) for size in accuracy.MODELS}
    names = next(iter(columns.values()))
    table(["", *columns], ([name, *(column[name] for column in columns.values())] for name in names))


def gradients(loads: Workloads, rounds: int) -> None:
    by_model(lambda size: accuracy.gradient_errors(loads, size))


def dpo(loads: Workloads, rounds: int) -> None:
    print_speeds(objectives.dpo_speed(loads, rounds))


def grpo(loads: Workloads, rounds: int) -> None:
    print_speeds(objectives.grpo_speed(loads, rounds))


def learning(loads: Workloads, objective: str) -> None:
    rows = objectives.grpo_learning(loads) if objective == "grpo" else objectives.learning_beside_trl(loads, objective)
    table(["on held-out rows", "seed", "at the start", "Graft", "TRL"], rows)


def main() -> None:
    timed: list[Callable[[Workloads, int], None]] = [standard, standard_1b, qwen3_5, lfm2, experts, rows_512, rows_2048]
    timed += [gguf, full, threads, memory, long_rows, gradients, start, tokenizer, many_rows, pretrain, domino]
    timed += [sharded_memory, sharded_speed]
    timed += [dpo, grpo, predict, serve, serve_quantised, serve_constraints, serve_many, serve_bias]
    sections = {section.__name__: section for section in timed}
    untimed = ["convergence", "soak", "dpo_learns", "distill_learns", "grpo_learns"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(sections)} (the default is all), or {', '.join(untimed)}"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--convergence-batch-size", type=int, default=8)
    parser.add_argument("--soak-seconds", type=float, default=300)
    parser.add_argument("--gsm8k", type=Path, default=ROOT.parent / "shared" / "data" / "gsm8k")
    args = parser.parse_args()
    if unknown := set(args.sections) - {*sections, *untimed}:
        parser.error(f"no such section: {', '.join(unknown)}")

    # With the token cache, a later round would start sooner than the first.
    os.environ["GRAFT_TOKEN_CACHE"] = "off"
    loads = Workloads(args.gsm8k)
    for name in args.sections or sections:
        print(f"## {name}\n", flush=True)
        if name == "convergence":
            by_model(lambda size: accuracy.validation_losses(loads, size, args.convergence_batch_size))
        elif name.endswith("_learns"):
            learning(loads, name.removesuffix("_learns"))
        elif name == "soak":
            table(*soak.measure(loads, args.soak_seconds))
        else:
            sections[name](loads, args.rounds)


if __name__ == "__main__":
    main()
