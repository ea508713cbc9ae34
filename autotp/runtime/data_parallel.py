"""What a training loop needs once ranks see different data."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import Dataset, DistributedSampler

from autotp.serving.history import UPDATES, History
from autotp.zero.loss_scale.scaling import StepStatus

from .context import require_context


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """As DDP's: a backward inside does not communicate over dp, and the next one outside reduces the sum.

    At stages 2 and 3 no rank keeps whole gradients, so each backward reduces as usual. The result is the same.
    """
    coordinator = require_context(model).coordinator
    with coordinator.reducer.no_sync() if coordinator else contextlib.nullcontext():
        yield


def sampler(model: nn.Module, dataset: Dataset[Any], **options: Any) -> DistributedSampler[Any]:
    """The same rows for the ranks of a tp group, different ones across dp. Takes ``DistributedSampler``'s options.

    It shuffles anew for each epoch, without ``set_epoch``.
    """
    context = require_context(model)
    return _Sampler(
        dataset, context.history, num_replicas=context.mesh["dp"].size, rank=context.mesh["dp"].rank, **options
    )


class _Sampler(DistributedSampler[Any]):
    """A pass is an epoch if it gave all its rows or the model was updated. So a look at one batch changes nothing."""

    def __init__(self, dataset: Dataset[Any], history: History, **options: Any) -> None:
        super().__init__(dataset, **options)
        self._history = weakref.ref(history)
        self._updates_before: int | None = None  # the pass of the present epoch, if it has begun
        self._has_ended = False

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._updates_before, self._has_ended = None, False

    def __iter__(self) -> Iterator[Any]:
        history = self._history()
        updates = history.finished(UPDATES) if history else 0
        if self._has_ended or self._updates_before not in (None, updates):
            self.set_epoch(self.epoch + 1)
        self._updates_before = updates
        for number, index in enumerate(super().__iter__(), 1):
            self._has_ended = number == len(self)
            yield index

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_history": type(None)}  # which gives ``None`` when it is called


def loss_denominator(model: nn.Module, tokens: int | Tensor) -> float:
    """What to divide each summed loss by, so that the step follows the mean over all ranks' tokens.

    ``tokens`` counts this rank's labels over all micro-batches of the step. Every rank must call this.
    """
    mesh = require_context(model).mesh
    total = torch.tensor(float(tokens), dtype=torch.float64)
    if mesh["dp"].size > 1:
        dist.all_reduce(total, group=mesh["dp"].host_group)
    all_tokens = total.item() or 1.0  # a step without labels then gives zeros, not NaN
    return all_tokens / mesh["dp"].size


def keep_mean_of_means(model: nn.Module) -> None:
    """Let each dp rank's loss weigh the same, however many labels it has. Every rank must call this."""
    if coordinator := require_context(model).coordinator:
        coordinator.shares.is_on = False


def step_status(model: nn.Module) -> StepStatus:
    """How many optimizer steps were skipped for gradients that were not finite, and the loss scale."""
    return require_context(model).scaler.status
