"""Read the rows of CSV, TSV and Parquet files."""

from __future__ import annotations

import contextlib
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet

from autotp.core.errors import UsageError

from .fields import KNOWN_NAMES
from .reading import MAX_LINE, lines, open_bytes, too_long

_MAX_HEADER = 2**16  # characters
_PARQUET_ROWS = 16  # that are in memory at once
_MOST_BYTES = 4  # of a character in UTF-8
HEADER_ADVICE = "The first row must name the columns, with no title above it"


def text_rows(path: Path, usual_separator: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Every cell stays text, also ``NA`` and ``007``. Empty rows are passed over."""
    rows = ((place, row) for place, row in _rows(path, usual_separator) if "".join(row).strip())
    _, header = next(rows, ("", []))
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise UsageError(f"{path}: two columns have the same name. {HEADER_ADVICE}")
    is_named = not KNOWN_NAMES.isdisjoint(map(str.lower, names))
    for number, (place, row) in enumerate(rows):
        if len(row) != len(names):
            advice = "Put cells that hold the separator in quotes" + ("" if is_named else f". {HEADER_ADVICE}")
            raise UsageError(f"{path}, {place}: it has {len(row)} cells, and the header has {len(names)}. {advice}")
        is_real_header = number < 5 and not is_named and {cell.strip().lower() for cell in row if cell} <= KNOWN_NAMES
        if is_real_header or [row[0].removeprefix("\ufeff"), *row[1:]] == header:
            raise UsageError(f"{path}, {place}: this looks like a header. {HEADER_ADVICE}, and no later row")
        yield place, dict(zip(names, row, strict=True))


def _rows(path: Path, separator: str) -> Iterator[tuple[str, list[str]]]:
    start = length = 0  # of the row that is being read

    def limited_lines() -> Iterator[str]:
        nonlocal start, length
        for number, line in lines(path):
            start, length = start or number, length + len(line)
            if length > MAX_LINE:
                raise too_long(path, f"line {start}")
            yield line

    header = next(itertools.filterfalse(str.isspace, (line for _, line in lines(path))), "")
    if len(header) > _MAX_HEADER:
        raise UsageError(f"{path}: its header has over {_MAX_HEADER:,} characters. {HEADER_ADVICE}")
    if separator not in header:  # in many languages, spreadsheets write semicolons
        with contextlib.suppress(csv.Error):  # there is one column
            separator = csv.Sniffer().sniff(header.replace('"', "").replace("'", ""), ",;\t").delimiter
    is_spaced = f"{separator} " in header  # as people type a table. Otherwise a cell's first space is its own
    csv.field_size_limit(MAX_LINE)
    try:
        for row in csv.reader(limited_lines(), delimiter=separator, skipinitialspace=is_spaced, strict=True):
            yield f"line {start}", row
            start = length = 0
    except csv.Error as error:
        advice = "A cell that begins with a quote must end with one, and have each quote in it twice"
        raise UsageError(f"{path}, line {start}: {error}. {advice}") from error


def parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with open_bytes(path) as file:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        first = 1
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > _MOST_BYTES * MAX_LINE * max(group.num_rows, 1):
                raise too_long(path, f"a record from {first} to {first + group.num_rows - 1}")
            first += group.num_rows
        batches = table.iter_batches(_PARQUET_ROWS, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            if _characters(row) > MAX_LINE:
                raise too_long(path, f"record {number}")
            yield f"record {number}", {name: _without_nulls(value) for name, value in row.items()}


def _characters(value: Any) -> int:
    if isinstance(value, (dict, list)):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, (str, bytes)) else 1


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the members that any object in its column has."""
    if isinstance(value, dict):
        return {name: _without_nulls(member) for name, member in value.items() if member is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
