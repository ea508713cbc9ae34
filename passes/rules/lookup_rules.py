"""Rules for lookups in a table, and for the deposits that are their gradients. The factor ``v`` is indexed."""

from __future__ import annotations

import torch

from ..call import Call
from .dimensions import dim_argument, dropping, replacing, whole_at
from .notation import rule_from
from .rule import Rule
from .table import rule_of


@rule_of("embedding")
def _embedding(call: Call) -> Rule | None:
    if call["sparse"]:
        return None
    return rule_from("ve,...->...e; sum v", call, linear=[["weight"]])


@rule_of("embedding_dense_backward")
def _embedding_backward(call: Call) -> Rule:
    return Rule(call, {"grad_output": "e"}, ["ve"], linear=[["grad_output"]])


@rule_of("index_select", "index_add", "index_copy", "index_fill")
def _index_select(call: Call) -> Rule:
    dims = range(call.first.ndim)
    dim = dim_argument(call)
    table = replacing(dims, dim, "v")
    rows = replacing(dims, dim, None)
    if call.name == "index_select":
        return Rule(call, {"self": table}, [rows], linear=[["self"]], summed="v")
    if call.name != "index_add":  # only an addition can put zeros in the place of other ranks' rows
        table = rows
    linear = [["self", "source"]] if "source" in call.operands else []
    return Rule(call, {"self": table, "source": rows}, [table], linear)


@rule_of("gather", "scatter", "scatter_add")
def _gather(call: Call) -> Rule:
    indexed = dim_argument(call)
    whole = [indexed]
    for dim in range(call.first.ndim):
        if len({spec.shape[dim] for spec in call.operands.values()}) > 1:
            whole.append(dim)
    rows = whole_at(call.first.ndim, whole)
    has_larger_source = "src" in call.operands and call["src"].shape != call["index"].shape
    table = rows if call.name == "scatter" or has_larger_source else replacing(rows, indexed, "v")
    if call.name == "gather":
        return Rule(call, {"self": table, "index": rows}, [rows], linear=[["self"]], summed="v")
    return Rule(call, {"self": table, "index": rows, "src": rows}, [table])


@rule_of("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put")
def _index(call: Call) -> Rule | None:
    indices = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return None
    # The indices' own dimensions take the place of adjacent indexed ones, and otherwise come first.
    are_adjacent = len(indices) == max(indices) - min(indices) + 1
    start = min(indices) if are_adjacent else 0
    kept = dropping(call.first.ndim, indices)
    of_indices = [None] * max(index.ndim for index in indices.values())
    picked = [*kept[:start], *of_indices, *kept[start:]]
    table = whole_at(call.first.ndim, indices)
    reads = "values" not in call.operands
    if len(indices) == 1 and "unsafe" not in call.name and (reads or call["accumulate"]):
        table = replacing(table, start, "v")
    if reads:
        return Rule(call, {"self": table}, [picked], linear=[["self"]], summed="v")
    return Rule(call, {"self": table, "values": picked}, [table], linear=[["self", "values"]])
