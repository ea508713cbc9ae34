"""Run a call on shards outside ``autotp.whole``, and warn if one device would compute something else."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autotp.core.errors import first_line
from autotp.passes import torch_internals as internals

from . import warning
from .functions import TAKE_ONLY_A_TYPE, Function, Kind
from .parts import Part, part_of, tensors_in
from .shard import Arguments, Keywords, beside_other_classes, on_shards, track
from .state_copies import warn_of_writes

_ALIASES = ("detach", "view_as", "reshape_as", "expand_as")


def call_on_lists(function: Any, described: Function, args: Arguments, kwargs: Keywords, calls: list[Any]) -> Any:
    """A ``foreach`` function outside ``autotp.whole``. It stays one call, and each of its results is judged."""
    results = on_shards(function, args, kwargs)
    with internals.without_subclass_functions():
        for index, call in enumerate(calls):
            operands = tensors_in(*call)
            _judge(described, operands, operands[0] if described.writes else results[index])
    return results


def call_watched(function: Any, described: Function, types: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Run a function on the shards, and warn unless that gives this rank's shard of what one device would get."""
    operands = tensors_in(args, kwargs)
    try:
        result = beside_other_classes(function, types, args, kwargs)
    except (RuntimeError, IndexError) as error:
        with internals.without_subclass_functions():
            lead = _first_split_part(operands)
            if lead is None or (described.kind is Kind.ELEMENTWISE and warning.line_up(operands, lead)):
                raise
        raise warning.failure(described.name, lead, first_line(error)) from error
    with internals.without_subclass_functions():
        own_result = result[0] if described.takes_lists and not described.writes else result
        _judge(described, operands, operands[0] if described.writes else own_result)
    return result


def _first_split_part(operands: list[Tensor]) -> Part | None:
    return next((part for part in map(part_of, operands) if part and part.layout.is_split), None)


def _judge(described: Function, operands: list[Tensor], result: Any) -> None:
    """Warn if a result is not the shard of the right one. If it is, it becomes a ``Shard`` in its turn."""
    if described.writes:
        warn_of_writes(operands[:1])
        if target := part_of(result):
            target.note_write()
    lead = _first_split_part(operands)
    if lead is None or described.name == "repr" or (described.name == "type" and isinstance(result, str)):
        return
    sources = operands[1:] if described.name == "copy" and part_of(result) is None else operands
    sources = sources[:1] if described.name in TAKE_ONLY_A_TYPE else sources
    is_shard = isinstance(result, Tensor) and result.shape == lead.layout.local_shape
    if not (is_shard and described.kind is Kind.ELEMENTWISE and warning.line_up(sources, lead)):
        warning.warn(lead.context, warning.sees_a_shard(described.name, lead))
    elif type(result) is Tensor:
        track(result, lead if described.name in _ALIASES else lead.of_copy())
