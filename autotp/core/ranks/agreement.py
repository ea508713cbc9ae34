"""Find out cheaply whether ranks agree, and name the difference if they do not."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

_LENGTH_BITS = 32
_SHOWN = 120  # characters of a value in a message


def gather_bytes(mine: Tensor, group: dist.ProcessGroup) -> Tensor:
    """A row for each rank."""
    rows = mine.new_empty(group.size(), len(mine))
    group.allgather([list(rows)], [mine]).wait()  # a background save may outlive destroy_process_group
    return rows


def largest(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    """In place, the maximum over the ranks. Unlike a gather, it does not grow with their number."""
    group.allreduce([values], _maximum()).wait()
    return values


def _maximum() -> dist.AllreduceOptions:
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
    return options


def text_of_first(text: str, group: dist.ProcessGroup) -> tuple[int, str] | None:
    """The first rank of the group whose text is not empty, and that text. Each of them must call this."""
    data = text.encode()
    claim = (group.size() - group.rank()) << _LENGTH_BITS | len(data) if data else 0
    from_the_end, length = divmod(int(largest(torch.tensor([claim], device="cpu"), group)), 1 << _LENGTH_BITS)
    if not length:
        return None
    rank = group.size() - from_the_end
    message = torch.frombuffer(bytearray(data if rank == group.rank() else length), dtype=torch.uint8)
    return rank, largest(message, group).numpy().tobytes().decode()


def are_equal(rows: Tensor) -> bool:
    return rows.equal(rows[0].expand_as(rows))


def digest(items: Mapping[str, str]) -> Tensor:
    return torch.frombuffer(bytearray(hashlib.sha256(json.dumps(items).encode()).digest()[:8]), dtype=torch.uint8)


def difference(items: Mapping[str, str], group: dist.ProcessGroup) -> str | None:
    """In words, the first item that is not the same on all ranks of a host group. Each of them must call this."""
    own = digest(items).view(torch.int64) >> 1
    highest, minus_lowest = largest(torch.cat([own, -own]), group).tolist()
    if highest == -minus_lowest:
        return None
    texts = gather_json(items, group)
    other = next(index for index, text in enumerate(texts) if text != texts[0])
    key, first_value, other_value = _first_difference(json.loads(texts[0]), json.loads(texts[other]))
    ranks = dist.get_process_group_ranks(group)
    return f"{key} is {first_value[:_SHOWN]} on rank {ranks[0]} and {other_value[:_SHOWN]} on rank {ranks[other]}"


def _first_difference(first: dict[str, str], other: dict[str, str]) -> tuple[str, str, str]:
    for key in first | other:
        if first.get(key) != other.get(key):
            return key, first.get(key, "absent"), other.get(key, "absent")
    return "the order", next(iter(first)), next(iter(other))


def gather_json(value: object, group: dist.ProcessGroup) -> list[bytes]:
    """Every rank's value as JSON, of any length."""
    text = json.dumps(value).encode()
    longest = int(largest(torch.tensor([len(text)], device="cpu"), group))
    rows = gather_bytes(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8), group)
    return [row.numpy().tobytes() for row in rows]
