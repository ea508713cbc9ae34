"""Tokenise passages, with the tokens that begin and end a document, and the labels."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy

from autotp.core.errors import UsageError

from .layouts import Passage
from .sources import DataEntry, Source

IGNORED = -100  # the label of a token that does not count in the loss
_PART = 2**17  # characters that are tokenised at once. A tokenizer needs over a hundred bytes for each
_MARGIN = 256  # characters on either side of a part, by which its tokens are those of the whole text
_MOST_AT_ONCE = 256  # passages, which the tokenizer spreads over the cores


class Document(NamedTuple):
    """An entry's tokens."""

    number: int
    entry: DataEntry
    passage: Passage
    ids: numpy.ndarray
    labels: numpy.ndarray

    @property
    def may_be_cut(self) -> bool:
        return self.passage.kind == "document"

    @property
    def counted(self) -> int:
        """Nothing predicts a document's first token."""
        return int(numpy.count_nonzero(self.labels[self.entry.starts_document :] != IGNORED))


def documents(source: Source, entries: Iterable[tuple[int, DataEntry]]) -> Iterator[Document]:
    """Without a tokenizer they have no tokens."""
    tokenizer = source.tokenizer
    begin = _begin_tokens(tokenizer) if tokenizer else []
    for group in _groups((number, entry, source.passage(entry)) for number, entry in entries):
        encoded = _encoded(tokenizer, [passage for _, _, passage in group])
        for (number, entry, passage), (ids, ends) in zip(group, encoded, strict=True):
            labels = ids if passage.answers is None else numpy.where(_is_in(passage.answers, ends - 1), ids, IGNORED)
            if len(ids):
                needs_begin = entry.starts_document and passage.kind != "chat"  # a template writes its own
                first = begin if needs_begin and ids[: len(begin)].tolist() != begin else []
                last, last_labels = _end_of(passage, labels, tokenizer)
                ids, labels = _joined(first, ids, last), _joined([IGNORED] * len(first), labels, last_labels)
            yield Document(number, entry, passage, ids, labels)


def _groups(rendered: Iterator[tuple[int, DataEntry, Passage]]) -> Iterator[list[tuple[int, DataEntry, Passage]]]:
    group, length = [], 0
    for each in rendered:
        group.append(each)
        length += len(each[2].text)
        if length > _PART or len(group) == _MOST_AT_ONCE:
            yield group
            group, length = [], 0
    if group:
        yield group


def _begin_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text."""
    encoded = tokenizer("0", return_special_tokens_mask=True)
    tokens = zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
    return [token for token, _ in itertools.takewhile(lambda each: each[1], tokens)]


def _end_of(passage: Passage, labels: numpy.ndarray, tokenizer: Any) -> tuple[list[int], list[int]]:
    """A document gets the end token, which counts in the loss unless its last answer has one."""
    end = tokenizer.eos_token_id
    if end is None or not passage.ends_document:
        return [], []
    if passage.answers is None:
        return [end], [end]
    counts = labels[-1] != IGNORED and tokenizer.eos_token not in passage.text[passage.answers[-1].start :]
    return [end], [end if counts else IGNORED]


def _joined(*parts: Any) -> numpy.ndarray:
    return numpy.concatenate([numpy.asarray(part, numpy.int32) for part in parts])


def _is_in(spans: list[range], characters: numpy.ndarray) -> numpy.ndarray:
    edges = [edge for span in spans for edge in (span.start, span.stop)]
    return numpy.searchsorted(edges, characters, side="right") % 2 == 1


def _encoded(tokenizer: Any, passages: list[Passage]) -> Iterator[tuple[numpy.ndarray, numpy.ndarray]]:
    """Each passage's ids and, if it has answers, the character at which each token ends."""
    texts = [passage.text if passage.text.strip() and tokenizer else "" for passage in passages]
    has_answers = any(passage.answers is not None for passage in passages)
    if tokenizer and has_answers and not tokenizer.is_fast:
        raise UsageError("this model's tokenizer cannot tell which tokens are an answer's. Pass --loss-on all")
    is_long = [len(text) > _PART and tokenizer.is_fast for text in texts]
    short = [text for text, long in zip(texts, is_long, strict=True) if text and not long]
    encoded = _call(tokenizer, short, has_answers) if short else {}
    ids, offsets = iter(encoded.get("input_ids", ())), iter(encoded.get("offset_mapping", ()))
    for text, long in zip(texts, is_long, strict=True):
        if long:
            yield _in_parts(tokenizer, text)
        elif text:
            yield _joined(next(ids)), _joined([end for _, end in next(offsets, ())])
        else:
            yield _joined([]), _joined([])


def _call(tokenizer: Any, text: str | list[str], with_offsets: bool) -> Any:
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    return tokenizer(text, return_offsets_mapping=with_offsets, **options)


def _in_parts(tokenizer: Any, text: str) -> tuple[numpy.ndarray, numpy.ndarray]:
    """A part takes the tokens that end in it. The next goes on from the end of the last of those."""
    ids, ends, done = [], [], 0
    for stop in range(_PART, len(text) + _PART, _PART):
        start = max(done - _MARGIN, stop - 2 * _PART, 0)
        encoded = _call(tokenizer, text[start : stop + _MARGIN], with_offsets=True)
        own_ends = _joined([start + end for _, end in encoded["offset_mapping"]])
        is_own = (own_ends > done) & (own_ends <= stop)
        ids.append(_joined(encoded["input_ids"])[is_own])
        ends.append(own_ends[is_own])
        done = int(ends[-1].max(initial=done))
    return _joined(*ids), _joined(*ends)
