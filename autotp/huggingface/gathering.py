"""A parallel model's whole tensors for the rank that writes a file. Each is fetched to the host when it is read."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from autotp.checkpoint import files
from autotp.checkpoint.model_state import named_tensors, names_by_first_name
from autotp.checkpoint.stored import Stored
from autotp.core.layout import face_of
from autotp.runtime.context import find_context
from autotp.runtime.parameters.whole_tensor import WholeTensor
from autotp.serving import reads, scope
from autotp.serving.history import UPDATES


def whole_tensors(model: nn.Module) -> dict[str, Stored]:
    """Under their first names."""
    tensors = named_tensors(model)
    return {name: stored(tensors[name]) for name in names_by_first_name(tensors)}


def stored(tensor: Tensor) -> Stored:
    face = face_of(tensor)
    if isinstance(face, WholeTensor) and face.memory.layout.is_split:
        return Stored.computed(face.shape, face.dtype, functools.partial(reads.on_host, face.memory))
    return Stored.of(tensor)


def write_once(model: nn.Module, path: Any, write: Callable[[], None], may_write: bool = True, call: str = "") -> None:
    """Any ranks may call this. One of them writes, and the others wait for it and share its error."""
    context = find_context(model)
    history = context.history if context else None
    write = files.blaming("write", Path(path))(write)
    with scope.together(False):
        if history and history.desk:
            history.note_read()
            description = f"{call} {history.name} {history.mark(UPDATES)} {os.fspath(path)}"
            history.desk.tickets.on_first_rank(description, f"the saving of {os.fspath(path)}", write, may_write)
        elif may_write:
            write()
