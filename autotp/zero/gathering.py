"""Keep the compute copies of the weights that are in use or soon will be, and no others."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from autotp.core.mesh import Mesh
from autotp.core.options import Zero
from autotp.passes.float8.scaling import PRECISE
from autotp.passes.torch_internals import copy_all
from autotp.passes.zero import lookahead

from .lockstep import Action, Lockstep
from .transport import Fetch, Gather, replace_rounded
from .weight import Unit, Weight, any_released, any_sharded, bucket_limit, in_buckets, size_of


class _Renewal:
    """Gathers persistent copies after an update, a bucket ahead of the forward that needs them.

    The order of the buckets is fixed, so ranks may use the weights in any order.
    """

    def __init__(self, weights: Sequence[Weight], limit: float) -> None:
        self._stale = set(weights)
        self._waiting = deque(in_buckets(weights, limit))
        self._running = self._start_next()

    def _start_next(self) -> Gather | None:
        return Gather(self._waiting.popleft()) if self._waiting else None

    def finish(self, weights: Collection[Weight]) -> None:
        """Go on until these weights are up to date."""
        while self._running and not self._stale.isdisjoint(weights):
            gather = self._running
            self._running = self._start_next()
            gather.finish()
            self._stale.difference_update(gather.weights)


class Gatherer:
    """Makes compute copies ready before they are used, and frees those that are not persistent afterwards.

    Every decision depends only on the order of uses, so the ranks of a dp group make the same ones.
    """

    def __init__(
        self, weights: Sequence[Weight], units: Sequence[Unit], zero: Zero, mesh: Mesh, lockstep: Lockstep
    ) -> None:
        self._weights = weights
        self._zero = zero
        self._lockstep = lockstep
        self._is_sharded = any_sharded(weights)
        self._releases = any_released(weights)
        self._persistent = [weight for weight in weights if weight.persistent]
        self._keeps_sharded = any_sharded(self._persistent)
        self._limit = bucket_limit(zero.allgather_bucket_size, units)
        self._renewal: _Renewal | None = None
        self.keeps_all = False  # whether every copy is ready, and stays so
        self.rounds = False  # whether the weights that have a scale travel as float8, until the next forward
        self.renewals = 0  # how often a forward has found that weights had changed
        self._tp = mesh["tp"]
        self._in_use: list[Unit] = []
        self._upcoming: list[Unit] = []
        # The weights that are not persistent and take memory now. Those still on their way have a transfer.
        self._held: dict[Weight, Gather | Fetch | None] = {}

    # Bringing copies up to date

    @torch.no_grad()
    def refresh(self) -> bool:
        """Start to bring the copies up to date, before a forward. Returns whether the ranks had to meet."""
        if self.keeps_all:
            return False
        self.release_all()
        self.rounds = False
        for weight in self._weights:
            weight.promote()
        stale = {weight for weight in self._weights if weight.is_stale}
        must_meet = self._must_meet()
        if must_meet:
            (stale_on_any_rank,) = self._lockstep.meet(Action("meet before forward"), stale)
            stale.update(stale_on_any_rank)
        if stale:
            self._renew([weight for weight in self._weights if weight in stale])
        return must_meet

    def _must_meet(self) -> bool:
        """Any one rank may have written its shard. There is no need to ask if an optimizer has changed all of them."""
        if not self._keeps_sharded:
            return False
        return self._lockstep.has_acted_since_meeting or not all(weight.was_stepped for weight in self._persistent)

    def _renew(self, stale: Sequence[Weight]) -> None:
        self.renewals += 1
        host = stale[0].host
        if host and not all(weight.is_cast for weight in stale):
            host.synchronize()
        for weight in stale:
            weight.prepare()
        persistent = [weight for weight in stale if weight.persistent]
        _cast_locally([weight for weight in persistent if weight.layout.shards == 1])
        for weight in stale:
            weight.note_renewal()
        if sharded := [weight for weight in persistent if weight.layout.shards > 1]:
            self._renewal = _Renewal(sharded, self._limit)
            if self._lockstep.checks:  # these gathers are in no script, so they must come before it
                self.finish_renewal()

    @torch.no_grad()
    def finish_renewal(self) -> None:
        """Gather the persistent copies that a forward did not use, when it ends."""
        renewal = self._renewal
        if renewal:
            self._renewal = None
            renewal.finish(self._persistent)

    # Keeping every copy for many forwards

    @contextlib.contextmanager
    def keeping_all(self, spare_bytes: int | None) -> Iterator[None]:
        """Gather every weight once, if all ranks have room or ``None`` is given. Forwards then need no dp group."""
        released = _released_weights(self._weights)
        if self.keeps_all or (released and spare_bytes is not None and not self._all_have_room(released, spare_bytes)):
            yield
            return
        self.refresh()
        self.finish_renewal()
        for bucket in in_buckets(released, self._limit):
            self._start(bucket)
            self._finish(bucket)
        self._lockstep.end_forward(may_put_off_meeting=False)
        self.keeps_all = True
        try:
            yield
        finally:
            self.keeps_all = False
            self.release_all()

    def _all_have_room(self, released: Sequence[Weight], spare_bytes: int) -> bool:
        needed_bytes = sum(weight.numel * weight.dtype.itemsize for weight in released)
        is_short = needed_bytes > spare_bytes or sum(map(size_of, released)) > self._zero.max_live_parameters
        if self._is_sharded:
            (short_on_any_rank,) = self._lockstep.meet(Action("meet to keep"), released if is_short else ())
            is_short = bool(short_on_any_rank)
        return not self._tp.any_rank(is_short)

    # Following the uses

    def expect(self, uses: Sequence[Unit]) -> None:
        """Take the uses to come, soonest first, when no unit is in use. A wrong guess costs only time."""
        self._in_use = []
        self._upcoming = [unit for unit in uses if not _is_optional(unit)]

    def acquire(self, unit: Unit) -> None:
        """Make the unit's copies ready, and start on those that come next."""
        if self._renewal:
            with torch.no_grad():
                self._renewal.finish(unit)
        if not self._releases or self.keeps_all or _is_optional(unit):
            return
        self._lockstep.announce(Action("use", unit))
        self._in_use.append(unit)
        if unit in self._upcoming:
            del self._upcoming[: self._upcoming.index(unit) + 1]
        wanted_soon = self._drop_unwanted()
        self._start(unit)
        self._finish(unit)
        self._start(wanted_soon)

    def acquire_alone(self, unit: Unit) -> None:
        """As ``acquire``, and end every other use. Backward works on one unit at a time."""
        if not _is_optional(unit):
            self._in_use = []
        self.acquire(unit)

    def release(self, unit: Unit) -> None:
        if unit in self._in_use:
            self._in_use.remove(unit)
            self._drop_unwanted()

    def release_all(self) -> None:
        self.expect([])
        if not self.keeps_all:
            self._drop_unwanted()

    def _start(self, weights: Iterable[Weight]) -> None:
        missing = [weight for weight in weights if not weight.persistent and weight not in self._held]
        for bucket in in_buckets(missing, self._limit):
            self._held |= dict.fromkeys(bucket, self._start_transfer(bucket))

    @torch.no_grad()
    def _start_transfer(self, bucket: list[Weight]) -> Gather | Fetch:
        if bucket[0].layout.shards == 1:
            return Fetch(bucket)
        rounds = self.rounds and any(weight.scale is not None for weight in bucket)
        self._lockstep.announce(Action("gather", tuple(bucket), PRECISE if rounds else None))
        return Gather(bucket, rounds)

    @torch.no_grad()
    def gather_exactly(self, weight: Weight, rounded: Tensor) -> None:
        """Give a copy that was gathered as float8 all its bits. As for any gather, every dp rank must ask for it."""
        self._lockstep.announce(Action("gather exactly", (weight,)))
        weight.travel_rounded(None)
        self._finish([weight])
        Gather([weight]).finish()
        assert weight.copy is not None
        replace_rounded(rounded, weight.copy)
        if weight not in self._held:
            weight.drop_copy()

    def _finish(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if transfer := self._held.get(weight):
                with torch.no_grad():
                    transfer.finish()
                self._held |= dict.fromkeys(transfer.weights, None)

    def _drop_unwanted(self) -> list[Weight]:
        """Free the copies that are neither in use nor wanted soon. Returns the weights that are wanted soon."""
        zero = self._zero
        busy: set[Weight] = set()
        for unit in self._in_use:
            busy.update(_released_weights(unit))
        room = zero.max_live_parameters - sum(map(size_of, busy))
        uses = map(_released_weights, self._upcoming)
        wanted = lookahead(uses, self._held, size_of, zero.prefetch_bucket_size, zero.max_reuse_distance, room, busy)
        kept = busy.union(wanted)
        unwanted = [weight for weight in self._held if weight not in kept]
        self._finish(unwanted)
        for weight in unwanted:
            weight.drop_copy()
            del self._held[weight]
        return wanted


def _is_optional(unit: Unit) -> bool:
    """Whether only some ranks may use it. Such a use must leave no trace in what they decide."""
    return all(weight.is_optional for weight in unit)


def _released_weights(unit: Sequence[Weight]) -> list[Weight]:
    return [weight for weight in unit if not weight.persistent]


def _cast_locally(weights: Sequence[Weight]) -> None:
    """Renew the copies of weights that are not sharded."""
    for weight in weights:
        weight.take_copy(weight.destination())
    uncast = [weight for weight in weights if weight.source().dtype != weight.dtype]
    copy_all([weight.destination() for weight in uncast], [weight.source() for weight in uncast])
