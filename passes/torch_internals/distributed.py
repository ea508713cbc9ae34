"""Process groups."""

from __future__ import annotations

import json
from datetime import timedelta
from typing import Any

import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory  # it defines the ops of async TP
from torch._C import _distributed_c10d
from torch._C._distributed_c10d import _dump_fr_trace_json  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import _get_default_store, _get_default_timeout
from torch.testing._internal.distributed.fake_pg import FakeStore

from .versions import require

__all__ = [
    "all_gather_flat",
    "chosen_timeout",
    "default_store",
    "gpu_groups_behind",
    "join_fake_group",
    "own_store",
    "reduce_scatter_flat",
    "symmetric_memory_is_mocked",
    "unfinished_collectives",
]

require(symmetric_memory, "_is_test_mode")
# torch 2.13 renamed these two.
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def default_store() -> Any:
    return _get_default_store()


def join_fake_group(size: int) -> None:
    """As rank 0. A gather repeats this rank's part, and an all-reduce changes nothing."""
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())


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


def unfinished_collectives(on_gpu: bool) -> list[dict[str, Any]]:
    """What torch's flight recorder has of the collectives that were begun and not finished, the oldest first."""
    return [entry for entry in _recorded(on_gpu, with_entries=True).get("entries", ()) if not entry["retired"]]


def gpu_groups_behind() -> dict[str, int]:
    """For each NCCL group with a collective that is not finished, the number of its last that is. This is cheap."""
    behind = {}
    for group, status in _recorded(on_gpu=True, with_entries=False).get("pg_status", {}).items():
        finished = int(status["last_completed_collective"])
        if int(status["last_enqueued_collective"]) > max(finished, 0):
            behind[group] = finished
    return behind


def _recorded(on_gpu: bool, with_entries: bool) -> dict[str, Any]:
    """NCCL has a recorder of its own, which only builds for GPUs have."""
    dump = getattr(_distributed_c10d, "_dump_nccl_trace_json", None) if on_gpu else _dump_fr_trace_json
    return json.loads(dump(includeCollectives=with_entries, onlyActive=False)) if dump else {}
