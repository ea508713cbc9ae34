"""On a GPU, trl's ``selective_log_softmax`` hands the logits to a Triton kernel of its own, which needs them made."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from autotp.core import patches

from .promises import Blank, stand_in


def go_before(logits_class: Any) -> None:
    """If trl has that kernel, answer in its place where the logits are not made and no entropy is wanted."""
    utils: Any = sys.modules.get("trl.trainer.utils")
    kernel = getattr(utils, "_fused_logprob_entropy", None)
    if kernel is None or kernel.__module__ == __name__ or not hasattr(utils, "_supports_trl_loss_kernel"):
        return
    supports = utils._supports_trl_loss_kernel

    def is_unmade(logits: Tensor) -> bool:
        return isinstance(logits, logits_class) and logits.can_be_fused

    def supports_without_reading(logits: Any, *args: Any, **kwargs: Any) -> bool:
        """It asks for the strides, which only made logits have."""
        return supports(stand_in(Blank, logits.like, logits.device) if is_unmade(logits) else logits, *args, **kwargs)

    def kernel_or_fused(logits: Any, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None) -> Any:
        if is_unmade(logits) and sys._getframe(1).f_code.co_name == "selective_log_softmax":  # it drops the entropy
            return _log_probabilities(logits, index, temperature, row_mask), None
        logits = logits.read() if isinstance(logits, logits_class) else logits
        return kernel(logits, index, temperature=temperature, row_mask=row_mask)

    patches.replace("trl.trainer.utils._supports_trl_loss_kernel", supports_without_reading)
    patches.replace("trl.trainer.utils._fused_logprob_entropy", kernel_or_fused)


def _log_probabilities(logits: Tensor, index: Tensor, temperature: float, row_mask: Tensor | None) -> Tensor:
    """In float32, with zeros for masked rows, as the kernel gives them."""
    masked = torch.zeros_like(index, dtype=torch.bool) if row_mask is None else row_mask == 0
    targets = index.long().masked_fill(masked, 0)[..., None]
    return (logits.float() / temperature).log_softmax(-1).gather(-1, targets)[..., 0].masked_fill(masked, 0)
