"""Process groups."""

from __future__ import annotations

import json
from typing import Any

import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory  # it defines the ops of async TP
from torch._C._distributed_c10d import _dump_fr_trace_json  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import _get_default_store
from torch.testing._internal.distributed.fake_pg import FakeStore

from .versions import require

__all__ = [
    "all_gather_flat",
    "default_store",
    "join_fake_group",
    "reduce_scatter_flat",
    "symmetric_memory_is_mocked",
    "unfinished_host_collectives",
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


def unfinished_host_collectives() -> list[int]:
    """The numbers of the collectives that gloo has begun and not finished, from torch's flight recorder."""
    record = json.loads(_dump_fr_trace_json(includeCollectives=True, onlyActive=False))
    return [entry["record_id"] for entry in record.get("entries", ()) if not entry["retired"]]
