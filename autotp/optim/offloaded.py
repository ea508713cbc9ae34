"""The CPU kernels on offloaded tensors, a bucket at a time, so that copies and file access overlap the arithmetic."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from autotp.passes import torch_internals as internals
from autotp.zero.offload.host import Host

from . import kernels
from .update import Update

_WRITTEN = (0, 2, 3, 4)  # all of ``Update.tensors`` but the gradient
_SEED_STRIDE = 7919  # a prime, so that each bucket is rounded with other noise


def norm(host: Host, tensors: Sequence[Tensor]) -> Tensor:
    """The 2-norm of tensors that may be in files, in float64."""
    norms = [torch.zeros((), dtype=torch.float64)]
    for _, _, bucket in host.buckets([[tensor.contiguous()] for tensor in tensors]):
        norms.append(kernels.norm(bucket, torch.device("cpu"), host.threads))
    return torch.linalg.vector_norm(torch.stack(norms))


def apply(host: Host, updates: Sequence[Update], targets: Sequence[Tensor | None], scale: Tensor | None) -> None:
    """Run the updates. Each target receives its new weight, on whatever device and in whatever type it has."""
    if scale is not None and not scale.isfinite():
        return
    for index, span, bucket in host.buckets([update.tensors() for update in updates], _WRITTEN):
        part = _part_of(updates[index], span, bucket)
        target = targets[index]
        if target is None:
            kernels.apply([part], scale, host.threads)
        else:
            _apply_and_send(host, part, scale, target.view(-1)[span])
    internals.add_each_([update.step for update in updates], 1)


def _part_of(update: Update, span: slice, bucket: Sequence[Tensor]) -> Update:
    """The update of one bucket. It has a step count of its own, as the kernel advances that each time."""
    master, grad, first, second, copy = bucket
    seed = update.seed + _SEED_STRIDE * span.start
    return dataclasses.replace(
        update, master=master, grad=grad, first=first, second=second, copy=copy, step=update.step.clone(), seed=seed
    )


def _apply_and_send(host: Host, part: Update, scale: Tensor | None, target: Tensor) -> None:
    staged = host.staging(part.master.shape, target.dtype)
    kernel_can_cast = part.copy is None and staged.dtype != part.master.dtype
    if kernel_can_cast:
        part.copy = staged
    kernels.apply([part], scale, host.threads)
    if not kernel_can_cast:
        staged.copy_(part.master if part.copy is None else part.copy)
    host.put(target, staged)
