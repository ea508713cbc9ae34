"""The arithmetic of float8's scales. It is that of torchao's recipes ``tensorwise`` and ``rowwise``."""

from __future__ import annotations

import torch
from torch import Tensor

PRECISE = torch.float8_e4m3fn
WIDE = torch.float8_e5m2  # for gradients that have one scale for the whole tensor
ALIGNMENT = 16  # the kernels take sizes that are multiples of this
_LEAST_PEAK = 1e-12  # so that zeros have a finite scale


def scale_for(peak: Tensor, dtype: torch.dtype, power_of_two: bool) -> Tensor:
    """The factor that takes the magnitude ``peak`` to the largest number of ``dtype``, or to at least half of it."""
    wide = peak.double().clamp(min=_LEAST_PEAK)  # in float32, generated kernels would divide to other last bits
    scale = (torch.finfo(dtype).max / wide).float()
    return scale.log2().floor().exp2() if power_of_two else scale


def to_float8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (x.float() * scale).clamp(-limit, limit).to(dtype)
