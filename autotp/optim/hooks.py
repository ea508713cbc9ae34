"""Let any torch optimizer drive a parallel model. Its step runs on the shards, and nothing else of it does."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autotp.core import patches
from autotp.core.layout import face_of, own_shard
from autotp.passes import torch_internals as internals
from autotp.runtime.context import Context, context_of
from autotp.runtime.parameters.gradients import zero_gradients
from autotp.runtime.parameters.whole_parameter import standing_for
from autotp.runtime.parameters.whole_tensor import WholeTensor
from autotp.serving import changes, scope
from autotp.serving.history import UPDATES
from autotp.zero.offload.host import Host
from autotp.zero.offload.swap import is_swapped, unmap_pages

from . import state_dicts
from .optimizers import FusedOptimizer
from .sparse import require_sparse_gradients
from .stand_in import own_attributes
from .state import (
    LocalState,
    local_state,
    name_in_models,
    on_shards,
    parameters_of,
    with_inner_ones,
    with_plain_entries,
)
from .trial import Need, need_of, note_new_group
from .whole_matrix import step_on_owners

Step = Callable[..., Any]
_ADOPTED = "_autotp_adopted"


class _Thread(threading.local):
    is_updating = False  # a step may call that of its base class, or of an optimizer inside it


_thread = _Thread()


@functools.cache
def install() -> None:
    """Each of these does nothing for an optimizer without a parameter of autotp's."""
    register_optimizer_step_pre_hook(_before_step)
    patches.wrap("torch.optim.Optimizer.add_param_group", _noting_new_groups)
    patches.wrap("torch.optim.Optimizer.load_state_dict", _loading_own_part)


def _noting_new_groups(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def add_param_group(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if _adopt(self):
            note_new_group(self)
            name_in_models(self, local_state(self))

    return add_param_group


def _loading_own_part(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        _adopt(self)
        with state_dicts.loading(self, state_dict) as own:
            stock(self, own, *args, **kwargs)

    return load_state_dict


@torch.compiler.disable  # a script may compile its optimizer's step
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    """An optimizer that was made before ``compile`` is first seen here."""
    _adopt(optimizer)


def _adopt(optimizer: Optimizer) -> bool:
    """Whether it updates a parallel model. If so, it is made ready for that, once."""
    if _ADOPTED in vars(optimizer):
        return True
    if _thread.is_updating or not any(map(context_of, parameters_of(optimizer))):
        return False
    vars(optimizer)[_ADOPTED] = True
    local_state(optimizer)
    internals.around_step(type(optimizer), _stepping_on_shards)
    optimizer.register_state_dict_post_hook(with_plain_entries, prepend=True)
    if type(optimizer).zero_grad is Optimizer.zero_grad:
        reference: Any = weakref.ref(optimizer)  # so that ``del optimizer`` frees its state at once

        def zero_grad(set_to_none: bool = True) -> None:
            zero_gradients(parameters_of(reference()), set_to_none)

        vars(optimizer).setdefault("zero_grad", zero_grad)
    for inner in with_inner_ones(optimizer):
        _adopt(inner)
    return True


def _stepping_on_shards(step: Step) -> Step:
    @torch.compiler.disable(recursive=False)
    def around(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if _ADOPTED not in vars(optimizer) or _thread.is_updating:
            return step(optimizer, *args, **kwargs)
        update = _StepCall(optimizer)
        try:
            args, kwargs = update.begin_or_wrap_closure(args, kwargs)
            result = (update.on_owners if update.need is Need.WHOLE_TENSORS else step)(optimizer, *args, **kwargs)
        except BaseException:
            update.end(has_worked=False)
            raise
        update.end(has_worked=True)
        return result

    return around


class _StepCall:
    """One call of ``step``. A closure runs the model, so it sees whole parameters again."""

    @torch.compiler.disable
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.need = need_of(optimizer)
        self._state = local_state(optimizer)
        self._models: dict[Context, list[Tensor]] = {}
        for shard in map(own_shard, parameters_of(optimizer)):
            if context := context_of(shard):
                self._models.setdefault(context, []).append(shard)
        self._changes, self._view = contextlib.ExitStack(), contextlib.ExitStack()
        self._is_prepared = False

    @torch.compiler.disable
    def begin_or_wrap_closure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        closure = args[0] if args else kwargs.get("closure")
        if not closure:
            self._begin()
            return args, kwargs

        @torch.compiler.disable
        def closure_and_begin() -> Any:
            self.end(has_worked=True)
            loss = closure()
            self._begin()
            return loss

        return ((closure_and_begin, *args[1:]), kwargs) if args else (args, kwargs | {"closure": closure_and_begin})

    @torch.compiler.disable
    def on_owners(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return step_on_owners(optimizer, self._state, args, kwargs)

    def _begin(self) -> None:
        """Make the last changes to the gradients, and judge them. Every rank comes here before each update.

        The first step waits for all ranks. If one has read between backward and a step, all later steps do too.
        """
        optimizer = self._optimizer
        if not self._state.has_stepped:
            name_in_models(optimizer, self._state, anew=True)
        for context, shards in self._models.items():
            if context.coordinator:
                context.coordinator.finish_gradients()
            waits = not self._state.has_stepped or context.history.is_read_before_updates
            self._changes.enter_context(changes.changing(context.history, UPDATES, waits))
            context.optimizers.add(optimizer)
            require_sparse_gradients(optimizer, shards)
            _guard_update(optimizer, context, shards)
        self._state.has_stepped = self._is_prepared = _thread.is_updating = True
        if self.need is Need.KNOWN_ELEMENTS:
            self._view.enter_context(on_shards(optimizer))
        elif self.need is Need.ELEMENTS:
            self._view.enter_context(_parameters_as_shards(optimizer))

    @torch.compiler.disable
    def end(self, has_worked: bool) -> None:
        was_prepared, self._is_prepared, _thread.is_updating = self._is_prepared, False, False
        with self._changes:
            self._view.close()
            for context, shards in self._models.items() if was_prepared else ():
                if coordinator := context.coordinator:
                    if coordinator.host and coordinator.host.keeps_state_in_files:
                        _move_state_to_files(self._state, shards, coordinator.host)
                    if not has_worked:
                        coordinator.updates.begin_step()  # no compute copy is known to have been written
                    coordinator.after_step(shards)
        for context in self._models if was_prepared and has_worked else ():
            context.scaler.after_step()


@contextlib.contextmanager
def _parameters_as_shards(optimizer: Optimizer) -> Iterator[None]:
    """An unknown optimizer may know its parameters by identity. So the same objects hold the shards meanwhile."""

    def keep_state(inner: Optimizer, outer: Any, state: LocalState) -> None:
        entries, inner.state = inner.state, outer
        state.clear()
        state.update({own_shard(key): entry for key, entry in entries.items()})

    with contextlib.ExitStack() as stack, scope.together():
        optimizers, tables = with_inner_ones(optimizer), {}
        for inner, state in [(inner, local_state(inner)) for inner in optimizers]:
            if id(state) not in tables:
                tables[id(state)] = defaultdict(dict, {face_of(key): entry for key, entry in state.items()})
            stack.callback(keep_state, inner, inner.state, state)
            inner.state = tables[id(state)]
        held = internals.pytree.tree_leaves([own_attributes(inner) for inner in optimizers])
        for tensor in dict.fromkeys(each for each in held if isinstance(each, WholeTensor) and each.is_all):
            stack.enter_context(_as_shard(tensor))
        yield


@contextlib.contextmanager
def _as_shard(tensor: WholeTensor) -> Iterator[None]:
    """The step may give it other data, or clear its gradient."""
    shard = own_shard(tensor)
    try:
        with standing_for(tensor, tensor.memory.local, None if shard is tensor else shard.grad) as plain:
            yield
    finally:
        if shard is tensor:
            tensor.memory.hold(plain)
        else:
            shard.grad = plain.grad
            if not plain.is_set_to(shard):
                shard.data = plain.detach()


def _guard_update(optimizer: Optimizer, context: Context, parameters: Sequence[Tensor]) -> None:
    """Block the update if a tp group got different batches, or if a gradient is not finite.

    Both are vetoes on the device. autotp's kernels heed them there; for any other update they are read, in one go.
    """
    coordinator = context.coordinator
    host = coordinator.host if coordinator else None
    batches_differ = context.batch_check.veto(host.device if host else parameters[0].device)
    overflow = None
    if coordinator:
        covered_by_norm = set(map(id, parameters)) if isinstance(optimizer, FusedOptimizer) else set()
        coordinator.before_step(covered_by_norm)
        overflow = coordinator.verdict.overflow
    vetoes = [veto for veto in (batches_differ, overflow) if veto is not None]
    if not vetoes:
        return
    if isinstance(optimizer, FusedOptimizer) and not host:
        optimizer.add_vetoes(vetoes)
        return
    values = torch.stack([veto.to(vetoes[-1].device) for veto in vetoes]).tolist()
    if batches_differ is not None and values[0]:
        context.batch_check.stop()
    if coordinator and overflow is not None:
        coordinator.verdict.heed(values[-1])


def _move_state_to_files(state: LocalState, shards: Sequence[Tensor], host: Host) -> None:
    """torch's optimizers make their state in memory. Once it has moved, they reach it through the files' mapping."""
    for shard in shards:
        entry = state.get(shard, {})
        for key, value in entry.items():
            if isinstance(value, Tensor) and value.ndim and value.numel() and not is_swapped(value):
                entry[key] = host.copy(host.zeros(value.shape, value.dtype, "nvme"), value)
    unmap_pages()
