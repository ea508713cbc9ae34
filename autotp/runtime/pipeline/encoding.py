"""The nests of tensors and plain values that layers return, as JSON. No message between stages is a pickle."""

from __future__ import annotations

import dataclasses
import operator
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from autotp.core import values
from autotp.core.mesh import local_device

_PLAIN = (type(None), bool, int, float, str)
Json = Any


class CannotEncode(Exception):
    """Its text is the name of a class."""


def encode(value: Any, refer: Callable[[Any], Json]) -> Json:
    """``refer`` is asked first about all but numbers and text. It answers for every tensor, or gives ``None``."""
    if type(value) in _PLAIN:
        return value
    if (reference := refer(value)) is not None:
        return {"is": reference}
    if isinstance(value, numpy.generic):
        return value.item()
    if isinstance(value, torch.dtype):
        return values.encode(value, "", str)
    if isinstance(value, torch.device):
        return {"device": value.type}
    if type(value) is list:
        return [encode(item, refer) for item in value]
    cls = type(value)
    if isinstance(value, tuple):
        items: Any = list(value)
    elif dataclasses.is_dataclass(value):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
        items = list(map(list, (fields | dict(value if isinstance(value, Mapping) else {})).items()))
    elif isinstance(value, (Mapping, types.SimpleNamespace)):
        items = list(map(list, (value if isinstance(value, Mapping) else vars(value)).items()))
    else:
        raise CannotEncode(cls.__name__)
    if "<locals>" in cls.__qualname__:
        raise CannotEncode(f"{cls.__name__}, a class that is defined inside a function")
    return {"object": [cls.__module__, cls.__qualname__, encode(items, refer)]}


def decode(data: Json, find: Callable[[Json], Any]) -> Any:
    """``find`` gives what ``refer`` has answered for."""
    if isinstance(data, list):
        return [decode(item, find) for item in data]
    if not isinstance(data, dict):
        return data
    [(tag, content)] = data.items()
    if tag == "is":
        return find(content)
    if tag == "device":
        return _own_device(content)
    if tag == "dtype":
        return values.decode(data, torch.Tensor)
    module, name, items = content
    return _rebuilt(operator.attrgetter(name)(sys.modules[module]), decode(items, find))


def encode_kind(tensor: torch.Tensor) -> list[str]:
    return [str(tensor.dtype).removeprefix("torch."), tensor.device.type]


def decode_kind(dtype: str, device: str) -> tuple[torch.dtype, torch.device]:
    return getattr(torch, dtype), _own_device(device)


def _own_device(kind: str) -> torch.device:
    return torch.device(kind) if kind in ("cpu", "meta") else local_device()


def _rebuilt(cls: Any, items: list[Any]) -> Any:
    """It imports nothing, and makes only tuples, dataclasses, mappings and namespaces."""
    if issubclass(cls, tuple):
        return cls(*items) if hasattr(cls, "__match_args__") and not hasattr(cls, "n_fields") else cls(items)
    entries = dict(items)
    if cls is types.SimpleNamespace:
        return cls(**entries)
    if dataclasses.is_dataclass(cls):
        made: Any = cls(**{each.name: entries.pop(each.name) for each in dataclasses.fields(cls) if each.init})  # type: ignore[operator]
    elif issubclass(cls, Mapping):
        made = cls()
    else:
        raise CannotEncode(cls.__name__)
    for key, value in entries.items():
        made[key] = value
    return made


def mapped(function: Callable[[torch.Tensor], Any], value: Any, containers: tuple[type, ...]) -> Any:
    """Apply ``function`` to the tensors in nested ``containers``. It is much quicker than a pytree."""
    if isinstance(value, torch.Tensor):
        return function(value)
    cls = type(value)
    if cls not in containers:
        return value
    if cls is dict:
        return {key: mapped(function, item, containers) for key, item in value.items()}
    return cls([mapped(function, item, containers) for item in value])
