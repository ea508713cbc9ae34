"""How a tensor was computed, element by element, from named ones.

``p.grad.abs()`` on one rank alone leaves the others without their shards of it. Given its recipe, they compute them.
A recipe is a dict: a *leaf* has a place and a stamp, and a *step* has an ATen op and its arguments.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autotp.core import values
from autotp.passes.call import unnamed

from .history import Place, Stamp

Recipe = dict[str, Any]
_MOST_PARTS = 64
_ONLY_PLACEMENT = ("device", "layout", "memory_format", "pin_memory")  # these arguments change no value
_PORTABLE = (dict, Tensor, torch.dtype, int, float, str, type(None))


def leaf(place: Place, stamp: Stamp) -> Recipe:
    return {"place": place, "stamp": stamp}


def step(op: Any, arguments: dict[str, Any], written: str | None) -> Recipe | None:
    """``arguments`` have recipes in place of split tensors, and may have tensors of one number."""
    kept = {name: value for name, value in arguments.items() if name not in _ONLY_PLACEMENT}
    recipe = {"op": str(op), "arguments": kept, "written": written}
    parts = list(_parts(recipe))
    is_portable = op.namespace == "aten" and all(isinstance(part, _PORTABLE) for part in parts)
    return recipe if is_portable and len(parts) <= _MOST_PARTS else None


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _parts(item)
        return
    yield value
    if isinstance(value, dict):
        yield from _parts(list(value.get("arguments", {}).values()))


def places_in(recipe: Recipe) -> list[Place]:
    return [Place(*part["place"]) for part in _parts(recipe) if isinstance(part, dict) and "place" in part]


def has_numbers(recipe: Recipe) -> bool:
    """Whether it uses a plain tensor, such as a loss, of which each dp rank may have its own."""
    return any(isinstance(part, Tensor) for part in _parts(recipe))


def with_leaves(value: Any, replace: Callable[[Place], Any]) -> Any:
    if isinstance(value, list):
        return [with_leaves(item, replace) for item in value]
    if not isinstance(value, dict):
        return value
    if "place" in value:
        return replace(Place(*value["place"]))
    return value | {"arguments": {name: with_leaves(each, replace) for name, each in value["arguments"].items()}}


def evaluate(value: Any, read: Callable[[Place, Stamp], Tensor]) -> Any:
    """This rank's shard of the tensor. ``read`` gives those of the leaves."""
    if isinstance(value, list):
        return [evaluate(item, read) for item in value]
    if not isinstance(value, dict):
        return value
    if "place" in value:
        return read(Place(*value["place"]), value["stamp"])
    op = operator.attrgetter(value["op"])(torch.ops)
    arguments = {name: evaluate(each, read) for name, each in value["arguments"].items()}
    written = value["written"]
    if written:
        target = arguments[written]
        arguments[written] = [target[0].clone()] if isinstance(target, list) else target.clone()
    args, kwargs = unnamed(op, dict.fromkeys(_ONLY_PLACEMENT) | arguments)
    result = op(*args, **kwargs)
    result = arguments[written] if written else result
    return result[0] if isinstance(result, (list, tuple)) else result


def to_json(data: Any) -> str:
    def describe(value: Tensor | torch.dtype) -> dict[str, Any]:
        if isinstance(value, Tensor):
            return {"number": value.item(), "of type": value.dtype}
        return {"type": values.encode(value, "a recipe", str)["dtype"]}

    return json.dumps(data, default=describe)


def from_json(text: str) -> Any:
    def rebuild(data: dict[str, Any]) -> Any:
        if "of type" in data:
            return torch.tensor(data["number"], dtype=data["of type"], device="cpu")
        return values.decode({"dtype": data["type"]}, Tensor) if data.keys() == {"type"} else data

    return json.loads(text, object_hook=rebuild)
