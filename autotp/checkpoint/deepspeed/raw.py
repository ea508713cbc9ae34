"""Read a checkpoint as DeepSpeed's ranks wrote it: each dp rank has a shard of a few flat vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from autotp.checkpoint.boxes import Box
from autotp.checkpoint.stored import Part, Stored
from autotp.core.errors import UsageError

from .joining import Joiner
from .saved import MASTER, Saved, SavedOptimizer, names_in_groups, unpickle, wrapped_optimizer


def has_rank_files(path: Path) -> bool:
    return any(path.glob("*mp_rank_*_states.pt"))


def read_model_files(path: Path) -> list[list[Saved]]:
    """The model's files, by tp rank and then by dp rank. Only frozen weights at stage 3 need those of all dp ranks."""
    if not has_rank_files(path):
        return []
    is_stage_3 = any(path.glob("zero_pp_rank_*_model_states.pt"))

    def read(dp_rank: int, tp_rank: int) -> Saved:
        prefix = f"zero_pp_rank_{dp_rank}_" if is_stage_3 else ""
        return unpickle(path / f"{prefix}mp_rank_{tp_rank:02d}_model_states.pt")

    first = read(0, 0)
    pipeline_stages = (first.get("checkpoint_parallel_dimensions") or {}).get("pp_degree", 1)
    if pipeline_stages > 1 or first["module"] is None:
        raise UsageError(f"{path} was saved with pipeline parallelism, which autotp cannot read")
    dp = first["dp_world_size"] if is_stage_3 and first.get("frozen_param_shapes") else 1
    models = []
    for tp_rank in range(first.get("mp_world_size", 1)):
        models.append([first if dp_rank == tp_rank == 0 else read(dp_rank, tp_rank) for dp_rank in range(dp)])
    return models


def _piece_of(shards: list[Tensor], shape: Sequence[int]) -> Stored:
    """A tp rank's piece, from its dp shards in order. Padding at their end is dropped."""
    numel = math.prod(shape)
    if sum(shard.numel() for shard in shards) < numel:
        raise ValueError(f"the files hold too few elements for a tensor of shape {tuple(shape)}")

    def find_parts(_: Sequence[Box]) -> list[Part]:
        """Views of the mapped files, so that only the pages that a rank needs are read."""
        parts: list[Part] = []
        start = 0
        for shard in shards:
            for box, span in Box.whole(shape).cover(start, min(start + shard.numel(), numel)):
                parts.append((box, shard.reshape(-1)[span].view(box.shape).detach))
            start += shard.numel()
        return parts

    return Stored(tuple(shape), shards[0].dtype, (), find_parts=find_parts)


def pieces_in_model_files(dp_group: list[Saved]) -> dict[str, Stored]:
    """A tp rank's buffers and frozen weights, and below stage 3 every weight, in the compute type."""
    first = dp_group[0]
    frozen_shapes = first.get("frozen_param_shapes") or {}
    parameter_names = {*frozen_shapes, *(first.get("shared_params") or {})}
    for shapes in first.get("param_shapes") or ():
        parameter_names.update(shapes)
    pieces = {}
    for name, tensor in first["module"].items():
        if not isinstance(tensor, Tensor):
            continue
        is_placeholder = name in parameter_names and not tensor.numel()  # stage 3 leaves these
        if not is_placeholder:
            pieces[name] = _piece_of([tensor], tensor.shape)
    for name, shape in frozen_shapes.items():
        if name not in pieces:
            pieces[name] = _piece_of([model["frozen_param_fragments"][name] for model in dp_group], shape)
    return pieces


def read_optimizer(path: Path, models: list[list[Saved]], joiner: Joiner) -> SavedOptimizer:
    first = models[0][0]
    if not first.get("param_shapes"):
        return SavedOptimizer()
    pieces_by_tp_rank = []
    for tp_rank, dp_group in enumerate(models):
        zero_by_dp_rank = _read_optimizer_files(path, tp_rank, first["dp_world_size"])
        pieces_by_tp_rank.append(_pieces_in_vectors(zero_by_dp_rank, dp_group[0]["param_shapes"]))
    zero = zero_by_dp_rank[0]  # settings and counters are the same on all ranks
    state: dict[str, dict[str, Any]] = {}
    for name, key in pieces_by_tp_rank[0]:
        pieces = [of_rank[name, key] for of_rank in pieces_by_tp_rank]
        state.setdefault(name, {})[key] = joiner.join(name, pieces, key)
    for vector, shapes in enumerate(first["param_shapes"]):
        counters = _counters(zero, vector)
        for name in shapes:
            state[name] |= counters
    return SavedOptimizer(zero, names_in_groups(zero, first["param_shapes"]), state)


def _read_optimizer_files(path: Path, tp_rank: int, dp: int) -> list[Saved]:
    prefix = "bf16_" if any(path.glob("bf16_zero_pp_rank_*")) else ""
    names = [f"{prefix}zero_pp_rank_{dp_rank}_mp_rank_{tp_rank:02d}_optim_states.pt" for dp_rank in range(dp)]
    return [unpickle(path / name)["optimizer_state_dict"] for name in names]


def _is_elementwise(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _state_of(zero: Saved, vector: int) -> Saved:
    return wrapped_optimizer(zero)["state"].get(vector, {})


def _counters(zero: Saved, vector: int) -> Saved:
    """The state, such as the step count, that all parameters of a flat vector share."""
    counters = {key: value for key, value in _state_of(zero, vector).items() if not _is_elementwise(value)}
    if "base_optimizer_state_step" in zero:
        return {"step": zero["base_optimizer_state_step"]} | counters
    return counters


def _pieces_in_vectors(zero_by_dp_rank: list[Saved], shapes_by_vector: list[Saved]) -> dict[tuple[str, str], Stored]:
    """A tp rank's masters and moments, by parameter and key.

    Parameters lie in the order of ``param_shapes``, which is right even with ``round_robin_gradients``.
    At stage 3 each dp rank has an equal shard of every parameter. Below it, the ranks divide the vector as a whole.
    """
    first = zero_by_dp_rank[0]
    is_stage_3 = "fp32_flat_groups" in first
    masters_key = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
    paddings_by_vector = first.get("param_alignment_paddings")
    pieces = {}
    for vector, shapes in enumerate(shapes_by_vector):
        shards_by_key = {MASTER: [zero[masters_key][vector] for zero in zero_by_dp_rank]}
        for key, value in _state_of(first, vector).items():
            if _is_elementwise(value):
                shards_by_key[key] = [_state_of(zero, vector)[key] for zero in zero_by_dp_rank]
        paddings = paddings_by_vector[vector] if paddings_by_vector else []
        start = 0
        for position, (name, shape) in enumerate(shapes.items()):
            length = math.ceil(math.prod(shape) / len(zero_by_dp_rank)) if is_stage_3 else math.prod(shape)
            stop = start + length
            for key, shards in shards_by_key.items():
                parts = [shard[start:stop] for shard in shards] if is_stage_3 else _span_across(shards, start, stop)
                pieces[name, key] = _piece_of(parts, shape)
            start = stop + paddings[position] if paddings else stop
    return pieces


def _span_across(shards: list[Tensor], start: int, stop: int) -> list[Tensor]:
    """What each shard has of a span of their concatenation."""
    parts = []
    offset = 0
    for shard in shards:
        parts.append(shard[max(start - offset, 0) : max(stop - offset, 0)])
        offset += len(shard)
    return parts
