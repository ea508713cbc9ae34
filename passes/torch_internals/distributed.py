"""Process groups."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory  # it defines the ops of async TP
from torch._C import _distributed_c10d
from torch._C._distributed_c10d import _dump_fr_trace_json  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import (
    _get_default_store,
    _get_default_timeout,
    _is_barrier_after_init,
    _new_process_group_helper,
    _world,
)
from torch.testing._internal.distributed.fake_pg import FakeStore

from .versions import require

require(symmetric_memory, "_is_test_mode")
require(_world, "group_count pg_names")
_SIZES_MAY_DIFFER = ("all_to_all", ":gather", ":scatter")  # between the ranks of one collective
_TRANSFER = re.compile(r"(\d+)(->|<-)(\d+)$")  # as in "nccl:send 0->1"
_NEW_NCCL = ("nccl2", "nccl-lazy")
# torch 2.13 renamed these two.
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def default_store() -> Any:
    return _get_default_store()


def join_fake_group(size: int, rank: int = 0) -> None:
    """A gather repeats this rank's part, and an all-reduce changes nothing."""
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())


def symmetric_memory_is_mocked() -> bool:
    return symmetric_memory._is_test_mode


def own_store() -> Any:
    """The default store, on a connection of its own. A thread that waits for a key holds a connection meanwhile."""
    store: Any = _get_default_store()
    inner = store
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    return store.clone() if isinstance(inner, dist.TCPStore) else store


def chosen_timeout() -> timedelta | None:
    """The timeout that the script gave to ``init_process_group``. ``None`` if it kept the default."""
    world: Any = dist.group.WORLD
    if dist.get_backend() == "fake":
        return None
    timeout = world._get_backend(world._device_types[0]).options._timeout
    return None if timeout == _get_default_timeout(dist.get_backend()) else timeout


def own_subgroup(lines: list[list[int]], timeout: timedelta | None, backend: str | None) -> dist.ProcessGroup:
    """As ``new_subgroups_by_enumeration``, but a rank makes only the group that it is in. Every rank must call this.

    torch has all ranks make every group, so that they count them alike, and under ``device_id`` each is a split of
    the whole world. Here the count skips the other lines, and one split serves them all. ``use_local_synchronization``
    would hang once a script has made a group of only some ranks, since it names a group by how many a rank is in.
    """
    if _is_barrier_after_init():  # all ranks then meet in each group's name
        return dist.new_subgroups_by_enumeration(lines, timeout, backend)[0]
    rank, first = dist.get_rank(), _world.group_count
    own = next(index for index, line in enumerate(lines) if rank in line)
    _world.group_count = first + own
    try:
        return dist.new_group(lines[own], timeout, backend)
    finally:
        _world.group_count = first + len(lines)


class Collective(NamedTuple):
    """A collective call that this rank has begun."""

    text: str
    identity: str  # the same on the ranks whose calls match
    ranks: int  # how many must make it
    thread: int | None = None  # that made it, if it is known and not one of autograd's


def group_progress(on_gpu: bool) -> dict[str, tuple[int, int]]:
    """For each group, the numbers of its last collective that was begun and of the last that finished. This is cheap.

    On a GPU a collective is begun when the host enqueues it, which may be long before it runs. Before the first
    one, the number is -1.
    """
    return {
        f"{recorder} {group}": (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for recorder, record in enumerate(_records(on_gpu, with_entries=False))
        for group, status in record.get("pg_status", {}).items()
    }


def unfinished_collectives(on_gpu: bool) -> list[Collective]:
    """From torch's flight recorder, the oldest first. A full recorder takes a tenth of a second to read."""
    entries = [entry for record in _records(on_gpu, with_entries=True) for entry in record.get("entries", [])]
    if on_gpu:  # the parts of a coalesced call are never retired, but a group finishes its calls in order
        last_retired = {_group_of(entry): index for index, entry in enumerate(entries) if entry["retired"]}
        entries = [entry for index, entry in enumerate(entries) if index > last_retired.get(_group_of(entry), -1)]
    sizes = {name: group.size() for group, name in list(_world.pg_names.items())}
    return [_collective_of_entry(entry, sizes) for entry in entries if not entry["retired"]]


def _group_of(entry: dict[str, Any]) -> str:
    return entry["process_group"][0]


def _collective_of_entry(entry: dict[str, Any], sizes: Mapping[Any, int]) -> Collective:
    name, group = entry["profiling_name"], _group_of(entry)
    text = f"{name} of {entry['input_sizes']}"
    call = name if any(kind in name for kind in _SIZES_MAY_DIFFER) else f"{text} {entry.get('input_dtypes')}"
    is_of_script = "thread_id" in entry and not entry["thread_name"].startswith("pt_autograd")
    thread = int(entry["thread_id"]) if is_of_script else None
    if transfer := _TRANSFER.search(name):
        own, arrow, peer = transfer.groups()
        source, target = (own, peer) if arrow == "->" else (peer, own)
        return Collective("a transfer", f"{group} from {source} to {target}", 2, thread)
    return Collective(text, f"{group} {entry.get('collective_seq_id')} {call}", sizes.get(group, 0), thread)


def collective_of_frame(frame: FrameType) -> Collective | None:
    """The call that a frame of ``distributed_c10d`` runs.

    The recorder lacks a call that waits for its group to connect, as NCCL's first does. An older torch's also lacks
    gloo's transfers.
    """
    name, values = frame.f_code.co_name, frame.f_locals
    if "group_size" in values and name == _new_process_group_helper.__name__:
        return Collective("new_group", f"{values['group_name']} new_group", values["group_size"])
    group = (values["group"] or dist.group.WORLD) if "group" in values else None
    if not isinstance(group, dist.ProcessGroup):
        return None
    if name not in ("send", "recv"):
        return Collective(name, f"{group.group_name} {name}", group.size())
    side = "dst" if name == "send" else "src"
    peer, peer_in_group = values.get(side), values.get(f"group_{side}")
    if peer is None and peer_in_group is not None:
        peer = dist.get_global_rank(group, peer_in_group)
    source, target = (dist.get_rank(), peer) if name == "send" else (peer, dist.get_rank())
    return Collective("a transfer", f"{group.group_name} from {source} to {target}", 2)


def _records(on_gpu: bool, with_entries: bool) -> list[dict[str, Any]]:
    """Each backend has a recorder of its own. In torch 2.16, "nccl" means a new backend, which is named nccl2."""
    dumps = [_dump_fr_trace_json]
    if on_gpu:
        has_several = "backend" in _dump_fr_trace_json.__doc__
        dumps = [functools.partial(_dump_fr_trace_json, backend=name) for name in _NEW_NCCL if has_several]
        dumps += filter(None, [getattr(_distributed_c10d, "_dump_nccl_trace_json", None)])  # a CPU build lacks it
    return [json.loads(dump(includeCollectives=with_entries, onlyActive=False)) for dump in dumps]
