"""Write plain Python data as JSON that keeps its types.

``json`` alone would turn tuples into lists and keys into text. ``pickle`` and ``torch.save`` would accept objects that
only code can rebuild, and the user would learn of it when loading. Here those are refused when saving.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from autotp.core.errors import UsageError

MAX_DEPTH = 64
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "bytes": bytes}
_MAPPINGS: dict[str, Any] = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict, "dict": dict}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Elsewhere(NamedTuple):
    """Stands for a tensor that is already stored under this name."""

    name: str


def encode(value: Any, where: str, store: Callable[[Tensor], str], depth: int = 0) -> Any:
    """Make a value fit for JSON. ``store`` keeps a tensor and returns its name; ``where`` names the value in errors."""

    def encode_item(item: Any, key: Any) -> Any:
        return encode(item, f"{where}[{key!r}]", store, depth + 1)

    if depth > MAX_DEPTH:
        raise UsageError(f"cannot save {where[:80]}...: it is nested more than {MAX_DEPTH} deep")
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, list):
        return [encode_item(item, index) for index, item in enumerate(value)]
    if isinstance(value, Elsewhere):
        return {"tensor": value.name}
    if isinstance(value, Tensor):
        return {"tensor": store(value.detach())}
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf":
        return {"array": store(torch.from_numpy(value.copy()))}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    for tag, cls in _SEQUENCES.items():
        if isinstance(value, cls):
            return {tag: [encode_item(item, index) for index, item in enumerate(value)]}
    for tag, cls in _MAPPINGS.items():
        if isinstance(value, cls):
            return {tag: [[encode_item(key, key), encode_item(item, key)] for key, item in value.items()]}
    raise UsageError(
        f"cannot save {where}, a {type(value).__name__}: a checkpoint holds no code. "
        "Use numbers, text, tensors, arrays, lists, tuples, sets and dicts"
    )


def decode(value: Any, fetch: Callable[[str], Tensor], find: Callable[[str], Any] | None = None) -> Any:
    """Undo :func:`encode`. This builds the types that are named here, and nothing else.

    With ``find``, a tensor is not fetched, and what that gives for its name stands in its place.
    """
    if isinstance(value, list):
        return [decode(item, fetch, find) for item in value]
    if not isinstance(value, dict):
        return value
    [(tag, content)] = value.items()
    if tag == "float":
        return float(content)
    if tag == "tensor":
        return (find or fetch)(content)
    if tag == "array":
        return fetch(content).numpy()
    if tag == "dtype":
        return _DTYPES[f"torch.{content}"]
    items = list(decode(content, fetch, find))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(items))
    return _SEQUENCES[tag](items)
