"""Divide a joint graph so that forward keeps less. Within a budget, torch's partitioner keeps what is dearest."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterable

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from . import torch_internals as internals
from .extents import estimate
from .overlap.reordering import is_collective, waits

Halves = tuple[fx.GraphModule, fx.GraphModule]
_BUDGET_STEP = 0.05
_SLACK = 1.08  # tensors are kept whole, and one more of them recomputed would overshoot by far more
# Tensors of the size of a block's result that are kept outside the blocks: the first block's input, what a last norm
# saves and gives, and the gradients that a fused loss computes ahead.
_AROUND_THE_BLOCKS = 5
_FEWEST_BLOCKS = 4  # to make up for all of those, fewer would have to repeat their dearest products


def divide_keeping(
    share: float, blocks: int, joint: fx.GraphModule, divide: Callable[[fx.GraphModule], Halves]
) -> Halves:
    """Forward and backward, with which a model of that many ``blocks`` keeps about this share, or the least it can.

    The partitioner's budget leaves out a block's input and what must be kept, so it is lowered until the share is met.
    Each block also makes up for its part of what is kept around the blocks.
    """
    if share == 1:
        return divide(joint)
    if share > 0:
        around = _AROUND_THE_BLOCKS * _result_bytes(joint) / blocks if blocks >= _FEWEST_BLOCKS else 0
        allowed = _SLACK * share * (_kept_bytes(divide(copy.deepcopy(joint))) + around) - around
        _mark(joint.graph, everything=False)
        for steps in range(math.ceil(share / _BUDGET_STEP - 1e-9)):
            with internals.memory_budget(share - steps * _BUDGET_STEP):
                halves = divide(copy.deepcopy(joint))
            if _kept_bytes(halves) <= allowed:
                return halves
    _mark(joint.graph, everything=True)
    return divide(joint)


def _result_bytes(joint: fx.GraphModule) -> int:
    results = _memory_of(internals.user_outputs(joint).values())
    return max((estimate(storage.nbytes()) for storage in results), default=0)


def _kept_bytes(halves: Halves) -> int:
    """Of all that forward computes and returns. Its result counts too, since the next block keeps that.

    A view keeps all the memory of its base, and several views of one base keep it once.
    """
    graph = halves[0].graph
    given = _memory_of(graph.find_nodes(op="placeholder"))
    kept = _memory_of(graph.output_node().all_input_nodes)
    return sum(estimate(storage.nbytes()) for storage in kept - given)


def _memory_of(nodes: Iterable[fx.Node]) -> set[torch.UntypedStorage]:
    values = [node.meta.get("val") for node in nodes]
    return {value.untyped_storage() for value in values if isinstance(value, torch.Tensor)}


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
