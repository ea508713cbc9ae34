"""Make a costly check once for each shape of a step."""

from __future__ import annotations

from collections.abc import Callable, Hashable

_MOST = 1024


class Seen:
    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    def once(self, shape: Hashable, check: Callable[[], None]) -> None:
        """``check`` raises if it fails, and is then made again the next time."""
        if shape not in self._passed:
            check()
            if len(self._passed) >= _MOST:
                self._passed.clear()
            self._passed.add(shape)
