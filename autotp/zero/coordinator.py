"""Lend compute copies to forward, get them back for backward, and hand their gradients to the reducer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh
from autotp.core.options import Precision, Zero
from autotp.passes import torch_internals as internals
from autotp.zero.offload.host import Host

from .gathering import Gatherer, Unit, choose_lasting
from .lockstep import Action, Lockstep
from .reduction import Reducer
from .scaling import Scaler
from .seen import Seen
from .weight import Weight

_MOST_UNMET_FORWARDS = 8  # that wait for a backward to meet in


class Slot:
    """Where a module finds a weight while it is lent. It holds nothing else, so that Dynamo guards on nothing else."""

    tensor: Tensor | None = None


@dataclass
class _Saved:
    """What backward keeps of a weight in place of its values."""

    weight: Weight
    unit: Unit
    geometry: tuple[Any, ...]
    state: tuple[int, int]


class Runtime:
    def __init__(
        self,
        weights: Sequence[Weight],
        units: Sequence[Unit],
        zero: Zero,
        precision: Precision,
        mesh: Mesh,
        host: Host | None,
    ) -> None:
        self.precision, self.host = precision, host
        self.weights = {id(weight.parameter): weight for weight in weights}
        self.slots = {weight: Slot() for weight in weights}
        sharded = any(weight.layout.shards > 1 for weight in weights)
        if zero.stage == 3 and (sharded or (host and host.offload.parameters)):
            choose_lasting(weights, zero)
        self.releases = not all(weight.persistent for weight in weights)
        self.lockstep = Lockstep(weights, mesh, sharded and self.releases, self._abandon)
        self.gatherer = Gatherer(weights, units, zero, mesh, self.lockstep)
        self.reducer = Reducer(weights, units, zero, precision, mesh, self.lockstep)
        self.scaler = Scaler(precision, mesh)
        self._has_tp = mesh["tp"].size > 1
        self.steps = 0  # of any optimizer; fused ones do not advance version counters
        self.judged = self.awaits_verdict = False
        self.overflow: Tensor | None = None  # this step's flag, while optimizers have to heed it
        self._checked_forwards = Seen()
        self._cast: list[Weight] = []
        self._first_order = list(units)
        self._orders: dict[int, list[Unit]] = {}  # the uses of each outermost module's last forward
        self._uses: list[Unit] = []
        self._backward_uses: list[Unit] = []
        self._pack: Callable[[Tensor], Any] | None = None
        self._trains = self._in_backward = False
        self._backward_unit: Unit | None = None

    # Forward

    @contextlib.contextmanager
    def forward(self, module: nn.Module, is_root: bool, device: torch.device) -> Iterator[None]:
        """Around an outermost call."""
        with contextlib.ExitStack() as stack:
            if self.precision.is_mixed:  # for activations that a float32 buffer has widened
                stack.enter_context(torch.autocast(device.type, self.precision.dtype, cache_enabled=False))
            if self.releases and torch.is_grad_enabled():
                stack.enter_context(self._saving_references())
            if internals.recomputing():
                yield
                return
            has_met = self.gatherer.refresh()
            stack.callback(self.gatherer.finish_renewal)
            self._trains, self._in_backward, self._backward_unit = torch.is_grad_enabled(), False, None
            self._uses, self._backward_uses = [], []
            order = self._orders.get(id(module), self._first_order if is_root else [])
            self.gatherer.in_use, self.gatherer.upcoming = [], order + order[::-1] * self._trains
            yield
            self._end_forward(has_exchanged=has_met or self._has_tp)
            self._orders[id(module)] = self._uses
            self.gatherer.upcoming = self._backward_uses[::-1]
            if not self._backward_uses:
                self.gatherer.release_all()

    def _end_forward(self, has_exchanged: bool) -> None:
        """A training forward has one exchange between hosts. If that is spent, the ranks meet after backward."""
        if not self.lockstep.checks:
            return
        end = Action("end")
        if self._trains and has_exchanged and self.lockstep.done.count(end) < _MOST_UNMET_FORWARDS:
            self.lockstep.announce(end)
        else:
            self.lockstep.meet(Action("meet after forward"))

    def _abandon(self) -> None:
        """The ranks have disagreed, and each has got to another place. A script that catches the error may go on."""
        self._orders.clear()
        self._in_backward, self._backward_unit = False, None
        self.gatherer.release_all()
        self.reducer.abandon()

    @contextlib.contextmanager
    def lending(self, unit: Unit) -> Iterator[None]:
        """Fill the slots of a unit's weights, unless an enclosing unit has."""
        if all(self.slots[weight].tensor is not None for weight in unit):
            yield
            return
        before = [self.slots[weight].tensor for weight in unit]
        tensors = self.borrow(unit, keep=True)
        versions = [0 if tensor.is_inference() else internals.version_of(tensor) for tensor in tensors]
        for weight, tensor in zip(unit, tensors, strict=True):
            self.slots[weight].tensor = tensor
        try:
            yield
        finally:
            for weight, outer in zip(unit, before, strict=True):
                self.slots[weight].tensor = outer
            if not internals.recomputing():
                self.gatherer.release(unit)
        for weight, tensor, version in zip(unit, tensors, versions, strict=True):
            is_copy = weight.layout.shards > 1 or weight.dtype != weight.parameter.dtype
            if is_copy and not tensor.is_inference() and internals.version_of(tensor) != version:
                raise UsageError(f"forward writes to {weight.layout.name}, which under zero= or dtype= is a copy")

    def borrow(self, unit: Unit, keep: bool = False) -> Sequence[Tensor]:
        """The compute copies, tied to their parameters for autograd. With ``keep``, the caller releases them."""
        recomputing = internals.recomputing()
        if recomputing:
            self._acquire_for_backward(unit)
        else:
            self.gatherer.acquire(unit)
            self._uses.append(unit)
            if self._trains:
                self.reducer.expected.update(weight for weight in unit if weight.parameter.requires_grad)
            saving = torch.is_grad_enabled() and internals.saved_tensor_hooks()[0] is self._pack
            if self._trains and not saving:
                self._backward_uses.append(unit)  # a checkpoint will run it again
        tensors = _Lend.apply(self, unit, *(weight.parameter for weight in unit))
        for weight, tensor in zip(unit, tensors, strict=True):
            if not weight.persistent:
                vars(tensor)["_autotp_released"] = True
                vars(tensor.untyped_storage())["_autotp_lent"] = (weight, unit)
        if not keep and not recomputing:
            self.gatherer.release(unit)
        return tensors

    def require_no_raw_reads(self, outputs: Sequence[Tensor], first_node: int) -> None:
        """Only ``_Lend`` may touch a parameter in forward: any other op would compute with one rank's shard.

        The graph is walked once for each order of uses and number of autograd nodes.
        """
        if self.gatherer.sharded and torch.is_grad_enabled():
            shape = (internals.next_node_number() - first_node, *self._uses)
            self._checked_forwards.once(shape, lambda: self._find_raw_reads(outputs, first_node))

    def _find_raw_reads(self, outputs: Sequence[Tensor], first_node: int) -> None:
        waiting, seen = [x.grad_fn for x in outputs], set()
        while waiting:
            node: Any = waiting.pop()
            if node is None or node in seen or hasattr(node, "unit"):
                continue
            seen.add(node)
            if weight := self.weights.get(id(getattr(node, "variable", None))):
                raise UsageError(
                    f"forward uses the shard of {weight.layout.name}, as parameters() gives it. "
                    "Under zero=, forward must read weights as attributes of their modules"
                )
            if internals.node_number(node) >= first_node:
                waiting += [child for child, _ in node.next_functions]

    def entering(self, x: Tensor) -> Tensor:
        """An input, in the compute type."""
        return self.scaler.entering(x).to(self.precision.dtype) if x.is_floating_point() else x

    def leaving(self, x: Tensor) -> Tensor:
        """An output. Backward is announced from here, outside any nested backward of a checkpoint."""
        if x.grad_fn is None:
            return x
        x = self.scaler.leaving(x)
        x.register_hook(self.begin_backward)
        return x

    def _saving_references(self) -> Any:
        """Hooks under which autograd saves a reference to a weight, and anything else as it would have."""
        outer_pack, outer_unpack = internals.saved_tensor_hooks()

        def pack(tensor: Tensor) -> Any:
            plain = type(tensor) is Tensor and tensor.layout == torch.strided
            weight, unit = vars(tensor.untyped_storage()).get("_autotp_lent", (None, ())) if plain else (None, ())
            if weight is None or tensor.dtype != weight.dtype:
                return outer_pack(tensor) if outer_pack else (tensor.detach(), internals.version_of(tensor))
            if self._backward_uses[-1:] != [unit]:
                self._backward_uses.append(unit)
            return _Saved(weight, unit, (tensor.shape, tensor.stride(), tensor.storage_offset()), self._state(weight))

        def unpack(saved: Any) -> Tensor:
            if not isinstance(saved, _Saved):
                return outer_unpack(saved) if outer_unpack else _unchanged(*saved)
            if saved.state != self._state(saved.weight):
                raise RuntimeError(f"{saved.weight.layout.name} was changed in place between forward and backward")
            self._acquire_for_backward(saved.unit)
            assert saved.weight.copy is not None
            return saved.weight.copy.as_strided(*saved.geometry)

        self._pack = pack
        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _state(self, weight: Weight) -> tuple[int, int]:
        return internals.version_of(weight.parameter), self.steps

    # Backward

    def begin_backward(self, _: Any = None) -> None:
        if not self._in_backward:
            self.scaler.begin_backward()
            self._in_backward, self.judged = True, False
            self.reducer.factor = 1 / self.scaler.scale
            self.reducer.begin(self.reducer.sync)
            internals.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._in_backward, self._backward_unit = False, None
        self.lockstep.announce(Action("end"))
        self.gatherer.release_all()
        self.reducer.end()

    def _acquire_for_backward(self, unit: Unit) -> None:
        if unit != self._backward_unit:
            self._backward_unit, self.gatherer.in_use = unit, []
            self.gatherer.acquire(unit)

    def deposit(self, unit: Unit, grads: Sequence[Tensor | None]) -> None:
        self.begin_backward()
        if unit == self._backward_unit:
            self._backward_unit = None
            self.gatherer.release(unit)
        self.reducer.deposit(unit, grads)

    # The optimizer

    def finish_gradients(self) -> None:
        """Afterwards each ``grad`` holds the whole step's mean over dp."""
        self.reducer.flush()
        if self.host:
            self.host.synchronize()

    def before_step(self, checked: Collection[int]) -> None:
        """Find out, on the device, whether the step is to be skipped. Several optimizers share one verdict.

        ``checked`` holds the ids of the parameters whose norm the optimizer can take. If that covers all gradients,
        the verdict is awaited from it. Otherwise it is left in ``overflow``.
        """
        self._cast.clear()
        if self.judged or not (self.precision.is_mixed and self.precision.skip_nonfinite):
            return
        parameters = [weight.parameter for weight in self.weights.values()]
        trained = [parameter for parameter in parameters if parameter.grad is not None]
        self.judged, self.overflow = True, None
        self.awaits_verdict = bool(trained) and all(id(parameter) in checked for parameter in trained)
        if parameters and not self.awaits_verdict:
            self.overflow = self.scaler.find_overflow([parameter.grad for parameter in trained], parameters[0].device)
            self.scaler.note(self.overflow)

    def take_verdict(self, grad_norm: Tensor) -> None:
        if self.awaits_verdict:
            self.awaits_verdict = False
            self.scaler.note(~grad_norm.isfinite())

    def heed_overflow(self, overflowed: bool) -> None:
        """With the flag's value: drop the gradients if it is set, so that any optimizer changes nothing."""
        self.overflow = None
        for weight in self.weights.values() if overflowed else ():
            weight.parameter.grad = None
        self.scaler.catch_up(overflowed)

    def cast_target(self, parameter: Tensor) -> Tensor | None:
        """As the weight's, if that is up to date. The caller must write whatever it changes there too."""
        weight = self.weights[id(parameter)]
        target = None if weight.stepped or weight.changed else weight.cast_target()
        self._cast += [] if target is None else [weight]
        return target

    def after_step(self, parameters: Sequence[Tensor]) -> None:
        self.steps += 1
        for parameter in parameters:
            if (weight := self.weights.get(id(parameter))) and (parameter.requires_grad or parameter.grad is not None):
                weight.stepped, weight.is_cast = True, False
        for weight in self._cast:
            weight.mark_read()
            weight.stepped = weight.is_cast = True
        self.scaler.after_step()


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if internals.version_of(tensor) != version:  # autograd leaves this check to the hooks
        raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
    return tensor


class _Lend(torch.autograd.Function):
    """Parameters in, compute copies out. Backward: the gradients go to the reducer, which fills ``grad``."""

    @staticmethod
    def forward(ctx: Any, runtime: Runtime, unit: Unit, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.runtime, ctx.unit = runtime, unit
        ctx.set_materialize_grads(False)
        copies = tuple(weight.copy.detach() for weight in unit if weight.copy is not None)
        ctx.mark_non_differentiable(*(x for x, p in zip(copies, parameters, strict=True) if not p.requires_grad))
        return copies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        ctx.runtime.deposit(ctx.unit, grads)
        return (None,) * (2 + len(grads))
