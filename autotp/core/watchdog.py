"""End a job that hangs or has lost a rank, and say which ranks wait where.

One thread watches the training thread, and another talks to the store, whose host may be the one that is lost. While
ranks make progress, each only sends a pulse. The training thread does none of the work.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch.distributed as dist

from autotp.passes.torch_internals import own_store

from .board import AT_MEETING, HAS_ENDED, TICK, Board, name_ranks, patience, summary
from .waits import Waits

_LEAST_SILENCE = 10.0  # seconds without a pulse, before a rank counts as lost


def _silence() -> float:
    return max(patience(), _LEAST_SILENCE)


class _Watchdog:
    def __init__(self) -> None:
        self.board: Board | None = None
        self.world: Any = None  # a weak reference to the process group whose store that is
        self.declared: tuple[str, float] | None = None  # a wait that the training thread has announced, and since when
        self._waits = Waits(threading.get_ident())
        self._waited = 0.0  # seconds of the present wait
        self._note: str | None = None
        self._posted: str | None = None
        self._answered_at = time.monotonic()  # by the store
        self._neighbour = (0, 0.0)  # the pulse of the next rank, and when that changed
        self._busy = {"watch": threading.Lock(), "talk": threading.Lock()}
        for name, work in (("watch", self._watch), ("talk", self._talk)):
            threading.Thread(target=self._repeat, args=(name, work), name=f"autotp {name}", daemon=True).start()
        atexit.register(self._end)

    def follow(self, board: Board) -> None:
        self.board, self._posted, self._answered_at = board, None, time.monotonic()

    def _repeat(self, name: str, work: Any) -> None:
        while True:
            time.sleep(TICK)
            with self._busy[name]:
                work()

    def _end(self) -> None:
        """Stop both threads. One that was inside torch while Python shuts down would abort the process."""
        if all(lock.acquire(timeout=TICK) for lock in self._busy.values()) and self.board:
            with contextlib.suppress(RuntimeError):  # the store has gone first
                self.board.post(HAS_ENDED)

    def _watch(self) -> None:
        declared = self.declared
        self._waited = time.monotonic() - declared[1] if declared else self._waits.sample()
        if self._waited <= patience():
            self._note = None
        elif declared or self._note is None or self._note.startswith(AT_MEETING):
            self._note = declared[0] if declared else self._waits.describe()
        if self._note and min(self._waited, time.monotonic() - self._answered_at) > _silence():
            _fail(f"the host of the process group's store, most often the first, is lost. This rank {self._note}")

    def _talk(self) -> None:
        board = self.board
        if board is None:
            return
        try:
            board.beat()
            self._answered_at = time.monotonic()
            note = self._note if dist.is_initialized() else HAS_ENDED
            if note != self._posted:
                board.post(note)
                self._posted = note
            verdict = self._judge(board) if self._waited else None
        except RuntimeError:  # the store has gone
            if self.board is board:
                self.board = None
            return
        if verdict:
            _fail(verdict)
        if not self._waited:
            self._neighbour = (0, 0.0)

    def _judge(self, board: Board) -> str | None:
        verdict = board.verdict()
        if verdict is None and (verdict := self._lost_ranks(board) or self._deadlock(board)):
            board.give_verdict(verdict)
        return verdict

    def _deadlock(self, board: Board) -> str | None:
        if self._note is None or self._note.startswith(AT_MEETING):
            return None
        notes = board.settled_notes()
        if notes is None or self._note is None or any(note.startswith(AT_MEETING) for note in notes):
            return None
        return (
            f"all ranks have waited for {patience():.0f} s in collective calls that the others do not make. "
            "Forward, backward, reading logits, clipping and the optimizer's step must run on every rank."
            + summary(notes)
        )

    def _lost_ranks(self, board: Board) -> str | None:
        """Each waiting rank listens to the next one alone, until that falls silent."""
        neighbour, now = (board.rank + 1) % board.size, time.monotonic()
        pulse = board.pulse(neighbour)
        if pulse != self._neighbour[0]:
            self._neighbour = pulse, now
        if not pulse or now - self._neighbour[1] < _silence() or board.note_of(neighbour) == HAS_ENDED:
            return None
        before = [board.pulse(rank) for rank in range(board.size)]
        time.sleep(6 * TICK)
        lost = [rank for rank, count in enumerate(before) if count == board.pulse(rank) and rank != board.rank]
        if neighbour not in lost:
            return None
        notes = [None if rank in lost else board.note_of(rank) for rank in range(board.size)]
        return (
            f"{name_ranks(lost)} gave no sign of life for {_silence():.0f} s: its host is lost, or it was stopped. "
            f"If it only held Python's lock for that long, raise AUTOTP_TIMEOUT.{summary(notes)}"
        )


def _fail(message: str) -> NoReturn:
    print(f"autotp: error: {message}", file=sys.stderr, flush=True)
    time.sleep(4 * TICK)  # the other ranks see it too, before their connections break
    os._exit(1)


_watchdog = functools.cache(_Watchdog)


def start() -> None:
    """Watch the calling thread, in the present process group."""
    watchdog = _watchdog()
    if dist.get_backend() == "fake":
        watchdog.board = None
    elif watchdog.world is None or watchdog.world() is not dist.group.WORLD:
        watchdog.world = weakref.ref(dist.group.WORLD)
        watchdog.follow(Board(own_store(), dist.get_rank(), dist.get_world_size()))


@contextlib.contextmanager
def waiting(note: str) -> Iterator[None]:
    """Announce a wait for other ranks that is not in a collective."""
    watchdog = _watchdog()
    watchdog.declared = note, time.monotonic()
    try:
        yield
    finally:
        watchdog.declared = None
