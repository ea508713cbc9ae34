"""Read a DeepSpeed config into checked values under dotted keys."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from typing import Any

import hjson

from autotp.core.errors import UsageError, without_repeats

from .keys import Alias, NoEffect, Refused

MAX_BYTES = 2**20
Values = dict[str, Any]


def load(source: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, (str, os.PathLike)):
        raise UsageError(f"config must be a dict or the path of a file, not {type(source).__name__}")
    try:
        with open(source, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        data = hjson.loads(text, object_pairs_hook=without_repeats)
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


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def read(block: Any, keys: Mapping[str, Any], prefix: str = "") -> Values:
    """The values that have an effect. A block that is present also appears under its own key, as ``True``."""
    values: Values = {}
    spelled: dict[str, str] = {}
    for given, value in _block(block, prefix.rstrip(".")).items():
        if given not in keys:
            raise UsageError(f"unknown key {prefix}{given}{_suggestion(str(given), keys, prefix)}")
        key = keys[given].key if isinstance(keys[given], Alias) else given
        if spelled.setdefault(key, given) != given:
            raise UsageError(f"{prefix}{spelled[key]} and {prefix}{given} are the same setting; keep one")
        rule = keys[key]
        if value is None or is_auto(value) or isinstance(rule, NoEffect):
            continue
        if isinstance(rule, Refused):
            if not _is_off(value, rule):
                raise UsageError(f"{prefix}{given} is not supported: {rule.why}")
        elif isinstance(rule, dict):
            values |= {prefix + key: True} | read(_block(value, prefix + given), rule, f"{prefix}{key}.")
        else:
            try:
                values[prefix + key] = rule(value)
            except ValueError as expected:
                raise UsageError(f"{prefix}{given} must be {expected}, not {value!r}") from None
    return values


def _block(value: Any, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a block of keys, not {value!r}")
    return value


def _is_off(value: Any, rule: Refused) -> bool:
    if isinstance(value, Mapping):
        value = value.get("enabled", bool(value))
    return is_auto(value) or any(value == off or str(value).lower() == str(off).lower() for off in rule.off)


def _suggestion(given: str, keys: Mapping[str, Any], prefix: str) -> str:
    """The closest key of this block, or the block below that has this key."""
    below = [f"{name}.{given}" for name, rule in keys.items() if isinstance(rule, dict) and given in rule]
    close = below or difflib.get_close_matches(given.lower(), keys, 1)
    return f". Did you mean {prefix}{close[0]}?" if close else ""
