"""Tell a collective call that some ranks never make from one that they are slow to reach."""

from __future__ import annotations

import os
import time
import weakref
from typing import Any

import torch.distributed as dist

from autotp.passes.torch_internals import default_store

from .errors import UsageError

_LONG = 1800.0  # seconds for which most ranks wait for a few
_meetings: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def patience() -> float:
    return float(os.environ.get("AUTOTP_TIMEOUT", "40"))


def meet(call: str, rank: int, size: int) -> None:
    """Wait until every rank has come to this call. It goes through the store, so it can give up."""
    if dist.get_backend() == "fake":
        return
    store = default_store()
    number = _meetings.get(dist.group.WORLD, 0)
    arrivals, all_arrived = f"autotp/{number}/{call}", f"autotp/{number}/met"
    start = time.monotonic()
    if store.add(arrivals, 1) == size:
        store.set(all_arrived, call)
        if number > 0:  # everyone has left the meeting before
            _forget(store, number - 1)
    while not store.check([all_arrived]):
        waited = time.monotonic() - start
        if waited > patience():
            present = store.add(arrivals, 0)
            if present <= size / 2 or waited > _LONG:
                store.add(arrivals, -1)
                raise UsageError(
                    f"{call} is collective, and after {waited:.0f} s only {present} of {size} ranks have called it, "
                    f"among them rank {rank}. Call it on every rank; if the others are just slow, raise AUTOTP_TIMEOUT"
                )
        time.sleep(min(waited / 4 + 5e-5, 0.1))
    _meetings[dist.group.WORLD] = number + 1


def _forget(store: Any, number: int) -> None:
    call = store.get(f"autotp/{number}/met").decode()
    store.delete_key(f"autotp/{number}/{call}")
    store.delete_key(f"autotp/{number}/met")
