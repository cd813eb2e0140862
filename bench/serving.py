"""Measures serving's output tokens a second and time to the first token: beside llama-server, over many adapters,
with biases, and under constraints."""

import asyncio
import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf_bases
import tokenizers
from contenders import GRAFT, output_of
from servers import COMPLETIONS, Body, Reply, Server, graft_serve, make_adapters, running
from workloads import Workloads

THREADS = len(os.sched_getaffinity(0))
CONTEXT = 256
# conda-forge's llama-server is compiled for SSE3. A build for the machine's own processor is a much stronger peer.
LLAMA_SERVER = Path(os.environ.get("LLAMA_SERVER", Path(sys.prefix) / "bin" / "llama-server"))
Rows = list[list[object]]


@dataclass(frozen=True)
class Load:
    """Client i uses adapter i modulo `adapters`, or the base model if there are none. All clients start at once."""

    clients: int
    adapters: int
    requests: int = 1  # Each client sends this many, one after another.
    prompt_tokens: int = 64
    reply_tokens: int = 64
    schema: Body | None = None  # It must keep a reply from ending early.


BESIDE_LLAMA = {
    "16 clients, 8 adapters": Load(16, 8),
    "one client, an adapter": Load(1, 1, requests=2),
    "one client, the base": Load(1, 0, requests=2),
}
TRIAL = Load(4, 2, prompt_tokens=32, reply_tokens=24)  # Warms a server up, and picks llama-server's settings.
MANY = Load(64, 64, prompt_tokens=16, reply_tokens=48)
BIASED = Load(16, 8, prompt_tokens=16, reply_tokens=32)
PERSON: Body = {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
PERSON |= {"role": {"enum": ["buyer", "seller"]}, "born": {"type": "string", "format": "date"}}
PEOPLE = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False},
}


@dataclass
class Side:
    server: Server
    # Returns the request's fields that select an adapter, or the base model.
    naming: Callable[[int | None], Body]
    usual: Body = field(default_factory=dict)  # Each request has these fields too.


@dataclass
class Run:
    speed: float  # Output tokens a second, over a time that includes the prompts.
    first_token: float  # The median, in seconds.


def by_name(adapter: int | None) -> Body:
    return {"model": "base" if adapter is None else str(adapter)}


def by_scale(adapter: int | None) -> Body:
    return {"lora": [{"id": adapter or 0, "scale": int(adapter is not None)}]}  # Unlisted adapters get a scale of 0.


class Prompts:
    """Pieces of GSM8K that never repeat, so that neither server's prefix cache helps."""

    def __init__(self, loads: Workloads) -> None:
        rows = (json.loads(row) for row in loads.rows)
        self.tokens: Iterator[int] = (token for row in rows for token in row["labels"][:-1] if token >= 0)

    def take(self, load: Load) -> list[list[int]]:
        return [list(itertools.islice(self.tokens, load.prompt_tokens)) for _ in range(load.clients * load.requests)]


def run(side: Side, load: Load, prompts: list[list[int]]) -> Run:
    async def client(index: int) -> list[Reply]:
        body = side.usual | side.naming(index % load.adapters if load.adapters else None)
        body |= {"max_tokens": load.reply_tokens, "temperature": 0, "top_k": 1}
        body |= {"structured_outputs": {"json": load.schema}} if load.schema else {"ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return [await side.server.post(COMPLETIONS, body | {"prompt": each}) for each in prompts[index :: load.clients]]

    async def clients() -> list[Reply]:
        return [reply for replies in await asyncio.gather(*map(client, range(load.clients))) for reply in replies]

    began = time.perf_counter()
    replies = asyncio.run(clients())
    seconds = time.perf_counter() - began
    for reply in replies:
        if reply.events[-1].get("usage", {}).get("completion_tokens") != load.reply_tokens:
            sys.exit(f"a reply doesn't have {load.reply_tokens} tokens: {reply.events[-1]}")
    return Run(
        len(replies) * load.reply_tokens / seconds,
        statistics.median(reply.seconds_to_first_event for reply in replies),
    )


def alternate(entries: dict[str, tuple[Side, Load]], prompts: Prompts, rounds: int) -> list[list[Run]]:
    """Returns each entry's runs. In a round all entries get the same prompts, and the order reverses every round."""
    runs: dict[str, list[Run]] = {name: [] for name in entries}
    for turn in range(rounds):
        same = prompts.take(next(iter(entries.values()))[1])
        for name in reversed(entries) if turn % 2 else entries:
            runs[name].append(run(*entries[name], same))
            print(f"  {name}: {runs[name][-1].speed:.1f} tokens/s", file=sys.stderr, flush=True)
    return list(runs.values())


def speed(runs: list[Run]) -> str:
    speeds = [each.speed for each in runs]
    return f"{statistics.median(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})"


def ratio(runs: list[Run], others: list[Run]) -> str:
    """Returns the median of the per-round ratios, which cancels the machine's slow spells."""
    return f"{statistics.median(a.speed / b.speed for a, b in zip(runs, others, strict=True)):.3f}"


def first_token(runs: list[Run]) -> str:
    return f"{statistics.median(each.first_token for each in runs) * 1000:.0f}"


@contextlib.contextmanager
def warm_graft(model: Path, adapters: list[Path], prompts: Prompts, *flags: object) -> Iterator[Side]:
    with graft_serve(model, adapters, "--threads", THREADS, "--max-model-len", CONTEXT, *flags) as server:
        side = Side(server, by_name)
        run(side, TRIAL, prompts.take(TRIAL))
        yield side


def exported(source: Path, output: Path, *flags: object) -> Path:
    output_of(GRAFT, "export", source, "--to", "gguf", "--output", output, *flags)
    return next(output.glob("*.gguf"))


def best_llama(
    stack: contextlib.ExitStack, models: list[Path], adapters: list[Path], prompts: Prompts, usual: Body
) -> Side:
    """Starts llama-server with the file and the attention that are fastest here. Adapters are f32 on both sides."""
    slots = max(load.clients for load in BESIDE_LLAMA.values())
    command: list[object] = [LLAMA_SERVER, "--offline", "--device", "none", "--no-ui"]
    command += ["-t", THREADS, "-np", slots, "-c", slots * CONTEXT, "--cache-ram", 0, "--lora-init-without-apply"]
    command += ["--lora", ",".join(str(exported(each, each.with_name(f"gguf-{each.name}"))) for each in adapters)]
    trials = []
    for model, flash in itertools.product(models, ("on", "off")):
        side = Side(stack.enter_context(running(*command, "-m", model, "--flash-attn", flash)), by_scale, usual)
        trial = max(run(side, TRIAL, prompts.take(TRIAL)).speed for _ in range(2))
        trials.append((trial, f"{model.parent.name}/{model.name} and --flash-attn {flash}", side))
        print(f"  llama-server, {trials[-1][1]}: {trial:.1f} tokens/s", file=sys.stderr, flush=True)
    _, settings, best = max(trials, key=lambda trial: trial[0])
    print(f"llama-server is fastest with {settings}.\n")
    return best


def whole_characters_only(loads: Workloads) -> Body:
    """llama-server fails on a reply that isn't UTF-8, as a random model's may be."""
    tokenizer = tokenizers.Tokenizer.from_file(str(loads.model / "tokenizer.json"))
    broken = [token for token in range(tokenizer.get_vocab_size()) if "\ufffd" in tokenizer.decode([token])]
    return {"logit_bias": dict.fromkeys(broken, -100)}


def check_agreement(graft: Side, llama: Side, prompts: Prompts) -> None:
    """A speed counts only if both servers run the same adapters. Rounding soon makes greedy replies diverge, so this
    asks whether Graft's first token is among llama-server's five likeliest."""
    load = BESIDE_LLAMA["16 clients, 8 adapters"]
    agreeing = 0
    for index, prompt in enumerate(prompts.take(replace(load, prompt_tokens=16))):
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5, "return_token_ids": True}
        ours, theirs = (
            asyncio.run(side.server.post(COMPLETIONS, side.usual | side.naming(index % load.adapters) | body)).choices[
                0
            ]
            for side in (graft, llama)
        )
        agreeing += ours["token_ids"][0] in [each["id"] for each in theirs["logprobs"]["content"][0]["top_logprobs"]]
    message = f"{agreeing} of {load.clients} first tokens are among llama-server's five likeliest."
    if agreeing < 0.9 * load.clients:
        sys.exit(f"Only {message}")
    print(message + "\n")


def beside_llama(loads: Workloads, rounds: int, quantised: str = "") -> tuple[list[str], Rows]:
    """The model is the 135M in 16 bits, or else the 1B shape in that type of GGUF."""
    rows: Rows = []
    prompts, usual = Prompts(loads), whole_characters_only(loads) if quantised else {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if quantised:
            model, fresh = gguf_bases.llama_1b_to_serve(loads, quantised)
            files = [model]
        else:
            model, fresh = loads.model, loads.adapter
            files = [exported(model, Path(folder) / each, "--merge", "--dtype", each) for each in ("bf16", "fp16")]
        adapters = make_adapters(fresh, Path(folder), max(load.adapters for load in BESIDE_LLAMA.values()))
        llama = best_llama(stack, files, adapters, prompts, usual)
        graft = replace(stack.enter_context(warm_graft(model, adapters, prompts)), usual=usual)
        check_agreement(graft, llama, prompts)
        for name, load in BESIDE_LLAMA.items():
            ours, theirs = alternate({"Graft": (graft, load), "llama-server": (llama, load)}, prompts, rounds)
            rows.append([name, speed(ours), speed(theirs), ratio(ours, theirs), first_token(ours), first_token(theirs)])
    return ["", "Graft, tokens/s", "llama-server", "ratio", "Graft, ms to the first token", "llama-server"], rows


def against_first(entries: dict[str, tuple[Side, Load]], prompts: Prompts, rounds: int) -> tuple[list[str], Rows]:
    results = alternate(entries, prompts, rounds)
    rows: Rows = [[name, speed(runs), ratio(runs, results[0])] for name, runs in zip(entries, results, strict=True)]
    return ["", "tokens/s", "of the first"], rows


def many_adapters(loads: Workloads, rounds: int) -> tuple[list[str], Rows]:
    prompts = Prompts(loads)
    with tempfile.TemporaryDirectory() as folder:
        adapters = make_adapters(loads.adapter, Path(folder), MANY.adapters)
        with warm_graft(loads.model, adapters, prompts) as graft:
            one = replace(MANY, adapters=1)
            entries = {f"{each.clients} clients on {each.adapters}": (graft, each) for each in (one, MANY)}
            return against_first(entries, prompts, rounds)


def constraints(loads: Workloads, rounds: int, clients: int) -> tuple[list[str], Rows]:
    """The prompts ask for no JSON, so the mask overrules the model often. Each request compiles its schema."""
    prompts = Prompts(loads)
    free = Load(clients, 0, prompt_tokens=16, reply_tokens=96)
    with (
        tempfile.TemporaryDirectory() as folder,
        warm_graft(loads.model, make_adapters(loads.adapter, Path(folder), 2), prompts) as graft,
    ):
        entries = {f"{clients} at once, free": (graft, free), "under a schema": (graft, replace(free, schema=PEOPLE))}
        return against_first(entries, prompts, 3 * rounds)


def biases(loads: Workloads, rounds: int) -> tuple[list[str], Rows]:
    """Uses many short rounds, since the cost of biases is smaller than the noise of one round."""
    prompts = Prompts(loads)
    with tempfile.TemporaryDirectory() as folder:
        plain = make_adapters(loads.adapter, Path(folder) / "plain", BIASED.adapters)
        biased = make_adapters(loads.adapter, Path(folder) / "biased", BIASED.adapters, with_bias=True)
        with (
            warm_graft(loads.model, plain, prompts) as without,
            warm_graft(loads.model, biased, prompts, "--enable-lora-bias") as with_bias,
        ):
            entries = {"no bias": (without, BIASED), "a bias on every projection": (with_bias, BIASED)}
            return against_first(entries, prompts, 4 * rounds)
