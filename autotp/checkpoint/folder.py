"""A checkpoint's folder: the manifest whose replacement makes a save visible, and the folders around it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Literal

import pydantic

from autotp.core.errors import UsageError

from . import files

VERSION = 1
MANIFEST = "autotp.json"
_MAX_BYTES = 16 * 2**20
_DATA = r"data-[0-9a-f]{16}"


class File(pydantic.BaseModel):
    name: str = pydantic.Field(pattern=rf"^{_DATA}/rank-\d+\.safetensors$")
    bytes: int
    header_sha256: str


class Manifest(pydantic.BaseModel):
    format: Literal["autotp-checkpoint"] = "autotp-checkpoint"
    version: Literal[1] = 1
    saved_at: int  # nanoseconds since 1970
    tp: pydantic.PositiveInt
    dp: pydantic.PositiveInt
    files: list[File]  # one for each rank


def _digest(fields: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with files.blaming("read", path), path.open("rb") as file:
        fields = json.loads(file.read(_MAX_BYTES))
        if fields["version"] > VERSION:
            raise UsageError(f"{path} has format version {fields['version']}; this autotp reads {VERSION}. Upgrade it")
        if fields.pop("sha256") != _digest(fields):
            raise UsageError(f"{path} was altered: it does not match its checksum")
        return Manifest.model_validate(fields)


def require_files(folder: Path, manifest: Manifest) -> None:
    for file in manifest.files:
        with files.blaming("read", path := folder / file.name):
            if (size := path.stat().st_size) != file.bytes:
                raise UsageError(f"{path} has {size:,} bytes, and was saved with {file.bytes:,}")


def commit(folder: Path, manifest: Manifest) -> None:
    """Make flushed files the checkpoint, and then remove those of earlier and interrupted saves."""
    try:
        require_files(folder, manifest)
    except UsageError as error:
        raise UsageError(f"{error}. All ranks must save to one shared file system") from error
    data = (folder / manifest.files[0].name).parent
    with files.blaming("write", folder):
        for each in (data, folder, folder.parent):
            files.flush_folder(each)
    fields = manifest.model_dump()
    files.replace(folder / MANIFEST, json.dumps(fields | {"sha256": _digest(fields)}, indent=1) + "\n")
    _remove_data(folder, but=data.name)


def _remove_data(folder: Path, but: str = "") -> None:
    for data in folder.iterdir():
        if re.fullmatch(_DATA, data.name) and data.name != but:
            shutil.rmtree(data, ignore_errors=True)


def checkpoints_in(parent: Path) -> list[Path]:
    """The complete ones, oldest first."""
    return sorted((path.parent for path in parent.glob(f"*/{MANIFEST}")), key=lambda path: read_manifest(path).saved_at)


def keep_last(newest: Path, count: int) -> None:
    """Of the checkpoints whose names differ from the newest one's only in their last number."""
    head, tail = re.split(r"\d+(?=\D*$)", newest.name)
    ages = {}
    for path in newest.parent.iterdir():
        if re.fullmatch(rf"{re.escape(head)}\d+{re.escape(tail)}", path.name) and not path.is_symlink():
            with contextlib.suppress(UsageError):  # what cannot be read is not ours to remove
                ages[path] = (path == newest, read_manifest(path).saved_at)
    for path in sorted(ages, key=ages.__getitem__)[:-count]:
        with files.blaming("remove", path):
            (path / MANIFEST).unlink()
            _remove_data(path)
            if not any(path.iterdir()):
                path.rmdir()
