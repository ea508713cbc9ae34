"""What autotp reads of the interpreter, where that differs between versions of Python."""

from __future__ import annotations

import sys
from typing import Any


def error_in_flight(thread: int) -> BaseException | None:
    """The error for which a thread runs an ``except`` or a ``finally`` block."""
    error: Any = sys._current_exceptions().get(thread)
    return error[1] if isinstance(error, tuple) else error  # a tuple before Python 3.12
