"""Lend compute copies to forward, get them back for backward, and pass their gradients on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from autotp.core.errors import UsageError
from autotp.core.replicas import dense_gradient
from autotp.passes import torch_internals as internals

from .forward_writes import ForwardWrites
from .gathering import Gatherer
from .references import References, mark_as_lent
from .updates import UpdateTracker
from .weight import Unit, Weight

TakeGradients = Callable[[Unit, Sequence[Tensor | None]], None]


class Slot:
    """Where a module finds a weight while it is lent. It holds nothing else, so that Dynamo guards on nothing else."""

    tensor: Tensor | None = None


class Lender:
    """Fills the slots for each call of a region, and learns the order of uses so that the gatherer can work ahead."""

    def __init__(
        self,
        weights: Sequence[Weight],
        units: Sequence[Unit],
        gatherer: Gatherer,
        updates: UpdateTracker,
        writes: ForwardWrites,
        expect_gradients: Callable[[Unit], None],
        take_gradients: TakeGradients,
    ) -> None:
        """``expect_gradients`` is called for each use in a training forward, and ``take_gradients`` in its backward."""
        self._gatherer = gatherer
        self._writes = writes
        self._expect_gradients = expect_gradients
        self._take_gradients = take_gradients
        self._references = References(updates, self._note_backward_use, self._acquire_for_backward)
        self._slots = {weight: Slot() for weight in weights}
        self._first_order = list(units)  # the guess for the whole model's first forward
        self._last_orders: dict[int, list[Unit]] = {}  # by the id of the module that was called from outside
        self._trains = False  # whether the latest forward records gradients
        self._uses: list[Unit] = []  # in the latest forward
        self._backward_uses: list[Unit] = []  # those of them that backward will need again
        self._backward_unit: Unit | None = None  # the one that backward is using now

    def slot_of(self, weight: Weight) -> Slot:
        return self._slots[weight]

    @property
    def uses(self) -> Sequence[Unit]:
        """Those of the latest forward."""
        return self._uses

    # Forward

    def begin_forward(self, module: nn.Module, is_root: bool, trains: bool) -> None:
        """Expect the order of the module's last forward, and then its reverse if there will be a backward."""
        self._trains = trains
        self._uses, self._backward_uses = [], []
        self._backward_unit = None
        order = self._last_orders.get(id(module), self._first_order if is_root else [])
        self._gatherer.expect(order + order[::-1] if trains else order)

    def end_forward(self, module: nn.Module) -> None:
        self._last_orders[id(module)] = self._uses
        if self._backward_uses:
            self._gatherer.expect(self._backward_uses[::-1])
        else:
            self._gatherer.release_all()

    def saving_references(self) -> contextlib.AbstractContextManager[None]:
        """Inside this, autograd keeps no compute copy alive."""
        return self._references.saving()

    @contextlib.contextmanager
    def lending(self, unit: Unit) -> Iterator[None]:
        """Fill the slots of a unit's weights, unless an enclosing unit has."""
        slots = [self._slots[weight] for weight in unit]
        if all(slot.tensor is not None for slot in slots):
            yield
            return
        outer_copies = [slot.tensor for slot in slots]
        copies = self._acquire(unit)
        versions = [_version_of(copy) for copy in copies]
        for slot, copy in zip(slots, copies, strict=True):
            slot.tensor = copy
        try:
            yield
        finally:
            for slot, outer_copy in zip(slots, outer_copies, strict=True):
                slot.tensor = outer_copy
            self._release(unit)
        for weight, copy, version in zip(unit, copies, versions, strict=True):
            if _version_of(copy) != version:
                self._writes.note(weight)

    def borrow(self, weight: Weight) -> Tensor:
        """The compute copy of a weight that is read outside its region. It lives as long as the caller holds it."""
        if weight.is_elsewhere:
            raise UsageError(
                f"a layer reads {weight.layout.name}, which pp has put on another stage. Pass example_inputs= that "
                "make forward take this path"
            )
        unit = (weight,)
        (copy,) = self._acquire(unit)
        self._release(unit)
        self._writes.watch(weight, copy)
        return copy

    def _acquire(self, unit: Unit) -> Sequence[Tensor]:
        """The unit's compute copies, tied to their parameters for autograd."""
        if internals.recomputing():
            self._acquire_for_backward(unit)
        else:
            self._acquire_for_forward(unit)
        copies = _Lend.apply(self._take_gradients, unit, *(weight.parameter for weight in unit))
        for weight, copy in zip(unit, copies, strict=True):
            if not weight.persistent:
                mark_as_lent(copy, weight, unit)
        return copies

    def _acquire_for_forward(self, unit: Unit) -> None:
        self._gatherer.acquire(unit)
        self._uses.append(unit)
        if self._trains:
            self._expect_gradients(unit)
            if not self._references.is_saving:
                self._backward_uses.append(unit)  # a checkpoint will run it again

    def _release(self, unit: Unit) -> None:
        """What a checkpoint has run again is kept, because its backward comes next."""
        if not internals.recomputing():
            self._gatherer.release(unit)

    def _note_backward_use(self, unit: Unit) -> None:
        if not self._backward_uses or self._backward_uses[-1] != unit:
            self._backward_uses.append(unit)

    # Backward

    def _acquire_for_backward(self, unit: Unit) -> None:
        if unit != self._backward_unit:
            self._backward_unit = unit
            self._gatherer.acquire_alone(unit)

    def end_backward_use(self, unit: Unit) -> None:
        """The unit's gradients have been computed."""
        if unit == self._backward_unit:
            self._backward_unit = None
            self._gatherer.release(unit)

    def release_all(self) -> None:
        self._backward_unit = None
        self._gatherer.release_all()

    def abandon(self) -> None:
        """Forget the orders of uses too, since each rank has seen another."""
        self._last_orders.clear()
        self.release_all()


def _version_of(copy: Tensor) -> int | None:
    """Tensors that were made in inference mode have no version counter."""
    return None if copy.is_inference() else internals.version_of(copy)


def is_lending_node(node: Any) -> bool:
    """Whether an autograd node is one that turns parameters into compute copies."""
    return hasattr(node, "lent_unit")


def wanted_weight(copy: Tensor) -> Weight | None:
    """The weight behind a compute copy, if the running backward will hand its gradient to ZeRO and to nothing else."""
    node: Any = copy.grad_fn
    if not is_lending_node(node) or internals.gradient_hooks(copy) or copy.retains_grad:
        return None
    parameters_node, _ = node.next_functions[copy.output_nr]
    is_wanted = parameters_node is not None and internals.will_run_in_backward(parameters_node)
    return node.lent_unit[copy.output_nr] if is_wanted and internals.will_run_in_backward(node) else None


class _Lend(torch.autograd.Function):
    """Takes parameters and returns their compute copies. The gradients go to the reducer, which fills ``grad``."""

    @staticmethod
    def forward(ctx: Any, take_gradients: TakeGradients, unit: Unit, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.take_gradients = take_gradients
        ctx.lent_unit = unit
        ctx.set_materialize_grads(False)
        copies = tuple(weight.copy.detach() for weight in unit if weight.copy is not None)
        frozen = [copy for copy, parameter in zip(copies, parameters, strict=True) if not parameter.requires_grad]
        ctx.mark_non_differentiable(*frozen)
        return copies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        # ``backward(inputs=...)`` asks for some parameters alone.
        is_wanted = [node is not None and internals.will_run_in_backward(node) for node, _ in ctx.next_functions]
        wanted = [dense_gradient(grad) if wanted else None for grad, wanted in zip(grads, is_wanted, strict=True)]
        ctx.take_gradients(ctx.lent_unit, wanted)
        return (None,) * (2 + len(grads))
