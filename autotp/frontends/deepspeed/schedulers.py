"""DeepSpeed's three warm-up schedules, rate for rate. None of torch's schedulers gives the same rates."""

from __future__ import annotations

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autotp.core.errors import UsageError


class Warmup(LRScheduler):
    """The schedule that a config's ``scheduler`` block describes. A list among ``params`` has a value for each group.

    DeepSpeed counts from -1, so the first two updates both use the lowest rate.
    """

    def __init__(self, optimizer: Optimizer, kind: str, **params: Any) -> None:
        if kind != "WarmupLR" and "total_num_steps" not in params:
            raise UsageError(f'{kind} needs scheduler.params.total_num_steps; "auto" has nothing to take it from')
        groups = len(optimizer.param_groups)
        for key, value in params.items():
            if isinstance(value, list) and len(value) != groups:
                raise UsageError(f"scheduler.params.{key} has {len(value)} values for {groups} parameter groups")
        self.kind = kind
        self.params = params
        super().__init__(optimizer)

    @property
    def last_batch_iteration(self) -> int:
        return self.last_epoch - 1

    def state_dict(self) -> dict[str, Any]:
        """As DeepSpeed's: the position alone, so that a resumed run follows its own config."""
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_batch_iteration"] + 1

    def get_lr(self) -> list[Any]:
        return [self._rate(self._params_of(group), float(base)) for group, base in enumerate(self.base_lrs)]

    def get_last_lr(self) -> list[Any]:
        """The rates follow from the position, so they are right after ``load_state_dict`` too."""
        return self.get_lr()

    def _params_of(self, group: int) -> dict[str, Any]:
        return {key: value[group] if isinstance(value, list) else value for key, value in self.params.items()}

    def _rate(self, params: dict[str, Any], base: float) -> float:
        step = self.last_batch_iteration
        warmup_steps = max(2, params.get("warmup_num_steps", 1000))
        total_steps = params.get("total_num_steps", 0)
        decay_steps = max(1, total_steps - warmup_steps)
        is_warming = step < warmup_steps
        warmed = _share_of_warmup(max(step, 0), warmup_steps, params.get("warmup_type", "log"))

        if self.kind == "WarmupLR":
            share = warmed if is_warming else 1
            return _between(params.get("warmup_min_lr", 0.0), params.get("warmup_max_lr", base), share)
        if self.kind == "WarmupDecayLR":
            share = warmed if is_warming else max(0, (total_steps - step) / decay_steps)
            return _between(params.get("warmup_min_lr", 0.0), params.get("warmup_max_lr", 1e-3), share)
        # WarmupCosineLR
        if step < 0:
            return 0.0
        if is_warming:
            return base * _between(params.get("warmup_min_ratio", 0.0), 1, warmed)
        progress = min(1, (step - warmup_steps + 1) / decay_steps)
        return base * _between(params.get("cos_min_ratio", 1e-4), 1, (1 + math.cos(math.pi * progress)) / 2)


def _share_of_warmup(step: int, warmup_steps: int, warmup_type: str) -> float:
    if warmup_type == "linear":
        return step / warmup_steps
    return math.log(step + 1, warmup_steps)


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share
