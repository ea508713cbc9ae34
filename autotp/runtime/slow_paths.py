"""Tell the user, once for each cause, that part of a model runs more slowly than it could."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

from autotp.core.errors import SlowPathWarning


class SlowPaths:
    def __init__(self) -> None:
        self._causes: set[str] = set()

    def warn_once(self, cause: str, message: str) -> None:
        if cause not in self._causes:
            self._causes.add(cause)
            warnings.warn(f"autotp: {message}. The numbers are still right.", SlowPathWarning, stacklevel=2)

    def warn_of_gathers(self, ops: Mapping[str, bool]) -> None:
        """``ops`` says of each op that needed a gather whether it has a rule."""
        for op, has_rule in ops.items():
            why = "cannot run on the pieces it was given" if has_rule else "has no sharding rule"
            self.warn_once(op, f"{op} {why}, so its inputs are gathered from all ranks")
