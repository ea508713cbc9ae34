"""The ranks, arranged as a dp x tp mesh."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autotp.passes.redistribute import Group

from . import agreement, meeting, watchdog
from .errors import UsageError
from .options import require_count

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
class Ranks:
    """A topology with its process groups. The host groups carry small CPU tensors, even beside NCCL."""

    topology: Topology = field(default_factory=Topology)
    tp_group: dist.ProcessGroup | None = None
    dp_group: dist.ProcessGroup | None = None
    tp_host: dist.ProcessGroup | None = None
    dp_host: dist.ProcessGroup | None = None
    world_host: dist.ProcessGroup | None = None
    dp_reductions: dist.ProcessGroup | None = None  # apart from the gathers, so neither waits for the other

    @property
    def tp(self) -> Group:
        return Group(self.tp_group.group_name if self.tp_group else "", self.topology.tp_rank, self.topology.tp)

    def near(self, tensor: torch.Tensor) -> Ranks:
        """The same ranks, with groups that can carry this tensor."""
        return replace(self, tp_group=self.tp_host, dp_group=self.dp_host) if tensor.is_cpu else self

    @property
    def size(self) -> int:
        return self.topology.tp * self.topology.dp

    @property
    def rank(self) -> int:
        return self.topology.dp_rank * self.topology.tp + self.topology.tp_rank

    def meet(self, call: str) -> None:
        """Before a collective that users tend to make on one rank alone: wait for all, or say who is missing."""
        if self.size > 1:
            meeting.meet(call, self.rank, self.size)

    def take_from_first(self, tensor: torch.Tensor) -> None:
        """Overwrite a tensor with rank 0's."""
        if self.size > 1 and tensor.numel():
            packed = tensor.detach().contiguous()
            dist.broadcast(packed.reshape(-1).view(torch.uint8), 0, self.world_host if tensor.is_cpu else None)
            if not tensor.is_contiguous() and not packed.equal(tensor):
                tensor.detach().copy_(packed)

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


_made: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, str], Ranks]] = weakref.WeakKeyDictionary()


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


def arrange(tp: int, device: torch.device) -> Ranks:
    require_count("tp", tp)
    if not join_process_group():
        if tp == 1:
            return Ranks()
        script = os.path.basename(sys.argv[0]) if sys.argv[0].endswith(".py") else "your_script.py"
        raise UsageError(
            f"tp={tp} needs {tp} processes, and this one was not started by a launcher. "
            f"Run: torchrun --nproc-per-node {tp} {script}"
        )
    world, rank = dist.get_world_size(), dist.get_rank()
    if world % tp:
        fits = ", ".join(str(size) for size in range(1, world + 1) if world % size == 0)
        raise UsageError(f"tp={tp} does not divide the world size {world}. Use one of {fits}, or start other ranks")
    assert dist.group.WORLD is not None
    made = _made.setdefault(dist.group.WORLD, {})
    if (tp, device.type) not in made:
        if world > 1:
            watchdog.start()
        grid = torch.arange(world).view(-1, tp)
        # gloo would carry a GPU's tensors through the host, and lacks some collectives for them.
        backend = _WITH_NCCL if torch.cuda.is_available() and "cuda:gloo" in dist.get_backend_config() else None
        mesh = DeviceMesh(device.type, grid, mesh_dim_names=("dp", "tp"), backend_override=((backend, None),) * 2)
        tp_group, dp_group = mesh.get_group("tp"), mesh.get_group("dp")
        hosts = tp_group, dp_group, dist.group.WORLD
        if "cpu" not in dist.get_backend_config():
            hosts = _group(grid, "gloo"), _group(grid.T, "gloo"), _group(grid.view(1, -1), "gloo")
        topology = Topology(tp, world // tp, rank % tp, rank // tp, mesh)
        reductions = _group(grid.T, backend) if world > tp else None
        made[tp, device.type] = Ranks(topology, tp_group, dp_group, *hosts, reductions)
    return made[tp, device.type]


def _group(rows: torch.Tensor, backend: str | None = None) -> dist.ProcessGroup:
    return dist.new_subgroups_by_enumeration(rows.tolist(), backend=backend)[0]


def for_background(ranks: Ranks) -> Ranks:
    """The same ranks on a host group of their own, so that a thread can use it. Every rank must call this."""
    if ranks.size == 1:
        return ranks
    assert dist.group.WORLD is not None
    made = _made[dist.group.WORLD]
    if (0, "background") not in made:
        made[0, "background"] = Ranks(world_host=_group(torch.arange(ranks.size).view(1, -1), "gloo"))
    return replace(ranks, world_host=made[0, "background"].world_host)


def everyone() -> Ranks:
    """All ranks, for exchanging messages before any of them is trusted to want the same mesh."""
    return arrange(1, torch.device("cpu"))


@contextlib.contextmanager
def shared_errors(ranks: Ranks | None = None) -> Iterator[None]:
    """A ``UsageError`` on any rank, such as a file missing on one host, is raised on all."""
    ranks, mine = ranks or everyone(), None
    try:
        yield
    except UsageError as error:
        mine = error
    messages = ranks.exchange(str(mine or ""))
    if mine:
        raise mine
    for rank, message in enumerate(messages):
        if message:
            raise UsageError(f"rank {rank}: {message}")
