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


def norm(host: Host, tensors: Sequence[Tensor]) -> Tensor:
    cpu = torch.device("cpu")
    norms = [kernels.norm(run, cpu, host.threads) for _, _, run in host.buckets([[x.contiguous()] for x in tensors])]
    return torch.linalg.vector_norm(torch.stack([torch.zeros((), dtype=torch.float64), *norms]))


def apply(host: Host, updates: Sequence[Update], targets: Sequence[Tensor | None], scale: Tensor | None) -> None:
    """Each target receives its new weight, on whatever device and in whatever type it has."""
    if scale is not None and not scale.isfinite():
        return
    groups = [u.tensors() for u in updates]
    for index, span, (master, grad, first, second, own) in host.buckets(groups, written=(0, 2, 3, 4)):
        whole, target = updates[index], targets[index]
        staged = None if target is None else host.staging(master.shape, target.dtype)
        casts = own is None and staged is not None and staged.dtype != master.dtype
        part = dataclasses.replace(
            whole, master=master, grad=grad, first=first, second=second, copy=staged if casts else own,
            step=whole.step.clone(), seed=whole.seed + 7919 * span.start,
        )  # fmt: skip
        kernels.apply([part], scale, host.threads)
        if target is not None and staged is not None:
            host.put(target.view(-1)[span], staged if casts else staged.copy_(master if own is None else own))
    internals.add_each_([u.step for u in updates], 1)
