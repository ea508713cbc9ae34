"""``autotp.strategy``, for Lightning's ``Trainer`` and ``Fabric``. The other files need lightning."""

from __future__ import annotations

from typing import Any

from autotp.core.errors import UsageError
from autotp.core.options import OPTION_NAMES, Options


def strategy(tp: int = 1, **options: Any) -> Any:
    """A Lightning strategy that compiles the model, and to which a tp group is one device.

    Args:
        options: Those of :func:`autotp.compile`; others, such as ``timeout``, go to Lightning's ``DDPStrategy``.
    """
    from .choosing import Undecided  # lightning is optional

    if tp == "auto":
        raise UsageError('data may be prepared before the model, so tp cannot be "auto". autotp plan suggests one')
    ours = {name: options.pop(name) for name in OPTION_NAMES if name in options}
    return Undecided(Options(tp, **ours), options)
