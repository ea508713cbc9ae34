"""A cluster's links and speed, and the time that a step would take on it."""

from __future__ import annotations

from dataclasses import dataclass

from . import memory
from .expert_splits import busiest
from .pricing import zero_traffic
from .profile import Profile
from .terms import DEVICES_A_HOST, FLOPS, LINK, NETWORK, Cost, Setting

HEADROOM = 0.9  # of the memory; the rest is for the allocator and the libraries
_ROWS_FOR_A_WEIGHT = 150  # reading a weight from memory takes as long as multiplying it by so many rows
_EXPOSED = 0.7  # of the time that tp, cp, ep and pp send for. Products hide the rest
_EXPOSED_BY_ZERO = 0.1  # at least, since it works a block ahead
_LATENCY, _LATENCY_A_PEER = 20e-6, 2e-6  # seconds of a collective, and more for each rank on another host
_COLLECTIVES_A_BLOCK = 4  # on each axis, in forward and backward
_HOST_LINK = 20e9  # bytes a second between a GPU and its host
_HOST_MEMORY_SPEED = 25e9  # bytes a second that one rank's share of the cores reads and writes


@dataclass(frozen=True)
class Cluster:
    """The defaults are nominal figures for hosts of eight H100s."""

    devices: int
    memory: int  # bytes of each
    devices_a_host: int = DEVICES_A_HOST
    flops: float = FLOPS  # that a device reaches in a second
    link: float = LINK  # bytes a second between the devices of a host
    network: float = NETWORK  # bytes a second from one device to other hosts

    def fits(self, cost: Cost) -> bool:
        return bool(cost.memory <= HEADROOM * self.memory)

    def step_seconds(self, profile: Profile, setting: Setting, cost: Cost, tokens: int) -> float:
        """``tokens`` are those of a micro-batch."""
        products = self._product_seconds(profile, setting, cost, tokens / setting.cp)
        between_layers = self._layers_traffic(setting, cost)
        each_batch, each_step = self._zero_traffic(profile, setting)
        micro_batch = products + _EXPOSED * between_layers + self._latency(profile, setting)
        micro_batch += max(_EXPOSED_BY_ZERO * each_batch, each_batch - products)
        if setting.offload:  # gradients go down, and the update passes over all state twice
            downloads = 1 if setting.pp > 1 else setting.micro_batches
            each_step += downloads * cost.offloaded / 4 / _HOST_LINK + 2 * cost.offloaded / _HOST_MEMORY_SPEED
        if setting.offloads_parameters and setting.pp == 1:
            gathered = profile.weights.dense.gathered + profile.weights.experts.gathered / setting.ep
            micro_batch += gathered / setting.shards(False) / _HOST_LINK
        return (setting.micro_batches + _bubble(profile, setting)) * micro_batch + each_step

    def communication_seconds(self, profile: Profile, setting: Setting, cost: Cost) -> float:
        """Of a step, if nothing overlapped."""
        each_batch, each_step = self._zero_traffic(profile, setting)
        return setting.micro_batches * (self._layers_traffic(setting, cost) + each_batch) + each_step

    def _product_seconds(self, profile: Profile, setting: Setting, cost: Cost, tokens: float) -> float:
        """A product of few rows waits for its weight. All ranks of an ep group wait for the one with the most rows."""
        in_experts, slowdown = 0.0, 1.0
        if routing := profile.routing:
            layers = sum(block.count for block in profile.blocks if block.routed) * memory.stage_share(profile, setting)
            in_experts = min(layers * routing.flops * tokens / setting.tp, cost.flops)
            rows = tokens * routing.choices * setting.ep / profile.experts
            slowdown = busiest(profile.experts, setting.ep) + _ROWS_FOR_A_WEIGHT / rows
        return ((cost.flops - in_experts) * (1 + _ROWS_FOR_A_WEIGHT / tokens) + in_experts * slowdown) / self.flops

    def _layers_traffic(self, setting: Setting, cost: Cost) -> float:
        tp = setting.tp
        seconds = (cost.tp_traffic + cost.replica_traffic) / self._ring(tp, stride=1)
        seconds += cost.cp_traffic / self._all_to_all(setting.cp, stride=tp)
        seconds += cost.ep_traffic / self._all_to_all(setting.ep, stride=tp)
        return seconds + cost.pp_traffic / (self.link if self.devices <= self.devices_a_host else self.network)

    def _zero_traffic(self, profile: Profile, setting: Setting) -> tuple[float, float]:
        """The seconds for each micro-batch, and for each step."""
        each_batch = each_step = 0.0
        for of_experts in (False, True):
            stride = setting.tp * setting.ep if of_experts else setting.tp
            holders, shards = setting.holders(of_experts), setting.shards(of_experts)
            sent = zero_traffic(profile, setting, of_experts)
            each_batch += sent.each_batch / self._ring(shards, stride)
            each_batch += sent.across_groups / self._ring(holders // shards, stride * shards)
            each_step += sent.each_step / self._ring(shards if setting.stage else holders, stride)
        return each_batch, each_step

    def _latency(self, profile: Profile, setting: Setting) -> float:
        """What the blocks' collectives take in a micro-batch, however little they send."""

        def of_one(ranks: int, stride: int) -> float:
            on_other_hosts = ranks - self._on_one_host(ranks, stride)
            return 0 if ranks == 1 else _LATENCY + _LATENCY_A_PEER * on_other_hosts

        dense = of_one(setting.tp, 1) + of_one(setting.cp, setting.tp)
        seconds = sum(x.count * (dense + of_one(setting.ep, setting.tp) * bool(x.routed)) for x in profile.blocks)
        return _COLLECTIVES_A_BLOCK * seconds * memory.stage_share(profile, setting)

    def _on_one_host(self, ranks: int, stride: int) -> int:
        """How many of a group's ranks, which lie ``stride`` apart, share a host."""
        return min(max(self.devices_a_host // stride, 1), ranks)

    def _ring(self, ranks: int, stride: int) -> float:
        """The bytes a second of a ring. Each rank on a host brings a network link."""
        neighbours = self._on_one_host(ranks, stride)
        return self.link if neighbours == ranks else min(self.link, self.network * neighbours)

    def _all_to_all(self, ranks: int, stride: int) -> float:
        """Each rank sends what leaves its host over its own link."""
        leaving = (ranks - self._on_one_host(ranks, stride)) / max(ranks - 1, 1)
        return 1 / (leaving / self.network + (1 - leaving) / self.link)


def _bubble(profile: Profile, setting: Setting) -> float:
    """For how many micro-batches' time a rank of a pipeline waits in a step."""
    stages, is_zero_bubble = memory.stages_a_rank(profile, setting), setting.tp == 1 and setting.recompute is None
    filling = (setting.pp - 1) / stages / (3 if is_zero_bubble else 1)
    return max(filling, setting.pp - setting.micro_batches)  # one micro-batch must pass through all stages
