"""Keep the stages of a pipeline agreed on gradients: on which there are, and on those of weights that they share."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist

from autotp.core.layout import layout_of
from autotp.core.mesh import Axis, Mesh, among_stages
from autotp.zero.offload.host import Host
from autotp.zero.weight import Weight

from .sums import GradientSums, sum_type


class AcrossStages:
    """Without pp it does nothing. Every rank must make one."""

    def __init__(self, weights: Sequence[Weight], mesh: Mesh) -> None:
        self._elsewhere = [weight for weight in weights if weight.is_elsewhere]
        self._shared: dict[Weight, Axis] = {}  # such as an embedding that is also the head
        for weight in weights:
            layout = layout_of(weight.parameter)
            if layout and len(layout.holders) > 1 and (holders := among_stages(mesh, layout.holders)).size > 1:
                self._shared[weight] = holders
        self._is_reduced = mesh.dp_cp.size > 1

    def complete(self, sums: GradientSums, used: Collection[Weight]) -> None:
        """``used`` has the weights with a sum on any stage. Each gets one here too, which holds those of all stages."""
        for weight in (*self._shared, *self._elsewhere):
            if weight in used and weight not in sums.totals:
                shape = weight.layout.piece_shape
                sums.totals[weight] = torch.zeros(shape, dtype=sum_type(weight), device=weight.device)
        for weight, holders in self._shared.items():
            if weight in used:
                dist.all_reduce(sums.totals[weight], group=holders.group_for(sums.totals[weight]))

    def with_empty_gradient(self) -> set[Weight]:
        return {weight for weight in self._elsewhere if weight.parameter.grad is not None}

    def agree(self, used: Collection[Weight], host: Host | None) -> None:
        """After a backward in which any dp rank has used these. Each stage has added over dp in an order of its own."""
        for weight in self._elsewhere:
            if weight in used and weight.parameter.grad is None:
                weight.parameter.grad = torch.zeros_like(weight.parameter)
        for weight, holders in self._shared.items() if self._is_reduced else ():
            if host:
                host.synchronize()
            if weight in used and (grad := weight.parameter.grad).numel():
                dist.broadcast(grad, group=holders.group_for(grad), group_src=0)
