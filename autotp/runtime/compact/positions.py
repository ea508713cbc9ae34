"""Which positions of a batch are computed, and which of them stands for each of the others. This runs on the host."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy
from numpy import ndarray

from autotp.passes.compact.attention import ROUNDED_TO


class Savings(NamedTuple):
    trailing: bool  # skip the padding after a row's last real token
    leading: bool  # skip the rest of the padding
    shares: bool  # compute once what rows begin with alike


def trailing_padding(is_real: ndarray) -> ndarray:
    return ~numpy.logical_or.accumulate(is_real[:, ::-1], 1)[:, ::-1]


@dataclass
class Positions:
    """Both fields have the shape ``(batch, length)``."""

    is_skipped: ndarray
    owners: ndarray  # the row in which a position is computed, in the same column

    @staticmethod
    def of(is_real: ndarray, given: list[ndarray], savings: Savings) -> Positions:
        """``given`` is all that forward is told of each position."""
        is_trailing = trailing_padding(is_real)
        is_skipped = (is_trailing & savings.trailing) | (~is_real & ~is_trailing & savings.leading)
        owners = numpy.arange(len(is_real))[:, None].repeat(is_real.shape[1], 1)
        if savings.shares:
            keys = numpy.stack([*given, is_skipped], -1)
            order = sorted(
                range(len(keys)), key=lambda row: keys[row].tobytes()
            )  # rows that begin alike are neighbours
            for earlier, row in itertools.pairwise(order):
                is_alike = numpy.logical_and.accumulate((keys[earlier] == keys[row]).all(-1))
                owners[row, is_alike] = owners[earlier, is_alike]
        return Positions(is_skipped, owners)

    @property
    def is_kept(self) -> ndarray:
        return ~self.is_skipped & (self.owners == numpy.arange(len(self.owners))[:, None])

    @property
    def longest_row(self) -> int:
        """The most positions from a row's first computed one to its last."""
        is_real = ~self.is_skipped
        return int((numpy.logical_or.accumulate(is_real, 1) & ~trailing_padding(is_real)).sum(1).max())

    def at(self, columns: ndarray) -> Positions:
        """Those of a stripe. What lies past the end is skipped."""
        length = self.owners.shape[1]
        inside = columns.clip(max=length - 1)
        return Positions(self.is_skipped[:, inside] | (columns >= length), self.owners[:, inside])

    def indices(self) -> tuple[ndarray, ndarray]:
        """``kept`` and ``stands_for``, as ``Indices`` describes them."""
        is_kept = self.is_kept
        kept = numpy.flatnonzero(is_kept)
        numbers = (is_kept.cumsum() - 1).reshape(is_kept.shape)
        # In backward each position adds to its token. Padding adds zeros, which must not all queue for one.
        anywhere = numpy.arange(is_kept.size).reshape(is_kept.shape) % max(len(kept), 1)
        stands_for = numpy.where(self.is_skipped, anywhere, numpy.take_along_axis(numbers, self.owners, 0))
        added = -len(kept) % ROUNDED_TO if len(kept) else ROUNDED_TO
        return numpy.concatenate([kept, numpy.resize(kept if len(kept) else [0], added)]), stands_for

    def sequences(self, kept: ndarray, stands_for: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        """The fields of ``Sequences``."""
        queries = self.is_kept.sum(1)
        is_key = ~self.is_skipped & (queries > 0)[:, None]
        added = numpy.arange(queries.sum(), len(kept))
        ends = (numpy.cumsum([0, *counts, len(added)], dtype=numpy.int32) for counts in (queries, is_key.sum(1)))
        return numpy.concatenate([stands_for[is_key], added]), next(ends), next(ends)
