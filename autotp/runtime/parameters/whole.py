"""``autotp.whole``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from autotp.core.errors import UsageError
from autotp.serving import memory, scope


@contextlib.contextmanager
def whole(model: nn.Module, *others: nn.Module) -> Iterator[None]:
    """Say that every rank runs this block. Work on whole parameters then uses collectives, and waits for no meeting.

    The results are the same without it. For a model that is not parallel it does nothing.
    """
    for each in (model, *others):
        if not isinstance(each, nn.Module):
            raise UsageError(f"autotp.whole takes models, not {type(each).__name__}")
    with memory.naming_what_stays(), scope.together():
        yield
