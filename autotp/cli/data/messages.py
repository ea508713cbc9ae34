"""Bring the many spellings of a chat's messages and tools into the one that chat templates take."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from .fields import LABELS, REASONING, is_filled, with_plain_names
from .json_files import DECODER

Message = dict[str, Any]
_CALLS = ("function_call", "tool_call")  # roles, and types of parts, whose text is a call in JSON
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", *_CALLS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **{"system": "system", "developer": "developer"},
}
KNOWN_ROLES = set(_ROLES.values())
_TEXTS = ("content", "value", "text", "parts")
_WEIGHTS = ("weight", "loss_weight", "train", "training")
_TEXT_PARTS = (None, "text", "input_text", "output_text")


class Turn(NamedTuple):
    message: Message
    counts: bool  # in the loss


def parsed(value: Any, what: str) -> Any:
    """Tables, and many JSON files too, hold lists and objects as JSON in a text."""
    try:
        return DECODER.decode(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{what} is not JSON: {getattr(error, 'msg', error)}") from error


def turn_of(given: Any) -> Turn:
    rest = with_plain_names(given) if isinstance(given, dict) else {}
    rest = {name: value for name, value in rest.items() if value is not None}
    role = rest.pop("role", None) or rest.pop("from", None)
    if not isinstance(role, str) or rest.keys().isdisjoint({*_TEXTS, "tool_calls", "function_call", *REASONING}):
        raise ValueError('each message must be an object with a "role" and a "content", or a "from" and a "value"')
    if found := sorted(rest.keys() & LABELS):
        raise ValueError(f"a message has {found[0]!r}, which may change what it means. Remove it, or that message")
    role = role.strip().lower()
    parts = [part for name in _TEXTS if name in rest for part in _listed(rest.pop(name), role)]
    parts += [{"type": "reasoning", "text": rest.pop(name)} for name in REASONING if name in rest]
    calls = [rest.pop(name) for name in ("tool_calls", "function_call") if name in rest]
    parts += [{"type": "tool_call", "value": each} for each in calls if is_filled(each)]
    if role in _CALLS:
        parts = [{"type": "tool_call", "value": each} if isinstance(each, (str, dict)) else each for each in parts]
    weights = [rest.pop(name) for name in _WEIGHTS if name in rest]
    message = rest | {"role": _ROLES.get(role, role)} | _from_parts(parts)
    is_answer = message["role"] == "assistant"
    if any(weight not in (0, is_answer) for weight in weights):
        raise ValueError(f"a message of the {role} has the weight {weights[0]}. An answer can have 0 or 1, others 0")
    says_something = any(is_filled(message.get(name)) for name in ("content", "tool_calls", "reasoning"))
    return Turn(message, is_answer and says_something and all(weights))


def _listed(content: Any, role: str) -> list[Any]:
    """A tool's result may be any JSON."""
    parts = content if isinstance(content, list) else [content]
    are_texts = all(isinstance(part, dict) and part.get("type") == "text" for part in parts)
    if isinstance(content, (list, dict)) and _ROLES.get(role) == "tool" and not (parts and are_texts):
        return [json.dumps(content, ensure_ascii=False)]
    return parts


def _from_parts(parts: list[Any]) -> Message:
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[dict[str, Any]] = []
    for part in parts:
        part = with_plain_names(part) if isinstance(part, dict) else {"text": part}
        kind = part.get("type") and str(part["type"]).lower()
        value = next((part[name] for name in ("text", "value", "content", *REASONING) if name in part), None)
        if kind in (*_CALLS, "tool_use"):
            found = parsed(part if value is None else value, "a tool call")
            calls += map(_call_of, found if isinstance(found, list) else [found])
        elif kind in (*_TEXT_PARTS, *REASONING) and isinstance(value, (str, int, float)):
            (thoughts if kind in REASONING else texts).append(text_of(value))
        else:
            raise ValueError(f"a message has a part that is not text: {json.dumps(part, default=str):.60}")
    message: Message = {"content": "".join(texts)}
    if reasoning := "\n".join(dict.fromkeys(filter(is_filled, thoughts))):
        message |= dict.fromkeys(REASONING, reasoning)  # templates differ in which they read
    return message | ({"tool_calls": calls} if calls else {})


def text_of(value: str | float) -> str:
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _call_of(given: Any) -> dict[str, Any]:
    function = _function_of(given, "tool call")
    arguments = next((function[name] for name in ("arguments", "parameters", "input", "args") if name in function), "")
    arguments = parsed(arguments, "the text of a tool call's arguments") if is_filled(arguments) else {}
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": given["id"]} if given.get("id") else {})


def tools_of(given: Any) -> list[dict[str, Any]]:
    tools = parsed(given, "the list of tools") or []
    tools = [parsed(each, "a tool") for each in (tools if isinstance(tools, list) else [tools])]
    return [{"type": "function", "function": _function_of(each, "tool")} for each in tools]


def _function_of(given: Any, what: str) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f'each {what} must be an object with a "name", not {json.dumps(given, default=str):.60}')
    return function
