"""DeepSpeed's three warm-up schedules, rate for rate."""

from __future__ import annotations

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autotp.core.errors import UsageError


class Warmup(LRScheduler):
    """DeepSpeed counts from -1, so the first two updates both use the lowest rate."""

    def __init__(self, optimizer: Optimizer, kind: str, **params: Any) -> None:
        if kind != "WarmupLR" and "total_num_steps" not in params:
            raise UsageError(f'{kind} needs scheduler.params.total_num_steps; "auto" has nothing to take it from')
        groups = len(optimizer.param_groups)
        for key, value in params.items():
            if isinstance(value, list) and len(value) != groups:
                raise UsageError(f"scheduler.params.{key} has {len(value)} values for {groups} parameter groups")
        self.kind, self.params = kind, params
        super().__init__(optimizer)

    @property
    def last_batch_iteration(self) -> int:
        return self.last_epoch - 1

    def state_dict(self) -> dict[str, Any]:
        """As DeepSpeed's: the position alone, so that a resumed run follows its own config."""
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_batch_iteration"] + 1
        self._last_lr = self.get_lr()

    def get_lr(self) -> list[Any]:
        return [self._rate(group, float(base)) for group, base in enumerate(self.base_lrs)]

    def _rate(self, group: int, base: float) -> float:
        def param(key: str, default: Any) -> Any:
            value = self.params.get(key, default)
            return value[group] if isinstance(value, list) else value

        step, warmup, total = (
            self.last_batch_iteration,
            max(2, param("warmup_num_steps", 1000)),
            param("total_num_steps", 0),
        )
        ramp = max(step, 0) / warmup if param("warmup_type", "log") == "linear" else math.log(max(step, 0) + 1, warmup)
        if self.kind == "WarmupCosineLR":
            if step < warmup:
                return 0.0 if step < 0 else base * _between(param("warmup_min_ratio", 0.0), 1, ramp)
            progress = min(1, (step - warmup + 1) / max(1, total - warmup))
            return base * _between(param("cos_min_ratio", 1e-4), 1, (1 + math.cos(math.pi * progress)) / 2)
        decays = self.kind == "WarmupDecayLR"
        if step >= warmup:
            ramp = max(0, (total - step) / max(1, total - warmup)) if decays else 1
        return _between(param("warmup_min_lr", 0.0), param("warmup_max_lr", 1e-3 if decays else base), ramp)


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share
