"""Keep trl's own kernel from making postponed logits.

On a GPU, trl's ``selective_log_softmax`` hands the logits to a Triton kernel of its own, which needs them made.
Without Triton it uses only torch's ops, which the fused loss follows.
"""

from __future__ import annotations

import contextvars
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from autotp.core import patches
from autotp.core.rebinding import rebind
from autotp.runtime.tensors.blank import Blank, stand_in

_UTILS = "trl.trainer.utils"
_wants_entropy = contextvars.ContextVar("wants_entropy", default=True)
_IGNORED = -100
_HAS_TRITON = importlib.util.find_spec("triton") is not None
Function = Callable[..., Any]


def go_before(logits_class: Any) -> None:
    """If trl has that kernel, answer in its place where the logits are not made and no entropy is wanted."""
    if not _HAS_TRITON or _UTILS not in sys.modules:
        return
    fused, made = functools.partial(_fused_if_unmade, logits_class), functools.partial(_on_made_logits, logits_class)
    if patches.wrap(f"{_UTILS}._fused_logprob_entropy", fused, if_changed=made):
        patches.wrap(f"{_UTILS}._supports_trl_loss_kernel", functools.partial(_without_reading, logits_class))
        patches.wrap(f"{_UTILS}.selective_log_softmax", functools.partial(_without_entropy, logits_class))


def _without_entropy(logits_class: Any, stock: Function) -> Function:
    """``selective_log_softmax`` drops the kernel's second result. Trainers have imported it by name."""

    @functools.wraps(stock)
    def selective_log_softmax(logits: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(logits, logits_class):
            return stock(logits, *args, **kwargs)
        token = _wants_entropy.set(False)
        try:
            return stock(logits, *args, **kwargs)
        finally:
            _wants_entropy.reset(token)

    rebind([(stock, selective_log_softmax)])
    return selective_log_softmax


def _is_unmade(logits_class: Any, logits: Tensor) -> bool:
    return isinstance(logits, logits_class) and logits.can_be_fused


def _without_reading(logits_class: Any, supports: Function) -> Function:
    """To learn whether its kernel can take some logits, trl asks for their strides, which would make them."""

    @functools.wraps(supports)
    def supports_unmade(logits: Any, *args: Any, **kwargs: Any) -> bool:
        if _is_unmade(logits_class, logits):
            logits = stand_in(Blank, logits.like, logits.device)
        return supports(logits, *args, **kwargs)

    return supports_unmade


def _on_made_logits(logits_class: Any, kernel: Function) -> Function:
    @functools.wraps(kernel)
    def on_made_logits(*args: Any, **kwargs: Any) -> Any:
        return kernel(*(value.read() if isinstance(value, logits_class) else value for value in args), **kwargs)

    return on_made_logits


def _fused_if_unmade(logits_class: Any, kernel: Function) -> Function:
    on_made_logits = _on_made_logits(logits_class, kernel)

    @functools.wraps(kernel)
    def kernel_or_fused(logits: Any, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None) -> Any:
        if _is_unmade(logits_class, logits) and not _wants_entropy.get():
            return _log_probabilities(logits, index, temperature, row_mask), None
        return on_made_logits(logits, index, temperature=temperature, row_mask=row_mask)

    return kernel_or_fused


def _log_probabilities(logits: Tensor, index: Tensor, temperature: float, row_mask: Tensor | None) -> Tensor:
    """Each target's log-probability, as the kernel gives it: in float32, with zeros for masked rows."""
    targets = index.long() if row_mask is None else index.long().masked_fill(row_mask == 0, _IGNORED)
    scaled = (logits.float() / temperature).reshape(-1, logits.shape[-1])
    return -F.cross_entropy(scaled, targets.reshape(-1), ignore_index=_IGNORED, reduction="none").view(index.shape)
