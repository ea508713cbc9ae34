"""Count each change to a model's tensors, and hold it back while another rank may still want to read them.

A step in which nothing was read waits for nobody.
"""

from __future__ import annotations

import collections
import contextlib
import json
import sys
from collections.abc import Collection, Iterator

from autotp.core.errors import UsageError
from autotp.core.places import users_line

from . import memory as memories
from . import reads, recipes, scope
from .desk import NotYet, Refused, answers, changed
from .history import UPDATES, WRITES, ChangePhase, History, Place, drop_what_is_left, history_named
from .memory import Memory
from .tickets import digest_of

_WRITE_REMEDY = "A write to a parameter, a gradient or optimizer state must be made on every rank"


@contextlib.contextmanager
def changing(history: History, topic: str, waits: bool = False) -> Iterator[None]:
    """Surround an update, or a change to all gradients. With ``waits``, it begins once all ranks have come to it."""
    begin(history, topic, waits)
    try:
        yield
    finally:
        history.finish(topic)


def begin(history: History, topic: str, waits: bool = False) -> None:
    arrive(history, topic, waits)
    history.advance(topic, ChangePhase.CHANGING)


def arrive(history: History, topic: str, waits: bool = False) -> None:
    """A rank may arrive early and often, as in each backward under ``no_sync``. Only the first time counts."""
    if history.desk and history.mark(topic) % 4 != ChangePhase.ARRIVED:
        compare_writes(history)
        _arrive(history, topic, f"a change of the {'weights' if topic == UPDATES else topic}", waits, _all_of(history))


@contextlib.contextmanager
def writing(
    history: History,
    place: Place,
    name: str,
    *,
    must_be_on_all: bool,
    communicates: bool = False,
    operands: Collection[Memory] = (),
) -> Iterator[None]:
    """Surround a script's write to one tensor.

    The ranks wait for each other once in a loop over the parameters. So a write by one rank is refused before it is
    made, and the others do not overwrite what one is still saving.
    """
    topic = WRITES if must_be_on_all else place.topic
    if history.desk:
        is_checked = must_be_on_all and not scope.is_together()
        is_again = place in history.written and place != next(reversed(history.written))
        begins_loop = is_checked and (is_again or not history.written)
        waits = begins_loop or (communicates and not scope.is_together())
        alive = _all_of(history)
        doomed = [each for each in alive if _is_computed_from(each, place)]
        at_risk = alive if begins_loop else doomed  # the others will not wait again in this loop
        _arrive(history, topic, f"a write to {name}", waits, [each for each in at_risk if each not in operands])
        for each in doomed:
            if each in operands:  # so every rank has it
                each.follow(None)
        if is_checked:
            history.written = ({} if begins_loop else history.written) | {place: None}
            history.last_write = f"a write to {name} at {users_line(sys._getframe())}"
    for counted in {topic, place.topic}:
        history.advance(counted, ChangePhase.CHANGING)
    try:
        with scope.together(scope.is_together() or communicates):
            yield
    finally:
        history.finish(place.topic)
        if must_be_on_all:
            history.finish(WRITES)


@contextlib.contextmanager
def counting(history: History, place: Place) -> Iterator[None]:
    """Surround a write that waits for no other rank. What was computed from the old values loses its recipe."""
    for memory in _all_of(history):
        if _is_computed_from(memory, place):
            memory.follow(None)
    history.advance(place.topic, ChangePhase.CHANGING)
    try:
        yield
    finally:
        history.finish(place.topic)


def before_forward(history: History) -> None:
    drop_what_is_left()
    compare_writes(history)


def compare_writes(history: History) -> None:
    """Raise on a rank that has written more than the others. Only the first write of a loop was checked."""
    if history.written:
        history.written = {}
        try:
            _wait_for_others(history, WRITES, history.mark(WRITES), "the end of its writes")
        except Refused as refusal:
            raise UsageError(
                f"rank {history.mesh.rank} has made {history.last_write}, but {refusal}. {_WRITE_REMEDY}"
            ) from None


def wait_for_others(history: History, topic: str) -> None:
    """Count a point that all ranks pass, and wait there for the others. They need not wait themselves."""
    history.finish(topic)
    if history.desk:
        _wait_for_others(history, topic, history.mark(topic), f"the end of its {topic}")


def _arrive(history: History, topic: str, call: str, waits: bool, doomed: list[Memory]) -> None:
    try:
        if doomed:
            _keep_readable(history, topic, call, doomed)
        history.advance(topic, ChangePhase.ARRIVED)
        if waits or doomed or history.is_read:
            _wait_for_others(history, topic, history.mark(topic), call)
            history.is_read = False
    except Refused as refusal:
        history.advance(topic, ChangePhase.STEADY)
        line = users_line(sys._getframe())
        raise UsageError(
            f"rank {history.mesh.rank} has come to {call} at {line}, but {refusal}. {_WRITE_REMEDY}"
        ) from None


def _wait_for_others(history: History, topic: str, mark: int, call: str) -> None:
    assert history.desk is not None
    history.desk.ask_all(call, has_come, json.dumps(_moment(history, topic, mark)), len)


def _moment(history: History, topic: str, mark: int) -> tuple[str, str, list[int]]:
    """The count of writes does not start anew, so a rank cannot get past it by updating."""
    return history.name, topic, [0 if topic in (WRITES, UPDATES) else history.mark(UPDATES) // 4, mark]


@answers
def has_come(request: str) -> None:
    model, topic, marks = json.loads(request)[:3]
    history = history_named(model)
    if _moment(history, topic, history.mark(topic))[2] < marks:
        raise NotYet


# Tensors that the script has computed, whose recipes end with the change


def _all_of(history: History) -> list[Memory]:
    found = []
    for memory in list(memories.computed):
        if any(place.model == history.name for place in _places_of(memory)):
            found.append(memory)
    return found


def _places_of(memory: Memory) -> list[Place]:
    return recipes.places_in(memory.recipe() or {})


def _is_computed_from(memory: Memory, written: Place) -> bool:
    return any((place.model, place.topic) == (written.model, written.topic) for place in _places_of(memory))


def _keep_readable(history: History, topic: str, call: str, doomed: list[Memory]) -> None:
    """Those that all ranks have, such as a moving average, get a name. A rank fetches the others while it still can."""
    assert history.desk is not None
    digests = [digest_of(recipes.to_json(memory.recipe())) for memory in doomed]
    earlier, own = history.offered.copy(), collections.Counter(digests)
    with changed:
        history.offered.update(own)
        history.advance(topic, ChangePhase.OFFERED)
    request = json.dumps([*_moment(history, topic, history.mark(topic)), list(own)])
    are_shared = history.desk.ask_all(call, offers, request, _are_equal)
    shared = {digest for digest, is_shared in zip(own, are_shared, strict=True) if is_shared}
    for memory, digest in zip(doomed, digests, strict=True):
        earlier[digest] += 1
        if digest in shared:
            memory.name(Place(memory.history.name, f"{digest} {earlier[digest]}"))
            continue
        try:
            memory.become_own(reads.fetch(memory, memory.recipe() or {}))
        except UsageError:
            memory.follow(None)
            memory.loss = (
                f"this tensor was computed from {memory.layout.name} on some ranks only, and the others have since "
                "changed their parts"
            )


def _are_equal(counts_by_rank: list[list[int]]) -> list[bool]:
    return [len(set(counts)) == 1 for counts in zip(*counts_by_rank, strict=True)]


@answers
def offers(request: str) -> list[int]:
    has_come(request)
    model, _, _, digests = json.loads(request)
    history = history_named(model)
    history.is_read = True  # the asker may fetch next
    return [history.offered[digest] for digest in digests]
