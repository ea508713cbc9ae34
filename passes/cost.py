"""What a step costs one rank, read from its graph: the values it keeps, the bytes it sends, the products it does."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import fx

from .attention_rules import ATTENTION, key_length, query_and_key
from .call import name_of
from .find_splits import PRODUCTS
from .placement import Placement
from .propagate import Propagation, Value
from .redistribute import Route, payloads

_EXTREMES = ("amax", "amin", "max", "min")
_COPIES = ("clone", "_unsafe_view")
_CHEAP = ("_to_copy", "cat", "mean", "sum", "var", "var_mean", "native_layer_norm", "repeat")


@dataclass(frozen=True)
class Amount:
    """``factor`` times the elements of a tensor of ``shape``, on account of ``node``."""

    node: fx.Node
    shape: tuple[int, ...]
    factor: Fraction | int


def largest_share(placement: Placement) -> Fraction:
    along = placement.cut
    return Fraction(max(piece.count for piece in along.pieces), along.size) if along else Fraction(1)


def _bytes(propagation: Propagation, value: Value, share: Fraction) -> Amount:
    spec = propagation.ops.call(value[0]).results[value[1]] if value[0] in propagation.ops.operands else None
    like = spec or value[0].meta["val"]
    return Amount(value[0], tuple(like.shape), share * like.dtype.itemsize)


def transfers(propagation: Propagation) -> Iterator[tuple[Route, Amount]]:
    """Each collective of the lowered graph, with the bytes that a rank puts in."""
    for value, users in propagation.ops.users.items():
        for wanted in dict.fromkeys(propagation.wanted(*user) for user in users):
            for route, share in payloads(propagation.placement(value), wanted, propagation.ranks):
                yield route, _bytes(propagation, value, share)
    for node, strategy in propagation.strategies.items():
        if strategy.coupled:  # a few float32 statistics for each row
            call = propagation.ops.call(node)
            route = "all_gather" if call.name.endswith(("softmax", "logsumexp", "max", "min")) else "all_reduce"
            rows = Amount(node, tuple(call.result.shape if call.name in _EXTREMES else call.first.shape[:-1]), 4)
            yield from [(route, rows)] * (2 if call.name == "native_layer_norm" else 1)


def _is_product(node: fx.Node) -> bool:
    name = name_of(node)
    return name.removesuffix("_backward") in PRODUCTS or name in ATTENTION


def _origin(propagation: Propagation, value: Value) -> Value:
    """The value whose memory this one shares, or would share once its copies are fused away."""
    while operands := propagation.ops.operands.get(value[0]):
        if not (getattr(value[0].target, "is_view", False) or name_of(value[0]) in _COPIES):
            break
        value = next(iter(operands.values()))
    return value


def kept(propagation: Propagation, forward: Collection[fx.Node]) -> dict[Value, Amount]:
    """What backward needs of forward. As the partitioner does, it recomputes cheap ops unless a product reads them."""
    ops, found, seen = propagation.ops, {}, set()
    waiting = [
        (_origin(propagation, value), _is_product(node))
        for node, operands in ops.operands.items()
        if node not in forward
        for value in operands.values()
    ]
    while waiting:
        value, for_product = entry = waiting.pop()
        if entry in seen or value[0] not in forward:
            continue
        seen.add(entry)
        op = value[0].target
        cheap = torch.Tag.pointwise in getattr(op, "tags", ()) or getattr(op, "_opname", "") in _CHEAP
        if cheap and not for_product:
            waiting += [(_origin(propagation, each), False) for each in ops.operands[value[0]].values()]
        else:
            found[value] = _bytes(propagation, value, largest_share(propagation.placement(value)))
    return found


def multiplications(propagation: Propagation) -> Iterator[Amount]:
    for node in filter(_is_product, propagation.ops.operands):
        call, strategy = propagation.ops.call(node), propagation.strategies.get(node)
        share = min(map(largest_share, strategy.operands.values())) if strategy else 1
        backward, shapes = call.name.endswith("backward"), [tuple(spec.shape) for spec in call.operands.values()]
        if call.name in ATTENTION:  # half of the scores are masked
            shape = (*query_and_key(call)[0].shape, key_length(call))
            yield Amount(node, shape, share * Fraction(5 if backward else 2, 2))
        elif "convolution" in call.name:
            outputs = shapes[0] if backward else tuple(call.result.shape)
            yield Amount(node, outputs, share * (1 + backward) * math.prod(call.operands["weight"].shape[1:]))
        else:
            left, right = shapes[1:3] if "add" in call.name else shapes[:2]
            rows = left if not backward else right
            yield Amount(node, (*rows, left[-1] if backward else right[-1]), share * (1 + backward))
