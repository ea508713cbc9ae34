"""Tell a module's hooks from its forward. A hook that logs may run on one rank alone, and must cause no collective."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from autotp.passes import torch_internals as internals

from .running import running


@contextlib.contextmanager
def marking_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside this, ``running.in_hook`` is set while a forward hook of one of these modules runs."""
    hooks = [(table, key, hook) for table in internals.forward_hook_tables(modules) for key, hook in table.items()]
    for table, key, hook in hooks:
        table[key] = _marked(hook)
    try:
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:  # it may have removed itself
                table[key] = hook


def _marked(hook: Callable[..., Any]) -> Callable[..., Any]:
    def marked(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return hook(*args)
        with internals.temporarily(running, in_hook=True):
            return hook(*args)

    vars(marked)["marks"] = hook
    return marked
