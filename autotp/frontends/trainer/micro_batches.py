"""Under pp, let the batches that a ``Trainer`` accumulates be the micro-batches of one call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from autotp.runtime.context import require_context
from autotp.runtime.pipeline.micro_batches import GIVEN

_Trainer: Any = object  # the class that comes next in the subclass's order


class AccumulatingInPipeline(_Trainer):
    """That is the same sum only if the model divides by ``num_items_in_batch``, which its first step shows."""

    _held: tuple[Any, ...] = ()
    _joins: bool = False  # the batches of this step

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        pipeline = require_context(self.model).pipeline
        if not (pipeline and self._has_plain_loss(inputs, num_items_in_batch)) or pipeline.habits.takes_mean:
            return super().training_step(model, inputs, num_items_in_batch)
        if not self._joins:
            self._joins = self.accelerator.sync_gradients
            return super().training_step(model, {GIVEN: [inputs]}, num_items_in_batch)
        self._held += (inputs,)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._held = list(self._held), ()
        return super().training_step(model, {GIVEN: batches}, num_items_in_batch * len(batches))

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The pipeline takes the mean of what ``Trainer`` adds up."""
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        return loss * len(inputs[GIVEN]) if isinstance(inputs, Mapping) and GIVEN in inputs else loss

    def _has_plain_loss(self, inputs: Any, count: Any) -> bool:
        others = [base for base in type(self).__mro__ if not base.__module__.startswith(("autotp.", "transformers."))]
        is_own = any(name in vars(owner) for owner in (self, *others) for name in ("compute_loss", "training_step"))
        is_own |= bool(self.compute_loss_func or self.label_smoother)
        is_summed = self.model_accepts_loss_kwargs and count is not None and isinstance(inputs, Mapping)
        return is_summed and not is_own and self.args.gradient_accumulation_steps > 1
