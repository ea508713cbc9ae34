"""The order in which a forward, a backward and an optimizer step call the parts of ZeRO."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.layout import own_shard
from autotp.core.mesh import Mesh
from autotp.core.options import Precision, Zero
from autotp.passes import torch_internals as internals

from .buffers import SharedBuffers
from .float8.rounded_gathers import RoundedGathers
from .forward_writes import ForwardWrites
from .gathering import Gatherer
from .gradients import Accumulator
from .label_shares import LabelShares
from .lending import Lender
from .lockstep import Action, Lockstep
from .loss_scale.scaling import Scaler
from .offload.host import Host
from .pipeline.sums import OUTSIDE_THE_SCHEDULE, GradientSums
from .reduction import Reducer
from .updates import UpdateTracker
from .verdict import Verdict
from .weight import Unit, Weight, any_released, any_sharded, in_buckets


class Phase(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()  # including the forward code that a checkpoint runs again


class Coordinator:
    """Holds the parts of ZeRO for one model. Each part owns its state, and the others only call its methods."""

    def __init__(
        self,
        weights: Sequence[Weight],
        units: Sequence[Unit],
        zero: Zero,
        precision: Precision,
        mesh: Mesh,
        host: Host | None,
        model: nn.Module,
    ) -> None:
        self.precision = precision
        self.host = host
        self.weights = weights
        self._weights = {id(weight.parameter): weight for weight in weights}
        self._releases = any_released(weights)
        self._shares_batch = mesh.cp_tp.size > 1
        self._has_stages = has_stages = mesh["pp"].size > 1
        self.sums: GradientSums | None = None  # while a pipeline's micro-batches run
        self._phase = Phase.IDLE
        self._outside_gradients: list[tuple[Weight, Tensor]] = []

        self._lockstep = Lockstep(weights, mesh, checks=any_sharded(weights) and self._releases, abandon=self._abandon)
        self._gatherer = Gatherer(weights, units, zero, mesh, self._lockstep)
        self.rounded_gathers: RoundedGathers | None = None
        if precision.float8 == "tensorwise" and zero.stage == 3 and any_sharded(weights) and not (host or has_stages):
            self.rounded_gathers = RoundedGathers(weights, mesh, self._gatherer, self._lockstep)
        self.writes = ForwardWrites(mesh)
        self.shares = LabelShares(weights, zero, mesh, self._lockstep, self._begin_backward)
        self._buffers = SharedBuffers(model, mesh, self._lockstep)
        self.reducer = Reducer(
            weights, units, zero, precision, mesh, self._lockstep, self.writes, self.shares, self._buffers, host
        )
        self.updates = UpdateTracker(weights)
        self.lender = Lender(
            weights, units, self._gatherer, self.updates, self.writes, self.reducer.expect, self._take_gradients
        )
        self.scaler = Scaler(precision)
        self.verdict = Verdict(weights, precision, mesh, self.scaler)

    def weight_of(self, parameter: Tensor) -> Weight | None:
        """Every parameter has a weight, except those of an integer type."""
        return self._weights.get(id(own_shard(parameter)))

    def note_write(self, parameter: Tensor) -> None:
        """A script has written to a parameter, perhaps in a way that its version counter does not show."""
        if weight := self.weight_of(parameter):
            weight.parameter.touched = True
            if self.is_in_forward:
                self.writes.note(weight)

    # Forward

    @property
    def is_in_forward(self) -> bool:
        return self._phase is Phase.FORWARD

    @contextlib.contextmanager
    def forward(self, module: nn.Module, is_root: bool, device: torch.device) -> Iterator[None]:
        """Surround a call that comes from outside the model."""
        trains = torch.is_grad_enabled()
        with contextlib.ExitStack() as stack:
            if self.precision.is_mixed:  # for activations that a float32 buffer has widened
                stack.enter_context(torch.autocast(device.type, self.precision.dtype, cache_enabled=False))
            if self._releases and trains and not self.sums:
                stack.enter_context(self.lender.saving_references())
            if internals.recomputing():
                yield
                return
            has_met = self._gatherer.refresh()
            stack.callback(self._gatherer.finish_renewal)
            if self.rounded_gathers:
                self.rounded_gathers.begin_forward(trains)
            self._buffers.adopt()
            self._phase = Phase.FORWARD
            stack.callback(setattr, self, "_phase", Phase.IDLE)
            self.writes.begin_forward()
            self.lender.begin_forward(module, is_root, trains)
            yield
            # A training forward may have one exchange between hosts. If that is spent, the ranks meet after backward.
            has_exchanged = has_met or self._shares_batch
            if not self._gatherer.keeps_all:
                self._lockstep.end_forward(may_put_off_meeting=trains and has_exchanged)
            self.lender.end_forward(module)
            if self.rounded_gathers:
                self.rounded_gathers.end_forward(self.lender.uses)
            self.writes.end_forward()

    @contextlib.contextmanager
    def keeping_copies(self, spare_bytes: int | None) -> Iterator[bool]:
        """Surround many forwards without gradients. Gives whether every compute copy stays ready for all of them."""
        with self._gatherer.keeping_all(spare_bytes):
            yield self.keeps_copies

    @property
    def keeps_copies(self) -> bool:
        return self._gatherer.keeps_all

    @contextlib.contextmanager
    def summing(self) -> Iterator[GradientSums]:
        """Surround the micro-batches of a pipeline. Their gradients are only added up, until ``take_sums``."""
        with self._gatherer.keeping_all(None), internals.temporarily(self, sums=(sums := GradientSums())):
            yield sums

    def prepare_output(self, output: Tensor) -> Tensor:
        """Have an output announce backward, which it does outside any nested backward of a checkpoint."""
        if output.grad_fn is None:
            return output
        output = self.scaler.scale_output(output)
        output.register_hook(self._begin_backward)
        return output

    # Backward

    def _begin_backward(self, grad: Tensor | None = None) -> None:
        if self._phase is Phase.BACKWARD:
            return
        self.scaler.begin_backward()
        self._phase = Phase.BACKWARD
        self.verdict.reopen()
        self.reducer.begin_backward(factor=1 / self.scaler.scale, first_gradient=grad)
        internals.after_backward(self._end_backward)

    def take_sums(self, totals: dict[Weight, Tensor], wanted: Sequence[Weight]) -> None:
        """In the script's backward: what a pipeline's micro-batches have added up to. It empties ``totals``."""
        for bucket in reversed(in_buckets([weight for weight in wanted if weight in totals], self.reducer.limit)):
            self._begin_backward()
            self.reducer.deposit(tuple(bucket), [totals.pop(weight) for weight in bucket], may_keep=True)

    def _take_gradients(self, unit: Unit, grads: Sequence[Tensor | None]) -> None:
        if self.sums:
            self.sums.nodes.add(internals.running_node())
            return self.sums.add(unit, grads)
        if self._has_stages:
            raise UsageError(OUTSIDE_THE_SCHEDULE)
        self._begin_backward()
        self.lender.end_backward_use(unit)
        self.reducer.deposit(unit, grads)

    def accumulator_for(self, weight: Weight) -> Accumulator | None:
        """Where a product may add this weight's gradient by itself, if anywhere."""
        if self.sums:
            return self.sums.accumulator_for(weight)
        return self.reducer.accumulator_for(weight) if self._phase is Phase.BACKWARD else None

    def _end_backward(self) -> None:
        self._phase = Phase.IDLE
        self._lockstep.announce(Action("end"))
        self.lender.release_all()
        self.reducer.end_backward()
        if self.rounded_gathers:
            self.rounded_gathers.end_backward()
        self._add_outside_gradients()

    def take_outside_gradient(self, parameter: Tensor, grad: Tensor) -> None:
        """Take the shard of a gradient that did not come through forward. It is already averaged over dp."""
        self._outside_gradients.append((self._weights[id(parameter)], grad))
        internals.after_backward(self._add_outside_gradients)

    def _add_outside_gradients(self) -> None:
        """They wait for the end of backward, so that the reducer finds ``grad`` as it left it."""
        if self._outside_gradients and self._phase is not Phase.BACKWARD:
            gradients, self._outside_gradients = self._outside_gradients, []
            self.verdict.reopen()
            self.reducer.add_finished(gradients)

    def _abandon(self) -> None:
        """Start afresh after the ranks have disagreed, so that a script that catches the error may go on."""
        self._phase = Phase.IDLE
        self._outside_gradients = []
        self.lender.abandon()
        self.reducer.abandon()
        if self.rounded_gathers:
            self.rounded_gathers.abandon()

    # The optimizer step

    def finish_gradients(self) -> None:
        """Make each ``grad`` hold the whole step's mean over dp."""
        self.reducer.flush()
        if self.host:
            self.host.synchronize()

    def before_step(self, covered_by_norm: Collection[int]) -> None:
        """``covered_by_norm`` holds the ids of the parameters whose gradient norm the optimizer can take."""
        self.updates.begin_step()
        self.verdict.judge(covered_by_norm)

    def after_step(self, parameters: Sequence[Tensor]) -> None:
        self.updates.end_step(parameters)
        self._buffers.adopt()
