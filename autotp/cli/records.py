"""Read a data file as lines of text or as records. It may be compressed."""

from __future__ import annotations

import contextlib
import csv
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec

from autotp.core.errors import UsageError, first_line

MAX_LINE = 16 * 2**20  # characters
Record = dict[str, Any]
_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".parquet")


def _suffixes(path: Path) -> tuple[str, str]:
    """The suffix of the format, and that of the compression if there is one."""
    name = Path(path.name.lower())
    return (Path(name.stem).suffix, name.suffix) if name.suffix in _COMPRESSED else (name.suffix, "")


def has_records(path: Path) -> bool:
    return _suffixes(path)[0] in _JSON + _TABLES


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number."""
    with _naming(path), _plainly_named(path) as link:
        compression = _COMPRESSED.get(_suffixes(path)[1])
        with fsspec.open(link, "rt", compression, encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise UsageError(f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters")
                if "\0" in line:
                    raise UnicodeError
                yield number, line


def records(path: Path) -> Iterator[tuple[str, Record]]:
    """Each record with its place, such as ``line 3``."""
    kind, _ = _suffixes(path)
    if kind == ".parquet":
        return _from_datasets(path, "from_parquet")
    first = next((line.strip() for _, line in lines(path) if not line.isspace()), "")
    if first and kind in _TABLES:
        return _from_datasets(path, "from_csv", **_csv_options(first))
    if first.startswith("[") and kind == ".json":
        return _from_datasets(path, "from_json")
    return _json_lines(path)


def _csv_options(header: str) -> dict[str, Any]:
    """Spreadsheets also write semicolons. Every cell stays text, also ``NA`` and ``007``."""
    import datasets  # it takes a second, and plain text does without it

    separator = max(",;\t", key=header.count)
    names = next(csv.reader([header], delimiter=separator))
    features = datasets.Features({name: datasets.Value("string") for name in names})
    return {
        "sep": separator,
        "features": features,
        "encoding": "utf-8-sig",
        "na_filter": False,
        "names": names,
        "header": 0,
    }


def _from_datasets(path: Path, reader: str, **options: Any) -> Iterator[tuple[str, Record]]:
    import datasets

    with _naming(path), _plainly_named(path) as link:
        for number, record in enumerate(getattr(datasets.IterableDataset, reader)(link, **options), 1):
            yield f"record {number}", record


def _json_lines(path: Path) -> Iterator[tuple[str, Record]]:
    """datasets would name no line in an error, take text that looks like a date for one, and refuse joined files."""
    for number, line in lines(path):
        if line.isspace():
            continue
        try:
            record = json.loads(line.removeprefix("\ufeff"))  # files that were joined keep their marks
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "nested too deeply")
            raise UsageError(f"{path}, line {number}: not one JSON object on a line ({problem})") from error
        if not isinstance(record, dict):
            raise UsageError(f"{path}, line {number}: expected one JSON object, found {type(record).__name__}")
        yield f"line {number}", record


@contextlib.contextmanager
def _plainly_named(path: Path) -> Iterator[str]:
    """A link to the file. The libraries would read ``[``, ``*`` or ``::`` in its name as a pattern or an address."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "data" + "".join(_suffixes(path) if has_records(path) else ()))
        link.symlink_to(path.resolve(strict=True))
        yield str(link)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except UnicodeError as error:
        raise UsageError(f"the data file {path} is not UTF-8 text. Save it as UTF-8") from error
    except Exception as error:  # each format's parser has errors of its own
        problem = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"cannot read the data file {path}: {problem}") from error
