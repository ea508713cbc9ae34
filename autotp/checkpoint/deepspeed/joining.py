"""Join the pieces that DeepSpeed's tp ranks saved, as its ``universal_checkpoint_info`` describes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.checkpoint.stored import Stored
from autotp.core.errors import UsageError

Piece = tuple[tuple[int, ...], torch.dtype, Callable[[], Tensor]]  # of one tp rank


def _match(patterns: Iterable[str] | None, name: str) -> str | None:
    return next((pattern for pattern in patterns or () if re.match(pattern, name)), None)


class Joiner:
    def __init__(self, info: dict[str, Any], tp: int) -> None:
        if tp > 1 and (unsupported := info.get("autotp_unsupported_parameter_patterns")):
            raise UsageError(f"DeepSpeed did not record how it split {next(iter(unsupported))}, so it cannot be joined")
        if (info.get("affine_map") or {}).get("version", 1) > 1:
            raise UsageError("this DeepSpeed checkpoint describes its splits in a form newer than autotp knows")
        self.info = info

    def join_all(self, ranks: Sequence[dict[str, Piece]]) -> dict[str, Stored]:
        return {name: self.join(name, [rank[name] for rank in ranks], "module") for name in (ranks[0] if ranks else ())}

    def join(self, name: str, pieces: Sequence[Piece], key: str) -> Stored:
        """``key`` is ``"module"``, ``"fp32"`` or a moment."""
        shapes, dtypes, reads = zip(*pieces, strict=True)
        is_vocabulary = bool(_match(self.info.get("vocabulary_parameter_patterns"), name))

        def joined(tensors: list[Tensor]) -> Tensor:
            whole = self._join(name, tensors, key) if len(tensors) > 1 else tensors[0]
            return whole[: self.info.get("original_vocab_size")] if is_vocabulary else whole

        shape = joined([torch.empty(shape, device="meta") for shape in shapes]).shape
        stored = Stored.computed(shape, dtypes[0], lambda: joined([read() for read in reads]))
        stored.is_vocabulary = is_vocabulary
        return stored

    def _join(self, name: str, pieces: list[Tensor], key: str) -> Tensor:
        def listed(kind: str) -> bool:
            return _match(self.info.get(kind), name) is not None

        maps = (self.info.get("affine_map") or {}).get("params", {})
        if pattern := _match(maps, name):
            return _by_map(name, maps[pattern], pieces, key)
        if listed("tp_replicated_parameter_patterns") or pieces[0].ndim == 0:
            return pieces[0]
        if listed("parameter_to_average_patterns"):
            return torch.stack(pieces).mean(0)
        if listed("parameter_with_2_sub_params_cat_dim_0"):
            return torch.cat([piece.chunk(2)[half] for half in range(2) for piece in pieces])
        for entry in self.info.get("parameter_with_sub_params") or ():
            if pattern := _match(entry["patterns"], name):
                return _by_parts(entry, (self.info.get("sub_param_shard_widths") or {}).get(pattern), pieces)
        if not self.info:
            raise UsageError(f"this DeepSpeed checkpoint does not say how {name} was split over its tp ranks")
        return torch.cat(pieces, int(listed("parameter_with_row_parallelism_patterns")))


def _by_map(name: str, description: dict[str, Any], pieces: list[Tensor], key: str) -> Tensor:
    whole = pieces[0].new_empty(description["logical_shape"])
    covered = torch.zeros_like(whole, dtype=torch.bool)
    for rank, held in description["ranks"].items():
        flat = pieces[int(rank)].reshape(-1)
        for block in held["pieces"]:
            (start, strides), (offset, steps), scale = block["source"], block["dest"], block.get("scale", 1)
            if scale != 1 and key not in ("module", "fp32"):
                raise UsageError(f"DeepSpeed trained a scaled copy of {name}, whose moments fit no whole tensor")
            values = flat.as_strided(block["shape"], steps, int(flat.storage_offset()) + offset)
            whole.as_strided(block["shape"], strides, start).copy_(values / scale)
            covered.as_strided(block["shape"], strides, start).fill_(True)
    if not whole.is_meta and not covered.all():
        raise UsageError(f"DeepSpeed's tp ranks did not save all of {name}")
    return whole


def _by_parts(entry: dict[str, Any], widths: Sequence[Sequence[int]] | None, pieces: list[Tensor]) -> Tensor:
    """Each rank holds a share of each part, and the whole lists one part after another."""
    dim, sizes = entry["partition_dim"], entry["shape"][entry["partition_dim"]]
    if widths is None:
        sizes = [sum(x.shape[dim] for x in pieces) // sizes] * sizes if isinstance(sizes, int) else sizes
        widths = [[size // len(pieces)] * len(pieces) for size in sizes]
    view = [sum(size) if isinstance(size, (tuple, list)) else size for size in entry["shape"]]
    split = []
    for rank, piece in enumerate(pieces):
        view[dim] = sum(part[rank] for part in widths)
        split.append(
            (piece if piece.ndim == len(view) else piece.view(view)).split([part[rank] for part in widths], dim)
        )
    whole = torch.cat([parts[index] for index in range(len(widths)) for parts in split], dim)
    return whole if whole.ndim == pieces[0].ndim else whole.view(-1, *pieces[0].shape[1:])
