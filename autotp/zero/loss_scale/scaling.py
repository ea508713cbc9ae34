"""The compute type of a model's inputs, float16's loss scale, and the count of skipped steps.

Whether a step overflowed is a flag on the device, which blocks the update there. The host reads it when it next needs
to: at the next backward if the scale is dynamic, and otherwise at the next step. By then the device has work queued.
"""

from __future__ import annotations

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotp.core import batch_check
from autotp.core.errors import NonFiniteError, SkippedStepWarning
from autotp.core.options import Precision
from autotp.core.readback import Readback

from .attached_losses import AttachedLosses
from .scaled_paths import ScaledPathCheck


@dataclass(frozen=True)
class StepStatus:
    """What became of the optimizer steps so far."""

    skipped_steps: int = 0
    last_step_skipped: bool = False
    loss_scale: float = 1.0


@dataclass(kw_only=True)
class _Counts:
    """Checkpoints store these under their names."""

    skipped_steps: int = 0
    last_step_skipped: bool = False
    good_steps: int = 0  # in a row
    hopeless_steps: int = 0  # skipped in a row, with no scale left to lower
    patience: int  # the overflows that it takes to halve the scale


class Scaler:
    """Applies the loss scale at the model's edges, and adapts it to the steps that overflow."""

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self.scales = precision.dtype == torch.float16
        self._is_dynamic = self.scales and precision.loss_scale is None
        self._scale = 1.0
        self._paths: ScaledPathCheck | None = None
        self._attached = AttachedLosses(lambda: self._scale)
        if self.scales:
            self._scale = precision.loss_scale or precision.initial_scale
            self._paths = ScaledPathCheck(self._is_own_node)
        self._counts = _Counts(patience=precision.hysteresis)
        self._unread: Readback | None = None  # whether the last step overflowed
        self._reads_at_once = False  # a flag that is in host memory costs nothing to read

    @property
    def scale(self) -> float:
        return self._scale

    @property
    def status(self) -> StepStatus:
        self.catch_up()
        return StepStatus(self._counts.skipped_steps, self._counts.last_step_skipped, self._scale)

    @property
    def is_waiting(self) -> bool:
        """Whether ``status`` would wait for the device."""
        return self._unread is not None

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        return dataclasses.asdict(self._counts) | {"scale": self._scale if self._is_dynamic else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Counts that are missing, as from DeepSpeed's checkpoints, stay as they are."""
        self._unread = None
        saved = {field.name: state[field.name] for field in dataclasses.fields(_Counts) if field.name in state}
        self._counts = dataclasses.replace(self._counts, **saved)
        if self._is_dynamic and state["scale"]:
            self._scale = float(state["scale"])

    # Forward and backward

    def cast_input(self, tensor: Tensor) -> Tensor:
        """An input in the compute type. The scale is taken out of its gradient."""
        if not tensor.is_floating_point():
            return tensor
        if self.scales and tensor.requires_grad:
            tensor = _UnscaleGradient.apply(tensor, self)
        return tensor.to(self._precision.dtype)

    def scale_output(self, tensor: Tensor) -> Tensor:
        """Outputs become float32, so that a loss computed from them has gradients that do not underflow."""
        if self.scales and tensor.requires_grad:
            return _ScaleGradient.apply(tensor, self)
        return tensor

    def note_forward(self, first_node: int) -> None:
        """A forward has ended, whose first autograd node had this number."""
        if self._paths:
            self._paths.note_forward(first_node)

    def scale_attached_losses(self, outputs: Any, first_node: int) -> None:
        """A call has ended, perhaps one that a checkpoint repeats. Its first autograd node had this number."""
        if self.scales:
            self._attached.watch(outputs, first_node)

    def before_scaling(self) -> None:
        """Bring ``scale`` up to date."""
        if self._is_dynamic:
            self.catch_up()

    def begin_backward(self) -> None:
        self.before_scaling()
        if self._paths:
            self._paths.require_scaled()

    def _is_own_node(self, node: Any) -> bool:
        return getattr(node, "scaler", None) is self

    # Counting steps

    def note_step(self, overflow: Tensor) -> None:
        """Take a step's flag, which ``catch_up`` will count."""
        self.catch_up()
        self._unread = Readback(overflow)
        self._reads_at_once = batch_check.is_on_host(overflow)

    def after_step(self) -> None:
        if self._reads_at_once:
            self.catch_up()

    def catch_up(self, overflowed: bool | None = None) -> None:
        """Count the last step, if that is still to do. A caller that has read its flag passes it."""
        unread = self._unread
        if unread is None:
            return
        self._unread = None
        self._counts.last_step_skipped = unread.read() if overflowed is None else overflowed
        if self._counts.last_step_skipped:
            self._count_skipped_step()
        else:
            self._count_good_step()

    def _count_good_step(self) -> None:
        counts, precision = self._counts, self._precision
        counts.hopeless_steps = 0
        counts.good_steps += 1
        is_time_to_grow = counts.good_steps % precision.growth_interval == 0
        if is_time_to_grow or precision.consecutive_hysteresis:
            counts.patience = precision.hysteresis
        if is_time_to_grow and self._is_dynamic:
            self._scale *= 2

    def _count_skipped_step(self) -> None:
        counts, precision = self._counts, self._precision
        counts.skipped_steps += 1
        counts.good_steps = 0
        if not self._is_dynamic or self._scale <= precision.min_scale:
            counts.hopeless_steps += 1
        elif counts.patience > 1:
            counts.patience -= 1
        else:
            self._scale = max(self._scale / 2, precision.min_scale)
        scale = f"; the loss scale is {self._scale:g}" if self.scales else ""
        if counts.hopeless_steps >= precision.max_skipped_steps:
            raise NonFiniteError(f"gradients were not finite for {counts.hopeless_steps} steps in a row{scale}")
        message = f"autotp: skipped a step whose gradients were not finite ({counts.skipped_steps} so far){scale}"
        warnings.warn(message, SkippedStepWarning, stacklevel=2)


class _ScaleGradient(torch.autograd.Function):
    """At an output: widens it to float32, and multiplies its gradient by the loss scale."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scaler: Scaler) -> Tensor:
        ctx.scaler = scaler
        return tensor.to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad * ctx.scaler.scale, None


class _UnscaleGradient(torch.autograd.Function):
    """At an input: divides its gradient by the loss scale."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scaler: Scaler) -> Tensor:
        ctx.scaler = scaler
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad / ctx.scaler.scale, None
