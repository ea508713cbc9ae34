"""The long forms of ``zero=`` and ``dtype=``."""

from __future__ import annotations

from dataclasses import dataclass, fields

import torch

from .errors import UsageError

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Zero:
    """What to shard over dp, and how to move it. Names and meanings are DeepSpeed's; sizes count elements."""

    stage: int = 0
    reduce_bucket_size: float | None = None  # None: a block at a time
    allgather_bucket_size: float | None = None  # None: a block at a time
    prefetch_bucket_size: float | None = None  # None: the next block
    param_persistence_threshold: float = 0
    model_persistence_threshold: float = float("inf")
    max_live_parameters: float = float("inf")
    max_reuse_distance: float = 0
    overlap_comm: bool = True
    ignore_unused_parameters: bool = True

    def __post_init__(self) -> None:
        if type(self.stage) is not int or not 0 <= self.stage <= 3:
            raise UsageError(f"zero must be 0, 1, 2 or 3, not {self.stage!r}")
        for field in fields(self):
            value = getattr(self, field.name)
            if not (value is None and field.default is None) and not (isinstance(value, (int, float)) and value >= 0):
                raise UsageError(f"{field.name} must be a number of at least 0, not {value!r}")


@dataclass(frozen=True)
class Precision:
    """The compute type, the type in which gradients travel, and float16's loss scaling."""

    dtype: torch.dtype | None = None  # None: each parameter's own
    reduce_dtype: torch.dtype | None = None  # None: the gradients' own
    loss_scale: float | None = None  # None: dynamic
    initial_scale: float = 2.0**16
    min_scale: float = 1.0
    growth_interval: int = 1000  # good steps before the scale doubles
    hysteresis: int = 2  # overflows before the scale halves
    consecutive_hysteresis: bool = False  # whether a good step resets that count
    skip_nonfinite: bool = True
    max_skipped_steps: int = 16  # in a row, with no scale left to lower, before the run stops

    def __post_init__(self) -> None:
        for name in ("dtype", "reduce_dtype"):
            if getattr(self, name) not in (None, *_FLOATS):
                raise UsageError(f"{name} must be torch.bfloat16, float16 or float32, not {getattr(self, name)!r}")
        for name in ("loss_scale", "initial_scale", "min_scale", "growth_interval", "hysteresis", "max_skipped_steps"):
            if getattr(self, name) is not None and not 0 < getattr(self, name) < float("inf"):
                raise UsageError(f"{name} must be positive, not {getattr(self, name)!r}")

    @property
    def is_mixed(self) -> bool:
        return self.dtype in (torch.bfloat16, torch.float16)
