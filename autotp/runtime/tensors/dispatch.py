"""One op that has a split operand, as both policies see it: ``on_stripes.py`` for cp, then ``on_pieces.py`` for tp."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.passes import torch_internals as internals
from autotp.passes.call import Arguments, members
from autotp.passes.rules.finding import has_rule
from autotp.passes.strategy import Strategy
from autotp.runtime import slow_paths
from autotp.runtime.context import Context

from .distributions import Distribution, dim_order

# These update their running statistics in training, though their schemas do not say so.
_UNDECLARED_WRITES = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")


class Dispatch:
    """One call of an op. ``wrapper`` is the class ``SplitTensor``, whose module imports this one."""

    def __init__(self, op: internals.OpOverload, arguments: Arguments, wrapper: Any) -> None:
        self.op = op
        self.arguments = arguments
        self.wrapper = wrapper
        self.operands: dict[str, Tensor] = dict(members(arguments, lambda value: isinstance(value, Tensor)))
        self.split: dict[str, Any] = {name: x for name, x in self.operands.items() if isinstance(x, wrapper)}
        self.context: Context = next(iter(self.split.values())).context

        formals = internals.schema_of(op).arguments
        is_written = {formal.name: formal.alias_info.is_write for formal in formals if formal.alias_info}
        self.viewed = [name for name in self.split if is_written.get(name) is False]
        # The members of a list are named as in "tensors.0".
        self.written = [name for name in self.operands if is_written.get(name.split(".")[0])]
        if internals.packet_name(op) in _UNDECLARED_WRITES and arguments["training"]:
            self.written = [name for name in ("running_mean", "running_var") if name in self.operands]
        self.writes_others = self.written not in ([], ["self"])
        # A kernel that fills other arguments than its first is treated as returning them.
        self.fills = self.writes_others and has_rule(op) and not internals.is_out_variant(op)

    def obstacle(self) -> slow_paths.WhyGathered | None:
        """What keeps this op from running on parts, whatever its rule would say."""
        if torch.Tag.inplace_view in self.op.tags or (self.writes_others and internals.is_out_variant(self.op)):
            return slow_paths.WRITES_IN_PLACE
        if torch.Tag.data_dependent_output in self.op.tags:
            return slow_paths.READS_VALUES
        if not has_rule(self.op):
            return slow_paths.NO_RULE
        is_indexing = internals.packet_name(self.op).startswith(("index", "_index"))
        if is_indexing and any(tensor.dtype == torch.bool for tensor in self.operands.values()):
            return slow_paths.SHAPE_FROM_DATA
        return None

    @property
    def aliased(self) -> list[str]:
        """The operands whose own memory the op must write to, or return a view of."""
        return self.viewed if self.fills else self.written + self.viewed

    def moves_aliased(self, strategy: Strategy, held: Mapping[str, Any]) -> bool:
        return any(strategy.operands[name] != held[name] for name in self.aliased)

    def local(self, name: str, distribution: Distribution) -> Tensor:
        """What this rank has of an operand under a distribution."""
        if name in self.split:
            return self.split[name].local_as(distribution)
        return distribution.own(self.operands[name], self.context)

    def finish_write(self, local: Tensor, result: Tensor) -> Tensor:
        """The result of an op that works in place, after it has run on ``local``."""
        if result is not local:
            local.copy_(result)
        torch.autograd.graph.increment_version(local)  # a compiled region may have saved it
        return self.operands["self"]

    def result(self, local: Tensor, distribution: Distribution, like: Tensor) -> Tensor:
        """A split result. ``like`` has the shape and the strides that one device's would have."""
        if self.viewed:
            return self.split[self.viewed[0]].view_of(local, distribution, like)
        order = dim_order(like)  # so that a view that is valid for the whole is valid for the part
        in_order = local.permute(order)
        if not in_order.is_contiguous():
            local = in_order.contiguous().permute([order.index(dim) for dim in range(local.ndim)])
        return self.wrapper.of(local, distribution, self.context, like)


def shaped_as(result: Any, outputs: Sequence[Any]) -> Any:
    """The outputs as the op returns them: as a list, as a tuple or alone."""
    return type(result)(outputs) if isinstance(result, (list, tuple)) else outputs[0]
