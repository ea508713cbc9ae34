"""Make a costly check once for each shape of a step."""

from __future__ import annotations

from collections.abc import Callable, Hashable

_MOST_SHAPES = 1024


class Seen:
    """Remembers the shapes that have passed. ``functools.cache`` would key on, and keep alive, the graph checked."""

    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    def once(self, shape: Hashable, check: Callable[[], None]) -> None:
        """``check`` raises if it fails, and is then made again the next time."""
        if shape in self._passed:
            return
        check()
        if len(self._passed) >= _MOST_SHAPES:
            self._passed.clear()
        self._passed.add(shape)
