"""Runs a command of the `graft` program in a worker process.

A crash or a lack of memory then ends only the worker, and its LibTorch never meets the torch package. The worker writes
its events and its result as lines of JSON on standard output (src/base/events.h), and its messages on standard error.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import json
import os
import selectors
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graft._errors import Error, InputError
from graft._progress import Display

OnMetrics = Callable[[dict[str, Any]], object]
BAD_INPUT = 2


def find_program() -> str:
    if named := os.environ.get("GRAFT_PROGRAM"):
        return named
    for package in ("graft_engine_cuda", "graft_engine"):
        spec = importlib.util.find_spec(package)
        if spec and spec.origin:
            try:
                return str(importlib.import_module(package).program("graft"))
            except ImportError as error:
                raise Error(str(error)) from None
    if found := shutil.which("graft"):
        return found
    raise Error("this needs Graft's engine; run: pip install 'graft-llm[train]', or put the graft program on PATH")


@functools.cache
def check_version(program: str) -> None:
    ours = importlib.metadata.version("graft-llm")
    try:
        result = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    except OSError as error:
        raise Error(f"{program} can't be run: {error.strerror}") from None
    if result.stdout.split() != ["graft", ours]:
        found = (result.stdout or result.stderr).strip()
        raise Error(f"graft-llm is {ours}, but {program} says {found!r}; run: pip install 'graft-llm[train]=={ours}'")


class Worker:
    def __init__(
        self, words: Sequence[str], names: Mapping[str, str], on_metrics: OnMetrics | None, variables: Mapping[str, str]
    ) -> None:
        program = find_program()
        check_version(program)
        self._names, self._on_metrics, self._display = names, on_metrics, Display()
        self._failure: list[str] = []
        self.last_line = ""
        # In a session of its own, it gets a terminal's or a notebook's interrupt only once, from us. If this process is
        # killed, the worker finds its pipes closed, and stops.
        self._process = subprocess.Popen(
            [program, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={"GRAFT_PYTHON": sys.executable, **os.environ, **variables, "GRAFT_EVENTS": "1"},
            start_new_session=True,
        )
        self._unread = {self._process.stdout: b"", self._process.stderr: b""}

    def finish(self) -> None:
        with self._process:
            try:
                self._follow()
            except BaseException:  # It is an interrupt, or comes from the caller's function.
                self._on_metrics = None
                self._process.terminate()  # It saves a checkpoint first. A second interrupt ends the wait.
                self._follow()
                raise
            finally:
                if self._process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(self._process.pid, signal.SIGKILL)
                    self._process.wait()
        self._raise_if_failed(self._process.returncode)

    def _follow(self) -> None:
        with selectors.DefaultSelector() as selector:
            for pipe in filter(None, self._unread):
                selector.register(pipe, selectors.EVENT_READ, pipe)
            while selector.get_map():
                for key, _ in selector.select():
                    if not (more := os.read(key.fd, 1 << 16)):
                        selector.unregister(key.fileobj)
                    *lines, self._unread[key.data] = (self._unread[key.data] + more).split(b"\n")
                    for line in lines:
                        take = self._take_output if key.data is self._process.stdout else self._take_message
                        take(line.decode(errors="replace"))
        self._process.wait()

    def _take_output(self, line: str) -> None:
        if not line.startswith('{"event":'):
            self.last_line = self._renamed(line)
            return
        event = json.loads(line)
        if event["event"] == "progress":
            self._display.progress(**event["data"])
        elif event["event"] == "metrics" and self._on_metrics:
            self._on_metrics(event["data"])

    def _take_message(self, line: str) -> None:
        if self._failure or line.startswith("error: "):
            self._failure.append(self._renamed(line))
        else:
            self._display.message(self._renamed(line))

    def _renamed(self, line: str) -> str:
        for path, name in self._names.items():
            line = line.replace(path, name)
        return line

    def _raise_if_failed(self, status: int) -> None:
        message = "\n".join(self._failure).removeprefix("error: ")
        if status == BAD_INPUT:
            raise InputError(message)
        if status == -signal.SIGKILL:
            raise Error(
                "the worker was killed, so the machine may be out of memory; set max_memory to what it can give"
            )
        if status != 0:
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise Error(message or f"the worker ended early ({cause})")


def run_command(
    words: Sequence[str],
    names: Mapping[str, str] | None = None,
    on_metrics: OnMetrics | None = None,
    variables: Mapping[str, str] | None = None,
) -> str:
    """Returns the last line that the command prints. `names` says what to call files that the caller didn't name."""
    worker = Worker(words, names or {}, on_metrics, variables or {})
    worker.finish()
    return worker.last_line
