"""File operations whose errors name the file, and whose results outlast a crash."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from autotp.core.errors import UsageError, first_line
from autotp.core.ranks.board import patience

Result = TypeVar("Result")
# How the mounts of object stores refuse what they cannot do.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EACCES, errno.EINVAL, errno.EXDEV)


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
    """Write a small file so that, whenever the machine stops, it or its draft has either the old or the new text."""
    draft = draft_of(path)
    with blaming("write", path):
        draft.unlink(missing_ok=True)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        move(draft, path)
        flush_folder(path.parent)


def move(draft: Path, path: Path) -> None:
    """Rename a file. An object store cannot, so there it is copied, and the draft stays until the copy is whole."""
    try:
        os.replace(draft, path)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        path.unlink(missing_ok=True)
        with draft.open("rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
            target.flush()
            os.fsync(target.fileno())
        draft.unlink()


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A folder to write in, whose files then move to ``folder``. After a failure, what was there is still whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        draft = Path(name)
        yield draft
        for path in sorted(draft.rglob("*")):
            target = folder / path.relative_to(draft)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                move(path, target)


def can_rewrite(folder: Path) -> bool:
    """Whether a file here can be written in another order than from its start to its end."""
    probe = folder / f".probe-{secrets.token_hex(8)}"
    try:
        with probe.open("wb") as file:
            file.write(b"ab")
            file.flush()
            file.seek(0)
            file.write(b"c")
        return probe.read_bytes() == b"cb"
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()


def soon(attempt: Callable[[], Result], folder: Path) -> Result:
    """Try until what another host wrote shows here. Listing the folder makes NFS ask its server again."""
    deadline = time.monotonic() + patience()
    while True:
        try:
            return attempt()
        except UsageError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)
        for each in (folder.parent, folder):
            with contextlib.suppress(OSError):
                os.listdir(each)


def flush_folder(folder: Path) -> None:
    """Put the folder's list of names on the disk. Flushing a file does not do that."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
