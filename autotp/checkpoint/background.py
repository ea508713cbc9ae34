"""Saves that are written while training goes on. If one fails and the script never asks, the process fails."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from autotp.core.ranks import python_internals

_writer = ThreadPoolExecutor(1)  # Python waits for it before it exits
_saves: list[_Save] = []


class _Save(Future[None]):
    is_heard = False  # whether its outcome has reached the script

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_heard = True
        return error


def start(write: Callable[[], None]) -> Future[None]:
    def work() -> None:
        try:
            write()
        except BaseException as error:
            print(f"autotp: a save in the background failed: {error}", file=sys.stderr, flush=True)
            save.set_exception(error)
        else:
            save.set_result(None)

    _watch_the_exit()
    save = _Save()
    save.set_running_or_notify_cancel()
    _saves.append(save)
    _writer.submit(work)
    return save


def wait_for_all() -> None:
    """Wait for the saves that are under way, and raise the error of one that failed."""
    while _saves:
        _saves.pop().result()


@functools.cache
def _watch_the_exit() -> None:
    python_internals.fail_at_exit_if(lambda: any(not save.is_heard and save.exception() for save in _saves))
