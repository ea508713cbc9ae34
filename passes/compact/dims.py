"""Which dimensions of a tensor count the tokens.

A tensor is *padded* if it has a place for each position of the batch. Its *compact* form has the same dimensions, with
one row that holds the tokens that are computed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..extents import Extent, extent


class TokenDims(NamedTuple):
    batch: int | None  # ``None`` for a tensor that is the same for all rows, such as a table of positions
    length: int  # the same as ``batch``, where the rows were flattened

    @property
    def is_flat(self) -> bool:
        return self.batch == self.length

    def compact_shape(self, shape: Sequence[Any], tokens: Any) -> list[Any]:
        return [tokens if dim == self.length else 1 if dim == self.batch else size for dim, size in enumerate(shape)]


ROWS_FIRST, FLAT = TokenDims(0, 1), TokenDims(0, 0)


class TokenSizes(NamedTuple):
    """The tokens are told by these sizes. So each must be a symbol, or a number that no other dimension has."""

    batch: Extent
    length: Extent

    def dims_of(self, tensor: object) -> TokenDims | None:
        """``None`` without tokens, and for a tensor of tokens x tokens."""
        shape = list(map(extent, tensor.shape)) if isinstance(tensor, Tensor) else []
        found = [dim for dim, size in enumerate(shape) if size in (self.length, self.batch * self.length)]
        if len(found) != 1:
            return None
        (dim,) = found
        if shape[dim] != self.length:
            return TokenDims(dim, dim)
        return TokenDims(shape.index(self.batch) if self.batch in shape else None, dim)


class OtherSizes(NamedTuple):
    """What a model's tensors have beside the tokens. A graph of fixed sizes must not take these for the tokens'."""

    anywhere: set[int]
    like_a_batch: set[int]  # they stand beside the length where a batch might

    def clash_with(self, sizes: TokenSizes) -> bool:
        return sizes.batch in self.like_a_batch or bool(self.anywhere & {sizes.length, sizes.batch * sizes.length})
