"""What a step costs one rank, read from its graph: the values it keeps, the bytes it sends, the products it does."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import fx

from .. import torch_internals as internals
from ..call import Call, name_of
from ..extents import Shape
from ..placement import Placement
from ..propagate import Propagation
from ..redistribute import Route, payloads
from ..rules.attention_rules import ATTENTION, key_length, query_and_key
from ..rules.product_rules import PRODUCTS
from ..rules.reduction_rules import EXTREMES
from ..walk import Value

_COPIES = ("clone", "_unsafe_view")
_MASKS = ("attn_mask", "attn_bias")  # a trace cannot see that the batch needs none, and all blocks share one
_CHEAP = ("_to_copy", "cat", "mean", "sum", "var", "var_mean", "native_layer_norm", "repeat")


@dataclass(frozen=True)
class Amount:
    """``factor`` times the elements of a tensor of ``shape``, on account of ``node``."""

    node: fx.Node
    shape: tuple[int, ...]
    factor: Fraction | int


def largest_share(placement: Placement) -> Fraction:
    """How much of a tensor the rank with the largest piece holds."""
    along = placement.cut
    if along is None:
        return Fraction(1)
    return Fraction(max(piece.count for piece in along.pieces), along.size)


def bytes_of(propagation: Propagation, value: Value, share: Fraction) -> Amount:
    node, index = value
    spec = propagation.ops.call(node).results[index] if node in propagation.ops.operands else None
    like = spec or node.meta["val"]
    return Amount(node, tuple(like.shape), share * like.dtype.itemsize)


def transfers(propagation: Propagation) -> Iterator[tuple[Route, Amount]]:
    """Each collective of the lowered graph, with the bytes that a rank puts in."""
    for value, users in propagation.ops.users.items():
        for wanted in dict.fromkeys(propagation.wanted(user, name) for user, name in users):
            for route, share in payloads(propagation.placement(value), wanted, propagation.ranks):
                yield route, bytes_of(propagation, value, share)
    for node, strategy in propagation.strategies.items():
        if strategy.coupled:
            yield from _statistics(node, propagation.ops.call(node))


def _statistics(node: fx.Node, call: Call) -> Iterator[tuple[Route, Amount]]:
    """The collectives that a coupled op makes by itself, of a few float32 statistics for each row."""
    shape = call.result.shape if call.name in EXTREMES else call.first.shape[:-1]
    rows = Amount(node, tuple(shape), torch.float32.itemsize)
    if call.name.endswith(("softmax", "logsumexp", "max", "min")):
        yield "all_gather", rows
        return
    yield "all_reduce", rows
    if call.name == "native_layer_norm":  # the mean, and then the variance
        yield "all_reduce", rows


def _is_product(node: fx.Node) -> bool:
    name = name_of(node)
    return name.removesuffix("_backward") in PRODUCTS or name in ATTENTION


def _is_cheap(node: fx.Node) -> bool:
    if not isinstance(node.target, internals.OpOverload):
        return False
    return torch.Tag.pointwise in node.target.tags or internals.packet_name(node.target) in _CHEAP


def _replaces_its_terms(propagation: Propagation, node: fx.Node) -> bool:
    """Whether it adds two tensors that nothing else reads, as an adapter does. The sum is then the less to keep."""
    if name_of(node) != "add":
        return False
    terms = [origin(propagation, value)[0] for value in propagation.ops.operands[node].values()]
    return len(terms) == 2 and all(len(term.users) == 1 for term in terms)


def origin(propagation: Propagation, value: Value) -> Value:
    """The value whose memory this one shares, or would share once its copies are fused away."""
    while True:
        node, _ = value
        operands = propagation.ops.operands.get(node)
        if not operands or not (getattr(node.target, "is_view", False) or name_of(node) in _COPIES):
            return value
        value = next(iter(operands.values()))


def kept(propagation: Propagation, forward: Collection[fx.Node]) -> dict[Value, Amount]:
    """What backward needs of forward. As the partitioner does, it recomputes cheap ops unless a product reads them."""

    def needs_of(node: fx.Node) -> list[tuple[Value, bool]]:
        """The node's operands, each with whether it is for a product."""
        operands = propagation.ops.operands[node].items()
        return [(origin(propagation, value), _is_product(node)) for name, value in operands if name not in _MASKS]

    waiting = []
    for node in propagation.ops.operands:
        if node not in forward:
            waiting += needs_of(node)
    found = {}
    seen = set()
    while waiting:
        need = waiting.pop()
        value, is_for_product = need
        source, _ = value
        if need in seen or source not in forward:
            continue
        seen.add(need)
        if _is_cheap(source) and not is_for_product and not _replaces_its_terms(propagation, source):
            waiting += needs_of(source)
        else:
            found[value] = bytes_of(propagation, value, largest_share(propagation.placement(value)))
    return found


def multiplications(propagation: Propagation) -> Iterator[Amount]:
    """The multiplications of each product, on the rank that has the most."""
    for node in filter(_is_product, propagation.ops.operands):
        strategy = propagation.strategies.get(node)
        share = min(map(largest_share, strategy.operands.values())) if strategy else 1
        shape, factor = _whole_multiplications(propagation.ops.call(node))
        yield Amount(node, shape, share * factor)


def _whole_multiplications(call: Call) -> tuple[Shape, Fraction | int]:
    """A shape, and how many multiplications the op makes for each element of it."""
    if call.name in ATTENTION:
        query, _ = query_and_key(call)
        products = 5 if call.is_backward else 2
        return (*query.shape, key_length(call)), Fraction(products, 2)  # half of the scores are masked
    products = 2 if call.is_backward else 1
    if "convolution" in call.name:
        output = call.first if call.is_backward else call.result
        return output.shape, products * math.prod(call.operands["weight"].shape[1:])
    shapes = [spec.shape for spec in call.operands.values()]
    left, right = shapes[1:3] if "add" in call.name else shapes[:2]
    if call.is_backward:
        return (*right, left[-1]), products
    return (*left, right[-1]), products
