"""A result crosses to the next stage as it lies on the ranks: each rank sends its own part to its counterpart."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from autotp.passes import boundary
from autotp.passes.context.stripes import Stripe
from autotp.runtime.context import Context
from autotp.runtime.tensors.compaction import Compact, Compaction
from autotp.runtime.tensors.distributions import UNSPLIT, Distribution, Pieces, Slices, Stripes
from autotp.runtime.tensors.outputs import Postponed
from autotp.runtime.tensors.split_tensor import SplitTensor, own_part, wrap

from .encoding import Json


def take_apart(tensor: Tensor) -> tuple[Tensor, list[Json]]:
    """This rank's part as a plain tensor, and the distributions that it was in, the innermost first."""
    if isinstance(tensor, Postponed):
        return take_apart(tensor.read())
    if not isinstance(tensor, SplitTensor):
        return tensor, []
    described = _describe(tensor.distribution, tensor.context)
    local, inner = take_apart(own_part(tensor, tensor.distribution if described else UNSPLIT, tensor.context))
    return local, [*inner, described] if described else inner


def put_together(local: Tensor, distributions: list[Json], context: Context, compaction: Compaction | None) -> Tensor:
    for kind, content in distributions:
        if kind == "pieces":
            local = wrap(local, Pieces(boundary.decode(content)[0]), context)
        elif kind == "slices":
            local = wrap(local, Slices(tuple(content)), context)
        elif kind == "stripes":
            local = wrap(local, Stripes(Stripe(*content)), context)
        else:
            assert compaction is not None, "the stages differ on compact_tokens. Each rank must have the same hooks"
            local = wrap(local, Compact(compaction, content), context)
    return local


def _describe(distribution: Distribution, context: Context) -> Json:
    """``None`` if it travels whole."""
    if isinstance(distribution, Pieces) and distribution.placement.cut:
        return ["pieces", boundary.encode(distribution.placement, context.tp_group)]
    if isinstance(distribution, Slices):
        return ["slices", distribution.shape]
    if isinstance(distribution, Stripes) and isinstance(distribution.spread, Stripe):
        return ["stripes", dataclasses.astuple(distribution.spread)]
    return ["compact", distribution.is_flat] if isinstance(distribution, Compact) else None
