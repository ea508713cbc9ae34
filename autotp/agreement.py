"""Find out cheaply whether ranks agree, and name the difference if they do not."""

from __future__ import annotations

import hashlib
import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .passes.torch_internals import pytree

_ROW = 4096  # bytes. A larger tensor is summed both ways on its device, and only the sums are hashed
_SHOWN = 120  # characters of a value in a message


def gather_bytes(mine: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    rows = [mine.clone() for _ in range(group.size())]
    group.allgather([rows], [mine]).wait()  # a background save may outlive destroy_process_group
    return rows


def digest(items: Mapping[str, str]) -> Tensor:
    return torch.frombuffer(bytearray(hashlib.sha256(json.dumps(items).encode()).digest()[:8]), dtype=torch.uint8)


def difference(items: Mapping[str, str], group: dist.ProcessGroup) -> str | None:
    """In words, the first item that is not the same on all ranks of a host group. Each of them must call this."""
    first, *others = gather_bytes(digest(items), group)
    if all(map(first.equal, others)):
        return None
    text = json.dumps(items).encode()
    longest = max(map(int, gather_bytes(torch.tensor([len(text)]), group)))
    rows = gather_bytes(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8), group)
    ranks = dist.get_process_group_ranks(group)
    index = next(index for index, row in enumerate(rows) if not row.equal(rows[0]))
    ours, theirs = (json.loads(rows[each].numpy().tobytes()) for each in (0, index))
    key = next((key for key in ours | theirs if ours.get(key) != theirs.get(key)), "the order")
    values = [each.get(key, "absent" if key in ours | theirs else next(iter(each)))[:_SHOWN] for each in (ours, theirs)]
    return f"{key} is {values[0]} on rank {ranks[0]} and {values[1]} on rank {ranks[index]}"


def describe_batch(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """The shape and a checksum of each tensor among a forward's arguments."""
    if os.environ.get("AUTOTP_CHECK_BATCHES") == "0":
        return {}
    arguments = {f"argument {number}": value for number, value in enumerate(args)} | dict(sorted(kwargs.items()))
    return {
        name + f"[{number}]" * (number > 0): f"{tuple(x.shape)} with checksum {_checksum(x):08x}"
        for name, value in arguments.items()
        for number, x in enumerate(pytree.tree_leaves(value))
        if type(x) is Tensor and x.layout == torch.strided and not (x.is_meta or x.is_nested)
    }


def _checksum(x: Tensor) -> int:
    raw = x.new_empty(x.numel()).copy_(x.detach().reshape(-1)).view(torch.uint8)
    if len(raw) > 16 * _ROW:
        rows = torch.nn.functional.pad(raw, (0, -len(raw) % _ROW)).view(torch.int64).view(-1, _ROW // 8)
        raw = torch.cat([rows.sum(0), rows.sum(1)])
    return zlib.crc32(raw.cpu().numpy().data)
