"""Tell whether a graph that Dynamo has captured has a call that ``FindMeans`` must see."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx, nn

from . import calls


def may_take_mean(module: fx.GraphModule) -> bool:
    return any(_may_take_mean(child.graph) for child in module.modules() if isinstance(child, fx.GraphModule))


def _may_take_mean(graph: fx.Graph) -> bool:
    from_labels: set[fx.Node] = set()
    for node in graph.nodes:
        name = getattr(node.target, "__name__", node.target)
        if node.op == "placeholder" and _is_data(_value(node)):
            from_labels.add(node)
        elif node.op.startswith("call") and name not in calls.LAYERS:
            sources = [each for each in node.all_input_nodes if each in from_labels]
            if _may_be_mean(node, name, bool(sources)):
                return True
            is_bias = name in calls.ADDITIONS and _has_gradient(node) and not any(map(_has_gradient, sources))
            if sources and not is_bias:
                from_labels.add(node)
    return False


def _may_be_mean(node: fx.Node, name: str, is_from_labels: bool) -> bool:
    if name in calls.LOSSES:
        return True
    is_loss = calls.is_scalar_loss(_value(node))
    if name == "mean":
        return is_loss and is_from_labels and _has_gradient(node)
    if name not in calls.DIVISIONS or len(node.args) != 2 or not is_loss:
        return False
    return calls.is_scalar_constant(_value(node.args[1])) or (is_from_labels and _has_gradient(node))


def _value(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def _has_gradient(node: fx.Node) -> bool:
    return getattr(_value(node), "requires_grad", False)


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.requires_grad and not isinstance(value, nn.Parameter)
