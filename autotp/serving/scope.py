"""Whether every rank is known to run the present code, so that it may use collectives."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class _Thread(threading.local):
    is_together = False


_thread = _Thread()


@contextlib.contextmanager
def together(is_together: bool = True) -> Iterator[None]:
    outer, _thread.is_together = _thread.is_together, is_together
    try:
        yield
    finally:
        _thread.is_together = outer


def is_together() -> bool:
    return _thread.is_together
