"""Find out cheaply whether ranks agree, and name the difference if they do not."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

_SHOWN = 120  # characters of a value in a message


def gather_bytes(mine: Tensor, group: dist.ProcessGroup) -> Tensor:
    """A row for each rank."""
    rows = mine.new_empty(group.size(), len(mine))
    group.allgather([list(rows)], [mine]).wait()  # a background save may outlive destroy_process_group
    return rows


def are_equal(rows: Tensor) -> bool:
    return rows.equal(rows[0].expand_as(rows))


def digest(items: Mapping[str, str]) -> Tensor:
    return torch.frombuffer(bytearray(hashlib.sha256(json.dumps(items).encode()).digest()[:8]), dtype=torch.uint8)


def difference(items: Mapping[str, str], group: dist.ProcessGroup) -> str | None:
    """In words, the first item that is not the same on all ranks of a host group. Each of them must call this."""
    if are_equal(gather_bytes(digest(items), group)):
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
