"""The tensor that stands for a shard under ``autotp.whole``, and its ties to autograd."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.passes.placement import WHOLE

from ..outputs import Postponed
from ..split_tensor import SplitTensor, gathered
from .functions import Kind, calls_for_each, describe
from .parts import Part, part_of, tensors_in
from .whole_dispatch import Dispatch
from .whole_memory import Memory, WholeHolder

# These read memory without going through an op.
READS_MEMORY = ("numpy", "tolist", "array", "dlpack", "repr", "format", "reduce_ex")


class WholeTensor(WholeHolder):
    """To a script it is the whole tensor, also after the block has ended. Every rank must run the same ops on it."""

    @classmethod
    @internals.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        described = describe(function)
        if described.kind not in (Kind.FACT, Kind.SIZE):
            return call_on_whole(function, args, kwargs)
        with internals.without_subclass_functions():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with internals.without_subclass_functions():
            if torch.is_inference_mode_enabled():  # it leaves composite ops as they are
                result = op.decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            if describe(op).name == "detach_":
                return args[0]
            return Dispatch(op, args, kwargs, WholeTensor).run()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        part = self.memory.part
        if not self.is_all or value.shape != self.shape or value.dtype != self.dtype:
            raise UsageError(f"this .data cannot be assigned to a copy or a view of {part.layout.name}. Use copy_")
        with torch.no_grad():
            self.copy_(value)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).detach().__reduce_ex__(protocol)

    def data_ptr(self) -> int:
        name = self.memory.part.layout.name
        raise UsageError(f"under autotp.whole, {name} lies on several ranks and has no address. Use get_full_param")


def call_on_whole(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call one of torch's functions, with the whole tensor in place of each shard."""
    described = describe(function)
    if described.takes_lists and len(calls := calls_for_each(args, kwargs)) > 1:  # or it might gather them all at once
        results = [call_on_whole(function, *call) for call in calls]
        return args[0] if described.writes else tuple(result[0] for result in results)

    has_foreign_operand = any(isinstance(tensor, (Postponed, SplitTensor)) for tensor in tensors_in(args, kwargs))
    needs_plain = has_foreign_operand or described.name in READS_MEMORY
    originals = {}

    def stand_in(tensor: Tensor) -> Tensor:
        whole = as_whole(tensor)
        originals[id(whole)] = tensor
        return plain(whole) if needs_plain else whole

    whole_args, whole_kwargs = internals.pytree.tree_map_only(Tensor, stand_in, (args, kwargs))
    if needs_plain:
        return function(*whole_args, **whole_kwargs)
    with internals.without_subclass_functions():
        result = function(*whole_args, **whole_kwargs)
        return internals.pytree.tree_map_only(WholeTensor, lambda tensor: _for_script(tensor, originals), result)


def _for_script(result: WholeTensor, originals: dict[int, Tensor]) -> Tensor:
    if id(result) in originals:  # an op that works in place returns the very tensor that it was given
        return originals[id(result)]
    return plain(result) if result.memory.is_result else result


def as_whole(tensor: Tensor) -> Tensor:
    """The whole tensor of which this is a shard. Gradients flow back to the shard. Other tensors pass as they are."""
    part = part_of(tensor)
    if part is None:
        return tensor
    host = part.context.coordinator.host if part.context.coordinator else None
    with internals.without_subclass_functions():
        if host and host.device != tensor.device and tensor.requires_grad and torch.is_grad_enabled():
            # Autograd would run this backward and the GPU's on two threads, and each rank would start their
            # collectives in another order. With one GPU to a process, the second thread gains nothing.
            torch.autograd.set_multithreading_enabled(False)
        return _AsWhole.apply(tensor, part, tensor.device)


def piece_of_parameter(parameter: Tensor, device: torch.device) -> Tensor:
    """This rank's tp piece of a parameter, gathered over dp on ``device``.

    Gradients flow back to the shard, averaged over dp.
    """
    part = part_of(parameter)
    assert part is not None
    layout = dataclasses.replace(part.layout, shape=part.layout.piece_shape, placement=WHOLE)
    with internals.without_subclass_functions():
        return plain(_AsWhole.apply(parameter, dataclasses.replace(part, layout=layout), device))


def plain(tensor: Tensor) -> Tensor:
    """An ordinary tensor with all the elements of a whole one. Every rank must call this."""
    if not isinstance(tensor, WholeTensor):
        return tensor
    with internals.without_subclass_functions():
        return _AsPlain.apply(tensor)


def shard_from(whole: Tensor, part: Part) -> Tensor:
    """This rank's shard of a whole or a plain tensor that is the same on all ranks."""
    if whole.shape != part.layout.shape:
        raise UsageError(f"{part.layout.name} has the whole shape {part.layout.shape}, not {tuple(whole.shape)}")
    with internals.without_subclass_functions():
        if isinstance(whole, WholeTensor):
            return whole.local_as(part).detach()
        return part.layout.local_of(whole.detach()).clone(memory_format=torch.contiguous_format)


def _mean_over_dp(grad: Tensor, part: Part) -> Tensor:
    """A plain gradient is that of this dp rank's own loss."""
    axis = part.layout.mesh["dp"]
    if axis.size == 1:
        return grad
    mean = (grad / axis.size).contiguous()
    dist.all_reduce(mean, group=axis.group_for(mean))
    return mean


class _AsWhole(torch.autograd.Function):
    """A shard as the whole tensor. Backward: this rank's shard of the gradient, averaged over dp."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, part: Part, device: torch.device) -> Tensor:
        ctx.part = part
        ctx.device = shard.device
        ctx.is_parameter = shard is part.parameter
        return WholeTensor.of(Memory(shard.detach().to(device), part))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        part = ctx.part
        if not isinstance(grad, WholeTensor):
            grad = _mean_over_dp(grad, part)
        local = shard_from(grad, part).to(ctx.device, copy=True, memory_format=torch.contiguous_format)
        coordinator = part.context.coordinator
        if coordinator and ctx.is_parameter:
            coordinator.take_outside_gradient(part.parameter, local)
            return None, None, None
        return local, None, None


class _AsPlain(torch.autograd.Function):
    """A whole tensor as a plain one. Backward: the gradient's mean over dp, which is the same on all ranks again."""

    @staticmethod
    def forward(ctx: Any, tensor: WholeTensor) -> Tensor:
        ctx.part = tensor.memory.part
        return tensor.read().detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        if isinstance(grad, SplitTensor):
            grad = gathered(grad)
        if isinstance(grad, WholeTensor):
            return grad
        return WholeTensor.of(Memory.of_result(_mean_over_dp(grad, ctx.part), ctx.part))
