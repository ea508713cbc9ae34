"""All that the cost model needs to know of a model at one tp, before cp, ep, ZeRO or recomputation divide it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from autotp.passes.call import name_of
from autotp.passes.rules.attention_rules import ATTENTION, query_and_key
from autotp.passes.rules.product_rules import PRODUCTS
from autotp.passes.splits import cost as graph_cost
from autotp.planner.folding import Block

from . import traffic
from .expert_splits import Routing
from .step_sizes import StepSizes
from .terms import BATCH, FLOAT32_BYTES, LENGTH, TP, Expression, largest, typical_value


class Weights(NamedTuple):
    """The bytes of some weights' pieces."""

    copies: Expression = 0  # in the compute type
    masters: Expression = 0  # of those whose masters have another type
    own_masters: Expression = 0  # of the others
    gradients: Expression = 0  # in the masters' type
    trained: Expression = 0  # the copies of the trained ones, which is also what their gradients travel as
    gathered: Expression = 0  # in a step at stage 3
    widest: Expression = 0  # the largest trained one in float32, if its gradient must be widened


class Both(NamedTuple):
    """Weights, apart from those that ep would divide."""

    dense: Weights
    experts: Weights


@dataclass(frozen=True)
class BlockSizes:
    """One kind of block, of which the model has ``count``. Sizes are bytes."""

    count: int
    input: Expression
    kept_split: Expression  # what backward reads of the tensors that tp splits
    kept_whole: Expression  # and of the others
    reduced: Expression  # the results of forward's all-reduces, but for the last, which the next block keeps
    queries: Expression  # of all its attention
    keys: Expression  # with the values
    key_heads: int  # on a rank. 0 without attention
    routed: Expression  # the rows that go into its experts
    kept_for_routed: Expression  # the part of what backward reads that has one row for each of those


@dataclass(frozen=True)
class HeadSizes:
    tokens: Expression
    vocabulary: int
    width: int
    elements: Expression  # of the weight's piece
    itemsize: int
    is_fused: bool
    is_trained: bool
    is_float16: bool


@dataclass(frozen=True)
class Profile:
    tp: int
    weights: Both
    last_block: Both
    table: Both | None  # the largest weight outside the blocks
    head_weight: Both | None
    head: HeadSizes | None
    blocks: tuple[BlockSizes, ...]
    kept_outside: Expression
    largest_activation: Expression
    flops: Expression
    repeated_flops: Expression  # if each block runs again
    tp_traffic: Expression
    repeated_tp_traffic: Expression
    whole_gradients: Expression  # that the first rank of a tp group sends to the others
    shared_rows: Expression  # sent for the gradients of rows that two ranks hold
    experts: int  # the fewest in any stack of them
    routing: Routing | None

    @staticmethod
    def of(sizes: StepSizes) -> Profile:
        step = sizes.step
        repeated = step.recomputed()
        products = [(each.node, 2 * sizes.amount(each)) for each in graph_cost.multiplications(step.propagation)]
        transfers = [(node, sent) for node, _, sent in traffic.over_tp(sizes)]

        def total(amounts: Iterable[tuple[fx.Node, Expression]], among: Collection[fx.Node] | None = None) -> Any:
            return sympy.Add(*(size * step.times(node) for node, size in amounts if among is None or node in among))

        kept = _kept_activations(sizes)
        last_block, outside_blocks = _last_block_and_rest(sizes)
        table = max(outside_blocks, key=lambda name: typical_value(sizes.weight_bytes([name])), default=None)
        whole_gradients, shared_rows = traffic.between_replicas(sizes)
        blocks = tuple(_block(sizes, block, kept) for block in step.trace.blocks)
        return Profile(
            tp=sizes.tp,
            weights=_both(sizes, sizes.plan, traffic.gathered_weights(sizes)),
            last_block=_both(sizes, last_block),
            table=_both(sizes, [table]) if table else None,
            head_weight=_both(sizes, [sizes.head.weight]) if sizes.head else None,
            head=_head(sizes),
            blocks=blocks,
            kept_outside=sympy.Add(*(size for node, size in kept if step.trace.block_of(node) is None)),
            largest_activation=largest(size for node, size in kept if step.trace.block_of(node)),
            flops=total(products) * sizes.tp / TP,
            repeated_flops=total(products, repeated) * sizes.tp / TP,
            tp_traffic=total(transfers),
            repeated_tp_traffic=total(transfers, repeated),
            whole_gradients=whole_gradients,
            shared_rows=shared_rows,
            experts=min((experts.count for experts in sizes.traced.experts.values()), default=0),
            routing=_routing(sizes, blocks),
        )

    def at(self, batch: int, length: int) -> Profile:
        """The same with plain numbers."""
        values = {BATCH: sympy.Integer(batch), LENGTH: sympy.Integer(length), TP: sympy.Integer(self.tp)}

        def number(value: Any) -> Any:
            if isinstance(value, (Profile, BlockSizes, HeadSizes)):
                return type(value)(*map(number, vars(value).values()))
            if isinstance(value, tuple):
                return tuple(map(number, value)) if type(value) is tuple else type(value)(*map(number, value))
            return float(value.xreplace(values)) if isinstance(value, sympy.Basic) else value

        return number(self)


def _both(sizes: StepSizes, names: Collection[str], gathered: Collection[str] = ()) -> Both:
    def weights(of_experts: bool) -> Weights:
        own = [name for name in names if (name in sizes.traced.experts) == of_experts]
        trained = [name for name in own if name in sizes.trained]
        widened = trained if sizes.traced.dtype else []
        with_master = {name for name in widened if sizes.itemsize(name) != FLOAT32_BYTES}
        return Weights(
            copies=sizes.weight_bytes(own),
            masters=sizes.total((name, FLOAT32_BYTES) for name in with_master),
            own_masters=sizes.weight_bytes(name for name in own if name not in with_master),
            gradients=sizes.total((name, FLOAT32_BYTES if widened else sizes.itemsize(name)) for name in trained),
            trained=sizes.weight_bytes(trained),
            gathered=sizes.weight_bytes(name for name in gathered if (name in sizes.traced.experts) == of_experts),
            widest=FLOAT32_BYTES * largest({sizes.piece_elements[name] for name in widened}),
        )

    return Both(weights(False), weights(True))


def _kept_activations(sizes: StepSizes) -> list[tuple[fx.Node, Expression]]:
    kept = []
    for (node, _), amount in sizes.kept.items():
        if node not in sizes.step.weights and node.op != "placeholder" and not sizes.is_in_loss(node):
            kept.append((node, sizes.held_bytes(amount)))
    return kept


def _last_block_and_rest(sizes: StepSizes) -> tuple[list[str], list[str]]:
    """The weights of the last traced block, and those of no block. A model without blocks counts as one."""
    trace = sizes.step.trace
    if not trace.blocks:
        return list(sizes.plan), []
    prefixes = tuple(f"{block.name}." for block in trace.blocks)
    last_block = [name for name in sizes.plan if name.startswith(prefixes[-1])]
    outside_blocks = [name for name in sizes.plan if not name.startswith(prefixes) and name not in trace.skipped]
    return last_block, outside_blocks


def _block(sizes: StepSizes, block: Block, kept: list[tuple[fx.Node, Expression]]) -> BlockSizes:
    step = sizes.step
    propagation = step.propagation
    nodes = [node for node in propagation.ops.operands if node in step.forward and step.trace.block_of(node) is block]

    def held(node: fx.Node, operand: str) -> Expression:
        """The bytes of an operand, without what a view repeats of it."""
        value = graph_cost.origin(propagation, propagation.ops.operands[node][operand])
        share = graph_cost.largest_share(propagation.placement(value))
        return sizes.held_bytes(graph_cost.bytes_of(propagation, value, share))

    queries = keys = routed = routed_rows = sympy.Integer(0)
    key_heads = 0
    for node in nodes:
        operands = propagation.ops.operands[node]
        if name_of(node) in ATTENTION:
            query, key, value = list(operands)[:3]
            queries += held(node, query)
            keys += held(node, key) + held(node, value)
            heads = query_and_key(propagation.ops.call(node))[0].shape[1]
            heads *= graph_cost.largest_share(propagation.placement(operands[query]))
            key_heads = max(round(heads * typical_value(held(node, key) / held(node, query))), 1)
        elif name_of(node) in PRODUCTS and routed == 0:
            sources = [graph_cost.origin(propagation, value)[0] for value in operands.values()]
            if any(_is_of_experts(sizes, source) for source in sources):
                rows = propagation.ops.call(node).first
                routed = sizes.traced.elements(rows.shape) * rows.dtype.itemsize
                routed_rows = sizes.traced.elements(rows.shape[:1])

    def is_routed(node: fx.Node) -> bool:
        value = node.meta.get("val")
        return isinstance(value, torch.Tensor) and sizes.traced.elements(value.shape[:1]) == routed_rows

    own = [(node, size) for node, size in kept if step.trace.block_of(node) is block]
    sums = [amount for route, amount in graph_cost.transfers(propagation) if route == "all_reduce"]
    reduced = [sizes.amount(amount) for amount in sums if amount.node in nodes][:-1]
    has_input = block.input is not None
    return BlockSizes(
        count=1 + len(block.twins),
        input=sizes.traced.elements(block.input.shape) * block.input.itemsize if has_input else 0,  # type: ignore[union-attr]
        kept_split=sympy.Add(*(size for node, size in own if sizes.is_split(node))),
        kept_whole=sympy.Add(*(size for node, size in own if not sizes.is_split(node))),
        reduced=sympy.Add(*reduced),
        queries=queries,
        keys=keys,
        key_heads=key_heads,
        routed=routed,
        kept_for_routed=sympy.Add(*(size for node, size in own if is_routed(node))),
    )


def _is_of_experts(sizes: StepSizes, node: fx.Node) -> bool:
    """Whether it is a weight of experts, or one with something added, as by LoRA."""
    if name_of(node) == "add":
        return any(_is_of_experts(sizes, term) for term in node.all_input_nodes if term.op == "placeholder")
    return sizes.step.weights.get(node) in sizes.traced.experts


def _routing(sizes: StepSizes, blocks: Iterable[BlockSizes]) -> Routing | None:
    """``None`` unless the trace shows rows that go into a stack of experts, and dealing those over tp could gain.

    It cannot if something is added to them: that is computed by width, and would have to be gathered.
    """
    routed = [block for block in blocks if block.routed != 0 and block.input != 0]
    weights = sizes.traced.experts
    uses = [user for node, name in sizes.step.weights.items() if name in weights for user in node.users]
    if not routed or "add" in map(name_of, uses):
        return None
    one_of_each_stack = sum(sizes.parameters[name].numel() / experts.count for name, experts in weights.items())
    choices = typical_value(routed[0].routed / routed[0].input)
    return Routing(
        counts=tuple({experts.count for experts in weights.values()}),
        choices=choices,
        row_bytes=typical_value(routed[0].input / (BATCH * LENGTH)),
        flops=6 * choices * one_of_each_stack / sum(block.count for block in routed),
    )


def _head(sizes: StepSizes) -> HeadSizes | None:
    head = sizes.head
    if head is None:
        return None
    vocabulary, width = sizes.plan[head.weight].shape[:2]
    return HeadSizes(
        tokens=sizes.traced.elements(head.node.meta["val"].shape[:-1]),
        vocabulary=vocabulary,
        width=width,
        elements=sizes.piece_elements[head.weight],
        itemsize=sizes.itemsize(head.weight),
        is_fused=head.is_fused,
        is_trained=head.weight in sizes.trained,
        is_float16=sizes.traced.dtype == torch.float16,
    )
