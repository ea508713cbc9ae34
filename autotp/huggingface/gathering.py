"""Bring a sharded model's whole tensors to rank 0, each at the moment when rank 0 asks for it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autotp.checkpoint import tensor_files
from autotp.checkpoint.boxes import Box, owned_boxes
from autotp.checkpoint.model_state import layout_on, mesh_of, named_tensors, names_by_first_name
from autotp.checkpoint.stored import Stored
from autotp.core.mesh import Mesh, shared_errors
from autotp.zero.offload.swap import unmap_pages

_NO_MORE = -1  # in place of a tensor's number


@contextlib.contextmanager
def on_first_rank(model: nn.Module, call: str) -> Iterator[dict[str, Stored] | None]:
    """Give rank 0 the model's whole tensors under their first names. Every rank must call this.

    The other ranks send what rank 0 reads until it leaves the ``with`` block, and then get ``None``.
    """
    mesh = mesh_of(model)
    mesh.meet(call)
    tensors = named_tensors(model)
    names = list(names_by_first_name(tensors))
    if mesh.rank > 0:
        _serve_requests([tensors[name] for name in names], mesh)
        with shared_errors():
            yield None
        return
    with shared_errors():
        try:
            yield {name: _fetched_when_read(number, tensors[name], mesh) for number, name in enumerate(names)}
        finally:
            _broadcast_request(_NO_MORE, mesh)


def _broadcast_request(number: int, mesh: Mesh) -> int:
    """Return rank 0's number on every rank."""
    message = torch.tensor(number)
    if mesh.size > 1:
        dist.broadcast(message, 0, mesh.world_host)
    return int(message)


def _serve_requests(tensors: list[Tensor], mesh: Mesh) -> None:
    """Send rank 0 the boxes that this rank owns of each tensor that it asks for."""
    while (number := _broadcast_request(0, mesh)) != _NO_MORE:
        local = tensors[number]
        for owned in owned_boxes(layout_on(mesh, local)):
            dist.send(owned.extract(local).cpu().contiguous(), 0, mesh.world_host)
        unmap_pages()


def _fetched_when_read(number: int, local: Tensor, mesh: Mesh) -> Stored:
    layout = layout_on(mesh, local)
    if not layout.is_split:
        return Stored.of(local)
    return Stored.computed(layout.shape, local.dtype, functools.partial(_fetch, number, local, mesh))


def _fetch(number: int, local: Tensor, mesh: Mesh) -> Tensor:
    """On rank 0, ask for a tensor and put it together."""
    _broadcast_request(number, mesh)
    layout = layout_on(mesh, local)
    whole = tensor_files.scratch(layout.shape, local.dtype)
    for rank in range(mesh.size):
        layout_of_rank = dataclasses.replace(layout, mesh=mesh.at(rank))
        for owned in owned_boxes(layout_of_rank):
            if rank == 0:
                values = owned.extract(local).cpu()
            else:
                values = tensor_files.scratch(owned.box.shape, local.dtype)
                dist.recv(values, rank, mesh.world_host)
            whole[Box.whole(layout.shape).selector(owned.box)] = values
    unmap_pages()
    return whole
