"""The long forms of ``zero=``, ``dtype=`` and ``offload=``."""

from __future__ import annotations

import os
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


@dataclass(frozen=True)
class Offload:
    """What lives off the device, and where: ``"cpu"`` or ``"nvme"``."""

    optimizer: str = "cpu"  # masters, their gradients and optimizer state
    parameters: str | None = None  # at stage 3, the shards that are gathered
    nvme_path: str | os.PathLike[str] | None = None  # an existing folder
    pin_memory: bool = True
    sub_group_size: int = 2**22  # the most elements in a bucket
    buffer_count: int = 4  # buckets under way

    def __post_init__(self) -> None:
        for where in (self.optimizer, "cpu" if self.parameters is None else self.parameters):
            if where not in ("cpu", "nvme"):
                raise UsageError(f'offload must be to "cpu" or "nvme", not {where!r}')
            if where == "nvme" and self.nvme_path is None:
                raise UsageError("offload to nvme needs nvme_path, a folder for its files")
        for name in ("sub_group_size", "buffer_count"):
            require_count(name, getattr(self, name))


def require_count(name: str, count: object) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, not {count!r}")
