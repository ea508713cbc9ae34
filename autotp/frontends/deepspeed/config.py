"""Translate a DeepSpeed config into the arguments of the plain interface."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.options import Offload, Precision, Zero

from . import keys, optimizers
from .reading import Values, block_of, is_auto, load, read
from .schedulers import Warmup

Source = str | os.PathLike[str] | Mapping[str, Any]
_ZERO = "zero_optimization"
_TOTAL_ROWS = "train_batch_size"
_ROWS = "train_micro_batch_size_per_gpu"
_FORWARDS = "gradient_accumulation_steps"
_LARGEST_BUCKET = 2**24  # files say 1e9, which would leave nothing to overlap
_LARGEST_SCALE_POWER = 127  # that float32 holds


class Config:
    """A checked DeepSpeed config. Its ``tp``, ``zero``, ``precision`` and ``offload`` are what ``compile`` takes.

    ``fallback`` gives values, by dotted key, for keys that the file leaves out or sets to ``"auto"``.
    ``given`` has the file's own values, and ``values`` has both.
    """

    def __init__(self, source: Source, fallback: Mapping[str, Any] | None = None) -> None:
        data = dict(load(source))
        if isinstance(data.get(_ZERO), bool):
            data[_ZERO] = {"stage": 1 if data[_ZERO] else 0}
        fallback = dict(fallback or {})
        self.given = read(data, keys.KEYS)
        self._read_params("optimizer", optimizers.keys_for)
        written_schedule = self._read_params("scheduler", lambda kind: keys.SCHEDULER_KEYS[kind])
        if is_auto(written_schedule.get("warmup_max_lr")):
            fallback["scheduler.params.warmup_max_lr"] = None  # the optimizer's rate
        self.values = fallback | self.given
        self.tp = _tp(self.values)
        self.zero = _zero(self.values)
        self.precision = _precision(self.values)
        self.offload = _offload(self.values, self.zero.stage)
        self.clipping: float = self.values.get("gradient_clipping", 1.0)

    def _read_params(self, block: str, keys_for: Callable[[str], Mapping[str, Any]]) -> Mapping[str, Any]:
        """Check a block's ``params``, whose keys depend on its ``type``, and return them as they were written."""
        params = self.given.pop(f"{block}.params", {})
        if f"{block}.type" in self.given:
            self.given |= read(params, keys_for(self.given[f"{block}.type"]), f"{block}.params.")
        elif params != {}:
            raise UsageError(f"{block}.params needs {block}.type")
        return params

    def batch(self, dp: int) -> tuple[int | None, int]:
        """The rows in a rank's forward, if the config says, and the forwards in an update."""
        total = self.given.get(_TOTAL_ROWS)
        rows = self.given.get(_ROWS)
        forwards = self.values.get(_FORWARDS)
        if total is None:
            return rows or self.values.get(_ROWS), forwards or 1
        if rows and forwards:
            if total == rows * forwards * dp * self.tp:  # DeepSpeed counts tp ranks too
                return rows, forwards
        elif self.tp > 1:
            message = f"autotp: train_batch_size is taken as the {total} distinct rows of an update"
            warnings.warn(f"{message}; DeepSpeed would count each tp rank's copy", stacklevel=2)
        if forwards is None:
            forwards = total // (rows * dp) if rows else 1
        if rows is None:
            rows = total // (forwards * dp)
        if total != rows * forwards * dp:
            sizes = [f"{key}={self.given[key]}" for key in (_TOTAL_ROWS, _ROWS, _FORWARDS) if key in self.given]
            raise UsageError(f"{_TOTAL_ROWS} must be {_ROWS} x {_FORWARDS} x dp, but {', '.join(sizes)} and dp={dp}")
        return rows, forwards

    @property
    def uses_zenflow(self) -> bool:
        return optimizers.ZENFLOW in self.values

    def make_optimizer(self, parameters: Any, steps_per_epoch: int | None = None) -> Optimizer | None:
        if "optimizer.type" not in self.values:
            return None
        return optimizers.make(self.values, parameters, steps_per_epoch)

    def make_scheduler(self, optimizer: Optimizer | None) -> Warmup | None:
        if optimizer is None or "scheduler.type" not in self.values:
            return None
        params = block_of(self.values, "scheduler.params")
        if "warmup_max_lr" in params and params["warmup_max_lr"] is None:
            params["warmup_max_lr"] = [float(group["lr"]) for group in optimizer.param_groups]
        return Warmup(optimizer, self.values["scheduler.type"], **params)


def _tp(values: Values) -> int:
    block = block_of(values, "tensor_parallel")
    sizes = {size for size in (block.get("autotp_size", 0), block.get("tp.tp_size", 0)) if size > 1}
    if len(sizes) > 1:
        raise UsageError("tensor_parallel.autotp_size and tensor_parallel.tp.tp_size disagree")
    return max(sizes, default=1)


def _zero(values: Values) -> Zero:
    block = block_of(values, _ZERO)
    if block.get("stage", 0) > 3:
        raise UsageError(f"{_ZERO}.stage must be 0, 1, 2 or 3, not {block['stage']}")
    if "allgather_size" in values:
        block.setdefault("allgather_bucket_size", values["allgather_size"])
    if block.get("mics_shard_size", 0) > 0:
        block["group_size"] = block["mics_shard_size"]
    elif block.get("stage") == 3 and block.get("zero_hpz_partition_size", 1) > 1:
        block["group_size"] = _dividing_dp(block["zero_hpz_partition_size"], _tp(values))
    return Zero(**{field.name: block[field.name] for field in fields(Zero) if field.name in block})


def _dividing_dp(size: int, tp: int) -> int | None:
    """The key only asks for speed, so a size that does not fit the job is no reason to refuse it."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    dp = max(ranks // tp, 1)
    if size < dp and dp % size:
        warnings.warn(f"autotp: zero_hpz_partition_size={size} does not divide dp={dp}, and is ignored", stacklevel=2)
        return None
    return size


def _offload(values: Values, stage: int) -> Offload | None:
    block = block_of(values, _ZERO)
    optimizer_place = _offload_place(block, "offload_optimizer", old_key="cpu_offload")
    parameters_place = _offload_place(block, "offload_param", old_key="cpu_offload_param")
    if parameters_place and stage < 3:
        warnings.warn(f"autotp: {_ZERO}.offload_param has no effect below stage 3", stacklevel=2)
        parameters_place = None
    if "zenflow" in block and optimizer_place != "cpu":
        raise UsageError(f'{_ZERO}.zenflow needs {_ZERO}.offload_optimizer.device to be "cpu"')
    if not (optimizer_place or parameters_place):
        return None
    both = block_of(block, "offload_param") | block_of(block, "offload_optimizer")
    options: dict[str, Any] = {key: both[key] for key in ("nvme_path", "pin_memory", "buffer_count") if key in both}
    options["sub_group_size"] = min(block.get("sub_group_size") or Offload.sub_group_size, _LARGEST_BUCKET)
    return Offload(optimizer_place or "cpu", parameters_place, **options)


def _offload_place(zero_block: Values, key: str, old_key: str) -> str | None:
    """``"cpu"``, ``"nvme"``, or ``None`` for what stays on the device."""
    if zero_block.get(old_key):
        if key in zero_block:
            raise UsageError(f"{_ZERO}.{old_key} is the old form of {_ZERO}.{key}; keep one")
        return "cpu"
    place = zero_block.get(f"{key}.device", "none")
    return None if place == "none" else place


def _precision(values: Values) -> Precision:
    fp16 = block_of(values, "fp16")
    bf16 = block_of(values, "bf16")
    if fp16.get("enabled") and bf16.get("enabled"):
        raise UsageError("fp16.enabled and bf16.enabled are both true; choose one")
    reduce_dtype = _dtype_named(values.get("communication_data_type"))
    if bf16.get("enabled"):
        return Precision(torch.bfloat16, reduce_dtype, skip_nonfinite=bf16.get("check_grad_overflow", True))
    if not fp16.get("enabled"):
        return Precision(reduce_dtype=reduce_dtype)
    scale_power = fp16.get("initial_scale_power", 16)
    if scale_power > _LARGEST_SCALE_POWER:
        raise UsageError(f"fp16.initial_scale_power must be at most {_LARGEST_SCALE_POWER}")
    return Precision(
        torch.float16,
        reduce_dtype,
        loss_scale=fp16.get("loss_scale") or None,  # 0 means dynamic
        initial_scale=2.0**scale_power,
        min_scale=fp16.get("min_loss_scale") or 1.0,
        growth_interval=fp16.get("loss_scale_window", 1000),
        hysteresis=fp16.get("hysteresis", 2),
        consecutive_hysteresis=fp16.get("consecutive_hysteresis", False),
    )


def _dtype_named(name: str | None) -> torch.dtype | None:
    if not name:
        return None
    if name.lower() in ("bf16", "bfloat16"):
        return torch.bfloat16
    if name.lower() in ("fp16", "float16", "half"):
        return torch.float16
    return torch.float32
