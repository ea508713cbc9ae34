"""What is known of the rows of a call. Each kind of call is traced when it first comes, as it may run other code."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from autotp.passes.torch_internals import pytree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class RowFacts:
    obstacle: str | None = None  # why micro-batches would change the call's numbers
    # For the outputs that a step alone would misjudge, whether they are sums over the rows and not means.
    are_sums: dict[Hashable, bool] = field(default_factory=dict)


Survey = Callable[[nn.Module, Arguments, int], RowFacts]  # takes the number of rows last


class KnownRows:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._facts: dict[Hashable, RowFacts] = {}

    def of(self, module: nn.Module, arguments: Arguments, rows: int) -> RowFacts:
        kind = module, _switches_of(module), _form_of(arguments, rows)
        if kind not in self._facts:
            self._facts[kind] = self._survey(module, arguments, rows)
        return self._facts[kind]


def _switches_of(module: nn.Module) -> Hashable:
    own = frozenset(name for name, value in vars(module).items() if value is True)
    return own, tuple(inner.training for inner in module.modules())


def _form_of(arguments: Arguments, rows: int) -> Hashable:
    def form(value: Any) -> object:
        if isinstance(value, Tensor):
            return value.ndim, value.dtype, value.shape[:1] == (rows,)
        return bool(value) if isinstance(value, (int, float)) else value if isinstance(value, str) else type(value)

    leaves, nesting = pytree.tree_flatten(arguments, lambda value: type(value) is list)  # of any length
    return tuple(map(form, leaves)), repr(nesting)
