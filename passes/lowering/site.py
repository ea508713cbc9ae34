"""One op on one rank, and the table of the ops that must be changed to run there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..call import Arguments, Call
from ..extents import Extent
from ..kernel_operands import run_kernel
from ..redistribute import Group
from ..spans import Spans
from ..strategy import Strategy


@dataclass
class Site:
    """One op on one rank. ``evaluate`` gives the traced value of a symbolic size."""

    call: Call
    strategy: Strategy
    group: Group
    exact_rng: bool = False
    evaluate: Callable[[Extent], Any] = int
    stream: int | None = None  # the cp rank, for a random op on a stripe, which must draw other numbers on each

    def run(self, arguments: Arguments, /, **changes: Any) -> Any:
        """Call the op with these arguments, some of them changed."""
        return run_kernel(self.call.op, arguments | changes)

    def piece(self, length: int) -> Spans:
        """This rank's indices of the cut factor."""
        assert self.strategy.cut is not None
        return self.strategy.cut.over(length)[self.group.rank]

    def local_size(self, size: list[Any]) -> list[Any]:
        """A size argument for this rank's piece of the result."""
        result = self.strategy.results[0]
        inferred = isinstance(size[result.dim], int) and size[result.dim] == -1
        return size if inferred else result.local_shape(size, self.group.rank)

    def cuts(self, dim: int) -> bool:
        """Whether the dimension ``dim`` is the one that is cut. It is for rules that number their factors."""
        return self.strategy.factor == dim % self.call.result.ndim


Lowering = Callable[[Site, Arguments], Any]
LOWERINGS: dict[str, Lowering] = {}


def lowering(*names: str) -> Callable[[Lowering], Lowering]:
    """Make the decorated function the way in which these ops run on pieces."""

    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register
