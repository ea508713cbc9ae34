"""Turn a data file into rows of tokens."""

from __future__ import annotations

import functools
import hashlib
import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotp.core.errors import UsageError

from . import records
from .layouts import Layout, Passage, choose_fields

SAMPLE = Path(str(resources.files(__package__) / "sample.txt"))
IGNORED = -100  # the label of a token that does not count in the loss
_PASSAGE = 2**16  # plain text is tokenised in passages of about this many characters
_SHOWN = 600  # characters of the example
Token = tuple[int, int, bool]  # its id, its label, and whether a document starts with it


@dataclass(frozen=True)
class Source:
    """A data file. ``field`` names the text in its records, and ``tokenizer`` has the template for chats."""

    path: Path
    field: str | None = None
    tokenizer: Any = None
    only_answers: bool = True  # count in the loss, where a record has them

    @functools.cached_property
    def layout(self) -> Layout | None:
        """``None`` for plain text."""
        if not (self.field or records.has_records(self.path)):
            return None
        found = (record for _, record in records.records(self.path))
        first = next(found, None)
        if first is None:
            raise UsageError(f"the data file {self.path} is empty")
        if self.field:
            return Layout((self.field,) if self.field in first else tuple(self.field.split(",", 1)), self.tokenizer)
        try:
            return Layout(choose_fields(itertools.chain([first], found)), self.tokenizer)
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"{self.path}: {error}") from error


def passages(source: Source) -> Iterator[Passage]:
    """The file's text, a passage at a time."""
    if source.layout is None:
        yield from _plain_text(records.lines(source.path))
        return
    for place, record in records.records(source.path):
        try:
            passage = source.layout.render(record)
            passage.text.encode()  # half a surrogate pair is valid JSON, and no text
        except ValueError as error:
            raise UsageError(f"{source.path}, {place}: {error}") from error
        if passage.text.strip():
            yield passage if source.only_answers else passage._replace(answers=None)


def _plain_text(lines: Iterator[tuple[int, str]]) -> Iterator[Passage]:
    text = ""
    for _, line in itertools.dropwhile(lambda entry: entry[1].isspace(), lines):
        if len(text) > _PASSAGE and not line.isspace():
            yield Passage(text, ends_document=False)
            text = ""
        text += line
    if text:
        yield Passage(text.rstrip())


def require_text(source: Source, held_out: int = 0) -> None:
    """Read the whole file, so that a bad line stops the run before training and not in the middle."""
    has_answers = [passage.answers != [] for passage in passages(source)]
    if not has_answers:
        raise UsageError(f"the data file {source.path} is empty")
    if len(has_answers) <= held_out:
        raise UsageError(f"--held-out {held_out} leaves nothing of the {len(has_answers)} documents in {source.path}")
    if not any(has_answers[held_out:]):
        raise UsageError(
            f"the chats in {source.path} have no assistant's turn. To train on the rest, pass --loss-on all"
        )


def describe(source: Source) -> str:
    """What was chosen, and the first document as the model gets it."""
    chosen = "plain text" if source.layout is None else " and ".join(map(repr, source.layout.fields))
    text, _, answers = next(passages(source))
    for answer in reversed(answers or ()):
        text = f"{text[: answer.start]}[[{text[answer.start : answer.stop]}]]{text[answer.stop :]}"
    counted = "" if answers is None else ", where the loss counts what is in [[ ]]"
    return f"{source.path.name}: training on {chosen}. The first document{counted}:\n{text[:_SHOWN]!r}"


class Rows(NamedTuple):
    ids: Tensor
    labels: Tensor
    positions: Tensor  # in each token's document, or in its row if the document began earlier

    @staticmethod
    def of(tokens: list[Token], rows: int, length: int) -> Rows:
        """What the tokens leave over is padding."""
        padding = [(0, IGNORED, False)] * (rows * length - len(tokens))
        ids, labels, starts = torch.tensor(tokens + padding).view(rows, length, 3).permute(2, 0, 1).contiguous()
        columns = torch.arange(length)
        positions = columns - (columns * starts).cummax(1).values
        return Rows(ids, labels.masked_fill(positions == 0, IGNORED), positions)

    def chunk(self, count: int) -> list[Rows]:
        return [Rows(*parts) for parts in zip(*(tensor.chunk(count) for tensor in self), strict=True)]

    @property
    def counted(self) -> int:
        return int((self.labels != IGNORED).sum())


def _tokens_of(passage: Passage, tokenizer: Any, starts_document: bool) -> Iterator[Token]:
    """A document gets the end token, which counts in the loss unless its last answer has one."""
    text, ends_document, answers = passage
    encoded = tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=answers is not None)
    ids = encoded["input_ids"]
    counts, end_counts = [True] * len(ids), True
    if answers is not None:
        counts = [any(stop - 1 in answer for answer in answers) for _, stop in encoded["offset_mapping"]]
        end_counts = any(counts[-1:]) and str(tokenizer.eos_token) not in text[answers[-1].start :]
    if ends_document and tokenizer.eos_token_id is not None:
        ids, counts = [*ids, tokenizer.eos_token_id], [*counts, end_counts]
    for index, (token, counted) in enumerate(zip(ids, counts, strict=True)):
        yield token, token if counted else IGNORED, starts_document and index == 0


def _tokenised(found: Iterable[Passage], tokenizer: Any, skipped: int = 0) -> Iterator[tuple[int, Iterator[Token]]]:
    starts_document = True
    for number, passage in enumerate(found):
        if number >= skipped:
            yield number, _tokens_of(passage, tokenizer, starts_document)
        starts_document = passage.ends_document


def batches(source: Source, documents: int | None, rows: int, length: int) -> Iterator[Rows]:
    """The first documents of a file, or all of them, once."""
    tokenised = _tokenised(itertools.islice(passages(source), documents), source.tokenizer)
    stream = itertools.chain.from_iterable(tokens for _, tokens in tokenised)
    while tokens := list(itertools.islice(stream, rows * length)):
        yield Rows.of(tokens, rows, length)


class Tokens:
    """Documents one after another, starting over when the file ends. The first ``held_out`` are left out."""

    def __init__(self, source: Source, position: dict[str, Any] | None = None, held_out: int = 0) -> None:
        """It goes on from an earlier ``position``, if that was in the same text."""
        self.source = source
        self.held_out = held_out
        digest = hashlib.sha256()
        for passage in passages(source):
            digest.update(passage.text.encode())
        self.position: dict[str, Any] = {"sha256": digest.hexdigest(), "passage": held_out, "token": 0}
        if position and position["sha256"] != self.position["sha256"]:
            warnings.warn(
                f"autotp: the checkpoint was trained on other text, so {source.path} starts at its top", stacklevel=2
            )
        elif position and position["passage"] >= held_out:
            self.position = dict(position)
        self._stream = self._tokens()

    def take(self, rows: int, length: int) -> Rows:
        return Rows.of(list(itertools.islice(self._stream, rows * length)), rows, length)

    def _tokens(self) -> Iterator[Token]:
        passage, token = self.position["passage"], self.position["token"]
        while True:
            has_tokens = passage > self.held_out or token > 0
            for number, tokens in _tokenised(passages(self.source), self.source.tokenizer, passage):
                for taken, value in enumerate(itertools.islice(tokens, token, None), token + 1):
                    has_tokens |= taken > 1  # more than the end token
                    self.position.update(passage=number, token=taken)
                    yield value
                token = 0
            if not has_tokens:
                raise UsageError(f"the data file {self.source.path} gives no tokens")
            passage = self.held_out
