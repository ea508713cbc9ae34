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
_GPUS_A_HOST = 8
_FLOPS = 500e12  # of a GPU, in a second
_LINK_BANDWIDTH = 200e9  # bytes a second between the GPUs of a host
_NETWORK_BANDWIDTH = 40e9  # bytes a second of one network link

_LARGEST_TP = 32
_LENGTH = 2048  # of the one row that tp="auto" assumes
HEADROOM = 0.9  # of the memory; the rest is for the allocator and the libraries


@dataclass(frozen=True)
class Setting:
    """One way to train, and what it costs in numbers."""

    tp: int
    dp: int
    stage: int
    checkpointing: bool
    cost: Cost

    @property
    def seconds(self) -> float:
        """The time for each micro-batch when all devices work, if nothing overlapped."""
        return (self.cost.flops / _FLOPS + self.communication_seconds) / self.dp

    @property
    def communication_seconds(self) -> float:
        tp_seconds = (self.cost.tp_traffic + self.cost.replica_traffic) / _bandwidth(self.tp, stride=1)
        dp_seconds = self.cost.dp_traffic / _bandwidth(self.dp, stride=self.tp)
        return tp_seconds + dp_seconds


def _bandwidth(ranks: int, stride: int) -> float:
    """The bytes a second of a group whose ranks lie ``stride`` apart. Each rank on a host brings a network link."""
    if ranks * stride <= _GPUS_A_HOST:
        return _LINK_BANDWIDTH
    ranks_on_a_host = max(_GPUS_A_HOST // stride, 1)
    return min(_LINK_BANDWIDTH, _NETWORK_BANDWIDTH * ranks_on_a_host)


def settings(
    costs: Costs,
    devices: int,
    batch: int,
    length: int,
    stages: Sequence[int],
    checkpointing: Sequence[bool],
    only_tp: int | None = None,
) -> list[Setting]:
    """Every way to use the devices: the fastest first, and among equals the smallest."""
    divisors = [tp for tp in range(1, min(devices, _LARGEST_TP) + 1) if devices % tp == 0]
    tps = [only_tp] if only_tp else divisors
    found = []
    for tp in tps:
        estimate = costs.under(tp)
        dp = devices // tp
        distinct_stages = stages if dp > 1 else stages[:1]  # with one dp rank they are all the same
        for recomputes in checkpointing:
            cost = estimate.cost(recomputes)
            for stage in distinct_stages:
                found.append(Setting(tp, dp, stage, recomputes, cost.at(batch, length, dp, stage)))
    return sorted(found, key=lambda setting: (setting.seconds, setting.cost.memory))


def choose_tp(model: nn.Module, options: Options, ranks: int, memory: int) -> int:
    """The fastest tp for that many ranks, among those that fit ``memory`` bytes a rank."""
    config = getattr(model, "config", None)
    length = min(getattr(config, "max_position_embeddings", None) or _LENGTH, _LENGTH)
    recomputes = any(getattr(module, "gradient_checkpointing", False) is True for module in model.modules())
    costs = Costs(model, options.precision.dtype, options.example_inputs)
    ranked = settings(costs, ranks, 1, length, [options.zero_settings.stage], [recomputes])
    needs = [_bytes_on_device(setting.cost, offloads=options.offload is not None) for setting in ranked]
    for setting, need in zip(ranked, needs, strict=True):
        if need <= HEADROOM * memory:
            return setting.tp
    raise UsageError(
        f'tp="auto" found no tp that fits: a rank needs at least {min(needs) / 1e9:,.1f} GB '
        f"and has {memory / 1e9:,.1f}. Use a higher zero=, gradient checkpointing, offload= or more ranks"
    )


def _bytes_on_device(cost: Cost, offloads: bool) -> int:
    if not offloads:
        return cost.memory
    offloaded = cost.state * 16 // 18  # of a parameter's 18 bytes, the 2 of its compute copy stay
    return cost.memory - offloaded


def device_memory() -> int:
    """The bytes that a rank has: its GPU's, or its share of the host's."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties().total_memory
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return host_memory // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
