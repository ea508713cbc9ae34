"""A parameter, and the copy of it that forward computes with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..layout import Layout
from ..passes.torch_internals import allow_foreach

_DATA: Any = Tensor.data


@allow_foreach
class Master(nn.Parameter):
    """Notes each use of ``.data``, through which a write would not show in the version counter."""

    touched = False

    @property
    def data(self) -> Tensor:
        self.touched = True
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.touched = True
        keep = vars(self).get("_autotp_keep")  # ``model.cuda()`` leaves an offloaded parameter on the host
        _DATA.__set__(self, keep(value) if keep else value)


Master.__name__ = "Parameter"  # as transformers and others print and match it


class Weight:
    """``copy`` is this rank's whole tp piece in the compute type, or ``None`` while it is released."""

    def __init__(self, parameter: nn.Parameter, layout: Layout, dtype: torch.dtype | None) -> None:
        self.parameter: Any = parameter
        self.layout, self._dtype = layout, dtype
        self.numel = math.prod(layout.piece_shape)
        self.persistent = True
        self.copy: Tensor | None = None
        self.version = -1  # of the parameter, when it was last read
        self.writes = 0  # how often it was found changed other than by an optimizer
        self.stepped = True  # an optimizer has run since then
        self.is_cast = False  # an optimizer kernel has already written the new shard into the copy
        if dtype and not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
        self.promote()
        if type(parameter) is nn.Parameter:
            parameter.__class__ = Master

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype or self.parameter.dtype

    @property
    def device(self) -> torch.device:
        """Where forward runs."""
        return self.parameter.device

    @property
    def changed(self) -> bool:
        return getattr(self.parameter, "touched", True) or self.parameter._version != self.version

    def mark_read(self) -> None:
        self.parameter.touched, self.version = False, self.parameter._version

    def prepare(self) -> None:
        """After a change: make ``source`` ready."""

    def cast_target(self) -> Tensor | None:
        """Where an optimizer may write the new shard in the compute type, which saves the next forward a pass."""
        if self.copy is None or self.copy.dtype == self.parameter.dtype or not self.parameter.is_contiguous():
            return None
        return self.layout.shard_of(self.copy)

    def source(self) -> Tensor:
        """This rank's shard, to be sent or cast."""
        fresh = self.is_cast and not self.changed
        return self.layout.shard_of(self.copy) if fresh and self.copy is not None else self.parameter.detach()

    def promote(self) -> None:
        """A weight gets its float32 master when it first trains."""
        if self._dtype and self.parameter.requires_grad and self.parameter.dtype != torch.float32:
            self.parameter.data = self.parameter.data.float()

    def destination(self) -> Tensor:
        """Where to gather to. A lasting copy of the parameter's own type holds the parameter, so that is kept once."""
        local, copy = self.parameter.detach(), self.copy
        if self.layout.shards == 1 and local.dtype == self.dtype:
            return local
        if copy is None or (copy.device, copy.dtype) != (local.device, self.dtype):
            copy = self._empty(self.layout.piece_shape)
        if self.persistent and local.dtype == self.dtype:
            inside = self.layout.shard_of(copy)
            if inside.data_ptr() != local.data_ptr():
                _DATA.__set__(self.parameter, inside.copy_(local))
        return copy

    def _empty(self, shape: Sequence[int]) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=self.dtype, device=self.device)

    def accumulate(self, total: Tensor, factor: float) -> None:
        """Add to ``grad``, at the latest in ``settle``. ``total`` is overwritten, or becomes the gradient."""
        parameter = self.parameter
        if parameter.grad is None:
            parameter.grad = (total if factor == 1 else total.mul_(factor)).to(parameter.dtype).view(parameter.shape)
        else:
            parameter.grad.add_(total.view(parameter.shape), alpha=factor)

    def settle(self) -> None:
        """Wait for any copy between host and device."""
