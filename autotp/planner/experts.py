"""Find the modules that hold a stack of experts, and how they are called, by trying them.

A module counts as one if its result is the same when its rows are dealt to copies that each hold some of its experts.
That is just what expert parallelism does, so nothing is assumed of the module's code.

The trial runs on the CPU. Most of its calls are wrong guesses, and on a GPU a bad index ends the process.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from autotp.core.layout import experts_of, layout_of
from autotp.core.model_copy import copy_structure
from autotp.passes.torch_internals import temporarily

# What follows the rows in a call. "routed": for each row some experts and their factors, in either order.
# "counted": how many rows each expert has, as a list or a tensor. "even": nothing, as all have equally many.
Form = Literal["routed", "routed, factors first", "counted", "counted in a tensor", "even", "even, stacked"]
_FORMS_BY_ARGUMENTS: dict[int, tuple[Form, ...]] = {
    3: ("routed", "routed, factors first"),
    2: ("counted", "counted in a tensor"),
    1: ("even", "even, stacked"),
}
_TOKENS = 6
_SHIFT = 16  # elements from one expert's made-up weights to the next's, which overlap to take no memory
_known: dict[object, Experts | None] = {}


@dataclass(frozen=True)
class Experts:
    """How a module that holds ``count`` experts is called. Its attributes ``counters`` hold that number."""

    count: int
    form: Form
    arguments: tuple[str, ...]
    counters: tuple[str, ...]

    @property
    def is_routed(self) -> bool:
        return self.form.startswith("routed")

    def as_routed(self, args: tuple[Any, ...]) -> tuple[Tensor, Tensor, Tensor | None]:
        """A call's rows, and for each of them its experts and their factors."""
        rows = args[0].reshape(-1, args[0].shape[-1])
        if self.is_routed:
            chosen, factors = args[1:] if self.form == "routed" else args[:0:-1]
            return rows, chosen.reshape(-1, chosen.shape[-1]), factors.reshape(-1, factors.shape[-1])
        counts = torch.as_tensor(args[1], device=rows.device) if args[1:] else len(rows) // self.count
        experts = torch.arange(self.count, device=rows.device)
        return rows, experts.repeat_interleave(counts, output_size=len(rows))[:, None], None

    def call(self, forward: Callable[..., Tensor], held: int, rows: Tensor, chosen: Tensor, factors: Tensor) -> Tensor:
        """The result for each row, from a module that has ``held`` experts. Each row has one expert and one factor."""
        if self.is_routed:
            routing = (chosen[:, None], factors[:, None])
            return forward(rows, *(routing if self.form == "routed" else routing[::-1]))
        order = chosen.argsort(stable=True)
        rows = rows.index_select(0, order)
        if self.form.startswith("counted"):
            counts = chosen.new_zeros(held).index_add_(0, chosen, torch.ones_like(chosen))
            result = forward(rows, counts.tolist() if self.form == "counted" else counts)
        else:
            result = forward(rows if self.form == "even" else rows.unflatten(0, (held, -1))).flatten(0, -2)
        return result.index_select(0, order.argsort())

    def counting(self, module: nn.Module, held: int) -> contextlib.AbstractContextManager[None]:
        """Have the module take itself for one of ``held`` experts."""
        return temporarily(module, **dict.fromkeys(self.counters, held))


def find_experts(model: nn.Module) -> dict[nn.Module, Experts]:
    """The model may be on the meta device, or hold only shards."""
    found = {}
    for module in model.modules():
        if module is not model and _may_be_experts(module):
            numbers = tuple((name, value) for name, value in vars(module).items() if type(value) in (int, bool))
            kind = type(module), tuple(map(_whole_shape, module.parameters())), numbers
            if kind not in _known:
                _known[kind] = _way_that_works(module, type(module).forward)
            if experts := _known[kind]:
                found[module] = experts
    return found


def expert_weights(model: nn.Module) -> dict[str, Experts]:
    """By the parameter's name."""
    by_id = {id(weight): experts for module, experts in find_experts(model).items() for weight in module.parameters()}
    return {name: by_id[id(weight)] for name, weight in model.named_parameters() if id(weight) in by_id}


def _whole_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple((layout_of(tensor) or tensor).shape)


def _may_be_experts(module: nn.Module) -> bool:
    """It has a stack of matrices, and all its weights have as many entries as that."""
    if hasattr(module, "kernel_size") or not any(len(_whole_shape(x)) == 3 for x in module.parameters(recurse=False)):
        return False
    counts = {_whole_shape(weight)[:1] if weight.is_floating_point() else () for weight in module.parameters()}
    return len(counts) == 1 and counts.pop() > (1,)


def _ways(module: nn.Module) -> Iterator[Experts]:
    """Each form that its signature allows, with each choice among the attributes that equal its number of experts."""
    count = _whole_shape(next(module.parameters()))[0]
    formals = list(inspect.signature(type(module).forward).parameters.values())[1:]
    named = [formal for formal in formals if formal.kind is formal.POSITIONAL_OR_KEYWORD]
    equal = [name for name, value in vars(module).items() if type(value) is int and value == count][:4]
    for length, forms in _FORMS_BY_ARGUMENTS.items():
        if len(named) < length or any(formal.default is formal.empty for formal in named[length:]):
            continue
        for form, size in itertools.product(forms, range(len(equal), -1, -1)):
            for counters in itertools.combinations(equal, size):
                yield Experts(count, form, tuple(formal.name for formal in named[:length]), counters)


def _way_that_works(module: nn.Module, forward: Callable[..., Tensor]) -> Experts | None:
    """A forward that never runs, as when it hands over to a GPU kernel, is tried as the function that it wraps."""
    has_run = False
    for way in _ways(module):
        for is_same in _trials(module, forward, way):
            if is_same:
                return way
            has_run = True
    wrapped = getattr(forward, "__wrapped__", None)
    return None if has_run or wrapped is None else _way_that_works(module, wrapped)


def _trials(module: nn.Module, forward: Callable[..., Tensor], experts: Experts) -> Iterator[bool]:
    """For each width of rows that the module takes when called this way, whether it is the same in parts."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    @functools.cache
    def made_up(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return noise(*tensor.shape) if tensor.is_meta else tensor.cpu()
        one = torch.empty(_whole_shape(tensor)[1:], device="meta")
        memory = noise(one.numel() + _SHIFT * experts.count) * max(one.shape, default=1) ** -0.5
        return memory.as_strided((experts.count, *one.shape), (_SHIFT, *one.stride()))

    def holding(held: range) -> nn.Module:
        def part(tensor: Tensor) -> Tensor:
            return made_up(tensor)[held.start : held.stop] if isinstance(tensor, nn.Parameter) else made_up(tensor)

        copied = copy_structure(module, part).eval()
        vars(copied)["forward"] = functools.partial(forward, copied)
        return copied

    for width in dict.fromkeys(size for weight in module.parameters() for size in _whole_shape(weight)[1:]):
        try:
            with torch.no_grad(), torch.device("cpu"), warnings.catch_warnings(action="ignore"):
                is_same = _is_same_in_parts(holding, experts, _example(experts, width, noise))
        except Exception:  # a wrong guess at the call may fail in any way
            continue
        yield is_same


def _example(experts: Experts, width: int, noise: Callable[..., Tensor]) -> tuple[Any, ...]:
    """Arguments for the whole module. Both the first and the last expert get rows."""
    count = experts.count
    if experts.form.startswith("even"):
        return (noise(count * 2, width) if experts.form == "even" else noise(count, 2, width),)
    rows = noise(_TOKENS, width)
    if experts.is_routed:
        first = torch.arange(_TOKENS) * (count - 1) // (_TOKENS - 1)
        routing = torch.stack([first, (first + count // 2) % count], 1), noise(_TOKENS, 2).abs()
        return rows, *(routing if experts.form == "routed" else routing[::-1])
    counts = [2, *[0] * (count - 2), _TOKENS - 2]
    return rows, counts if experts.form == "counted" else torch.tensor(counts)


def _is_same_in_parts(holding: Callable[[range], nn.Module], experts: Experts, args: tuple[Any, ...]) -> bool:
    expected = holding(range(experts.count))(*args).flatten(0, -2).float()
    rows, chosen, factors = experts.as_routed(args)
    factors = torch.ones_like(chosen) if factors is None else factors
    total = torch.zeros_like(expected)
    for rank in range(2):
        held = experts_of(rank, 2, experts.count)
        tokens, slots = ((chosen >= held.start) & (chosen < held.stop)).nonzero().flip(0).unbind(1)
        part = holding(held)
        with experts.counting(part, len(held)):
            own = (rows[tokens], chosen[tokens, slots] - held.start, factors[tokens, slots])
            total.index_add_(0, tokens, experts.call(part, len(held), *own).float())
    is_rounded = expected.bfloat16().float().equal(expected)  # the module computes in bfloat16, whatever it is given
    tolerance = 8 * torch.finfo(torch.bfloat16).eps if is_rounded else 1e-4
    return bool((total - expected).norm() < tolerance * expected.norm())
