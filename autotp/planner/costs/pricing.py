"""The cost model: a rank's memory, traffic and operations."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import nn

from autotp.core.options import MICRO_BATCHES_A_RANK, Offload, Options, Zero
from autotp.planner.example_inputs import Inputs
from autotp.planner.plans import Plan
from autotp.planner.tracing import checkpointed_modules

from . import memory
from .expert_splits import tp_parts, with_whole_experts
from .profile import Profile
from .step_sizes import SizedTrace, StepSizes
from .terms import BATCH, LENGTH, TP, Cost, Expression, Setting, largest, when

__all__ = ["BATCH", "LENGTH", "TP", "Cost", "Costs", "cost", "cost_of"]

_REPEATED_FOR_HALF = 0.25  # of a block's forward, which ``recompute=0.5`` runs again
_REGATHERED = 1.25  # sequence parallelism gathers again in backward what it did not keep


def cost(
    model: nn.Module,
    tp: int = 1,
    *,
    dtype: torch.dtype | None = None,
    checkpointing: bool = False,
    example_inputs: Inputs | None = None,
    cp: int = 1,
    ep: int = 1,
    pp: int = 1,
    group_size: int | None = None,
    sequence_parallel: bool = False,
    recompute: Any = None,
    offload: str | Offload | None = None,
) -> Cost:
    """Predict what ``compile`` needs with these options. The model may be on the meta device.

    With ``example_inputs``, the batch is that one, whatever ``batch`` and ``length`` are.
    """
    checked = Options(
        tp, cp=cp, ep=ep, pp=pp, zero=Zero(3, group_size=group_size), recompute=recompute, offload=offload
    )
    setting = Setting(
        tp,
        cp=cp,
        ep=ep,
        pp=pp,
        micro_batches=MICRO_BATCHES_A_RANK * pp,
        group_size=group_size,
        sequence_parallel=sequence_parallel,
        recompute="blocks" if checkpointing or checkpointed_modules(model) else recompute,
        offload=offload is not None,
        offloads_parameters=bool(checked.offload_settings and checked.offload_settings.parameters),
    )
    return cost_of(Costs(model, dtype, example_inputs).profile(tp), setting)


class Costs(SizedTrace):
    """One trace of a model, from which its costs at any tp follow."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, example_inputs: Inputs | None = None) -> None:
        super().__init__(model, dtype, example_inputs)
        self.under = functools.cache(lambda tp: StepSizes(self, tp))
        self.profile = functools.cache(lambda tp: Profile.of(self.under(tp)))

    def for_ep(self, plan: Plan, ep: int) -> Plan:
        """A derived plan, with whole experts for the ranks of a tp group where that is cheaper under this ep."""
        deals = ep > 1 and tp_parts(self.profile(plan.tp).routing, plan.tp, ep) > 1
        return with_whole_experts(plan, self.experts) if deals else plan


def cost_of(profile: Profile, setting: Setting) -> Cost:
    """The profile and the setting may both be symbolic, or both be plain numbers."""
    setting = dataclasses.replace(setting, expert_parts=tp_parts(profile.routing, setting.tp, setting.ep))
    cp = setting.cp
    own = memory.stage_share(profile, setting)  # of the layers
    state = memory.state(profile, setting)
    activations, workspace = memory.activations_and_workspace(profile, setting)
    tp_traffic = profile.tp_traffic + (profile.repeated_tp_traffic if setting.recompute == "blocks" else 0)
    by_zero = [zero_traffic(profile, setting, of_experts) for of_experts in (False, True)]
    passes = 3 if setting.recompute == "blocks" else 2  # through a block's exchanges
    received = sum(block.count * memory.received_tokens(block, setting) for block in profile.blocks)
    if received != 0 and setting.expert_parts == 1:  # tp adds up the rows that arrived, in place of the rank's own
        sent = sum(block.count * block.input for block in profile.blocks if block.routed != 0)
        tp_traffic += passes * (received - sent) * 2 * (setting.tp - 1) / setting.tp
    return Cost(
        planned_tp=profile.tp,
        state=state.weights + state.gradients + state.moments,
        activations=activations,
        workspace=workspace,
        tp_traffic=own * tp_traffic * (_REGATHERED if setting.sequence_parallel else 1) / cp,
        dp_traffic=sum(sum(each) for each in by_zero),
        flops=own * (profile.flops + _repeated_share(setting) * profile.repeated_flops) / cp,
        replica_traffic=own * (profile.whole_gradients / setting.shards(False) + profile.shared_rows),
        cp_traffic=own * _cp_traffic(profile, setting, passes),
        ep_traffic=own * 2 * passes * received * (setting.ep - 1) / setting.ep / cp,
        gradients=state.gradients,
        moments=state.moments,
        offloaded=state.offloaded,
        pp_traffic=_pp_traffic(profile, setting),
    )


def _repeated_share(setting: Setting) -> float:
    """How much of the blocks' forward runs again. What is dearest is kept longest."""
    if setting.recompute is None:
        return 0
    if isinstance(setting.recompute, str):
        return 1
    dropped = 1 - setting.recompute
    return max(2 * dropped * _REPEATED_FOR_HALF, 1 - 2 * setting.recompute * (1 - _REPEATED_FOR_HALF))


class ZeroTraffic(NamedTuple):
    each_batch: Expression  # within the ranks that share one copy
    across_groups: Expression  # likewise for each micro-batch
    each_step: Expression


def zero_traffic(profile: Profile, setting: Setting, of_experts: bool) -> ZeroTraffic:
    """What reduces the gradients and gathers the weights."""
    weights = profile.weights[of_experts]
    divisor = setting.ep if of_experts else 1
    holders, shards = setting.holders(of_experts), setting.shards(of_experts)
    gradients = weights.trained / divisor
    in_ring = (shards - 1) / shards
    all_reduce = 2 * gradients * (holders - shards) / holders / shards
    if setting.pp > 1:  # once a step, the gradients travel in float32
        widened = weights.gradients / divisor
        sent = in_ring * (widened + when(setting.stage > 2, weights.copies / divisor, gradients))
        sent += 2 * widened * (holders - shards) / holders / shards
        return ZeroTraffic(0, 0, sent * memory.stage_share(profile, setting))
    each_batch = in_ring * (gradients + when(setting.stage > 2, weights.gathered / divisor, 0))
    each_step = when(setting.stage < 1, all_reduce, when(setting.stage < 3, in_ring * gradients, 0))
    return ZeroTraffic(each_batch, when(setting.stage < 1, 0, all_reduce), each_step)


def _pp_traffic(profile: Profile, setting: Setting) -> Expression:
    """Each stage sends a block's input forwards, and its gradient back."""
    if setting.pp == 1:
        return 0
    parts = setting.cp * (setting.tp if setting.sequence_parallel else 1)
    return 2 * memory.stages_a_rank(profile, setting) * largest(block.input for block in profile.blocks) / parts


def _cp_traffic(profile: Profile, setting: Setting, passes: int) -> Expression:
    cp = setting.cp
    total = 0
    for block in profile.blocks:
        if memory.trades_heads(block, setting):
            total += block.count * passes * (2 * block.queries + block.keys) / cp
        else:  # backward gathers once more, and sums the gradients
            total += block.count * (passes + 1) * block.keys
    return total * (cp - 1) / cp
