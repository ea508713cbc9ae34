"""Average gradients over dp while backward runs.

Buckets are fixed and start in a fixed order, each once a backward. So ranks whose data took different branches
still issue the same collectives; a gradient that a rank lacks is sent as zeros.
"""

from __future__ import annotations

import functools
from collections import Counter, deque
from collections.abc import Sequence

import torch
from torch import Tensor

from autotp.core import replicas
from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh
from autotp.core.options import Precision, Zero
from autotp.passes import torch_internals as internals
from autotp.passes.zero import buckets

from . import collectives
from .gathering import Unit
from .lockstep import Action, Lockstep
from .transport import Reduce
from .weight import Weight, add_local_gradients


class Reducer:
    def __init__(
        self,
        weights: Sequence[Weight],
        units: Sequence[Unit],
        zero: Zero,
        precision: Precision,
        mesh: Mesh,
        lockstep: Lockstep,
    ) -> None:
        self.weights, self.zero, self.precision, self.mesh = weights, zero, precision, mesh
        self.lockstep = lockstep
        self.sync = True
        self.expected: Counter[Weight] = Counter()  # uses in forward whose gradient is still to come
        self.factor = 1.0  # undoes the loss scale
        block = max((sum(weight.numel for weight in unit) for unit in units), default=0)
        self._limit = block if zero.reduce_bucket_size is None else zero.reduce_bucket_size
        self._grads: dict[Weight, Tensor] = {}  # of whole pieces, not yet sent
        self._deferred: dict[Weight, tuple[Tensor, int]] | None = None  # under no_sync: each ``grad`` and its version
        self._waiting: deque[Unit] = deque()
        self._planned: tuple[list[Weight], list[Unit]] = ([], [])  # the weights that last trained, and their buckets
        self._running: Reduce | None = None
        self._used: set[Weight] = set()
        self._had_none: set[Weight] = set()
        self._holding = False
        self._copied = [weight for weight in weights if replicas.has_copies(weight.layout)]
        # The shards of pieces that overlap in part do not line up, so those agree before they are reduced.
        self._overlapping_shards = {w for w in self._copied if w.layout.placement.cut and w.layout.shards > 1}

    def begin(self, sync: bool) -> None:
        """From stage 2 on, whole gradients are never kept, so ``no_sync`` changes nothing."""
        self._holding = not sync and self.zero.stage < 2
        self._drop_zeroed()
        self._discard_running()
        self._used = set(self._grads)
        trained = [weight for weight in self.weights if weight.parameter.requires_grad or weight in self._grads]
        self._had_none = {weight for weight in trained if weight.parameter.grad is None}
        if trained != self._planned[0]:
            self._planned = trained, self._buckets(trained)
        self._waiting = deque(() if self._holding or self.mesh["dp"].size == 1 else self._planned[1])

    @torch.no_grad()
    def deposit(self, unit: Unit, grads: Sequence[Tensor | None]) -> None:
        self.expected.subtract(unit)
        given = {weight: grad for weight, grad in zip(unit, grads, strict=True) if grad is not None}
        self._used.update(given)
        if self.mesh["dp"].size == 1:
            add_local_gradients(given, self.factor)
            return
        for weight, grad in given.items():
            if weight in self._grads:
                grad = self._grads[weight].to(torch.promote_types(grad.dtype, torch.float32)) + grad
            self._grads[weight] = grad
        while self._waiting and all(self.expected[weight] <= 0 for weight in self._waiting[0]):
            self._send(self._waiting.popleft())

    @torch.no_grad()
    def end(self) -> None:
        self.expected.clear()
        if self._holding and self.mesh["dp"].size > 1:
            for weight in self._grads:
                if weight.parameter.grad is None:
                    weight.parameter.grad = torch.zeros_like(weight.parameter)
            self._deferred = {w: (w.parameter.grad, internals.version_of(w.parameter.grad)) for w in self._grads}
            return
        while self._waiting:
            self._send(self._waiting.popleft())
        # A gradient is late if it came after its bucket left, as with a weight shared by reentrant checkpoints.
        used, late = list(self._used), list[Weight]()
        if self.mesh["dp"].size > 1:
            used, late = self.lockstep.meet(Action("meet after backward"), self._used, self._grads)
        for bucket in self._buckets(late):
            self._send(bucket, is_agreed=True)
        self._wait()
        if self.weights and (host := self.weights[0].host):
            host.synchronize()
        self._deferred = None
        unused = set(self.weights).difference(used)
        for weight in unused & self._had_none:
            weight.parameter.grad = None
        if self.mesh["tp"].size > 1:
            unused_or_done = unused.union(self._overlapping_shards)
            replicas.agree_on_gradients([w.parameter for w in self._copied if w not in unused_or_done], self.mesh)
        missing = [weight.layout.name for weight in self.weights if weight in unused and weight.parameter.requires_grad]
        if missing and not self.zero.ignore_unused_parameters:
            raise UsageError(f"{missing[0]} got no gradient on any rank, and ignore_unused_parameters is false")

    def flush(self) -> None:
        """Reduce what ``no_sync`` has held back."""
        if self._deferred is not None:
            self.begin(sync=True)
            self.end()

    def abandon(self) -> None:
        """Forget a backward that the ranks did not all run alike, and every gradient that it may have added to."""
        self._discard_running()
        self.expected.clear()
        self._grads, self._deferred = {}, None
        if self.weights and (host := self.weights[0].host):
            host.synchronize()
        for weight in self.weights:
            weight.parameter.grad = None

    def _discard_running(self) -> None:
        running, self._running = self._running, None
        if running:
            running.wait()

    def _drop_zeroed(self) -> None:
        """Held gradients live only as long as the ``grad`` that they will be added to."""
        marks = self._deferred or {}
        alive = {
            w
            for w, (grad, version) in marks.items()
            if w.parameter.grad is grad and internals.version_of(grad) == version
        }
        self._grads = {weight: grad for weight, grad in self._grads.items() if weight in alive}

    def _buckets(self, weights: Sequence[Weight]) -> list[Unit]:
        """In the order of backward. Weights that tp ranks share go apart, so each dp group adds them alike."""
        position = {weight: index for index, weight in enumerate(weights)}
        kinds: dict[bool, list[Weight]] = {}
        for weight in reversed(weights):
            along = weight.layout.placement.cut
            kinds.setdefault(along is not None and along.disjoint, []).append(weight)
        made = [tuple(bucket) for kind in kinds.values() for bucket in buckets(kind, lambda w: w.numel, self._limit)]
        return sorted(made, key=lambda bucket: -position[bucket[-1]])

    def _send(self, bucket: Unit, is_agreed: bool = False) -> None:
        dtype = self._dtype(bucket)
        if not is_agreed:
            self.lockstep.announce(Action("reduce", bucket, dtype))
        self._wait()
        assert self.mesh["dp"].second_group is not None
        grads = {weight: self._grads.pop(weight, None) for weight in bucket}
        shared = {w: x.contiguous() for w, x in grads.items() if x is not None and w in self._overlapping_shards}
        replicas.agree_on_shared_rows([(weight.layout, x) for weight, x in shared.items()], self.mesh)
        grads |= shared
        self._running = Reduce(grads, dtype, self.factor, self.mesh["dp"].second_group)
        if not self.zero.overlap_comm:
            self._wait()

    def _wait(self) -> None:
        running, self._running = self._running, None
        if running:
            running.finish()

    def _dtype(self, bucket: Unit) -> torch.dtype:
        if self.precision.reduce_dtype:
            return self.precision.reduce_dtype
        own = self.precision.dtype or functools.reduce(torch.promote_types, (weight.dtype for weight in bucket))
        added_by_gloo = self.zero.stage == 0 and collectives.exchanges_directly(bucket[0].device)
        return torch.promote_types(own, torch.float32) if added_by_gloo or self._deferred is not None else own
