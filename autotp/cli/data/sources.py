"""A data file's entries, and the text of each. An entry is a record, or a stretch of plain text."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from autotp.core.errors import UsageError

from . import records
from .fields import Fields, Record, listed
from .layouts import Passage, RecordLayout
from .reading import lines
from .tables import HEADER_ADVICE

SAMPLE = Path(str(resources.files(__package__) / "sample.txt"))
_STRETCH = 2**16  # characters of plain text, about


class DataEntry(NamedTuple):
    place: str
    content: Record | Passage
    starts_document: bool = True


@dataclass(frozen=True)
class Source:
    """A data file. ``field`` names the text in its records, and ``tokenizer`` has the template for chats."""

    path: Path
    field: str | None = None
    tokenizer: Any = None
    only_answers: bool = True  # count in the loss, where a record has them

    @functools.cached_property
    def fields(self) -> Fields | None:
        """``None`` for plain text."""
        if not (self.field or records.has_records(self.path)):
            return None
        return Fields.of(record for _, record in records.records(self.path))

    @functools.cached_property
    def layout(self) -> RecordLayout:
        assert self.fields is not None
        if not self.fields.names:
            raise UsageError(f"the data file {self.path} is empty")
        try:
            return RecordLayout(self._chosen(self.fields), self.tokenizer, self.only_answers)
        except ValueError as error:
            advice = f". {HEADER_ADVICE}" if records.has_header(self.path) else ""
            raise UsageError(f"{self.path}: {error}{advice}") from error

    def _chosen(self, fields: Fields) -> tuple[str, ...]:
        if self.field:
            field = self.field.strip().lower()
            return (field,) if field in fields.names else tuple(map(str.strip, field.split(",", 1)))
        chosen = fields.choose()
        if records.has_header(self.path) and not chosen[0].replace("-", "_").isidentifier():
            raise ValueError(f"{listed(chosen)} may be a title or a first text. If it is a name, pass it as --field")
        return chosen

    def entries(self) -> Iterator[DataEntry]:
        if self.fields is None:
            return _stretches(self.path)
        return itertools.starmap(DataEntry, records.records(self.path))

    def passage(self, entry: DataEntry) -> Passage:
        if isinstance(entry.content, Passage):
            return entry.content
        layout = self.layout
        try:
            passage = layout.render(entry.content)
            passage.text.encode()  # half a surrogate pair is valid JSON, and no text
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{self.path}, {entry.place}: {error}") from error
        return passage


def passages(source: Source) -> Iterator[Passage]:
    """The file's text, a passage at a time."""
    return (passage for passage in map(source.passage, source.entries()) if passage.text.strip())


def _stretches(path: Path) -> Iterator[DataEntry]:
    held: list[str] = []
    start = length = 0
    is_first = True
    for number, line in itertools.dropwhile(lambda each: each[1].isspace(), lines(path)):
        if length > _STRETCH and not line.isspace():
            yield DataEntry(f"line {start}", Passage("".join(held), ends_document=False), is_first)
            held, start, length, is_first = [], 0, 0, False
        held.append(line)
        start, length = start or number, length + len(line)
    if held:
        yield DataEntry(f"line {start}", Passage("".join(held).rstrip()), is_first)
