"""A checkpoint's folder. Its manifest lists the ranks' files, and replacing the manifest makes a save visible."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
import socket
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import pydantic

from autotp.core.errors import UsageError

from . import files

VERSION = 1
MANIFEST = "autotp.json"
_MAX_MANIFEST_BYTES = 16 * 2**20
_DATA_FOLDER = r"data-[0-9a-f]{16}"
_WRITER = "writer"  # in a data folder, until it is committed
_LAST_NUMBER = r"\d+(?=\D*$)"


class NewerFormat(UsageError):
    """The checkpoint may be whole, though it cannot be read."""


class ListedFile(pydantic.BaseModel):
    """What the manifest says of one rank's file."""

    name: str = pydantic.Field(pattern=rf"^{_DATA_FOLDER}/rank-\d+\.safetensors$")
    bytes: int
    header_sha256: str


class Manifest(pydantic.BaseModel):
    format: Literal["autotp-checkpoint"] = "autotp-checkpoint"
    version: Literal[1] = 1
    saved_at: int  # nanoseconds since 1970
    tp: pydantic.PositiveInt
    dp: pydantic.PositiveInt
    cp: pydantic.PositiveInt = 1
    pp: pydantic.PositiveInt = 1
    run: str | None = None  # earlier releases recorded none
    files: list[ListedFile]  # one for each rank

    @property
    def run_name(self) -> str:
        """A checkpoint that names no run is the only one of its own."""
        return self.run or self.files[0].name.partition("/")[0]


def new_data_folder_name() -> str:
    """Each save writes into a folder of its own, so that the one before it stays whole."""
    return f"data-{secrets.token_hex(8)}"


def _digest(fields: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def has_manifest(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or _whole_draft(folder) is not None


def read_manifest(folder: Path) -> Manifest:
    """Where files cannot be renamed, a save that was killed while it copied its manifest has left a whole draft."""
    try:
        return _read_manifest(folder / MANIFEST)
    except UsageError:
        if draft := _whole_draft(folder):
            return draft
        raise


def _whole_draft(folder: Path) -> Manifest | None:
    return _if_whole(files.draft_of(folder / MANIFEST))


def _if_whole(path: Path) -> Manifest | None:
    with contextlib.suppress(UsageError):
        return _read_manifest(path)
    return None


def _read_manifest(path: Path) -> Manifest:
    with files.blaming("read", path), path.open("rb") as file:
        fields = json.loads(file.read(_MAX_MANIFEST_BYTES))
        if fields["version"] > VERSION:
            raise NewerFormat(f"{path} has format version {fields['version']}; this autotp reads {VERSION}. Upgrade it")
        saved_digest = fields.pop("sha256")
        if saved_digest != _digest(fields):
            raise UsageError(f"{path} was altered: it does not match its checksum")
        return Manifest.model_validate(fields)


def require_files(folder: Path, listed: Sequence[ListedFile]) -> None:
    """Raise unless each of these files is there, with its size."""
    for file in listed:
        path = folder / file.name
        with files.blaming("read", path):
            size = path.stat().st_size
        if size != file.bytes:
            raise UsageError(f"{path} has {size:,} bytes, and was saved with {file.bytes:,}")


def commit(folder: Path, manifest: Manifest) -> None:
    """Make flushed files the checkpoint, and then remove those of earlier and interrupted saves."""
    data_folder = (folder / manifest.files[0].name).parent
    try:
        files.soon(lambda: require_files(folder, manifest.files), data_folder)
    except UsageError as error:
        raise UsageError(f"{error}. All ranks must save to one shared file system") from error
    with files.blaming("write", folder):
        if _whole_draft(folder) and not _if_whole(folder / MANIFEST):  # it is all that there is of the save before
            files.move(files.draft_of(folder / MANIFEST), folder / MANIFEST)
        for each in (data_folder, folder, folder.parent):
            files.flush_folder(each)
    fields = manifest.model_dump()
    files.replace(folder / MANIFEST, json.dumps(fields | {"sha256": _digest(fields)}, indent=1) + "\n")
    _remove_data_folders(folder, but=data_folder.name)
    (data_folder / _WRITER).unlink(missing_ok=True)


def begin(folder: Path, data_folder: str) -> int:
    """On rank 0, note which process writes this save. Returns the time, by the clock of the storage."""
    note = folder / data_folder / _WRITER
    note.write_text(f"{socket.gethostname()} {os.getpid()}", encoding="utf-8")
    return note.stat().st_mtime_ns


def clear_killed_saves(newest: Path, began_at: int) -> None:
    """Remove what unfinished saves have left in the other folders of a series, unless one may still be under way."""
    for path in _series_of(newest):
        with contextlib.suppress(OSError, UsageError):  # another job may be removing it too
            in_use = read_manifest(path).files[0].name.partition("/")[0] if has_manifest(path) else ""
            left = [each for each in _data_folders(path) if each.name != in_use and _is_abandoned(each, began_at)]
            for each in left:
                shutil.rmtree(each, ignore_errors=True)
            if left and not in_use:
                files.draft_of(path / MANIFEST).unlink(missing_ok=True)
                path.rmdir()  # unless the user has put files there


def _is_abandoned(data_folder: Path, before: int) -> bool:
    if any(path.stat().st_mtime_ns > before for path in (data_folder, *data_folder.iterdir())):
        return False
    note = data_folder / _WRITER
    host, _, process = (note.read_text(encoding="utf-8") if note.exists() else "").partition(" ")
    is_another_of_ours = host == socket.gethostname() and process != str(os.getpid())
    return not (is_another_of_ours and Path("/proc", process).exists())


def _series_of(newest: Path) -> list[Path]:
    """The folders whose names differ from this one's only in their last number."""
    if not re.search(_LAST_NUMBER, newest.name):
        return []
    prefix, suffix = re.split(_LAST_NUMBER, newest.name)
    series = re.compile(rf"{re.escape(prefix)}\d+{re.escape(suffix)}")
    return [path for path in newest.parent.iterdir() if series.fullmatch(path.name) and not path.is_symlink()]


def _data_folders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if re.fullmatch(_DATA_FOLDER, path.name)]


def _remove_data_folders(folder: Path, but: str = "") -> None:
    for path in _data_folders(folder):
        if path.name != but:
            shutil.rmtree(path, ignore_errors=True)


def checkpoints_in(parent: Path) -> list[Path]:
    """The complete checkpoints in a folder, oldest first. A damaged one is an error if it may be the newest."""
    saved_at, errors = {}, {}
    for path in filter(has_manifest, parent.glob("*/")):
        try:
            saved_at[path] = read_manifest(path).saved_at
        except UsageError as error:
            errors[path] = error
    complete = sorted(saved_at, key=lambda path: saved_at[path])
    for path, problem in errors.items():
        if not (complete and _is_older(path, complete[-1], saved_at[complete[-1]])):
            raise UsageError(f"{problem}. It may be the newest in {parent}, so name another, or remove it")
        warnings.warn(f"autotp: passing over an older checkpoint: {problem}", stacklevel=2)
    return complete


def last_save_in(parent: Path) -> int:
    """When the newest checkpoint that can be read was saved, or 0."""
    manifests = (_if_whole(path) for path in parent.glob(f"*/{MANIFEST}"))
    return max((manifest.saved_at for manifest in manifests if manifest), default=0)


def _is_older(damaged: Path, other: Path, other_saved_at: int) -> bool:
    """By the numbers in their names, if those are all that differs. Otherwise by when the files were written."""
    numbers = [re.findall(_LAST_NUMBER, path.name) for path in (damaged, other)]
    if all(numbers) and re.split(_LAST_NUMBER, damaged.name) == re.split(_LAST_NUMBER, other.name):
        return int(numbers[0][0]) < int(numbers[1][0])
    return all(file.stat().st_mtime_ns < other_saved_at for file in damaged.glob("data-*/*"))


def keep_last(newest: Path, count: int, is_own: Callable[[Path], bool]) -> None:
    """Remove all but ``count`` of a run's checkpoints whose names differ from the newest's only in the last number."""
    recency = {}
    for path in _series_of(newest):
        with contextlib.suppress(UsageError):  # what cannot be read is not ours to remove
            if is_own(path):
                recency[path] = (path == newest, read_manifest(path).saved_at)  # even if a clock was set back
    oldest_first = sorted(recency, key=lambda path: recency[path])
    for path in oldest_first[:-count]:
        _remove_checkpoint(path)


def _remove_checkpoint(path: Path) -> None:
    """Files that the user put beside it stay."""
    with files.blaming("remove", path):
        for manifest in (files.draft_of(path / MANIFEST), path / MANIFEST):
            manifest.unlink(missing_ok=True)
        _remove_data_folders(path)
        if not any(path.iterdir()):
            path.rmdir()
