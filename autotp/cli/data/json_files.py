"""Read JSON Lines and JSON arrays a record at a time, with one decoder, so that both give the same values."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from autotp.core.errors import UsageError

from .reading import MAX_LINE, lines, open_text, too_long

_BLOCK = 2**16  # characters
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte order marks


class _Number(float):
    """As text, it has the digits that the file has."""

    def __init__(self, digits: str) -> None:
        self._digits = digits

    def __str__(self) -> str:
        return self._digits


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(repeated, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"it has {repeated!r} twice")
    return members


# pandas writes NaN for an empty cell.
DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_Number, parse_constant=lambda _: None)


def values(path: Path, is_lines: bool) -> Iterator[tuple[str, Any]]:
    """Each value with its place. A file that is not declared to be in lines may lay its objects out in any way."""
    with open_text(path) as file:
        stream = _Stream(path, file)
        if stream.takes("["):
            yield from _array(stream)
        elif is_lines:
            yield from _lines(path)
        else:
            while not stream.has_ended():
                yield stream.value()


def _lines(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in lines(path):
        if text := line.removeprefix("\ufeff").strip():
            try:
                yield f"line {number}", DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{path}, line {number}: not one JSON object on a line ({_cause(error)})") from error


def _array(stream: _Stream) -> Iterator[tuple[str, Any]]:
    for number in itertools.count():
        if stream.takes("]"):
            break
        if number and not stream.takes(","):
            raise stream.error("expected a comma or the end of the array")
        yield stream.value()
    if not stream.has_ended():
        raise stream.error("there is more after the end of the array")


def _cause(error: Exception) -> str:
    return "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))


class _Stream:
    """A window on a file's text, which grows until it holds a whole value."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._at = "", 0
        self._line, self._count = 1, 0

    def has_ended(self) -> bool:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._go_to(space.end() if space else self._at)
            if self._at < len(self._text):
                return False
            if not self._read_more():
                return True

    def takes(self, mark: str) -> bool:
        is_next = not self.has_ended() and self._text[self._at] == mark
        self._at += is_next
        return is_next

    def value(self) -> tuple[str, Any]:
        self.has_ended()
        self._count += 1
        place = f"record {self._count} on line {self._line}"
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated string")
                if may_be_cut and len(self._text) - self._at > MAX_LINE:
                    raise too_long(self._path, place) from None
                if not (may_be_cut and self._read_more()):
                    self._go_to(error.pos)
                    raise self.error(error.msg) from error
            except (ValueError, RecursionError) as error:
                raise self.error(_cause(error)) from error
        if end - self._at > MAX_LINE:
            raise too_long(self._path, place)
        self._go_to(end)
        return place, value

    def error(self, cause: str) -> UsageError:
        return UsageError(f"cannot read the data file {self._path}: line {self._line} is not JSON ({cause})")

    def _go_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """The window doubles, so that decoding a value again and again takes linear time."""
        more = self._file.read(max(_BLOCK, min(len(self._text) - self._at, MAX_LINE // 2)))
        if "\0" in more:
            raise UnicodeError
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
