"""What a traced step sends over tp, if every collective is a ring, and which weights it gathers."""

from __future__ import annotations

import sympy
from torch import fx

from autotp.core.replicas import find_shared_rows
from autotp.passes.splits import cost as graph_cost

from .step_sizes import StepSizes
from .terms import FLOAT32_BYTES, TP, Expression

_SENT_FOR_EACH_BYTE = {"all_reduce": 2 * (TP - 1) / TP, "all_gather": TP - 1}
_STATISTICS = 3  # numbers for each token that the fused loss gathers


def over_tp(sizes: StepSizes) -> list[tuple[fx.Node, str, Expression]]:
    """Each collective of the traced step: the node that needs it, its kind, and the bytes that a rank sends."""
    transfers = list(graph_cost.transfers(sizes.step.propagation))
    head = sizes.head
    if head and head.is_fused:
        transfers = [(route, amount) for route, amount in transfers if not sizes.is_in_loss(amount.node)]
        if sizes.tp > 1:
            tokens = head.node.meta["val"].shape[:-1]
            transfers.append(("all_gather", graph_cost.Amount(head.node, tokens, _STATISTICS * FLOAT32_BYTES)))
    return [(amount.node, route, _SENT_FOR_EACH_BYTE[route] * sizes.amount(amount)) for route, amount in transfers]


def between_replicas(sizes: StepSizes) -> tuple[Expression, Expression]:
    """What makes the gradients equal: of whole weights, before ZeRO shards them, and of rows that two ranks hold."""
    whole = shared = 0
    for name in sizes.trained if sizes.tp > 1 else ():
        entry, parameter = sizes.plan[name], sizes.parameters[name]
        itemsize = FLOAT32_BYTES if sizes.traced.dtype else parameter.itemsize
        if entry.placement.cut is None:
            whole += parameter.numel() * itemsize
        elif not entry.placement.cut.disjoint:
            shared += find_shared_rows(entry.placement, tuple(entry.shape), 0).numel * itemsize
    return sympy.Integer(whole), shared * _SENT_FOR_EACH_BYTE["all_reduce"]


def gathered_weights(sizes: StepSizes) -> list[str]:
    """Those that a step gathers at stage 3, as often as it does."""
    return _gathered_in_forward(sizes) + _gathered_in_backward(sizes)


def _gathered_in_forward(sizes: StepSizes) -> list[str]:
    """Each weight, once for each module that holds it."""
    first_names = {id(parameter): name for name, parameter in sizes.parameters.items()}
    uses = sizes.traced.model.named_parameters(remove_duplicate=False)
    return [first_names[id(parameter)] for _, parameter in uses]


def _gathered_in_backward(sizes: StepSizes) -> list[str]:
    """The weights that backward reads, but for the head's, which it still has."""
    step = sizes.step
    saved = {step.weights[node] for node, _ in sizes.kept if node in step.weights}
    if sizes.head:
        saved.discard(sizes.head.weight)
    return [name for name in sizes.plan if step.trace.skipped.get(name, name) in saved]
