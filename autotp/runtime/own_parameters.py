"""The parameters that a module had when it was sharded, and the refusal of others in their place."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.places import users_line
from autotp.passes import torch_internals as internals

from .context import Context
from .outside.parts import part_of
from .outside.shard import Shard


@dataclass
class OwnParameters:
    """Those of a module and of the modules in it. Each comes with the table that it stands in, and its name there."""

    places: list[tuple[dict[str, Any], str, Tensor]] = field(default_factory=list)

    @staticmethod
    def of(module: nn.Module) -> OwnParameters:
        places = []
        for inner in module.modules():
            table = internals.parameter_table(inner)
            places += [(table, name, parameter) for name, parameter in table.items() if parameter is not None]
        return OwnParameters(places)

    def call_with_plain_classes(self, function: Callable[..., Any], *args: Any) -> Any:
        """Give watched parameters the class that they had before, so that Dynamo traces ordinary tensors."""
        watched = []
        for table, name, _ in self.places:
            parameter = table.get(name)
            cls = type(parameter)
            if issubclass(cls, Shard):
                parameter.__class__ = cls.plain_class
                watched.append((parameter, cls))
        try:
            return function(*args)
        finally:
            for parameter, cls in watched:
                parameter.__class__ = cls

    def require_unchanged(self, context: Context) -> None:
        """``functional_call`` and FSDP write to the tables, past the hooks that see an assignment."""
        for table, name, parameter in self.places:
            if table.get(name) is not parameter and not can_replace(parameter, table.get(name), context):
                layout = layout_of(parameter)
                raise replacement_refused(f"replacing {layout.name if layout else name}, as functional_call does,")


def can_replace(parameter: Tensor, other: Tensor | None, context: Context) -> bool:
    """Whether forward is right with another tensor in a parameter's place. ZeRO would go on lending the old one."""
    layout = layout_of(parameter)
    part = part_of(other)
    if context.coordinator or layout is None:
        return False
    if other is None:
        return not layout.is_split
    with internals.without_subclass_functions():
        has_same_shape = other.shape == parameter.shape or not layout.is_split
    if part and part.layout.is_split:
        return part.layout.matches(layout)
    return has_same_shape and internals.has_own_memory(other)


def replacement_refused(what: str) -> UsageError:
    return UsageError(
        f"{what} is not possible in a parallel model. Tie, prune or replace weights before autotp.compile, or write "
        f"new values into them inside `with autotp.whole(model):`. Seen at {users_line(sys._getframe())}"
    )
