"""Starts `graft serve` and `llama-server`, and has the one HTTP client that sends load to both."""

import asyncio
import contextlib
import http.client
import io
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from contenders import GRAFT
from safetensors.numpy import load_file, save_file

Body = dict[str, Any]
COMPLETIONS = "/v1/completions"


@dataclass
class Reply:
    """A response, parsed only when it is read, since the client shares the cores with the server that it times."""

    raw: bytes
    seconds_to_first_event: float

    @cached_property
    def parsed(self) -> tuple[int, bytes]:
        source = SimpleNamespace(makefile=lambda _: io.BytesIO(self.raw))
        response = http.client.HTTPResponse(cast(socket.socket, source))
        response.begin()
        return response.status, response.read()

    @property
    def status(self) -> int:
        return self.parsed[0]

    @property
    def events(self) -> list[Body]:
        """A reply that isn't streamed is one event."""
        parts = [part.removeprefix(b"data: ") for part in self.parsed[1].split(b"\n\n")]
        return [json.loads(part) for part in parts if part.startswith(b"{")]

    @property
    def choices(self) -> list[Body]:
        return [choice for event in self.events for choice in event.get("choices", [])]


@dataclass
class Server:
    port: int
    pid: int

    async def post(self, path: str, body: Body | bytes, leave_after: float | None = None) -> Reply:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Type: application/json\r\n"
        began, first, raw = time.perf_counter(), 0.0, bytearray()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer), contextlib.suppress(TimeoutError):
            writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
            async with asyncio.timeout(leave_after):
                while part := await reader.read(1 << 16):
                    raw += part
                    if not first and b"data: " in raw:
                        first = time.perf_counter() - began
                    if raw.endswith(b"\r\n0\r\n\r\n"):
                        break
        return Reply(bytes(raw), first)

    def get(self, path: str) -> tuple[int, str]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def is_ready(self) -> bool:
        try:
            return self.get("/health")[0] == 200
        except ConnectionError:
            return False


@contextlib.contextmanager
def running(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            server = Server(port, process.pid)
            while process.poll() is None and not server.is_ready():
                time.sleep(0.05)
            if process.poll() is None:
                yield server
        finally:
            ended = process.poll() is not None
            process.kill()
            if ended:
                sys.exit(f"{' '.join(words)} ended:\n{Path(log.name).read_text(errors='replace')}")


def graft_serve(model: Path, adapters: list[Path], *flags: object) -> contextlib.AbstractContextManager[Server]:
    """Serves the base model as "base", and each adapter under its folder's name."""
    modules = [f"{folder.name}={folder}" for folder in adapters]
    return running(GRAFT, "serve", model, "--served-model-name", "base", *flags, "--lora-modules", *modules)


def make_adapters(fresh: Path, parent: Path, count: int, with_bias: bool = False) -> list[Path]:
    """Writes folders 0, 1 ... in `parent`, each shaped like `fresh`, with random weights large enough to change
    replies."""
    start = load_file(fresh / "adapter_model.safetensors")
    config = json.loads((fresh / "adapter_config.json").read_text()) | {"lora_bias": with_bias}
    folders = [parent / str(index) for index in range(count)]
    for index, folder in enumerate(folders):
        rng = np.random.default_rng(index)
        tensors = {name: (rng.random(start[name].shape, np.float32) - 0.5) * 0.15 for name in sorted(start)}
        if with_bias:
            ups = {name: tensor for name, tensor in tensors.items() if name.endswith("lora_B.weight")}
            tensors |= {name.removesuffix("weight") + "bias": tensor[:, 0] * 0.1 for name, tensor in ups.items()}
        shutil.copytree(fresh, folder, ignore=shutil.ignore_patterns("adapter_*", "checkpoint-*"))
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return folders
