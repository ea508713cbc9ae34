"""The class of parameters, gradients and what is computed from them element by element."""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from autotp.passes import torch_internals as internals
from autotp.zero.weight import Master

from ..loss.product import products_that_read
from . import gradients, scope, warning
from .parts import PART, Part, part_of
from .scope import Sight
from .state_copies import StateCopy
from .whole_memory import from_first_rank
from .whole_tensor import WholeTensor, as_whole, plain, shard_from

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
_alias = torch.ops.aten.alias.default  # the backward of a view could not take a sparse gradient


@internals.allow_foreach
class Shard(Tensor):
    """This rank's part of a tensor."""

    __torch_function__: Any = internals.NO_TORCH_FUNCTION
    plain_class: ClassVar[type] = Tensor
    watcher: ClassVar[list[Any]] = []  # holds what ``__torch_function__`` is, unless watching is paused

    @property
    @internals.never_compiled
    def data(self) -> Tensor:
        with internals.without_subclass_functions():
            alias = super().data
        for product in products_that_read(alias):
            product.watch(alias)
        part = part_of(self)
        if part is None or not _is_watching():
            return alias
        sight = scope.sight_of(sys._getframe(1), part.context)
        if sight is Sight.SHARD:
            return alias
        track(alias, part)
        return as_whole(alias) if sight is Sight.WHOLE and part.layout.is_split else alias

    @data.setter
    @internals.never_compiled
    def data(self, value: Tensor) -> None:
        for product in products_that_read(self):
            product.keep_weights()
        part = part_of(self)
        if part and (_is_watching() or isinstance(value, WholeTensor)):
            value = _shard_to_assign(".data =", value, part, sys._getframe(1))
            part.note_write()
        with internals.without_subclass_functions():
            super(Shard, type(self)).data.__set__(self, value)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: Any) -> Tensor:
        part = part_of(self)
        with internals.without_subclass_functions():
            copied = self.detach().clone()
            if isinstance(self, nn.Parameter):
                copied = nn.Parameter(copied, self.requires_grad)
        if part is None or not part.layout.is_split:
            return copied
        track(copied, part.of_copy())
        is_whole = scope.is_entered(part.context) and not isinstance(self, nn.Parameter)
        return as_whole(copied) if is_whole else copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        part = part_of(self)
        with internals.without_subclass_functions():
            saved = self.detach()
        is_at_risk = part and part.layout.is_split and not part.is_labelled
        if part and is_at_risk and scope.is_entered(part.context):
            saved = plain(as_whole(track(saved, part)))
        elif part and is_at_risk:
            warning.warn(part.context, warning.sees_a_shard("pickle", part), "Use state_dict() or autotp.save")
        with internals.without_subclass_functions():
            saved = nn.Parameter(saved, self.requires_grad) if isinstance(self, nn.Parameter) else saved
        return saved.__reduce_ex__(protocol)


@functools.cache
def _watched_class(cls: type) -> type:
    """The class that a parameter of class ``cls`` gets. It keeps the name, which libraries print and match."""
    bases = (Shard, Master) if cls in (nn.Parameter, Master) else (Shard, cls)
    plain_class = nn.Parameter if cls is Master else cls
    return internals.allow_foreach(type(cls.__name__, bases, {"plain_class": plain_class, "__module__": __name__}))


def track(tensor: Tensor, part: Part) -> Tensor:
    """Make a tensor a ``Shard``, in place."""
    cls = type(tensor)
    if cls is Tensor:
        tensor.__class__ = Shard
    elif issubclass(cls, nn.Parameter) and not issubclass(cls, Shard):
        tensor.__class__ = _watched_class(cls)
    if isinstance(tensor, Shard):
        vars(tensor)[PART] = part
    return tensor


def pause_watching() -> None:
    """Make all shards as fast as plain tensors, for code that is known to be right on them."""
    Shard.__torch_function__ = internals.NO_TORCH_FUNCTION


def resume_watching() -> None:
    if Shard.watcher and vars(Shard)["__torch_function__"] is internals.NO_TORCH_FUNCTION:
        Shard.__torch_function__ = Shard.watcher[0]


def _is_watching() -> bool:
    return vars(Shard)["__torch_function__"] is not internals.NO_TORCH_FUNCTION and internals.has_subclass_functions()


def on_shards(function: Any, args: Arguments, kwargs: Keywords) -> Any:
    with internals.without_subclass_functions():
        return function(*args, **kwargs)


def use_grad(function: Any, args: Arguments, frame: FrameType) -> Any:
    """Read, set or delete ``grad``."""
    part = part_of(args[0])
    if part is None:
        return on_shards(function, args, {})
    if len(args) > 1 and args[1] is not None:
        grad = _shard_to_assign(".grad =", args[1], part, frame)
        if part.context.coordinator and scope.sight_of(frame, part.context) is not Sight.SHARD:
            part.context.coordinator.verdict.reopen()
        return on_shards(function, (args[0], grad), {})
    is_whole = scope.is_entered(part.context) and scope.sight_of(frame, part.context) is Sight.WHOLE
    if is_whole and part.context.coordinator:
        part.context.coordinator.finish_gradients()
    with internals.without_subclass_functions():
        grad = function(*args)
        if type(grad) is Tensor:
            if grad.requires_grad:
                grad.register_hook(gradients.refuse_second_derivative)
            track(grad, part.of_copy())
    return as_whole(grad) if is_whole and grad is not None and part.layout.is_split else grad


def _shard_to_assign(name: str, value: Tensor, part: Part, frame: FrameType) -> Tensor:
    """What a shard's ``data`` or ``grad`` becomes, when a script assigns ``value`` to it."""
    sight = scope.sight_of(frame, part.context)
    given = part_of(value)
    if isinstance(value, WholeTensor):
        return shard_from(value, part)
    if sight is Sight.SHARD or (given and given.matches(part)):
        return value
    if sight is Sight.WHOLE:
        return shard_from(as_whole(value) if given else from_first_rank(value, part), part)
    if part.layout.is_split:
        if on_shards(Tensor.size, (value,), {}) != part.layout.local_shape:
            raise warning.failure(name, part, f"the shard's shape is {part.layout.local_shape}")
        warning.warn(part.context, warning.sees_a_shard(name, part))
    return value


def beside_other_classes(function: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Call a function on the shards. Where another class wants to see the call too, it gets plain aliases of them."""
    if all(issubclass(cls, (Shard, StateCopy)) for cls in types):
        return on_shards(function, args, kwargs)
    with internals.without_subclass_functions():
        args, kwargs = internals.pytree.tree_map_only(Shard, _alias, (args, kwargs))
    return function(*args, **kwargs)
