"""Checks the rules that docs/architecture.md gives for the folders of src/. `make lint` runs this.

Usage: check_layers.py [FOLDER]      (default: src/)
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A file may include headers of its own layer, and of the layers before it. A subfolder that isn't listed belongs to
# its parent's layer.
LAYERS = (
    "base",
    "options",
    "kernels",
    "text",
    "hub",
    "data",
    "jobs",
    "report",
    "parallel",
    "ops",
    "formats",
    "model",
    "train",
    "export",
    "infer",
    "server",
    "workflows",
    "frontends",
    "cli",
)
SOURCE_SUFFIXES = (".h", ".cpp", ".cu", ".cuh")
INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')

# The process belongs to the program, so only this layer may catch its signals or end it.
PROGRAM_LAYER = "cli"
FREE_FUNCTION = r"(?<![\w.>:])(?:std::|::)?"
INSTALLS_HANDLER = re.compile(FREE_FUNCTION + r"(?:sigaction\(|signal\([^,()]+,(?!\s*SIG_(?:DFL|IGN)\)))")
ENDS_PROCESS = re.compile(FREE_FUNCTION + r"(?:exit|_exit|_Exit|quick_exit|abort|terminate)\(")
# These end only a child that they have forked, which must never return into its parent's code.
FORKING_FILES = ("base/process.cpp", "jobs/local/supervisor.cpp")
STRING_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\])*"|//.*')


def layer_of(path: str) -> str | None:
    return max((layer for layer in LAYERS if path.startswith(layer + "/")), key=len, default=None)


def violations_in(file: Path, root: Path) -> Iterator[str]:
    name = file.relative_to(root).as_posix()
    layer = layer_of(name)
    if layer is None:
        yield f"{name}: is in no layer; add its folder to LAYERS in {Path(__file__).name}"
        return
    for number, line in enumerate(file.read_text().splitlines(), start=1):
        if include := INCLUDE.match(line):
            # The compiler looks beside the file first, and then in src/.
            beside = (file.parent / include[1]).resolve()
            header = beside.relative_to(root).as_posix() if beside.is_file() else include[1]
            included_layer = layer_of(header)
            if included_layer and LAYERS.index(included_layer) > LAYERS.index(layer):
                yield f"{name}:{number}: {layer}/ must not depend on {included_layer}/"
        if layer == PROGRAM_LAYER:
            continue
        code = STRING_OR_COMMENT.sub("", line)
        if INSTALLS_HANDLER.search(code):
            yield f"{name}:{number}: only {PROGRAM_LAYER}/ may install a signal handler"
        if ENDS_PROCESS.search(code) and name not in FORKING_FILES:
            yield f"{name}:{number}: only {PROGRAM_LAYER}/ may end the process"


def main() -> int:
    root = (Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "src").resolve()
    files = sorted(file for file in root.rglob("*") if file.suffix in SOURCE_SUFFIXES)
    violations = [violation for file in files for violation in violations_in(file, root)]
    for violation in violations:
        print(violation, file=sys.stderr)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
