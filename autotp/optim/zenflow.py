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
from autotp.passes.torch_internals import without_dispatch_modes
from autotp.runtime.context import coordinator_of
from autotp.zero.offload.swap import is_swapped

from . import columns, kernels
from .optimizers import AdamW, Updates, host_of
from .update import Rates, Update

_LONGEST_WINDOW = 16  # with update_interval="auto"
_CPU = torch.device("cpu")
Targets = dict[Tensor, Tensor | None]  # for each parameter, where its shard is kept in the compute type


@dataclass
class _Fast:
    """A parameter's chosen elements, on the device. It can be rebuilt from the parameter and its state."""

    index: Tensor  # their positions in the flattened shard
    device_index: Tensor  # the same, on the device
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
        self.topk_ratio = topk_ratio
        self.auto_ratio = auto_ratio
        self.update_interval = update_interval
        self.select_interval = select_interval
        self.overlap_step = overlap_step
        self.full_warm_up_rounds = full_warm_up_rounds
        self.waited = 0.0  # seconds that steps have spent on the window's sums and updates, or waiting for them
        self._fast: dict[Tensor, _Fast] = {}
        self._adder = ThreadPoolExecutor(1)  # adds each step's gradients to the window's sums
        self._updater = ThreadPoolExecutor(1)  # computes the update when a window ends
        self._adding: list[Future[None]] = []
        self._updating: list[Future[None]] = []
        super().__init__(params, lr, **options)

    def synchronize(self) -> None:
        """Wait for the background, and bring all that the device holds into ``state``."""
        self._wait(self._adding)
        self._wait(self._updating)
        for parameter in list(self._fast):
            self._hand_back(parameter)

    def __del__(self) -> None:
        """Another rank may still read this one's state."""
        if hasattr(self, "state"):
            with without_dispatch_modes():
                self.synchronize()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.synchronize()
        super().load_state_dict(state_dict)

    def state_dict(self) -> dict[str, Any]:
        self.synchronize()
        return super().state_dict()

    def _apply(self, updates: Updates, scale: Tensor | None) -> None:
        _require_in_host_memory(updates)
        warming = {parameter: update for parameter, update in updates.items() if update.step < self.full_warm_up_rounds}
        updates = {parameter: update for parameter, update in updates.items() if parameter not in warming}
        super()._apply(warming, scale)
        factor = 1.0 if scale is None else float(scale)
        if not updates or not math.isfinite(factor):
            return
        self._wait(self._adding)
        targets = {parameter: _claim_cast_target(parameter) for parameter in updates}
        self._select_columns(updates)
        self._step_chosen(updates, targets, factor)
        ending = self._ending_windows(updates)
        self._adding.append(self._adder.submit(self._add_to_window, updates, factor))
        for parameter, update in updates.items():
            parameter.grad = None
            state = self.state[parameter]
            state["pending_steps"] = state.get("pending_steps", 0) + 1
            state["pending_lr"] = state.get("pending_lr", 0.0) + update.rates.lr
        if ending:
            self._end_window({parameter: updates[parameter] for parameter in ending}, targets)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.waited += time.perf_counter() - start

    def _wait(self, jobs: list[Future[None]]) -> None:
        with self._waiting():
            while jobs:
                jobs.pop().result()

    # The fast path: the chosen columns, at every step

    def _select_columns(self, updates: Updates) -> None:
        """Choose anew for each parameter whose choice has expired, at the start of a window."""
        expired = {parameter: update.grad for parameter, update in updates.items() if self._may_select(parameter)}
        for parameter, scores in columns.scores(expired).items():
            self._hand_back(parameter)
            state = self.state[parameter]
            count = max(1, int(self.topk_ratio * len(scores))) if parameter.ndim > 1 else len(scores)
            state["columns"] = scores.sort(descending=True, stable=True).indices[:count].tolist()
            state["selected_at"] = int(state["step"])

    def _may_select(self, parameter: Tensor) -> bool:
        state = self.state[parameter]
        age = state["step"] - state.get("selected_at", -math.inf)
        return bool(age >= self.select_interval) and not state.get("pending_steps")

    def _hand_back(self, parameter: Tensor) -> None:
        """Return the chosen elements' moments to the state. An element has one pair, which follows it between paths."""
        if fast := self._fast.pop(parameter, None):
            self._wait(self._updating)
            for key, moment in zip(self.moments, (fast.first, fast.second), strict=True):
                self.state[parameter][key].view(-1)[fast.index] = moment.cpu()

    def _step_chosen(self, updates: Updates, targets: Targets, factor: float) -> None:
        chosen = {parameter: self._update_of_chosen(parameter, update) for parameter, update in updates.items()}
        kernels.apply(list(chosen.values()), torch.tensor(factor))
        for parameter, update in chosen.items():
            fast = self._fast[parameter]
            parameter.view(-1)[fast.index] = update.master.cpu()
            target = targets[parameter]
            if target is not None:
                index = fast.index if target.is_cpu else fast.device_index
                target.view(-1)[index] = update.master.to(target)
            updates[parameter].step.add_(1)

    def _update_of_chosen(self, parameter: Tensor, whole: Update) -> Update:
        """The part of an update that runs on the device."""
        coordinator = coordinator_of(parameter)
        weight = coordinator.weight_of(parameter) if coordinator else None
        device = weight.device if weight else _CPU
        if parameter not in self._fast:
            self._wait(self._updating)
            state = self.state[parameter]
            index = columns.positions(parameter, state["columns"])
            first, second = (_take(state[key], index, device) for key in self.moments)
            self._fast[parameter] = _Fast(index, index.to(device), first, second)
        fast = self._fast[parameter]
        may_be_written = weight is None or weight.was_written or weight.writes != fast.writes
        if fast.master is None or may_be_written:
            fast.master = _take(parameter, fast.index, device)
            fast.writes = weight.writes if weight else -1
        grad = _take(whole.grad, fast.index, device)
        step = whole.step.to(device, copy=True)
        update = Update(whole.rates, fast.master, grad, fast.first, fast.second, step, seed=whole.seed)
        update.check()
        return update

    # The slow path: the other columns, once a window

    def _add_to_window(self, updates: Updates, factor: float) -> None:
        for parameter, update in updates.items():
            state = self.state[parameter]
            if "pending" in state:
                state["pending"].add_(update.grad, alpha=factor)
            else:
                state["pending"] = update.grad * factor

    def _ending_windows(self, updates: Updates) -> list[Tensor]:
        """The parameters whose window ends with this step."""
        lengths = {parameter: self.state[parameter].get("pending_steps", 0) + 1 for parameter in updates}
        if self.update_interval != "auto":
            return [parameter for parameter in updates if lengths[parameter] >= self.update_interval]
        matrices = {parameter: update.grad for parameter, update in updates.items() if parameter.ndim > 1}
        caught_up = 0
        for parameter, scores in columns.scores(matrices).items():
            chosen_mass, waiting_mass = self._add_masses(parameter, scores)
            if waiting_mass >= chosen_mass / lengths[parameter]:
                caught_up += 1
        ends = caught_up >= self.auto_ratio * len(matrices) or max(lengths.values()) >= _LONGEST_WINDOW
        return list(updates) if ends else []

    def _add_masses(self, parameter: Tensor, scores: Tensor) -> list[float]:
        """Add this step to the window's sums of gradient in an average chosen column and an average waiting one."""
        state = self.state[parameter]
        chosen_count = len(state["columns"])
        waiting_count = max(len(scores) - chosen_count, 1)
        chosen_total = scores[state["columns"]].sum().item()
        waiting_total = scores.sum().item() - chosen_total
        chosen_mass, waiting_mass = state.get("masses", (0.0, 0.0))
        state["masses"] = [chosen_mass + chosen_total / chosen_count, waiting_mass + waiting_total / waiting_count]
        return state["masses"]

    def _end_window(self, updates: Updates, targets: Targets) -> None:
        """Apply the last window's changes, if they were left to the background, and start on this one's."""
        self._wait(self._updating)
        self._apply_changes(list(updates), targets)
        self._wait(self._adding)
        for parameter, update in updates.items():
            self._start_slow_update(parameter, update)
        if not self.overlap_step:
            self._wait(self._updating)
            self._apply_changes(list(updates), targets)

    def _start_slow_update(self, parameter: Tensor, update: Update) -> None:
        state = self.state[parameter]
        steps = state.pop("pending_steps")
        summed_lr = state.pop("pending_lr")
        state.pop("masses", None)
        # Rates for a batch that is ``steps`` times larger. With ``step`` in windows, bias correction stays exact.
        rates = update.rates
        betas = rates.beta1**steps, rates.beta2**steps
        window_rates = Rates(summed_lr / steps**0.5, *betas, rates.eps, bias_correction=rates.bias_correction)
        earlier_windows = update.step.double() / steps - 1
        slow = dataclasses.replace(update, rates=window_rates, grad=state.pop("pending"), step=earlier_windows)
        chosen = self._fast[parameter].index
        decay = summed_lr * rates.decay
        self._updating.append(self._updater.submit(self._compute_change, parameter, slow, chosen, steps, decay))

    def _compute_change(self, parameter: Tensor, slow: Update, chosen: Tensor, steps: int, decay: float) -> None:
        """Leave the waiting columns' change in the state. This runs in the background, while the parameter is used."""
        slow.master = parameter.detach() * -decay
        host = host_of(parameter)
        kernels.apply([slow], torch.tensor(1 / steps, dtype=torch.float64), host.threads if host else None)
        slow.master.view(-1)[chosen] = 0
        self.state[parameter]["change"] = slow.master

    def _apply_changes(self, parameters: list[Tensor], targets: Targets) -> None:
        with self._waiting():
            for parameter in parameters:
                change = self.state[parameter].pop("change", None)
                if change is None:
                    continue
                parameter.add_(change)
                self._fast[parameter].master = None
                target = targets[parameter]
                if target is not None:
                    target.copy_(parameter.to(target.dtype))


def _require_in_host_memory(updates: Updates) -> None:
    for parameter in updates:
        if not (parameter.is_cpu and parameter.dtype == torch.float32 and parameter.is_contiguous()):
            raise UsageError(
                "ZenFlow needs contiguous float32 parameters in host memory, "
                f"not {parameter.dtype} on {parameter.device}. "
                'Compile the model with offload="cpu" and a dtype'
            )
    if any(map(is_swapped, updates)):
        raise UsageError('ZenFlow keeps its state in memory: use offload="cpu"')


def _claim_cast_target(parameter: Tensor) -> Tensor | None:
    coordinator = coordinator_of(parameter)
    return coordinator.updates.claim_cast_target(parameter) if coordinator else None


def _take(tensor: Tensor, index: Tensor, device: torch.device) -> Tensor:
    return tensor.reshape(-1).index_select(0, index).to(device)
