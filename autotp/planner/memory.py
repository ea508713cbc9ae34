"""The cost model's account of a rank's memory."""

from __future__ import annotations

from collections import Counter
from typing import Any

import sympy
import torch
from sympy import Max, Min, Piecewise

from .cost_terms import DP, FLOAT32_BYTES, SHARDS, STAGE, Expression, largest, typical_value
from .loss_sizes import CHUNK_BYTES, NARROW_SUMS
from .step_sizes import Head, StepSizes

_UNFUSED_BYTES_A_LOGIT = 12  # three tensors in float32 on the way through a loss


def state(sizes: StepSizes) -> Expression:
    """The bytes of weights, gradients and moments, as in the table in docs/zero.md."""
    sharded = compute_copies = also_masters = sympy.Integer(0)
    for name, elements in sizes.piece_elements.items():
        is_trained = name in sizes.trained
        copy_itemsize = sizes.itemsize(name)
        master_itemsize = FLOAT32_BYTES if sizes.traced.dtype and is_trained else copy_itemsize
        compute_copies += elements * copy_itemsize
        if is_trained:
            sharded += 3 * elements * master_itemsize  # the gradient and two moments
        if master_itemsize == copy_itemsize:
            also_masters += elements * copy_itemsize
        else:
            sharded += elements * master_itemsize
    # At stage 3 a compute copy lasts only as a shard, and only if it is its own master.
    weights = Piecewise((also_masters / DP, (STAGE > 2) & (DP > 1)), (compute_copies, True))
    return sharded / SHARDS + weights


def activations_and_workspace(sizes: StepSizes, checkpointing: bool) -> tuple[Expression, Expression]:
    """The bytes that forward keeps for backward, and the most that the step needs beside them and the state."""
    by_block: Counter[Any] = Counter()
    for (node, _), amount in sizes.kept.items():
        is_activation = node not in sizes.step.weights and node.op != "placeholder"
        if is_activation and not sizes.is_in_loss(node):
            by_block[sizes.step.trace.block_of(node)] += sizes.held_bytes(amount)
    activations = by_block.pop(None, 0)  # of what is outside the blocks
    largest_block = largest(by_block.values())

    for block, kept in by_block.items():
        if checkpointing:
            kept = sizes.traced.elements(block.input.shape) * block.input.itemsize
        activations += (1 + len(block.twins)) * kept
    if checkpointing:
        activations += largest_block  # the one that is being recomputed
        return activations, _workspace(sizes, activations, freed=0)
    return activations, _workspace(sizes, activations, freed=largest_block)


def _workspace(sizes: StepSizes, activations: Expression, freed: Expression) -> Expression:
    """The worst of three moments: the loss, a late block's backward, and the embedding's.

    A block's backward releases ``freed``, before its bucket is under way beside the next block's.
    """
    last_block, outside_blocks = _last_block_and_rest(sizes)
    block_of = sizes.step.trace.block_of
    largest_activation = largest(sizes.held_bytes(kept) for (node, _), kept in sizes.kept.items() if block_of(node))
    moments = [_backward(sizes, last_block, freed) + 2 * largest_activation]
    if outside_blocks:
        table = max(outside_blocks, key=lambda name: typical_value(sizes.weight_bytes([name])))
        moments.append(_backward(sizes, [table]) - activations)
    if sizes.head:
        moments += [_loss(sizes, sizes.head), _backward(sizes, [sizes.head.weight])]
    return Max(0, *moments, evaluate=False)


def _last_block_and_rest(sizes: StepSizes) -> tuple[list[str], list[str]]:
    """The weights of the last traced block, and those of no block. A model without blocks counts as one."""
    trace = sizes.step.trace
    if not trace.blocks:
        return list(sizes.plan), []
    prefixes = tuple(f"{block.name}." for block in trace.blocks)
    last_block = [name for name in sizes.plan if name.startswith(prefixes[-1])]
    outside_blocks = [name for name in sizes.plan if not name.startswith(prefixes) and name not in trace.skipped]
    return last_block, outside_blocks


def _backward(sizes: StepSizes, names: list[str], freed: Expression = 0) -> Expression:
    """What the backward of some weights needs.

    That is their gradients, one of them widened to float32, and over dp the buckets under way and the gathered weights.
    """
    trained = [name for name in names if name in sizes.trained]
    gradients = sizes.weight_bytes(trained)
    without_dp = gradients
    if sizes.traced.dtype:
        without_dp += FLOAT32_BYTES * largest(sizes.piece_elements[name] for name in trained)
    with_buckets = Max(gradients, gradients * (3 + sympy.Integer(2) / DP) - freed, evaluate=False)
    with_gathers = with_buckets + 2 * sizes.weight_bytes(names)
    return Piecewise((without_dp, DP < 2), (with_buckets, STAGE < 3), (with_gathers, True))


def _loss(sizes: StepSizes, head: Head) -> Expression:
    """What the loss needs: all logits, or if it is fused one chunk of them and the gradient of the head's weight."""
    vocabulary, width = sizes.plan[head.weight].shape[:2]
    tokens = sizes.traced.elements(head.node.meta["val"].shape[:-1])
    if not head.is_fused:
        return tokens * vocabulary * _UNFUSED_BYTES_A_LOGIT

    weight_elements = sizes.piece_elements[head.weight]
    itemsize = sizes.itemsize(head.weight)
    row_bytes = weight_elements / width * itemsize
    # As ``chunk_rows`` in runtime/loss/chunks.py.
    rows = Min(tokens, Max(CHUNK_BYTES / row_bytes, width // 4, Min(tokens / NARROW_SUMS, width)))
    chunk = rows * row_bytes
    if head.weight not in sizes.trained:
        return chunk

    if itemsize == FLOAT32_BYTES:
        gradient_itemsize = itemsize
    elif sizes.traced.dtype == torch.float16:
        gradient_itemsize = FLOAT32_BYTES + itemsize
    else:
        gradient_itemsize = Piecewise((itemsize, tokens <= NARROW_SUMS * rows), (FLOAT32_BYTES + itemsize, True))
    return chunk + weight_elements * gradient_itemsize
