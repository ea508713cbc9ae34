"""Read a text or JSON Lines file into rows of tokens."""

from __future__ import annotations

import hashlib
import itertools
import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, TextIO

import torch
from jinja2 import TemplateError

from autotp.core.errors import UsageError

SAMPLE = Path(str(resources.files(__package__) / "sample.txt"))
MAX_LINE = 16 * 2**20  # characters
_PASSAGE = 2**16  # plain text is tokenised in passages of about this many characters
_JSON = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Source:
    """A data file. ``field`` names the text in its records, and ``tokenizer`` has the template for chats."""

    path: Path
    field: str | None = None
    tokenizer: Any = None


def passages(source: Source) -> Iterator[tuple[str, bool]]:
    """The file's text, a passage at a time, each with whether a document ends there. Only one is in memory."""
    path = source.path
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = _lines(path, file)
            if source.field or path.suffix.lower() in _JSON:
                yield from _records(source, lines)
            else:
                yield from _plain_text(lines)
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


def _plain_text(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[str, bool]]:
    text = ""
    for _, line in itertools.dropwhile(lambda entry: entry[1].isspace(), lines):
        if len(text) > _PASSAGE and not line.isspace():
            yield text, False
            text = ""
        text += line
    if text:
        yield text.rstrip(), True


def _records(source: Source, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[str, bool]]:
    field = source.field
    for number, line in lines:
        if line.isspace():
            continue
        try:
            record = _parse(line.removeprefix("\ufeff"))  # files that were joined keep their marks
            field = field or _field_of(record)
            text = _text_of(record, field, source.tokenizer)
        except ValueError as error:
            raise UsageError(f"{source.path}, line {number}: {error}") from error
        if text.strip():
            yield text, True


def _parse(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not one JSON object on a line ({getattr(error, 'msg', 'nested too deeply')})") from error
    if not isinstance(record, dict):
        raise ValueError(f"expected one JSON object on a line, found {type(record).__name__}")
    return record


def _field_of(record: dict[str, Any]) -> str:
    """The first record decides for the file."""
    found: list[str] = [key for key in ("text", "messages") if key in record]
    found = found or [key for key, value in record.items() if isinstance(value, (str, list))]
    if len(found) != 1:
        raise ValueError(f"cannot tell which of the fields {', '.join(map(repr, record))} to train on. Pass --field")
    return found[0]


def _text_of(record: dict[str, Any], field: str, tokenizer: Any) -> str:
    if field not in record:
        raise ValueError(f"no field {field!r}; it has {', '.join(map(repr, record)) or 'none'}")
    value = record[field]
    if isinstance(value, list):
        value = _chat(value, tokenizer)
    if not isinstance(value, str):
        raise ValueError(f"{field!r} must be text or a list of messages, not {json.dumps(value):.40}")
    value.encode()  # half a surrogate pair is valid JSON, and no text
    return value


def _chat(messages: list[Any], tokenizer: Any) -> str:
    if not all(isinstance(each, dict) and isinstance(each.get("role"), str) and "content" in each for each in messages):
        raise ValueError('each message must be an object with a "role" and a "content"')
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("it holds chat messages, and the model's tokenizer has no chat template")
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False) if messages else ""
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the chat template refuses these messages: {error}") from error


def require_text(source: Source) -> None:
    """Read the whole file, so that a bad line stops the run before training and not in the middle."""
    if not sum(1 for _ in passages(source)):
        raise UsageError(f"the data file {source.path} is empty")


class Tokens:
    """Documents joined by the end token, starting over when the file ends."""

    def __init__(self, source: Source, position: dict[str, Any] | None = None) -> None:
        """It goes on from an earlier ``position``, if that was in the same text."""
        self.source = source
        self.tokenizer = source.tokenizer
        digest = hashlib.sha256()
        for text, _ in passages(source):
            digest.update(text.encode())
        self.position: dict[str, Any] = {"sha256": digest.hexdigest(), "passage": 0, "token": 0}
        if position and position["sha256"] != self.position["sha256"]:
            warnings.warn(
                f"autotp: the checkpoint was trained on other text, so {source.path} starts at its top", stacklevel=2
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
            for number, (text, ends) in itertools.islice(enumerate(passages(self.source)), passage, None):
                ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
                seen += len(ids)
                if ends:
                    ids += end
                for taken, value in enumerate(ids[token:], token + 1):
                    self.position.update(passage=number, token=taken)
                    yield value
                token = 0
            if not seen:
                raise UsageError(f"the data file {self.source.path} gives no tokens")
            passage = 0
