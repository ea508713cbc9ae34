"""Keep track of what optimizers do to the weights, so that the next forward knows which copies to renew."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from autotp.passes import torch_internals as internals

from .weight import Weight

Stamp = tuple[int, int]


class UpdateTracker:
    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights = {id(weight.parameter): weight for weight in weights}
        self._steps = 0  # of any optimizer; fused ones do not advance version counters
        self._cast: list[Weight] = []  # those that the running step also writes in the compute type

    def stamp(self, weight: Weight) -> Stamp:
        """A value that changes whenever the weight may have."""
        return internals.version_of(weight.parameter), self._steps

    def begin_step(self) -> None:
        self._cast.clear()

    def claim_cast_target(self, parameter: Tensor) -> Tensor | None:
        """The weight's ``cast_target``, if it is up to date. The caller must write whatever it changes there too."""
        weight = self._weights[id(parameter)]
        if weight.is_stale:
            return None
        target = weight.cast_target()
        if target is not None:
            self._cast.append(weight)
        return target

    def end_step(self, parameters: Sequence[Tensor]) -> None:
        """An optimizer has stepped, whose parameters in this model are ``parameters``."""
        self._steps += 1
        for parameter in parameters:
            weight = self._weights.get(id(parameter))
            may_have_moved = parameter.requires_grad or parameter.grad is not None
            if weight and may_have_moved:
                weight.note_step()
        for weight in self._cast:
            weight.note_step_with_cast()
