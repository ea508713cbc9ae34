"""What a training loop needs once ranks see different data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import Dataset, DistributedSampler

from autotp.zero.scaling import StepStatus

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
    """The same rows for the ranks of a tp group, different ones across dp. Takes ``DistributedSampler``'s options."""
    topology = require_context(model).mesh.topology
    return DistributedSampler(dataset, num_replicas=topology.dp, rank=topology.dp_rank, **options)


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
