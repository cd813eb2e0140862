"""Prints python/graft/_keywords.py, made from the program's option tables. `make docs` runs this.

Usage: python_keywords.py build/bin/graft
"""

import json
import subprocess
import sys
import textwrap
from typing import Any

INTRODUCTION = '''\
"""The keywords of the Python API. `make docs` generates this file from the options' declarations in src/."""

# fmt: off
# ruff: noqa: E501
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from graft._arguments import Text
'''
# The functions set these themselves, or have parameters of their own for them.
OWN_PARAMETERS = {
    "train": ["json", "data", "eval-data"],
    "eval": ["json", "data"],
    "generate": ["json", "data", "prompt"],
    "export": ["json", "data", "adapter"],
}
TYPES = {"switch": "bool", "integer": "int", "number": "float", "text": "Text", "list": "Text"}
# What an option also takes, if a list or a dict can be written for it.
FORM_TYPES = {"several": "Sequence[Text | float]", "commas": "Sequence[str | int]", "pairs": "Mapping[str, str]"}
FORM_TYPES |= {"several pairs": "Sequence[str] | Mapping[str, float]", "json": "Mapping[str, Any]"}
CONFIG = {"name": "config", "type": "text", "choices": [], "placeholder": "FILE", "help": "A YAML file of options"}

Option = dict[str, Any]


def form_of(option: Option) -> str:
    placeholder = option["placeholder"]
    if option["type"] == "list":
        return "several pairs" if "=" in placeholder else "several"
    return {"MAP": "pairs", "JSON": "json"}.get(placeholder, "commas" if "," in placeholder else "")


def type_of(option: Option) -> str:
    if option["name"] == "reward":
        return "Text | Callable[..., Any] | Sequence[Text | Callable[..., Any]]"
    if option["choices"]:
        choice = f"Literal{json.dumps(option['choices'])}"
        return f"{choice} | Sequence[{choice}]" if option["type"] == "list" else choice
    return " | ".join(filter(None, [TYPES[option["type"]], FORM_TYPES.get(form_of(option))]))


def key_of(option: Option) -> str:
    return str(option["name"]).replace("-", "_")


def keywords_class(command: str, options: list[Option]) -> str:
    lines = [f"class {command.title()}Options(TypedDict, total=False):", '    """', "    Keyword Args:"]
    options = [option for option in options if option["name"] not in OWN_PARAMETERS[command]]
    for option in options:
        lines += textwrap.wrap(
            f"{key_of(option)}: {option['help']}", 116, initial_indent=" " * 8, subsequent_indent=" " * 12
        )
    lines += ['    """', "", *(f"    {key_of(option)}: {type_of(option)} | None" for option in options)]
    return "\n".join(lines) + "\n"


def keywords_module(program: str) -> str:
    tables = {
        command: [*json.loads(subprocess.check_output([program, command, "--describe"]))["options"], CONFIG]
        for command in OWN_PARAMETERS
    }
    forms = "# Each command's keywords, and how a list or a dict is written for each.\nFORMS = {\n"
    for command, options in tables.items():
        known = {key_of(option): form_of(option) for option in options if option["name"] not in ("json", "prompt")}
        forms += f'    "{command}": {json.dumps(known)},\n'
    return "\n".join([INTRODUCTION, forms + "}\n", *("\n" + keywords_class(*table) for table in tables.items())])


if __name__ == "__main__":
    print(keywords_module(sys.argv[1]), end="")
