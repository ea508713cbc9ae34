"""Render a chat with the tokenizer's template, see that the template drops nothing, and find the answers in it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jinja2 import TemplateError

from .fields import REASONING
from .messages import Message, Turn

_REMEDY = "Use a model whose template has room for that, or take it out of the data"
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_FEW = 8  # messages, up to which a chat's beginning is rendered again for each answer
_REMEMBERED_SHAPES = 4096
Render = Callable[..., str]


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._takes_arguments_as_text = False
        self._whole_shapes: set[str] = set()  # of chats of which it has shown every part

    def apply(self, turns: Sequence[Turn], tools: list[Any], variables: dict[str, Any]) -> tuple[str, list[range]]:
        """The chat's text, and the characters of the turns that count."""
        if not getattr(self._tokenizer, "chat_template", None):
            raise ValueError("it holds chat messages, and the model's tokenizer has no chat template")
        if taken := variables.keys() & self._own_arguments:
            raise ValueError(f"chat_template_kwargs cannot set {min(taken)}")
        messages = [turn.message for turn in turns]
        options: dict[str, Any] = variables | ({"tools": tools} if tools else {})
        self._require_room_for(messages, tools, variables)
        render: Render = functools.partial(self._render, **options)
        text = render(messages)
        places = _places_of_contents(messages, text)
        wanted = [index for index, turn in enumerate(turns) if turn.counts]
        marked = self._marked_by_template(messages, wanted, options)
        return text, list(self._answers(render, messages, wanted, text, places)) if marked is None else marked

    @functools.cached_property
    def _own_arguments(self) -> set[str]:
        return {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}

    def _render(self, messages: Sequence[Message], tokenize: bool = False, **options: Any) -> Any:
        if self._takes_arguments_as_text:
            messages = [_with_arguments_as_text(message) for message in messages]
        try:
            return self._tokenizer.apply_chat_template(list(messages), tokenize=tokenize, **options) if messages else ""
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from error

    def _probe(self, chat: list[Message], **options: Any) -> str:
        """Most templates take a call's arguments as an object. Others fail on one, or print it as Python does."""
        if any("tool_calls" in message for message in chat) and not self._takes_arguments_as_text:
            with contextlib.suppress(ValueError):
                if "{'a': " not in (text := self._render(chat, **options)):
                    return text
            self._takes_arguments_as_text = True
            try:
                return self._render(chat, **options)
            except ValueError:  # so the arguments were not the cause
                self._takes_arguments_as_text = False
        return self._render(chat, **options)

    def _require_room_for(self, messages: list[Message], tools: list[Any], variables: dict[str, Any]) -> None:
        """Render the chat with a mark in place of each part. A short text could be found elsewhere by chance."""
        marks: dict[str, str] = {}

        def mark(what: str) -> str:
            marks[text := f"autotp{len(marks)}mark"] = what
            return text

        probe = [_with_marks(message, number, mark) for number, message in enumerate(messages, 1)]
        tools = [tool | {"function": tool["function"] | {"name": mark("the tools")}} for tool in tools]
        shape = repr((list(marks.values()), variables))
        if shape in self._whole_shapes:
            return
        shown = set(re.findall(r"autotp\d+mark", self._probe(probe, tools=tools or None, **variables)))
        if dropped := list(dict.fromkeys(what for text, what in marks.items() if text not in shown)):
            raise ValueError(f"the model's chat template drops {', and '.join(dropped[:3])}. {_REMEDY}")
        if len(self._whole_shapes) < _REMEMBERED_SHAPES:
            self._whole_shapes.add(shape)

    def _marked_by_template(self, messages: list[Message], wanted: list[int], options: Any) -> list[range] | None:
        """The answers, if the template marks them and each of its marks can be told to count or not."""
        if not _GENERATION_TAG.search(self._tokenizer.get_chat_template(tools=options.get("tools"))):
            return None
        asked = {"return_dict": True, "return_assistant_tokens_mask": True}
        asked_of_tokenizer = {"return_offsets_mapping": True, "verbose": False}
        encoded = self._render(messages, True, tokenizer_kwargs=asked_of_tokenizer, **asked, **options)
        tokens = zip(encoded["assistant_masks"], encoded["offset_mapping"], strict=True)
        runs = [list(run) for is_marked, run in itertools.groupby(tokens, lambda token: token[0]) if is_marked]
        spans = [range(run[0][1][0], run[-1][1][1]) for run in runs]
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if answers == wanted:
            return spans
        if len(spans) != len(answers):
            return None
        counted = set(wanted)
        return [span for index, span in zip(answers, spans, strict=True) if index in counted]

    def _answers(
        self, render: Render, messages: list[Message], wanted: list[int], text: str, places: list[range]
    ) -> Iterator[range]:
        """Each answer is found from the one before it, in a short excerpt. So the time is linear in the turns."""
        questions = list(itertools.accumulate((n * (each["role"] == "user") for n, each in enumerate(messages)), max))
        last = None
        for earlier, index in itertools.pairwise([0, *wanted]):
            found = None
            if last and index > _FEW and questions[earlier] < earlier:
                excerpt = [messages[questions[earlier]], *messages[earlier : index + 2]]
                found = self._following(render, excerpt, 1 + index - earlier, text, last)
            found = found or self._turn(render, messages[: index + 1], text)
            if index and messages[index - 1]["role"] != "system" and found.start < places[index - 1].stop:
                found = self._up_to_end_token(text, places[index])  # the template moves text to the last question
            yield (last := found)

    def _following(self, render: Render, excerpt: list[Message], index: int, text: str, last: range) -> range | None:
        """Where the excerpt's turn ``index`` is in ``text``, given that its second is at ``last``."""
        try:
            short = render(excerpt)
            start = _common_length(short, render(excerpt[:1], add_generation_prompt=True))
            found = self._turn(render, excerpt[: index + 1], short)
        except ValueError:
            return None
        shift = last.start - start
        is_same = text.startswith(short[start : found.stop], last.start)
        return range(found.start + shift, found.stop + shift) if is_same and found.start + shift >= last.stop else None

    def _turn(self, render: Render, messages: list[Message], text: str) -> range:
        """Where the last of these messages stands in a text that begins with them, without its heading."""
        start = _common_length(text, render(messages[:-1], add_generation_prompt=True))
        so_far = render(messages)
        if text.startswith(so_far):
            return range(start, len(so_far))
        # The template writes a turn in another way when it is the last.
        content = _find(messages[-1]["content"], text, start)
        return self._up_to_end_token(text, range(start, content.stop if content else start))

    def _up_to_end_token(self, text: str, content: range) -> range:
        end = self._special_tokens.search(text, content.stop)
        if end is None:
            raise ValueError("cannot tell where the chat template ends a turn. Pass --loss-on all")
        return range(content.start, end.end())

    @functools.cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        tokens = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls} if calls else message


def _with_marks(message: Message, number: int, mark: Callable[[str], str]) -> Message:
    marked = dict(message)
    if message["content"].strip():
        marked["content"] = mark(f"the text of message {number}, by the {message['role']}")
    if "reasoning" in message:
        marked |= dict.fromkeys(REASONING, mark(f"the reasoning in message {number}"))
    if "tool_calls" in message:
        what = f"a tool call in message {number}"
        functions = ({"name": mark(what), "arguments": {"a": mark(what)}} for _ in message["tool_calls"])
        marked["tool_calls"] = [call | {"function": next(functions)} for call in message["tool_calls"]]
    return marked


def _places_of_contents(messages: list[Message], text: str) -> list[range]:
    """The earliest place at which each message's content can be. A template may move a system prompt."""
    places, position = [], 0
    for number, message in enumerate(messages, 1):
        is_in_order = message["role"] not in ("system", "developer")
        found = _find(message["content"], text, position if is_in_order else 0)
        if found is None:
            what = f"a part of message {number}, such as its reasoning"
            raise ValueError(f"the model's chat template drops or changes {what}. {_REMEDY}")
        places.append(found)
        position = found.stop if is_in_order else position
    return places


def _find(content: str, text: str, start: int) -> range | None:
    """Templates trim a content, write it as JSON, or lay its parts out anew."""
    content = content.strip()
    for form in (content, json.dumps(content, ensure_ascii=False)[1:-1], json.dumps(content)[1:-1]):
        if (found := text.find(form, start)) >= 0:
            return range(found, found + len(form))
    first = None
    for word in re.findall(r"\w+", content):
        if (found := text.find(word, start)) < 0:
            return None
        first, start = found if first is None else first, found + len(word)
    return None if first is None else range(first, start)


def _common_length(first: str, second: str) -> int:
    return len(second) if first.startswith(second) else len(os.path.commonprefix([first, second]))  # noqa: RUF071
