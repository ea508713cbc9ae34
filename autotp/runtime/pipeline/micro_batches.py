"""Cut the arguments of a call into micro-batches."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.host_copies import host_copy, remember
from autotp.core.options import MICRO_BATCHES_A_RANK
from autotp.runtime.context import Context
from autotp.runtime.running import KnownLoss, running

from .encoding import mapped
from .row_facts import Arguments, RowFacts

Keywords = dict[str, Any]
GIVEN = "micro_batches"  # the keyword under which a script passes its own
COUNT = "num_items_in_batch"  # transformers' keyword for what to divide a summed loss by
_POSITIONS = ("logits_to_keep", "cache_position")  # transformers' keywords that count tokens, however many they hold
_NESTS = (tuple, list, dict)
_PLAIN = (Tensor, int, float, str, torch.dtype, torch.device)
_UNCUT = (
    "the batch runs through the pipeline in one piece, so only one stage works at a time: {}. "
    "Pass several batches as model(micro_batches=[first, second, ...])"
)


@dataclass
class MicroBatch:
    arguments: Arguments
    rows: int
    share: float  # of the call, where no labels tell
    known_loss: KnownLoss | None
    facts: RowFacts

    def fresh(self) -> Arguments:
        """Each run of forward gets its own copies, since it may write to them."""
        args, kwargs = mapped(_part, self.arguments, _NESTS)
        if kwargs.get(COUNT) is not None:  # so that the mean over micro-batches is their sum
            kwargs[COUNT] = kwargs[COUNT] * self.share
        return args, kwargs

    @property
    def form(self) -> Hashable:
        """What may steer forward, other than values and sizes."""
        args, kwargs = self.arguments
        is_flag = lambda value: value is None or isinstance(value, (bool, str))  # noqa: E731
        return tuple((key, x if is_flag(x) else type(x)) for key, x in (*enumerate(args), *kwargs.items()))


def given_batches(args: tuple[Any, ...], kwargs: Keywords) -> list[Arguments] | None:
    """The script's own micro-batches. Each gets the call's other arguments too."""
    if (given := kwargs.get(GIVEN)) is None:
        return None
    if not (isinstance(given, (list, tuple)) and given and all(isinstance(x, (Mapping, tuple)) for x in given)):
        raise UsageError(f"{GIVEN}= takes a list of batches, each a dict or a tuple of forward's arguments")
    others = {name: value for name, value in kwargs.items() if name != GIVEN}
    return [(args, others | dict(each)) if isinstance(each, Mapping) else ((*each, *args), others) for each in given]


def as_they_are(module: nn.Module, batches: list[Arguments], context: Context) -> list[MicroBatch]:
    loss = running.known_loss and running.known_loss._replace(labels=None)
    facts = _facts_of(module, batches[0], context) if len(batches) > 1 else RowFacts()
    return [MicroBatch(mapped(_part, each, _NESTS), _rows_of(each), 1 / len(batches), loss, facts) for each in batches]


def cut_by_rows(module: nn.Module, arguments: Arguments, context: Context) -> list[MicroBatch]:
    kwargs = arguments[1]
    for_all = {name: kwargs[name] for name in _POSITIONS if name in kwargs}
    arguments = _without_positions(arguments)
    rows, loss = _rows_of(arguments), running.known_loss
    count = min(context.options.micro_batches or MICRO_BATCHES_A_RANK * context.mesh["pp"].size, rows)
    obstacle, facts = _obstacle(module, arguments, rows), RowFacts()
    if count > 1 and not obstacle:
        facts = _facts_of(module, arguments, context)
        obstacle = None if context.options.micro_batches else facts.obstacle
    if count > 1 and obstacle:
        context.slow_paths.warn_once("micro-batches", _UNCUT.format(obstacle))
        count = 1
    if context.mesh.ep.size > 1:  # each forward is an exchange with the other ranks
        count = -int(context.mesh["dp"].max_over_ranks(torch.tensor(-count, device="cpu")))

    def micro_batch(start: int, stop: int) -> MicroBatch:
        def own_rows(tensor: Tensor) -> Tensor:
            return _part(tensor, slice(start, stop) if tensor.shape[:1] == (rows,) and count > 1 else ...)

        own_loss = loss and loss._replace(labels=mapped(own_rows, loss.labels, ()))
        own_args, own_kwargs = mapped(own_rows, arguments, _NESTS)
        return MicroBatch((own_args, own_kwargs | for_all), stop - start, (stop - start) / rows, own_loss, facts)

    return list(itertools.starmap(micro_batch, itertools.pairwise(rows * n // count for n in range(count + 1))))


def _facts_of(module: nn.Module, arguments: Arguments, context: Context) -> RowFacts:
    """A given count would hide whether the loss is a mean."""
    args, kwargs = _without_positions(arguments)
    arguments = args, {name: None if name == COUNT else value for name, value in kwargs.items()}
    return context.pipeline.rows.of(module, arguments, _rows_of(arguments))


def _part(tensor: Tensor, rows: Any = ...) -> Tensor:
    part = tensor[rows].clone(memory_format=torch.contiguous_format)
    if not tensor.is_cpu and (copy := host_copy(tensor)) is not None:
        remember(part, copy[rows])
    return part


def _rows_of(arguments: Arguments) -> int:
    tensors: list[Tensor] = []
    mapped(tensors.append, arguments, _NESTS)
    return max(next((len(tensor) for tensor in tensors if tensor.ndim), 1), 1)


def _without_positions(arguments: Arguments) -> Arguments:
    return arguments[0], {name: value for name, value in arguments[1].items() if name not in _POSITIONS}


def _named(arguments: Arguments) -> list[tuple[str, Any]]:
    found = [(f"argument {number}", value) for number, value in enumerate(arguments[0])] + [*arguments[1].items()]
    for _, value in found:
        found += value.items() if type(value) is dict else ()
    return found


def _not_by_rows(arguments: Arguments, rows: int) -> str | None:
    """Describes a tensor that neither has the rows first nor is for all of them, if there is one."""
    for name, x in _named(arguments):
        if isinstance(x, Tensor):
            is_for_all = x.ndim == 0 or (x.ndim > 1 and len(x) == 1 and not x.is_floating_point())
            if not is_for_all and (len(x) != rows or x.layout != torch.strided):
                return f"{name} is {tuple(x.shape)}, and the batch has {rows} rows"
    return None


def _obstacle(module: nn.Module, arguments: Arguments, rows: int) -> str | None:
    """Why the rows cannot be told apart, if they cannot."""
    named = _named(arguments)
    are_square = any(isinstance(value, Tensor) and value.shape[:2] == (rows, rows) for _, value in named)
    for name, value in named:
        if isinstance(value, Tensor) and value.shape == (rows,) and are_square:
            return f"{name} may count rows or tokens, since the batch has {rows} of both"
        if not (value is None or type(value) is dict or isinstance(value, _PLAIN)):
            return f"{name} is a {type(value).__name__}"
    if not hasattr(module, "config") and any(vars(inner).get("batch_first") is False for inner in module.modules()):
        return "a layer has batch_first=False, so the first dimension may count tokens"
    return _not_by_rows(arguments, rows)
