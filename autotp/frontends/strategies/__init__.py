"""``autotp.strategy``, for Lightning's ``Trainer`` and ``Fabric``."""

from __future__ import annotations

from typing import Any

from autotp.core.options import OPTION_NAMES, Options

from .choosing import Undecided


def strategy(tp: int = 1, **options: Any) -> Any:
    """A Lightning strategy that compiles the model. Ranks that share a batch count as one device.

    Args:
        options: Those of :func:`autotp.compile`; others, such as ``timeout``, go to Lightning's ``DDPStrategy``.
    """
    ours = {name: options.pop(name) for name in OPTION_NAMES if name in options}
    return Undecided(Options(tp, **ours), options)
