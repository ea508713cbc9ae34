"""A cluster's links and speed, and the time that a step would take on it."""

from __future__ import annotations

from dataclasses import dataclass

from .pricing import zero_traffic
from .profile import Profile
from .terms import DEVICES_A_HOST, FLOPS, LINK, NETWORK, Cost, Setting

HEADROOM = 0.9  # of the memory; the rest is for the allocator and the libraries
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

    def step_seconds(self, profile: Profile, setting: Setting, cost: Cost, micro_batches: int) -> float:
        """If nothing overlapped."""
        seconds = micro_batches * cost.flops / self.flops
        if setting.offload:  # each micro-batch's gradients go down, and the update passes over all state twice
            seconds += micro_batches * cost.offloaded / 4 / _HOST_LINK + 2 * cost.offloaded / _HOST_MEMORY_SPEED
        if setting.offloads_parameters:
            gathered = profile.weights.dense.gathered + profile.weights.experts.gathered / setting.ep
            seconds += micro_batches * gathered / setting.shards(False) / _HOST_LINK
        return seconds + self.communication_seconds(profile, setting, cost, micro_batches)

    def communication_seconds(self, profile: Profile, setting: Setting, cost: Cost, micro_batches: int) -> float:
        tp = setting.tp
        each_batch = (cost.tp_traffic + cost.replica_traffic) / self._ring(tp, stride=1)
        each_batch += cost.cp_traffic / self._all_to_all(setting.cp, stride=tp)
        each_batch += cost.ep_traffic / self._all_to_all(setting.ep, stride=tp)
        each_step = 0.0
        for of_experts in (False, True):
            stride = tp * setting.ep if of_experts else tp
            holders, shards = setting.holders(of_experts), setting.shards(of_experts)
            sent = zero_traffic(profile, setting, of_experts)
            each_batch += sent.each_batch / self._ring(shards, stride)
            each_batch += sent.across_groups / self._ring(holders // shards, stride * shards)
            each_step += sent.each_step / self._ring(shards if setting.stage else holders, stride)
        return micro_batches * each_batch + each_step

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
