"""The one place that uses private names of trl.

On a GPU, trl's ``selective_log_softmax`` hands the logits to a Triton kernel of its own, which needs them made.
Versions without that kernel use only torch's ops, which the fused loss follows. So a missing name is no error here.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from autotp.core import patches

from .promises import Blank, stand_in

_UTILS = "trl.trainer.utils"
_KERNEL = "_fused_logprob_entropy"
_SUPPORTS = "_supports_trl_loss_kernel"  # whether the kernel can take some logits
_CALLER_WITHOUT_ENTROPY = "selective_log_softmax"  # it drops the kernel's second result


def go_before(logits_class: Any) -> None:
    """If trl has that kernel, answer in its place where the logits are not made and no entropy is wanted."""
    utils = sys.modules.get(_UTILS)
    kernel = getattr(utils, _KERNEL, None)
    if kernel is None or kernel.__module__ == __name__ or not hasattr(utils, _SUPPORTS):
        return
    supports = getattr(utils, _SUPPORTS)

    def is_unmade(logits: Tensor) -> bool:
        return isinstance(logits, logits_class) and logits.can_be_fused

    def supports_without_reading(logits: Any, *args: Any, **kwargs: Any) -> bool:
        if is_unmade(logits):  # trl asks for the strides, which would make them
            logits = stand_in(Blank, logits.like, logits.device)
        return supports(logits, *args, **kwargs)

    def kernel_or_fused(logits: Any, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None) -> Any:
        caller = sys._getframe(1).f_code.co_name
        if is_unmade(logits) and caller == _CALLER_WITHOUT_ENTROPY:
            return _log_probabilities(logits, index, temperature, row_mask), None
        if isinstance(logits, logits_class):
            logits = logits.read()
        return kernel(logits, index, temperature=temperature, row_mask=row_mask)

    patches.replace(f"{_UTILS}.{_SUPPORTS}", supports_without_reading)
    patches.replace(f"{_UTILS}.{_KERNEL}", kernel_or_fused)


def _log_probabilities(logits: Tensor, index: Tensor, temperature: float, row_mask: Tensor | None) -> Tensor:
    """Each target's log-probability, as the kernel gives it: in float32, with zeros for masked rows."""
    masked = torch.zeros_like(index, dtype=torch.bool) if row_mask is None else row_mask == 0
    targets = index.long().masked_fill(masked, 0)
    log_softmax = (logits.float() / temperature).log_softmax(-1)
    return log_softmax.gather(-1, targets[..., None])[..., 0].masked_fill(masked, 0)
