"""How large the tensors of a traced step are on the busiest rank, for any batch and length."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from autotp.passes import torch_internals as internals
from autotp.passes.placement import Placement
from autotp.passes.splits import cost as graph_cost
from autotp.passes.splits.cost import Amount, largest_share
from autotp.passes.splits.find_splits import PRODUCTS
from autotp.planner.example_inputs import Inputs
from autotp.planner.experts import expert_weights
from autotp.planner.planning import plan_from, require_unsharded
from autotp.planner.plans import Entry
from autotp.planner.steps import Step
from autotp.planner.tracing import trace

from .terms import BATCH, LENGTH, TP, Expression


class SizedTrace:
    """A trace whose sizes can be read as expressions.

    Its batch and length are primes that divide no weight's size, so each shape shows which of them it contains.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, example_inputs: Inputs | None = None) -> None:
        require_unsharded(model)
        self.model = model
        self.dtype = dtype
        sizes: set[int] = set()
        for parameter in model.parameters():
            sizes.update(parameter.shape)
        rows = _prime_that_divides_none(sizes, at_least=3)
        tokens = _prime_that_divides_none(sizes, at_least=rows + 18)
        self._symbols = {rows: BATCH, tokens: LENGTH} if example_inputs is None else {}
        attention = functools.partial(_attention_as_on_a_gpu, F.scaled_dot_product_attention)
        with internals.temporarily(F, scaled_dot_product_attention=attention):
            self.trace = trace(model, example_inputs, sizes=(rows, tokens), dtype=dtype)
        self.experts = expert_weights(model)

    def elements(self, shape: Iterable[int]) -> Expression:
        """The number of elements of a traced shape, in terms of the batch and the length."""
        total = sympy.Integer(1)
        for size in shape:
            for prime, symbol in self._symbols.items():
                while size and size % prime == 0:
                    size //= prime
                    total *= symbol
            total *= size
        return total


def _attention_as_on_a_gpu(attend: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """With values that are narrower than the keys, only a CPU keeps all the scores for backward."""
    width = value.shape[-1]
    if width >= key.shape[-1] or not value.is_cpu:
        return attend(query, key, value, *args, **kwargs)
    return attend(query, key, F.pad(value, (0, key.shape[-1] - width)), *args, **kwargs)[..., :width]


def _prime_that_divides_none(sizes: set[int], at_least: int) -> int:
    for prime in sympy.primerange(at_least, 999):
        if all(size % prime != 0 for size in sizes if size):
            return prime
    raise AssertionError("no model has that many different sizes")


@dataclass(frozen=True)
class HeadProduct:
    """The product before a cross-entropy."""

    node: fx.Node
    weight: str
    is_fused: bool  # with the loss


class StepSizes:
    """The sizes of a step under the plan for one tp."""

    def __init__(self, traced: SizedTrace, tp: int) -> None:
        self.traced = traced
        self.tp = tp
        self.plan = plan_from(traced.trace, traced.model, tp)
        self.parameters = dict(traced.model.named_parameters())
        self.trained = {name for name, parameter in self.parameters.items() if parameter.requires_grad}
        self.step = Step.of(traced.trace, self.plan, frozen=self.parameters.keys() - self.trained)
        self.piece_elements = {
            name: _piece_elements(math.prod(entry.shape), entry.placement, tp) for name, entry in self.plan.items()
        }
        self.kept = graph_cost.kept(self.step.propagation, self.step.forward)  # what backward reads of forward
        self.head = self._find_head()

    def amount(self, amount: Amount) -> Expression:
        """An amount at the planned tp."""
        return self.traced.elements(amount.shape) * sympy.Rational(amount.factor)

    def held_bytes(self, amount: Amount) -> Expression:
        """What a rank holds of an activation. A split one scales with tp."""
        return self.amount(amount) * (self.tp / TP) if self.is_split(amount.node) else self.amount(amount)

    def is_split(self, node: fx.Node) -> bool:
        strategy = self.step.propagation.strategies.get(node)
        return strategy is not None and any(result.cut for result in strategy.results)

    def itemsize(self, name: str) -> int:
        """The bytes of one element of a weight's compute copy."""
        return (self.traced.dtype or self.parameters[name].dtype).itemsize

    def weight_bytes(self, names: Iterable[str]) -> Expression:
        """The bytes of these weights' compute copies."""
        return self.total((name, self.itemsize(name)) for name in names)

    def total(self, itemsizes: Iterable[tuple[str, int]]) -> Expression:
        """The bytes of these weights' pieces, each with so many bytes an element."""
        counts: Counter[Expression] = Counter()
        for name, itemsize in itemsizes:
            counts[self.piece_elements[name]] += itemsize
        return sympy.Add(*(elements * count for elements, count in counts.items()))

    def is_in_loss(self, node: fx.Node) -> bool:
        """Whether a node belongs to the forward or backward of what follows the head."""
        return self.head is not None and node.meta.get("seq_nr", -1) > self.head.node.meta["seq_nr"]

    def _find_head(self) -> HeadProduct | None:
        step = self.step
        op_names = {
            node: internals.packet_name(node.target) for node in step.propagation.ops.operands if node in step.forward
        }
        products = [node for node, name in op_names.items() if name in PRODUCTS]
        if not products or "nll_loss_forward" not in op_names.values():
            return None
        operand = products[-1].all_input_nodes[-1]
        while operand not in step.weights and operand.all_input_nodes:
            operand = operand.all_input_nodes[0]
        if operand not in step.weights:
            return None
        weight = step.weights[operand]
        return HeadProduct(products[-1], weight, _can_be_fused(self.plan[weight]))


@functools.lru_cache(maxsize=256)
def _piece_elements(elements: int, placement: Placement, tp: int) -> Expression:
    held = elements * sympy.Rational(largest_share(placement))
    return held * (tp / TP) if placement.cut else held


def _can_be_fused(head: Entry) -> bool:
    """Whether the loss is fused with a head that has this weight, as ``runtime/loss/heads.py`` decides."""
    if head.style == "vocabulary":
        return True
    return head.placement.cut is None and head.shape[0] > head.shape[1]
