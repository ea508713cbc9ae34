"""Render a record as text, with the parts that count in the loss."""

from __future__ import annotations

import json
import re
from typing import Any, Literal, NamedTuple

from . import fields
from .chats import Template
from .fields import Record, is_filled, listed
from .messages import KNOWN_ROLES, Turn, parsed, text_of, tools_of, turn_of

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)


class Passage(NamedTuple):
    text: str
    ends_document: bool = True
    answers: list[range] | None = None  # the characters that count in the loss, if not all do
    kind: Literal["document", "pair", "chat"] = "document"  # only a document may be cut between rows


class RecordLayout:
    """``names`` are the field to train on, or those of a question and its answer."""

    def __init__(self, names: tuple[str, ...], tokenizer: Any, only_answers: bool) -> None:
        self.names = names
        self._has_template = bool(getattr(tokenizer, "chat_template", None))
        self._template = Template(tokenizer)
        self._only_answers = only_answers

    def render(self, record: Record) -> Passage:
        """A record with a null in it gives no text."""
        if missing := [name for name in self.names if name not in record]:
            raise ValueError(f"no field {missing[0]!r}; it has {listed(record)}")
        if any(record[name] is None for name in self.names):
            return Passage("")
        values = [self._value(record, name) for name in self.names]
        if len(values) == 1:
            passage = Passage(values[0]) if isinstance(values[0], str) else self._chat(record, _turns(values[0]))
        else:
            passage = self._question_and_answer(record, *values)
        return passage if self._only_answers else passage._replace(answers=None)

    def _value(self, record: Record, name: str) -> str | list[Any]:
        value = record[name]
        if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value) and name != "text":
            value = parsed(value, f"the chat in {name!r}")
        if isinstance(value, (str, list)):
            return value
        if len(self.names) > 1 and isinstance(value, (int, float, dict)):
            return [value] if isinstance(value, dict) else text_of(value)
        raise ValueError(f"{name!r} must be text or a list of messages, not {json.dumps(value, default=str):.40}")

    def _question_and_answer(self, record: Record, question: str | list[Any], answer: str | list[Any]) -> Passage:
        """A prompt runs on into its completion. Other pairs, such as Alpaca's, are a chat if the model knows chats."""
        if self.names[0] == "instruction" and isinstance(question, str):
            question = "\n\n".join([question, *_texts(record, fields.CONTEXT, but=self.names)])
        needs_chat = any(is_filled(record.get(name)) for name in (*fields.TOOLS, *fields.REASONING, "history"))
        needs_chat |= self._has_template and self.names != fields.JOINED
        if isinstance(question, str) and isinstance(answer, str) and not needs_chat:
            question = "\n\n".join([*_texts(record, fields.SYSTEM, but=self.names), question])
            question += "" if self.names == fields.JOINED else "\n\n"
            answers = [range(len(question), len(question + answer))] if answer.strip() else []
            return Passage(question + answer, answers=answers, kind="pair")
        asked = [turn._replace(counts=False) for turn in _turns(question, "user")]
        answered = _turns(answer, "assistant")
        if len(answered) > len(asked) and _same(asked, answered):  # it repeats the question
            answered = answered[len(asked) :]
        return self._chat(record, [*asked, *answered])

    def _chat(self, record: Record, turns: list[Turn]) -> Passage:
        if not turns:
            return Passage("")
        for reasoning in _texts(record, fields.REASONING, but=self.names):
            if turns[-1].message["role"] != "assistant":
                raise ValueError("it has reasoning, and does not end with an answer that it could belong to")
            turns[-1] = turn_of(turns[-1].message | {"content": _with_reasoning(turns[-1], reasoning)})
        first = int(turns[0].message["role"] == "system")
        turns[first:first] = _history(record.get("history"))
        for system in _texts(record, fields.SYSTEM, but=self.names):
            if turns[0].message != (message := {"role": "system", "content": system}):
                turns.insert(0, Turn(message, False))
        unknown = {turn.message["role"] for turn in turns} - KNOWN_ROLES
        if unknown and self._only_answers:
            raise ValueError(f"cannot tell whether the role {min(unknown)!r} answers. Rename it, or pass --loss-on all")
        if not self._only_answers:
            turns = [turn._replace(counts=False) for turn in turns]  # there is nothing to find
        tools = [tool for name in fields.TOOLS if is_filled(record.get(name)) for tool in tools_of(record[name])]
        variables = parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(variables, dict):
            raise ValueError("chat_template_kwargs must be an object")
        text, answers = self._template.apply(turns, tools, variables)
        return Passage(text, answers=answers, kind="chat")


def _turns(value: str | list[Any], role: str = "") -> list[Turn]:
    return list(map(turn_of, [{"role": role, "content": value}] if isinstance(value, str) else value))


def _same(beginning: list[Turn], turns: list[Turn]) -> bool:
    return all(first.message == second.message for first, second in zip(beginning, turns, strict=False))


def _with_reasoning(turn: Turn, reasoning: str) -> list[Any]:
    return [{"type": "reasoning", "text": reasoning}, turn.message["content"]]


def _texts(record: Record, names: tuple[str, ...], but: tuple[str, ...]) -> list[str]:
    values = {name: record[name] for name in names if name not in but and is_filled(record.get(name))}
    for name, value in values.items():
        if not isinstance(value, (str, int, float)):
            raise ValueError(f"{name!r} must be text, not {json.dumps(value, default=str):.40}")
    return list(map(text_of, values.values()))


def _history(given: Any) -> list[Turn]:
    """Earlier turns, as messages or as pairs of a question and its answer."""
    turns = []
    history = parsed(given, "'history'") if is_filled(given) else []
    for each in history if isinstance(history, list) else [history]:
        is_pair = isinstance(each, list) and len(each) == 2
        turns += [*_turns(each[0], "user"), *_turns(each[1], "assistant")] if is_pair else [turn_of(each)]
    return turns
