"""Lets a run call reward functions of the caller's own process, such as those of a notebook."""

import contextlib
import re
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graft._reward_server import Function, serve


@contextlib.contextmanager
def serving(reward: Any) -> Iterator[tuple[Any, dict[str, str]]]:
    """Gives the `reward` option with a name in place of each function, and the variables that the worker needs."""
    given = list(reward) if isinstance(reward, list | tuple) else [reward]
    functions: dict[str, Function] = {}
    for index, each in enumerate(given):
        if callable(each):
            name = re.sub(r"\W", "", getattr(getattr(each, "func", each), "__name__", type(each).__name__))
            name += f"_{index + 1}" if name in functions else ""
            functions[name], given[index] = each, f"python:{name}"
    if not functions:
        yield reward, {}
        return

    def accept() -> None:
        with contextlib.suppress(OSError):  # The run has ended.
            serve(listener.accept()[0], functions.get)

    # Only this user can enter the folder. A socket's path is limited to about 100 bytes, which TMPDIR may exceed.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        address = str(Path(folder, "rewards"))
        listener.bind(address)
        listener.listen()
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield given, {"GRAFT_REWARD_SOCKET": address}
        finally:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
