"""Find out by trial whether a model keeps the documents of a row apart when their positions restart."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from autotp.core.mesh import everyone
from autotp.frontends.deepspeed.engine import Engine
from autotp.runtime.context import require_context

_TOKENS = 6  # of each document


@torch.no_grad()
def keeps_documents_apart(engine: Engine) -> bool:
    """Every rank must call this.

    Two rows swap their first documents. That leaves each expert the same tokens, so if the model keeps documents
    apart, not even the rounding of the second documents' logits changes.
    """
    model: Any = engine.module
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if "position_ids" not in inspect.signature(base.forward).parameters:
        return False
    vocabulary = base.config.get_text_config().vocab_size
    drawn = torch.randint(vocabulary // 4, vocabulary // 2, (2, 2, _TOKENS), generator=torch.Generator().manual_seed(0))
    first, second = drawn.to(engine.device)
    positions = torch.arange(_TOKENS, device=engine.device).repeat(2, 2)

    def logits(*documents: Tensor, **inputs: Tensor) -> Tensor:
        return engine(input_ids=torch.cat(documents, 1), use_cache=False, **inputs).logits[:, -_TOKENS:].float()

    context = require_context(engine)
    was_compiled, context.compiled = context.compiled, False
    engine.eval()
    try:
        packed, again, swapped = (
            logits(each, second, position_ids=positions) for each in (first, first, first.flip(0))
        )
        alone = logits(second)
    finally:
        engine.train()
        context.compiled = was_compiled
    spread, noise = alone.std(), (packed - again).abs().max()
    is_apart = (packed - swapped).abs().max() <= 4 * noise + 1e-5 * spread
    is_as_alone = (packed - alone).abs().median() <= (0.1 if context.options.precision.dtype else 1e-3) * spread
    return everyone().first_text("" if is_apart and is_as_alone else "mixes them") is None
