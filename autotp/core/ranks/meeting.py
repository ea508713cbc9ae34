"""Tell a collective call that some ranks never make from one that they are slow to reach."""

from __future__ import annotations

import time
import weakref
from typing import Any

import torch.distributed as dist

from autotp.core.errors import UsageError
from autotp.passes.torch_internals import chosen_timeout, default_store

from . import watchdog
from .board import AT_MEETING, Board, patience, summary

_LONG = 1800.0  # seconds, unless the script has chosen a timeout
_meetings: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def meet(call: str, rank: int, size: int) -> None:
    """Wait until every rank has come to this call. It goes through the store, so it can give up.

    A rank that is working is waited for. The error comes once each absent rank waits somewhere else, or has ended.
    """
    if dist.get_backend() == "fake":
        return
    store = default_store()
    number = _meetings.get(dist.group.WORLD, 0)
    arrivals, all_arrived = f"autotp/{number}/{call}", f"autotp/{number}/met"
    if store.add(arrivals, 1) == size:
        store.set(all_arrived, call)
        if number > 0:  # everyone has left the meeting before
            _forget(store, number - 1)
    with watchdog.waiting(AT_MEETING + call):
        waited, why = _wait(Board(store, rank, size), all_arrived)
    if why is not None:
        present = store.add(arrivals, -1) + 1
        raise UsageError(
            f"{call} is collective, and after {waited:.0f} s only {present} of {size} ranks have called it, "
            f"among them rank {rank}. Call it on every rank.{why}"
        )
    _meetings[dist.group.WORLD] = number + 1


def _wait(board: Board, key: str) -> tuple[float, str | None]:
    """The seconds that it waited for the key, and if it gave up, what the ranks do instead."""
    start, given_up = time.monotonic(), None
    while not board.store.check([key]):
        waited = time.monotonic() - start
        if waited > patience():
            count = board.store.add("autotp/given up", 0)  # by another rank, whose note is then gone
            given_up = count if given_up is None else given_up
            if (notes := board.standstill()) or count > given_up:
                if board.store.check([key]):
                    break
                board.store.add("autotp/given up", 1)
                return waited, summary(notes or ())
            timeout = chosen_timeout()
            if waited > (timeout.total_seconds() if timeout else _LONG):
                return waited, " If the others are just slow, pass a longer timeout to init_process_group"
        time.sleep(min(waited / 4 + 5e-5, 0.1 if waited < patience() else 0.5))
    return time.monotonic() - start, None


def _forget(store: Any, number: int) -> None:
    call = store.get(f"autotp/{number}/met").decode()
    store.delete_key(f"autotp/{number}/{call}")
    store.delete_key(f"autotp/{number}/met")
