"""Read a data file as records, by its suffix."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from autotp.core.errors import UsageError

from . import json_files, tables
from .fields import Record, with_plain_names
from .reading import format_of

_JSON_LINES = functools.partial(json_files.values, is_lines=True)
_READERS: dict[str, Callable[[Path], Iterator[tuple[str, Any]]]] = {
    ".jsonl": _JSON_LINES,
    ".ndjson": _JSON_LINES,
    ".json": functools.partial(json_files.values, is_lines=False),
    ".csv": functools.partial(tables.text_rows, usual_separator=","),
    ".tsv": functools.partial(tables.text_rows, usual_separator="\t"),
    ".parquet": tables.parquet_rows,
}


def has_records(path: Path) -> bool:
    return format_of(path) in _READERS


def has_header(path: Path) -> bool:
    return format_of(path) in (".csv", ".tsv")


def records(path: Path) -> Iterator[tuple[str, Record]]:
    """Each record with its place, such as ``line 3``. Its fields have their names in lower case."""
    for place, value in _READERS.get(format_of(path), _JSON_LINES)(path):
        try:
            if not isinstance(value, dict):
                raise ValueError(f"expected one JSON object, found {type(value).__name__}")
            record = with_plain_names(value)
        except ValueError as error:
            raise UsageError(f"{path}, {place}: {error}") from error
        yield place, record
