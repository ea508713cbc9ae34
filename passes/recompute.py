"""Divide a joint graph so that forward keeps less. Within a budget, torch's partitioner keeps what is dearest."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from . import torch_internals as internals
from .extents import estimate
from .overlap import is_collective, waits

Halves = tuple[fx.GraphModule, fx.GraphModule]
_BUDGET_STEP = 0.05
_SLACK = 1.08  # tensors are kept whole, and one more of them recomputed would overshoot by far more


def divide_keeping(share: float, joint: fx.GraphModule, divide: Callable[[fx.GraphModule], Halves]) -> Halves:
    """Forward and backward, of which forward keeps about this share of what it would, or else the least it can.

    The partitioner's budget leaves out a block's input and what must be kept, so it is lowered until the share is met.
    """
    if share == 1:
        return divide(joint)
    if share > 0:
        allowed = _SLACK * share * _kept_bytes(divide(copy.deepcopy(joint)))
        _mark(joint.graph, everything=False)
        for steps in range(math.ceil(share / _BUDGET_STEP - 1e-9)):
            with internals.memory_budget(share - steps * _BUDGET_STEP):
                halves = divide(copy.deepcopy(joint))
            if _kept_bytes(halves) <= allowed:
                return halves
    _mark(joint.graph, everything=True)
    return divide(joint)


def _kept_bytes(halves: Halves) -> int:
    """Of all that forward computes and returns. Its result counts too, since the next block keeps that."""
    forward, _ = halves
    computed = [node.meta.get("val") for node in forward.graph.output_node().all_input_nodes if not _is_input(node)]
    tensors = [value for value in computed if isinstance(value, torch.Tensor)]
    return sum(estimate(tensor.numel()) * tensor.itemsize for tensor in tensors)


def _is_input(node: fx.Node) -> bool:
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


def _mark(joint: fx.Graph, everything: bool) -> None:
    """Keep what must not be repeated. With ``everything``, repeat the rest. Earlier marks stand."""
    for node in joint.nodes:
        is_forward = node.op == "call_function" and node.meta.get("partitioner_tag") != "is_backward"
        if not is_forward or "recompute" in node.meta:
            continue
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        if _communicates(source) or _draws(source):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif everything:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _communicates(node: fx.Node) -> bool:
    """Ranks with uneven pieces choose differently, which is safe only while none repeats a collective."""
    return is_collective(node) or waits(node)


def _draws(node: fx.Node) -> bool:
    """Attention is tagged as random even where it has no dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    formals = internals.schema_of(node.target).arguments
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | node.kwargs
    has_dropout_option = any(formal.name == "dropout_p" for formal in formals)
    return bool(given.get("dropout_p")) if has_dropout_option else True
