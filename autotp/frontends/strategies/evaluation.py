"""Evaluate each row once. ``DistributedSampler`` repeats rows until all ranks have equally many."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler


class _WithoutTheRepeatedRow(BatchSampler):
    """Ranks must have equally many batches, so a last one that would be empty takes a row from the one before."""

    def __iter__(self) -> Iterator[list[int]]:
        rows = list(self.sampler)[:-1]
        starts = list(range(0, len(rows), self.batch_size))
        if len(starts) < len(self):
            starts.append(len(rows) - 1)
        return (rows[start:stop] for start, stop in itertools.pairwise([*starts, len(rows)]))


def leave_out_repeated_rows(loader: Any) -> None:
    """A rank keeps its repeated row only if it would otherwise have fewer rows than batches."""
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is not BatchSampler or batches.drop_last or not isinstance(batches.sampler, DistributedSampler):
        return
    sampler: Any = batches.sampler
    real_rows = math.ceil((len(sampler.dataset) - sampler.rank) / sampler.num_replicas)
    if len(batches) <= real_rows < len(sampler):
        batches.__class__ = _WithoutTheRepeatedRow
