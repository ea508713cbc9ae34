"""The cost model: a rank's memory and traffic as sympy expressions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from sympy import Max, Min, Piecewise
from torch import fx, nn

from autotp.core.options import require_count
from autotp.core.replicas import find_shared_rows
from autotp.passes import cost as graph_cost
from autotp.passes import torch_internals as internals
from autotp.passes.cost import Amount, largest_share
from autotp.passes.find_splits import PRODUCTS
from autotp.runtime.loss.chunks import CHUNK_BYTES, NARROW_SUMS

from .example_inputs import Inputs
from .planning import plan_from, require_unsharded
from .steps import Step
from .tracing import trace

BATCH, LENGTH, TP, DP = sympy.symbols("batch length tp dp", positive=True, integer=True)
STAGE = sympy.Symbol("stage", nonnegative=True, integer=True)


@dataclass(frozen=True)
class Cost:
    """Bytes and operations of the busiest rank, for one micro-batch and an Adam update, with gradients held.

    Each is an expression in the symbols ``batch``, ``length``, ``tp``, ``dp`` and ``stage``. Uneven and copied heads
    are counted for ``planned_tp``; at another tp, split tensors only scale.
    """

    planned_tp: int
    state: Any  # weights, gradients and moments
    activations: Any
    workspace: Any  # the most that the step needs besides
    tp_traffic: Any
    dp_traffic: Any
    flops: Any
    replica_traffic: Any = 0  # over tp, and the same for any batch

    @property
    def memory(self) -> Any:
        return self.state + self.activations + self.workspace

    @property
    def traffic(self) -> Any:
        return self.tp_traffic + self.dp_traffic + self.replica_traffic

    def at(self, batch: int, length: int, dp: int = 1, stage: int = 0) -> Cost:
        """The same with numbers."""
        values = zip((BATCH, LENGTH, TP, DP, STAGE), (batch, length, self.planned_tp, dp, stage), strict=True)
        known = {symbol: sympy.Integer(value) for symbol, value in values}
        return Cost(*(int(sympy.sympify(each).xreplace(known)) for each in vars(self).values()))


def cost(
    model: nn.Module,
    tp: int = 1,
    *,
    dtype: torch.dtype | None = None,
    checkpointing: bool = False,
    example_inputs: Inputs | None = None,
) -> Cost:
    """Predict what ``compile(model, tp, dtype=dtype)`` needs. The model may be on the meta device.

    With ``example_inputs``, the batch is that one, whatever ``batch`` and ``length`` are.
    """
    require_count("tp", tp)
    return Costs(model, dtype, example_inputs).under(tp).cost(checkpointing)


class Costs:
    """One trace, for any tp. Its batch and length are primes that divide no weight's size, so shapes give them away."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, example_inputs: Inputs | None = None) -> None:
        require_unsharded(model)
        sizes = {size for parameter in model.parameters() for size in parameter.shape}
        rows = next(p for p in sympy.primerange(3, 999) if all(size % p for size in sizes if size))
        tokens = next(p for p in sympy.primerange(rows + 18, 999) if all(size % p for size in sizes if size))
        self.model, self.dtype = model, dtype
        self.symbols = {rows: BATCH, tokens: LENGTH} if example_inputs is None else {}
        self.trace = trace(model, example_inputs, sizes=(rows, tokens), dtype=dtype)

    def under(self, tp: int) -> Estimate:
        return Estimate(self, tp)

    def elements(self, shape: Iterable[int]) -> Any:
        total: Any = sympy.Integer(1)
        for size in shape:
            for prime, symbol in self.symbols.items():
                while size and size % prime == 0:
                    size, total = size // prime, total * symbol
            total *= size
        return total


class Estimate:
    def __init__(self, costs: Costs, tp: int) -> None:
        self.costs, self.tp, model = costs, tp, costs.model
        self.plan = plan_from(costs.trace, model, tp)
        self.step = step = Step.of(costs.trace, self.plan)
        self.parameters = dict(model.named_parameters())
        self.pieces = {
            name: math.prod(entry.shape) * self._scaled(largest_share(entry.placement), bool(entry.placement.cut))
            for name, entry in self.plan.items()
        }
        self.kept = graph_cost.kept(step.propagation, step.forward)
        self.head, self.head_weight = self._find_head()
        self.fused = bool(self.head) and self._is_fusable(self.plan[self.head_weight])

    @staticmethod
    def _is_fusable(head: Any) -> bool:
        """As ``loss/heads.py`` decides."""
        return head.style == "vocabulary" or (head.placement.cut is None and head.shape[0] > head.shape[1])

    def _find_head(self) -> tuple[fx.Node | None, str]:
        """The product before a cross-entropy, and its weight."""
        ops = [node for node in self.step.propagation.ops.operands if node in self.step.forward]
        products = [node for node in ops if internals.packet_name(node.target) in PRODUCTS]
        if not (products and any(internals.packet_name(node.target) == "nll_loss_forward" for node in ops)):
            return None, ""
        weight = products[-1].all_input_nodes[-1]
        while weight not in self.step.weights and weight.all_input_nodes:
            weight = weight.all_input_nodes[0]
        return (products[-1], self.step.weights[weight]) if weight in self.step.weights else (None, "")

    def _scaled(self, factor: Any, is_split: bool) -> Any:
        return sympy.Rational(factor) * (self.tp / TP if is_split else 1)

    def size(self, amount: Amount, scales: bool = True) -> Any:
        strategy = self.step.propagation.strategies.get(amount.node)
        is_split = scales and strategy and any(each.cut for each in strategy.results)
        return self.costs.elements(amount.shape) * self._scaled(amount.factor, bool(is_split))

    def _is_loss(self, node: fx.Node) -> bool:
        return self.head is not None and node.meta.get("seq_nr", -1) > self.head.meta["seq_nr"]

    def _width(self, name: str) -> int:
        return (self.costs.dtype or self.parameters[name].dtype).itemsize

    def _bytes(self, names: Iterable[str]) -> Any:
        return sympy.Add(*(self.pieces[name] * self._width(name) for name in names))

    def cost(self, checkpointing: bool) -> Cost:
        by_block: Counter[Any] = Counter()
        for (node, _), amount in self.kept.items():
            if node not in self.step.weights and node.op != "placeholder" and not self._is_loss(node):
                by_block[self.step.trace.block_of(node)] += self.size(amount)
        activations, blocks = by_block.pop(None, 0), by_block.items()
        if checkpointing:
            inputs = [(1 + len(b.twins)) * self.costs.elements(b.input.shape) * b.input.itemsize for b in by_block]
            activations += sum(inputs) + _largest(by_block.values())
        else:
            activations += sum((1 + len(block.twins)) * size for block, size in blocks)

        again = self.step.recomputed() if checkpointing else set()

        def runs(node: fx.Node) -> int:
            return self.step.times(node) * (2 if node in again else 1)

        products = graph_cost.multiplications(self.step.propagation)
        flops = sum(2 * self.size(each, False) * runs(each.node) for each in products)
        traffic = sum(sent * runs(node) for node, _, sent in self.transfers())
        workspace = self._workspace(activations, 0 if checkpointing else _largest(by_block.values()))
        memory, flops = (self._state(), activations, workspace), flops * self.tp / TP
        return Cost(self.tp, *memory, traffic, self._dp_traffic(), flops, self._replica_traffic())

    def transfers(self) -> list[tuple[fx.Node, str, Any]]:
        """Each collective over tp, with the bytes that a rank sends in a ring."""
        sent = {"all_reduce": 2 * (TP - 1) / TP, "all_gather": TP - 1}
        found = [
            each
            for each in graph_cost.transfers(self.step.propagation)
            if not (self.fused and self._is_loss(each[1].node))
        ]
        if self.fused and self.head and self.tp > 1:
            found.append(("all_gather", Amount(self.head, self.head.meta["val"].shape[:-1], 3 * 4)))
        return [(amount.node, route, sent[route] * self.size(amount, False)) for route, amount in found]

    def _replica_traffic(self) -> Any:
        """What makes the gradients of whole weights, and of rows that two ranks hold, equal."""
        total, shards = sympy.Integer(0), Piecewise((1, STAGE < 1), (DP, True))
        for name, parameter in self.parameters.items():
            entry, width = self.plan[name], 4 if self.costs.dtype else parameter.itemsize
            if self.tp == 1 or not parameter.requires_grad:
                continue
            if entry.placement.cut is None:
                total += parameter.numel() * width / shards
            elif not entry.placement.cut.disjoint:
                total += find_shared_rows(entry.placement, tuple(entry.shape), 0).numel * width * 2 * (TP - 1) / TP
        return total

    def _state(self) -> Any:
        """As the table in docs/zero.md."""
        shards, total = Piecewise((1, STAGE < 1), (DP, True)), Counter[str]()
        for name, parameter in self.parameters.items():
            width = self._width(name)
            master = 4 if self.costs.dtype and parameter.requires_grad else width
            total["sharded"] += self.pieces[name] * (3 * master * parameter.requires_grad + master * (master != width))
            total["weights"] += self.pieces[name] * width
            total["masters"] += self.pieces[name] * width * int(master == width)  # at stage 3, only these last
        gathered = Piecewise((total["masters"] / DP, (STAGE > 2) & (DP > 1)), (total["weights"], True))
        return total["sharded"] / shards + gathered

    def _workspace(self, activations: Any, freed: Any) -> Any:
        """The worst of three moments: the loss, a late block's backward, and the embedding's.

        A block's backward releases ``freed``, before its bucket is under way beside the next block's.
        """
        trained = {name for name, parameter in self.parameters.items() if parameter.requires_grad}
        blocks = [[n for n in self.plan if n.startswith(f"{block.name}.")] for block in self.step.trace.blocks]
        tables = [[name] for name in self.plan.keys() - set().union(*blocks) - self.step.trace.skipped.keys()]
        if not blocks:
            blocks, tables = [list(self.plan)], []

        def backward(names: list[str], freed: Any = 0) -> Any:
            """Its gradients, one of them widened, and over dp the buckets under way and the gathered weights."""
            gradients, widest = (
                self._bytes(trained.intersection(names)),
                _largest(self.pieces[n] for n in trained & set(names)),
            )
            alone = gradients + (4 * widest if self.costs.dtype else 0)
            buckets = Max(gradients, gradients * (3 + sympy.Integer(2) / DP) - freed, evaluate=False)
            return Piecewise((alone, DP < 2), (buckets, STAGE < 3), (buckets + 2 * self._bytes(names), True))

        inside = [self.size(amount) for (node, _), amount in self.kept.items() if self.step.trace.block_of(node)]
        moments = [backward(names, freed) + 2 * _largest(inside) for names in blocks[-1:]]
        moments += [
            backward(names) - activations for names in sorted(tables, key=lambda n: _number(self._bytes(n)))[-1:]
        ]
        if self.head:
            (vocabulary, width), tokens = (
                self.plan[self.head_weight].shape[:2],
                self.costs.elements(self.head.meta["val"].shape[:-1]),
            )
            piece, itemsize = self.pieces[self.head_weight], self._width(self.head_weight)
            row = piece / width * itemsize
            rows = Min(tokens, Max(CHUNK_BYTES / row, width // 4, Min(tokens / NARROW_SUMS, width)))  # as chunk_rows
            stays_narrow = itemsize == 4 or (self.costs.dtype != torch.half and tokens <= NARROW_SUMS * rows)
            gradient = piece * Piecewise((itemsize, stays_narrow), (4 + itemsize, True))
            fused = gradient * int(self.head_weight in trained) + rows * row
            moments.append(fused if self.fused else tokens * vocabulary * 12)
            moments += [backward([self.head_weight])]
        return Max(0, *moments, evaluate=False)

    def _dp_traffic(self) -> Any:
        gradients = self._bytes(name for name, parameter in self.parameters.items() if parameter.requires_grad)
        firsts = {id(parameter): name for name, parameter in self.parameters.items()}
        uses = [firsts[id(p)] for _, p in self.costs.model.named_parameters(remove_duplicate=False)]
        saved = {self.step.weights[node] for node, _ in self.kept if node in self.step.weights} - {self.head_weight}
        again = [name for name in self.plan if self.step.trace.skipped.get(name, name) in saved]
        return (DP - 1) / DP * Piecewise((2 * gradients, STAGE < 3), (gradients + self._bytes(uses + again), True))


def _number(expression: Any) -> float:
    return float(sympy.sympify(expression).xreplace({BATCH: 1, LENGTH: 4096, TP: 1}))


def _largest(expressions: Iterable[Any]) -> Any:
    return max(expressions, key=_number, default=0)
