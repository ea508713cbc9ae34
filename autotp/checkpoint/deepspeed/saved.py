"""DeepSpeed's pickled files, and what its raw and its universal checkpoints have in common."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from autotp.checkpoint.files import blaming

Saved = dict[str, Any]  # a dict as DeepSpeed pickled it
MASTER = "fp32"  # DeepSpeed's name for a parameter's master


@dataclass
class SavedOptimizer:
    """What a checkpoint holds of an optimizer. It is empty if there is only the model."""

    zero: Saved = field(default_factory=dict)  # the state dict of ZeRO's wrapper, with the loss scale
    group_names: list[list[str]] = field(default_factory=list)  # the parameters of each group
    state: dict[str, dict[str, Any]] = field(default_factory=dict)  # of each parameter, with its master


class _Inert:
    """Stands for any class or function that a file names. It keeps attributes, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args

    def __new__(cls, *args: Any, **kwargs: Any) -> _Inert:
        return super().__new__(cls)


def unpickle(path: Path) -> Any:
    """Open a file with torch's restricted loader. Tensors are mapped, so only what is used is read."""
    with blaming("read", path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(type(name, (_Inert,), {}), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def wrapped_optimizer(zero: Saved) -> Saved:
    """The state dict of the torch optimizer inside ZeRO's wrapper. Its parameters are ZeRO's flat vectors."""
    wrapped: Any = zero.get("optimizer_state_dict", zero.get("base_optimizer_state", zero))
    if isinstance(wrapped, list):  # elastic_checkpoint
        return {"state": dict(enumerate(wrapped)), "param_groups": zero.get("param_groups", [])}
    return {"state": {}, **wrapped}


def names_in_groups(zero: Saved, shapes_by_vector: list[Saved]) -> list[list[str]]:
    """The parameters of each group. Below stage 3 a group is one flat vector, and at stage 3 it may be several."""
    groups = wrapped_optimizer(zero).get("param_groups", [])
    if len(groups) == len(shapes_by_vector):
        return [list(shapes) for shapes in shapes_by_vector]
    names_by_group = []
    for group in groups:
        names: list[str] = []
        for vector in group["params"]:
            names += shapes_by_vector[vector]
        names_by_group.append(names)
    return names_by_group
