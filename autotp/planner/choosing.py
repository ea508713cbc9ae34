"""Rank the ways to train a model on a number of devices."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from autotp.core.errors import UsageError
from autotp.core.options import Options

from .costs import Cost, Costs

# Nominal figures for hosts of eight H100s. Only their ratios decide the order.
_HOST, _FLOPS, _LINK, _NETWORK = 8, 500e12, 200e9, 40e9
_LARGEST_TP = 32
_LENGTH = 2048  # of the one row that tp="auto" assumes
HEADROOM = 0.9  # of the memory; the rest is for the allocator and the libraries


@dataclass(frozen=True)
class Setting:
    tp: int
    dp: int
    stage: int
    checkpointing: bool
    cost: Cost

    @property
    def seconds(self) -> float:
        """For a micro-batch over all devices, if nothing overlapped."""
        return (self.cost.flops / _FLOPS + self.communication_seconds) / self.dp

    @property
    def communication_seconds(self) -> float:
        over_tp = self.cost.tp_traffic + self.cost.replica_traffic
        return over_tp / _bandwidth(self.tp, 1) + self.cost.dp_traffic / _bandwidth(self.dp, self.tp)


def _bandwidth(ranks: int, stride: int) -> float:
    """Each of a group's ranks on a host brings a network link."""
    return _LINK if ranks * stride <= _HOST else min(_LINK, _NETWORK * max(_HOST // stride, 1))


def settings(
    costs: Costs,
    devices: int,
    batch: int,
    length: int,
    stages: Sequence[int],
    checkpointing: Sequence[bool],
    only_tp: int | None = None,
) -> list[Setting]:
    """The fastest first, and among equals the smallest."""
    found = []
    for tp in [only_tp] if only_tp else (tp for tp in range(1, min(devices, _LARGEST_TP) + 1) if devices % tp == 0):
        estimate, dp = costs.under(tp), devices // tp
        for recomputes in checkpointing:
            cost = estimate.cost(recomputes)
            found += [
                Setting(tp, dp, s, recomputes, cost.at(batch, length, dp, s)) for s in stages[: None if dp > 1 else 1]
            ]
    return sorted(found, key=lambda setting: (setting.seconds, setting.cost.memory))


def choose_tp(model: nn.Module, options: Options, ranks: int, memory: int) -> int:
    """The fastest tp for that many ranks, among those that fit ``memory`` bytes a rank."""
    config, offloads = getattr(model, "config", None), options.offload is not None
    length = min(getattr(config, "max_position_embeddings", None) or _LENGTH, _LENGTH)
    recomputes = any(getattr(module, "gradient_checkpointing", False) is True for module in model.modules())
    costs = Costs(model, options.precision.dtype, options.example_inputs)
    ranked = settings(
        costs,
        ranks,
        1,
        length,
        [options.zero_settings.stage],
        [recomputes],
    )
    needs = [setting.cost.memory - setting.cost.state * 8 // 9 * offloads for setting in ranked]  # of 18 bytes, 2 stay
    if min(needs) > HEADROOM * memory:
        raise UsageError(
            f'tp="auto" found no tp that fits: a rank needs at least {min(needs) / 1e9:,.1f} GB '
            f"and has {memory / 1e9:,.1f}. Use a higher zero=, gradient checkpointing, offload= or more ranks"
        )
    return next(setting.tp for setting, need in zip(ranked, needs, strict=True) if need <= HEADROOM * memory)


def device_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties().total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
