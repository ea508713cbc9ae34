"""Open a data file, which may be compressed, and read its lines."""

from __future__ import annotations

import contextlib
import io
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import fsspec

from autotp.core.errors import UsageError, first_line

MAX_LINE = 16 * 2**20  # characters, of a line or a record
_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}


def format_of(path: Path) -> str:
    """The suffix before that of a compression."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Any error while it is open names the file."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UsageError(f"the data file {path} is a folder or a pipe. Name one file, which can be read again")
        compression = _COMPRESSED.get(path.suffix.lower())
        with fsspec.filesystem("file").open(str(path.absolute()), compression=compression) as file:
            yield file
    except UsageError:
        raise
    except UnicodeError as error:
        raise UsageError(f"the data file {path} is not UTF-8 text. Save it as UTF-8") from error
    except Exception as error:  # each format's parser has errors of its own
        problem = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"cannot read the data file {path}: {problem}") from error


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding="utf-8-sig")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise too_long(path, f"line {number}")
            if "\0" in line:
                raise UnicodeError
            yield number, line


def too_long(path: Path, place: str) -> UsageError:
    return UsageError(f"{path}, {place}: longer than the limit of {MAX_LINE:,} characters")
