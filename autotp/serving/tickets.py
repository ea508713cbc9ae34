"""Find out, through the store, whether other ranks make the same call. No rank has to make it.

A ticket is a call's description, and how often this rank has made that call before.
"""

from __future__ import annotations

import collections
import hashlib
import json
import math
import time
from collections.abc import Callable
from typing import Any

from autotp.core.errors import UsageError
from autotp.core.ranks import watchdog
from autotp.core.ranks.board import AT_MEETING, patience

_REMEMBERED = 4096  # tickets. A rank that comes later than that makes the call by itself
_LONGEST_GRACE, _SHORTEST_GRACE = 1.0, 0.005  # seconds


class Tickets:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._calls: dict[str, int] = {}
        self._own_keys: collections.deque[tuple[str, ...]] = collections.deque()
        self._claims = 0
        self._grace = _LONGEST_GRACE

    def once(self, description: str, call: str, work: Callable[[], Any], failure: type[Exception]) -> Any:
        """The first rank that comes does the work, and the others get its result. A failure is not remembered."""
        ticket = self._next(description)
        try:
            return self._do_or_wait(ticket, call, work, failure, keeps_failure=False)
        except failure:
            self._calls[ticket.partition("#")[0]] -= 1
            raise

    def on_first_rank(self, description: str, call: str, work: Callable[[], None], may_stand_in: bool) -> None:
        """Rank 0 does the work, and other callers wait for it. If it does not come soon, one of them stands in."""
        ticket = self._next(description)
        if self._rank > 0:
            is_begun = self._wait_for(ticket, call, patience() / 8)
            if not (is_begun or may_stand_in):
                return

        def work_and_sign() -> int:
            work()
            return self._rank

        worker = self._do_or_wait(ticket, call, work_and_sign, UsageError, keeps_failure=True)
        if self._rank == 0 and worker != 0:
            work()  # the stand-in may have another disk

    def all_come(self, description: str, call: str) -> bool:
        """Whether all ranks are at this call now. A rank that was alone waits less the next time."""
        ticket = self._next(description)
        arrivals = self._store.add(f"{ticket}/arrivals", 1)
        if arrivals == 1:
            self._forget_later(ticket, f"{ticket}/arrivals")
        if arrivals < self._size:
            self._wait_for(ticket, call, self._grace)
        have_come = self._store.compare_set(ticket, "", "all" if arrivals == self._size else "some") == b"all"
        self._grace = _LONGEST_GRACE if have_come else max(self._grace / 4, _SHORTEST_GRACE)
        return have_come

    def _next(self, description: str) -> str:
        digest = digest_of(description)
        self._calls[digest] = self._calls.pop(digest, 0) + 1
        if len(self._calls) > _REMEMBERED:
            del self._calls[next(iter(self._calls))]
        return f"{digest}#{self._calls[digest]}"

    def _do_or_wait(
        self, ticket: str, call: str, work: Callable[[], Any], failure: type[Exception], keeps_failure: bool
    ) -> Any:
        self._claims += 1
        own = f"outcome/{self._rank}/{self._claims}"
        key = self._store.compare_set(ticket, "", own).decode()
        if key != own:
            self._wait_for(key, call, math.inf)
            has_worked, content = json.loads(self._store.get(key))
            if not has_worked:
                raise failure(content)
            return content
        self._forget_later(ticket, own)
        try:
            result = work()
        except BaseException as error:
            if not keeps_failure:
                self._store.delete_key(ticket)
            self._store.set(own, json.dumps([False, str(error) or repr(error)]))
            raise
        self._store.set(own, json.dumps([True, result]))
        return result

    def _wait_for(self, key: str, call: str, seconds: float) -> bool:
        start = time.monotonic()
        with watchdog.waiting(AT_MEETING + call):
            while not self._store.check([key]):
                waited = time.monotonic() - start
                if waited > seconds:
                    return False
                time.sleep(min(waited / 8 + 5e-5, 0.1))
        return True

    def _forget_later(self, *keys: str) -> None:
        self._own_keys.append(keys)
        if len(self._own_keys) > _REMEMBERED:
            for key in self._own_keys.popleft():
                self._store.delete_key(key)


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
