"""What autotp needs of the interpreter, where Python has no public way or its versions differ."""

from __future__ import annotations

import ctypes
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from typing import Any


def error_in_flight(thread: int) -> BaseException | None:
    """The error for which a thread runs an ``except`` or a ``finally`` block."""
    error: Any = sys._current_exceptions().get(thread)
    return error[1] if isinstance(error, tuple) else error  # a tuple before Python 3.12


def fail_at_exit_if(has_failed: Callable[[], bool]) -> None:
    """Have the process end with status 1, which no exit handler of Python's can ask for.

    multiprocessing's handlers also run in a forked process, where those of ``atexit`` do not.
    """

    def check() -> None:
        if not has_failed():
            return
        if multiprocessing.parent_process():
            sys.stdout.flush()
            os._exit(1)
        libc = ctypes.CDLL(None)  # its handlers run once Python has closed the script's files
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)

    multiprocessing.util.Finalize(None, check, exitpriority=0)
