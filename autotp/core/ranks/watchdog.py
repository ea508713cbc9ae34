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
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch.distributed as dist

from autotp.passes.torch_internals import own_store

from . import ending
from .board import (
    AT_MEETING,
    HAS_ENDED,
    HAS_FAILED,
    TICK,
    Board,
    Note,
    name_ranks,
    patience,
    short_patience,
    silence,
    summary,
)
from .python_internals import error_in_flight
from .waits import Waits


class _Watchdog:
    def __init__(self) -> None:
        self.board: Board | None = None
        self.world: Any = None  # a weak reference to the process group whose store that is
        self.declared: tuple[str, float] | None = None  # a wait that the training thread has announced, and since when
        self._waits = Waits(threading.get_ident())
        self._waited = 0.0  # seconds of the present wait
        self._is_hurried = False
        self._note: Note | None = None
        self._posted: Note | None = None
        self._unshown: BaseException | None = None  # an error that is held up on its way out of the script
        self._answered_at = time.monotonic()  # by the store
        self._neighbour = (0, 0.0)  # the pulse of the next rank, and when that changed
        self._busy = {"watch": threading.Lock(), "talk": threading.Lock()}
        for name, work in (("watch", self._watch), ("talk", self._talk)):
            threading.Thread(target=self._repeat, args=(name, work), name=f"autotp {name}", daemon=True).start()
        atexit.register(self._end)
        ending.limit_shutdown()

    def follow(self, board: Board) -> None:
        self._note = self._posted = None
        self._is_hurried = False
        self.board, self._answered_at = board, time.monotonic()

    def _repeat(self, name: str, work: Any) -> None:
        while True:
            time.sleep(TICK)
            with self._busy[name]:
                work()

    def _end(self) -> None:
        """Stop both threads. One that was inside torch while Python shuts down would abort the process."""
        if all(lock.acquire(timeout=TICK) for lock in self._busy.values()) and self.board:
            with contextlib.suppress(RuntimeError):  # the store has gone first
                self.board.post(Note(ending.last_words(ending.uncaught_error()), {}))

    def _watch(self) -> None:
        if self.world is None or self.world() is None or self.world() is not dist.group.WORLD:
            self._waited, self._note = 0.0, Note(HAS_ENDED, {})
            return
        self._waited, text = self._look(self._waits.sample())
        self._note = Note(text, {each.identity: each.ranks for each in self._waits.collectives()}) if text else None
        if text and min(self._waited, time.monotonic() - self._answered_at) > silence():
            _fail(f"the host of the process group's store, most often the first, is lost. This rank {text}")

    def _look(self, waited: float) -> tuple[float, str | None]:
        """For how long this rank has waited for the others, and what it has to tell them."""
        self._unshown = error_in_flight(self._waits.thread) if self._waits.is_closing_groups() else None
        if self._waits.is_closing_groups() or not threading.main_thread().is_alive():
            return 0.0, ending.last_words(self._unshown or ending.uncaught_error())
        if declared := self.declared:
            waited = time.monotonic() - declared[1]
        if waited <= (short_patience() if self._is_hurried else patience()):
            return waited, None
        return waited, declared[0] if declared else self._waits.describe()

    def _talk(self) -> None:
        board, note = self.board, self._note
        if board is None:
            return
        has_ended = note is not None and note.text.startswith(HAS_ENDED)
        try:
            board.beat()
            self._answered_at = time.monotonic()
            self._is_hurried = self._waited > short_patience() / 2 and board.is_hurried()
            if note != self._posted:
                board.post(note)
                self._posted = note
            verdict = board.verdict() if has_ended else self._judge(board) if self._waited else None
        except RuntimeError:  # the store has gone
            if self.board is board:
                self.board = None
            return
        if verdict:
            if self._unshown:
                traceback.print_exception(self._unshown)
            _fail(verdict, is_to_blame=has_ended)
        if not self._waited:
            self._neighbour = (0, 0.0)

    def _judge(self, board: Board) -> str | None:
        verdict = board.verdict()
        if verdict is None and (verdict := self._lost_ranks(board) or self._deadlock(board)):
            board.give_verdict(verdict)
        return verdict

    def _deadlock(self, board: Board) -> str | None:
        note = self._note
        if note is None or note.text.startswith(AT_MEETING):
            return None
        texts = board.standstill()
        if texts is None or self._note != note or any(text.startswith(AT_MEETING) for text in texts):
            return None
        if failed := [rank for rank, text in enumerate(texts) if text.startswith(HAS_FAILED)]:
            return f"{name_ranks(failed)} failed, and the others wait for it.{summary(texts)}"
        return (
            f"all ranks have waited for {self._waited:.0f} s in collective calls that the others do not make. "
            "Forward, backward, reading logits, clipping and the optimizer's step must run on every rank."
            + summary(texts)
        )

    def _lost_ranks(self, board: Board) -> str | None:
        """Each waiting rank listens to the next one alone, until that falls silent."""
        neighbour, now = (board.rank + 1) % board.size, time.monotonic()
        pulse = board.pulse(neighbour)
        if pulse != self._neighbour[0]:
            self._neighbour = pulse, now
        if not pulse or now - self._neighbour[1] < silence() or (board.text_of(neighbour) or "").startswith(HAS_ENDED):
            return None
        before = [board.pulse(rank) for rank in range(board.size)]
        time.sleep(6 * TICK)
        lost = [rank for rank, count in enumerate(before) if count == board.pulse(rank) and rank != board.rank]
        if neighbour not in lost:
            return None
        notes = [None if rank in lost else board.text_of(rank) for rank in range(board.size)]
        return (
            f"{name_ranks(lost)} gave no sign of life for {silence():.0f} s: its host is lost, or it was stopped. "
            f"If it only held Python's lock for that long, raise AUTOTP_TIMEOUT.{summary(notes)}"
        )


def _fail(message: str, is_to_blame: bool = False) -> NoReturn:
    """A launcher reports the rank that ends first. The others stay until all have seen the message."""
    print(f"autotp: error: {message}", file=sys.stderr, flush=True)
    time.sleep((2 if is_to_blame else 6) * TICK)
    os._exit(1)


_watchdog = functools.cache(_Watchdog)


def start() -> None:
    """Watch the calling thread, in the present process group."""
    if dist.get_world_size() == 1:
        return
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
