"""Average gradients over dp while backward runs.

Buckets are fixed and start in a fixed order, each once a backward. So ranks whose data took different branches
still issue the same collectives; a gradient that a rank lacks is sent as zeros.
"""

from __future__ import annotations

import functools
from collections import Counter, deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import UsageError
from ..mesh import Ranks
from ..passes.zero import buckets
from ..settings import Precision, Zero
from .gathering import Unit
from .transport import Reduce, exchanges_directly
from .weight import Weight


class Reducer:
    def __init__(
        self, weights: Sequence[Weight], units: Sequence[Unit], zero: Zero, precision: Precision, ranks: Ranks
    ) -> None:
        self.weights, self.zero, self.precision, self.ranks = weights, zero, precision, ranks
        self.sync = True
        self.expected: Counter[Weight] = Counter()  # uses in forward whose gradient is still to come
        self.factor = 1.0  # undoes the loss scale
        block = max((sum(weight.numel for weight in unit) for unit in units), default=0)
        self._limit = block if zero.reduce_bucket_size is None else zero.reduce_bucket_size
        self._grads: dict[Weight, Tensor] = {}  # of whole pieces, not yet sent
        self._deferred: dict[Weight, tuple[Tensor, int]] | None = None  # under no_sync: each ``grad`` and its version
        self._waiting: deque[list[Weight]] = deque()
        self._running: Reduce | None = None
        self._used: set[Weight] = set()
        self._had_none: set[Weight] = set()
        self._holding = False

    def begin(self, sync: bool) -> None:
        """From stage 2 on, whole gradients are never kept, so ``no_sync`` changes nothing."""
        self._holding = not sync and self.zero.stage < 2
        self._drop_zeroed()
        self._running, self._used = None, set(self._grads)
        trained = [weight for weight in self.weights if weight.parameter.requires_grad or weight in self._grads]
        self._had_none = {weight for weight in trained if weight.parameter.grad is None}
        self._waiting = deque(() if self._holding or self.ranks.topology.dp == 1 else self._buckets(trained))

    @torch.no_grad()
    def deposit(self, unit: Unit, grads: Sequence[Tensor | None]) -> None:
        for weight, grad in zip(unit, grads, strict=True):
            self.expected[weight] -= 1
            if grad is None:
                continue
            self._used.add(weight)
            wide = torch.promote_types(grad.dtype, torch.float32)
            if self.ranks.topology.dp == 1:
                weight.accumulate(grad.to(wide, memory_format=torch.contiguous_format, copy=True), self.factor)
            elif weight in self._grads:
                self._grads[weight] = self._grads[weight].to(wide) + grad
            else:
                self._grads[weight] = grad
        while self._waiting and all(self.expected[weight] <= 0 for weight in self._waiting[0]):
            self._send(self._waiting.popleft())

    @torch.no_grad()
    def end(self) -> None:
        self.expected.clear()
        if self._holding and self.ranks.topology.dp > 1:
            for weight in self._grads:
                if weight.parameter.grad is None:
                    weight.parameter.grad = torch.zeros_like(weight.parameter)
            self._deferred = {w: (w.parameter.grad, w.parameter.grad._version) for w in self._grads}
            return
        while self._waiting:
            self._send(self._waiting.popleft())
        # A gradient is late if it came after its bucket left, as with a weight shared by reentrant checkpoints.
        flags = torch.tensor([[w in self._used for w in self.weights], [w in self._grads for w in self.weights]]).byte()
        if self.ranks.topology.dp > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX, self.ranks.dp_host)
        used, late = (
            [weight for weight, flag in zip(self.weights, row, strict=True) if flag] for row in flags.tolist()
        )
        for bucket in self._buckets(late):
            self._send(bucket)
        self._wait()
        for weight in self.weights[:1]:
            weight.settle()
        self._deferred = None
        unused = set(self.weights).difference(used)
        for weight in unused & self._had_none:
            weight.parameter.grad = None
        missing = [weight.layout.name for weight in self.weights if weight in unused and weight.parameter.requires_grad]
        if missing and not self.zero.ignore_unused_parameters:
            raise UsageError(f"{missing[0]} got no gradient on any rank, and ignore_unused_parameters is false")

    def flush(self) -> None:
        """Reduce what ``no_sync`` has held back."""
        if self._deferred is not None:
            self.begin(sync=True)
            self.end()

    def _drop_zeroed(self) -> None:
        """Held gradients live only as long as the ``grad`` that they will be added to."""
        marks = self._deferred or {}
        alive = {w for w, (grad, version) in marks.items() if w.parameter.grad is grad and grad._version == version}
        self._grads = {weight: grad for weight, grad in self._grads.items() if weight in alive}

    def _buckets(self, weights: Sequence[Weight]) -> list[list[Weight]]:
        """In the order of backward. Weights that tp ranks share go apart, so each dp group adds them alike."""
        position = {weight: index for index, weight in enumerate(weights)}
        kinds: dict[bool, list[Weight]] = {}
        for weight in reversed(weights):
            along = weight.layout.placement.cut
            kinds.setdefault(along is not None and along.disjoint, []).append(weight)
        made = [bucket for kind in kinds.values() for bucket in buckets(kind, lambda w: w.numel, self._limit)]
        return sorted(made, key=lambda bucket: -position[bucket[-1]])

    def _send(self, bucket: list[Weight]) -> None:
        self._wait()
        assert self.ranks.dp_reductions is not None
        grads = {weight: self._grads.pop(weight, None) for weight in bucket}
        self._running = Reduce(grads, self._dtype(bucket), self.factor, self.ranks.dp_reductions)
        if not self.zero.overlap_comm:
            self._wait()

    def _wait(self) -> None:
        running, self._running = self._running, None
        if running:
            running.finish()

    def _dtype(self, bucket: list[Weight]) -> torch.dtype:
        if self.precision.reduce_dtype:
            return self.precision.reduce_dtype
        own = self.precision.dtype or functools.reduce(torch.promote_types, (weight.dtype for weight in bucket))
        added_by_gloo = self.zero.stage == 0 and exchanges_directly(bucket[0].device)
        return torch.promote_types(own, torch.float32) if added_by_gloo or self._deferred is not None else own
