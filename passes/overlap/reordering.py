"""Start each collective of a graph as early as it can, and fill the wait with work that does not need it.

In backward, weight gradients feed no collective, so they end up hiding the reduction of the input gradient.
"""

from __future__ import annotations

from torch import fx

from .. import torch_internals as internals
from . import chunked

_HEAVY = ("mm", "convolution", "attention")  # parts of the names of ops that are worth waiting behind


def is_collective(node: fx.Node) -> bool:
    """Whether the node starts communication. Some also finish it, and the others are followed by a wait."""
    is_torchs = getattr(node.target, "namespace", "") in ("_c10d_functional", "symm_mem")
    return node.target in chunked.COLLECTIVES or (is_torchs and not waits(node))


def _op_name(node: fx.Node) -> str:
    return internals.packet_name(node.target) if isinstance(node.target, internals.OpOverload) else ""


def waits(node: fx.Node) -> bool:
    return _op_name(node) == "wait_tensor"


def _is_heavy(node: fx.Node) -> bool:
    return any(part in _op_name(node) for part in _HEAVY)


def overlap(module: fx.GraphModule) -> None:
    """Reorder the graph. Collectives keep their order, which is all that the ranks must agree on."""
    nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    starts = [index for index, node in enumerate(nodes) if is_collective(node)]
    placed = dict.fromkeys(module.graph.find_nodes(op="placeholder"))  # the new order, as an ordered set

    def place(wanted: list[fx.Node]) -> None:
        """Append these nodes and all that they need, in the order of the graph."""
        needed = set(wanted)
        for node in reversed(nodes):
            if node in needed and node not in placed:
                needed.update(node.all_input_nodes)
        placed.update(dict.fromkeys(node for node in nodes if node in needed))

    for start, following in zip(starts, [*starts[1:], len(nodes)], strict=False):
        place([nodes[start]])
        blocked = set(filter(waits, nodes[start].users))
        if not blocked:
            continue
        for node in nodes[start:following]:
            if not blocked.isdisjoint(node.all_input_nodes):
                blocked.add(node)
        free = [node for node in nodes[:following] if node not in blocked and not waits(node)]
        # Inductor gives a fused kernel the place of its first op. A light op that came before the products, and was
        # fused with one that needs the collective, would pull the wait in front of them.
        place(list(filter(_is_heavy, free)))
        place(free)
    place(nodes)
    output = module.graph.output_node()
    for node in placed:
        if node.op != "placeholder":
            output.prepend(node)
    module.recompile()
