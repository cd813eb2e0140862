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
    "net",
    "options",
    "kernels",
    "text",
    "hub",
    "data",
    "jobs",
    "report",
    "tracking",
    "parallel",
    "ops",
    "formats",
    "model",
    "model/layers",
    "model/mixers",
    "model/families",
    "model/sharded",
    "model/adapters",
    "model/weights",
    "model/schedule",
    "train",
    "export",
    "import",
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


# Messages below the program's layer name options with spell() (base/spelling.h), so that each program can write them
# in its own way. A whole command to type into a shell is right for every program, so its flags may be written out.
FLAG = re.compile(r"(?<![\w}-])--(?:[A-Za-z][\w-]*|\{)")
WHOLE_COMMAND = re.compile(r"\b(?:graft|tune) [a-z]+(?: (?:--[\w-]+|[A-Z.]+|(?<=[a-z] )[\w.]+(?=`| --)))+")
TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | (?<!\w)'(?:\\.|[^'\\])+'
    | R"(?P<delimiter>\w*)\((?P<raw>.*?)\)(?P=delimiter)"
    | (?P<literals>(?:"(?:\\.|[^"\\\n])*"\s*)+)""",
    re.DOTALL | re.VERBOSE,
)
# The default spelling, and the flags in command lines that Graft builds for other programs or for a job.
ALLOWED_FLAGS = {
    "base/spelling.cpp": "--{",
    "export/gguf/adapter.cpp": "--jinja --chat-template-file --override-kv",
    "workflows/fine_tune/model_card.cpp": "--model --lora",
    "export/vllm.cpp": "--enable-lora --max-lora-rank --enable-lora-bias --lora-extra-vocab-size",
    "jobs/command.cpp": "--disable-pip-version-check --no-warn-script-location --quiet --no-python --hostfile --output",
    "jobs/submission.cpp": "--resume",
    "jobs/torchtune.cpp": "--rdzv_endpoint --config",
    "workflows/export/export.cpp": "--lora --revision --quantization --lora-modules --tokenizer --generation-config",
}


def layer_of(path: str) -> str | None:
    return max((layer for layer in LAYERS if path.startswith(layer + "/")), key=len, default=None)


def flags_in(source: str) -> Iterator[tuple[int, str]]:
    """Yields the line number and the text of each flag in a C++ source's string literals."""
    for token in TOKEN.finditer(source):
        text = token["raw"] or re.sub(r'(?<!\\)"\s*"', "", token["literals"] or "")  # Adjacent literals are one string.
        flags = FLAG.findall(WHOLE_COMMAND.sub("", text))
        if text.rstrip() == '"--"' and source.startswith("+", token.end()):
            flags.append("--")
        for flag in flags:
            yield source.count("\n", 0, token.start()) + 1, flag


def violations_in(file: Path, root: Path) -> Iterator[str]:
    name = file.relative_to(root).as_posix()
    layer = layer_of(name)
    if layer is None:
        yield f"{name}: is in no layer; add its folder to LAYERS in {Path(__file__).name}"
        return
    source = file.read_text()
    for number, flag in flags_in(source) if layer != PROGRAM_LAYER else ():
        if flag not in ALLOWED_FLAGS.get(name, "").split():
            yield f"{name}:{number}: only {PROGRAM_LAYER}/ may spell a flag, such as {flag}; use spell()"
    for number, line in enumerate(source.splitlines(), start=1):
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
