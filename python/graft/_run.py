"""A run's folder, as a Python object."""

import html
import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graft._worker import run_command


@dataclass(frozen=True)
class Run:
    """A run, which can be given wherever a path can. As a notebook cell's result, it shows its curves.

    Attributes:
        path: The run's folder. `Run(Path("runs/first"))` opens an earlier run.
        result: What `graft train --json` prints, if this object came from `train`.
    """

    path: Path
    result: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path).absolute())

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, without one that is still being written."""
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().split("\n")[:-1]]

    def report(self, output: str | Path = "report.html", samples: int = 3) -> Path:
        """Writes the page of `graft report`, with this many replies before and after training."""
        return Path(run_command(["report", f"--runs={self.path}", f"--output={output}", f"--samples={samples}"]))

    def _repr_html_(self) -> str | None:
        if not (self.path / "metrics.jsonl").exists():
            return None
        with tempfile.TemporaryDirectory() as folder:
            page = self.report(Path(folder, "report.html"), samples=0).read_text()
        style, charts = (re.findall(f"<{tag}>(.*?)</{tag}>", page, re.DOTALL)[0] for tag in ("style", "main"))
        # Nested in a class, the page's rules apply to nothing else in the notebook.
        return (
            f"<style>.graft-run {{ {style} & main {{ margin: 0; grid-template-columns: 1fr 1fr; max-width: 900px }} }}"
            f'</style><div class="graft-run"><p>{html.escape(self.path.name)}</p><main>{charts}</main></div>'
        )
