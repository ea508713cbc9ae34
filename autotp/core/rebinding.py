"""Replace a function where code has imported it, since changing its own module is not enough.

The search starts at the modules that hold the function under some name, and at those that define the model's classes.
From there it goes into their functions, their own classes and instances of those, and into the model's attributes.
So it finds a function that was wrapped by a decorator or by ``torch.compile``, or kept as an attribute.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

Function = Callable[..., Any]


def rebind(pairs: Sequence[tuple[Function, Function]], model: nn.Module | None = None) -> None:
    """Each pair is a function and its replacement."""
    replacements = {id(original): replacement for original, replacement in pairs}
    functions = {id(function) for pair in pairs for function in pair}
    layers = list(model.modules()) if model is not None else []
    classes = {cls for layer in layers for cls in type(layer).__mro__ if not cls.__module__.startswith("torch.")}
    loaded = {name: vars(each) for name, each in list(sys.modules.items()) if isinstance(each, types.ModuleType)}
    sites = {name for name, namespace in loaded.items() if not functions.isdisjoint(map(id, namespace.values()))}
    sites = (sites | {cls.__module__ for cls in classes}) - {"builtins"}

    def may_hold(value: Any) -> bool:
        cls = value if issubclass(type(value), type) else type(value)
        return type(value) in (types.FunctionType, staticmethod, classmethod) or cls.__module__ in sites

    waiting: list[Any] = [*(loaded[name] for name in sites & loaded.keys()), *classes, *layers]
    seen = functions | set(map(id, waiting))  # a replacement must keep its original
    while waiting:
        for value, put in _contents(waiting.pop()):
            if id(value) in replacements:
                put(replacements[id(value)])
            elif id(value) not in seen and may_hold(value):
                seen.add(id(value))
                waiting.append(value)


def _contents(holder: Any) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """What an object holds, each with a function that puts another value in its place."""
    attributes = holder if type(holder) is dict else getattr(holder, "__dict__", {})
    for name, value in list(attributes.items()):
        if issubclass(type(holder), type):
            yield value, lambda new, name=name: setattr(holder, name, new)  # type: ignore[misc]
        else:
            yield value, lambda new, name=name: attributes.update({name: new})  # type: ignore[misc]
    if type(holder) is types.FunctionType:
        for cell in holder.__closure__ or ():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                yield cell.cell_contents, lambda new, cell=cell: setattr(cell, "cell_contents", new)  # type: ignore[misc]
