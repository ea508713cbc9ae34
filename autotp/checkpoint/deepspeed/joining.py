"""Join the pieces that DeepSpeed's tp ranks saved, as its ``universal_checkpoint_info`` describes them."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from autotp.checkpoint.boxes import Box
from autotp.checkpoint.stored import Part, Stored
from autotp.core.errors import UsageError
from autotp.passes.spans import Spans

from .saved import MASTER, Saved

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

    def join_weights(self, pieces_by_rank: Sequence[dict[str, Stored]]) -> dict[str, Stored]:
        if not pieces_by_rank:
            return {}
        weights = {}
        for name in pieces_by_rank[0]:
            weights[name] = self.join(name, [pieces[name] for pieces in pieces_by_rank], _WEIGHT)
        return weights

    def join(self, name: str, pieces: Sequence[Stored], key: str) -> Stored:
        """``key`` says what the pieces are of: the weight, its master, or a moment such as ``"exp_avg"``."""
        is_vocabulary = self._lists("vocabulary_parameter_patterns", name)

        def whole_of(tensors: list[Tensor]) -> Tensor:
            whole = self._join_tensors(name, tensors, key) if len(tensors) > 1 else tensors[0]
            return whole[: self._info.get("original_vocab_size")] if is_vocabulary else whole

        def read_whole() -> Tensor:
            return whole_of([piece.whole() for piece in pieces])

        like = whole_of([torch.empty(piece.shape, device="meta") for piece in pieces])
        stored = Stored.computed(like.shape, pieces[0].dtype, read_whole)
        if (places := self._places(name, pieces)) is not None:
            stored.find_parts = functools.partial(_parts_in_place, pieces, places, stored.shape)
        stored.is_vocabulary = is_vocabulary
        return stored

    def _places(self, name: str, pieces: Sequence[Stored]) -> tuple[int, list[Spans]] | None:
        """If joining only lays pieces side by side along one dimension: that, and each piece's indices in it."""
        shape = pieces[0].shape
        if not shape or not all(shape):
            return None
        if len(pieces) == 1:
            return 0, [Spans.span(0, shape[0])]
        return next(filter(None, (self._places_along(dim, name, pieces) for dim in range(len(shape)))), None)

    def _places_along(self, dim: int, name: str, pieces: Sequence[Stored]) -> tuple[int, list[Spans]] | None:
        described = _matching_pattern(self._affine_map.get("params", {}), name)
        if described:
            return _places_by_map(dim, self._affine_map["params"][described], pieces)
        kinds = ("tp_replicated_parameter_patterns", "parameter_to_average_patterns")
        is_fused = self._lists("parameter_with_2_sub_params_cat_dim_0", name) or any(
            _matching_pattern(entry["patterns"], name) for entry in self._info.get("parameter_with_sub_params") or ()
        )
        is_by_row = self._lists("parameter_with_row_parallelism_patterns", name)
        if is_fused or any(self._lists(kind, name) for kind in kinds) or dim != is_by_row:
            return None
        stops = list(itertools.accumulate(piece.shape[dim] for piece in pieces))
        return dim, [Spans.span(stop - piece.shape[dim], stop) for piece, stop in zip(pieces, stops, strict=True)]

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


def _places_by_map(dim: int, description: Saved, pieces: Sequence[Stored]) -> tuple[int, list[Spans]] | None:
    """Each piece's indices along ``dim``, if all views of the map are plain slices of it, in order and unscaled."""
    whole = torch.empty(description["logical_shape"], device="meta")
    places = [Spans()] * len(pieces)
    for rank, held in description["ranks"].items():
        piece = torch.empty(pieces[int(rank)].shape, device="meta")
        for view in held["pieces"]:
            if piece.ndim != whole.ndim or len(view["shape"]) != whole.ndim or view.get("scale", 1) != 1:
                return None
            before, length = places[int(rank)], view["shape"][dim]
            start = view["source"][0] // whole.stride(dim)
            is_in_order = not before or before.spans[-1][1] <= start
            if not (is_in_order and _is_slice(view, "source", whole, dim, start)):
                return None
            if not _is_slice(view, "dest", piece, dim, before.count):
                return None
            places[int(rank)] = before | Spans.span(start, start + length)
    fills = all(place.count == piece.shape[dim] for place, piece in zip(places, pieces, strict=True))
    covers_once = sum(place.count for place in places) == Spans.union(places).count == whole.shape[dim]
    return (dim, places) if fills and covers_once else None


def _is_slice(view: Saved, side: str, tensor: Tensor, dim: int, start: int) -> bool:
    offset, strides = view[side]
    shape = [*tensor.shape[:dim], view["shape"][dim], *tensor.shape[dim + 1 :]]
    return (list(view["shape"]), tuple(strides), offset) == (shape, tensor.stride(), start * tensor.stride(dim))


def _parts_in_place(
    pieces: Sequence[Stored], places: tuple[int, list[Spans]], shape: tuple[int, ...], _: Sequence[Box]
) -> list[Part]:
    """The pieces' own parts, under their indices in the whole. Rows that only pad a vocabulary are left out."""
    dim, indices = places
    parts: list[Part] = []
    for piece, held in zip(pieces, indices, strict=True):
        for box, read in piece.all_parts:
            moved = box.along(dim, Spans.union(held.take(start, stop) for start, stop in box.indices[dim]))
            kept = moved & Box.whole(shape)
            if kept.numel:
                parts.append((kept, functools.partial(_select, read, moved, kept)))
    return parts


def _select(read: Callable[[], Tensor], box: Box, part: Box) -> Tensor:
    return read()[box.selector(part)]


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
