"""Find out how a file's records are laid out, and render each as text with the parts that count in the loss."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jinja2 import TemplateError

from .records import Record

Messages = list[dict[str, Any]]
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("instruction", "output"))
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}


class Passage(NamedTuple):
    text: str
    ends_document: bool = True
    answers: list[range] | None = None  # the characters that count in the loss, if not all do


def choose_fields(records: Iterable[Record]) -> tuple[str, ...]:
    """The field to train on, or those of a question and its answer. All records have a say."""
    has_text: dict[str, bool] = {}
    for record in records:
        for name, value in record.items():
            is_text = isinstance(value, list) or (isinstance(value, str) and not value.isdigit())
            has_text[name] = has_text.get(name, False) or is_text
    with_text = [name for name, is_text in has_text.items() if is_text]
    known = [name for name in ("text", *_CHAT_FIELDS) if name in has_text]
    pairs = [pair for pair in _PAIRS if has_text.keys() >= set(pair)]
    if not known and len(pairs) == 1:
        return pairs[0]
    if len(known or with_text) == 1:
        return tuple(known or with_text)
    raise ValueError(
        f"cannot tell which of the fields {', '.join(map(repr, has_text))} to train on. "
        "Pass --field NAME, or --field QUESTION,ANSWER"
    )


@dataclass(frozen=True)
class Layout:
    fields: tuple[str, ...]
    tokenizer: Any

    def render(self, record: Record) -> Passage:
        """A record with a null in it gives no text."""
        if missing := [name for name in self.fields if name not in record]:
            raise ValueError(f"no field {missing[0]!r}; it has {', '.join(map(repr, record)) or 'none'}")
        values = [record[name] for name in self.fields]
        if None in values:
            return Passage("")
        if all(isinstance(value, list) for value in values):
            turns = [_messages_of(value) for value in values]
            return self._chat([*turns[0], *turns[1]], len(turns[0])) if len(turns) > 1 else self._chat(turns[0], 0)
        if len(values) == 2:
            values = [str(value) if isinstance(value, (int, float)) else value for value in values]
        for name, value in zip(self.fields, values, strict=True):
            if not isinstance(value, str):
                raise ValueError(
                    f"{name!r} must be text or a list of messages, not {json.dumps(value, default=str):.40}"
                )
        return Passage(values[0]) if len(values) == 1 else self._question_and_answer(record, *values)

    def _question_and_answer(self, record: Record, question: str, answer: str) -> Passage:
        """A prompt runs on into its completion. Other pairs, such as Alpaca's, are a chat if the model knows chats."""
        if self.fields[0] == "instruction" and record.get("input"):
            question = f"{question}\n\n{record['input']}"
        if self.fields != _PAIRS[0]:
            if getattr(self.tokenizer, "chat_template", None):
                return self._chat([{"role": "user", "content": question}, {"role": "assistant", "content": answer}], 0)
            question += "\n\n"
        return Passage(question + answer, answers=[range(len(question), len(question + answer))])

    def _chat(self, messages: Messages, first_answer: int) -> Passage:
        if not getattr(self.tokenizer, "chat_template", None):
            raise ValueError("it holds chat messages, and the model's tokenizer has no chat template")
        text = self._apply_template(messages)
        answers = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index >= first_answer:
                answers.append(self._place_of_turn(messages[: index + 1], text))
        return Passage(text, answers=answers)

    def _place_of_turn(self, messages: Messages, text: str) -> range:
        """Where the last of these messages stands in the whole chat, with its end and without its heading."""
        before = self._apply_template(messages[:-1], add_generation_prompt=True)
        start = len(os.path.commonprefix([text, before]))  # noqa: RUF071
        so_far = self._apply_template(messages)
        if text.startswith(so_far):
            return range(start, len(so_far))
        # The template writes a turn differently when it is the last, as those that drop earlier reasoning do.
        end_token = self.tokenizer.eos_token or ""
        end = text.find(end_token, start) if end_token else -1
        if end < 0:
            raise ValueError("cannot tell where the chat template ends a turn. Pass --loss-on all")
        return range(start, end + len(end_token))

    def _apply_template(self, messages: Messages, **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options) if messages else ""
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from error


def _messages_of(turns: list[Any]) -> Messages:
    """Messages as chat templates take them, also from ShareGPT's turns and from content in parts."""
    messages = []
    for turn in turns:
        message = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
        if "from" in message and "value" in message:
            message = {"role": _SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message["value"]}
        if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
            raise ValueError('each message must be an object with a "role" and a "content", or a "from" and a "value"')
        messages.append(message | {"content": _text_of(message.get("content", ""))})
    return messages


def _text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a message has a part that is not text, such as an image")
    return "".join(texts)  # type: ignore[arg-type]
