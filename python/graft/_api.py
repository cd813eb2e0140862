"""The functions of the Python API. Each runs the command of the same name, so both give the same bits."""

from __future__ import annotations

import contextlib
import inspect
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from graft._arguments import Text, flags_of
from graft._errors import InputError
from graft._keywords import FORMS, EvalOptions, ExportOptions, GenerateOptions, TrainOptions
from graft._rewards import serving
from graft._rows import names_files, save_rows
from graft._run import Run
from graft._worker import OnMetrics, run_command

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Paths or addresses, a list of dicts, a datasets.Dataset, a pandas frame or an Arrow table.
Data = Any
Chat = Sequence[Mapping[str, Any]]


@contextlib.contextmanager
def _kept_in_run(run: Path) -> Iterator[Path]:
    """Gives the folder for a run's rows. Afterwards it removes what is new there, unless the run refers to it."""
    folder = run.absolute() / "rows"
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output {run}: can't be created: {error.strerror}") from None
    earlier = set(folder.iterdir())
    try:
        yield folder
    finally:
        settings = (run / "run.yaml").read_text(errors="replace") if (run / "run.yaml").is_file() else ""
        for file in set(folder.iterdir()) - earlier:
            if file.name not in settings:
                file.unlink()
        with contextlib.suppress(OSError):
            for each in made:
                each.rmdir()


def _call(
    command: str, options: Mapping[str, Any], run: Path | None = None, on_metrics: OnMetrics | None = None
) -> dict[str, Any]:
    """Rows that are in memory go into the run's folder if there is one, and otherwise into a temporary file."""
    in_memory = [keyword for keyword in ("data", "eval_data") if not names_files(options.get(keyword))]
    with (
        _kept_in_run(run) if run and in_memory else tempfile.TemporaryDirectory() as folder,
        serving(options.get("reward")) as (reward, variables),
    ):
        files = {keyword: save_rows(keyword, options[keyword], Path(folder)) for keyword in in_memory}
        words = [
            command,
            *flags_of({**options, **files, **({"reward": reward} if variables else {})}, FORMS[command]),
            "--json",
        ]
        result: dict[str, Any] = json.loads(
            run_command(words, {str(file): key for key, file in files.items()}, on_metrics, variables)
        )
        return result


def train(
    *,
    data: Data = None,
    eval_data: Data = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    **options: Unpack[TrainOptions],
) -> Run:
    """Fine-tunes a model. An interrupt saves a checkpoint, from which `resume=True` continues.

    `reward` also takes functions with TRL's signature, which are called on a thread of this process.

    Args:
        data: Paths or addresses, a list of dicts, a datasets.Dataset, a pandas frame or an Arrow table. Rows that are
            in memory are kept in the run's `rows/`, and are never exported.
        eval_data: Validation rows, in any of those forms.
        on_step: It is called with each line of metrics.jsonl as a dict. An exception from it stops the run as an
            interrupt does.
    """
    output = None if options.get("dry_run") else options.get("output")
    if not output and not options.get("dry_run") and not (names_files(data) and names_files(eval_data)):
        raise InputError("--output is required: the folder for the run's files")
    result = _call(
        "train",
        {"data": data, "eval_data": eval_data, **options},
        Path(output).expanduser() if output else None,
        on_step,
    )
    return Run(Path(result.get("output") or options.get("output") or ""), result)


def evaluate(*, data: Data = None, **options: Unpack[EvalOptions]) -> dict[str, Any]:
    """Scores a model beside its base, and returns what `graft eval --json` prints.

    Args:
        data: The rows, in any form that `train` takes. The default is the run's own validation rows.
    """
    return _call("eval", {"data": data, **options})


@overload
def generate(*, prompts: str, **options: Unpack[GenerateOptions]) -> str: ...
@overload
def generate(
    *, prompts: list[str] | Sequence[Chat] | None = None, data: Data = None, **options: Unpack[GenerateOptions]
) -> list[str]: ...
def generate(*, prompts: Any = None, data: Data = None, **options: Unpack[GenerateOptions]) -> str | list[str]:
    """Answers prompts or rows in batches, and returns the replies in order.

    Args:
        prompts: A list of questions, or of chats as lists of messages. A single string gives a single reply.
        data: Rows to answer instead, in any form that `train` takes.
    """
    if (prompts is None) == (data is None):
        raise InputError("give either prompts or data")
    if isinstance(prompts, str):
        return generate(prompts=[prompts], **options)[0]
    if prompts is not None:
        data = [
            {"messages": [{"role": "user", "content": each}] if isinstance(each, str) else each} for each in prompts
        ]
        if not data:
            return []
    with tempfile.TemporaryDirectory() as folder:
        output = options.get("output") or Path(folder, "replies.jsonl")
        replies: list[str] = _call("generate", {"data": data, **options, "output": output})["predictions"]
        return replies


def export(adapter: Text | None = None, *, data: Data = None, **options: Unpack[ExportOptions]) -> dict[str, Any]:
    """Converts a run for transformers, vLLM, llama.cpp or Ollama, and returns what `graft export --json` prints.

    Args:
        adapter: A run, a checkpoint or any PEFT LoRA adapter.
        data: Rows to measure the export's loss on. The default is the run's own.
    """
    return _call("export", {"adapter": adapter, "data": data, **options})


def _spell_out(function: Callable[..., Any], options: Any) -> None:
    """Lists the keywords in the function's signature and its docstring, where help() and Tab completion look."""
    signature = inspect.signature(function)
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in options.__annotations__
    ]
    vars(function)["__signature__"] = signature.replace(
        parameters=[*list(signature.parameters.values())[:-1], *keywords]
    )
    function.__doc__ = "\n\n".join(inspect.cleandoc(each.__doc__ or "") for each in (function, options))


_spell_out(train, TrainOptions)
_spell_out(evaluate, EvalOptions)
_spell_out(generate, GenerateOptions)
_spell_out(export, ExportOptions)
