"""How a rank leaves the job. One that has failed must not wait for the others, since they wait for it."""

from __future__ import annotations

import atexit
import faulthandler
import os
import signal
import sys
import threading

import torch.distributed as dist

from .board import HAS_ENDED, HAS_FAILED
from .errors import first_line

_FOR_HANDLERS = 30  # seconds that a failed rank has for its remaining exit handlers
_FOR_DESTRUCTORS = 3  # and then for the rest of Python's shutdown


def uncaught_error() -> BaseException | None:
    """The error that has ended the script. Python keeps it when it prints the traceback."""
    return None if threading.main_thread().is_alive() else getattr(sys, "last_value", None)


def last_words(error: BaseException | None) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return HAS_ENDED
    return f"{HAS_FAILED}{type(error).__name__}: {first_line(error)}"


def close_process_group() -> None:
    """At exit. NCCL would wait here for collectives that a failed rank has left unmatched."""
    if dist.is_initialized() and uncaught_error() is None:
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
