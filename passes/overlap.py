"""Start each collective of a backward graph as early as it can, and fill the wait with work that does not need it.

Weight gradients feed no collective, so they end up hiding the all-reduce of the input gradient.
"""

from __future__ import annotations

from torch import fx


def _starts_collective(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", "") == "_c10d_functional" and not _waits(node)


def _waits(node: fx.Node) -> bool:
    return getattr(node.target, "_opname", "") == "wait_tensor"


def overlap(module: fx.GraphModule) -> None:
    """Collectives keep their order, which is all that the ranks must agree on."""
    nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    starts = [index for index, node in enumerate(nodes) if _starts_collective(node)]
    placed = dict.fromkeys(module.graph.find_nodes(op="placeholder"))
    for start, following in zip(starts, [*starts[1:], len(nodes)], strict=False):
        needed = {nodes[start]}
        for node in reversed(nodes[: start + 1]):
            if node in needed and node not in placed:
                needed.update(node.all_input_nodes)
        placed |= dict.fromkeys(node for node in nodes[: start + 1] if node in needed)
        for node in nodes[:following]:
            if not _waits(node) and all(source in placed for source in node.all_input_nodes):
                placed[node] = None
    output = module.graph.output_node()
    for node in placed | dict.fromkeys(nodes):
        if node.op != "placeholder":
            output.prepend(node)
    module.recompile()
