"""``autotp.accelerator``, and the ``Accelerator`` inside ``autotp.trainer``. The other files need accelerate."""

from __future__ import annotations

from typing import Any

from autotp import api
from autotp.core.options import OPTION_NAMES


def accelerator(tp: int = 1, **options: Any) -> Any:
    """An ``accelerate.Accelerator`` whose ``prepare`` compiles models. Ranks that share a batch count as one.

    Args:
        options: Those of :func:`autotp.compile`; others go to ``Accelerator``. Every rank must call this.
    """
    from .for_scripts import with_options  # accelerate is optional

    ours = {name: options.pop(name) for name in OPTION_NAMES if name in options}
    return with_options(api.checked_options(tp=tp, **ours))(**options)
