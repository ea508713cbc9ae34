"""The ranks, arranged as a grid with named axes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import math
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autotp.passes.redistribute import Group
from autotp.passes.torch_internals import chosen_timeout, own_subgroup

from .errors import UsageError
from .options import Options, require_count
from .ranks import agreement, ending, meeting, restarts, watchdog

AXES = ("pp", "dp", "cp", "tp")  # outermost first: the more that ranks send each other, the nearer they are
_ALWAYS_CONNECTED = ("dp", "tp")  # the ``DeviceMesh`` that users see has these even with one rank
_MOST_CONNECTED = 8  # ranks of a gloo group that all connect to each other at once
_WITH_NCCL = "cpu:gloo,cuda:nccl"
_Made = TypeVar("_Made")


@dataclass(frozen=True)
class Topology:
    """Where this rank sits. Neighbouring ranks form a tp group. ``mesh`` is ``None`` without a process group."""

    tp: int = 1
    dp: int = 1
    tp_rank: int = 0
    dp_rank: int = 0
    mesh: DeviceMesh | None = None
    cp: int = 1
    cp_rank: int = 0
    ep: int = 1
    ep_rank: int = 0
    pp: int = 1
    pp_rank: int = 0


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

    def max_over_ranks(self, values: torch.Tensor) -> torch.Tensor:
        """In place. Of a flag it asks "did any rank?", and on a GPU the host does not wait for the answer."""
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.group_for(values))
        return values

    def any_rank(self, flag: bool) -> bool:
        """``max_over_ranks`` for what the host knows."""
        return bool(self.max_over_ranks(torch.tensor(int(flag), device="cpu")))

    @functools.cached_property
    def for_passes(self) -> Group:
        """The axis as plain data, which a graph can hold."""
        return Group(self.group.group_name if self.group else "", self.rank, self.size)


@dataclass(frozen=True, eq=False)
class Mesh:
    """All ranks as a grid with named axes, outermost first. ``mesh["tp"].size`` is the size of a tp group."""

    axes: Mapping[str, Axis]
    dp_cp: Axis  # the ranks that compute with the same piece of each weight
    cp_tp: Axis  # the ranks that compute the same layers on the same batch
    same_batch: Axis  # those of all stages
    world: Axis  # all ranks. Its group for devices is torch's default one
    device_mesh: DeviceMesh | None = None
    # With ZeRO's ``group_size``, dp_cp is a grid itself: neighbours share one copy, and the copies lie across.
    within_group: Axis | None = None
    across_groups: Axis = Axis()
    ep: Axis = Axis()  # neighbours in dp_cp, which divide the experts between them
    of_experts: Mesh | None = None  # the same, but that its dp_cp has only the ranks that hold the same experts

    @staticmethod
    def seen_by(rank: int, ep: int = 1, **sizes: int) -> Mesh:
        """A rank's place in a grid, without process groups. An axis that is left out has one rank."""
        axes = {}
        for name in reversed(AXES):
            size = sizes.get(name, 1)
            rank, place = divmod(rank, size)
            axes[name] = Axis(size, place)
        return Mesh.of(ep, **axes)

    @staticmethod
    def of(ep: int = 1, **given: Axis) -> Mesh:
        """As ``seen_by``, for a rank whose place along each axis is known."""
        axes = {name: given.get(name, Axis()) for name in AXES}
        cp_tp = _joined(axes["cp"], axes["tp"])
        mesh = Mesh(axes, _joined(axes["dp"], axes["cp"]), cp_tp, _joined(axes["pp"], cp_tp), _joined(*axes.values()))
        if ep == 1:
            return mesh
        copy_number, ep_rank = divmod(mesh.dp_cp.rank, ep)
        of_experts = replace(mesh, dp_cp=Axis(mesh.dp_cp.size // ep, copy_number))
        return replace(mesh, ep=Axis(ep, ep_rank), of_experts=of_experts)

    def at(self, rank: int) -> Mesh:
        """Another rank's place in this grid."""
        return Mesh.seen_by(rank, self.ep.size, **self.sizes)

    def __getitem__(self, name: str) -> Axis:
        return self.axes[name]

    @property
    def sharding(self) -> Axis:
        """The ranks over which ZeRO shards."""
        return self.within_group or self.dp_cp

    @property
    def sizes(self) -> dict[str, int]:
        return {name: axis.size for name, axis in self.axes.items()}

    @property
    def size(self) -> int:
        return self.world.size

    @property
    def rank(self) -> int:
        return self.world.rank

    @functools.cached_property
    def topology(self) -> Topology:
        known: dict[str, Any] = {"mesh": self.device_mesh}
        for name, axis in {**self.axes, "ep": self.ep}.items():
            known |= {name: axis.size, f"{name}_rank": axis.rank}
        return Topology(**{field.name: known[field.name] for field in fields(Topology)})

    def lines(self, *names: str) -> torch.Tensor:
        """A row for each set of ranks that differ only along these axes."""
        dims = [list(self.axes).index(name) for name in names]
        grid = torch.arange(self.size).view(*self.sizes.values())
        return grid.movedim(dims, list(range(-len(dims), 0))).reshape(-1, math.prod(self[name].size for name in names))

    def on_host(self) -> Mesh:
        """The same ranks, with groups that carry CPU tensors."""
        axes = {name: replace(axis, group=axis.host_group) for name, axis in self.axes.items()}
        return replace(self, axes=axes)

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
        dist.broadcast(first, 0, self.world.group_for(tensor))
        if self.rank > 0 and not first.equal(own):
            tensor.detach().copy_(first.view(tensor.dtype).view(tensor.shape))

    def exchange(self, text: str) -> list[str]:
        """Every rank's text. It grows with the ranks, so the texts should be short."""
        if self.size == 1:
            return [text]
        assert self.world.host_group is not None
        return [json.loads(each) for each in agreement.gather_json(text, self.world.host_group)]

    def first_text(self, text: str) -> tuple[int, str] | None:
        """The first rank whose text is not empty, and that text."""
        if self.world.host_group is None or self.size == 1:
            return (0, text) if text else None
        return agreement.text_of_first(text, self.world.host_group)

    def text_of_rank_0(self, text: str) -> str:
        found = self.first_text(text if self.rank == 0 else "")
        return found[1] if found else ""

    def require_same(self, what: str, items: Mapping[str, object]) -> None:
        """Raise on every rank unless all of them give the same items."""
        texts = {key: str(value) for key, value in items.items()}
        if self.size > 1 and self.world.host_group and (found := agreement.difference(texts, self.world.host_group)):
            raise UsageError(f"{what} differs between the ranks: {found}. Every rank must pass the same")


def _joined(*axes: Axis) -> Axis:
    """Several axes as one. The first is the outermost."""
    size, rank = 1, 0
    for axis in axes:
        size, rank = size * axis.size, rank * axis.size + axis.rank
    return Axis(size, rank)


def join_process_group(store: dist.Store | None = None) -> bool:
    """Use the existing process group, or join the one that torchrun describes. False if there is neither."""
    if not dist.is_initialized() and "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        gpus = torch.cuda.device_count()
        if gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % gpus)
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        _connect_lazily(size)
        if store is None and restarts.may_be_restarted():
            store = restarts.fresh_store(*next(dist.rendezvous("env://", timeout=dist.default_pg_timeout)))
        dist.init_process_group(_WITH_NCCL if gpus else "gloo", store=store, rank=rank, world_size=size)
        watchdog.start()  # its exit handler then runs after this one, which may wait
        atexit.register(ending.close_process_group)
    return dist.is_initialized()


def local_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def sizes_in(options: Options) -> dict[str, int]:
    """What ``arrange`` takes. Each axis but dp is an option of the same name."""
    return {name: getattr(options, name) for name in AXES if name != "dp"}


def arrange(device: torch.device, **sizes: int) -> Mesh:
    """The mesh whose axes have these sizes, and whose dp takes the rest. Every rank must call this."""
    for name, size in sizes.items():
        require_count(name, size)
    sizes = {name: sizes[name] for name in reversed(AXES) if sizes.get(name, 1) > 1}
    asked, ranks = " x ".join(f"{name}={size}" for name, size in sizes.items()), math.prod(sizes.values())
    if not join_process_group():
        if ranks > 1:
            raise _not_launched(asked, ranks)
        return Mesh.seen_by(0)
    world = dist.get_world_size()
    if world % ranks:
        raise UsageError(
            f"{asked} does not divide the world size {world}. Use one of {_divisors(world)}, or start other ranks"
        )
    mesh = Mesh.seen_by(dist.get_rank(), 1, dp=world // ranks, **sizes)
    return _made_once((asked, device.type), lambda: _connect(mesh, device))


def divided(mesh: Mesh, group_size: int | None, ep: int) -> Mesh:
    """The mesh in which ZeRO shards over ``group_size`` ranks, and ``ep`` divide the experts. Every rank calls this."""
    ranks = mesh.dp_cp.size
    named = f"dp={ranks}, the number of tp groups" if mesh["cp"].size == 1 else f"dp x cp = {ranks}"
    group_size = min(group_size or ranks, ranks)
    if ranks % group_size:
        raise UsageError(f"group_size={group_size} does not divide {named}")
    if ep > 1 and not dist.is_initialized():
        raise _not_launched(f"ep={ep}", ep)
    if ranks % ep:
        raise UsageError(f"ep={ep} does not divide {named}. Use one of {_divisors(ranks)}")
    if group_size % ep and ep % group_size:
        raise UsageError(f"ep={ep} and group_size={group_size} do not fit together. One must divide the other")
    if group_size == ranks and ep == 1:
        return mesh
    return _made_once((mesh, group_size, ep), lambda: _connect_divisions(mesh, group_size, ep))


def _not_launched(asked: str, ranks: int) -> UsageError:
    script = os.path.basename(sys.argv[0]) if sys.argv[0].endswith(".py") else "your_script.py"
    return UsageError(
        f"{asked} needs {ranks} processes, and this one was not started by a launcher. "
        f"Run: torchrun --nproc-per-node {ranks} {script}"
    )


def _divisors(number: int) -> str:
    return ", ".join(str(size) for size in range(1, number + 1) if number % size == 0)


@functools.lru_cache(maxsize=1)
def _made_in(world: dist.ProcessGroup) -> dict[Hashable, Any]:
    """A script may end the world's group and make it anew. The old groups must go then, since each runs threads."""
    return {}


def _made_once(key: Hashable, make: Callable[[], _Made]) -> _Made:
    made = _made_in(dist.group.WORLD)
    if key not in made:
        made[key] = make()
    return made[key]


def _device_backend() -> str | None:
    """gloo would carry a GPU's tensors through the host, and lacks some collectives for them."""
    return _WITH_NCCL if torch.cuda.is_available() and "cuda:gloo" in dist.get_backend_config() else None


def _carries_cpu() -> bool:
    return "cpu" in dist.get_backend_config()


def _connect(mesh: Mesh, device: torch.device) -> Mesh:
    """Give each axis its process groups."""
    world, has_cp = everyone().world, mesh["cp"].size > 1
    sizes = {name: size for name, size in mesh.sizes.items() if size > 1 or name in _ALWAYS_CONNECTED}
    axes = dict(mesh.axes) | {name: _axis(mesh.lines(name), is_for_zero=name == "dp" and not has_cp) for name in sizes}
    groups: Any = [axes[name].group for name in sizes]
    grid = torch.arange(mesh.size).view(*sizes.values())
    device_mesh = DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=tuple(sizes))
    dp_cp = _axis(mesh.lines("dp", "cp"), is_for_zero=True) if has_cp else axes["dp"]
    cp_tp = _axis(mesh.lines("cp", "tp")) if has_cp else axes["tp"]
    same_batch = cp_tp
    if mesh["pp"].size > 1:
        same_batch = _axis(mesh.lines("pp", "cp", "tp")) if cp_tp.size > 1 else axes["pp"]
    return Mesh(axes, dp_cp, cp_tp, same_batch, world, device_mesh)


def among_stages(mesh: Mesh, pp_ranks: tuple[int, ...]) -> Axis:
    """The ranks of a pipeline that have these places in it. Each other rank is alone. Every rank must call this."""
    if len(pp_ranks) == mesh["pp"].size:
        return mesh["pp"]

    def connect() -> Axis:
        members = mesh.lines("pp")[:, list(pp_ranks)].tolist()
        lines = members + [[rank] for rank in sorted(set(range(mesh.size)).difference(*members))]
        group = own_subgroup(lines, chosen_timeout(), _device_backend())
        host_group = group if _carries_cpu() else own_subgroup(lines, chosen_timeout(), "gloo")
        return Axis(group.size(), group.rank(), group, host_group)

    return _made_once((mesh["pp"], pp_ranks), connect)


def _connect_divisions(mesh: Mesh, group_size: int, ep: int) -> Mesh:
    lines = mesh.lines("dp", "cp")
    if ep == 1:
        return _in_groups(mesh, lines, group_size)
    by_expert = lines.unflatten(1, (-1, ep))
    holders = _lines(by_expert, 1)
    of_experts = replace(mesh, dp_cp=_axis(holders, is_for_zero=True))
    of_experts = _in_groups(of_experts, holders, max(group_size // ep, 1))
    return replace(_in_groups(mesh, lines, group_size), ep=_axis(_lines(by_expert, 2)), of_experts=of_experts)


def _in_groups(mesh: Mesh, lines: torch.Tensor, group_size: int) -> Mesh:
    """``lines`` are those of the mesh's dp_cp."""
    if group_size == mesh.dp_cp.size:
        return mesh
    grid = lines.unflatten(1, (-1, group_size))
    return replace(mesh, within_group=_axis(_lines(grid, 2), is_for_zero=True), across_groups=_axis(_lines(grid, 1)))


def _lines(grid: torch.Tensor, dim: int) -> torch.Tensor:
    """A row for each set of ranks that differ only along this dimension."""
    return grid.movedim(dim, -1).reshape(-1, grid.shape[dim])


def _axis(lines: torch.Tensor, is_for_zero: bool = False) -> Axis:
    """This rank's line, with its process groups. ZeRO reduces gradients on a second one while it gathers weights."""
    size = lines.shape[1]
    group = _my_group(lines, _device_backend())
    host_group = group if _carries_cpu() else _my_group(lines, "gloo")
    second_group = _my_group(lines, _device_backend()) if is_for_zero and size > 1 else None
    return Axis(size, dist.get_rank(group), group, host_group, second_group)


def _my_group(lines: torch.Tensor, backend: str | None) -> dist.ProcessGroup:
    """The process group of the row of ranks that this rank is in. Every rank must call this."""
    _connect_lazily(lines.shape[1])
    return own_subgroup(lines.tolist(), chosen_timeout(), backend)


def _connect_lazily(ranks: int) -> None:
    """Have gloo connect two ranks only once they exchange something. Its rings and trees need few of the pairs."""
    if ranks > _MOST_CONNECTED:
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")


def for_background(mesh: Mesh) -> Mesh:
    """The same ranks on a host group of their own, so that a thread can use it. Every rank must call this."""
    if mesh.size == 1:
        return mesh
    return replace(mesh, world=replace(mesh.world, host_group=_made_once("background", _host_group_of_all)))


def everyone() -> Mesh:
    """All ranks, for exchanging messages before any of them is trusted to want the same mesh. It uses no GPU."""
    return _made_once("everyone", _connect_hosts) if join_process_group() else Mesh.seen_by(0)


def _connect_hosts() -> Mesh:
    watchdog.start()
    host_group = dist.group.WORLD if _carries_cpu() else _host_group_of_all()
    world = Axis(dist.get_world_size(), dist.get_rank(), dist.group.WORLD, host_group)
    return Mesh(dict.fromkeys(AXES, Axis()) | {"dp": world}, world, Axis(), Axis(), world)


def _host_group_of_all() -> dist.ProcessGroup:
    return _my_group(torch.arange(dist.get_world_size()).view(1, -1), "gloo")


@contextlib.contextmanager
def shared_errors(mesh: Mesh | None = None) -> Iterator[None]:
    """A ``UsageError`` on any rank, such as a file missing on one host, is raised on all."""
    mesh, mine = mesh or everyone(), None
    try:
        yield
    except UsageError as error:
        mine = error
    first = mesh.first_text(str(mine or "").encode(errors="replace").decode())
    if mine:
        raise mine
    if first:
        raise UsageError(f"rank {first[0]}: {first[1]}")
