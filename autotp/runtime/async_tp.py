"""Whether a model can use torch's async TP, whose fused products and collectives need symmetric memory."""

from __future__ import annotations

import itertools
import socket
import weakref
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from autotp.passes.redistribute import Group
from autotp.passes.torch_internals import symmetric_memory_is_mocked

from .context import Context

_decided: weakref.WeakKeyDictionary[Context, bool] = weakref.WeakKeyDictionary()


def uses_async_tp(context: Context, device: torch.device) -> bool:
    """Whether async TP was asked for and can be used.

    The first call is made by all ranks of a tp group, which then all warn if they cannot do as they were asked.
    """
    if not context.options.async_tp or context.mesh["tp"].size == 1:
        return False
    if context not in _decided:
        obstacle = _obstacle(context, device)
        _decided[context] = obstacle is None
        if obstacle:
            context.slow_paths.warn_once("async_tp", f"async_tp=True has no effect: {obstacle}")
    return _decided[context]


def token_group(context: Context, device: torch.device) -> Group:
    """The tp group, with the number of chunks in which it deals tokens. torch's fused ops deal them in one."""
    chunks = 1 if uses_async_tp(context, device) else context.options.chunks
    return replace(context.tp_group, chunks=chunks)


def _obstacle(context: Context, device: torch.device) -> str | None:
    """What keeps async TP from being used, and what to do about it."""
    tp = context.mesh["tp"]
    if not context.options.sequence_parallel:
        return "it fuses the collectives of sequence parallelism. Pass sequence_parallel=True as well"
    instead = "Leave it out; chunks= overlaps collectives on any backend"
    is_mocked = symmetric_memory_is_mocked()
    if not is_mocked and (device.type != "cuda" or "nccl" not in dist.get_backend_config(tp.group)):
        return f"symmetric memory needs GPUs and NCCL. {instead}"
    locations: list[Any] = [None] * tp.size
    dist.all_gather_object(locations, (socket.gethostname(), device.index), tp.host_group)
    hosts, gpus = zip(*locations, strict=True)
    if len(set(hosts)) > 1:
        return "the tp group spans several hosts, and symmetric memory does not. Choose a tp that fits one host"
    if is_mocked:
        return None
    if len(set(gpus)) < len(gpus):
        return "symmetric memory needs each rank to see the others' GPUs. Give all ranks one CUDA_VISIBLE_DEVICES"
    if not all(torch.cuda.can_device_access_peer(gpu, peer) for gpu, peer in itertools.permutations(gpus, 2)):
        return f"symmetric memory needs GPUs that can read each other's memory, as over NVLink. {instead}"
    return None
