"""What a caller gets for an output that is split over the ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .passes.torch_internals import pytree
from .split_tensor import SplitTensor, gathered, map_tensors, unwrap, wrap

_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "grad_fn", "is_cuda", "is_leaf", "layout", "_base")
_METHODS = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex, Tensor.__len__)
_METADATA = {*_METHODS, Tensor.__hash__, *(getattr(Tensor, name).__get__ for name in _PROPERTIES)}


class Deferred(SplitTensor):
    """An output that is gathered when it is first used, and from then on stands for the whole tensor."""

    _whole: Tensor | None = None

    def read(self) -> Tensor:
        if self._whole is None:
            with torch.inference_mode(False), torch.enable_grad():  # a later use may need the gradient
                self._whole = gathered(self)
        return self._whole

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _METADATA:
            args, kwargs = pytree.tree_map_only(Deferred, Deferred.read, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().detach().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return super().__repr__() if self._whole is None else repr(self._whole)

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def data_ptr(self) -> int:
        return self.read().data_ptr()


def release(outputs: Any) -> Any:
    """Make split outputs whole. Beside a loss they are probably not wanted, so there it waits for their first use."""
    losses = [x.ndim for x in pytree.tree_leaves(outputs) if type(x) is Tensor and x.is_floating_point()]

    def one(x: SplitTensor) -> Tensor:
        if x.placement.cut and min(losses, default=x.ndim) < x.ndim:
            return wrap(unwrap(x), x.placement, x.context, Deferred)
        return gathered(x)

    return map_tensors(one, outputs, SplitTensor)
