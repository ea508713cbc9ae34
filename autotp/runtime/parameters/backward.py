"""The beginning and the end of a backward, and the script's gradient hooks, which run at its end.

By then a gradient is complete and averaged over dp. A hook is the script's own code, so one rank alone may have it.
"""

from __future__ import annotations

import collections
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from autotp.core.layout import face_of
from autotp.passes import torch_internals as internals
from autotp.serving import changes
from autotp.serving.desk import answers
from autotp.serving.history import GRADIENTS, Place, history_named
from autotp.serving.memory import Memory

from .whole_tensor import WholeTensor

Table = collections.OrderedDict[int, Callable[..., Any]]


class Hooks:
    """Those of one parameter: the ones that get its gradient, and the ones that run once ``grad`` is filled."""

    def __init__(self, on_gradient: Table, afterwards: Table) -> None:
        self.on_gradient, self.afterwards = on_gradient, afterwards


class Backward:
    """One for each model."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._is_running = False
        self._untold: list[str] = []  # parameters that have got their first hook
        self._earlier: dict[Memory, tuple[Tensor, int]] = {}  # gradients from before this backward, and their versions

    def add_hook(self, memory: Memory, table: Table, hook: Callable[..., Any]) -> RemovableHandle:
        handle = RemovableHandle(table)
        table[handle.id] = hook
        self.note_hooks(memory)
        return handle

    def note_hooks(self, memory: Memory) -> None:
        assert memory.place is not None
        if memory.place.holder not in self._untold:
            self._untold.append(memory.place.holder)

    def before_forward(self) -> None:
        self._is_running = False  # a backward that raised has not ended
        changes.before_forward(self._context.history)
        self._tell_of_hooks()

    def _tell_of_hooks(self) -> None:
        """The other ranks must keep such a gradient apart, and wait while the hooks read it."""
        history = self._context.history
        if self._untold:
            request = json.dumps([history.name, self._untold])
            history.hooked.update(self._untold)
            self._untold = []
            if history.desk:
                history.desk.ask_all("a new gradient hook", expect_hooks, request, len)

    def watch(self, output: Tensor) -> Tensor:
        if output.grad_fn is not None:
            output.register_hook(self.begin)
        return output

    def begin(self, _grad: Tensor | None = None) -> None:
        """One that only holds its gradients back does not count, since ranks may have unequal numbers of those."""
        coordinator = self._context.coordinator
        if self._is_running:
            return
        if coordinator and coordinator.reducer.holds_back:
            changes.arrive(self._context.history, GRADIENTS)
            return
        self._is_running = True
        self._tell_of_hooks()
        changes.begin(self._context.history, GRADIENTS)
        self._earlier = {
            memory: (grad.clone(), internals.version_of(grad))
            for memory in self._hooked()
            if (grad := memory.parameter.grad) is not None
        }
        internals.after_backward(lambda: internals.after_backward(self._end))  # after all that completes a gradient

    def _hooked(self) -> list[Memory]:
        history = self._context.history
        holders = [holder for holder in history.parameters if holder in history.hooked] if history.hooked else []
        return list(filter(None, map(history.holders.get, holders)))

    def _end(self) -> None:
        history = self._context.history
        self._is_running = False
        history.finish(GRADIENTS)
        history.awaits_update = True
        if not history.hooked:
            return
        earlier, self._earlier = self._earlier, {}
        news = {face_of(memory.parameter): _newest_gradient(memory, earlier.get(memory)) for memory in self._hooked()}
        with torch.no_grad():
            for parameter, newest in reversed(news.items()):
                if newest is not None:
                    _run_hooks(parameter, newest, earlier.get(parameter.memory))
        changes.wait_for_others(history, "hooks")


@answers
def expect_hooks(request: str) -> None:
    model, holders = json.loads(request)
    history_named(model).hooked.update(holders)


def _newest_gradient(memory: Memory, earlier: tuple[Tensor, int] | None) -> Any:
    """What the backward that has ended has added, if anything."""
    grad = memory.parameter.grad
    if grad is None or earlier is None:
        return face_of(memory.parameter).grad
    if internals.version_of(grad) == earlier[1] and grad.equal(earlier[0]):
        return None
    assert memory.place is not None
    newest = Memory(grad - earlier[0], memory.layout, memory.context)
    newest.name(Place(memory.place.model, f"{memory.place.holder} in backward {memory.history.mark(GRADIENTS)}"))
    return WholeTensor.of(newest)


def _run_hooks(parameter: Any, newest: WholeTensor, earlier: tuple[Tensor, int] | None) -> None:
    hooks: Hooks = parameter._autotp_hooks
    grad: Any = newest
    version = internals.version_of(newest)
    for hook in list(hooks.on_gradient.values()):
        grad = grad if (changed := hook(grad)) is None else changed
    if grad is not newest or (earlier and internals.version_of(newest) != version):
        parameter.grad.copy_(grad)
        if earlier:
            parameter.grad.add_(WholeTensor.of(Memory(earlier[0], newest.memory.layout, newest.memory.context)))
    for hook in list(hooks.afterwards.values()):
        hook(parameter)
