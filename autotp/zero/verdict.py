"""Decide, on the device, whether a step is skipped because a gradient is not finite."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from autotp.core.mesh import Mesh
from autotp.core.options import Precision
from autotp.passes import torch_internals as internals

from .loss_scale.scaling import Scaler
from .weight import Weight


class _Progress(enum.Enum):
    OPEN = enum.auto()  # the gradients have changed since they were last judged
    AWAITS_NORM = enum.auto()  # the optimizer takes the norm of all gradients anyway, and will report it
    REACHED = enum.auto()  # the scaler has been told


class Verdict:
    """The verdict on the present gradients. Several optimizers that step on them share it."""

    def __init__(self, weights: Sequence[Weight], precision: Precision, mesh: Mesh, scaler: Scaler) -> None:
        self._parameters = [weight.parameter for weight in weights]
        self.applies = precision.is_mixed and precision.skip_nonfinite and bool(weights)
        self._mesh = mesh
        self._scaler = scaler
        self._state = _Progress.OPEN
        self._overflow: Tensor | None = None

    @property
    def awaits_norm(self) -> bool:
        return self._state is _Progress.AWAITS_NORM

    @property
    def overflow(self) -> Tensor | None:
        """This step's flag on the device, for as long as optimizers have to heed it."""
        return self._overflow

    def reopen(self) -> None:
        """The gradients are changing."""
        self._state = _Progress.OPEN

    def judge(self, covered_by_norm: Collection[int]) -> None:
        """Set ``overflow``, unless the optimizer's norm, over the parameters with these ids, covers all gradients."""
        if not self.applies or self._state is not _Progress.OPEN:
            return
        self._overflow = None
        trained = [parameter for parameter in self._parameters if parameter.grad is not None]
        if trained and all(id(parameter) in covered_by_norm for parameter in trained):
            self._state = _Progress.AWAITS_NORM
            return
        self._state = _Progress.REACHED
        self._overflow = self._find_overflow([parameter.grad for parameter in trained])
        self._scaler.note_step(self._overflow)

    def take_norm(self, grad_norm: Tensor) -> None:
        if self.awaits_norm:
            self._state = _Progress.REACHED
            self._scaler.note_step(~grad_norm.isfinite())

    def heed(self, overflowed: bool) -> None:
        """Take the value of ``overflow``. If it is set, drop the gradients, so that any optimizer changes nothing."""
        self._overflow = None
        if overflowed:
            for parameter in self._parameters:
                parameter.grad = None
        self._scaler.catch_up(overflowed)

    def _find_overflow(self, grads: Sequence[Tensor]) -> Tensor:
        """Whether a gradient on any rank is not finite, as a flag on the parameters' device."""
        grads = [grad for grad in grads if grad.numel()]
        overflow = torch.zeros((), dtype=torch.int32, device=self._parameters[0].device)
        if grads:
            overflow += ~torch.stack(internals.norm_of_each(grads)).isfinite().all()
        return self._mesh.world.max_over_ranks(overflow).bool()
