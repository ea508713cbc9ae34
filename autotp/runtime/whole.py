"""``autotp.whole``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from autotp.core.errors import UsageError

from .access import settled_state
from .context import context_of
from .outside import scope
from .outside.shard import resume_watching


@contextlib.contextmanager
def whole(model: nn.Module, *others: nn.Module) -> Iterator[None]:
    """Inside this, parameters, gradients and optimizer state behave as on one device. Every rank must run the block.

    They have their whole shapes, take any op, can be written in place and are differentiable. Each rank still holds
    only its shards: an op that needs more gathers its own operands. For a model that is not parallel it does nothing.
    """
    modules: list[nn.Module] = []
    for each in (model, *others):
        if not isinstance(each, nn.Module):
            raise UsageError(f"autotp.whole takes models, not {type(each).__name__}")
        modules += [each] if context_of(each) else each.modules()
    contexts = list(filter(None, dict.fromkeys(map(context_of, modules))))
    for context in contexts:
        for optimizer in context.optimizers:
            settled_state(optimizer)
    resume_watching()
    with scope.entered(*contexts):
        yield
