"""Take the micro-batches of one call through the stages: once in forward, and again if backward needs that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.planner.schedules import Schedule, StageJob
from autotp.runtime.context import Context
from autotp.runtime.means.following import LabelMeans
from autotp.runtime.running import running
from autotp.zero.coordinator import Coordinator
from autotp.zero.loss_scale.attached_losses import AttachedLosses
from autotp.zero.weight import Weight

from .buffers import StageBuffers
from .encoding import Json
from .links import Link, Message
from .micro_batches import MicroBatch
from .outcomes import NoteMeans, Outcomes
from .parts import put_together
from .row_facts import Arguments
from .scheduling import Parts, Roots, ScheduleRun
from .seeds import Seeds
from .stage import StageRun
from .stages import Stages

Gradients = dict[int, Tensor | float]  # of the outputs, by their positions
_SETTINGS = (int, float, str, list, tuple, dict, type(None))


class RunModule(Protocol):
    def __call__(self, stage: StageRun, arguments: Arguments, compaction: Any, means: LabelMeans | None) -> Any: ...


@dataclass
class PipelineHabits:
    """What the calls of a model have learnt."""

    needed: dict[Hashable, set[str]] = field(default_factory=dict)
    attached_losses: AttachedLosses = field(default_factory=lambda: AttachedLosses(None))
    uses_loss: dict[nn.Module, bool] = field(default_factory=dict)  # whether backward came through the loss alone
    reads_all: set[nn.Module] = field(default_factory=set)  # the script has read an output that was left out
    # Under ep, how often the dp ranks' factors have differed. After a miss, the labels are estimated the other way.
    misses: int = 0
    takes_mean: bool | None = None  # whether the last training forward took one over labels


@dataclass
class Sums:
    """What the backwards of one pass have added up to."""

    of_weights: dict[Weight, Tensor]
    of_inputs: list[Tensor | None]
    nodes: Iterable[Any]  # of autograd, which have given them and are still alive


class Passes:
    """``inputs`` are the leaves in ``batches`` that need gradients."""

    def __init__(
        self,
        context: Context,
        module: nn.Module,
        run_module: RunModule,
        batches: list[MicroBatch],
        inputs: list[Tensor],
        link: Link,
    ) -> None:
        assert context.coordinator is not None
        self._context, self._module, self._run_module = context, module, run_module
        self._coordinator: Coordinator = context.coordinator
        self._stages: Stages = context.pipeline.stages
        self._habits: PipelineHabits = context.pipeline.habits
        self._batches, self._inputs, self._link = batches, inputs, link
        self._seeds = Seeds(link.device)
        self._compactions: dict[int, Any] = {}
        self._attributes = [(inner, vars(inner).copy()) for inner in module.modules()]
        self._has_gradients = torch.is_grad_enabled()
        self._autocast = torch.is_autocast_enabled(link.device.type), torch.get_autocast_dtype(link.device.type)
        self._stamps = self._present_stamps()
        self._first: Outcomes | None = None  # of the first pass, whose weights the later ones use
        # Of the running pass
        self._outcomes = Outcomes(batches, False, link.device)
        self._buffers = StageBuffers([])
        self._wants_all = False
        self._gradients: Callable[[], Gradients] = dict

    def first(self, wants_all: bool, loss_scale: float | None) -> tuple[Message, Sums | None]:
        """With a ``loss_scale``, backward runs too. It gives the gradients of the loss, but for its correction."""

        def of_loss() -> Gradients:
            return {} if loss_scale is None or self._outcomes.loss is None else {self._outcomes.loss: loss_scale}

        sums, has_drawn, writers = self._pass(wants_all, of_loss, has_backward=loss_scale is not None)
        self._first = self._outcomes
        if has_drawn:
            self._seeds.advance()
        self._buffers.share(self._link, writers)
        return self._joined_outputs(), None if loss_scale is None else sums

    def all_outputs(self) -> Message:
        with self._as_at_first("this output was left out of a training forward, and"):
            self._pass(True, dict, has_backward=False)
            return self._joined_outputs()

    def with_gradients(self, gradients: Gradients) -> Sums:
        with self._as_at_first("backward must run this forward again, and"):
            return self._pass(True, lambda: gradients, has_backward=True)[0]

    @contextlib.contextmanager
    def _as_at_first(self, need: str) -> Iterator[None]:
        if self._present_stamps() != self._stamps:
            raise UsageError(f"under pp {need} the weights have changed since. Use it before the optimizer's step")
        is_on, dtype = self._autocast
        with contextlib.ExitStack() as stack:
            for module, before in self._attributes:
                if settings := _changed_settings(vars(module), before):
                    stack.enter_context(internals.temporarily(module, **settings))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self._has_gradients))
            stack.enter_context(torch.autocast(self._link.device.type, dtype, is_on))
            stack.enter_context(StageBuffers(self._context.pipeline.buffers_in(self._module)).kept())
            yield

    def _present_stamps(self) -> list[Any]:
        return list(map(self._coordinator.updates.stamp, self._coordinator.weights))

    def _pass(
        self, wants_all: bool, gradients: Callable[[], Gradients], has_backward: bool
    ) -> tuple[Sums, bool, list[int]]:
        """Returns also whether any stage has drawn random numbers, and the rank that has changed each buffer."""
        pp, weights = self._link.pp, self._coordinator.weights
        mesh = self._context.mesh
        dp = mesh["dp"] if mesh.ep.size > 1 and self._coordinator.shares.is_on != bool(self._habits.misses) else None
        self._outcomes = Outcomes(self._batches, wants_all, self._link.device, dp)
        self._buffers = StageBuffers(self._context.pipeline.buffers_in(self._module))
        self._wants_all, self._gradients = wants_all, gradients
        name = self._context.pipeline.schedule
        schedule = Schedule(name, pp.size, self._stages.count, len(self._batches), has_backward)
        with self._coordinator.summing() as sums:
            ScheduleRun(self, self._link, sums, self._habits.needed).follow(schedule)
        self._gradients = dict
        claims = [(pp.rank + 1) * has_changed for has_changed in self._buffers.may_have_changed()]
        flags = [self._seeds.has_drawn, *(weight in sums.totals for weight in weights), *claims]
        has_drawn, *flags = pp.max_over_ranks(torch.tensor(flags, dtype=torch.int32, device="cpu")).tolist()
        used = {weight for weight, flag in zip(weights, flags, strict=False) if flag}
        self._coordinator.reducer.across_stages.complete(sums, used)
        of_inputs = [self._summed_gradient(leaf) if has_backward else None for leaf in self._inputs]
        return Sums(sums.totals, of_inputs, sums.nodes), bool(has_drawn), [claim - 1 for claim in flags[len(weights) :]]

    def _summed_gradient(self, leaf: Tensor) -> Tensor:
        total = torch.zeros_like(leaf, memory_format=torch.contiguous_format)
        if leaf.grad is not None:
            total.copy_(leaf.grad)
        leaf.grad = None
        torch.distributed.all_reduce(total, group=self._link.pp.group_for(total))
        return total

    def _joined_outputs(self) -> Message:
        last = self._link.pp.size - 1
        joined: Any = self._outcomes.joined(self._coordinator.shares.is_on) if self._link.pp.rank == last else ()
        for outcome in self._outcomes.each:
            outcome.tensors = {}
        message = self._link.broadcast(last, *joined)
        if message.header["refusal"]:
            raise UsageError(message.header["refusal"])
        return message

    # For ``ScheduleRun``

    def forward(self, job: StageJob, journal: list[Json], parts: Parts) -> tuple[StageRun, Roots]:
        batch, context = self._batches[job.batch], self._context
        arguments = batch.fresh()
        if job.batch not in self._compactions:
            with internals.temporarily(running, known_loss=batch.known_loss):
                self._compactions[job.batch] = context.compactor.choose(self._module, *arguments)
        compaction, noted = self._compactions[job.batch], NoteMeans()
        stage = StageRun(self._stages, job.stage, self._link.device, self._buffers)
        stage.take(journal, {key: put_together(*part, context, compaction) for key, part in parts.items()})
        means = None if stage.records else LabelMeans(noted, *arguments)
        with self._seeds.for_run(stage, job.batch):
            outputs = self._run_module(stage, arguments, compaction, means)
        if means is None:
            return stage, []
        outcome = self._outcomes.add(outputs, stage, means, noted.means)
        tensors, outcome.tensors = outcome.tensors, {position: x.detach() for position, x in outcome.tensors.items()}
        seed = functools.partial((self._first or self._outcomes).seed, job.batch)
        roots = [(tensors.get(position), seed(position, grad)) for position, grad in self._gradients().items()]
        if self._first and roots:
            outcome.tensors = {}
        return stage, [(x, _like(x, grad)) for x, grad in roots if x is not None and x.requires_grad]

    def path_of(self, job: StageJob, journal: list[Json]) -> Hashable:
        form = self._module, self._module.training, self._wants_all, self._batches[job.batch].form
        return *form, self._has_gradients, job.stage, *(name for name, *_ in journal)

    def watch(self, outputs: list[Tensor], first_node: int) -> None:
        self._habits.attached_losses.watch(outputs, first_node)


def _changed_settings(now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """The earlier values of what a script has switched on a module, such as its mode or its active adapter."""
    return {name: old for name, old in before.items() if now.get(name, old) is not old and isinstance(old, _SETTINGS)}


def _like(output: Tensor, gradient: Tensor | float) -> Tensor:
    return gradient.to(output) if isinstance(gradient, Tensor) else torch.full_like(output, gradient)
