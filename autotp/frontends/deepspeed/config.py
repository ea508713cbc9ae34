"""Translate a DeepSpeed config into the arguments of the plain interface."""

from __future__ import annotations

import difflib
import inspect
import os
import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.options import Offload, Precision, Zero
from autotp.optim.optimizers import Adam, AdamW, Lion
from autotp.optim.zenflow import ZenFlow

from . import keys
from .reading import Values, is_auto, load, read
from .schedulers import Warmup

Source = str | os.PathLike[str] | Mapping[str, Any]
_ZERO = "zero_optimization"
_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_NOT_ELEMENTWISE = ("lamb", "onebitlamb", "muon")
_STOCK: dict[str, Any] = {
    name.lower(): cls for name, cls in vars(torch.optim).items() if inspect.isclass(cls) and cls is not Optimizer
} | {"lion": Lion}
_LARGEST_BUCKET = 2**24  # files say 1e9, which would leave nothing to overlap


class Config:
    """``fallback`` gives values, by dotted key, for keys that the file leaves out or sets to ``"auto"``."""

    def __init__(self, source: Source, fallback: Mapping[str, Any] | None = None) -> None:
        data = dict(load(source))
        if isinstance(data.get(_ZERO), bool):
            data[_ZERO] = {"stage": int(data[_ZERO])}
        self._fallback = dict(fallback or {})
        self.given = read(data, keys.KEYS)
        for block, known in (("optimizer", self._optimizer_keys), ("scheduler", self._scheduler_keys)):
            params = self.given.pop(f"{block}.params", {})
            if f"{block}.type" in self.given:
                self.given |= read(params, known(), f"{block}.params.")
            elif params != {}:
                raise UsageError(f"{block}.params needs {block}.type")
            if is_auto(params.get("warmup_max_lr")):
                self._fallback["scheduler.params.warmup_max_lr"] = None  # the optimizer's rate
        self.values = self._fallback | self.given
        self.tp, self.zero, self.precision = self._tp(), self._zero(), self._precision()
        self.offload = self._offload()
        self.clipping: float = self.values.get("gradient_clipping", 1.0)

    def _block(self, prefix: str) -> Values:
        return {key.removeprefix(f"{prefix}."): x for key, x in self.values.items() if key.startswith(f"{prefix}.")}

    def _tp(self) -> int:
        block = self._block("tensor_parallel")
        sizes = {size for size in (block.get("autotp_size", 0), block.get("tp.tp_size", 0)) if size > 1}
        if len(sizes) > 1:
            raise UsageError("tensor_parallel.autotp_size and tensor_parallel.tp.tp_size disagree")
        return max(sizes, default=1)

    def _zero(self) -> Zero:
        block = self._block(_ZERO)
        if block.get("stage", 0) > 3:
            raise UsageError(f"{_ZERO}.stage must be 0, 1, 2 or 3, not {block['stage']}")
        if "allgather_size" in self.values:
            block.setdefault("allgather_bucket_size", self.values["allgather_size"])
        return Zero(**{field.name: block[field.name] for field in fields(Zero) if field.name in block})

    def _offload(self) -> Offload | None:
        block, places = self._block(_ZERO), []
        for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
            if block.get(old) and new in block:
                raise UsageError(f"{_ZERO}.{old} is the old form of {_ZERO}.{new}; keep one")
            where = "cpu" if block.get(old) else block.get(f"{new}.device", "none")
            places.append(None if where == "none" else where)
        optimizer, parameters = places
        if parameters and self.zero.stage < 3:
            warnings.warn(f"autotp: {_ZERO}.offload_param has no effect below stage 3", stacklevel=2)
            parameters = None
        if "zenflow" in block and optimizer != "cpu":
            raise UsageError(f'{_ZERO}.zenflow needs {_ZERO}.offload_optimizer.device to be "cpu"')
        if not (optimizer or parameters):
            return None
        given = self._block(f"{_ZERO}.offload_param") | self._block(f"{_ZERO}.offload_optimizer")
        options: Values = {key: given[key] for key in ("nvme_path", "pin_memory", "buffer_count") if key in given}
        options["sub_group_size"] = min(block.get("sub_group_size") or Offload.sub_group_size, _LARGEST_BUCKET)
        return Offload(optimizer or "cpu", parameters, **options)

    def _precision(self) -> Precision:
        half, brain = self._block("fp16"), self._block("bf16")
        if half.get("enabled") and brain.get("enabled"):
            raise UsageError("fp16.enabled and bf16.enabled are both true; choose one")
        name = self.values.get("communication_data_type", "")
        reduce = (
            torch.bfloat16 if name.startswith("b") else torch.float16 if name[-2:] in ("16", "lf") else torch.float32
        )
        options: dict[str, Any] = {"reduce_dtype": reduce} if name else {}
        if brain.get("enabled"):
            return Precision(torch.bfloat16, skip_nonfinite=brain.get("check_grad_overflow", True), **options)
        if not half.get("enabled"):
            return Precision(**options)
        if half.get("initial_scale_power", 0) > 127:
            raise UsageError("fp16.initial_scale_power must be at most 127")
        return Precision(
            torch.float16,
            loss_scale=half.get("loss_scale") or None,
            initial_scale=2.0 ** half.get("initial_scale_power", 16),
            min_scale=half.get("min_loss_scale") or 1.0,
            growth_interval=half.get("loss_scale_window", 1000),
            hysteresis=half.get("hysteresis", 2),
            consecutive_hysteresis=half.get("consecutive_hysteresis", False),
            **options,
        )

    def batch(self, dp: int) -> tuple[int | None, int]:
        """Rows in a rank's forward, if the config says, and forwards in an update."""
        total, rows, forwards = (self.given.get(key) for key in _BATCH)
        if total is None:
            return rows or self.values.get(_BATCH[1]), forwards or 1
        if rows and forwards and total == rows * forwards * dp * self.tp:  # DeepSpeed counts tp ranks too
            return rows, forwards
        if self.tp > 1 and not (rows and forwards):
            message = f"autotp: train_batch_size is taken as the {total} distinct rows of an update"
            warnings.warn(f"{message}; DeepSpeed would count each tp rank's copy", stacklevel=2)
        forwards = forwards or (total // (rows * dp) if rows else 1)
        rows = rows or total // (forwards * dp)
        if total != rows * forwards * dp:
            given = ", ".join(f"{key}={self.given[key]}" for key in _BATCH if key in self.given)
            raise UsageError(f"{_BATCH[0]} must be {_BATCH[1]} x {_BATCH[2]} x dp, but {given} and dp={dp}")
        return rows, forwards

    def _optimizer_keys(self) -> Mapping[str, Any]:
        cls = self._optimizer_class(self.given["optimizer.type"])
        if cls in (torch.optim.Adam, torch.optim.AdamW):
            return keys.ADAM_KEYS
        if cls is Lion:
            return {key: keys.ADAM_KEYS[key] for key in ("lr", "betas", "weight_decay", "fp32_optimizer_states")}
        formals = list(inspect.signature(cls).parameters.values())[1:]
        readers = {bool: keys.flag, float: keys.number, int: keys.number}
        return {formal.name: readers.get(type(formal.default), keys.anything) for formal in formals}

    @staticmethod
    def _optimizer_class(name: str) -> type[Optimizer]:
        if name.lower() in _NOT_ELEMENTWISE:
            raise UsageError(f"optimizer.type {name} is not supported: it does not update each element by itself")
        if name.lower() not in _STOCK:
            close = [_STOCK[key].__name__ for key in difflib.get_close_matches(name.lower(), _STOCK, 1)]
            raise UsageError(
                f"optimizer.type {name} is not supported" + (f". Did you mean {close[0]}?" if close else "")
            )
        return _STOCK[name.lower()]

    def _scheduler_keys(self) -> Mapping[str, Any]:
        return keys.SCHEDULER_KEYS[self.given["scheduler.type"]]

    def make_optimizer(self, parameters: Any, steps_per_epoch: int | None = None) -> Optimizer | None:
        if "optimizer.type" not in self.values:
            return None
        cls, options = self._optimizer_class(self.values["optimizer.type"]), self._block("optimizer.params")
        if "lr" not in options:
            warnings.warn("autotp: optimizer.params.lr is not given, so the optimizer's default is used", stacklevel=2)
        if not options.pop("fp32_optimizer_states", True):
            options["moment_dtype"] = torch.bfloat16
        if cls in (torch.optim.Adam, torch.optim.AdamW):
            decoupled = options.pop("adam_w_mode", True) or cls is torch.optim.AdamW
            if options.pop("torch_adam", False):
                cls = torch.optim.AdamW if decoupled else torch.optim.Adam
            else:
                cls, options = AdamW if decoupled else Adam, {"weight_decay": 0.0} | options
        if self.uses_zenflow:
            if cls is not AdamW:
                raise UsageError(f"{_ZERO}.zenflow needs optimizer.type AdamW, without torch_adam")
            cls, options = ZenFlow, options | self._zenflow(steps_per_epoch)
        try:
            return cls(parameters, **options)
        except (TypeError, ValueError) as error:
            raise UsageError(f"cannot make the optimizer: {error}") from error

    @property
    def uses_zenflow(self) -> bool:
        return f"{_ZERO}.zenflow" in self.values

    def _zenflow(self, steps_per_epoch: int | None) -> Values:
        options: Values = {"update_interval": "auto"} | self._block(f"{_ZERO}.zenflow")
        epoch, interval = options.pop("steps_per_epoch", steps_per_epoch), options.pop("select_interval", None)
        if options.pop("select_strategy", "epoch") == "epoch":
            interval = epoch and epoch * (interval or 1)
        return options | ({"select_interval": interval} if interval else {})

    def make_scheduler(self, optimizer: Optimizer | None) -> Warmup | None:
        if optimizer is None or "scheduler.type" not in self.values:
            return None
        kind, params = self.values["scheduler.type"], self._block("scheduler.params")
        if params.get("warmup_max_lr", 0) is None:
            params["warmup_max_lr"] = [float(group["lr"]) for group in optimizer.param_groups]
        return Warmup(optimizer, kind, **params)
