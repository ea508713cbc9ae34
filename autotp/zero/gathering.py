"""Keep the compute copies of the weights that are in use or soon will be, and no others."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Sequence

import torch
import torch.distributed as dist

from autotp.core.mesh import Mesh
from autotp.core.options import Zero
from autotp.passes.torch_internals import copy_all
from autotp.passes.zero import buckets, lookahead

from .lockstep import Action, Lockstep
from .transport import Fetch, Gather
from .weight import Weight

Unit = tuple[Weight, ...]  # weights that are used together


def _size(weight: Weight) -> int:
    return weight.numel


def choose_lasting(weights: Sequence[Weight], zero: Zero) -> None:
    """At stage 3, only small weights stay gathered."""
    room = zero.model_persistence_threshold
    for weight in weights:
        weight.persistent = weight.numel <= min(zero.param_persistence_threshold, room)
        room -= weight.numel * weight.persistent


class _Renewal:
    """Gathers lasting copies after an update, a bucket ahead of the forward that needs them.

    The order of the buckets is fixed, so ranks may use the weights in any order.
    """

    def __init__(self, weights: Sequence[Weight], limit: float, group: dist.ProcessGroup) -> None:
        self.stale, self._group = set(weights), group
        self._waiting = deque(buckets(weights, _size, limit))
        self._running = self._start_next()

    def _start_next(self) -> Gather | None:
        return Gather(self._waiting.popleft(), self._group) if self._waiting else None

    def finish(self, weights: Collection[Weight]) -> None:
        while self._running and not self.stale.isdisjoint(weights):
            gather, self._running = self._running, self._start_next()
            gather.finish()
            self.stale.difference_update(gather.weights)


class Gatherer:
    """Every decision depends only on the order of uses, so the ranks of a dp group make the same ones."""

    def __init__(
        self, weights: Sequence[Weight], units: Sequence[Unit], zero: Zero, mesh: Mesh, lockstep: Lockstep
    ) -> None:
        self.weights, self.zero, self.mesh, self.lockstep = weights, zero, mesh, lockstep
        self.sharded = any(weight.layout.shards > 1 for weight in weights)
        self.in_use: list[Unit] = []
        self.upcoming: list[Unit] = []
        self.held: dict[Weight, Gather | Fetch | None] = {}  # released weights that are gathered, or on their way
        self._lasting = [weight for weight in weights if weight.persistent]
        self._releases = len(self._lasting) < len(weights)
        self._renewal: _Renewal | None = None
        block = max((sum(map(_size, unit)) for unit in units), default=0)
        self.limit = block if zero.allgather_bucket_size is None else zero.allgather_bucket_size

    @torch.no_grad()
    def refresh(self) -> bool:
        """Before a forward: start to bring the lasting copies up to date. Returns whether the ranks had to meet.

        Any one rank may have written its shard. There is no need to ask if an optimizer has changed all of them.
        """
        self.release_all()
        for weight in self.weights:
            weight.promote()
        stale = {weight for weight in self.weights if weight.stepped or weight.changed}
        all_stepped = all(weight.stepped for weight in self._lasting)
        meets = self.sharded and bool(self._lasting) and (bool(self.lockstep.done) or not all_stepped)
        if meets:
            stale.update(*self.lockstep.meet(Action("meet before forward"), stale))
        if stale:
            self._renew([weight for weight in self.weights if weight in stale])
        return meets

    def _renew(self, stale: Sequence[Weight]) -> None:
        host = stale[0].host
        if host and not all(weight.is_cast and not weight.changed for weight in stale):
            host.synchronize()
        for weight in stale:
            weight.prepare()
        lasting = [weight for weight in stale if weight.persistent]
        if not self.sharded:
            for weight in lasting:
                weight.copy = weight.destination()
            uncast = [weight for weight in lasting if weight.source().dtype != weight.dtype]
            copy_all([weight.destination() for weight in uncast], [weight.source() for weight in uncast])
        for weight in stale:
            weight.writes += weight.changed
            weight.mark_read()
            weight.stepped = weight.is_cast = False
        if self.sharded and lasting:
            assert self.mesh["dp"].group is not None
            self._renewal = _Renewal(lasting, self.limit, self.mesh["dp"].group)
            if self.lockstep.checks:  # they are in no script, so they must come before it
                self.finish_renewal()

    @torch.no_grad()
    def finish_renewal(self) -> None:
        """When a forward ends: also gather the lasting copies that it did not use."""
        renewal, self._renewal = self._renewal, None
        if renewal:
            renewal.finish(self._lasting)

    def acquire(self, unit: Unit) -> None:
        """Make the unit's copies ready, and start on those that come next."""
        if self._renewal:
            with torch.no_grad():
                self._renewal.finish(unit)
        if not self._releases:
            return
        self.lockstep.announce(Action("use", unit))
        self.in_use.append(unit)
        if unit in self.upcoming:
            del self.upcoming[: self.upcoming.index(unit) + 1]
        wanted = self._trim()
        self._start(unit)
        self._finish(unit)
        self._start(wanted)

    def release(self, unit: Unit) -> None:
        if unit in self.in_use:
            self.in_use.remove(unit)
            self._trim()

    def release_all(self) -> None:
        self.in_use, self.upcoming = [], []
        self._trim()

    def _start(self, weights: Iterable[Weight]) -> None:
        missing = [weight for weight in weights if not weight.persistent and weight not in self.held]
        for bucket in buckets(missing, _size, self.limit):
            self.held |= dict.fromkeys(bucket, self._transfer(bucket))

    @torch.no_grad()
    def _transfer(self, bucket: list[Weight]) -> Gather | Fetch:
        if not self.sharded:
            return Fetch(bucket)
        assert self.mesh["dp"].group is not None
        self.lockstep.announce(Action("gather", tuple(bucket)))
        return Gather(bucket, self.mesh["dp"].group)

    def _finish(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if transfer := self.held.get(weight):
                with torch.no_grad():
                    transfer.finish()
                self.held |= dict.fromkeys(transfer.weights)

    def _trim(self) -> list[Weight]:
        """Drop what is not wanted soon, and return what is."""
        busy = {weight for unit in self.in_use for weight in unit if not weight.persistent}
        uses = ([weight for weight in unit if not weight.persistent] for unit in self.upcoming)
        room = self.zero.max_live_parameters - sum(map(_size, busy))
        wanted = lookahead(
            uses, self.held, _size, self.zero.prefetch_bucket_size, self.zero.max_reuse_distance, room, busy
        )
        kept = busy.union(wanted)
        unwanted = [weight for weight in self.held if weight not in kept]
        self._finish(unwanted)
        for weight in unwanted:
            weight.copy = None
            del self.held[weight]
        return wanted
