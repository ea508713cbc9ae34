"""Read a DeepSpeed config into checked values under dotted keys."""

from __future__ import annotations

import difflib
import os
import warnings
from collections.abc import Mapping
from typing import Any

import hjson

from autotp.core.errors import UsageError, without_repeats

from .keys import Alias, NoEffect, OnlyIfOff

MAX_BYTES = 2**20
_NEAR_MISS = 0.8  # how alike an unknown key and a real one are, from 0 to 1
Values = dict[str, Any]  # by dotted key, such as "zero_optimization.stage"


def load(source: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    """The config as nested dicts, not yet checked. Files are Hjson, which takes JSON with comments too."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, (str, os.PathLike)):
        raise UsageError(f"config must be a dict or the path of a file, not {type(source).__name__}")
    try:
        with open(source, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        data = hjson.loads(text, object_pairs_hook=_without_comments)
    except UnicodeDecodeError as error:
        raise UsageError(f"the config {source} is not UTF-8 text. Save it as UTF-8") from error
    except RecursionError as error:
        raise UsageError(f"the config {source} is nested too deeply") from error
    except (IndexError, OverflowError) as error:  # how hjson meets an open comment or an endless number
        raise UsageError(f"cannot read the config {source}: a comment, text or number does not end") from error
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the config {source}: {getattr(error, 'strerror', None) or error}") from error
    if not isinstance(data, dict) or not data:
        raise UsageError(f"the config {source} holds no settings")
    return data


def _is_comment(key: Any) -> bool:
    """JSON has no comments, so people write keys such as ``_comment``, often more than once."""
    return str(key).startswith(("_", "#", "//")) or str(key).lower() in ("comment", "comments")


def _without_comments(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return without_repeats([(key, value) for key, value in pairs if not _is_comment(key)])


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def read(block: Any, keys: Mapping[str, Any], prefix: str = "") -> Values:
    """Check a block against its table in keys.py, and return the values that have an effect.

    A block inside it also appears under its own key, as ``True``.
    """
    values: Values = {}
    spellings: dict[str, str] = {}
    _require_block(block, prefix.rstrip("."))
    for written, value in block.items():
        if written not in keys:
            _pass_over(str(written), keys, prefix)
            continue
        key = keys[written].key if isinstance(keys[written], Alias) else written
        if key in spellings:
            raise UsageError(f"{prefix}{spellings[key]} and {prefix}{written} are the same setting; keep one")
        spellings[key] = written
        values |= _read_value(value, keys[key], prefix + key, prefix + written)
    return values


def _pass_over(unknown: str, keys: Mapping[str, Any], prefix: str) -> None:
    """DeepSpeed ignores keys that it does not know. One that is nearly a real key, or an argument, is a mistake."""
    if _is_comment(unknown):
        return
    suggestion = _suggestion(unknown, keys, prefix)
    if suggestion or prefix.endswith("params."):
        raise UsageError(f"unknown key {prefix}{unknown}{suggestion}")
    warnings.warn(f"autotp: the config's key {prefix}{unknown} is unknown, and has no effect", stacklevel=2)


def _read_value(value: Any, treatment: Any, key: str, written: str) -> Values:
    """``written`` is the key as the config spells it, for errors."""
    if value is None or is_auto(value) or isinstance(treatment, NoEffect):
        return {}
    if isinstance(treatment, OnlyIfOff):
        if not _is_off(value, treatment):
            raise UsageError(f"{written} is not supported: {treatment.why}")
        return {}
    if isinstance(treatment, dict):
        _require_block(value, written)
        return {key: True} | read(value, treatment, f"{key}.")
    try:
        return {key: treatment(value)}
    except ValueError as expected:
        raise UsageError(f"{written} must be {expected}, not {value!r}") from None


def _require_block(value: Any, name: str) -> None:
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a block of keys, not {value!r}")


def _is_off(value: Any, refused: OnlyIfOff) -> bool:
    if isinstance(value, Mapping):
        value = value.get("enabled", bool(value))
    if is_auto(value):
        return True
    return any(value == off or str(value).lower() == str(off).lower() for off in refused.off)


def _suggestion(unknown: str, keys: Mapping[str, Any], prefix: str) -> str:
    """The end of an error: the block inside this one that has the key, or else the closest key of this block."""
    for name, treatment in keys.items():
        if isinstance(treatment, dict) and unknown in treatment:
            return f". Did you mean {prefix}{name}.{unknown}?"
    closest = difflib.get_close_matches(unknown.lower(), keys, 1, _NEAR_MISS)
    return f". Did you mean {prefix}{closest[0]}?" if closest else ""


def block_of(values: Values, name: str) -> Values:
    """The values inside a block, without its name before their keys."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
