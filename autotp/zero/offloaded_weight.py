"""A weight whose parameter and gradient live off the device."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from autotp.core.layout import Layout
from autotp.zero.weight import Weight

from .offload.host import Host
from .offload.swap import is_swapped


class OffloadedWeight(Weight):
    """Its shard also exists in the compute type: inside a lasting copy, or else where ``Offload.parameters`` says."""

    host: Host

    def __init__(self, parameter: nn.Parameter, layout: Layout, dtype: torch.dtype | None, host: Host) -> None:
        self.host = host
        self._shard: Tensor | None = None
        self._grad: Tensor | None = None  # its place in a file
        super().__init__(parameter, layout, dtype)
        if not is_swapped(parameter):
            parameter.data = self._stored(parameter.detach())
        vars(parameter)["_autotp_keep"] = lambda value: value if value.is_cpu else self._stored(value)

    @property
    def device(self) -> torch.device:
        return self.host.device

    def _stored(self, value: Tensor) -> Tensor:
        place = self.host.zeros(value.shape, value.dtype, self.host.offload.optimizer)
        return self.host.copy(place, value.contiguous())

    def prepare(self) -> None:
        if self.persistent:
            self.copy = self.destination()
        elif self._shard is None or self._shard.dtype != self.dtype:
            shape, where = self.parameter.shape, self.host.offload.parameters
            with torch.inference_mode(False):
                self._shard = (
                    self.host.zeros(shape, self.dtype, where)
                    if where
                    else torch.empty(shape, dtype=self.dtype, device=self.device)
                )
        if self.changed or not self.is_cast:
            self.host.copy(self.cast_target(), self.parameter.detach())

    def cast_target(self) -> Tensor:
        target = self.layout.shard_of(self.copy) if self.persistent and self.copy is not None else self._shard
        assert target is not None
        return target

    def source(self) -> Tensor:
        shard = self.cast_target()
        return self.host.copy(self.host.staging(shard.shape, shard.dtype), shard) if is_swapped(shard) else shard

    def destination(self) -> Tensor:
        if self.persistent and self.copy is not None and self.copy.dtype == self.dtype:
            return self.copy
        return self._new_copy()

    def keep_gradient(self, grad: Tensor) -> None:
        if self.host.offload.optimizer == "nvme":
            if self._grad is None or self._grad.dtype != grad.dtype:
                self._grad = self.host.zeros(grad.shape, grad.dtype, "nvme")
            grad = self.host.copy(self._grad, grad)
        self.parameter.grad = grad
