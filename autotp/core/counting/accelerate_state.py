"""accelerate's numbers of processes count groups. The main process, which writes files, is still one rank."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from autotp.core import patches

from .over_dp import groups


class _InGroups:
    """Stands before an attribute in which accelerate keeps a number of ranks."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, state: Any, cls: type | None = None) -> Any:
        if state is None:
            return self
        if self._name not in vars(state):
            raise AttributeError(self._name)
        value = vars(state)[self._name]
        return max(value // groups.size, 1) if self._name == "num_processes" else groups.number_of(value)

    def __set__(self, state: Any, value: int) -> None:
        vars(state)[self._name] = value


@functools.cache
def count_groups() -> None:
    states = sys.modules["accelerate.state"]
    for cls in (states.PartialState, states.AcceleratorState):
        for name in ("num_processes", "process_index"):
            setattr(cls, name, _InGroups(name))
    for name in ("is_main_process", "is_last_process"):
        patches.wrap(f"accelerate.PartialState.{name}", _on_one_rank)
    patches.wrap("accelerate.PartialState.use_distributed", _with_several_ranks)


def _on_one_rank(stock: property) -> property:
    return property(lambda state: stock.__get__(state) and groups.is_first(vars(state)["process_index"]))


def _with_several_ranks(stock: property) -> property:
    return property(lambda state: stock.__get__(state) or vars(state)["num_processes"] > 1)


def keep_ranks_in_training_arguments() -> None:
    """``Trainer`` goes by these to choose the rank that saves, and to name each rank's file of random state."""
    patches.wrap("transformers.training_args.TrainingArguments.world_size", _counting_ranks)
    patches.wrap("transformers.training_args.TrainingArguments.process_index", _counting_ranks)


def _counting_ranks(stock: property) -> property:
    def read(arguments: Any) -> int:
        with counting_ranks():
            return stock.__get__(arguments)

    return property(read)


@contextlib.contextmanager
def counting_ranks() -> Iterator[None]:
    before = groups.tp, groups.cp, groups.pp
    groups.tp = groups.cp = groups.pp = 1
    try:
        yield
    finally:
        groups.tp, groups.cp, groups.pp = before
