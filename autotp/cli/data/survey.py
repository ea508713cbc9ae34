"""Go through a whole data file before training: stop at a bad record, and count what is used and what is left out."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh, shared_errors

from .documents import Document, documents
from .fields import listed
from .sources import DataEntry, Source, passages

_ROUND = 64  # the default length is a multiple of this
_FOR_TEXT = 1024  # the most that it is for text, which may be cut
_ALWAYS_ALLOWED = 2048  # a longer record does not set it if it is over twice as long as 99 in 100
_SHOWN = 600  # characters of the example
_TEXT, _WHOLE, _EMPTY, _NO_ANSWER = "text", "whole", "no text", "no answer"


@dataclass
class Survey:
    source: Source
    digest: str  # of the entries, whatever the file's name, format or compression
    # By kind and length, for the entries after the held-out ones:
    records: Counter[tuple[str, int]]
    labels: Counter[tuple[str, int]]
    first: dict[tuple[str, int], tuple[int, str]]  # its number and place

    @staticmethod
    def of(source: Source, entries: slice = slice(0, None), mesh: Mesh | None = None) -> Survey:
        """The ranks of a ``mesh`` share the work, and each of them must call this."""
        mesh, digest = mesh or Mesh.seen_by(0), hashlib.sha256()
        found: dict[tuple[str, int], list] = {}
        wanted = range(entries.start or 0, entries.stop or 2**62)[mesh.rank :: mesh.size]

        def own_entries() -> Iterator[tuple[int, DataEntry]]:
            for number, entry in enumerate(source.entries()):
                digest.update(json.dumps(entry.content, default=str).encode())
                if number in wanted:
                    yield number, entry

        with shared_errors(mesh):
            for document in documents(source, own_entries()):
                key = _kind_of(document), len(document.ids)
                counts = found.setdefault(key, [0, 0, document.number, document.entry.place])
                counts[0] += 1
                counts[1] += document.counted
        mesh.require_same(f"the data file {source.path}", {"its digest": digest.hexdigest()})
        survey = Survey(source, digest.hexdigest(), Counter(), Counter(), {})
        for text in mesh.exchange(json.dumps(list(found.items()))):
            for (kind, length), (records, labels, number, place) in json.loads(text):
                survey.records[kind, length] += records
                survey.labels[kind, length] += labels
                survey.first[kind, length] = min(survey.first.get((kind, length), (number, place)), (number, place))
        return survey

    def default_length(self, positions: float) -> int:
        """Room for the longest record, unless it is a rare giant or the model has fewer ``positions``."""
        lengths = sorted((length, count) for (kind, length), count in self.records.items() if kind == _WHOLE)
        left, usual = 0.99 * sum(count for _, count in lengths), 0
        for length, count in lengths:
            usual, left = length if left > 0 else usual, left - count
        limit = min(max(2 * usual, _ALWAYS_ALLOWED), positions)
        needs = [length for length, _ in lengths if length <= limit] or [length for length, _ in lengths]
        needs += [min(length, _FOR_TEXT) for kind, length in self.records if kind == _TEXT]
        return int(min(_ROUND * math.ceil(max([*needs, 1]) / _ROUND), positions))

    def require_enough(self, length: float) -> None:
        left_out = self._left_out(length)
        if all(kind == _EMPTY for kind, _ in self.records):
            raise UsageError(f"the data file {self.source.path} is empty")
        if 2 * sum(count for count, _ in left_out.values()) > self.records.total():
            advice = ["To train on the rest, pass --loss-on all"] * (f"with {_NO_ANSWER}" in left_out)
            longest = max(size for _, size in self.records)
            advice += [f"The longest needs --seq-len {longest}, if the model allows it"] * (longest > length)
            problem = f"most of the {self.records.total():,} records in {self.source.path} would add nothing"
            raise UsageError(". ".join([f"{problem}: {_in_words(left_out)}", *advice]))

    def describe(self, length: int) -> str:
        """What counts, and what does not."""
        source = self.source
        used = [key for key in self.records if _reason(*key, length) is None]
        tokens = sum(self.records[key] * key[1] for key in used)
        labels = sum(self.labels[key] for key in used)
        what = "plain text"
        if source.fields:
            names = " and ".join(map(repr, source.layout.names))
            what = f"{names} of {sum(self.records[key] for key in used):,} of {self.records.total():,} records"
        lines = [f"{source.path.name}: {what}, {tokens:,} tokens, of which {labels:,} count. Rows have {length:,}."]
        if left_out := self._left_out(length):
            lines.append(f"Left out: {_in_words(left_out)}.")
        if source.fields and (unused := source.fields.unused_beside(source.layout.names)):
            lines.append(f"Fields that are not used: {listed(unused)}.")
        return "\n".join(lines)

    def example(self) -> str:
        """The first document, as the model gets it."""
        first = next(passages(self.source))
        text = first.text[:_SHOWN]
        for answer in reversed([each for each in first.answers or () if each.start < _SHOWN]):
            text = f"{text[: answer.start]}[[{text[answer.start : answer.stop]}]]{text[answer.stop :]}"
        counted = "" if first.answers is None else ", where the loss counts what is in [[ ]]"
        return f"The first document{counted}:\n{text!r}"

    def _left_out(self, length: float) -> dict[str, tuple[int, str]]:
        """For each reason, how many records and the place of the first."""
        left_out: dict[str, tuple[int, str]] = {}
        for key in sorted(self.records, key=self.first.__getitem__):
            if reason := _reason(*key, length):
                count, place = left_out.get(reason, (0, self.first[key][1]))
                left_out[reason] = count + self.records[key], place
        return left_out


def _kind_of(document: Document) -> str:
    if not document.passage.text.strip():
        return _EMPTY
    if document.passage.answers == [] or (len(document.ids) and not document.counted):
        return _NO_ANSWER
    return _TEXT if document.may_be_cut else _WHOLE


def _reason(kind: str, size: int, length: float) -> str | None:
    """Why such a record is left out."""
    if kind in (_EMPTY, _NO_ANSWER):
        return f"with {kind}"
    return f"longer than {length:,} tokens" if kind == _WHOLE and size > length else None


def _in_words(left_out: dict[str, tuple[int, str]]) -> str:
    return "; ".join(f"{count:,} {reason} (the first is {place})" for reason, (count, place) in left_out.items())


def require_text(source: Source, entries: slice = slice(0, None), mesh: Mesh | None = None) -> Survey:
    """The survey of a file that has something to train on, at some length."""
    survey = Survey.of(source, entries, mesh)
    if entries.start and not survey.records:
        raise UsageError(f"--held-out {entries.start} leaves nothing of {source.path}")
    survey.require_enough(math.inf)
    return survey
