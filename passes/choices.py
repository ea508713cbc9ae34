"""Make the ranks of a group take the same discrete choices.

Each rank computes whole activations for itself, and on GPUs the last bits can differ. That is harmless until they
decide something, such as which expert gets a token: the ranks would then add up pieces of different computations.
So wherever an op turns whole floating-point values into indices or flags, every rank takes the first rank's.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from . import torch_internals as internals
from .call import Arguments, named, op_name, traced_values
from .placement import WHOLE
from .propagate import Propagation
from .redistribute import Group

_collectives = torch.ops._c10d_functional

# These give values and their indices along ``dim``.
SELECTIONS = {"topk", "sort", "max", "min", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin"}
DECISIONS = {"argmax", "argmin", "argsort", "bucketize", "searchsorted", "multinomial", "gt", "ge", "lt", "le"}
# Against a constant, these look for a marker such as a mask's zero, which rounding does not touch.
EQUALITIES = {"eq", "ne"}


def is_choice(op: internals.OpOverload, arguments: Arguments) -> bool:
    """Whether this call turns floating-point values into indices or flags."""
    tensors = [x for x in arguments.values() if isinstance(x, Tensor)]
    if not any(x.is_floating_point() for x in tensors) or internals.schema_of(op).is_mutable:
        return False
    name = op_name(op)
    if name == "_to_copy":
        dtype = arguments["dtype"] or tensors[0].dtype
        stays = arguments["device"] in (None, tensors[0].device)
        return stays and not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    if name in SELECTIONS:
        return len(internals.schema_of(op).returns) == 2
    return name in DECISIONS or (name in EQUALITIES and len(tensors) == 2)


def agreed_result(arguments: Arguments, result: Any, group: Group) -> Any:
    """What a choice gave on the first rank. Selected values stay this rank's own, at the agreed indices."""
    if isinstance(result, Tensor):
        return from_first_rank(result, group)
    source, dim = arguments["self"], arguments["dim"]
    indices = from_first_rank(result[1], group)
    if indices.ndim < source.ndim:
        return source.gather(dim, indices.unsqueeze(dim)).squeeze(dim), indices
    return source.gather(dim, indices), indices


def from_first_rank(x: Tensor, group: Group) -> Tensor:
    sent = x.to(torch.uint8) if x.dtype == torch.bool else x
    return _collectives.wait_tensor(_collectives.broadcast(sent.contiguous(), 0, group.name)).to(x.dtype)


def agree_on_choices(module: fx.GraphModule, propagation: Propagation, group: Group) -> bool:
    """Rewrite the graph, and say whether it changed. A choice made on pieces is made once, and needs nothing."""
    if group.size == 1:
        return False
    choices = [node for node in _reached_by_rounding(module.graph) if _is_open_choice(node, propagation)]
    for node in choices:
        _agree(node, group)
    return bool(choices)


def _reached_by_rounding(graph: fx.Graph) -> list[fx.Node]:
    """The forward nodes that read a floating-point input, or a floating-point value that was computed from one."""
    readers = []
    inexact: set[fx.Node] = set()
    for node in graph.nodes:
        reads = not inexact.isdisjoint(node.all_input_nodes)
        if reads and not node.meta.get("partitioner_tag", "").endswith("backward"):
            readers.append(node)
        value = node.meta.get("val")
        is_exact = isinstance(value, Tensor) and not value.is_floating_point()
        is_tensor_input = node.op == "placeholder" and isinstance(value, Tensor)
        if (reads or is_tensor_input) and not is_exact:
            inexact.add(node)
    return readers


def _is_open_choice(node: fx.Node, propagation: Propagation) -> bool:
    """Whether each rank would make this choice for itself, and something would read it."""
    if not isinstance(node.target, internals.OpOverload) or propagation.placement((node, 0)) != WHOLE:
        return False
    if not is_choice(node.target, named(node.target, *traced_values((node.args, node.kwargs)))):
        return False
    return isinstance(node.meta["val"], Tensor) or any(user.args[1] == 1 for user in node.users)  # indices are used


def _agree(node: fx.Node, group: Group) -> None:
    assert isinstance(node.target, internals.OpOverload)
    arguments = named(node.target, node.args, node.kwargs)
    users = list(node.users)
    if isinstance(node.meta["val"], Tensor):
        with node.graph.inserting_before(node.next):
            agreed = internals.add_traced(lambda result: agreed_result({}, result, group), [node], like=node)
        node.replace_all_uses_with(agreed, users.__contains__)
        return

    def select(source: Tensor, indices: Tensor) -> Any:
        return agreed_result({"self": source, "dim": arguments["dim"]}, (None, indices), group)

    with node.graph.inserting_before(node.next):
        indices = node.graph.call_function(operator.getitem, (node, 1))
        indices.meta.update(node.meta, val=node.meta["val"][1])
        agreed = internals.add_traced(select, [arguments["self"], indices], like=node)
    for user in users:
        user.replace_all_uses_with(agreed[user.args[1]])
        node.graph.erase_node(user)
