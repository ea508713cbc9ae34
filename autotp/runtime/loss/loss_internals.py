"""The private parts of torch that the fused loss uses."""

from __future__ import annotations

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_any_step

__all__ = ["before_any_step", "in_custom_function", "keeps_graph"]

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def in_custom_function() -> bool:
    """Whether a custom autograd function's forward is running. Unlike ``no_grad``, it turns off forward mode too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
