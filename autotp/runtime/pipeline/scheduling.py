"""Follow one rank's program: run the forwards and backwards of its stages, and pass their results on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.core.replicas import dense_gradient
from autotp.passes import torch_internals as internals
from autotp.planner.schedules import BACKWARD, FORWARD, Schedule, StageJob, program_of
from autotp.zero.pipeline.sums import OUTSIDE_THE_SCHEDULE, GradientSums

from .encoding import Json
from .links import Link, Message
from .parts import take_apart
from .stage import StageRun

Roots = list[tuple[Tensor, Tensor]]  # where a backward starts, each with its gradient
Parts = dict[str, tuple[Tensor, list[Json]]]  # what ``take_apart`` gives, by key
_MOST_PATHS = 256
_WRITES_TO_VIEW = (
    "forward writes in place to a tensor that shared its memory with another one before a cut between stages. "
    "Compute a new tensor instead, or choose other plan.cuts"
)


class StageWork(Protocol):
    """What a call does with one stage and one micro-batch."""

    def forward(self, job: StageJob, journal: list[Json], parts: Parts) -> tuple[StageRun, Roots]:
        """Only the last stage has roots."""

    def path_of(self, job: StageJob, journal: list[Json]) -> Hashable:
        """What two forwards have in common if they need the same results."""

    def watch(self, outputs: list[Tensor], first_node: int) -> None: ...


@dataclass
class _InFlight:
    """What a forward leaves for its backward."""

    path: Hashable
    used: set[str]  # the keys of the received results that it has needed
    passed_on: set[str]
    roots: Roots
    sent: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)  # of what it has received


class ScheduleRun:
    def __init__(self, work: StageWork, link: Link, sums: GradientSums, needed: dict[Hashable, set[str]]) -> None:
        """``needed`` has the results that later stages have used, for each path. Backward adds to it."""
        self._work, self._link, self._sums, self._needed = work, link, sums, needed
        self._arrivals: dict[StageJob, Message] = {}  # by the job that has made them
        self._departures: dict[StageJob, tuple[Json, list[Tensor]]] = {}
        self._in_flight: dict[StageJob, _InFlight] = {}  # by their forward
        self._deferred: dict[StageJob, list[Callable[[], None]]] = {}  # likewise
        self._has_ended = False

    def follow(self, schedule: Schedule) -> None:
        for verb, job, peer in program_of(schedule, self._link.pp.rank):
            if verb == "receive":
                self._arrivals[job] = self._link.receive(peer)
            elif verb == "send":
                self._link.send(peer, *self._departures.pop(job))
            else:
                with internals.named_range(f"autotp::stage {job.kind}"):
                    self._compute(job, schedule)
        self._link.finish()
        self._has_ended = True

    def _compute(self, job: StageJob, schedule: Schedule) -> None:
        source, forward = job.source(schedule.stages), job._replace(kind=FORWARD)
        message = self._arrivals.pop(source).wait() if source else None
        if job.kind == FORWARD:
            flight = self._forward(job, message)
            if schedule.has_backward:
                self._in_flight[job] = flight
        elif job.kind == BACKWARD:
            deferred = self._deferred.setdefault(forward, []) if schedule.defers_weights else None
            with internals.temporarily(self._sums, deferred=deferred):
                self._backward(job, self._in_flight.pop(forward), message)
        else:
            with torch.no_grad(), torch.autocast(self._link.device.type, enabled=False):
                for product in self._deferred.pop(forward):
                    product()

    def _forward(self, job: StageJob, message: Message | None) -> _InFlight:
        gradients: dict[str, Tensor] = {}
        journal, described = message.header if message else ([], [])
        parts: Parts = {}
        views: dict[str, int] = {}  # the version of each part that shared its memory where it was made
        for (key, distributions, has_gradient, is_view), tensor in zip(
            described, message.tensors if message else (), strict=True
        ):
            if has_gradient:
                keep = functools.partial(self._keep_gradient, gradients, key)
                tensor = _FromEarlierStage.apply(torch.empty(0, device="cpu", requires_grad=True), tensor, keep)
            parts[key] = tensor, distributions
            if is_view:
                views[key] = internals.version_of(tensor)
        first_node = internals.next_node_number()
        stage, roots = self._work.forward(job, journal, parts)
        if any(internals.version_of(parts[key][0]) != version for key, version in views.items()):
            raise UsageError(_WRITES_TO_VIEW)
        used = {key for key, result in stage.received.items() if result.is_used or stage.has_branched}
        flight = _InFlight(self._work.path_of(job, stage.journal), used, set(stage.received), roots, {}, gradients)
        if stage.records:
            self._pass_on(job, stage, flight, views)
        if outputs := [*flight.sent.values(), *(root for root, _ in roots)]:
            self._work.watch(outputs, first_node)
        return flight

    def _keep_gradient(self, gradients: dict[str, Tensor], key: str, grad: Tensor) -> None:
        if self._has_ended:
            raise UsageError(OUTSIDE_THE_SCHEDULE)
        grad = dense_gradient(grad)
        gradients[key] = gradients[key] + grad if key in gradients else grad  # a reentrant checkpoint comes by itself

    def _pass_on(self, job: StageJob, stage: StageRun, flight: _InFlight, views: Collection[str]) -> None:
        needed = self._needed.get(flight.path, stage.leaving)
        parts = {key: take_apart(value) for key, value in stage.leaving.items() if key in needed}
        memories = [tensor.untyped_storage() for tensor, _ in parts.values()]
        described = [
            [key, distributions, tensor.requires_grad, key in views or sum(other is memory for other in memories) > 1]
            for (key, (tensor, distributions)), memory in zip(parts.items(), memories, strict=True)
        ]
        flight.sent = {key: tensor for key, (tensor, _) in parts.items() if tensor.requires_grad}
        self._departures[job] = [stage.journal, described], [tensor.detach() for tensor, _ in parts.values()]

    def _backward(self, job: StageJob, flight: _InFlight, message: Message | None) -> None:
        roots = flight.roots
        if message:
            keys, used_later = message.header
            roots = [(flight.sent[key], gradient) for key, gradient in zip(keys, message.tensors, strict=True)]
            flight.used |= flight.passed_on.intersection(used_later)
            if len(self._needed) >= _MOST_PATHS:
                self._needed.clear()
            self._needed.setdefault(flight.path, set()).update(used_later)
        if roots:
            with torch.autocast(self._link.device.type, enabled=False):
                torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])
        if job.stage > 0:
            self._departures[job] = [list(flight.gradients), sorted(flight.used)], list(flight.gradients.values())


class _FromEarlierStage(torch.autograd.Function):
    """A received tensor whose gradient is kept for its sender. Unlike a leaf, it may be written in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor, keep: Callable[[Tensor], None]) -> Tensor:
        ctx.keep = keep
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is not None:
            ctx.keep(grad)
        return None, None, None
