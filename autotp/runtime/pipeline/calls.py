"""A call of a model that is cut into stages.

Every rank gets the whole outputs, and to autograd the call is one node. Where backward is expected to come through the
loss alone, forward already runs the whole schedule, so that only a few micro-batches hold activations at a time. It
keeps the gradients' sums aside, and backward only scales them and hands them to ZeRO. For any other gradient, backward
runs the schedule again, now that it knows where to start from.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from autotp.core.batch_check import Batch
from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.runtime.context import Context
from autotp.runtime.generation import kv_cache
from autotp.runtime.tensors.blank import Blank, stand_in
from autotp.runtime.tensors.outputs import Postponed, leaving_for, release
from autotp.runtime.tensors.split_tensor import map_tensors
from autotp.zero.label_counts import Mean
from autotp.zero.pipeline.sums import OUTSIDE_THE_SCHEDULE

from . import micro_batches, relay
from .buffers import StageBuffers
from .encoding import decode, decode_kind, mapped
from .links import Link, Message
from .passes import Passes, PipelineHabits, RunModule, Sums
from .row_facts import Arguments, KnownRows, Survey
from .seeds import Seeds
from .stages import Stages

_SAME_FACTOR = 1e-5
_NOT_BY_ROWS = (
    "this output does not have the rows in its first dimension, or not the same sizes in all micro-batches, so pp "
    "cannot join it. Pass micro_batches=1 to autotp.compile"
)


class Pipeline:
    """One for each model."""

    def __init__(self, context: Context, model: nn.Module, regions: Sequence[nn.Module], survey: Survey) -> None:
        self._context = context
        self.rows = KnownRows(survey)
        self.stages = Stages(model, regions, context.mesh["pp"].size)
        self.habits = PipelineHabits()
        self.buffers_in = functools.cache(StageBuffers.places_in)

    @property
    def schedule(self) -> str:
        """Putting off the weights' products holds memory, and under tp those products hide collectives."""
        context = self._context
        name = context.options.schedule
        if name is None and context.compiled and context.mesh["tp"].size == 1 and context.options.kept_share == 1:
            name = "zero-bubble"
        return name if name == "zero-bubble" else "1f1b" if self.stages.count == self.stages.ranks else "interleaved"

    def call(self, module: nn.Module, run: RunModule, cast: Callable[..., Arguments], given: Arguments) -> Any:
        """``cast`` gives arguments their compute type."""
        context, (args, kwargs) = self._context, given
        assert context.device is not None and context.coordinator is not None
        link, cache = Link(context.mesh["pp"], context.device), kv_cache.find_cache([*args, *kwargs.values()])
        with context.in_step(link.device, Batch.of(args, kwargs, cache=cache)):
            if cache is not None or kwargs.get("use_cache"):
                return self._relay(run, cast(args, kwargs), cache, link)
            has_gradients = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):  # writes must show in versions
                return self._schedule(module, run, cast, given, link)

    def _schedule(
        self, module: nn.Module, run: RunModule, cast: Callable[..., Arguments], given: Arguments, link: Link
    ) -> Any:
        listed = micro_batches.given_batches(*given)
        inputs: dict[Tensor, Tensor] = {}  # each that needs a gradient, with the leaf that stands for it

        def detached(tensor: Tensor) -> Tensor:
            has_gradient = tensor.requires_grad and torch.is_grad_enabled()
            return inputs.setdefault(tensor, tensor.detach().requires_grad_()) if has_gradient else tensor

        each = mapped(detached, [cast(*arguments) for arguments in listed or [given]], (tuple, list, dict))
        if listed:
            batches = micro_batches.as_they_are(module, each, self._context)
        else:
            batches = micro_batches.cut_by_rows(module, each[0], self._context)
        passes = Passes(self._context, module, run, batches, list(inputs.values()), link)
        has_labels = each[0][1].get("labels") is not None
        return _Outputs(self._context, module, passes, has_labels).for_script(list(inputs))

    def _relay(self, run: RunModule, arguments: Arguments, cache: Any, link: Link) -> Any:
        if torch.is_grad_enabled():
            raise UsageError("under pp, a forward that uses a cache must run under torch.no_grad()")
        if cache is not None:
            relay.require_plain_cache(cache)
        assert self._context.coordinator is not None
        stage, seeds = relay.RelayRun(self.stages, self._context, link), Seeds(link.device)
        with self._context.coordinator.keeping_copies(None), seeds.for_run(stage, 0):
            outputs = run(stage, arguments, None, None)
        if link.pp.any_rank(seeds.has_drawn):
            seeds.advance()
        if cache is None:
            cache = kv_cache.find_cache(internals.pytree.tree_leaves(outputs))
        if cache is not None:
            relay.require_plain_cache(cache)
            relay.level_cache(cache, link)
        return release(map_tensors(stage.value_of, outputs, Tensor), self._context)


class _Outputs:
    """Those of one call, and the way back from them."""

    def __init__(self, context: Context, module: nn.Module, passes: Passes, has_labels: bool) -> None:
        assert context.coordinator is not None
        self._context, self._coordinator, self._module, self._passes = context, context.coordinator, module, passes
        self._habits: PipelineHabits = context.pipeline.habits
        trains = torch.is_grad_enabled()
        expects_loss = trains and self._habits.uses_loss.get(module, has_labels) and self._habits.misses < 2
        if expects_loss:
            self._coordinator.scaler.before_scaling()
        self._scale = self._coordinator.scaler.scale
        wants_all = not trains or module in self._habits.reads_all
        message, self._sums = passes.first(wants_all, self._scale if expects_loss else None)
        self._header, self._values = message.header, _by_position(message)
        self._count, self._correction = message.tensors[-1]
        self._all_values: dict[int, Tensor] | None = None
        self._differentiable = [n for n, output in enumerate(self._header["outputs"]) if output["has_gradient"]]
        if trains:
            self._habits.takes_mean = self._header["mean"] is not None
        if self._header["loss"] is None:
            self._habits.uses_loss[module], self._sums = False, None

    def for_script(self, inputs: list[Tensor]) -> Any:
        outputs, values, self._values = self._header["outputs"], self._values, {}
        tensors = [values[n] if n in values else _blank(output) for n, output in enumerate(outputs)]
        if self._differentiable:
            first_node, leaving = internals.next_node_number(), leaving_for(self._context)
            shards = [weight.parameter for weight in self._coordinator.weights]
            tied = _ThroughStages.apply(self, [tensors[n] for n in self._differentiable], *shards, *inputs)
            tied = list(map(self._weighed_over_dp, self._differentiable, tied))
            self._coordinator.scaler.note_forward(first_node)
            for position, tensor in zip(self._differentiable, tied, strict=True):
                tensors[position] = leaving(tensor)
        ready = [tensor if n in values else self._postponed(n, tensor) for n, tensor in enumerate(tensors)]
        return decode(self._header["nest"], lambda position: ready[position] if position >= 0 else None)

    def _weighed_over_dp(self, position: int, output: Tensor) -> Tensor:
        shares, kind = self._coordinator.shares, self._header["mean"]
        if position != self._header["loss"] or kind is None or not shares.is_on:
            return output
        return shares.weighed(output, Mean(kind, self._count, output.detach()))

    # Outputs that the first pass has left out

    def _postponed(self, position: int, blank: Tensor) -> Tensor:
        @functools.cache
        def read() -> Tensor:
            with torch.inference_mode(False), torch.enable_grad():
                return _StandFor.apply(blank, lambda: self._value(position).to(blank.dtype))

        with torch.enable_grad():
            return _StandFor.apply(blank, lambda: Postponed.standing_for(read, blank.shape, blank.dtype, blank.device))

    def _value(self, position: int) -> Tensor:
        if self._header["outputs"][position]["shape"] is None:
            raise UsageError(_NOT_BY_ROWS)
        if self._all_values is None:
            self._context.mesh.meet("reading an output of a pipeline beside its loss")
            self._all_values = _by_position(self._passes.all_outputs())
            self._habits.reads_all.add(self._module)
        return self._all_values[position]

    # Backward

    def backward(self, grads: Sequence[Tensor | None], are_wanted: Sequence[bool]) -> list[Tensor | None]:
        """Hand the gradients of the weights that ``are_wanted`` to ZeRO, and return those of the inputs."""
        given: dict[int, Any] = {n: x for n, x in zip(self._differentiable, grads, strict=True) if x is not None}
        is_of_loss = given.keys() == {self._header["loss"]}
        sums, self._sums = self._sums, None
        if sums and any(map(internals.will_run_in_backward, sums.nodes)):
            raise UsageError(OUTSIDE_THE_SCHEDULE)
        self._habits.uses_loss[self._module] = is_of_loss
        if sums and is_of_loss and (factor := self._factor(given[self._header["loss"]])) is not None:
            _scale(sums, factor)
        else:
            del sums  # its memory is needed
            sums = self._passes.with_gradients(given)
        self._coordinator.take_sums(sums.of_weights, list(itertools.compress(self._coordinator.weights, are_wanted)))
        return sums.of_inputs

    def _factor(self, grad: Tensor) -> Tensor | None:
        """An expert's sum has the tokens of all ranks. So under ep they need one factor, or else there is none."""
        factor, mesh = grad.to(self._correction) * self._correction / self._scale, self._context.mesh
        if mesh.ep.size == 1 or mesh["dp"].size == 1:
            return factor
        limits = torch.stack([factor, -factor]).masked_fill(self._correction == 0, -torch.inf)  # it has no labels
        highest, minus_lowest = mesh["dp"].max_over_ranks(limits).tolist()
        if highest == -torch.inf or math.isclose(highest, -minus_lowest, rel_tol=_SAME_FACTOR):
            return limits[0].nan_to_num(neginf=0)
        self._habits.misses += 1
        return None


def _by_position(message: Message) -> dict[int, Tensor]:
    sent = [position for position, output in enumerate(message.header["outputs"]) if output["is_sent"]]
    return dict(zip(sent, message.tensors, strict=False))


def _blank(output: dict[str, Any]) -> Tensor:
    dtype, device = decode_kind(*output["kind"])
    return stand_in(Blank, torch.empty(output["shape"] or 0, dtype=dtype, device="meta"), device)


def _scale(sums: Sums, factor: Tensor) -> None:
    if sums.of_weights:
        internals.multiply_each_(list(sums.of_weights.values()), factor.float())
    sums.of_inputs = [grad if grad is None else grad * factor.to(grad.device) for grad in sums.of_inputs]


class _ThroughStages(torch.autograd.Function):
    """It takes the parameters and the inputs, and gives outputs that have been computed already."""

    @staticmethod
    def forward(ctx: Any, outputs: _Outputs, values: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.outputs = outputs
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        are_wanted = [node is not None and internals.will_run_in_backward(node) for node, _ in ctx.next_functions]
        of_inputs = ctx.outputs.backward(grads, are_wanted)
        return None, None, *[None] * (len(are_wanted) - len(of_inputs)), *of_inputs


class _StandFor(torch.autograd.Function):
    """What ``make`` gives, in the place that a blank has in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, blank: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        made = make()
        return made if isinstance(made, Postponed) else made.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return grad, None
