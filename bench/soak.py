"""Overloads a server with plain, constrained and bad requests, clients that leave and adapter reloads, and
checks every answer."""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

import jsonschema
import psutil
from servers import COMPLETIONS, Body, Reply, Server, graft_serve, make_adapters
from serving import Load, Prompts, Rows
from workloads import Workloads

CLIENTS = 20  # More than the batch and the queue hold.
ADAPTERS = 6  # More than stay loaded.
LIMITS = ["--max-num-seqs", 8, "--max-queue", 8, "--max-loras", 4, "--max-cpu-loras", 4, "--max-model-len", 288]
LIMITS += [
    "--kv-cache-memory-bytes",
    "64MiB",
    "--max-body-size",
    "64KiB",
    "--precision",
    "fp32",
    "--chat-template",
    "chatml",
]
CASES = Load(4, 0, prompt_tokens=40, reply_tokens=12)
TOLERANCE = 1e-3  # For a log-probability, whose rounding depends on the batch.
MOST_GROWTH = 0.02
BAD_REQUESTS: list[tuple[Body | bytes, int]] = [
    (b'{"prompt": ', 400),
    (b"[" * 5000, 400),
    ({"prompt": [10**6]}, 400),
    ({"prompt": [5] * 300}, 400),
    ({"prompt": "a", "best_of": 3}, 400),
    ({"prompt": "a", "model": "nobody"}, 404),
    ({"prompt": "a" * 70_000}, 413),
]


def steps_of(reply: Reply) -> list[tuple[str, dict[str, float]]]:
    """Returns each token of the reply, with the log-probabilities of the likeliest tokens at that step."""
    tables = [choice["logprobs"] for choice in reply.choices]
    return [step for table in tables for step in zip(table["tokens"], table["top_logprobs"], strict=True)]


def agrees(reply: Reply, idle: Reply) -> bool:
    ours, expected = steps_of(reply), steps_of(idle)
    for (token, likeliest), (wanted, table) in zip(ours, expected, strict=False):
        if token not in table or abs(likeliest[token] - table[token]) > TOLERANCE:
            return False
        if token != wanted:  # Only a tie may make them diverge, and nothing after it is comparable.
            return table[wanted] - table[token] < TOLERANCE
    return len(ours) == len(expected)


class Soak:
    def __init__(self, server: Server, prompts: list[list[int]]) -> None:
        self.server, self.prompts = server, prompts
        self.rng = random.Random(0)
        self.idle: dict[tuple[str, int], Reply] = {}
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.resident: list[int] = []
        self.versions = ["0"]  # The folders loaded under the name "changing", including a pending one.
        self.settled = 0  # The index in `versions` of the last load that was confirmed.

    def body(self, model: str, case: int) -> Body:
        body: Body = {"model": model, "prompt": self.prompts[case], "max_tokens": CASES.reply_tokens, "temperature": 0}
        return body | {"logprobs": 2, "return_tokens_as_token_ids": True, "stream": self.rng.random() < 0.5}

    def record(self, what: str, is_right: bool, reply: Reply) -> None:
        self.counts[what] += is_right
        if not is_right:
            self.faults.append(f"expected {what}, but got {reply.raw[:2000]!r}")

    async def ask(self, name: str, weights: str | None = None) -> None:
        case, oldest = self.rng.randrange(len(self.prompts)), self.settled
        reply = await self.server.post(COMPLETIONS, self.body(name, case))
        if reply.status == 429:
            return await self.wait_for_room()
        allowed = self.versions[oldest:] if name == "changing" else [weights or name]
        is_right = reply.status == 200 and any(agrees(reply, self.idle[each, case]) for each in allowed)
        self.record("valid requests answered as by the idle server", is_right, reply)

    async def ask_for_json(self, name: str, as_call: bool) -> None:
        """Each schema is new, so that nothing that is kept of one could go unnoticed."""
        least = self.rng.randrange(10**6)
        fields = {
            "n": {"type": "integer", "minimum": least, "maximum": least + 99},
            "s": {"type": "string", "maxLength": 3},
        }
        schema = {"type": "object", "properties": fields, "required": ["n", "s"], "additionalProperties": False}
        body: Body = {
            "model": name,
            "messages": [{"role": "user", "content": "Go."}],
            "stream": self.rng.random() < 0.5,
        }
        if as_call:
            tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}
            body |= {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
        else:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "f", "schema": schema}}
        reply = await self.server.post("/v1/chat/completions", body)
        if reply.status == 429:
            return await self.wait_for_room()
        messages = [choice.get("delta") or choice["message"] for choice in reply.choices]
        calls = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", [])]
        text = "".join(calls if as_call else (message["content"] for message in messages))
        is_whole = reply.status == 200 and reply.choices[-1]["finish_reason"] == ("tool_calls" if as_call else "stop")
        is_right = is_whole and jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
        self.record(f"{'tool calls' if as_call else 'JSON replies'} that their schemas accept", is_right, reply)

    async def wait_for_room(self) -> None:
        self.counts["valid requests told 429"] += 1
        await asyncio.sleep(0.2)

    async def use(self) -> None:
        model = self.rng.choice(["base", "changing", "changing", *map(str, range(ADAPTERS))])
        kind = self.rng.random()
        if kind < 0.2:
            await self.ask_for_json(model, as_call=kind < 0.1)
        elif kind < 0.7:
            await self.ask(model)
        elif kind < 0.85:
            body, status = self.rng.choice(BAD_REQUESTS)
            reply = await self.server.post(COMPLETIONS, body)
            self.record("bad requests refused with the right status", reply.status == status, reply)
        else:
            # New prompts evict old ones from the cache.
            fresh = self.rng.choices(range(1000), k=self.rng.randint(1, 48))
            long = self.body(model, 0) | {"prompt": fresh, "max_tokens": 200, "ignore_eos": True}
            reply = await self.server.post(COMPLETIONS, long, leave_after=self.rng.random() * 2)
            self.counts["clients that left"] += not reply.raw.startswith(b"HTTP/1.1 429")

    async def change(self, route: str, **body: object) -> None:
        reply = await self.server.post(f"/v1/{route}_lora_adapter", body)
        self.record("loads and unloads", reply.status == 200, reply)

    async def reload(self) -> None:
        self.versions.append(str(self.rng.randrange(ADAPTERS)))
        await self.change("load", lora_name="changing", lora_path=self.versions[-1], load_inplace=True)
        self.settled = len(self.versions) - 1
        guest = str(self.rng.randrange(ADAPTERS))
        await self.change("load", lora_name="guest", lora_path=guest)
        await self.ask("guest", guest)
        await self.change("unload", lora_name="guest")
        await asyncio.sleep(1)

    async def sample_memory(self) -> None:
        self.resident.append(psutil.Process(self.server.pid).memory_info().rss)
        await asyncio.sleep(0.5)

    async def run(self, seconds: float) -> None:
        for model in ["base", *map(str, range(ADAPTERS))]:
            for case in range(len(self.prompts)):
                self.idle[model, case] = await self.server.post(COMPLETIONS, self.body(model, case))
        if agrees(self.idle["0", 0], self.idle["1", 0]):
            sys.exit("two adapters give the same reply, so a mix-up would pass")
        await self.change("load", lora_name="changing", lora_path=self.versions[0])
        deadline = time.monotonic() + seconds

        async def repeat(action: Callable[[], Awaitable[None]]) -> None:
            while time.monotonic() < deadline:
                await action()

        everyone = asyncio.gather(*map(repeat, [self.sample_memory, self.reload, *[self.use] * CLIENTS]))
        await asyncio.wait_for(everyone, seconds + 120)  # A request that is never answered is a failure too.


def measure(loads: Workloads, seconds: float) -> tuple[list[str], Rows]:
    with tempfile.TemporaryDirectory() as folder:
        adapters = make_adapters(loads.adapter, Path(folder), ADAPTERS)
        with graft_serve(loads.model, adapters, "--adapter-dir", folder, *LIMITS) as server:
            soak = Soak(server, Prompts(loads).take(CASES))
            asyncio.run(soak.run(seconds))
    if soak.faults:
        sys.exit(f"{len(soak.faults)} answers were wrong. The first: {soak.faults[0]}")
    count = len(soak.resident)
    fifths = [statistics.median(soak.resident[count * i // 5 : count * (i + 1) // 5]) / 2**20 for i in range(5)]
    memory = ", ".join(f"{each:.0f}" for each in fifths)
    if fifths[-1] > fifths[1] * (1 + MOST_GROWTH):  # The cache is still filling in the first fifth.
        sys.exit(f"resident memory grew: {memory} MiB; {dict(soak.counts)}")
    rows: Rows = [[what, number] for what, number in sorted(soak.counts.items())]
    return ["", f"in {seconds:g} s"], [*rows, ["resident MiB, the median of each fifth", memory]]
