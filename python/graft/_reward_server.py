"""Calls reward functions that have TRL's signature, for src/workflows/rollouts/python_rewards.cpp.

Requests and replies are lines of JSON on a socket. The Python API serves its caller's functions with this module. The
program also embeds it, and runs it with FILE.py and a socket's descriptor as arguments, so it imports nothing of
Graft's.
"""

import asyncio
import functools
import importlib.util
import inspect
import json
import math
import socket
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

Function = Callable[..., Any]
Message = dict[str, Any]


class BadValuesError(Exception):
    def __init__(self, message: str, completion: int | None = None) -> None:
        super().__init__(message)
        self.completion = completion


def keywords_for(request: Message, rows: range) -> Message:
    """Each keyword but the state is a list with an entry for each completion of those rows."""
    group = len(request["texts"]) // len(request["rows"])
    completions = range(rows.start * group, rows.stop * group)
    own = [json.loads(json.dumps(request["rows"][i // group])) for i in completions]  # A function may change them.
    names = dict.fromkeys(name for row in request["rows"] for name in row["columns"])
    keywords: Message = {
        name: [row["columns"].get(name) for row in own] for name in names if name not in ("prompt", "completion")
    }
    keywords["prompts"] = [row["prompt"] for row in own]
    keywords["completions"] = [
        [{"role": "assistant", "content": request["texts"][i]}] if isinstance(prompt, list) else request["texts"][i]
        for i, prompt in zip(completions, keywords["prompts"], strict=False)
    ]
    keywords["completion_ids"] = [list(request["ids"][i]) for i in completions]
    keywords["trainer_state"] = SimpleNamespace(**request["state"])
    return keywords


def as_rewards(result: Any, count: int) -> list[float | None]:
    """As in TRL, None and NaN both mean that the function has no opinion."""
    if isinstance(result, (str, dict)) or not hasattr(result, "__len__") or len(result) != count:
        raise BadValuesError(
            f"it returned {result!r:.80}, but must return a list of {count} numbers, one for each completion"
        )
    rewards = []
    for index, value in enumerate(result):
        if value is not None and (isinstance(value, str) or not hasattr(value, "__float__") or math.isinf(value)):
            raise BadValuesError(f"it gave {value!r:.80}, which is neither a finite number nor None", index)
        rewards.append(None if value is None or math.isnan(value) else float(value))
    return rewards


def call(function: Function, request: Message, rows: range, loop: asyncio.AbstractEventLoop) -> Message:
    metrics: dict[str, list[float]] = {}
    extra: dict[str, list[str]] = {}
    keywords = keywords_for(request, rows)
    count = len(keywords["completions"])
    keywords["log_metric"] = lambda name, value: metrics.setdefault(str(name), []).append(float(value))
    keywords["log_extra"] = lambda column, values: extra.setdefault(str(column), []).extend(map(str, values))
    parameters = inspect.signature(function).parameters
    if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
        keywords = {name: value for name, value in keywords.items() if name in parameters}
    result = function(**keywords)
    values = as_rewards(loop.run_until_complete(result) if inspect.isawaitable(result) else result, count)
    means = {name: sum(each) / len(each) for name, each in metrics.items() if math.isfinite(sum(each))}
    return {
        "values": values,
        "metrics": means,
        "extra": {name: each for name, each in extra.items() if len(each) == count},
    }


def describe(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(type(error), error)).strip()
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != call.__code__.co_filename]
    return f"{text} (at {frames[-1].filename}:{frames[-1].lineno})" if frames else text


def answer(function: Function, request: Message, loop: asyncio.AbstractEventLoop) -> Message:
    """If the function raises, it is called again on each row alone, while time allows, to find the row at fault."""
    start, rows = time.monotonic(), len(request["rows"])
    try:
        return call(function, request, range(rows), loop)
    except BadValuesError as error:
        return {
            "error": str(error),
            "row": None if error.completion is None else error.completion * rows // len(request["texts"]),
        }
    except (Exception, SystemExit) as error:
        cause = describe(error)
    for row in range(rows):
        if time.monotonic() - start > request["seconds"] / 2:
            break
        try:
            call(function, request, range(row, row + 1), loop)
        except (Exception, SystemExit) as error:
            if describe(error) == cause:
                return {"error": f"it raised {cause}", "row": row}
    return {"error": f"it raised {cause}", "row": None}


def serve(connection: socket.socket, find: Callable[[str], Function | None]) -> None:
    """Answers requests until the connection closes. One without rows only asks whether the function is there."""
    loop = asyncio.new_event_loop()
    with connection, connection.makefile("rb") as lines:
        for request in map(json.loads, lines):
            try:
                function = find(request["function"])
                if not callable(function):
                    reply: Message = {"error": "there is no such function", "row": None}
                else:
                    reply = answer(function, request, loop) if "rows" in request else {}
            except (Exception, SystemExit) as error:
                reply = {"error": f"loading it raised {describe(error)}", "row": None}
            connection.sendall(json.dumps(reply, ensure_ascii=False).encode(errors="replace") + b"\n")
    loop.close()


@functools.cache
def load(file: Path) -> ModuleType:
    """As when the file is run, it can import its neighbours."""
    sys.path.insert(0, str(file.parent))
    spec = importlib.util.spec_from_file_location(file.stem if file.stem not in sys.modules else "graft_rewards", file)
    if spec is None or spec.loader is None:
        raise ImportError(file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    path, channel = Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
    channel.set_inheritable(False)
    del sys.argv[1:]
    sys.stdout = sys.stderr
    serve(channel, lambda name: getattr(load(path), name, None))
