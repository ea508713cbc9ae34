"""File operations whose errors name the file, and whose results outlast a crash."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from autotp.core.errors import UsageError, first_line


@contextlib.contextmanager
def blaming(verb: str, path: Path) -> Iterator[None]:
    """Turn any error, from the system or from a file that is not what it should be, into one that names the path."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {first_line(error)}"
        raise UsageError(f"cannot {verb} {path}: {cause}") from error


def draft_of(path: Path) -> Path:
    """Where a file is written before it is renamed to ``path``."""
    return path.with_name(f".{path.name}.partial")


def replace(path: Path, text: str) -> None:
    """Write a small file so that, whenever the machine stops, it has either its old or its new text."""
    draft = draft_of(path)
    with blaming("write", path):
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
        flush_folder(path.parent)


def flush_folder(folder: Path) -> None:
    """Put the folder's list of names on the disk. Flushing a file does not do that."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
