"""FlexAttention in the planner's trace."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Function


def stand_in(query: Tensor, key: Tensor, value: Tensor, score_mod: Function, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Plain attention, which is split as FlexAttention is, and which uses the tensors that ``score_mod`` captures."""
    index = torch.zeros((), dtype=torch.int, device=query.device)
    score = score_mod(torch.zeros((), dtype=query.dtype, device=query.device), index, index, index, index)
    output = F.scaled_dot_product_attention(query + score.to(query.dtype), key, value, enable_gqa=True)
    statistics = output.sum(-1, dtype=torch.float32)
    return output, statistics, statistics
