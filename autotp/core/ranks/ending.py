"""How a rank leaves the job. One that has failed must not wait for the others, since they wait for it."""

from __future__ import annotations

import atexit
import faulthandler
import os
import signal
import sys
import threading
import time
from typing import Any

import torch.distributed as dist

from autotp.core.errors import first_line

from .board import HAS_ENDED, HAS_FAILED, TICK, Board, silence

_FOR_HANDLERS = 30  # seconds that a failed rank has for its remaining exit handlers
_FOR_DESTRUCTORS = 3  # and then for the rest of Python's shutdown
_is_waited_for = threading.Event()


def uncaught_error() -> BaseException | None:
    """The error that has ended the script. Python keeps it when it prints the traceback."""
    return None if threading.main_thread().is_alive() else getattr(sys, "last_value", None)


def last_words(error: BaseException | None) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return HAS_ENDED
    return f"{HAS_FAILED}{type(error).__name__}: {first_line(error)}"


def wait_for_the_others(store: Any, board: Board) -> bool:
    """After the script. Returns whether all ranks have ended, and not that this one has failed or is waited for.

    The status of ``sys.exit`` cannot be seen from here, so a rank that has called it stays too.
    """
    store.set(f"ended/{board.rank}", "")
    if uncaught_error() is not None:
        return False
    board.hurry()
    for rank in range(board.size):
        start = looked_at = changed_at = time.monotonic()
        pulse = -1
        while not store.check([f"ended/{rank}"]):
            now = time.monotonic()
            time.sleep(min((now - start) / 4 + 1e-3, TICK))
            if now - looked_at < TICK:
                continue
            looked_at, earlier, pulse = now, pulse, board.pulse(rank)
            changed_at = changed_at if pulse == earlier else now
            if board.waits_for_the_ended() or now - changed_at > silence():
                _is_waited_for.set()
                return False
    return True


def close_process_group() -> None:
    """At exit. NCCL would wait here for collectives that a failed rank has left unmatched."""
    if dist.is_initialized() and uncaught_error() is None and not _is_waited_for.is_set():
        dist.destroy_process_group()


def limit_shutdown() -> None:
    """See that this rank ends once it has failed, though the destructor of a group waits for its collectives."""
    atexit.register(_Deadline().start)


class _Deadline:
    def start(self) -> None:
        if uncaught_error() is not None:
            _leave_within(_FOR_HANDLERS)

    def __del__(self) -> None:
        """Python lets go of the exit handlers when all of them have run."""
        if uncaught_error() is not None:
            _leave_within(_FOR_DESTRUCTORS)


def _leave_within(seconds: int) -> None:
    """Python's threads stop at shutdown. faulthandler's runs until Python's last steps, and the kernel has the rest."""
    faulthandler.dump_traceback_later(seconds, file=os.open(os.devnull, os.O_WRONLY), exit=True)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds + 1)
