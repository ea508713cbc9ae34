"""Find out from the sharding rules whether one node of Dynamo's graph treats each token by itself."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_internals as internals
from ..call import Call, as_list, members
from ..context.choosing import follow
from ..context.stripes import Stripe
from ..rules.elementwise_rules import pointwise
from ..rules.finding import rule_for
from ..rules.movement_rules import RESHAPES
from ..rules.product_rules import PRODUCTS
from ..rules.table import USER_RULES
from ..strategy import is_random
from .dims import TokenSizes

READ_THE_FIRST = ("to", "type_as", "expand_as", "view_as", "reshape_as")  # of other operands they read no value
_KEEP_THE_ORDER = {*RESHAPES, "alias", "squeeze", "unsqueeze"}


class Work(enum.Enum):
    """What a node does to each token."""

    RESHAPE = enum.auto()
    EXPAND = enum.auto()
    PRODUCT = enum.auto()
    RANDOM = enum.auto()
    OTHER = enum.auto()


def example_of(node: fx.Node) -> Any:
    return node.meta["example_value"]


def run_node(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    assert callable(node.target)
    return node.target(*args, **kwargs)


def work_of(node: fx.Node, sizes: TokenSizes) -> Work | None:
    """``None`` unless its ops could run on any rows, and on any columns, with no word of the others.

    The caller is in the graph's fake mode, and knows that the node's results have tokens.
    """
    operands = [x for each in node.all_input_nodes if isinstance(x := each.meta.get("example_value"), Tensor)]
    try:
        with torch.no_grad(), _Calls() as watched:
            result = run_node(node, *fx.node.map_arg((node.args, node.kwargs), example_of))
    except Exception:  # such as a node that takes a subgraph, or that needs autocast
        return None
    for is_of_batch in (False, True):
        held = {id(x): stripe for x in operands if (stripe := _stripe(x, sizes, is_of_batch))}
        if not all(_follow(call, results, held) for call, results in watched.calls):
            return None
        if not all((stripe := _stripe(x, sizes, is_of_batch)) and held.get(id(x)) == stripe for x in as_list(result)):
            return None
    return _work([call for call, _ in watched.calls])


class _Calls(internals.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Call, list[Any]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if any(isinstance(each, Tensor) for each in as_list(result)):
            self.calls.append((Call.of(op, args, kwargs or {}, result), as_list(result)))
        return result


def _stripe(tensor: Tensor, sizes: TokenSizes, is_of_batch: bool) -> Stripe | None:
    """Where a tensor has its rows, or its columns, in the form that cp follows through an op."""
    dims = sizes.dims_of(tensor)
    if dims is None or not is_of_batch:
        return dims and Stripe(dims.length, sizes.length, 1)
    return None if dims.batch is None else Stripe(dims.batch, sizes.batch, 1, sizes.length if dims.is_flat else 1)


def _follow(call: Call, results: list[Any], held: dict[int, Stripe]) -> bool:
    """Whether an op keeps the factor apart. If so, ``held`` gains the places where its results have it."""
    operands = dict(members(call.given, lambda value: isinstance(value, Tensor)))
    first = next((name for name, x in operands.items() if id(x) in held), None)
    if first is None:
        return True
    rule = pointwise(call) if _takes_all(call) else rule_for(call)
    strategy = rule and follow(rule, first, held[id(operands[first])])
    if not strategy or not all(isinstance(spread, Stripe) for spread in strategy.results):
        return False
    for name, x in operands.items():
        wanted = strategy.operands[name] if isinstance(strategy.operands[name], Stripe) else None
        is_repeated = wanted and id(x) not in held and isinstance(step := x.stride(wanted.dim), int) and step == 0
        if held.get(id(x)) != wanted and not is_repeated:
            return False
    held.update(zip(map(id, results), strategy.results, strict=True))
    return True


def _takes_all(call: Call) -> bool:
    return call.name == "slice" and call.first.shape == call.result.shape


def _work(calls: Sequence[Call]) -> Work:
    names = {call.name for call in calls if not _takes_all(call)}
    is_reshape = names & set(RESHAPES) and not any("dtype" in call.arguments for call in calls)
    if names <= _KEEP_THE_ORDER - set(RESHAPES) or (is_reshape and names <= {*_KEEP_THE_ORDER, "clone"}):
        return Work.RESHAPE
    if names == {"expand"}:
        return Work.EXPAND
    if any(map(is_random, calls)):
        return Work.RANDOM
    return Work.PRODUCT if any(call.name in PRODUCTS or call.op in USER_RULES for call in calls) else Work.OTHER
