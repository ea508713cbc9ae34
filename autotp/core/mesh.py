"""The ranks, arranged as a grid with named axes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import sys
import weakref
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autotp.passes.redistribute import Group

from . import agreement, meeting, watchdog
from .errors import UsageError
from .options import require_count

AXES = ("dp", "tp")  # outermost first, so that the ranks of a tp group are neighbours
_WITH_SECOND_GROUP = ("dp",)  # ZeRO reduces gradients while it gathers weights
_TEXT_BYTES = 2048
_WITH_NCCL = "cpu:gloo,cuda:nccl"


@dataclass(frozen=True)
class Topology:
    """Where this rank sits. Neighbouring ranks form a tp group. ``mesh`` is ``None`` without a process group."""

    tp: int = 1
    dp: int = 1
    tp_rank: int = 0
    dp_rank: int = 0
    mesh: DeviceMesh | None = None


@dataclass(frozen=True)
class Axis:
    """One axis of the mesh as this rank sees it: the ranks that differ from it along that axis alone."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None
    host_group: dist.ProcessGroup | None = None  # carries small CPU tensors, even beside NCCL
    second_group: dist.ProcessGroup | None = None  # for collectives that must not queue behind those of ``group``

    def group_for(self, tensor: torch.Tensor) -> dist.ProcessGroup | None:
        return self.host_group if tensor.is_cpu else self.group

    @functools.cached_property
    def for_passes(self) -> Group:
        """The axis as plain data, which a graph can hold."""
        return Group(self.group.group_name if self.group else "", self.rank, self.size)


@dataclass(frozen=True, eq=False)
class Mesh:
    """All ranks as a grid with named axes, outermost first. ``mesh["tp"].size`` is the size of a tp group."""

    axes: Mapping[str, Axis]
    world_host: dist.ProcessGroup | None = None  # all ranks, for small CPU tensors
    device_mesh: DeviceMesh | None = None
    # With ZeRO's ``group_size``, dp is a grid itself: neighbours share one copy, and the copies lie across.
    within_group: Axis | None = None
    across_groups: Axis = Axis()

    @staticmethod
    def seen_by(rank: int, **sizes: int) -> Mesh:
        """A rank's place in a grid, without process groups. An axis that is left out has one rank."""
        axes = {}
        for name in reversed(AXES):
            size = sizes.get(name, 1)
            rank, place = divmod(rank, size)
            axes[name] = Axis(size, place)
        return Mesh({name: axes[name] for name in AXES})

    def __getitem__(self, name: str) -> Axis:
        return self.axes[name]

    @property
    def sharding(self) -> Axis:
        """The dp ranks over which ZeRO shards."""
        return self.within_group or self["dp"]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: axis.size for name, axis in self.axes.items()}

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    @functools.cached_property
    def rank(self) -> int:
        rank = 0
        for axis in self.axes.values():
            rank = rank * axis.size + axis.rank
        return rank

    @functools.cached_property
    def topology(self) -> Topology:
        places = {f"{name}_rank": axis.rank for name, axis in self.axes.items()}
        return Topology(**self.sizes, **places, mesh=self.device_mesh)

    def on_host(self) -> Mesh:
        """The same ranks, with groups that carry CPU tensors."""
        axes = {name: replace(axis, group=axis.host_group) for name, axis in self.axes.items()}
        return replace(self, axes=axes, within_group=replace(self.sharding, group=self.sharding.host_group))

    def meet(self, call: str) -> None:
        """Before a collective that users tend to make on one rank alone: wait for all, or say who is missing."""
        if self.size > 1:
            meeting.meet(call, self.rank, self.size)

    def take_from_first(self, tensor: torch.Tensor) -> None:
        """Overwrite a tensor with rank 0's, if it differs. A write would make a mapped file's pages this rank's own."""
        if self.size == 1 or not tensor.numel():
            return
        own = tensor.detach().contiguous().view(-1).view(torch.uint8)
        first = own if self.rank == 0 else torch.empty_like(own)
        dist.broadcast(first, 0, self.world_host if tensor.is_cpu else None)
        if self.rank > 0 and not first.equal(own):
            tensor.detach().copy_(first.view(tensor.dtype).view(tensor.shape))

    def exchange(self, text: str) -> list[str]:
        """Every rank's text, cut to a few lines' length."""
        if self.size == 1:
            return [text]
        mine = torch.tensor(list(text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")), dtype=torch.uint8)
        assert self.world_host is not None
        texts = agreement.gather_bytes(mine, self.world_host)
        return [each.numpy().tobytes().rstrip(b"\0").decode(errors="ignore") for each in texts]

    def require_same(self, what: str, items: Mapping[str, object]) -> None:
        """Raise on every rank unless all of them give the same items."""
        texts = {key: str(value) for key, value in items.items()}
        if self.size > 1 and self.world_host and (found := agreement.difference(texts, self.world_host)):
            raise UsageError(f"{what} differs between the ranks: {found}. Every rank must pass the same")


# Both are kept by the world's process group, which a script may end and make anew.
_meshes: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Hashable, Mesh]] = weakref.WeakKeyDictionary()
_background_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def join_process_group(store: dist.Store | None = None) -> bool:
    """Use the existing process group, or join the one that torchrun describes. False if there is neither."""
    if not dist.is_initialized() and "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        gpus = torch.cuda.device_count()
        if gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % gpus)
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group(_WITH_NCCL if gpus else "gloo", store=store, rank=rank, world_size=size)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.is_initialized()


def local_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def arrange(tp: int, device: torch.device) -> Mesh:
    """The mesh with tp groups of this size. Its process groups are made once. Every rank must call this."""
    require_count("tp", tp)
    if not join_process_group():
        if tp == 1:
            return Mesh.seen_by(0)
        script = os.path.basename(sys.argv[0]) if sys.argv[0].endswith(".py") else "your_script.py"
        raise UsageError(
            f"tp={tp} needs {tp} processes, and this one was not started by a launcher. "
            f"Run: torchrun --nproc-per-node {tp} {script}"
        )
    world = dist.get_world_size()
    if world % tp:
        fits = ", ".join(str(size) for size in range(1, world + 1) if world % size == 0)
        raise UsageError(f"tp={tp} does not divide the world size {world}. Use one of {fits}, or start other ranks")
    assert dist.group.WORLD is not None
    meshes = _meshes.setdefault(dist.group.WORLD, {})
    if (tp, device.type) not in meshes:
        meshes[tp, device.type] = _connect(Mesh.seen_by(dist.get_rank(), dp=world // tp, tp=tp), device)
    return meshes[tp, device.type]


def with_shard_groups(mesh: Mesh, group_size: int | None) -> Mesh:
    """The mesh in which ZeRO shards over so many dp ranks. Its groups are made once. Every rank must call this."""
    dp = mesh["dp"]
    if group_size is None or group_size >= dp.size:
        return mesh
    if dp.size % group_size:
        raise UsageError(f"group_size={group_size} does not divide dp={dp.size}, the number of tp groups")
    assert dist.group.WORLD is not None
    meshes = _meshes[dist.group.WORLD]
    if (mesh, group_size) not in meshes:
        grid = torch.arange(mesh.size).view(-1, group_size, mesh["tp"].size)
        copy_number, place = divmod(dp.rank, group_size)
        within_lines, across_lines = (grid.movedim(dim, -1).flatten(0, 1) for dim in (1, 0))
        group, second_group = (_my_group(within_lines, _device_backend()) for _ in range(2))
        host_group = group if _carries_cpu() else _my_group(within_lines, "gloo")
        within = Axis(group_size, place, group, host_group, second_group)
        across = Axis(len(grid), copy_number, _my_group(across_lines, _device_backend()))
        meshes[mesh, group_size] = replace(mesh, within_group=within, across_groups=across)
    return meshes[mesh, group_size]


def _device_backend() -> str | None:
    """gloo would carry a GPU's tensors through the host, and lacks some collectives for them."""
    return _WITH_NCCL if torch.cuda.is_available() and "cuda:gloo" in dist.get_backend_config() else None


def _carries_cpu() -> bool:
    return "cpu" in dist.get_backend_config()


def _connect(mesh: Mesh, device: torch.device) -> Mesh:
    """Give each axis its process groups."""
    if mesh.size > 1:
        watchdog.start()
    grid = torch.arange(mesh.size).view(*mesh.sizes.values())
    backend = _device_backend()
    overrides = ((backend, None),) * len(AXES)
    device_mesh = DeviceMesh(device.type, grid, mesh_dim_names=AXES, backend_override=overrides)
    carries_cpu = _carries_cpu()
    axes = {}
    for dim, (name, axis) in enumerate(mesh.axes.items()):
        lines = grid.movedim(dim, -1).reshape(-1, axis.size)
        group = device_mesh.get_group(name)
        host_group = group if carries_cpu else _my_group(lines, "gloo")
        second_group = _my_group(lines, backend) if name in _WITH_SECOND_GROUP and axis.size > 1 else None
        axes[name] = replace(axis, group=group, host_group=host_group, second_group=second_group)
    world_host = dist.group.WORLD if carries_cpu else _my_group(grid.view(1, -1), "gloo")
    return Mesh(axes, world_host, device_mesh)


def _my_group(lines: torch.Tensor, backend: str | None) -> dist.ProcessGroup:
    """Make a process group of each row of ranks, and return the one that this rank is in."""
    return dist.new_subgroups_by_enumeration(lines.tolist(), backend=backend)[0]


def for_background(mesh: Mesh) -> Mesh:
    """The same ranks on a host group of their own, so that a thread can use it. Every rank must call this."""
    if mesh.size == 1:
        return mesh
    assert dist.group.WORLD is not None
    if dist.group.WORLD not in _background_groups:
        _background_groups[dist.group.WORLD] = _my_group(torch.arange(mesh.size).view(1, -1), "gloo")
    return replace(mesh, world_host=_background_groups[dist.group.WORLD])


def everyone() -> Mesh:
    """All ranks, for exchanging messages before any of them is trusted to want the same mesh."""
    return arrange(1, torch.device("cpu"))


@contextlib.contextmanager
def shared_errors(mesh: Mesh | None = None) -> Iterator[None]:
    """A ``UsageError`` on any rank, such as a file missing on one host, is raised on all."""
    mesh, mine = mesh or everyone(), None
    try:
        yield
    except UsageError as error:
        mine = error
    messages = mesh.exchange(str(mine or ""))
    if mine:
        raise mine
    for rank, message in enumerate(messages):
        if message:
            raise UsageError(f"rank {rank}: {message}")
