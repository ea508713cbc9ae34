"""Evaluate a short last batch as one process does. accelerate fills it with rows from the start of the data.

It drops those rows' predictions again, but they would stay in each rank's loss. So a rank collates only its real rows.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

_IGNORED = -100
_Trainer: Any = object  # the class that comes next in the subclass's order


class WithoutRepeatedRows(_Trainer):
    _evaluated: Any = None  # the loader
    _count_factor = 1
    _has_counted = False

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """``Seq2SeqTrainer`` would keep the repeated rows' predictions."""
        self.gather_function = lambda x: self.accelerator.gather_for_metrics(x, self.args.eval_use_gather_object)
        self._evaluated = dataloader
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._evaluated, self.accelerator.has_uneven_rows = None, False

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        real_rows = self._real_rows_of_last_batch()
        if real_rows is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        self.accelerator.has_uneven_rows, self._has_counted = True, False
        loss, *rest = super().prediction_step(model, self._last_batch(real_rows), *args, **kwargs)
        if loss is None or not self._has_counted:
            return loss, *rest
        # A loss that is divided by all ranks' count of labels is a term of one process's. Another count tells.
        self._count_factor = 2
        try:
            other, *_ = super().prediction_step(model, self._last_batch(real_rows), *args, **kwargs)
        finally:
            self._count_factor = 1
        term, other = (each.nan_to_num(0) * (real_rows > 0) for each in (loss, other))
        total, other_total = self.accelerator.reduce(torch.stack([term, other]), "mean")
        return total if other_total.abs() < 0.75 * total.abs() else loss, *rest

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        if self.accelerator.has_uneven_rows and kwargs.get("num_items_in_batch") is not None:
            self._has_counted = True
            kwargs["num_items_in_batch"] = kwargs["num_items_in_batch"] * self._count_factor
        return super().compute_loss(*args, **kwargs)

    def _real_rows_of_last_batch(self) -> int | None:
        """This rank's, or ``None`` unless the present batch has been filled up on some rank."""
        loader, state = self._evaluated, self.accelerator.gradient_state
        dealer = getattr(loader, "batch_sampler", None)
        if not (getattr(dealer, "even_batches", False) and state.end_of_dataloader and state.remainder > 0):
            return None
        rows = loader.total_batch_size // self.accelerator.num_processes
        return min(max(state.remainder - self.accelerator.process_index * rows, 0), rows)

    def _last_batch(self, real_rows: int) -> Any:
        """A rank without rows must still run forward, on one that has no labels."""
        loader = self._evaluated
        [indices] = deque(loader.batch_sampler, maxlen=1)
        batch = loader.collate_fn([loader.dataset[index] for index in itertools.islice(indices, max(real_rows, 1))])
        for name in ("labels", "shift_labels") if isinstance(batch, MutableMapping) and not real_rows else ():
            if isinstance(labels := batch.get(name), Tensor) and not labels.is_floating_point():
                batch[name] = torch.full_like(labels, _IGNORED)
        return batch
