"""Have the ranks of a tp group compare the largest magnitudes of all a graph's weights in one collective."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import fx

from ..overlap.chunking import move_before
from ..overlap.collectives import replace_collective
from ..overlap.products import add_node

aten = torch.ops.aten
_collectives = torch.ops._c10d_functional
_GATHER = _collectives.all_gather_into_tensor.default


def merge_peaks_of_weights(module: fx.GraphModule) -> None:
    """They need only the graph's inputs, so all can go where the first does. The float8 pass has marked them."""
    by_type = defaultdict(list)
    for node in module.graph.nodes:
        if node.target is _GATHER and node.meta.get("is_peak_of_weight") and node.users:
            by_type[node.meta["val"].dtype].append(node)
    for first, *others in by_type.values():
        movable = [node for node in others if move_before(node.all_input_nodes[0], first)]
        if movable:
            _merge(module.graph, [first, *movable])
    module.recompile()


def _merge(graph: fx.Graph, gathers: list[fx.Node]) -> None:
    parts = []
    with graph.inserting_before(gathers[0]):
        rows = [add_node(graph, aten.reshape.default, node.args[0], [1, -1]) for node in gathers]
        started = add_node(graph, _GATHER, add_node(graph, aten.cat.default, rows, 1), *gathers[0].args[1:])
        merged = add_node(graph, _collectives.wait_tensor.default, started)
        start = 0
        for node, row in zip(gathers, rows, strict=True):
            stop = start + row.meta["val"].numel()
            part = add_node(graph, aten.slice.Tensor, merged, 1, start, stop)
            parts.append(add_node(graph, aten.reshape.default, part, list(node.meta["val"].shape)))
            start = stop
    for node, part in zip(gathers, parts, strict=True):
        replace_collective(node, part)
