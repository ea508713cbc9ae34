"""Sets of indices, stored as sorted half-open spans."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .extents import divide_rounding_up

Span = tuple[int, int]


@dataclass(frozen=True)
class Spans:
    """A set of integers. Spans are sorted, not empty and never touch, so equal sets compare equal."""

    spans: tuple[Span, ...] = ()

    @staticmethod
    def of(spans: Iterable[Span]) -> Spans:
        """The set that these spans cover. They may be empty, overlap and come in any order."""
        merged: list[Span] = []
        for start, stop in sorted(spans):
            if start >= stop:
                continue
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
            else:
                merged.append((start, stop))
        return Spans(tuple(merged))

    @staticmethod
    def span(start: int, stop: int) -> Spans:
        return Spans.of([(start, stop)])

    @staticmethod
    def union(sets: Iterable[Spans]) -> Spans:
        return Spans.of(itertools.chain.from_iterable(sets))

    def __iter__(self) -> Iterator[Span]:
        return iter(self.spans)

    def __bool__(self) -> bool:
        return bool(self.spans)

    def __or__(self, other: Spans) -> Spans:
        return Spans.of(self.spans + other.spans)

    def __and__(self, other: Spans) -> Spans:
        shared = []
        ours = theirs = 0
        while ours < len(self.spans) and theirs < len(other.spans):
            our_start, our_stop = self.spans[ours]
            their_start, their_stop = other.spans[theirs]
            shared.append((max(our_start, their_start), min(our_stop, their_stop)))
            if our_stop < their_stop:
                ours += 1
            else:
                theirs += 1
        return Spans.of(shared)

    def __sub__(self, other: Spans) -> Spans:
        if not self:
            return self
        gap_starts = [self.spans[0][0], *(stop for _, stop in other)]
        gap_stops = [*(start for start, _ in other), self.spans[-1][1]]
        return self & Spans.of(zip(gap_starts, gap_stops, strict=True))

    def __le__(self, other: Spans) -> bool:
        return self & other == self

    def __str__(self) -> str:
        return ",".join(f"{start}:{stop}" for start, stop in self)

    @property
    def count(self) -> int:
        return sum(stop - start for start, stop in self)

    def position(self, index: int) -> int:
        """How many members are smaller than ``index``: where it sits once the set is packed together."""
        return sum(min(stop, index) - start for start, stop in self if start < index)

    def take(self, first: int, last: int) -> Spans:
        """The members at these positions of the packed set."""
        spans = []
        seen = 0
        for start, stop in self:
            spans.append((start + max(first - seen, 0), min(start + last - seen, stop)))
            seen += stop - start
        return Spans.of(spans)

    def shift(self, offset: int) -> Spans:
        return Spans(tuple((start + offset, stop + offset) for start, stop in self))

    def scale(self, factor: int) -> Spans:
        """The set in which each member has become a block of ``factor`` indices."""
        return Spans(tuple((start * factor, stop * factor) for start, stop in self))

    def coarsen(self, factor: int) -> Spans:
        """The blocks of ``factor`` indices that hold a member."""
        return Spans.of((start // factor, divide_rounding_up(stop, factor)) for start, stop in self)

    def tile(self, period: int, times: int) -> Spans:
        """The set repeated ``times`` times, each ``period`` after the last."""
        return Spans.union(self.shift(repeat * period) for repeat in range(times))
