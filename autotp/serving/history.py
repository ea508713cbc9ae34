"""Where a rank keeps a model's tensors for others to ask for, and how often it has changed them.

Ranks that run one script count alike, so equal counts mean that their shards belong together.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.core.layout import Layout
from autotp.core.mesh import Mesh
from autotp.passes.torch_internals import pytree

from .desk import Desk, NotYet, answers, changed

# Each topic has a count. Besides these, every tensor with a name is a topic, for what a script writes to it.
UPDATES = "updates"  # by optimizers and checkpoints. One starts the other counts anew, but for the writes
GRADIENTS = "gradients"  # by backward, clipping and zero_grad
WRITES = "writes"  # by the script, to any of the model's own tensors
GRAD = "grad"
Found = tuple[Any, Layout | None]
Stamp = list[int]


class ChangePhase(enum.IntEnum):
    """How far a rank is with its next change. A mark is four times the count of finished changes, plus this."""

    STEADY = 0
    OFFERED = 1  # it has said which computed tensors it would keep
    ARRIVED = 2  # it will read nothing more before the change
    CHANGING = 3


class Place(NamedTuple):
    """The name of a tensor on all ranks."""

    model: str
    holder: str  # a parameter, an optimizer, or a tensor that the script has computed
    detail: str = ""  # ``GRAD``, or an entry of an optimizer's state

    @property
    def topic(self) -> str:
        return f"{self.holder}/{GRAD}" if self.detail == GRAD else self.holder


class Holder(Protocol):
    def find(self, detail: str) -> Found | None: ...

    def settle(self) -> None:
        """End any work in the background."""


class History:
    """It refers to the model only weakly, and stays until every rank has let go of that."""

    def __init__(self, name: str, mesh: Mesh, desk: Desk | None) -> None:
        self.name, self.mesh, self.desk = name, mesh, desk
        self.device: torch.device | None = None  # that the model computes on
        self.holders: weakref.WeakValueDictionary[str, Holder] = weakref.WeakValueDictionary()
        self.parameters: list[str] = []  # their holders, in the model's order
        self.offered: collections.Counter[str] = collections.Counter()  # digests of recipes, since the last update
        self.hooked: set[str] = set()  # the parameters that have gradient hooks on any rank
        self.is_read = False  # whether ranks have asked each other since they last waited for each other
        self.is_read_before_updates = False  # whether they have ever done so between backward and the update
        self.awaits_update = False  # whether a backward has ended since the last update
        self.host_copies: dict[str, Tensor] = {}  # of parameters whose address the script has asked for
        self.written: dict[Place, None] = {}  # by the script, since the ranks last compared their counts
        self.last_write = ""
        self._marks: dict[str, int] = {}
        self._events: dict[str, Any] = {}  # after which the GPU has made the last change
        self._left: dict[str, Mapping[str, Found]] = {}  # of holders that the script has let go of
        self._numbers: collections.Counter[str] = collections.Counter()
        self._is_forgotten = desk is None

    def new_name(self, kind: str) -> str:
        """For something that all ranks make in the same order."""
        self._numbers[kind] += 1
        return f"{kind} {self._numbers[kind]}"

    # Counting

    def mark(self, topic: str) -> int:
        return self._marks.get(topic, 0)

    def finished(self, topic: str) -> int:
        """How many changes have ended."""
        return self.mark(topic) // 4

    def advance(self, topic: str, phase: ChangePhase) -> None:
        """Go on with the next change. ``STEADY`` takes back one that has not begun."""
        with changed:
            mark = self.mark(topic)
            finished = (mark + 1) // 4  # a backward that raised has never ended its change
            self._marks[topic] = 4 * finished + phase
            changed.notify_all()

    def finish(self, topic: str) -> None:
        with changed:
            mark = (self.mark(topic) // 4 + 1) * 4
            if topic == UPDATES:
                self._marks = {WRITES: self.mark(WRITES)}
                self._events.clear()
                self.offered.clear()
                self.awaits_update = False
            self._marks[topic] = mark
            self.note_work(topic)
            changed.notify_all()

    def note_work(self, topic: str) -> None:
        """Answers about this topic must wait for what the device has been given so far."""
        device = self.device
        if device is not None and device.type == "cuda" and self.desk:
            self._events[topic] = device, torch.cuda.current_stream(device).record_event()

    def stamp(self, place: Place) -> Stamp:
        """It grows with each change that the tensor may have had."""
        marks = map(self.mark, _topics_of(place))
        return [mark if mark % 4 == ChangePhase.CHANGING else mark - mark % 4 for mark in marks]

    # Finding tensors

    def find(self, place: Place) -> Found | None:
        holder = self.holders.get(place.holder)
        return holder.find(place.detail) if holder is not None else self._left.get(place.holder, {}).get(place.detail)

    def copy_for_others(self, place: Place, stamp: Stamp) -> Found:
        """This rank's part on the host, if it is from the same moment as the asker's."""
        self.note_read()
        own = self.stamp(place)
        if own > stamp:
            raise UsageError("has changed or dropped its part since")
        if own < stamp:
            raise NotYet
        events = [self._events[topic] for topic in _topics_of(place) if topic in self._events]
        with _beside_the_main_stream(events):
            if (holder := self.holders.get(place.holder)) is not None:
                holder.settle()
            found = self.find(place)
            if found is None:
                raise NotYet
            return pytree.tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), found[0]), found[1]

    def note_read(self) -> None:
        self.is_read = True
        self.is_read_before_updates |= self.awaits_update

    def leave(self, holder: str, tensors: Mapping[str, Found]) -> None:
        """The script has let go of these. Another rank may still save its own, as when ``main`` has returned here."""
        if not self._is_forgotten:
            self._left[holder] = tensors

    def drop_what_is_left(self) -> None:
        self._left.clear()
        self.host_copies.clear()

    def forget(self) -> None:
        self._is_forgotten = True
        self._left.clear()


def _topics_of(place: Place) -> tuple[str, ...]:
    return (UPDATES, GRADIENTS, place.topic) if place.detail == GRAD else (UPDATES, place.topic)


def _beside_the_main_stream(events: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """The main stream may wait in NCCL for the asker."""
    if not events:
        return contextlib.nullcontext()
    stream = _side_stream(events[0][0])
    for _, event in events:
        stream.wait_event(event)
    return torch.cuda.stream(stream)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


_histories: dict[str, History] = {}
_models: weakref.WeakKeyDictionary[Desk, int] = weakref.WeakKeyDictionary()


def begin_history(model: object, mesh: Mesh, desk: Desk | None) -> History:
    """For a model that every rank has made, in the same order."""
    drop_what_is_left()
    if desk is None:
        return History("", mesh, None)
    _models[desk] = _models.get(desk, 0) + 1
    history = History(f"{desk.name} model {_models[desk]}", mesh, desk)
    with changed:
        _histories[history.name] = history
        changed.notify_all()
    finalizer = weakref.finalize(model, desk.tell_all_if_last, history.name, forget_model, history.name)
    finalizer.atexit = False
    return history


def history_named(name: str) -> History:
    if name not in _histories:
        raise NotYet
    return _histories[name]


def drop_what_is_left() -> None:
    """Training goes on, and needs the memory."""
    for history in list(_histories.values()):
        history.drop_what_is_left()


@answers
def forget_model(name: str) -> None:
    _histories.pop(name).forget()
