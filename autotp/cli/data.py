"""Read a text or JSON Lines file into rows of tokens."""

from __future__ import annotations

import hashlib
import itertools
import json
import warnings
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any, TextIO

import torch

from ..errors import UsageError

SAMPLE = Path(str(resources.files(__package__) / "sample.txt"))
MAX_LINE = 16 * 2**20  # characters
_CHUNK = 2**16  # plain text is tokenised in runs of lines of about this many characters
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def passages(path: Path) -> Iterator[tuple[str, bool]]:
    """The file's text, each piece with whether a document ends there. Only one piece is in memory at a time."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = _lines(path, file)
            yield from _records(path, lines) if path.suffix.lower() in _JSON_SUFFIXES else _chunks(lines)
    except OSError as error:
        raise UsageError(f"cannot read the data file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"the data file {path} is not UTF-8 text. Save it as UTF-8") from error


def _lines(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise UsageError(f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters")
        if "\0" in line:
            raise UsageError(f"the data file {path} is not UTF-8 text. Save it as UTF-8")
        yield number, line


def _chunks(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[str, bool]]:
    text = ""
    for _, line in itertools.dropwhile(lambda entry: entry[1].isspace(), lines):
        if len(text) > _CHUNK and not line.isspace():
            yield text, False
            text = ""
        text += line
    if text:
        yield text.rstrip(), True


def _records(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[str, bool]]:
    for number, line in lines:
        if line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            raise UsageError(f"{path}, line {number}: not one JSON object on a line ({cause})") from error
        if not isinstance(record, dict) or not isinstance(record.get("text"), str):
            found = f"the fields {', '.join(map(repr, record))}" if isinstance(record, dict) else type(record).__name__
            raise UsageError(f'{path}, line {number}: expected an object with a "text" string, found {found}')
        if record["text"].strip():
            yield record["text"], True


def require_text(path: Path) -> None:
    """Read the whole file, so that a bad line stops the run before training and not in the middle."""
    if not sum(1 for _ in passages(path)):
        raise UsageError(f"the data file {path} is empty")


class Tokens:
    """Documents joined by the end token, starting over when the file ends."""

    def __init__(self, path: Path, tokenizer: Any, position: dict[str, Any] | None = None) -> None:
        """It goes on from an earlier ``position``, if that was in the same text."""
        self.path, self.tokenizer, digest = path, tokenizer, hashlib.sha256()
        for text, _ in passages(path):
            digest.update(text.encode(errors="replace"))
        self.position: dict[str, Any] = {"sha256": digest.hexdigest(), "passage": 0, "token": 0}
        if position and position["sha256"] != self.position["sha256"]:
            warnings.warn(
                f"autotp: the checkpoint was trained on other text, so {path} starts at its top", stacklevel=2
            )
        elif position:
            self.position = dict(position)
        self._stream = self._tokens()

    def take(self, rows: int, length: int) -> torch.Tensor:
        return torch.tensor(list(itertools.islice(self._stream, rows * length))).view(rows, length)

    def _tokens(self) -> Iterator[int]:
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        passage, token = self.position["passage"], self.position["token"]
        while True:
            seen = passage + token
            for number, (text, ends) in itertools.islice(enumerate(passages(self.path)), passage, None):
                ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
                seen += len(ids)
                for taken, value in enumerate((ids + end * ends)[token:], token + 1):
                    self.position.update(passage=number, token=taken)
                    yield value
                token = 0
            if not seen:
                raise UsageError(f"the data file {self.path} gives no tokens")
            passage = 0
