"""Keep the compute copies of the weights that are in use or soon will be, and no others."""

from __future__ import annotations

import itertools
import math
import posixpath
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..agreement import difference
from ..errors import UsageError
from ..mesh import Ranks
from ..passes.zero import buckets, lookahead
from ..settings import Zero
from .transport import Gather
from .weight import Weight

Unit = tuple[Weight, ...]  # weights that are used together


def _size(weight: Weight) -> int:
    return weight.numel


class Gatherer:
    """Every decision depends only on the order of uses, so the ranks of a dp group make the same ones."""

    def __init__(
        self, weights: Sequence[Weight], units: Sequence[Unit], zero: Zero, ranks: Ranks, fetches: bool
    ) -> None:
        """With ``fetches``, shards live off the device, so weights are released even at dp=1."""
        self.weights, self.zero, self.ranks = weights, zero, ranks
        self.sharded = any(weight.layout.shards > 1 for weight in weights)
        self.in_use: list[Unit] = []
        self.upcoming: list[Unit] = []
        self.held: dict[Weight, Gather | None] = {}  # released weights that are gathered, or on their way
        room = zero.model_persistence_threshold
        for weight in weights if zero.stage == 3 and (self.sharded or fetches) else ():
            weight.persistent = weight.numel <= min(zero.param_persistence_threshold, room)
            room -= weight.numel * weight.persistent
        block = max((sum(map(_size, unit)) for unit in units), default=0)
        self.limit = block if zero.allgather_bucket_size is None else zero.allgather_bucket_size

    @torch.no_grad()
    def refresh(self) -> None:
        """Before a forward: bring the lasting copies up to date, if a parameter was written on any rank."""
        for weight in self.weights:
            weight.promote()
        flags = torch.tensor([weight.stepped or weight.changed for weight in self.weights], dtype=torch.uint8)
        if self.sharded:
            dist.all_reduce(flags, dist.ReduceOp.MAX, self.ranks.dp_host)
        stale = list(itertools.compress(self.weights, flags.tolist()))
        if not stale:
            return
        self.release_all()
        stale[0].settle()
        for weight in stale:
            weight.prepare()
        lasting = [weight for weight in stale if weight.persistent]
        if self.sharded:
            started = (Gather(bucket, self._group) for bucket in buckets(lasting, _size, self.limit))
            for gather, _ in itertools.pairwise(itertools.chain(started, [None])):  # the next one is under way
                assert gather is not None
                gather.finish()
        else:
            for weight in lasting:
                weight.copy = weight.destination()
                if (source := weight.source()).dtype != weight.copy.dtype:
                    weight.copy.copy_(source)
        for weight in stale:
            weight.writes += weight.changed
            weight.mark_read()
            weight.stepped = weight.is_cast = False

    @torch.no_grad()
    def acquire(self, unit: Unit) -> None:
        """Make the unit's copies ready, and start on those that come next."""
        self.agree(unit)
        self.in_use.append(unit)
        if unit in self.upcoming:
            del self.upcoming[: self.upcoming.index(unit) + 1]
        wanted = self._trim()
        self._start(unit)
        self._finish(unit)
        self._start(wanted)

    def agree(self, unit: Unit) -> None:
        """Ranks that went on to gather different weights would hang, or mix them up. No unit stands for the end."""
        if self.zero.stage < 3 or not (self.sharded and self.ranks.dp_host):
            return
        paths = [weight.layout.name.replace(".", "/").rpartition("/")[0] for weight in unit]
        name = (posixpath.commonpath(paths).replace("/", ".") or unit[0].layout.name) if unit else "none"
        if found := difference({"the next module": name}, self.ranks.dp_host):
            raise UsageError(f"at ZeRO stage 3, dp ranks must call the same modules in the same order, but {found}")

    def release(self, unit: Unit) -> None:
        self.in_use.remove(unit)
        self._trim()

    def release_all(self) -> None:
        self.in_use, self.upcoming = [], []
        self._trim()

    @property
    def _group(self) -> Any:
        return self.ranks.dp_group if self.sharded else None

    def _start(self, weights: Iterable[Weight]) -> None:
        missing = (weight for weight in weights if not weight.persistent and weight not in self.held)
        for bucket in buckets(missing, _size, self.limit):
            self.held |= dict.fromkeys(bucket, Gather(bucket, self._group))

    def _finish(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if gather := self.held.get(weight):
                gather.finish()
                self.held |= dict.fromkeys(gather.weights)

    @torch.no_grad()
    def _trim(self) -> list[Weight]:
        """Drop what is not wanted soon, and return what is."""
        if self.zero.stage < 3:
            return []
        busy = {weight for unit in self.in_use for weight in unit if not weight.persistent}
        uses = ([weight for weight in unit if not weight.persistent] for unit in self.upcoming)
        room = self.zero.max_live_parameters - math.fsum(map(_size, busy))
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
