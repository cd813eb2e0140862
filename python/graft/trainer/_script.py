"""Turns a function and its arguments into a self-contained script."""

import ast
import inspect
import symtable
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def _outside_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in scope.get_children():
        yield from _outside_names(child)


def _literal(arguments: Mapping[str, Any]) -> str:
    for name, value in arguments.items():
        try:
            survives = ast.literal_eval(repr(value)) == value
        except (ValueError, SyntaxError):
            survives = False
        if not survives:
            raise ValueError(
                f"func_args[{name!r}] is a {type(value).__name__} that can't be written as a literal; "
                "use text, finite numbers, booleans, None, and lists and dictionaries of those"
            )
    return repr(dict(arguments))


def script_of(func: Callable[..., Any], arguments: Mapping[str, Any] | None) -> str:
    if not inspect.isfunction(func) or func.__name__ == "<lambda>" or inspect.iscoroutinefunction(func):
        raise ValueError(f"{func!r} can't be sent to a job; give a function that is written with `def`")
    name = func.__name__
    try:
        source = inspect.getsource(func)
    except OSError:
        raise ValueError(f"the source of {name} can't be found; define it in a file or a notebook") from None
    if source[0].isspace():  # Taking the indentation off would change strings of several lines.
        source = f"if True:\n{source}"

    left_behind = {each for each in func.__globals__ if not each.startswith("__")} | set(func.__code__.co_freevars)
    missing = set(_outside_names(symtable.symtable(source, name, "exec"))) & left_behind - {name}
    if missing:
        raise ValueError(
            f"{name} uses {', '.join(sorted(missing))} from outside itself, but only its own source is sent; "
            "import or define them inside it, or pass them in func_args"
        )
    try:
        inspect.signature(func).bind(**arguments or {})
    except TypeError as error:
        raise ValueError(f"func_args don't fit {name}: {error}") from None
    return f'{source}\n\nif __name__ == "__main__":\n    {name}(**{_literal(arguments or {})})\n'
