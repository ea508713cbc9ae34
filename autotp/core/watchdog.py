"""End a job in which every rank waits in a collective that will never finish, and say where each one waits.

A rank counts as waiting while it is idle and has a collective that is unfinished. Nothing is sent while ranks make
progress, and the training thread does none of the work.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
import time

import torch.distributed as dist

from autotp.passes.torch_internals import default_store, unfinished_host_collectives

from .meeting import patience
from .places import users_line

_UNRECORDED = (inspect.unwrap(dist.send).__code__, inspect.unwrap(dist.recv).__code__)  # by the flight recorder
_IDLE = 0.1  # of a core. A long transfer keeps the process busier than this
_TICK = 1.0  # seconds


@functools.cache
def start() -> None:
    threading.Thread(target=_watch, args=(threading.get_ident(),), name="autotp watchdog", daemon=True).start()


def _wait_of(thread: int) -> tuple[object, str] | None:
    """If the idle thread waits for other ranks: something that tells this wait from the next, and the user's line."""
    top = sys._current_frames().get(thread)
    if top is None:
        return None
    unfinished = unfinished_host_collectives()
    if not unfinished and top.f_code not in _UNRECORDED:
        return None
    return (id(top), unfinished), users_line(top)


def _watch(thread: int) -> None:
    last, since, worked, posted = None, 0.0, 0.0, False
    while True:
        time.sleep(_TICK)
        now = time.monotonic()
        busy = time.process_time() - worked > _IDLE * _TICK
        wait = None if busy else _wait_of(thread)  # to walk the frames of a thread that runs can crash the process
        if wait is None or wait != last:
            since = now
        last, worked = wait, time.process_time()
        stuck = now - since > patience()
        if stuck or posted:
            with contextlib.suppress(RuntimeError, ValueError):  # the process group has ended
                _report(wait[1] if wait and stuck else None)
            posted = stuck


def _report(place: str | None) -> None:
    store, keys = default_store(), [f"autotp/stuck/{rank}" for rank in range(dist.get_world_size())]
    if place is None:
        store.delete_key(keys[dist.get_rank()])
        return
    store.set(keys[dist.get_rank()], place)
    if not store.check(keys):
        return
    ranks: dict[str, list[str]] = {}
    for rank, key in enumerate(keys):
        ranks.setdefault(store.get(key).decode(), []).append(str(rank))
    places = "".join(f"\n  rank {', '.join(each[:8])} waits at {where}" for where, each in ranks.items())
    print(
        f"autotp: error: all ranks have waited for {patience():.0f} s in collective calls that the others do not make. "
        f"Forward, backward, reading logits, clipping and the optimizer's step must run on every rank.{places}",
        file=sys.stderr,
        flush=True,
    )
    time.sleep(2 * _TICK)  # the other ranks see it too, before their connections break
    os._exit(1)
