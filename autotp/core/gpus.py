"""Give each rank of a host a GPU of its own, whoever made the process group."""

from __future__ import annotations

import os
import socket

import torch
from torch import nn

from .mesh import Mesh


def take_gpu(model: nn.Module, mesh: Mesh) -> None:
    """Make this rank's GPU the current one, and move the model there if it sits on a GPU that ranks crowd on.

    A script's own choice stands, unless it leaves two ranks on one GPU. Every rank must call this.
    """
    if not torch.cuda.is_available():
        return
    placed = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    wanted = min(device.index for device in placed) if placed else torch.cuda.current_device()
    index = choose_gpu(wanted, mesh)
    torch.cuda.set_device(index)
    if placed - {torch.device("cuda", index)}:
        model.to(torch.device("cuda", index))


def choose_gpu(wanted: int, mesh: Mesh) -> int:
    host = socket.gethostname()
    hosts = mesh.exchange(host)
    neighbours = [rank for rank, name in enumerate(hosts) if name == host]

    def is_crowded(index: int) -> bool:
        gpus = mesh.exchange(str(torch.cuda.get_device_properties(index).uuid))  # an index depends on what is visible
        return len({gpus[rank] for rank in neighbours}) < len(neighbours)

    index = neighbours.index(mesh.rank) % torch.cuda.device_count() if is_crowded(wanted) else wanted
    if is_crowded(index):  # NCCL refuses two ranks on one GPU of one host, and takes this for the host's name
        os.environ.setdefault("NCCL_HOSTID", f"{host}-{mesh.rank}")
    return index
