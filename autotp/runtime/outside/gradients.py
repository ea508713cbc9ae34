"""torch's tools for gradients, on a parallel model: hooks, ``autograd.grad``, ``GradScaler`` and second derivatives."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core import places
from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals

from . import scope
from .parts import Part, part_of
from .whole_memory import Memory
from .whole_tensor import WholeTensor, shard_from

Hook = Callable[[Tensor], Tensor | None]


def require_hooks_run(part: Part) -> None:
    """ZeRO fills ``grad`` by itself, so autograd would call a hook too early and without the gradient."""
    if part.context.coordinator:
        raise UsageError(
            f"a gradient hook on {part.layout.name} would not run with dp > 1, dtype= or offload=. After backward, "
            f"change its grad inside `with autotp.whole(model):`. Seen at {places.users_line(sys._getframe())}"
        )


def hook_on_whole(hook: Hook, part: Part) -> Hook:
    """A hook for the shard's gradient, which shows the user's hook the whole gradient."""
    if not part.layout.is_split:
        return hook

    def on_shard(grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        with scope.entered(part.context):
            changed = hook(WholeTensor.of(Memory(grad.detach(), part.of_copy())))
        return None if changed is None else shard_from(changed, part)

    vars(on_shard)["users_hook"] = hook
    return on_shard


def unscale_and_agree(function: Any, grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """``GradScaler``'s kernel. An overflow in one rank's shard must make every rank skip the step."""
    parts = list(filter(None, map(part_of, grads)))
    for coordinator in dict.fromkeys(part.context.coordinator for part in parts):
        if coordinator:
            coordinator.finish_gradients()
    with internals.without_subclass_functions():
        function(grads, found_inf, inverse_scale)
    mesh = parts[0].layout.mesh
    if mesh.size > 1:
        dist.all_reduce(found_inf, dist.ReduceOp.MAX, mesh.world_host if found_inf.is_cpu else None)


def gradients_of(outputs: Any, inputs: Sequence[Tensor], **options: Any) -> tuple[Tensor | None, ...]:
    """``torch.autograd.grad``, where some inputs are shards."""
    parts = list(filter(None, map(part_of, inputs)))
    coordinators = [each for each in dict.fromkeys(part.context.coordinator for part in parts) if each]
    with internals.without_subclass_functions():
        if coordinators:
            grads = _through_backward(outputs, inputs, coordinators, options)
        else:
            grads = torch.autograd.grad(outputs, inputs, **options)
        if options.get("create_graph"):
            pairs = zip(grads, inputs, strict=True)
            grads = tuple(None if grad is None else _Final.apply(grad, source) for grad, source in pairs)
    return grads


def _through_backward(outputs: Any, inputs: Sequence[Tensor], coordinators: list[Any], options: dict[str, Any]) -> Any:
    """ZeRO can only fill ``grad``. So the gradients are taken from there, and what was there before is put back."""
    if options.get("is_grads_batched") or not all(tensor.is_leaf for tensor in inputs):
        raise UsageError(
            "with dp > 1, dtype= or offload=, torch.autograd.grad cannot take parameters together with "
            "is_grads_batched or with tensors that were computed. Ask for the parameters in a call of their own"
        )
    for coordinator in coordinators:
        coordinator.finish_gradients()
    before = [tensor.grad for tensor in inputs]
    for tensor in inputs:
        tensor.grad = None
    try:
        keeps_graph = options.get("retain_graph") or options.get("create_graph")
        torch.autograd.backward(outputs, options.get("grad_outputs"), keeps_graph, inputs=inputs)
        for coordinator in coordinators:
            coordinator.finish_gradients()
        grads = [tensor.grad for tensor in inputs]
    finally:
        for tensor, grad in zip(inputs, before, strict=True):
            tensor.grad = grad
    if options.get("materialize_grads"):
        grads = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, grads, strict=True)]
    if not options.get("allow_unused") and any(grad is None for grad in grads):
        raise RuntimeError("One of the differentiated tensors was not used in the graph. Set allow_unused=True")
    return tuple(grads)


def first_order_only(tensor: Tensor) -> Tensor:
    """An input of the model. Its gradient refuses to be differentiated again."""
    return _FirstOrderOnly.apply(tensor) if tensor.requires_grad and type(tensor) is Tensor else tensor


def refuse_second_derivative(_grad: Tensor | None = None) -> None:
    raise UsageError(
        "a gradient of a parallel model cannot be differentiated again, as a gradient penalty or create_graph=True "
        "would need. Use finite differences, or leave this model uncompiled. "
        f"Seen at {places.users_line(sys._getframe())}"
    )


class _FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return grad
        return _Final.apply(grad, grad.new_empty(0).requires_grad_())


class _Final(torch.autograd.Function):
    """A gradient whose own backward is an error. ``source`` requires a gradient, so that autograd comes here."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, source: Tensor) -> Tensor:
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative()
