"""Fill the rows of a batch with documents. Text may go on in the next row; a record with a prompt stays whole."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from autotp.core.errors import UsageError

from .documents import IGNORED, Document, documents
from .sources import Source


class Rows(NamedTuple):
    ids: Tensor
    labels: Tensor
    positions: Tensor  # in each token's document, or in its row if the document began earlier
    lengths: Tensor  # of each row without its padding

    def dealt(self, count: int) -> list[Rows]:
        """Equally many rows for each hand, and about equally many tokens: by length, dealt to and fro."""
        rounds = self.lengths.argsort(descending=True, stable=True).view(-1, count)
        rounds[1::2] = rounds[1::2].flip(1)
        return [Rows(*(tensor[hand.sort().values] for tensor in self)) for hand in rounds.T]

    @property
    def counted(self) -> int:
        return int((self.labels != IGNORED).sum())


class _RowsOfBatch:
    def __init__(self, rows: int, length: int, packs: bool) -> None:
        self._ids = numpy.zeros((rows, length), numpy.int64)
        self._labels = numpy.full((rows, length), IGNORED, numpy.int64)
        self._starts = numpy.zeros((rows, length), bool)
        self._used = numpy.zeros(rows, numpy.int64)
        self._length, self._packs = length, packs
        self._row = 0  # that was last written to

    def add(self, document: Document, start: int) -> int:
        """Add the tokens from ``start`` on, or those of them that fit the first row with room. Returns how many."""
        starts_document = document.entry.starts_document and start == 0
        room = self._length - self._used
        needed = 1 if document.may_be_cut else len(document.ids)
        goes_on = not starts_document and room[self._row] > 0
        has_room = room >= (needed if self._packs else self._length)
        if not (goes_on or has_room.any()):
            return 0
        row = self._row = self._row if goes_on else int(has_room.argmax())
        count = min(int(room[row]), len(document.ids) - start)
        columns = slice(self._used[row], self._used[row] + count)
        self._ids[row, columns] = document.ids[start : start + count]
        self._labels[row, columns] = document.labels[start : start + count]
        self._starts[row, columns.start] = starts_document
        self._used[row] += count
        return count

    def finished(self) -> Rows:
        ids, labels, starts, lengths = map(torch.from_numpy, (self._ids, self._labels, self._starts, self._used))
        columns = torch.arange(self._length)
        positions = columns - (columns * starts).cummax(1).values
        return Rows(ids, labels.masked_fill(positions == 0, IGNORED), positions, lengths)


class _Packer:
    """Documents that add nothing or fit no row are passed over. The survey has counted them."""

    def __init__(self, found: Iterator[Document], packs: bool, first_token: int = 0) -> None:
        self._found, self._packs = found, packs
        self.document = next(found, None)  # the next to be added
        self.token = first_token if self.document and self.document.may_be_cut else 0

    def take(self, rows: int, length: int) -> Rows:
        batch = _RowsOfBatch(rows, length, self._packs)
        while document := self.document:
            if self.token < len(document.ids) and is_usable(document, length):
                added = batch.add(document, self.token)
                if not added:
                    break
                self.token += added
            else:
                self.document, self.token = next(self._found, None), 0
        return batch.finished()


def is_usable(document: Document, length: int) -> bool:
    return (document.may_be_cut or len(document.ids) <= length) and document.counted > 0


def batches(source: Source, entries: int | None, rows: int, length: int, packs: bool = True) -> Iterator[Rows]:
    """The first entries of a file, or all of them, once."""
    packer = _Packer(documents(source, itertools.islice(enumerate(source.entries()), entries)), packs)
    while packer.document:
        yield packer.take(rows, length)


class TokenStream:
    """Documents one after another, starting over when the file ends. The first ``held_out`` entries are left out."""

    def __init__(
        self, source: Source, position: dict[str, Any] | None = None, held_out: int = 0, packs: bool = True
    ) -> None:
        """Unless it ``packs``, each document begins a row."""
        self.source = source
        self._held_out = held_out
        self._length: int | None = None
        if position is None or position["entry"] < held_out:
            position = {"entry": held_out, "token": 0}
        self._packer = _Packer(self._endless(position["entry"]), packs, position["token"])

    @property
    def position(self) -> dict[str, int]:
        assert self._packer.document is not None
        return {"entry": self._packer.document.number, "token": self._packer.token}

    def take(self, rows: int, length: int) -> Rows:
        self._length = length
        return self._packer.take(rows, length)

    def _endless(self, first: int) -> Iterator[Document]:
        while True:
            has_any = first > self._held_out
            for document in documents(self.source, itertools.islice(enumerate(self.source.entries()), first, None)):
                yield document
                has_any = has_any or is_usable(document, self._length or 0)
            if not has_any:
                raise UsageError(f"the data file {self.source.path} gives no tokens")
            first = self._held_out
