"""What a layer's call changes besides its result. A stage that skips the call must see the same changes."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor, nn

from autotp.core.transformers_internals import collected_lists

from .encoding import mapped

Attributes = dict[tuple[int, str], Tensor]  # by the number of a module inside the layer, and their name there


class Effects:
    """It watches the lists, dicts and dataclasses among the arguments, and the lists that transformers collects in."""

    def __init__(self, arguments: list[Any]) -> None:
        self._given = [table for table in map(_table_of, arguments) if table is not None]
        self._tables = [*self._given, *collected_lists()]
        self._before = list(map(_content, self._tables))
        self.known = list(arguments)  # the objects that every stage has, in the same order
        mapped(self.known.append, tuple(each for each in arguments if type(each) is tuple), (tuple,))
        for content in self._before:
            self.known += content if isinstance(content, list) else content.values()
        self._as_given = self._before

    def substitute(self, value_of: Callable[[Tensor], Tensor]) -> None:
        """For the call, put other tensors in the arguments' tables."""
        for table, content in zip(self._given, self._before, strict=False):
            _fill(table, mapped(value_of, content, (type(content), tuple)))
        self._as_given = list(map(_content, self._tables))

    def take_changes(self) -> list[Any]:
        """After the call: each changed table's number and content. All tables are put back as they were."""
        changes = []
        for number, (table, given, before) in enumerate(zip(self._tables, self._as_given, self._before, strict=True)):
            if not _is_same(content := _content(table), given):
                changes.append([number, content])
            _fill(table, before)
        return changes

    def apply(self, changes: list[Any]) -> None:
        for number, content in changes:
            _fill(self._tables[number], content)


def _table_of(value: Any) -> Any:
    if isinstance(value, Tensor) or value is None:
        return None
    if isinstance(value, (list, MutableMapping)):
        return None if hasattr(value, "to_tuple") else value  # transformers' outputs cannot be changed
    is_state = isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(value)
    return getattr(value, "__dict__", None) if is_state and not hasattr(value, "to_dict") else None  # not a config


def _content(table: Any) -> Any:
    return list(table) if isinstance(table, list) else dict(table)


def _fill(table: Any, content: Any) -> None:
    if isinstance(table, list):
        table[:] = content
    else:
        table.clear()
        table.update(content)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(first[key] is second[key] for key in first)
    return len(first) == len(second) and all(one is other for one, other in zip(first, second, strict=True))


def tensor_attributes(layer: nn.Module) -> Attributes:
    found = enumerate(map(vars, layer.modules()))
    return {(number, name): x for number, own in found for name, x in own.items() if isinstance(x, Tensor)}


def left_on(layer: nn.Module, before: Attributes) -> Attributes:
    """The tensors that a call has stored on the layer, such as a router's loss."""
    return {place: tensor for place, tensor in tensor_attributes(layer).items() if before.get(place) is not tensor}
