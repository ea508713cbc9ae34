"""End a job in which every rank waits in a collective that will never finish, and say where each one waits.

A rank that is busy, or that waits for anything else, is never taken for stuck. Nothing is sent while ranks make
progress, and the training thread does none of the work.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import re
import sys
import sysconfig
import threading
import time
import traceback
from types import FrameType

import torch
import torch.distributed as dist

from autotp.passes.torch_internals import default_store

from .meeting import patience

_OURS = os.path.dirname(os.path.dirname(__file__))
_COLLECTIVE_CODE = (os.path.dirname(dist.__file__), *(os.path.join(_OURS, x) for x in ("core/agreement.py", "zero")))
_LIBRARIES = (_OURS, os.path.dirname(torch.__file__), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
_IDLE = 0.1  # of a core. A long transfer keeps the process busier than this
_TICK = 1.0  # seconds


@functools.cache
def start() -> None:
    threading.Thread(target=_watch, args=(threading.get_ident(),), name="autotp watchdog", daemon=True).start()


def _wait_of(thread: int) -> tuple[int, str] | None:
    """Which call the thread is in and the user's line that led to it, if it waits for a collective."""
    top = sys._current_frames().get(thread)
    stack = list(traceback.walk_stack(top)) if top else []
    if not any(_is_wait(*entry) for entry in stack[:2]):
        return None
    frame, line = next(((f, n) for f, n in stack if not f.f_code.co_filename.startswith(_LIBRARIES)), stack[-1])
    path = frame.f_code.co_filename
    return id(top), f"{path}:{line} (`{linecache.getline(path, line).strip()}`)"


def _is_wait(frame: FrameType, line: int) -> bool:
    path = frame.f_code.co_filename
    pattern = r"wait_tensor|\.wait\(" if path.startswith(_COLLECTIVE_CODE) else "wait_tensor"
    return bool(line and re.search(pattern, linecache.getline(path, line)))


def _watch(thread: int) -> None:
    last, since, worked, posted = None, 0.0, 0.0, False
    while True:
        time.sleep(_TICK)
        now, busy = time.monotonic(), time.process_time() - worked > _IDLE * _TICK
        wait = None if busy else _wait_of(thread)  # to walk the frames of a thread that runs can crash the process
        since, last, worked = now if wait is None or wait != last else since, wait, time.process_time()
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
