"""Tell the user, once for each line, where a shard was taken for the whole tensor."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from autotp.core import places
from autotp.core.errors import ShardWarning, UsageError
from autotp.core.layout import Layout

from ..context import Context
from .parts import Part, part_of

REMEDY = "Put that line inside `with autotp.whole(model):`, on every rank"


def warn(context: Context, problem: str, remedy: str = REMEDY) -> None:
    line = places.users_own_line(sys._getframe())
    if line not in context.lines_warned:
        warnings.warn(f"autotp: at {line}, {problem}. {remedy}", ShardWarning, stacklevel=2)
        context.lines_warned.add(line)


def sees_a_shard(name: str, part: Part) -> str:
    return f"`{name}` sees only this rank's shard of {part.layout.name}, and does not do what it would on one device"


def line_up(operands: Sequence[Tensor], lead: Part) -> bool:
    """Whether elementwise work on these operands gives this rank's shard of what one device would compute."""
    for operand in operands:
        part = part_of(operand)
        if part and part.layout.is_split:
            if not part.matches(lead):
                return False
        elif not _is_constant_where_split(operand.shape, lead.layout):
            return False
    return True


def _is_constant_where_split(shape: torch.Size, layout: Layout) -> bool:
    """Whether a tensor is broadcast along each dimension of which a rank holds only a part."""
    sizes = (1,) * (len(layout.shape) - len(shape)) + tuple(shape)
    if shape.numel() == 1:
        return True
    if layout.shards > 1 and not (layout.shards_are_rows and sizes[0] == 1):
        return False
    return layout.placement.cut is None or sizes[layout.placement.dim] == 1


def failure(name: str, part: Part, cause: str) -> UsageError:
    """For a call that has failed on a shard."""
    line = places.users_line(sys._getframe())
    return UsageError(f"at {line}, {sees_a_shard(name, part)} ({cause}). {REMEDY}")
