"""Start afresh when torchrun starts the ranks again.

It keeps its store, in which the ranks would find the addresses of those that have died, and hang. Its count of restarts
may differ between hosts, so the ranks agree on a new prefix for their keys by themselves.
"""

from __future__ import annotations

import os
import secrets
import time

import torch.distributed as dist


def may_be_restarted() -> bool:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")) > 0


def fresh_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the store that no earlier start has used. Every rank must call this."""
    own = secrets.token_hex(8)
    if rank > 0:
        store.set(f"autotp/asks/{rank}", own)
        prefix = store.get(f"autotp/answer/{own}").decode()
        store.add(f"autotp/heard/{prefix}", 1)
        return dist.PrefixStore(prefix, store)
    answered: set[bytes] = set()
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    while store.add(f"autotp/heard/{own}", 0) < size - 1:  # a question may be an earlier start's, until it is replaced
        if time.monotonic() > deadline:
            raise TimeoutError("some ranks were not started again")
        for question in set(store.multi_get([f"autotp/asks/{other}" for other in range(1, size)])) - answered:
            store.set(f"autotp/answer/{question.decode()}", own)
            answered.add(question)
        time.sleep(0.05)
    return dist.PrefixStore(own, store)
