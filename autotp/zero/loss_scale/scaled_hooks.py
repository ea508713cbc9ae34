"""Show a hook that forward puts on a tensor its gradient without float16's loss scale."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autotp.passes import torch_internals as internals

from .scaling import Scaler


class UnscaleForHooks(TorchFunctionMode):
    """A hook that clips a gradient or adds a term to it would otherwise be off by the scale."""

    def __init__(self, scaler: Scaler) -> None:
        super().__init__()
        self.scaler = scaler

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.register_hook or args[0].is_leaf or isinstance(args[1], _Unscaled):
            return function(*args, **(kwargs or {}))
        return function(args[0], _Unscaled(self.scaler, args[1]))


@contextlib.contextmanager
def unscaling_for_hooks_on(inputs: Any, scaler: Scaler) -> Iterator[None]:
    """Surround a compiled graph. Dynamo puts the hooks on its inputs once it has run, where no mode sees that."""
    tensors = [each for each in internals.pytree.tree_leaves(inputs) if isinstance(each, Tensor) and not each.is_leaf]
    earlier = {key for tensor in tensors for key in internals.gradient_hooks(tensor)}
    yield
    for hooks in map(internals.gradient_hooks, tensors):
        for key in hooks.keys() - earlier:
            if not isinstance(hooks[key], _Unscaled):
                hooks[key] = _Unscaled(scaler, hooks[key])


class _Unscaled:
    """The hook gets float32, in which a gradient without the scale does not underflow."""

    def __init__(self, scaler: Scaler, hook: Callable[[Tensor], Tensor | None]) -> None:
        self._scaler = scaler
        self._hook = hook

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        unscaled = grad.to(torch.promote_types(grad.dtype, torch.float32)) / self._scaler.scale
        result = self._hook(unscaled)
        return ((unscaled if result is None else result) * self._scaler.scale).to(grad.dtype)
