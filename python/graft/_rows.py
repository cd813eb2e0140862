"""Writes rows that are in memory to a file, which the program then reads as it reads any other."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from graft._errors import InputError


def _is_a(value: object, module: str, name: str) -> bool:
    """Imports nothing, since a value of that type can exist only if its module is already loaded."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def names_files(data: object) -> bool:
    paths = data if isinstance(data, list | tuple) and data else [data]
    return data is None or all(isinstance(path, str | os.PathLike) for path in paths)


def _plain(value: Any) -> Any:
    """Returns a value that JSON can hold. pandas and numpy mark a missing value with NaN, NaT or NA."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value):
        return None
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return str(value) if _is_a(value, "decimal", "Decimal") or _is_a(value, "uuid", "UUID") else value


def _json_lines(keyword: str, rows: Iterable[Any]) -> Iterator[bytes]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise InputError(f"{keyword}:{number}: is a {type(row).__name__}, but each row must be a dict")
        try:
            yield json.dumps(_plain(row), ensure_ascii=False, allow_nan=False).encode() + b"\n"
        except (TypeError, ValueError) as error:
            raise InputError(f"{keyword}:{number}: {error}; make that value text, or leave its column out") from None


def _write(keyword: str, data: Any, file: Path) -> str:
    """Returns the ending that suits the format that it wrote."""
    if _is_a(data, "datasets", "Dataset"):
        data = data.with_format("arrow")[:]  # This applies a shuffle or a selection, and keeps the features.
    if _is_a(data, "pyarrow", "Table"):
        import pyarrow.parquet

        pyarrow.parquet.write_table(data, file)
        return ".parquet"
    if _is_a(data, "pandas", "DataFrame"):
        if not data.columns.is_unique:
            raise InputError(f"{keyword}: two columns have the same name; rename one")
        data = data.to_dict("records")
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        split = "; choose one of its splits" if _is_a(data, "datasets", "DatasetDict") else ""
        raise InputError(
            f"{keyword}: is a {type(data).__name__}, but must be paths, a list of dicts, a datasets.Dataset, "
            f"a pandas frame or an Arrow table{split}"
        )
    with file.open("wb") as stream:
        stream.writelines(_json_lines(keyword, data))
    return ".jsonl"


def save_rows(keyword: str, data: Any, folder: Path) -> Path:
    """The file is named by its content, so it never replaces the rows of another start of the run."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".graft-") as scratch:
        file = Path(scratch, "rows")
        ending = _write(keyword, data, file)
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            for piece in iter(lambda: stream.read(1 << 20), b""):
                digest.update(piece)
        return file.replace(folder / f"{keyword}-{digest.hexdigest()[:16]}{ending}")
