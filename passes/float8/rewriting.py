"""The float8 pass: give the chosen products their scales.

It comes before cp and tp, on the graph of whole tensors. So the scales are those of one device, and those passes
combine the ranks' largest magnitudes wherever they have cut a tensor.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .. import torch_internals as internals
from ..boundary import UNSHARD
from ..call import name_of
from ..extents import extent
from .choosing import ALIASES, TRANSPOSES, base_of, is_grouped, operands_of
from .ops import ABSMAX, FLOAT8_GROUPED_MM, FLOAT8_MM
from .scaling import PRECISE, WIDE, scale_for

aten = torch.ops.aten


def run_in_float8(module: fx.GraphModule, products: Sequence[fx.Node], by_row: bool) -> None:
    """Rewrite a joint or an inference graph."""
    rewriter = _Float8Rewriter(module.graph, by_row)
    for product in products:
        rewriter.replace(product)
    module.recompile()


class _Float8Rewriter:
    def __init__(self, graph: fx.Graph, by_row: bool) -> None:
        self._graph = graph
        self._by_row = by_row
        self._scales: dict[Hashable, fx.Node] = {}  # so that products with one operand share its collective
        self._gradients: set[fx.Node] = set()
        for node in graph.nodes:
            is_given = node.op == "placeholder" and "tangents" in node.name
            if is_given or not self._gradients.isdisjoint(node.all_input_nodes):
                self._gradients.add(node)

    def replace(self, product: fx.Node) -> None:
        if product in self._gradients:
            # Or the partitioner could cast in forward and keep that. Ranks with uneven pieces would choose differently.
            product.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        with self._graph.inserting_before(product):
            result = self._grouped(product) if is_grouped(product) else self._plain(product)
            if product.target is aten.addmm.default:
                result = internals.add_traced(torch.add, [result, product.all_input_nodes[0]], product)
        if product in self._gradients:
            self._gradients.add(result)
        product.replace_all_uses_with(result)
        self._graph.erase_node(product)

    def _plain(self, product: fx.Node) -> fx.Node:
        operands = operands_of(product)
        types = [WIDE if operand in self._gradients and not self._by_row else PRECISE for operand in operands]
        scales = [
            self._scale(operand, summed if self._by_row else None, dtype, product)
            for operand, summed, dtype in zip(operands, (1, 0), types, strict=True)
        ]
        is_forward = product not in self._gradients
        return _add(FLOAT8_MM, [*operands, *scales], [*types, self._by_row, is_forward], product)

    def _grouped(self, product: fx.Node) -> fx.Node:
        """The kernel takes only scales by row, whatever the recipe."""
        left, right, ends = product.args[:3]
        assert isinstance(left, fx.Node) and isinstance(right, fx.Node) and isinstance(ends, fx.Node)
        if right.meta["val"].ndim == 2:
            return _add(FLOAT8_GROUPED_MM, [left, right, ends], [None, None], product)
        scales = [self._scale(operand, 1, PRECISE, product) for operand in (left, right)]
        return _add(FLOAT8_GROUPED_MM, [left, right, ends, *scales], [], product)

    def _scale(self, operand: fx.Node, summed: int | None, dtype: torch.dtype, product: fx.Node) -> fx.Node:
        """One for the whole operand, or else for each line along the dimension that the product sums over."""
        value = operand.meta["val"]
        if summed is None:
            key: Hashable = base_of(operand), dtype
            while name_of(operand) in (*TRANSPOSES, *ALIASES) and operand.all_input_nodes[0].meta["val"].ndim == 2:
                operand = operand.all_input_nodes[0]
        else:
            key = base_of(operand), summed, *map(extent, (*value.shape, *value.stride()))
        if key not in self._scales:
            peak = _add(ABSMAX, [operand], [[0, 1] if summed is None else [summed]], product)
            peak.meta["is_peak_of_weight"] = base_of(operand).target is UNSHARD
            if product in self._gradients and operand not in self._gradients:
                peak.meta["partitioner_tag"] = "must_be_in_backward"  # or forward would make its collective too
            self._scales[key] = self._scale_from(peak, dtype, summed is not None, product)
        return self._scales[key]

    def _scale_from(self, peak: fx.Node, dtype: torch.dtype, power_of_two: bool, product: fx.Node) -> fx.Node:
        scale = internals.add_traced(lambda x: scale_for(x, dtype, power_of_two), [peak], product)
        if product not in self._gradients:  # finding it again would take a pass, and perhaps a collective
            scale.meta.update(recompute=CheckpointPolicy.MUST_SAVE, is_scale=True)
        return scale


def _add(op: Any, tensors: Sequence[fx.Node], constants: Sequence[Any], like: fx.Node) -> fx.Node:
    node = like.graph.call_function(op, (*tensors, *constants))
    node.meta = like.meta | {"val": op(*(tensor.meta["val"] for tensor in tensors), *constants)}
    node.meta.pop("tensor_meta", None)
    return node
