"""Shows the program's messages and its progress, in a notebook, on a terminal or in a log."""

import html
import shutil
import sys
import time
from typing import Any

BAR_WIDTH = 20
SECONDS_BETWEEN_LINES = 10


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Display:
    def __init__(self) -> None:
        self._is_notebook = _is_notebook()
        self._bars: dict[str, Any] = {}  # A notebook's outputs, by their labels.
        self._is_bar_showing = False
        self._last_line = -float("inf")

    def message(self, text: str) -> None:
        # A notebook paints standard error red, which only a warning deserves.
        stream = sys.stdout if self._is_notebook and not text.startswith("warning: ") else sys.stderr
        print("\r\033[K" * self._is_bar_showing + text, file=stream, flush=True)
        self._is_bar_showing = False

    def progress(self, label: str, done: int, total: int, text: str) -> None:
        if self._is_notebook:
            from IPython.display import display

            bar = f'{html.escape(label)} <progress value="{done}" max="{total}"></progress> {html.escape(text)}'
            output = {"text/html": bar, "text/plain": f"{label} {text}"}
            if label in self._bars:
                self._bars[label].update(output, raw=True)
            else:
                self._bars[label] = display(output, raw=True, display_id=True)
        elif sys.stderr.isatty():
            line = f"{label} [{'=' * (BAR_WIDTH * done // max(total, 1)):<{BAR_WIDTH}}] {text}"
            line = line[: shutil.get_terminal_size().columns - 1]  # A wrapped line can't be redrawn.
            self._is_bar_showing = done < total
            print(f"\r\033[K{line}", end="" if self._is_bar_showing else "\n", file=sys.stderr, flush=True)
        elif done >= total or time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.message(f"{label} {text}")
