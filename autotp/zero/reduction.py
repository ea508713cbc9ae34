"""Average gradients over dp while backward runs.

Buckets are fixed and start in a fixed order, each once a backward. So ranks whose data took different branches
still issue the same collectives; a gradient that a rank lacks is sent as zeros.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autotp.core import replicas
from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh
from autotp.core.options import Precision, Zero
from autotp.passes import torch_internals as internals

from . import collectives
from .buffers import SharedBuffers
from .forward_writes import ForwardWrites
from .gradients import Accumulator, add_gradients, add_local_gradients, local_accumulator
from .label_shares import LabelShares
from .lockstep import Action, Lockstep
from .offload.host import Host
from .pipeline.stages import AcrossStages
from .transport import Reduce
from .weight import Unit, Weight, bucket_limit, in_buckets

Bucket = tuple[Weight, ...]


class _Mode(enum.Enum):
    """What a backward does with the gradients of the compute copies."""

    LOCAL = enum.auto()  # at dp=1, they are added to ``grad`` at once
    HOLDING = enum.auto()  # under ``no_sync``, they are summed on this rank for a later backward to send
    REDUCING = enum.auto()  # each bucket is sent as soon as it is complete


class _Target(NamedTuple):
    """The ``grad`` that a held gradient will be added to, as it was when the gradient was held back."""

    grad: Tensor
    version: int


class Reducer:
    """Takes the gradients of the compute copies, and fills each parameter's ``grad`` with their mean over dp."""

    def __init__(
        self,
        weights: Sequence[Weight],
        units: Sequence[Unit],
        zero: Zero,
        precision: Precision,
        mesh: Mesh,
        lockstep: Lockstep,
        writes: ForwardWrites,
        shares: LabelShares,
        buffers: SharedBuffers,
        host: Host | None,
    ) -> None:
        self._weights = weights
        self._zero = zero
        self._precision = precision
        self._mesh = mesh
        self._lockstep = lockstep
        self._writes = writes
        self._shares = shares
        self._buffers = buffers
        self._host = host
        self.across_stages = AcrossStages(weights, mesh)
        self.limit = bucket_limit(zero.reduce_bucket_size, units)
        self._with_replicas = [weight for weight in weights if replicas.has_copies(weight.layout)]
        # The shards of pieces that overlap in part do not line up, so those agree before they are reduced.
        self._overlapping = {
            weight for weight in self._with_replicas if weight.layout.placement.cut and weight.layout.shards > 1
        }

        # From one backward to the next
        self._in_no_sync = False
        self._trained: list[Weight] = []  # the weights that the buckets were planned for
        self._planned: list[Bucket] = []
        self._expected: Counter[Weight] = Counter()  # uses in forward whose gradient is still to come
        self._unsent: dict[Weight, Tensor] = {}  # gradients of whole pieces
        self._summed: set[Weight] = set()  # those of them that are sums made here, which nothing else refers to
        self._targets: dict[Weight, _Target] | None = None  # while ``no_sync`` has held gradients back

        # Of the latest backward
        self._mode = _Mode.LOCAL
        self._factor = 1.0
        self._waiting: deque[Bucket] = deque()
        self._running: Reduce | None = None
        self._used: set[Weight] = set()
        self._had_no_grad: set[Weight] = set()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Hold gradients back. From stage 2 on whole gradients are never kept, so this changes nothing."""
        outer = self._in_no_sync
        self._in_no_sync = True
        try:
            yield
        finally:
            self._in_no_sync = outer

    @property
    def holds_back(self) -> bool:
        """Whether a backward would now keep its gradients on this rank."""
        return self._in_no_sync and self._zero.stage < 2 and self._mesh.dp_cp.size > 1

    @property
    def has_held_back(self) -> bool:
        return self._targets is not None

    def expect(self, unit: Unit) -> None:
        """Note a use in forward. A bucket leaves once each use of its weights has had its backward."""
        self._expected.update(weight for weight in unit if weight.parameter.requires_grad)

    def begin_backward(self, factor: float, first_gradient: Tensor | None) -> None:
        """The gradients will be multiplied by ``factor``, which undoes the loss scale."""
        self._factor = factor
        if self._mesh.dp_cp.size == 1:
            self._begin(_Mode.LOCAL)
        elif self.holds_back:
            self._begin(_Mode.HOLDING)
        else:
            self._begin(_Mode.REDUCING)
        self._shares.begin_backward(first_gradient, is_held=self._mode is _Mode.HOLDING)

    @torch.no_grad()
    def deposit(self, unit: Unit, grads: Sequence[Tensor | None], may_keep: bool = False) -> None:
        """Take the gradients of one use, and send the buckets that they complete. ``may_keep`` saves a copy."""
        self._expected.subtract(unit)
        given = {weight: grad for weight, grad in zip(unit, grads, strict=True) if grad is not None}
        self._used.update(given)
        alone = {weight: given.pop(weight) for weight in list(given) if _is_held_alone(weight)}
        add_local_gradients(alone, self._factor / self._mesh.dp_cp.size, may_keep)
        for weight, grad in given.items():
            if weight in self._unsent:
                grad = self._unsent[weight].to(torch.promote_types(grad.dtype, torch.float32)) + grad
                self._summed.add(weight)
            else:
                self._summed.discard(weight)
            self._unsent[weight] = grad
        while self._waiting and all(map(self._is_complete, self._waiting[0])):
            self._send_next()

    @property
    def keeps_whole_sums(self) -> bool:
        """Whether this rank ever adds up gradients of whole pieces on its device, from one backward to the next."""
        is_local = self._mesh.dp_cp.size == 1 or self._zero.stage < 2
        return self._mesh["pp"].size > 1 or (is_local and not self._host)

    def accumulator_for(self, weight: Weight) -> Accumulator | None:
        """The sum that ``deposit`` would add to. The caller adds a gradient at once, and deposits ``None`` for it."""
        accumulator = None
        if _is_held_alone(weight):
            accumulator = local_accumulator(weight, self._factor / self._mesh.dp_cp.size)
        elif weight in self._unsent:  # a first gradient stays in 16 bits, since it may be the only one
            if weight not in self._summed:
                self._unsent[weight] = self._unsent[weight].to(
                    torch.float32, memory_format=torch.contiguous_format, copy=True
                )
                self._summed.add(weight)
            accumulator = Accumulator(self._unsent[weight])
        if accumulator:
            self._used.add(weight)
        return accumulator

    def _is_complete(self, weight: Weight) -> bool:
        """An optional weight waits for the end of backward, which is the one moment that all ranks share for it."""
        return self._expected[weight] <= 0 and not weight.is_optional

    @torch.no_grad()
    def end_backward(self) -> None:
        self._expected.clear()
        self._shares.end_backward()
        if self._mode is _Mode.REDUCING:
            with self._buffers.sharing():
                self._send_the_rest()
            self._shares.end_reduction()
        if self._host:
            self._host.finish_downloads()
        if self._mode is _Mode.HOLDING:
            self._hold_back()
            return
        self._targets = None
        unused = set(self._weights) - self._used
        for weight in unused & self._had_no_grad:
            weight.parameter.grad = None
        if self._mesh["tp"].size > 1:
            skipped = unused | self._overlapping
            parameters = [weight.parameter for weight in self._with_replicas if weight not in skipped]
            replicas.agree_on_gradients(parameters, self._mesh)
        self.across_stages.agree(self._used, self._host)
        if not self._zero.ignore_unused_parameters:
            self._require_all_used()

    def flush(self, before_reducing: Callable[[], None] = lambda: None) -> None:
        """Reduce what ``no_sync`` has held back. From ``before_reducing`` on, no other rank waits for this one."""
        if self._targets is not None:
            self._shares.end_accumulation()
            before_reducing()
            self._begin(_Mode.REDUCING)
            self.end_backward()

    @torch.no_grad()
    def add_finished(self, gradients: Sequence[tuple[Weight, Tensor]]) -> None:
        """Add shards of gradients that need no reducing. What ``no_sync`` holds back stays held."""
        for weight, grad in gradients:
            is_held = self._still_has_target(weight)
            add_gradients([weight], [grad])
            if is_held and self._targets:
                self._targets[weight] = _Target(weight.parameter.grad, internals.version_of(weight.parameter.grad))
        given = {weight for weight, _ in gradients} - self._overlapping
        replicas.agree_on_gradients([each.parameter for each in self._with_replicas if each in given], self._mesh)

    def abandon(self) -> None:
        """Forget a backward that the ranks did not all run alike, and every gradient that it may have added to."""
        self._discard_running()
        self._expected.clear()
        self._unsent = {}
        self._targets = None
        for weight in self._weights:
            weight.parameter.grad = None

    def _begin(self, mode: _Mode) -> None:
        self._mode = mode
        self._unsent = {weight: grad for weight, grad in self._unsent.items() if self._still_has_target(weight)}
        self._discard_running()
        self._used = set(self._unsent) | self.across_stages.with_empty_gradient()
        trained = [weight for weight in self._weights if weight.parameter.requires_grad or weight in self._unsent]
        self._had_no_grad = {weight for weight in trained if weight.parameter.grad is None}
        if trained != self._trained:
            self._trained = trained
            sent = [weight for weight in trained if not _is_held_alone(weight)]
            self._planned = _plan_buckets([weight for weight in sent if not weight.is_optional], self.limit)
            self._planned += _plan_buckets([weight for weight in sent if weight.is_optional], self.limit)
        self._waiting = deque(self._planned) if mode is _Mode.REDUCING else deque()

    def _require_all_used(self) -> None:
        for weight in self._weights:
            if weight.parameter.requires_grad and weight not in self._used:
                name = weight.layout.name
                raise UsageError(f"{name} got no gradient on any rank, and ignore_unused_parameters is false")

    # Under no_sync

    def _hold_back(self) -> None:
        self._targets = {}
        for weight in self._unsent:
            parameter = weight.parameter
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self._targets[weight] = _Target(parameter.grad, internals.version_of(parameter.grad))

    def _still_has_target(self, weight: Weight) -> bool:
        """A held gradient lives only until the ``grad`` that it will be added to is dropped or zeroed."""
        if self._targets is None or weight not in self._targets:
            return False
        target = self._targets[weight]
        return weight.parameter.grad is target.grad and internals.version_of(target.grad) == target.version

    # Sending

    def _send_next(self) -> None:
        bucket = self._waiting.popleft()
        dtype = self._travelling_dtype(bucket)
        self._lockstep.announce(Action("reduce", bucket, dtype))
        self._send(bucket, dtype)

    def _send_the_rest(self) -> None:
        """Afterwards ``_used`` holds the weights that any rank has used."""
        while self._waiting:
            self._send_next()
        # A gradient is late if it came after its bucket left, as with a weight shared by reentrant checkpoints.
        sets = self._used, self._unsent, self._writes.uncompared
        used, late, written = self._lockstep.meet(Action("meet after backward"), *sets)
        self._used = set(used)
        for bucket in _plan_buckets(late, self.limit):  # the meeting has agreed on these, so they are not announced
            self._send(bucket, self._travelling_dtype(bucket))
        self._finish_running()
        self._writes.require_same(written)

    def _send(self, bucket: Bucket, dtype: torch.dtype) -> None:
        self._finish_running()
        grads = {weight: self._unsent.pop(weight, None) for weight in bucket}
        shared = {}
        for weight, grad in grads.items():
            if grad is not None and weight in self._overlapping:
                shared[weight] = grad.contiguous()
        replicas.agree_on_shared_rows([(weight.layout, grad) for weight, grad in shared.items()], self._mesh)
        self._running = Reduce(grads | shared, dtype, self._factor)
        if not self._zero.overlap_comm:
            self._finish_running()

    def _travelling_dtype(self, bucket: Bucket) -> torch.dtype:
        if self._precision.reduce_dtype:
            return self._precision.reduce_dtype
        own = self._precision.dtype or functools.reduce(torch.promote_types, (weight.dtype for weight in bucket))
        is_added_by_gloo = bucket[0].layout.shards == 1 and collectives.exchanges_directly(bucket[0].device)
        is_accumulated = self._targets is not None or self._mesh["pp"].size > 1
        if is_added_by_gloo or is_accumulated:
            return torch.promote_types(own, torch.float32)
        return own

    def _finish_running(self) -> None:
        if running := self._running:
            self._running = None
            running.finish()

    def _discard_running(self) -> None:
        """Drop what a backward that raised has left under way. The script may have cleared its gradients since."""
        if running := self._running:
            self._running = None
            running.wait()
        if self._host:
            self._host.discard_downloads()


def _is_held_alone(weight: Weight) -> bool:
    """Whether no other dp rank computes with it: at dp=1, or where ep gives each rank other experts."""
    return weight.layout.mesh.dp_cp.size == 1


def _plan_buckets(weights: Sequence[Weight], limit: float) -> list[Bucket]:
    """Buckets in the order of backward. Weights that tp ranks share go apart, so each dp group adds them alike."""
    exclusive, shared = [], []
    for weight in reversed(weights):
        cut = weight.layout.placement.cut
        if cut is not None and cut.disjoint:
            exclusive.append(weight)
        else:
            shared.append(weight)
    planned = [*in_buckets(exclusive, limit), *in_buckets(shared, limit)]
    position = {weight: index for index, weight in enumerate(weights)}
    planned.sort(key=lambda bucket: position[bucket[-1]], reverse=True)
    return [tuple(bucket) for bucket in planned]
