"""Turns keywords into a command's flags. The program checks them, so that both interfaces have one set of rules."""

import json
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from graft._errors import InputError

Text: TypeAlias = str | os.PathLike[str]


def _word(keyword: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple | set | Mapping):
        raise InputError(f"{keyword}: takes one value, not a {type(value).__name__}")
    word = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if keyword in ("output", "config"):  # No shell has expanded these.
        word = os.path.expanduser(word)
    if not word or "\0" in word:
        raise InputError(f"{keyword}: the value is empty, or holds a NUL character")
    return word


def _words(keyword: str, value: Any, form: str) -> list[str]:
    if isinstance(value, Mapping) and form == "json":
        return [json.dumps(value)]
    if isinstance(value, Mapping) and form.endswith("pairs"):
        value = [f"{key}={_word(keyword, item)}" for key, item in value.items()]
    if isinstance(value, list | tuple | range) and form not in ("", "json"):
        words = [_word(keyword, item) for item in value]
        return words if form.startswith("several") or not words else [",".join(words)]
    return [_word(keyword, value)]


def flags_of(keywords: Mapping[str, Any], forms: Mapping[str, str]) -> list[str]:
    """`forms` has each known keyword, and says how a list or a dict is written for it. None leaves an option unset."""
    flags = []
    for keyword, value in keywords.items():
        flag = "--" + keyword.replace("_", "-")
        if keyword not in forms:
            if keyword in ("help", "json", "describe", "completions", "prompt"):
                raise InputError(f"{keyword} is not a keyword of this function")
            flags.append(f"{flag}=0")  # The program refuses it, and names the nearest option.
        elif value is not None:
            flags += [f"{flag}={word}" for word in _words(keyword, value, forms[keyword])]
    return flags
