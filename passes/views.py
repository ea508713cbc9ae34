"""Tidy the views of a graph that runs without Inductor, where each is a call that the host must make."""

from __future__ import annotations

import torch
from torch import fx

aten = torch.ops.aten


def simplify_views(module: fx.GraphModule) -> None:
    """Drop detaches and transposes that undo each other, and join reshapes that follow each other."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default  # a kernel's strides can differ from the traced ones
    for node in graph.nodes:
        if node.target not in (aten.reshape.default, aten.t.default, aten.detach.default):
            continue
        source = node.args[0]
        is_output = any(user.op == "output" for user in node.users)  # which must stay a tensor of its own
        if node.target is aten.reshape.default:
            if source.target is aten.reshape.default:
                node.update_arg(0, source.args[0])
        elif is_output:
            continue
        elif node.target is aten.detach.default:
            node.replace_all_uses_with(source)
        elif source.target is aten.t.default:
            node.replace_all_uses_with(source.args[0])
    graph.eliminate_dead_code()
