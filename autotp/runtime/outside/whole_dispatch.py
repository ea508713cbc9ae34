"""Run one op on whole tensors that are held as shards.

A view costs nothing, elementwise work stays on the shards, and a sum or a norm is one small all-reduce. Any other op
gathers its own operands and no more. A ``WholeHolder`` has the same value on all dp ranks, which a plain tensor,
such as an activation, need not have.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.core.places import users_line
from autotp.passes import torch_internals as internals
from autotp.passes.call import members, named, replaced, unnamed

from .functions import Kind, describe
from .parts import Part
from .whole_memory import Memory, WholeHolder, from_first_rank

# What these write to an element depends on no other element of their first operand.
_SCATTERS = ("index_put", "index_put_impl", "index_fill", "index_copy", "index_add", "scatter", "scatter_add")
_CONJUGATIONS = ("conj", "neg_view")  # they are views, and a wrapper could not carry their mark
_REDUCTIONS = ("sum", "mean", "linalg_vector_norm", "norm", "any", "all")


class Dispatch:
    """One call of an op. Its whole results are made as ``result_class``."""

    def __init__(self, op: Any, args: Any, kwargs: Any, result_class: type[WholeHolder]) -> None:
        self.op = op
        self.function = describe(op)
        self.arguments = named(op, args, kwargs)
        self.result_class = result_class
        self.operands: dict[str, Tensor] = dict(members(self.arguments, lambda value: isinstance(value, Tensor)))
        self.held = {name: tensor for name, tensor in self.operands.items() if isinstance(tensor, WholeHolder)}
        self.part = next(iter(self.held.values())).memory.part
        formals = internals.schema_of(op).arguments
        is_written = {formal.name: formal.alias_info.is_write for formal in formals if formal.alias_info}
        self.written = [name for name in self.operands if is_written.get(name.split(".")[0])]

    def run(self) -> Any:
        if torch.Tag.inplace_view in self.op.tags:
            raise UsageError(f"{self.op} would change the shape or the memory of {self.part.layout.name}")
        if "c10d" in self.op.namespace:
            raise UsageError(
                f"under autotp.whole, {self.part.layout.name} is already the same on all ranks, and takes no "
                f"collective. Leave {self.op} out. Seen at {users_line(sys._getframe())}"
            )
        if self.op.is_view and self.function.name not in _CONJUGATIONS:
            return self._view()
        if lead := self._elementwise_lead():
            return self._run_on_shards(lead)
        if self._reduces_all():
            return self._reduce()
        return self._run_on_gathered()

    def _call(self, operands: dict[str, Tensor]) -> Any:
        args, kwargs = unnamed(self.op, replaced(self.arguments, operands))
        return self.op(*args, **kwargs)

    def _view(self) -> Any:
        ((name, base),) = self.held.items()
        layout, local = base.memory.part.layout, base.memory.local
        likes = self._call({name: base.view_in(torch.empty(layout.shape, dtype=local.dtype, device="meta"))})

        def make(like: Tensor, view: Callable[[Tensor], Tensor]) -> WholeHolder:
            with torch.inference_mode(base.is_inference()):  # a view is of its base's kind
                return self.result_class.of(base.memory, like, (*base.views, view))

        def take(index: int, tensor: Tensor) -> Tensor:
            return self._call({name: tensor})[index]

        if isinstance(likes, Tensor):
            return make(likes, lambda tensor: self._call({name: tensor}))
        return [make(like, functools.partial(take, index)) for index, like in enumerate(likes)]

    # Elementwise work

    def _elementwise_lead(self) -> tuple[str, Memory] | None:
        """The operand on whose shards the op can run, if there is one."""
        is_reduction = self.function.name in ("max", "min") and len(self.operands) == 1
        if self.function.kind is not Kind.ELEMENTWISE or is_reduction or len(self.written) > 1:
            return None
        has_plain_operand = len(self.held) < len(self.operands)
        if has_plain_operand and not self.written and self.part.layout.mesh["dp"].size > 1:
            return None  # each dp rank may have its own
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in self.operands.values()))
        for name in self.written or self.held:
            tensor = self.held.get(name)
            if tensor is not None and tensor.is_all and tensor.shape == shape and tensor.memory.part.layout.is_split:
                return name, tensor.memory
        return None

    def _run_on_shards(self, lead: tuple[str, Memory]) -> Any:
        name, memory = lead
        result = self._call({key: self._shard_of(tensor, memory.part) for key, tensor in self.operands.items()})
        if self.written:
            memory.note_write()
            return None if result is None else self.operands[name]
        part = memory.part.of_copy()
        return _map(lambda local: self.result_class.of(Memory(local.contiguous(), part)), result)

    def _shard_of(self, tensor: Tensor, part: Part) -> Tensor:
        if isinstance(tensor, WholeHolder):
            is_number = tensor.ndim == 0 and not tensor.memory.part.matches(part)
            return tensor.read() if is_number else tensor.local_as(part)
        if tensor.ndim == 0:
            return tensor
        if self.written:
            tensor = from_first_rank(tensor, part)
        return part.layout.local_of(tensor.expand(part.layout.shape))

    # Reductions

    def _reduces_all(self) -> bool:
        if self.function.name not in _REDUCTIONS or len(self.operands) > 1:
            return False
        (tensor,) = self.held.values()
        dims = self.arguments.get("dim")
        dims = [dims] if isinstance(dims, int) else dims
        is_over_all = not dims or len(dims) == tensor.ndim
        order = self.arguments.get("ord", 1)
        is_simple = "p" not in self.arguments and order > 0 and not self.arguments.get("keepdim")
        return tensor.is_all and self.part.layout.is_split and is_over_all and is_simple

    def _reduce(self) -> Any:
        """Each rank reduces the elements that it answers for, and then all of them reduce those results."""
        (tensor,) = self.held.values()
        memory, name = tensor.memory, self.function.name
        owned = [part for part in memory.part.layout.owned(memory.local) if part.numel()]
        mine = owned[0] if owned else memory.local.new_zeros(1)
        dtype = self.arguments.get("dtype") or mine.dtype
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else None
        if name == "all":
            total = memory.from_all_ranks(memory.local.all().int()).all()
        elif name == "any":
            total = memory.from_all_ranks(memory.local.any().int()).any()
        elif name in ("sum", "mean"):
            total = memory.from_all_ranks(mine.sum(dtype=wide)).sum()
            total = total / tensor.numel() if name == "mean" else total
        else:
            order = self.arguments["ord"]
            norms = memory.from_all_ranks(torch.linalg.vector_norm(mine, order, dtype=wide))
            total = torch.linalg.vector_norm(norms, order)
        if wide and total.is_floating_point():
            total = total.to(dtype)
        result = self.result_class.of(Memory.of_result(total, memory.part))
        return [result] if self.function.takes_lists else result

    # Everything else

    def _run_on_gathered(self) -> Any:
        targets = list(dict.fromkeys(self.held[name].memory for name in self.written if name in self.held))
        wholes = self._whole_memories()
        stored = [memory for memory in targets if not memory.is_result]
        values = {name: tensor.view_in(wholes[tensor.memory]) for name, tensor in self.held.items()}
        for name, tensor in self.operands.items():
            if stored and name not in self.held and name not in self.written and tensor.ndim:
                values[name] = from_first_rank(tensor, self.part)
        result = self._call(self.operands | values)
        is_random = self.function.kind is Kind.RANDOM
        for memory in targets:
            memory.store(from_first_rank(wholes[memory], self.part) if is_random else wholes[memory])
        if self.written:
            originals = {id(values[name]): self.operands[name] for name in self.written if name in values}
            return _map(lambda tensor: originals.get(id(tensor), tensor), result)
        if len(self.held) < len(self.operands) or self.op.is_view or is_random:
            return _map(lambda tensor: tensor.resolve_conj().resolve_neg(), result)
        return _map(lambda value: self.result_class.of(Memory.of_result(value, self.part)), result)

    def _whole_memories(self) -> dict[Memory, Tensor]:
        is_local_write = self.function.kind is Kind.ELEMENTWISE or self.function.name in _SCATTERS
        read = {tensor.memory for name, tensor in self.held.items() if name not in self.written or not is_local_write}
        wholes = {}
        for tensor in self.held.values():
            memory = tensor.memory
            if memory not in wholes:
                needs_others = memory in read or not memory.part.layout.is_split
                wholes[memory] = memory.gather() if needs_others else memory.spread()
        return wholes


def _map(function: Callable[[Tensor], Any], result: Any) -> Any:
    return internals.pytree.tree_map_only(Tensor, function, result)
