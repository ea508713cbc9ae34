"""Which checkpoints a model may replace or remove: those that it has saved, and those of the run that it goes on with.

A model that loads a checkpoint goes on with that run in the same folder. In any other folder it begins a new one, so
that two runs that were started from one checkpoint cannot remove each other's.
"""

from __future__ import annotations

import secrets
import weakref
from pathlib import Path
from typing import NamedTuple

from torch import nn

from autotp.runtime.context import find_context

from . import folder


class _Resumed(NamedTuple):
    name: str
    parent: Path
    saved_at: int


class Run:
    """Only rank 0's counts, as that rank writes the manifests."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._resumed: list[_Resumed] = []

    def resume(self, path: Path) -> None:
        if folder.has_manifest(path):
            manifest = folder.read_manifest(path)
            self._resumed.append(_Resumed(manifest.run_name, path.resolve().parent, manifest.saved_at))

    def name_at(self, path: Path) -> str:
        beside = [each.name for each in self._resumed if each.parent == path.resolve().parent]
        return beside[-1] if beside else self._name

    def owns(self, path: Path) -> bool:
        """Raises if the checkpoint's manifest cannot be read. It may have been resumed from a copy of the folder."""
        manifest = folder.read_manifest(path)
        resumed = (each for each in self._resumed if each.name == manifest.run_name)
        is_resumed = any(each.parent == path.resolve().parent or manifest.saved_at <= each.saved_at for each in resumed)
        return is_resumed or manifest.run_name == self._name


_runs: weakref.WeakKeyDictionary[object, Run] = weakref.WeakKeyDictionary()


def run_of(model: nn.Module) -> Run:
    """A parallel model keeps its run when it is wrapped, as by PEFT."""
    return _runs.setdefault(find_context(model) or model, Run())
