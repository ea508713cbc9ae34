"""The context-parallel pass: rewrite a graph of all tokens into the graph of one stripe.

Like the tensor-parallel pass, which follows it, it runs on the joint graph and only has to preserve values. All ranks
get the same graph but for their own number, so the partitioner has them all repeat the same collectives.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from .. import torch_internals as internals
from ..call import as_list, replaced
from ..extents import extent
from ..operations import Operation
from ..placement import PARTIAL, WHOLE
from ..redistribute import Group
from ..retracing import Retracing
from ..strategy import is_random, on_whole_tensors
from ..walk import Value, value_of
from .local import run_local
from .moves import Mover
from .ops import OWN_TERM, OWN_USE, STRIPE, UNSTRIPE
from .propagate import Striping
from .stripes import Spread, Stripe


def lower(module: fx.GraphModule, striping: Striping, group: Group) -> fx.GraphModule:
    """The graph of one stripe, with the inputs and outputs of ``module``."""
    return _StripeLowering(module, striping, group).traced()


class _StripeLowering(Retracing):
    """Runs each node on this rank's stripes while the result is being traced."""

    def __init__(self, module: fx.GraphModule, striping: Striping, group: Group) -> None:
        super().__init__(module)
        self.striping = striping
        self.ops = striping.ops
        self.mover = Mover(group, self.evaluate)
        self.moved: dict[tuple[Value, Spread, bool], Tensor] = {}

    def run_operation(self, node: fx.Node, operation: Operation) -> Any:
        values = self.ops.operands[node]
        if node.target in (UNSTRIPE, OWN_USE, OWN_TERM):
            return self._spread_as(next(iter(values.values())), WHOLE)
        if node.target is STRIPE:
            return self._spread_as(values["whole"], self.striping.wanted(node, "whole")).contiguous()
        call = self.ops.call(node)
        strategy = self.striping.strategies.get(node) or on_whole_tensors(call)
        operands = {}
        for name, value in values.items():
            wanted = None if self.striping.ignores(node, name) else self.striping.wanted(node, name)
            operands[name] = self._spread_as(value, wanted, name in strategy.summands)
        if call.name.startswith("as_strided"):
            operands["self"] = self.whole_as_traced(node.all_input_nodes[0])
        with internals.new_nodes() as made:
            result = run_local(call, strategy, self.mover, replaced(self.arguments(operation), operands))
        if node in self.striping.repeated:
            _repeat_in_backward(made)
        if strategy.factor is not None and is_random(call):
            for new in made:
                new.meta["random_stream"] = self.mover.group.rank
        return result

    def size(self, node: fx.Node) -> Any:
        """Sizes in the graph stay those of the whole tensor."""
        source = node.all_input_nodes[0]
        if isinstance(self.striping.placement(value_of(source)), Stripe):
            return self.evaluate(extent(node.meta["val"]))
        assert callable(node.target)
        return node.target(self.results[source], *node.args[1:])

    def _spread_as(self, value: Value, wanted: Spread | None, is_summed: bool = False) -> Tensor:
        """What this rank has of the value under ``wanted``, or with ``None`` whatever it has."""
        node, index = value
        if node.target is torch.ops.aten.detach.default and wanted not in (None, self.striping.placement(value)):
            # What backward has saved may have been moved in forward already.
            return self._spread_as(self.ops.operands[node]["self"], wanted, is_summed)
        local = as_list(self.results[node])[index]
        current = self.striping.placement(value)
        if value in self.striping.traded_back:  # it goes back only for those who want that
            current = self.striping.strategies[node].results[index]
        if wanted is None or (wanted == current and not is_summed):
            return local
        if (value, wanted, is_summed) in self.moved:
            return self.moved[value, wanted, is_summed]
        if is_summed:
            assert isinstance(wanted, Stripe)
            result = self.mover.without_padding(self._spread_as(value, wanted), wanted)
        else:
            with internals.new_nodes() as made:
                result = self.mover.move(local, current, wanted)
            if isinstance(current, Stripe) and wanted == WHOLE:
                _repeat_in_backward(made)
        self.moved[value, wanted, is_summed] = result
        return result

    def whole(self, node: fx.Node) -> Any:
        value = value_of(node)
        return self.results[node] if self.striping.placement(value) == WHOLE else self._spread_as(value, WHOLE)

    def output(self, node: fx.Node) -> Any:
        value = value_of(node)
        if value in self.striping.weight_gradients and self.striping.placement(value) == PARTIAL:
            return self.results[node] * self.mover.group.size  # ZeRO takes the mean over the ranks
        return super().output(node)


def _repeat_in_backward(nodes: list[fx.Node]) -> None:
    """These results are larger than a stripe, so backward keeps what they were made from."""
    for node in nodes:
        if isinstance(node.meta.get("val"), torch.Tensor):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
