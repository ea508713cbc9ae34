"""Run one op on whole tensors that are held as shards.

A view costs nothing, elementwise work stays on the shards, and a sum or a norm sends only numbers. Any other op gathers
its own operands and no more. A ``WholeTensor`` has the same value on all dp ranks, which a plain tensor, such as an
activation, need not have.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import ShardWarning, UsageError
from autotp.core.places import users_line, users_own_line
from autotp.passes import torch_internals as internals
from autotp.passes.call import members, named, replaced, unnamed
from autotp.serving import reads, recipes, reductions, scope
from autotp.serving.memory import Memory

from .functions import Kind, describe
from .reads_and_writes import finish_gradient, from_first_rank, writing

# What these write to an element depends on no other element of their first operand.
_SCATTERS = ("index_put", "index_put_impl", "index_fill", "index_copy", "index_add", "scatter", "scatter_add")
_CONJUGATIONS = ("conj", "neg_view")  # they are views, and a wrapper could not carry their mark
_REDUCTIONS = {"mean": "sum", "linalg_vector_norm": "norm", "amax": "max", "amin": "min"}
_REDUCTIONS |= {name: name for name in ("sum", "norm", "max", "min", "any", "all")}


@functools.cache
def _written_arguments(op: Any) -> frozenset[str]:
    formals = internals.schema_of(op).arguments
    return frozenset(formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write)


class WholeDispatch:
    """One call of an op. ``result_class`` is ``WholeTensor``, whose module imports this one."""

    def __init__(self, op: Any, args: Any, kwargs: Any, result_class: Any) -> None:
        self.op = op
        self.function = describe(op)
        self.arguments = named(op, args, kwargs)
        self.result_class = result_class
        self.operands: dict[str, Tensor] = dict(members(self.arguments, lambda value: isinstance(value, Tensor)))
        self.held: dict[str, Any] = {name: x for name, x in self.operands.items() if isinstance(x, result_class)}
        self.first = next(iter(self.held.values())).memory
        self.written = [name for name in self.operands if name.split(".")[0] in _written_arguments(op)]

    def run(self) -> Any:
        if torch.Tag.inplace_view in self.op.tags:
            raise UsageError(
                f"{self.op} would change the shape or the memory of {self.first.layout.name}, as a parametrization "
                f"does. Do that before autotp.compile, or use copy_. Seen at {users_line(sys._getframe())}"
            )
        if self.op.is_view and self.function.name not in _CONJUGATIONS:
            return self._view()
        is_random_like = self.function.kind is Kind.RANDOM and self.function.name.endswith("_like")
        if self.function.kind in (Kind.FACT, Kind.SIZE) or is_random_like:
            return self._call(self.operands | {name: _without_values(tensor) for name, tensor in self.held.items()})
        for tensor in self.held.values():
            finish_gradient(tensor.memory)
        if "c10d" in self.op.namespace:
            return self._run_collective()
        if self.written:
            return self._write()
        if lead := self._elementwise_lead():
            return self._compute_on_shards(lead)
        return self._reduce() if self._reduces_all() else self._compute_on_gathered()

    def _call(self, operands: dict[str, Tensor]) -> Any:
        args, kwargs = unnamed(self.op, replaced(self.arguments, operands))
        return self.op(*args, **kwargs)

    def _is_plain(self, name: str) -> bool:
        """Whether each rank may have other values."""
        return name not in self.held or self.held[name].memory.is_own

    def _view(self) -> Any:
        ((name, base),) = self.held.items()
        memory = base.memory
        likes = self._call({name: base.view_in(torch.empty(memory.layout.shape, dtype=memory.dtype, device="meta"))})

        def make(like: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
            with torch.inference_mode(base.is_inference()):  # a view is of its base's kind
                tensor = self.result_class.of(memory, like, (*base.views, view))
            tensor.is_data = base.is_data
            return tensor

        def take(index: int, tensor: Tensor) -> Tensor:
            return self._call({name: tensor})[index]

        if isinstance(likes, Tensor):
            return make(likes, lambda tensor: self._call({name: tensor}))
        return [make(like, functools.partial(take, index)) for index, like in enumerate(likes)]

    def _run_collective(self) -> Any:
        """A script for DDP may broadcast its weights, which changes nothing, or average its gradients by itself."""
        if self.function.name == "broadcast" and all(tensor.memory.is_of_model for tensor in self.held.values()):
            return self._call(self.operands | {name: x.memory.local.new_zeros(1) for name, x in self.held.items()})
        return self._call(self.operands | {name: self._for_collective(name, x) for name, x in self.held.items()})

    def _for_collective(self, name: str, tensor: Any) -> Tensor:
        """A collective may write to all but its inputs, and does so after this call has returned."""
        memory = tensor.memory
        if name.startswith("input") or self.function.name == "send":
            return tensor.read()
        if not memory.is_of_model:
            memory.become_own(self._gather(memory))
        elif memory.layout.is_split:
            raise UsageError(
                f"{memory.layout.name} is already the same on all ranks, and takes no collective. "
                f"Leave {self.op} out. Seen at {users_line(sys._getframe())}"
            )
        elif memory.is_weight and memory.context.coordinator:
            memory.context.coordinator.note_write(memory.parameter)
        return tensor.view_in(memory.local)

    # Elementwise work

    def _elementwise_lead(self) -> Memory | None:
        """The memory on whose shards the op can run, if there is one."""
        is_reduction = self.function.name in ("max", "min") and len(self.operands) == 1
        if self.function.kind is not Kind.ELEMENTWISE or is_reduction or len(self.written) > 1:
            return None
        shapes = {tensor.shape for tensor in self.operands.values() if tensor.ndim}
        shape = torch.broadcast_shapes(*shapes) if len(shapes) != 1 else shapes.pop()
        fitting = [
            tensor.memory
            for name in self.written or self.held
            if not self._is_plain(name) and (tensor := self.held[name]).is_all and tensor.shape == shape
        ]
        lead = max(fitting, key=lambda memory: memory.layout.is_split, default=None)
        return None if lead is None or lead.is_result else lead

    def _lines_up(self, lead: Memory) -> bool:
        """Whether the op needs nothing from another rank."""
        return all(
            self.held[name].lines_up_with(lead) or (not tensor.ndim and not self.held[name].memory.layout.is_split)
            if name in self.held
            else not tensor.ndim
            for name, tensor in self.operands.items()
        )

    def _shards(self, lead: Memory) -> dict[str, Tensor]:
        shards = {}
        for name, tensor in self.operands.items():
            held = self.held.get(name)
            if held is not None and held.lines_up_with(lead):
                shards[name] = held.memory.local
                continue
            whole = tensor if held is None else held.read()
            if whole.ndim and self.written and self._is_plain(name):
                whole = from_first_rank(whole, lead)
            shards[name] = lead.layout.local_of(whole.expand(lead.layout.shape)) if whole.ndim else whole
        return shards

    def _recipe(self, lead: Memory) -> recipes.Recipe | None:
        """How other ranks can compute their shards of the result."""
        if scope.is_together() or not (lead.layout.is_split and lead.history.desk and self._lines_up(lead)):
            return None
        parts: dict[str, Any] = {}
        for name, tensor in self.operands.items():
            held = self.held.get(name)
            if held is None or not held.lines_up_with(lead):
                parts[name] = (tensor if held is None else held.read()).detach().clone()
            elif (recipe := held.memory.recipe()) is None:
                return None
            else:
                parts[name] = recipe
        written = self.written[0].split(".")[0] if self.written else None
        has_one_result = len(internals.schema_of(self.op).returns) <= 1
        return recipes.step(self.op, replaced(self.arguments, parts), written) if has_one_result else None

    def _compute_on_shards(self, lead: Memory) -> Any:
        recipe = self._recipe(lead)
        if not self._stays_on_shards(lead, recipe):
            return self._compute_on_gathered()

        def make(local: Tensor) -> Tensor:
            memory = Memory(local.contiguous() if lead.layout.is_split else local, lead.layout, lead.context)
            memory.follow(recipe)
            if self.function.name == "to_copy" and local.dtype == lead.dtype:
                memory.moved_from = lead.recipe()
            return self.result_class.of(memory)

        return _map(make, self._call(self._shards(lead)))

    def _stays_on_shards(self, lead: Memory, recipe: recipes.Recipe | None) -> bool:
        plain = [self.operands[name] for name in self.operands if self._is_plain(name)]
        is_nameless = any(x.memory.layout.is_split and x.memory.recipe() is None for x in self.held.values())
        if scope.is_together() or lead.history.desk is None or is_nameless:
            return not plain or lead.layout.mesh["dp"].size == 1  # otherwise each dp rank may have its own
        if not lead.layout.is_split:
            return not plain and self._lines_up(lead)
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.operands.values())
        return recipe is not None and not (plain and is_recorded and lead.layout.mesh["dp"].size > 1)

    # Reductions

    def _reduces_all(self) -> bool:
        name = _REDUCTIONS.get(self.function.name)
        if name is None or len(self.operands) > 1 or not self.first.layout.is_split:
            return False
        (tensor,) = self.held.values()
        dims = self.arguments.get("dim")
        is_over_all = not dims or len(dims) == tensor.ndim if not isinstance(dims, int) else False
        is_simple = "p" not in self.arguments and self.arguments.get("ord", 1) > 0 and not self.arguments.get("keepdim")
        has_fitting_type = tensor.is_floating_point() or (name in ("sum", "any", "all") and not tensor.is_complex())
        return tensor.is_all and is_over_all and is_simple and has_fitting_type

    def _reduce(self) -> Any:
        (tensor,) = self.held.values()
        dtype = self.arguments.get("dtype") or tensor.dtype
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else None
        reduction = reductions.Reduction(_REDUCTIONS[self.function.name], self.arguments.get("ord", 0), wide)
        total = reductions.reduce(tensor.memory, reduction)
        total = total / tensor.numel() if self.function.name == "mean" else total
        total = total.to(dtype) if total.is_floating_point() else total
        result = self.result_class.of(Memory.of_result(total, tensor.memory))
        return [result] if self.function.takes_lists else result

    # Writes

    def _write(self) -> Any:
        targets = list(dict.fromkeys(self.held[name].memory for name in self.written if name in self.held))
        lead = self._elementwise_lead()
        is_local = lead is not None and self._lines_up(lead)
        recipe = self._recipe(lead) if lead and lead.is_computed else None
        for memory in targets:
            is_unshared = memory.is_computed or not (memory.layout.is_split or memory.is_of_model or memory.is_result)
            if is_unshared and not scope.is_together() and not (recipe if memory.is_computed else is_local):
                memory.become_own(self._gather(memory))  # other ranks may not be making this write
                lead = None
        sources = [tensor.memory for tensor in self.held.values()]
        is_random = self.function.kind is Kind.RANDOM
        needs_others = is_random or any(
            self.held[name].memory.layout.is_split if not self._is_plain(name) else tensor.ndim
            for name, tensor in self.operands.items()
        )
        with contextlib.ExitStack() as stack:
            for memory in targets:
                if not (memory.is_own or memory.is_result):
                    stack.enter_context(writing(memory, needs_others and not is_local, sources))
            result = self._call(self._shards(lead)) if lead else self._write_on_gathered(targets, is_random)
        for memory in targets:
            if memory.is_computed:
                memory.follow(recipe)
        for name in self.written:
            if name in self.held and not self.held[name].is_data:
                torch.autograd.graph.increment_version(self.held[name].memory.local)
        originals = [self.operands[name] for name in self.written]
        return result if result is None else originals[0] if isinstance(result, Tensor) else tuple(originals)

    def _write_on_gathered(self, targets: list[Memory], is_random: bool) -> Any:
        stored = [memory for memory in targets if not (memory.is_result or memory.is_own)]
        wholes = self._whole_memories()
        values = self.operands | {name: tensor.view_in(wholes[tensor.memory]) for name, tensor in self.held.items()}
        for name, tensor in self.operands.items():
            if stored and self._is_plain(name) and name not in self.written and tensor.ndim:
                values[name] = from_first_rank(values[name], self.first)
        result = self._call(values)
        for memory in targets:
            whole = wholes[memory]
            memory.store(from_first_rank(whole, memory) if is_random and memory in stored else whole)
        return result

    # Everything else

    def _compute_on_gathered(self) -> Any:
        wholes = self._whole_memories()
        values = {name: tensor.view_in(wholes[tensor.memory]) for name, tensor in self.held.items()}
        result = self._call(self.operands | values)
        if any(map(self._is_plain, self.operands)) or self.op.is_view or self.function.kind is Kind.RANDOM:
            return _map(lambda tensor: tensor.resolve_conj().resolve_neg(), result)
        return _map(lambda value: self.result_class.of(Memory.of_result(value, self.first)), result)

    def _whole_memories(self) -> dict[Memory, Tensor]:
        overwrites = self.function.kind in (Kind.ELEMENTWISE, Kind.RANDOM) or self.function.name in _SCATTERS
        read = {tensor.memory for name, tensor in self.held.items() if name not in self.written or not overwrites}
        wholes = {}
        for memory in dict.fromkeys(tensor.memory for tensor in self.held.values()):
            wholes[memory] = self._gather(memory) if memory in read or not memory.layout.is_split else memory.spread()
        return wholes

    def _gather(self, memory: Memory) -> Tensor:
        whole = reads.gather(memory)
        if memory.layout.is_split and whole.numel() >= reads.LARGE and not scope.is_together():
            _warn_of_gather(self.function.name, memory)
        return whole


def _warn_of_gather(name: str, memory: Memory) -> None:
    line = users_own_line(sys._getframe())
    if line not in memory.context.lines_warned:
        memory.context.lines_warned.add(line)
        message = (
            f"autotp: at {line}, `{name}` has gathered all of {memory.layout.name}. The result is right. If every rank "
            "runs that line, it is faster inside `with autotp.whole(model):`"
        )
        warnings.warn(message, ShardWarning, stacklevel=2)


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _map(function: Callable[[Tensor], Any], result: Any) -> Any:
    return internals.pytree.tree_map_only(Tensor, function, result)
