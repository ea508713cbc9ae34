"""A checkpoint's folder. Its manifest lists the ranks' files, and replacing the manifest makes a save visible."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import secrets
import shutil
import warnings
from pathlib import Path
from typing import Literal

import pydantic

from autotp.core.errors import UsageError

from . import files

VERSION = 1
MANIFEST = "autotp.json"
_MAX_MANIFEST_BYTES = 16 * 2**20
_DATA_FOLDER = r"data-[0-9a-f]{16}"
_LAST_NUMBER = r"\d+(?=\D*$)"


class File(pydantic.BaseModel):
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
    files: list[File]  # one for each rank


def new_data_folder_name() -> str:
    """Each save writes into a folder of its own, so that the one before it stays whole."""
    return f"data-{secrets.token_hex(8)}"


def _digest(fields: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with files.blaming("read", path), path.open("rb") as file:
        fields = json.loads(file.read(_MAX_MANIFEST_BYTES))
        if fields["version"] > VERSION:
            raise UsageError(f"{path} has format version {fields['version']}; this autotp reads {VERSION}. Upgrade it")
        saved_digest = fields.pop("sha256")
        if saved_digest != _digest(fields):
            raise UsageError(f"{path} was altered: it does not match its checksum")
        return Manifest.model_validate(fields)


def require_files(folder: Path, manifest: Manifest) -> None:
    """Raise unless every listed file is there, with its size."""
    for file in manifest.files:
        path = folder / file.name
        with files.blaming("read", path):
            size = path.stat().st_size
        if size != file.bytes:
            raise UsageError(f"{path} has {size:,} bytes, and was saved with {file.bytes:,}")


def commit(folder: Path, manifest: Manifest) -> None:
    """Make flushed files the checkpoint, and then remove those of earlier and interrupted saves."""
    try:
        require_files(folder, manifest)
    except UsageError as error:
        raise UsageError(f"{error}. All ranks must save to one shared file system") from error
    data_folder = (folder / manifest.files[0].name).parent
    with files.blaming("write", folder):
        for each in (data_folder, folder, folder.parent):
            files.flush_folder(each)
    fields = manifest.model_dump()
    files.replace(folder / MANIFEST, json.dumps(fields | {"sha256": _digest(fields)}, indent=1) + "\n")
    _remove_data_folders(folder, but=data_folder.name)


def _remove_data_folders(folder: Path, but: str = "") -> None:
    for path in folder.iterdir():
        if re.fullmatch(_DATA_FOLDER, path.name) and path.name != but:
            shutil.rmtree(path, ignore_errors=True)


def checkpoints_in(parent: Path) -> list[Path]:
    """The complete checkpoints in a folder, oldest first. A damaged one is an error if it may be the newest."""
    saved_at, errors = {}, {}
    for manifest in parent.glob(f"*/{MANIFEST}"):
        try:
            saved_at[manifest.parent] = read_manifest(manifest.parent).saved_at
        except UsageError as error:
            errors[manifest.parent] = error
    complete = sorted(saved_at, key=lambda path: saved_at[path])
    for path, problem in errors.items():
        if not (complete and _is_older(path, complete[-1], saved_at[complete[-1]])):
            raise UsageError(f"{problem}. It may be the newest in {parent}, so name another, or remove it")
        warnings.warn(f"autotp: passing over an older checkpoint: {problem}", stacklevel=2)
    return complete


def _is_older(damaged: Path, other: Path, other_saved_at: int) -> bool:
    """By the numbers in their names, if those are all that differs. Otherwise by when the files were written."""
    numbers = [re.findall(_LAST_NUMBER, path.name) for path in (damaged, other)]
    if all(numbers) and re.split(_LAST_NUMBER, damaged.name) == re.split(_LAST_NUMBER, other.name):
        return int(numbers[0][0]) < int(numbers[1][0])
    return all(file.stat().st_mtime_ns < other_saved_at for file in damaged.glob("data-*/*"))


def keep_last(newest: Path, count: int) -> None:
    """Remove all but ``count`` of the checkpoints whose names differ from the newest's only in their last number."""
    prefix, suffix = re.split(_LAST_NUMBER, newest.name)
    series = re.compile(rf"{re.escape(prefix)}\d+{re.escape(suffix)}")
    recency = {}
    for path in newest.parent.iterdir():
        if series.fullmatch(path.name) and not path.is_symlink():
            with contextlib.suppress(UsageError):  # what cannot be read is not ours to remove
                recency[path] = (path == newest, read_manifest(path).saved_at)  # even if a clock was set back
    oldest_first = sorted(recency, key=lambda path: recency[path])
    for path in oldest_first[:-count]:
        _remove_checkpoint(path)


def _remove_checkpoint(path: Path) -> None:
    """Files that the user put beside it stay."""
    with files.blaming("remove", path):
        (path / MANIFEST).unlink()
        _remove_data_folders(path)
        if not any(path.iterdir()):
            path.rmdir()
