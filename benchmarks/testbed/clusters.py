"""Stand-ins for what only a cluster has: many ranks, and storage that refuses to rename."""

import builtins
import contextlib
import errno
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from autotp.checkpoint import folder, rank_file, tensor_files
from autotp.core import mesh
from autotp.core.layout import Layout
from autotp.core.mesh import Mesh
from autotp.core.ranks import agreement
from autotp.passes.placement import deal, place


def open_sockets():
    links = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{name}"))
    return sum(link.startswith("socket:") for link in links)


def connections_a_rank(size):
    """After the exchanges that start-up, saving and loading make over all ranks. Ranks are threads with gloo groups."""
    store, before, everyone = dist.HashStore(), open_sockets(), threading.Barrier(size)

    def rank(number):
        group = dist.ProcessGroupGloo(store, number, size, timedelta(minutes=5))
        assert agreement.difference({"a": "b"}, group) is None
        assert agreement.text_of_first("x" * (number > 1), group) == (2, "x")
        assert len(agreement.gather_json(number, group)) == size
        everyone.wait()
        count = open_sockets() if number == 0 else None
        everyone.wait()
        return count

    with mock.patch.dict(os.environ), ThreadPoolExecutor(size) as pool:
        mesh._connect_lazily(size)
        counts = list(pool.map(rank, range(size)))
    return (counts[0] - before) / size - 1  # one listens


def layout_at(rank, size, shape, tp=8):
    return Layout("w", shape, place(deal(shape[0], tp)), Mesh.seen_by(rank, dp=size // tp, tp=tp), size // tp)


def write_as_ranks(path, size, tensors):
    """The checkpoint that so many ranks would write at tp=8 and stage 3."""
    data = folder.new_data_folder_name()
    (path / data).mkdir(parents=True)
    written = []
    for rank in range(size):
        file = rank_file.RankFile(rank)
        for name, whole in tensors.items():
            layout = layout_at(rank, size, tuple(whole.shape))
            file.add_tensor(f"weights/{name}", layout.local_of(whole), layout)
        if rank == 0:
            file.add_value("shared", {"weights": {name: name for name in tensors}, "optimizer": None})
        written.append(file.write(path, f"{data}/rank-{rank}.safetensors"))
    folder.commit(path, folder.Manifest(saved_at=0, tp=8, dp=size // 8, files=written))


def read_as_rank(path, rank, size, tensors):
    """Load one rank's shards and check them. Returns the files that it opened and the bytes that it read."""

    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    before = bytes_read()
    with mock.patch.object(tensor_files, "read_header", side_effect=tensor_files.read_header) as headers:
        contents = rank_file.read(path, Mesh.seen_by(rank, dp=size))
        for name, whole in tensors.items():
            layout = layout_at(rank, size, tuple(whole.shape))
            assert (
                contents.weights[name].read_into(torch.empty(layout.local_shape), layout).equal(layout.local_of(whole))
            )
    return headers.call_count + 1, bytes_read() - before


class _Sequential(io.BufferedWriter):
    def seek(self, *_):
        raise OSError(errno.EINVAL, "out-of-order write")


@contextlib.contextmanager
def like_an_object_store():
    """Nothing can be renamed or linked, and a file can be written only once, from its start to its end."""
    stock = io.open

    def refuse(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def open_once(file, mode="r", *args, **kwargs):
        if ("r" in mode and "+" not in mode) or isinstance(file, int) or os.fspath(file).startswith("/dev"):
            return stock(file, mode, *args, **kwargs)
        if os.path.exists(file):
            raise OSError(errno.EPERM, "Operation not permitted")
        return _Sequential(io.FileIO(file, "w")) if "b" in mode else stock(file, mode, *args, **kwargs)

    with (
        mock.patch.multiple(os, rename=refuse, replace=refuse, link=refuse, symlink=refuse),
        mock.patch.object(io, "open", open_once),
        mock.patch.object(builtins, "open", open_once),
    ):
        yield
