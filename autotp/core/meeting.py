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
    """It goes through the store, so giving up leaves every process group usable."""
    if dist.get_backend() == "fake":
        return
    store, number = default_store(), _meetings.get(dist.group.WORLD, 0)
    key, start = f"autotp/{number}/{call}", time.monotonic()
    if store.add(key, 1) == size:
        store.set(f"autotp/{number}/met", call)
        if number:  # everyone has left the last meeting
            store.delete_key(f"autotp/{number - 1}/{store.get(f'autotp/{number - 1}/met').decode()}")
            store.delete_key(f"autotp/{number - 1}/met")
    while not store.check([f"autotp/{number}/met"]):
        waited = time.monotonic() - start
        if waited > patience() and ((present := store.add(key, 0)) <= size / 2 or waited > max(patience(), _LONG)):
            store.add(key, -1)
            raise UsageError(
                f"{call} is collective, and after {waited:.0f} s only {present} of {size} ranks have called it, among "
                f"them rank {rank}. Call it on every rank; if the others are just slow, raise AUTOTP_TIMEOUT"
            )
        time.sleep(min(waited / 4 + 5e-5, 0.1))
    _meetings[dist.group.WORLD] = number + 1
