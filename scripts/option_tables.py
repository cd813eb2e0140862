"""Prints docs/options.md, made from the --help of the programs in a folder. `make docs` runs this.

Usage: option_tables.py build/bin
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

INTRODUCTION = """\
# Options

<!-- `make docs` generates this page from --help. To change it, edit the option's declaration in src/. -->

This page lists every option of every command, as `--help` prints it. An option that several commands share is described
under the first of them.

- Each flag of `graft` is also a key of the YAML file that `--config FILE` names: `--batch-size 4` is `batch_size: 4`.
  [Training](training.md#options-and-config-files) says which wins when both are given. That key is also the keyword in
  [Python](python.md).
- `...` means that the option takes several values, as in `--data a.jsonl b.jsonl`.
- A `SIZE` is a number of bytes, or has a unit, as in `2.5GiB` or `800MB`.
"""

Option = tuple[str, str]  # Its flags with their placeholder, and its description.


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def help_pages(program: Path, *command: str) -> Iterator[tuple[str, str]]:
    """Yields the name and the help of each command, and goes into commands that have actions, such as `job`."""
    text = output_of(program, *command, "--help")
    if re.match(r"Usage: .* (COMMAND|ACTION) \[", text):
        for name in re.findall(r"^  (\w+)  ", text, re.MULTILINE):
            yield from help_pages(program, *command, name)
    else:
        yield " ".join([program.name, *command]), text


def options_of(programs: Path, command: str) -> list[Option]:
    options = []
    for option in json.loads(output_of(programs / "graft", *command.split()[1:], "--describe"))["options"]:
        flags = ", ".join(f"--{name}" for name in [option["name"], *option["aliases"]])
        value = "" if option["type"] == "switch" else option["placeholder"] + " ..." * (option["type"] == "list")
        options.append((f"{flags} {value}".strip(), option["help"]))
    return options


def as_markdown(prose: str) -> str:
    """Sets flags, variables, addresses and quoted Jinja or JSON as code, where Markdown leaves them alone."""
    return re.sub(r"'\{.*\}'|--[a-z][\w-]*|\$[A-Z_]+|~/[\w./]+|\S*://\S*[^\s,;]", r"`\g<0>`", prose)


def link_to(command: str) -> str:
    return f"[`{command}`](#{command.replace(' ', '-')})"


def option_table(command: str, options: list[Option], described_under: dict[Option, str]) -> str:
    """Gives a row to each new option, and then one row to all those that an earlier command's table describes."""
    rows = []
    shared: dict[str, list[str]] = {}
    for option in options:
        flags, description = option
        first_command = described_under.setdefault(option, command)
        if first_command == command:
            rows.append([f"`{flags}`", as_markdown(description)])
        else:
            shared.setdefault(first_command, []).extend(f"`{flag}`" for flag in re.findall(r"--[\w-]+", flags))
    rows += [[", ".join(flags), f"As in {link_to(first_command)}"] for first_command, flags in shared.items()]
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join(["| Option | Meaning |", "|---|---|", *lines])


def section(programs: Path, command: str, text: str, described_under: dict[Option, str]) -> str:
    body, example = text.rsplit("Example: ", 1)
    if body.startswith("Usage: "):  # `tune` has torchtune's arguments, and lists them in its usage line.
        usage, summary = body.removeprefix("Usage: ").split("\n", 1)
        details = f"Usage: `{usage.strip()}`"
    else:
        summary = body.split(f"{command} [OPTIONS]")[0]
        details = option_table(command, options_of(programs, command), described_under)
    return f"## `{command}`\n\n{as_markdown(summary.strip())}\n\n```sh\n{example.strip()}\n```\n\n{details}\n"


def options_page(programs: Path) -> str:
    pages = dict([*help_pages(programs / "graft"), *help_pages(programs / "tune")])
    contents = ",\n".join(map(link_to, pages))
    described_under: dict[Option, str] = {}
    sections = [section(programs, command, text, described_under) for command, text in pages.items()]
    return "\n".join([INTRODUCTION, f"Commands: {contents}.\n", *sections])


if __name__ == "__main__":
    print(options_page(Path(sys.argv[1])), end="")
