"""ZenFlow: the important columns step on the device every time, and the others on the CPU once a window."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from autotp.core.errors import UsageError
from autotp.runtime.context import runtime_of
from autotp.zero.offload.swap import is_swapped

from . import columns, kernels
from .optimizers import AdamW
from .update import Rates, Update

_LONGEST_WINDOW = 16  # with update_interval="auto"
_CPU = torch.device("cpu")


@dataclass
class _Fast:
    """A parameter's chosen elements, on the device. It can be rebuilt from the parameter and its state."""

    index: Tensor
    device_index: Tensor
    first: Tensor
    second: Tensor
    master: Tensor | None = None
    writes: int = -1  # the user's writes to the parameter that ``master`` has seen


class ZenFlow(AdamW):
    """AdamW that waits less for the CPU. A step takes the gradients: afterwards each ``grad`` is ``None``.

    Args:
        topk_ratio: The share of each matrix's columns that is updated at every step.
        update_interval: Steps in a window, after which the other columns are updated. ``"auto"`` ends a window once
            ``auto_ratio`` of the matrices have gathered as much gradient in a waiting column as a chosen one gets.
        select_interval: Steps before the columns are chosen anew, at the start of a window.
        overlap_step: Compute a window's update in the background, and apply it at the end of the next window.
        full_warm_up_rounds: Steps of plain AdamW at the start.
        options: As for :class:`AdamW`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        topk_ratio: float = 0.1,
        update_interval: int | Literal["auto"] = 4,
        select_interval: int = 100,
        overlap_step: bool = False,
        full_warm_up_rounds: int = 0,
        auto_ratio: float = 0.99,
        **options: Any,
    ) -> None:
        if not (0 < topk_ratio < 1 and 0 <= auto_ratio <= 1):
            raise UsageError(f"topk_ratio and auto_ratio must lie between 0 and 1, not {topk_ratio} and {auto_ratio}")
        intervals = [select_interval, 1 if update_interval == "auto" else update_interval]
        if not all(isinstance(steps, int) and steps >= 1 for steps in intervals):
            raise UsageError("update_interval and select_interval must be whole numbers of at least 1")
        self.topk_ratio, self.auto_ratio = topk_ratio, auto_ratio
        self.update_interval, self.select_interval = update_interval, select_interval
        self.overlap_step, self.full_warm_up_rounds = overlap_step, full_warm_up_rounds
        self.waited = 0.0  # seconds that steps have spent on the window's sums and updates, or waiting for them
        self._fast: dict[Tensor, _Fast] = {}
        self._adder, self._updater = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._adding: list[Future[None]] = []
        self._updating: list[Future[None]] = []
        super().__init__(params, lr, **options)

    def synchronize(self) -> None:
        """Wait for the background, and bring all that the device holds into ``state``."""
        self._wait(self._adding)
        self._wait(self._updating)
        for parameter in list(self._fast):
            self._hand_back(parameter)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.synchronize()
        super().load_state_dict(state_dict)

    def state_dict(self) -> dict[str, Any]:
        self.synchronize()
        return super().state_dict()

    def _apply(self, updates: dict[Tensor, Update], scale: Tensor | None) -> None:
        if odd := [p for p in updates if not (p.is_cpu and p.dtype == torch.float32 and p.is_contiguous())]:
            raise UsageError(
                f"ZenFlow needs contiguous float32 parameters in host memory, not {odd[0].dtype} on {odd[0].device}. "
                'Compile the model with offload="cpu" and a dtype'
            )
        if any(map(is_swapped, updates)):
            raise UsageError('ZenFlow keeps its state in memory: use offload="cpu"')
        warming = {p: u for p, u in updates.items() if u.step < self.full_warm_up_rounds}
        updates = {p: u for p, u in updates.items() if p not in warming}
        super()._apply(warming, scale)
        factor = 1.0 if scale is None else float(scale)
        if not updates or not math.isfinite(factor):
            return
        self._wait(self._adding)
        targets = {p: runtime.cast_target(p) if (runtime := runtime_of(p)) else None for p in updates}
        self._select(updates)
        self._step_chosen(updates, targets, factor)
        due = self._due(updates)
        self._adding.append(self._adder.submit(self._add, updates, factor))
        for parameter, update in updates.items():
            state, parameter.grad = self.state[parameter], None
            state["pending_steps"] = state.get("pending_steps", 0) + 1
            state["pending_lr"] = state.get("pending_lr", 0.0) + update.rates.lr
        if due:
            self._end_window({p: updates[p] for p in due}, targets)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.waited += time.perf_counter() - start

    def _wait(self, jobs: list[Future[None]]) -> None:
        with self._waiting():
            while jobs:
                jobs.pop().result()

    # The fast path

    def _select(self, updates: dict[Tensor, Update]) -> None:
        def is_due(state: dict[str, Any]) -> bool:
            expired = state["step"] - state.get("selected_at", -math.inf) >= self.select_interval
            return bool(expired) and not state.get("pending_steps")

        due = {p: u.grad for p, u in updates.items() if is_due(self.state[p])}
        for parameter, scores in columns.scores(due).items():
            self._hand_back(parameter)
            state = self.state[parameter]
            kept = max(1, int(self.topk_ratio * len(scores))) if parameter.ndim > 1 else len(scores)
            state["columns"] = scores.sort(descending=True, stable=True).indices[:kept].tolist()
            state["selected_at"] = int(state["step"])

    def _hand_back(self, parameter: Tensor) -> None:
        """An element has one pair of moments, which follows it from one path to the other."""
        if fast := self._fast.pop(parameter, None):
            self._wait(self._updating)
            for key, moment in zip(self.moments, (fast.first, fast.second), strict=True):
                self.state[parameter][key].view(-1)[fast.index] = moment.cpu()

    def _step_chosen(self, updates: dict[Tensor, Update], targets: dict[Tensor, Tensor | None], factor: float) -> None:
        small: dict[Tensor, Update] = {}
        for parameter, u in updates.items():
            runtime = runtime_of(parameter)
            weight = runtime.weights[id(parameter)] if runtime else None
            device = weight.device if weight else _CPU
            if parameter not in self._fast:
                self._wait(self._updating)
                index = columns.positions(parameter, self.state[parameter]["columns"])
                first, second = (_take(self.state[parameter][key], index, device) for key in self.moments)
                self._fast[parameter] = _Fast(index, index.to(device), first, second)
            fast = self._fast[parameter]
            if fast.master is None or weight is None or weight.changed or weight.writes != fast.writes:
                fast.master, fast.writes = _take(parameter, fast.index, device), weight.writes if weight else -1
            grad, step = _take(u.grad, fast.index, device), u.step.to(device, copy=True)
            small[parameter] = Update(u.rates, fast.master, grad, fast.first, fast.second, step, seed=u.seed)
            small[parameter].check()
        kernels.apply(list(small.values()), torch.tensor(factor))
        for parameter, update in small.items():
            fast, target = self._fast[parameter], targets[parameter]
            parameter.view(-1)[fast.index] = update.master.cpu()
            if target is not None:
                index = fast.index if target.is_cpu else fast.device_index
                target.view(-1)[index] = update.master.to(target)
            updates[parameter].step.add_(1)

    # The slow path

    def _add(self, updates: dict[Tensor, Update], factor: float) -> None:
        for parameter, update in updates.items():
            state = self.state[parameter]
            if "pending" in state:
                state["pending"].add_(update.grad, alpha=factor)
            else:
                state["pending"] = update.grad * factor

    def _due(self, updates: dict[Tensor, Update]) -> list[Tensor]:
        lengths = {p: self.state[p].get("pending_steps", 0) + 1 for p in updates}
        if self.update_interval != "auto":
            return [p for p in updates if lengths[p] >= self.update_interval]
        ripe = []
        for parameter, scores in columns.scores({p: u.grad for p, u in updates.items() if p.ndim > 1}).items():
            state = self.state[parameter]
            chosen, count = scores[state["columns"]].sum().item(), len(state["columns"])
            masses = chosen / count, (scores.sum().item() - chosen) / max(len(scores) - count, 1)
            before = state.get("masses", (0.0, 0.0))
            state["masses"] = [a + b for a, b in zip(before, masses, strict=True)]
            ripe.append(state["masses"][1] >= state["masses"][0] / lengths[parameter])
        ends = sum(ripe) >= self.auto_ratio * len(ripe) or max(lengths.values()) >= _LONGEST_WINDOW
        return list(updates) if ends else []

    def _end_window(self, updates: dict[Tensor, Update], targets: dict[Tensor, Tensor | None]) -> None:
        self._wait(self._updating)
        self._install(list(updates), targets)
        self._wait(self._adding)
        for parameter, update in updates.items():
            state = self.state[parameter]
            steps, rate = state.pop("pending_steps"), state.pop("pending_lr")
            state.pop("masses", None)
            # Rates for a batch that is ``steps`` times larger. With ``step`` in windows, bias correction stays exact.
            r = update.rates
            rates = Rates(rate / steps**0.5, r.beta1**steps, r.beta2**steps, r.eps, bias_correction=r.bias_correction)
            slow = dataclasses.replace(
                update, rates=rates, grad=state.pop("pending"), step=update.step.double() / steps - 1
            )
            chosen = self._fast[parameter].index
            self._updating.append(
                self._updater.submit(self._update_rest, parameter, slow, chosen, steps, rate * r.decay)
            )
        if not self.overlap_step:
            self._wait(self._updating)
            self._install(list(updates), targets)

    def _update_rest(self, parameter: Tensor, slow: Update, chosen: Tensor, steps: int, decay: float) -> None:
        """Leaves the change in the state, because the parameter is in use."""
        slow.master = parameter.detach() * -decay
        host = runtime.host if (runtime := runtime_of(parameter)) else None
        kernels.apply([slow], torch.tensor(1 / steps, dtype=torch.float64), host.threads if host else None)
        slow.master.view(-1)[chosen] = 0
        self.state[parameter]["change"] = slow.master

    def _install(self, parameters: list[Tensor], targets: dict[Tensor, Tensor | None]) -> None:
        with self._waiting():
            for parameter in parameters:
                if (change := self.state[parameter].pop("change", None)) is not None:
                    parameter.add_(change)
                    self._fast[parameter].master = None
                    if (target := targets[parameter]) is not None:
                        target.copy_(parameter.to(target.dtype))


def _take(tensor: Tensor, index: Tensor, device: torch.device) -> Tensor:
    return tensor.reshape(-1).index_select(0, index).to(device)
