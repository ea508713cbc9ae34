"""Join the pieces that DeepSpeed's tp ranks saved, as its ``universal_checkpoint_info`` describes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from autotp.checkpoint.stored import Stored
from autotp.core.errors import UsageError

from .saved import MASTER, Saved

Piece = tuple[tuple[int, ...], torch.dtype, Callable[[], Tensor]]  # of one tp rank: shape, type, and how to read it
_WEIGHT = "module"  # a tensor from the model's own state dict


def _matching_pattern(patterns: Iterable[str] | None, name: str) -> str | None:
    return next((pattern for pattern in patterns or () if re.match(pattern, name)), None)


class Joiner:
    """Makes whole tensors of pieces. ``info`` lists, for each way to split, patterns of parameter names."""

    def __init__(self, info: Saved, tp: int) -> None:
        unsupported = info.get("autotp_unsupported_parameter_patterns")
        if tp > 1 and unsupported:
            raise UsageError(f"DeepSpeed did not record how it split {next(iter(unsupported))}, so it cannot be joined")
        self._info = info
        self._affine_map = info.get("affine_map") or {}
        if self._affine_map.get("version", 1) > 1:
            raise UsageError("this DeepSpeed checkpoint describes its splits in a form newer than autotp knows")

    def join_weights(self, pieces_by_rank: Sequence[dict[str, Piece]]) -> dict[str, Stored]:
        if not pieces_by_rank:
            return {}
        weights = {}
        for name in pieces_by_rank[0]:
            weights[name] = self.join(name, [pieces[name] for pieces in pieces_by_rank], _WEIGHT)
        return weights

    def join(self, name: str, pieces: Sequence[Piece], key: str) -> Stored:
        """``key`` says what the pieces are of: the weight, its master, or a moment such as ``"exp_avg"``."""
        shapes, dtypes, readers = zip(*pieces, strict=True)
        is_vocabulary = self._lists("vocabulary_parameter_patterns", name)

        def whole_of(tensors: list[Tensor]) -> Tensor:
            whole = self._join_tensors(name, tensors, key) if len(tensors) > 1 else tensors[0]
            return whole[: self._info.get("original_vocab_size")] if is_vocabulary else whole

        def read_whole() -> Tensor:
            return whole_of([read() for read in readers])

        like = whole_of([torch.empty(shape, device="meta") for shape in shapes])
        stored = Stored.computed(like.shape, dtypes[0], read_whole)
        stored.is_vocabulary = is_vocabulary
        return stored

    def _lists(self, kind: str, name: str) -> bool:
        return _matching_pattern(self._info.get(kind), name) is not None

    def _join_tensors(self, name: str, pieces: list[Tensor], key: str) -> Tensor:
        maps = self._affine_map.get("params", {})
        if pattern := _matching_pattern(maps, name):
            return _join_by_map(name, maps[pattern], pieces, key)
        if self._lists("tp_replicated_parameter_patterns", name) or pieces[0].ndim == 0:
            return pieces[0]
        if self._lists("parameter_to_average_patterns", name):
            return torch.stack(pieces).mean(0)
        if self._lists("parameter_with_2_sub_params_cat_dim_0", name):
            return _part_after_part([piece.chunk(2) for piece in pieces], dim=0)
        for entry in self._info.get("parameter_with_sub_params") or ():
            if pattern := _matching_pattern(entry["patterns"], name):
                widths = (self._info.get("sub_param_shard_widths") or {}).get(pattern)
                return _join_fused(entry, widths, pieces)
        if not self._info:
            raise UsageError(f"this DeepSpeed checkpoint does not say how {name} was split over its tp ranks")
        dim = 1 if self._lists("parameter_with_row_parallelism_patterns", name) else 0
        return torch.cat(pieces, dim)


def _join_by_map(name: str, description: Saved, pieces: list[Tensor], key: str) -> Tensor:
    """The map pairs strided views of the whole, each a ``source``, with views of a rank's piece, each a ``dest``."""
    whole = pieces[0].new_empty(description["logical_shape"])
    covered = torch.zeros_like(whole, dtype=torch.bool)
    for rank, held in description["ranks"].items():
        flat = pieces[int(rank)].reshape(-1)
        for view in held["pieces"]:
            whole_offset, whole_strides = view["source"]
            piece_offset, piece_strides = view["dest"]
            scale = view.get("scale", 1)
            if scale != 1 and key not in (_WEIGHT, MASTER):
                raise UsageError(f"DeepSpeed trained a scaled copy of {name}, whose moments fit no whole tensor")
            values = flat.as_strided(view["shape"], piece_strides, int(flat.storage_offset()) + piece_offset)
            whole.as_strided(view["shape"], whole_strides, whole_offset).copy_(values / scale)
            covered.as_strided(view["shape"], whole_strides, whole_offset).fill_(True)
    if not whole.is_meta and not covered.all():
        raise UsageError(f"DeepSpeed's tp ranks did not save all of {name}")
    return whole


def _join_fused(entry: Saved, widths: Sequence[Sequence[int]] | None, pieces: list[Tensor]) -> Tensor:
    """Join a weight of several parts, of which each rank holds a share. ``widths`` has those, by part and rank."""
    dim = entry["partition_dim"]
    if widths is None:
        widths = _even_widths(entry["shape"][dim], dim, pieces)
    shape = [sum(size) if isinstance(size, (tuple, list)) else size for size in entry["shape"]]
    shares_by_rank = []
    for rank, piece in enumerate(pieces):
        own_widths = [of_part[rank] for of_part in widths]
        shape[dim] = sum(own_widths)
        shaped = piece if piece.ndim == len(shape) else piece.view(shape)
        shares_by_rank.append(shaped.split(own_widths, dim))
    whole = _part_after_part(shares_by_rank, dim)
    return whole if whole.ndim == pieces[0].ndim else whole.view(-1, *pieces[0].shape[1:])


def _even_widths(parts: int | Sequence[int], dim: int, pieces: list[Tensor]) -> list[list[int]]:
    """``parts`` is the size of each part, or the number of equal ones."""
    if isinstance(parts, int):
        total = sum(piece.shape[dim] for piece in pieces)
        parts = [total // parts] * parts
    return [[size // len(pieces)] * len(pieces) for size in parts]


def _part_after_part(shares_by_rank: Sequence[Sequence[Tensor]], dim: int) -> Tensor:
    """Every rank's share of the first part, then every rank's share of the second, and so on."""
    ordered: list[Tensor] = []
    for shares_of_part in zip(*shares_by_rank, strict=True):
        ordered += shares_of_part
    return torch.cat(ordered, dim)
