"""The tensor that a script gets in place of a shard, and its ties to autograd."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from autotp.core.errors import UsageError
from autotp.core.layout import face_of, own_shard
from autotp.passes import torch_internals as internals
from autotp.runtime.tensors.outputs import Postponed
from autotp.runtime.tensors.split_tensor import SplitTensor, gathered
from autotp.serving import reads, scope
from autotp.serving.memory import Memory

from .functions import Kind, calls_for_each, describe, tensors_in
from .reads_and_writes import changing_gradients, finish_gradient
from .whole_dispatch import WholeDispatch

View = Callable[[Tensor], Tensor]
_READS_MEMORY = ("numpy", "tolist", "array", "dlpack", "repr", "format")  # without going through an op


class _Thread(threading.local):
    is_in_a_call = False  # from Python. Other ops come from autograd's formulas, which all ranks run


_thread = _Thread()


@internals.allow_foreach
class WholeTensor(Tensor):
    """To a script it is the whole tensor."""

    memory: Memory
    views: tuple[View, ...] = ()  # the steps from all of the memory to this tensor
    is_all = True  # it has all of the memory, in the memory's own shape
    is_data = False  # it comes from ``.data``, so a write to it must not trouble a backward that has saved the weight

    @classmethod
    def of(cls, memory: Memory, like: Tensor | None = None, views: tuple[View, ...] = ()) -> Any:
        """Wrap a shard, without autograd. ``like`` has the shape, the strides and the type of a view."""
        layout, dtype = memory.layout, memory.dtype
        on: Any = memory  # it has the device
        if like is None:
            tensor = internals.wrapper_tensor(cls, layout.shape, layout.strides, 0, on, dtype)
        else:
            tensor = internals.wrapper_tensor(
                cls, like.shape, like.stride(), int(like.storage_offset()), on, like.dtype
            )
            if not (like.shape == layout.shape and like.is_contiguous() and like.dtype == dtype):
                tensor.views, tensor.is_all = views, False
        tensor.memory = memory
        internals.refuse_pointer(tensor)
        return tensor

    def view_in(self, whole: Tensor) -> Tensor:
        """This tensor, given all the elements of its memory."""
        for view in self.views:
            whole = view(whole)
        return whole

    def read(self, expects_all: bool = False) -> Tensor:
        """A plain tensor with this one's elements."""
        finish_gradient(self.memory)
        return self.view_in(reads.gather(self.memory, expects_all))

    def lines_up_with(self, memory: Memory) -> bool:
        """Whether each rank holds the same elements of both."""
        return self.is_all and not self.memory.is_own and self.memory.layout.matches(memory.layout)

    def local_as(self, memory: Memory) -> Tensor:
        """This rank's shard, for a tensor that is split as ``memory`` is."""
        if self.lines_up_with(memory):
            finish_gradient(self.memory)
            return self.memory.local
        return memory.layout.local_of(self.read().expand(memory.layout.shape))

    @classmethod
    @internals.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if describe(function).kind in (Kind.FACT, Kind.SIZE):
            with internals.without_subclass_functions():
                return function(*args, **(kwargs or {}))
        return cls.call(function, args, kwargs or {})

    @classmethod
    def call(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, _thread.is_in_a_call = _thread.is_in_a_call, True
        try:
            return _call(function, args, kwargs)
        finally:
            _thread.is_in_a_call = outer

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        is_of_autograd = internals.current_backward() != -1 and not _thread.is_in_a_call
        with internals.without_subclass_functions(), scope.together(scope.is_together() or is_of_autograd):
            if torch.is_inference_mode_enabled():  # it leaves composite ops as they are
                result = op.decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            if describe(op).name == "detach_":
                return args[0]
            return WholeDispatch(op, args, kwargs, WholeTensor).run()

    @property
    def data(self) -> Tensor:
        alias: Any = WholeTensor.of(self.memory) if self.is_all else self.detach()
        alias.is_data = True
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if not self.is_all or value.shape != self.shape:
            name = self.memory.layout.name
            raise UsageError(f"this .data cannot be assigned to a copy or a view of {name}. Use copy_")
        if self.memory.is_of_model and (value.dtype, value.device) == (self.dtype, self.device):
            with torch.no_grad():
                self.copy_(value)
        elif self.memory.is_of_model and self.memory.parameter is not None and not self.memory.is_weight:
            face_of(self.memory.parameter).grad = value
        elif self.memory.is_of_model:
            raise UsageError(f"{self.memory.layout.name} cannot get another type or device through a view of it")
        elif isinstance(value, WholeTensor) and value.is_all:
            self.take_memory(value.memory)
        else:
            own = Memory.of_result(plain(value).detach(), self.memory)
            own.is_result, own.is_own = False, True
            self.take_memory(own)

    def take_memory(self, memory: Memory) -> None:
        """Stand for other memory of the same shape, whose type or device may be another."""
        self.memory = memory
        with internals.without_subclass_functions():
            if (self.dtype, self.device) != (memory.dtype, memory.device):
                internals.set_data(self, WholeTensor.of(memory))

    def __deepcopy__(self, memo: Any) -> Tensor:
        copied = self.detach().clone()
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(copied, self.requires_grad) if is_parameter else copied.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved from the host, so that a ``state_dict`` is never whole on a GPU."""
        saved = _on_host(self)
        is_parameter = isinstance(self, nn.Parameter)
        saved = nn.Parameter(saved, self.requires_grad) if is_parameter else saved.requires_grad_(self.requires_grad)
        return saved.__reduce_ex__(protocol)

    # Writers such as safetensors read memory directly. Of a split tensor, they get a copy on the host.

    def data_ptr(self) -> int:
        return self._addressable().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._addressable().untyped_storage()

    def _addressable(self) -> Tensor:
        memory = self.memory
        if not memory.layout.is_split:
            return self.view_in(memory.local)
        copy = _on_host(self)
        keeper = memory.history.host_copies if own_shard(self) is not self else vars(self)
        keeper[f"copy of {memory.layout.name}"] = copy  # a parameter's goes when training goes on
        return copy


def _on_host(tensor: WholeTensor) -> Tensor:
    """Tied weights get one copy, for as long as something holds it and they do not change."""
    memory = tensor.memory
    finish_gradient(memory)
    moment, reference = memory.host_copy or (None, lambda: None)
    present = memory.recipe() if memory.place else None
    if (storage := reference()) is not None and moment == present:
        whole = torch.empty(0, dtype=memory.dtype, device="cpu").set_(
            storage, 0, memory.layout.shape, memory.layout.strides
        )
    else:
        whole = reads.on_host(memory).detach()
        if memory.layout.is_split or memory.device.type != "cpu":
            memory.host_copy = present, weakref.ref(whole.untyped_storage())
    return tensor.view_in(whole)


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    described = describe(function)
    if described.name == "amp_foreach_non_finite_check_and_unscale":
        return unscale_and_agree(function, *args)
    if described.takes_lists and len(calls := calls_for_each(args, kwargs)) > 1:  # or it might gather them all at once
        results = [_call(function, *call) for call in calls]
        return args[0] if described.writes else tuple(result[0] for result in results)
    if described.name in _READS_MEMORY:
        return _read_memory(function, args, kwargs)
    operands = tensors_in(args, kwargs)
    if any(isinstance(tensor, (Postponed, SplitTensor)) for tensor in operands):
        args, kwargs = internals.pytree.tree_map_only(WholeTensor, plain, (args, kwargs))
        return function(*args, **kwargs)
    with internals.without_subclass_functions():
        originals = {id(tensor): tensor for tensor in operands}

        def stand_in(tensor: WholeTensor) -> Tensor:
            tied = tensor if described.writes and tensor is operands[0] else tied_to_shard(tensor)
            originals[id(tied)] = tensor
            return tied

        def for_script(result: WholeTensor) -> Tensor:
            if id(result) in originals:  # an op that works in place returns the very tensor that it was given
                return originals[id(result)]
            return plain(result) if result.memory.is_result else result

        if torch.is_grad_enabled() and described.name != "detach" and any(x.requires_grad for x in operands):
            args, kwargs = internals.pytree.tree_map_only(WholeTensor, stand_in, (args, kwargs))
        return internals.pytree.tree_map_only(WholeTensor, for_script, function(*args, **kwargs))


def unscale_and_agree(function: Any, grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """``GradScaler``'s kernel. An overflow in one rank's shard must make every rank skip the step."""
    contexts = list(dict.fromkeys(grad.memory.context for grad in grads if isinstance(grad, WholeTensor)))
    with changing_gradients(contexts):
        for coordinator in filter(None, (context.coordinator for context in contexts)):
            coordinator.finish_gradients()
        function([x.memory.local if isinstance(x, WholeTensor) else x for x in grads], found_inf, inverse_scale)
    contexts[0].mesh.world.max_over_ranks(found_inf)


def _read_memory(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, memory = args[0], args[0].memory
    if memory.is_weight and memory.context.coordinator:
        memory.parameter.touched = True  # the script may write to the array
    whole = _on_host(tensor) if describe(function).name == "tolist" else tensor.read().detach()
    result = function(whole.requires_grad_(tensor.requires_grad), *args[1:], **kwargs)
    if memory.layout.is_split and memory.is_of_model and hasattr(result, "setflags"):
        result.setflags(write=False)  # a write would be lost
    return result


def tied_to_shard(tensor: WholeTensor) -> Tensor:
    """A parameter as an operand whose gradient goes to the shard. Other tensors pass as they are."""
    shard = own_shard(tensor)
    if shard is tensor or not (shard.requires_grad and torch.is_grad_enabled()):
        return tensor
    _keep_backward_on_one_thread(tensor.memory)
    return _AsWhole.apply(shard, tensor.memory)


def _keep_backward_on_one_thread(memory: Memory) -> None:
    """Autograd would run an offloaded parameter's backward and the GPU's on two threads, and each rank would start
    their collectives in another order. With one GPU to a process, the second thread gains nothing."""
    if memory.device != memory.history.device and memory.context.coordinator:
        torch.autograd.set_multithreading_enabled(False)


def piece_of_parameter(parameter: WholeTensor, device: torch.device) -> Tensor:
    """This rank's tp piece of a parameter, gathered over dp on ``device``. Every rank must call this."""
    _keep_backward_on_one_thread(parameter.memory)
    return _AsPiece.apply(own_shard(parameter), parameter.memory, device)


def plain(tensor: Tensor) -> Tensor:
    """An ordinary tensor with all the elements of a whole one."""
    if not isinstance(tensor, WholeTensor):
        return tensor
    with internals.without_subclass_functions():
        return _AsPlain.apply(tied_to_shard(tensor))


def shard_from(whole: Tensor, memory: Memory) -> Tensor:
    """This rank's shard of a whole or a plain tensor that is the same on all ranks."""
    layout = memory.layout
    if whole.shape != layout.shape:
        raise UsageError(f"{layout.name} has the whole shape {layout.shape}, not {tuple(whole.shape)}")
    with internals.without_subclass_functions():
        if isinstance(whole, WholeTensor):
            return whole.local_as(memory)
        return layout.local_of(whole.detach()).clone(memory_format=torch.contiguous_format)


def mean_over_dp(grad: Tensor, memory: Memory) -> Tensor:
    """A plain gradient is that of this dp rank's own loss."""
    grad = gathered(grad) if isinstance(grad, SplitTensor) else grad.to_dense() if grad.is_sparse else grad
    axis = memory.layout.mesh["dp"]
    if axis.size == 1:
        return grad
    mean = (grad / axis.size).contiguous()
    dist.all_reduce(mean, group=axis.group_for(mean))
    return mean


def deliver_gradient(grad: Tensor, memory: Memory) -> Tensor | None:
    """This rank's shard of a parameter's gradient that did not come through forward, unless ZeRO takes it."""
    memory.context.backward.begin()
    with scope.together():
        return _deliver(
            shard_from(grad if isinstance(grad, WholeTensor) else mean_over_dp(grad, memory), memory), memory
        )


def _deliver(local: Tensor, memory: Memory) -> Tensor | None:
    local = local.to(memory.device, copy=True, memory_format=torch.contiguous_format)
    if coordinator := memory.context.coordinator:
        coordinator.take_outside_gradient(memory.parameter, local)
        return None
    return local


class _AsPiece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, memory: Memory, device: torch.device) -> Tensor:
        ctx.memory = memory
        return memory.layout.piece_from(shard.detach().to(device))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.memory.context.backward.begin()
        return _deliver(ctx.memory.layout.shard_of(mean_over_dp(grad, ctx.memory)), ctx.memory), None, None


class _AsWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, memory: Memory) -> Tensor:
        ctx.face = face_of(shard)
        return WholeTensor.of(memory)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return deliver_gradient(grad, ctx.face.memory), None


class _AsPlain(torch.autograd.Function):
    """A whole tensor as a plain one. Backward: the gradient's mean over dp, which is the same on all ranks again."""

    @staticmethod
    def forward(ctx: Any, tensor: WholeTensor) -> Tensor:
        ctx.like = Memory.of_result(torch.empty(0), tensor.memory)  # the memory itself need not be kept
        return tensor.read().detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        if isinstance(grad, WholeTensor):
            return grad
        return WholeTensor.of(Memory.of_result(mean_over_dp(grad, ctx.like), ctx.like))
