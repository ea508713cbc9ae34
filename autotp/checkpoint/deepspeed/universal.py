"""Read a checkpoint that DeepSpeed's converter made: each parameter has a folder with its whole master and moments."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from autotp.checkpoint.boxes import Box
from autotp.checkpoint.stored import Part, Stored
from autotp.core.errors import UsageError

from .saved import MASTER, Saved, SavedOptimizer, names_in_groups, unpickle, wrapped_optimizer

_FOLDER = "zero"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def is_universal(path: Path) -> bool:
    return (path / _FOLDER).is_dir()


def read_optimizer(path: Path, model: Saved, model_weights: dict[str, Stored]) -> SavedOptimizer:
    """``model`` and ``model_weights`` come from the model's files that the converter copied, and may be empty."""
    folder = path / _FOLDER
    zero = unpickle(folder / "optimizer_state.pt") if (folder / "optimizer_state.pt").exists() else {}
    wrapped = wrapped_optimizer(zero)
    shapes_by_vector = model.get("param_shapes") or []
    shapes: Saved = {}
    steps: dict[str, Any] = {}
    for vector, shapes_in_vector in enumerate(shapes_by_vector):
        shapes |= shapes_in_vector
        steps |= dict.fromkeys(shapes_in_vector, wrapped["state"].get(vector, {}).get("step"))
    default_step = wrapped["state"].get(0, {}).get("step")
    aliases = model.get("shared_params") or {}
    vocabulary_size = (model.get("universal_checkpoint_info") or {}).get("original_vocab_size")

    state: dict[str, dict[str, Any]] = {}
    for name in sorted({child.name for child in folder.iterdir() if child.is_dir()} | shapes.keys()):
        if name in aliases and name not in shapes:
            continue
        master = _open_tensor(folder / name / f"{MASTER}.pt", shapes.get(name), vocabulary_size)
        if name in model_weights and model_weights[name].shape == master.shape:
            master = _compared_when_read(name, master, model_weights[name])
        state[name] = {MASTER: master}
        is_trained = name in shapes or (folder / name / "exp_avg.pt").exists()
        if is_trained:
            for key in _MOMENTS:
                state[name][key] = _open_tensor(folder / name / f"{key}.pt", shapes.get(name), vocabulary_size)
            state[name]["step"] = _step(folder / name / "step.pt", steps.get(name) or default_step)

    if shapes_by_vector:
        return SavedOptimizer(zero, names_in_groups(zero, shapes_by_vector), state)
    if len(wrapped.get("param_groups", ())) == 1:
        return SavedOptimizer(zero, [list(state)], state)
    return SavedOptimizer(zero, [], state)  # nothing says which group a parameter was in


def _step(own_file: Path, step_of_group: Any) -> Any:
    """A parameter's step count, from its own file unless there is none and its group has one."""
    if step_of_group and not own_file.exists():
        return step_of_group
    return unpickle(own_file)


def _open_tensor(path: Path, shape: Sequence[int] | None, vocabulary_size: int | None) -> Stored:
    """A file holds a whole tensor, with fused parts one after another. ``cat_dim`` and such only say how to shard."""

    def tensor_in(saved: Saved | Tensor) -> Tensor:
        if isinstance(saved, dict):
            return saved["param"][:vocabulary_size] if saved.get("vocab_tensor") else saved["param"]
        if shape is not None and saved.numel() == math.prod(shape):
            return saved.view(shape)
        return saved

    saved = unpickle(path)
    like = tensor_in(saved)
    stored = Stored.computed(like.shape, like.dtype, lambda: tensor_in(unpickle(path)))  # so no file stays mapped
    stored.is_flat = like.ndim == 1
    stored.is_vocabulary = isinstance(saved, dict) and bool(saved.get("vocab_tensor"))
    return stored


def _compared_when_read(name: str, master: Stored, weight: Stored) -> Stored:
    """The master, of which a part raises when it is read unless it rounds to the model's own copy."""

    def read(box: Box) -> Tensor:
        values = master.read_box(box)
        if not values.to(weight.dtype).nan_to_num().equal(weight.read_box(box).nan_to_num()):
            raise UsageError(
                f"{name} in the universal checkpoint differs from the model's own copy beside it. DeepSpeed's "
                "converter scrambles runs with round_robin_gradients; load the raw checkpoint instead"
            )
        return values

    def find_parts(boxes: Sequence[Box]) -> list[Part]:
        return [(box, functools.partial(read, box)) for box in boxes]

    return dataclasses.replace(master, find_parts=find_parts, is_flat=False)
