"""A parameter, and the copy of it that forward computes with."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.layout import Layout
from autotp.passes import torch_internals as internals
from autotp.zero.offload.host import Host

_DATA: Any = Tensor.data


@internals.allow_foreach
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

    host: Host | None = None  # where the parameter lives, if it is offloaded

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
        return getattr(self.parameter, "touched", True) or internals.version_of(self.parameter) != self.version

    def mark_read(self) -> None:
        self.parameter.touched, self.version = False, internals.version_of(self.parameter)

    def prepare(self) -> None:
        """After a change: make ``source`` ready."""

    def cast_target(self) -> Tensor | None:
        """Where an optimizer may write the new shard in the compute type, which saves the next forward a pass.

        A shard that is gathered needs none: it is cast as it is packed.
        """
        if self.copy is None or self.layout.shards > 1 or self.copy.dtype == self.parameter.dtype:
            return None
        return self.copy if self.parameter.is_contiguous() else None

    def source(self) -> Tensor:
        """This rank's shard, to be sent or cast."""
        return self.copy if self.is_cast and not self.changed and self.copy is not None else self.parameter

    def promote(self) -> None:
        """A weight gets its float32 master when it first trains."""
        if self._dtype and self.parameter.requires_grad and self.parameter.dtype != torch.float32:
            self.parameter.data = self.parameter.data.float()

    def destination(self) -> Tensor:
        """Where to gather to. A lasting copy of the parameter's own type holds the parameter, so that is kept once."""
        if not self.persistent:
            return self._new_copy()
        parameter, copy = self.parameter, self.copy
        if self.layout.shards == 1 and parameter.dtype == self.dtype:
            return parameter.detach()
        if copy is None or (copy.device, copy.dtype) != (parameter.device, self.dtype):
            copy = self._new_copy()
        if parameter.dtype == self.dtype:
            start = copy.data_ptr() + self.layout.span().start * copy.itemsize
            if parameter.data_ptr() != start and parameter.numel():
                _DATA.__set__(parameter, self.layout.shard_of(copy).copy_(parameter.detach()))
        return copy

    def _new_copy(self) -> Tensor:
        """It has room behind it, as if all shards were as long as the first."""
        room, shape = self.layout.shards * self.layout.stride, self.layout.piece_shape
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            if room == self.numel:
                return torch.empty(shape, dtype=self.dtype, device=self.device)
            return torch.empty(room, dtype=self.dtype, device=self.device).resize_(shape)

    def keep_gradient(self, grad: Tensor) -> None:
        """Make ``grad`` the parameter's first gradient."""
        self.parameter.grad = grad


def add_gradients(weights: Sequence[Weight], grads: Sequence[Tensor]) -> None:
    """Add to each ``grad``. The tensors have their parameters' type and device, and may become the gradients."""
    totals, additions = [], []
    for weight, grad in zip(weights, grads, strict=True):
        if weight.parameter.grad is None:
            weight.keep_gradient(grad)
        else:
            totals.append(weight.parameter.grad)
            additions.append(grad)
    if host := weights[0].host:
        host.add(totals, additions)
    elif totals:
        internals.add_each_(totals, additions)


def add_local_gradients(grads: Mapping[Weight, Tensor], factor: float) -> None:
    """At dp=1: add gradients of the compute copies, times ``factor``, to the parameters' ``grad``."""
    direct = [weight for weight in grads if weight.parameter.grad is not None and not weight.host]
    if direct:
        internals.add_each_([weight.parameter.grad for weight in direct], [grads[w] for w in direct], alpha=factor)
    weights = [weight for weight in grads if weight.parameter.grad is None or weight.host]
    if not weights:
        return
    widened = [torch.empty(w.parameter.shape, dtype=w.parameter.dtype, device=w.device) for w in weights]
    internals.copy_all(widened, [grads[weight] for weight in weights])
    if factor != 1:
        internals.multiply_each_(widened, factor)
    if host := weights[0].host:
        host.download(widened, functools.partial(add_gradients, weights))
    else:
        add_gradients(weights, widened)
