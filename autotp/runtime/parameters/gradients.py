"""torch's tools for gradients, on a parallel model: ``zero_grad``, ``autograd.grad``, ``GradScaler`` and others."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from autotp.core import places
from autotp.core.errors import UsageError
from autotp.core.layout import own_shard
from autotp.passes import torch_internals as internals
from autotp.runtime.context import Context, context_of
from autotp.serving.history import Place
from autotp.serving.memory import Memory

from .reads_and_writes import changing_gradients
from .whole_tensor import WholeTensor


def zero_gradients(parameters: Iterable[Tensor], set_to_none: bool = True) -> None:
    """As ``zero_grad``, without making a whole tensor of each gradient."""
    shards = [shard for shard in map(own_shard, parameters) if shard.grad is not None]
    with changing_gradients(map(context_of, shards)):
        if set_to_none:
            for shard in shards:
                shard.grad = None
        elif shards:
            for shard in shards:
                shard.grad = shard.grad.detach() if shard.grad.requires_grad else shard.grad
            internals.zero_each_([shard.grad for shard in shards])


def with_shards(inputs: Sequence[Any]) -> list[Any]:
    """What backward must reach for these inputs. Forward computes with a parameter's shard."""
    shards = [shard for each in inputs if (shard := own_shard(each)) is not each]
    with internals.without_subclass_functions():  # edges, so that the call is not handed to the parameters again
        return [get_gradient_edge(each) if isinstance(each, Tensor) else each for each in (*inputs, *shards)]


def gradients_of(outputs: Any, inputs: Sequence[Tensor], **options: Any) -> tuple[Tensor | None, ...]:
    """``torch.autograd.grad``, where some inputs are parameters."""
    contexts = list(filter(None, dict.fromkeys(map(context_of, inputs))))
    shards = list(map(own_shard, inputs))
    with internals.without_subclass_functions():
        if not options.get("is_grads_batched") and all(getattr(tensor, "is_leaf", False) for tensor in inputs):
            grads = _through_backward(outputs, inputs, contexts, options)
        elif options.get("is_grads_batched") or any(context.coordinator for context in contexts):
            raise UsageError(
                "torch.autograd.grad cannot take the parameters of this parallel model together with "
                "is_grads_batched or with tensors that were computed. Ask for the parameters in a call of their own"
            )
        else:
            grads = torch.autograd.grad(outputs, shards, **options)
        results = []
        for grad, source, shard in zip(grads, inputs, shards, strict=True):
            if grad is not None and source is not shard:
                grad = _as_whole(grad.detach(), source.memory)  # type: ignore[attr-defined]
            results.append(final(grad, shard) if grad is not None and options.get("create_graph") else grad)
    return tuple(results)


def _as_whole(grad: Tensor, of: Memory) -> Tensor:
    if not of.layout.is_split:
        return grad
    memory = Memory(grad, of.layout, of.context)
    memory.name(Place(of.history.name, of.history.new_name("gradient")))
    return WholeTensor.of(memory)


def _through_backward(outputs: Any, inputs: Sequence[Tensor], contexts: list[Context], options: dict[str, Any]) -> Any:
    """ZeRO and hooks work on ``grad``. So the gradients are taken from there, and what was there is put back."""

    def exchange(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        with changing_gradients(contexts):
            for coordinator in filter(None, (context.coordinator for context in contexts)):
                coordinator.finish_gradients()
            present = [shard.grad for shard in shards]
            for shard, grad in zip(shards, grads, strict=True):
                shard.grad = grad
        return present

    shards = list(map(own_shard, inputs))
    before = exchange([None] * len(shards))
    try:
        keeps_graph = options.get("retain_graph") or options.get("create_graph")
        torch.autograd.backward(outputs, options.get("grad_outputs"), keeps_graph, inputs=with_shards(inputs))
    finally:
        grads = exchange(before)
    if options.get("materialize_grads"):
        grads = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(shards, grads, strict=True)]
    if not options.get("allow_unused") and any(grad is None for grad in grads):
        raise RuntimeError("One of the differentiated tensors was not used in the graph. Set allow_unused=True")
    return grads


def first_order_only(tensor: Tensor) -> Tensor:
    """An input of the model. Its gradient refuses to be differentiated again."""
    return _FirstOrderOnly.apply(tensor) if tensor.requires_grad and type(tensor) is Tensor else tensor


def final(grad: Tensor, source: Tensor) -> Tensor:
    """A gradient that refuses to be differentiated again. ``source`` requires a gradient."""
    return _Final.apply(grad, source)


def _refuse_second_derivative() -> None:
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
        _refuse_second_derivative()
