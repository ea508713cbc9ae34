"""Keep ``Trainer``'s loss that of one device, whether or not the model divides by ``num_items_in_batch``.

``Trainer`` counts the items of all dp ranks, and multiplies the loss by dp to undo the mean of the gradients. That is
dp times too much for a loss that ignores the count, such as a classifier's. So here the count is divided by dp, and the
loss is left alone.
"""

from __future__ import annotations

from typing import Any

from autotp.runtime.context import require_context

_Trainer: Any = object  # the class that comes next in the subclass's order


class _OneDevicesLoss(_Trainer):
    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        dp = self.accelerator.num_processes
        if num_items_in_batch is None or dp == 1 or not self.args.average_tokens_across_devices:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        self.args.average_tokens_across_devices = False
        try:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch / dp)
        finally:
            self.args.average_tokens_across_devices = True

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """``Trainer`` logs the mean of what the ranks return, so each returns its loss as backward weighted it."""
        loss = super().training_step(*args, **kwargs)
        coordinator = require_context(self.model).coordinator
        return coordinator.shares.as_weighed(loss, coordinator.scaler.scale) if coordinator else loss


def with_one_devices_loss(base: type) -> tuple[type, ...]:
    """Bases that put this just before ``Trainer``, so that a subclass's ``compute_loss`` gets the count as it is."""
    import transformers

    stock = type("Trainer", (_OneDevicesLoss, transformers.Trainer), {})
    return (stock,) if base is transformers.Trainer else (base, stock)
