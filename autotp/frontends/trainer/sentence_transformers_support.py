"""What sentence-transformers' trainers need beyond transformers' ``Trainer``."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from autotp.core import patches
from autotp.runtime.context import find_context


def install(trainer: type) -> None:
    if any(base.__module__.startswith("sentence_transformers.") for base in trainer.__mro__):
        patches.wrap("sentence_transformers.base.trainer.distributed_evaluation", _on_every_rank)
        patches.wrap("sentence_transformers.base.model_card.BaseModelCardData.to_dict", _without_a_forward)


def _on_every_rank(stock: Callable[..., Any]) -> Callable[..., Any]:
    """It would deal the evaluator's texts to the ranks, which must run the same forwards."""

    @functools.wraps(stock)
    def evaluation(model: Any, *args: Any, **kwargs: Any) -> Any:
        return contextlib.nullcontext(True) if find_context(model) else stock(model, *args, **kwargs)

    return evaluation


def _without_a_forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The rank that saves would encode the model card's example alone. The card then shows no output for it."""

    @functools.wraps(stock)
    def to_dict(card: Any, *args: Any, **kwargs: Any) -> Any:
        if card.model is None or find_context(card.model) is None:
            return stock(card, *args, **kwargs)
        card.run_usage_snippet = lambda: None
        try:
            return stock(card, *args, **kwargs)
        finally:
            del card.run_usage_snippet

    return to_dict
