"""A weight whose parameter and gradient live off the device."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from autotp.core.layout import Layout

from .offload.host import Host
from .offload.swap import is_swapped
from .weight import Weight


class OffloadedWeight(Weight):
    """A weight whose shard is also kept in the compute type.

    That shard lies inside the compute copy if the weight is persistent, and else where ``Offload.parameters`` says.
    """

    host: Host

    def __init__(self, parameter: nn.Parameter, layout: Layout, dtype: torch.dtype | None, host: Host) -> None:
        self.host = host
        self._cast_shard: Tensor | None = None  # of a weight that is not persistent
        self._grad_in_file: Tensor | None = None
        super().__init__(parameter, layout, dtype)
        if not is_swapped(parameter):
            parameter.data = self._offloaded(parameter.detach())
        vars(parameter)["_autotp_keep"] = self._keep_off_device

    @property
    def device(self) -> torch.device:
        return self.host.device

    @property
    def computes_with_parameter(self) -> bool:
        return False

    def _keep_off_device(self, value: Tensor) -> Tensor:
        return value if value.is_cpu else self._offloaded(value)

    def _offloaded(self, value: Tensor) -> Tensor:
        place = self.host.zeros(value.shape, value.dtype, self.host.offload.optimizer)
        return self.host.copy(place, value.contiguous())

    def prepare(self) -> None:
        if self.persistent:
            self.copy = self.destination()
        elif self._cast_shard is None or self._cast_shard.dtype != self.dtype:
            self._cast_shard = self._new_cast_shard()
        if not self.is_cast:
            self.host.copy(self.cast_target(), self.parameter.detach())

    def _new_cast_shard(self) -> Tensor:
        where = self.host.offload.parameters
        with torch.inference_mode(False):
            if where:
                return self.host.zeros(self.parameter.shape, self.dtype, where)
            return torch.empty(self.parameter.shape, dtype=self.dtype, device=self.device)

    def cast_target(self) -> Tensor:
        if self.persistent and self.copy is not None:
            return self.layout.shard_of(self.copy)
        assert self._cast_shard is not None
        return self._cast_shard

    def source(self) -> Tensor:
        shard = self.cast_target()
        if is_swapped(shard):
            return self.host.copy(self.host.staging(shard.shape, shard.dtype), shard)
        return shard

    def destination(self) -> Tensor:
        if self.persistent and self.copy is not None and self.copy.dtype == self.dtype:
            return self.copy
        return self._new_copy()

    def keep_gradient(self, grad: Tensor) -> None:
        if self.host.keeps_state_in_files:
            if self._grad_in_file is None or self._grad_in_file.dtype != grad.dtype:
                self._grad_in_file = self.host.zeros(grad.shape, grad.dtype, "nvme")
            grad = self.host.copy(self._grad_in_file, grad)
        self.parameter.grad = grad
