"""The parameter that a script sees. It is the object that the model always had, made a wrapper of the whole shape.

Its shard is a plain ``nn.Parameter``, with which forward computes, whose ``grad`` backward fills, and which optimizers
update.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.layout import FACE, SHARD, is_packed, layout_of, mark_as_packed, own_shard
from autotp.passes import torch_internals as internals
from autotp.runtime.context import Context
from autotp.runtime.running import running
from autotp.serving import changes, recipes, scope
from autotp.serving.history import GRAD, Place
from autotp.serving.memory import Memory
from autotp.zero.building import is_lent

from . import gradients
from .backward import Hooks
from .functions import describe, tensors_in
from .reads_and_writes import finish_gradient, from_first_rank, writing
from .weight_properties import weight_in_forward
from .whole_tensor import WholeTensor, deliver_gradient, plain, shard_from

PLACE = "_autotp_place"  # on a shard
KEPT = (SHARD, "_autotp_hooks", "_autotp_memory")  # while the model is sharded anew, for its optimizers' sake
OF_A_WRAPPER = ("memory", "_is_param")


@internals.allow_foreach
class WholeParameter(WholeTensor):
    _autotp_hooks: Hooks
    _autotp_grad: Callable[[], WholeTensor | None] = staticmethod(lambda: None)  # while the script holds it

    @classmethod
    def call(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is torch.autograd.grad:
            return gradients.gradients_of(*args, **kwargs)
        if function is torch.autograd.backward:
            kwargs["inputs"] = gradients.with_shards(kwargs["inputs"] or ()) or None
            return function(*internals.pytree.tree_map_only(WholeTensor, plain, args), **kwargs)
        if not (running.in_forward or internals.recomputing()):
            return super().call(function, args, kwargs)
        # Forward has reached a parameter other than as its module's attribute.
        if describe(function).writes and isinstance(tensors_in(args, kwargs)[0], WholeTensor):
            with scope.together():
                return super().call(function, args, kwargs)
        args, kwargs = internals.pytree.tree_map_only(WholeTensor, _for_forward, (args, kwargs))
        return function(*args, **kwargs)

    def detach(self) -> Tensor:
        """``nn.Parameter(parameter)`` requires that the class stays."""
        alias = super().detach()
        if type(alias) is WholeTensor:
            alias.__class__ = WholeParameter
        return alias

    @property
    def grad(self) -> Any:
        shard = own_shard(self)
        if shard is self:
            return super().grad
        local = shard.grad
        if local is None or local.is_sparse:  # only a weight that is whole has a sparse gradient
            return local
        grad = self._autotp_grad()
        if grad is None or grad.memory.local is not local:
            own = self.memory
            memory = Memory(local, own.layout, own.context)
            memory.place, memory.is_of_model = own.place and Place(*own.place[:2], GRAD), True
            memory.parameter = shard
            grad = WholeTensor.of(memory)
            self._autotp_grad = weakref.ref(grad)
        return gradients.final(grad, local) if local.requires_grad else grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        shard, memory = own_shard(self), self.memory
        if shard is self:
            return internals.set_grad(self, value)
        if value is None and shard.grad is None:
            return
        assert memory.place is not None
        place, name = memory.place._replace(detail=GRAD), f"the gradient of {memory.layout.name}"
        given = value.memory if isinstance(value, WholeTensor) else None
        if given is not None and given.local is shard.grad and value.is_all:  # type: ignore[union-attr]
            return
        is_move = given is not None and given.moved_from == recipes.leaf(place, memory.history.stamp(place))
        is_local = value is None or is_move or (given is not None and value.lines_up_with(memory))  # type: ignore[attr-defined]
        with contextlib.ExitStack() as stack:
            if not is_move:
                how = {"must_be_on_all": value is not None, "communicates": not is_local, "operands": [given]}
                stack.enter_context(changes.writing(memory.history, place, name, **how))  # type: ignore[arg-type]
            shard.grad = None if value is None else _shard_to_assign(value, memory).to(shard.device)
        if given is not None and is_local and not given.is_of_model:  # the script's tensor is the gradient now
            given.hold(shard.grad)
            given.name(place, is_of_model=True)
        if value is not None and memory.context.coordinator:
            memory.context.coordinator.verdict.reopen()

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    @property
    def data(self) -> Tensor:
        if own_shard(self) is not self and (running.in_forward or internals.recomputing()):
            return weight_in_forward(own_shard(self)).data
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if own_shard(self) is self:
            WholeTensor.data.fset(self, value)  # type: ignore[attr-defined]
        elif not (isinstance(value, WholeTensor) and value.memory is self.memory and value.is_all):
            _assign(self, value)

    @property
    def requires_grad(self) -> bool:
        return internals.requires_grad(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        internals.set_requires_grad(self, value)
        shard = own_shard(self)
        if shard is not self:
            shard.requires_grad = value
            if (coordinator := self.memory.context.coordinator) and (weight := coordinator.weight_of(shard)):
                weight.promote()
                follow_shard(self)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        if own_shard(self) is self or not self.requires_grad:
            return super().register_hook(hook)
        return self.memory.context.backward.add_hook(self.memory, self._autotp_hooks.on_gradient, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        if own_shard(self) is self or not self.requires_grad:
            return super().register_post_accumulate_grad_hook(hook)
        return self.memory.context.backward.add_hook(self.memory, self._autotp_hooks.afterwards, hook)


def follow_shard(parameter: Tensor) -> None:
    """A parameter's shard has got another type."""
    if isinstance(parameter, WholeParameter):
        parameter.take_memory(parameter.memory)


def _for_forward(tensor: WholeTensor) -> Tensor:
    """What the module's attribute would give."""
    if own_shard(tensor) is not tensor:
        return weight_in_forward(own_shard(tensor))
    return (
        weight_in_forward(tensor.memory.parameter).data if tensor.memory.is_weight and tensor.is_all else plain(tensor)
    )


def _shard_to_assign(value: Tensor, memory: Memory) -> Tensor:
    if isinstance(value, WholeTensor) and not value.memory.is_own:
        finish_gradient(value.memory)
        return shard_from(value, memory).contiguous() if memory.layout.is_split else shard_from(value, memory)
    return value if value.is_sparse else shard_from(from_first_rank(plain(value), memory), memory)


def _assign(parameter: WholeParameter, value: Tensor) -> None:
    """As on one device, the parameter shares memory with ``value`` from now on, and what shared the old keeps it."""
    memory, shard = parameter.memory, own_shard(parameter)
    place, history = memory.place, memory.history
    given = value.memory if isinstance(value, WholeTensor) and value.lines_up_with(memory) else None
    is_move = given is not None and given.moved_from is not None and given.moved_from == memory.recipe()
    with contextlib.nullcontext() if is_move else writing(memory, given is None, [given] if given else ()):
        local = _shard_to_assign(value, memory)
        new = given if given and not given.is_of_model else Memory(local, memory.layout, memory.context)
        memory.hold(shard.detach())
        memory.parameter = memory.place = None
        shard.data = local
        coordinator = memory.context.coordinator
        if coordinator and (weight := coordinator.weight_of(shard)):
            weight.settle()
        new.layout, new.context = memory.layout, memory.context
        _hold_parameter(new, shard, place)
        parameter.take_memory(new)
        vars(parameter)["_autotp_memory"] = new
    former = weakref.ref(memory)
    del memory
    name = None if is_move else Place(history.name, history.new_name("former weight"))
    if (still_held := former()) is not None:
        still_held.name(name)


def _hold_parameter(memory: Memory, shard: Tensor, place: Place | None) -> None:
    memory.hold(shard)
    memory.parameter = shard
    memory.name(place, is_of_model=True)


def _pass_gradient_on(parameter: WholeParameter) -> None:
    """An autograd function has taken the parameter itself, and so autograd has filled the wrapper's own ``grad``."""
    grad = internals.grad_of(parameter)
    internals.set_grad(parameter, None)
    shard, local = own_shard(parameter), deliver_gradient(grad, parameter.memory)
    if local is not None:
        shard.grad = local if shard.grad is None else shard.grad.add_(local)


def split_off_shard(parameter: nn.Parameter) -> None:
    """Give a parameter that holds this rank's elements a shard, which holds the same. ``wrap`` comes next."""
    layout = layout_of(parameter)
    assert layout is not None
    if not (internals.has_own_memory(parameter) and (is_lent(parameter) or layout.is_split)):
        return
    shard = nn.Parameter(parameter.detach(), parameter.requires_grad)
    shard.grad, parameter.grad = parameter.grad, None
    if SHARD in vars(parameter):
        internals.swap_contents(vars(parameter)[SHARD], shard)
    shard = vars(parameter).setdefault(SHARD, shard)
    vars(shard).clear()
    layout.attach(mark_as_packed(shard) if is_packed(parameter) else shard)


def wrap(parameter: Any, context: Context) -> None:
    """Make a parameter that has a shard a ``WholeParameter``, in place."""
    shard, layout, history = own_shard(parameter), layout_of(parameter), context.history
    assert layout is not None
    memory = vars(parameter).get("_autotp_memory") or Memory(shard, layout, context)
    place = memory.place if memory.place and memory.context is context else None
    if place is None:
        place = Place(history.name, history.new_name("parameter"))
        history.parameters.append(place.holder)
    memory.layout, memory.context = layout, context
    _hold_parameter(memory, shard, place)
    vars(shard).update({FACE: weakref.ref(parameter), PLACE: place})
    on_gradient, afterwards = internals.take_gradient_hooks(parameter)
    hooks = vars(parameter).setdefault("_autotp_hooks", Hooks(on_gradient, afterwards))
    if hooks.on_gradient or hooks.afterwards:
        context.backward.note_hooks(memory)
    vars(parameter).update(memory=memory, _autotp_memory=memory, _autotp_plain_class=type(parameter), _is_param=True)
    cls: type = type(parameter)
    internals.swap_contents(parameter, _wrapper_class(cls).of(memory))
    if shard.is_floating_point() or shard.is_complex():
        internals.set_requires_grad(parameter, True)  # a frozen weight takes no hook, and may be trained later
        with internals.without_subclass_functions():
            Tensor.register_post_accumulate_grad_hook(parameter, _pass_gradient_on)
        internals.set_requires_grad(parameter, shard.requires_grad)


def unwrap(parameter: Any) -> None:
    """Make it a plain parameter again, which holds this rank's elements."""
    if isinstance(parameter, WholeParameter) and own_shard(parameter) is not parameter:
        shard = own_shard(parameter)
        internals.take_gradient_hooks(parameter)
        internals.swap_contents(parameter, _plain_like(parameter, shard.detach(), shard.grad))
        shard.grad = None


@contextlib.contextmanager
def standing_for(tensor: Tensor, data: Tensor, grad: Tensor | None) -> Iterator[Tensor]:
    """Inside this, a whole tensor is a plain one with this data and gradient. Afterwards, what this gives has them."""
    other = data.detach() if own_shard(tensor) is tensor else _plain_like(tensor, data, grad)
    internals.swap_contents(tensor, other)
    try:
        yield other
    finally:
        internals.swap_contents(tensor, other)


def _plain_like(parameter: Any, data: Tensor, grad: Tensor | None) -> Tensor:
    made = nn.Parameter(data, own_shard(parameter).requires_grad)
    made.grad = grad
    made.__class__ = vars(parameter)["_autotp_plain_class"]
    return made


@functools.cache
def _wrapper_class(cls: type) -> type[WholeParameter]:
    """A script's own class of parameters keeps its name and its methods."""
    return (
        WholeParameter
        if cls is nn.Parameter
        else internals.allow_foreach(type(cls.__name__, (WholeParameter, cls), {}))
    )
