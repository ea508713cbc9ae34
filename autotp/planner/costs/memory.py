"""The cost model's account of a rank's memory."""

from __future__ import annotations

import math
from typing import NamedTuple

from .expert_splits import arrivals, busiest
from .loss_sizes import CHUNK_BYTES, NARROW_SUMS
from .profile import BlockSizes, Both, HeadSizes, Profile
from .terms import FLOAT32_BYTES, Expression, Setting, divide, least, most, typical_value, when

_UNFUSED_BYTES_A_LOGIT = 12  # three tensors in float32 on the way through a loss
_PARTS_AROUND_EXPERTS = 4  # the regions that keep an input, in a block that is cut at its experts


class StateBytes(NamedTuple):
    weights: Expression
    gradients: Expression
    moments: Expression
    offloaded: Expression


def stage_share(profile: Profile, setting: Setting) -> float:
    """How much of the model the busiest rank of a pipeline has. It takes whole blocks, and the head counts as some."""
    if setting.pp == 1:
        return 1
    in_blocks = typical_value(profile.repeated_flops) / max(typical_value(profile.flops), 1)
    blocks = sum(block.count for block in profile.blocks) / in_blocks if in_blocks else 1
    return min(math.ceil(blocks / setting.pp) / blocks, 1)


def stages_a_rank(profile: Profile, setting: Setting) -> int:
    return 2 if sum(block.count for block in profile.blocks) >= 2 * setting.pp else 1


def state(profile: Profile, setting: Setting) -> StateBytes:
    """The bytes of weights, gradients and moments, as in the table in docs/zero.md."""
    total = StateBytes(0, 0, 0, 0)
    for of_experts, weights in zip((False, True), profile.weights, strict=True):
        divisor = setting.ep if of_experts else 1
        shards = setting.shards(of_experts)
        gradients = weights.gradients / shards
        stays_gathered = setting.pp > 1  # and its gradients stay whole, until all micro-batches have run
        if setting.offload:
            on_host = (weights.masters + weights.own_masters) / shards + 3 * gradients
            copies = when(setting.stage > 2, weights.copies / shards, weights.copies)
            part = (
                StateBytes(0, 0, 0, on_host + copies)
                if setting.offloads_parameters
                else StateBytes(copies, 0, 0, on_host)
            )
        else:
            # At stage 3 a compute copy lasts only as a shard, and only if it is its own master.
            copies = when((setting.stage > 2) & (shards > 1), weights.own_masters / shards, weights.copies)
            part = StateBytes(copies + weights.masters / shards, gradients, 2 * gradients, 0)
        if stays_gathered:
            kept = 0 if setting.offload else weights.masters / shards
            part = part._replace(weights=weights.copies + kept, gradients=weights.gradients)
            part = StateBytes(*(size * stage_share(profile, setting) for size in part))
        total = StateBytes(*(before + divide(more, divisor) for before, more in zip(total, part, strict=True)))
    return total


def trades_heads(block: BlockSizes, setting: Setting) -> bool:
    """Whether attention trades tokens for heads under cp. Otherwise it gathers keys and values."""
    return block.key_heads % setting.cp == 0


def received_tokens(block: BlockSizes, setting: Setting) -> Expression:
    """The bytes that ep brings to a rank, before cp: a token goes once to each rank that has one of its experts."""
    if setting.ep == 1 or block.routed == 0:
        return 0
    return block.input * arrivals(float(block.routed / block.input), setting.ep, setting.expert_parts)


def _kept_in_full(block: BlockSizes, setting: Setting) -> Expression:
    traded = block.queries if setting.cp > 1 and trades_heads(block, setting) else 0  # attention's result, twice
    return block.kept_split + _whole(block.kept_whole - _elsewhere(block, setting), block, setting) + traded


def _elsewhere(block: BlockSizes, setting: Setting) -> Expression:
    """The rows of the experts that other ranks of the tp group hold, in and out."""
    return 2 * block.routed * (1 - 1 / setting.expert_parts)


def _beyond_an_even_load(block: BlockSizes, experts: int, setting: Setting) -> Expression:
    """What the rank whose experts are chosen most keeps more than the mean, in all blocks of this kind, before cp."""
    if setting.ep == 1 or block.routed == 0:
        return 0
    layers = block.count if setting.recompute is None else 1
    more = busiest(experts, setting.ep * setting.expert_parts, layers) - 1
    return layers * more * (block.kept_for_routed - _elsewhere(block, setting))


def _whole(size: Expression, block: BlockSizes, setting: Setting) -> Expression:
    """A rank's part of activations that tp does not split."""
    return size / setting.tp if setting.sequence_parallel and not _is_in_parts(block, setting) else size


def _is_in_parts(block: BlockSizes, setting: Setting) -> bool:
    return block.routed != 0 and (setting.ep > 1 or setting.cp > 1)


def _kept(block: BlockSizes, setting: Setting) -> Expression:
    """What one block keeps for backward, before cp. The compiler never repeats a collective."""
    if setting.recompute is None:
        return _kept_in_full(block, setting)
    if setting.recompute == "blocks":
        return _whole(block.input, block, setting)
    fewest = _whole(block.input + block.reduced, block, setting)
    if _is_in_parts(block, setting):
        fewest = _PARTS_AROUND_EXPERTS * block.input + received_tokens(block, setting)
    if setting.cp > 1 and trades_heads(block, setting):
        fewest += 2 * block.queries + block.keys
    share = 0 if setting.recompute == "all" else float(setting.recompute)
    return most(fewest, share * _kept_in_full(block, setting))


def activations_and_workspace(profile: Profile, setting: Setting) -> tuple[Expression, Expression]:
    """The bytes that forward keeps for backward, and the most that the step needs beside them and the state.

    The latter is the worst of three moments: the loss, a late block's backward, and the embedding's.
    """
    cp = setting.cp
    activations = (profile.kept_outside + sum(block.count * _kept(block, setting) for block in profile.blocks)) / cp
    activations += sum(_beyond_an_even_load(block, profile.experts, setting) for block in profile.blocks) / cp
    if setting.pp > 1:  # the first rank holds the most micro-batches
        in_flight = setting.pp if stages_a_rank(profile, setting) == 1 else (3 * setting.pp - 1) / 2
        activations *= stage_share(profile, setting) * min(in_flight, setting.micro_batches)
    # A block's backward frees this before its bucket is under way beside the next block's.
    freed = most(0, *(_kept(block, setting) for block in profile.blocks)) / cp
    if setting.recompute is not None:
        rest = [_kept_in_full(block, setting) - _kept(block, setting) for block in profile.blocks]
        activations += most(0, *rest) / cp  # of the one that is being recomputed
    passing = 2 * profile.largest_activation / cp + most(0, *(_exchanged(block, setting) for block in profile.blocks))
    moments = [_backward(profile.last_block, setting, freed) + passing]
    if profile.table:
        moments.append(_backward(profile.table, setting) - activations)
    if profile.head and profile.head_weight:
        moments += [_loss(profile.head, cp), _backward(profile.head_weight, setting)]
    return activations, most(0, *moments)


def _exchanged(block: BlockSizes, setting: Setting) -> Expression:
    """What a block's backward holds for cp and ep: all keys and values with their gradients, or buffers."""
    for_ep = 2 * received_tokens(block, setting) / setting.cp
    if setting.cp == 1 or trades_heads(block, setting):
        return for_ep
    return most(for_ep, 3 * block.keys)


def _backward(both: Both, setting: Setting, freed: Expression = 0) -> Expression:
    """What the backward of some weights needs.

    That is their gradients, one of them widened to float32, and over dp the buckets under way and the gathered weights.
    """
    gradients = buckets = others = 0
    for of_experts, weights in zip((False, True), both, strict=True):
        divisor = setting.ep if of_experts else 1
        holders = setting.holders(of_experts)
        is_gathered = (setting.stage > 2) & (setting.shards(of_experts) > 1)
        gradients += divide(weights.trained, divisor)
        buckets += when(holders < 2, 0, weights.trained * (2 + 2 / holders) / divisor)
        others += when(holders < 2, weights.widest, when(is_gathered, 2 * weights.copies, 0)) / divisor
    return gradients + most(0, buckets - freed) + others


def _loss(head: HeadSizes, cp: int) -> Expression:
    """What the loss needs: all logits, or if it is fused one chunk of them and the gradient of the head's weight."""
    tokens = head.tokens / cp
    if not head.is_fused:
        return tokens * head.vocabulary * _UNFUSED_BYTES_A_LOGIT
    row_bytes = head.elements / head.width * head.itemsize
    # As ``chunk_rows`` in runtime/loss/chunks.py.
    rows = least(tokens, most(CHUNK_BYTES / row_bytes, head.width // 4, least(tokens / NARROW_SUMS, head.width)))
    chunk = rows * row_bytes
    if not head.is_trained:
        return chunk
    with_float32 = FLOAT32_BYTES + head.itemsize
    if head.itemsize == FLOAT32_BYTES:
        gradient_itemsize = head.itemsize
    else:
        gradient_itemsize = (
            with_float32 if head.is_float16 else when(tokens <= NARROW_SUMS * rows, head.itemsize, with_float32)
        )
    return chunk + head.elements * gradient_itemsize
