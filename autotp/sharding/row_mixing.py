"""Find out whether a model's rows depend on each other, as under a contrastive loss or batch norm.

Micro-batches would then change its numbers. The model is traced on a number of rows that has a prime factor which none
of its other sizes has, so the shapes show where the rows are. A sum over the rows is no obstacle unless it flows back
into them: a loss is such a sum, and so is what a router's auxiliary loss is made of.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import sympy
from torch import Tensor, fx, nn

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.passes.call import Call, as_list, name_of
from autotp.planner.example_inputs import Arguments, ExampleCall, Inputs, as_arguments, guess_inputs
from autotp.planner.tracing import Trace, trace

_LEAST_PRIME = 131  # twice this is longer than the chunks that scans go through token by token
_GROUPS = 6  # the rows may be pairs or triples
_ALONG_A_DIM = ("_log_softmax", "_softmax", "cumprod", "cumsum", "flip", "logcumsumexp", "roll", "slice", "sort")
_PICKS = ("select", "unbind", "index", "index_select", "slice")  # as code does that goes through the rows one by one


def where_rows_meet(model: nn.Module, example_inputs: Inputs | None) -> str | None:
    """Why the model's batch cannot be cut by row. ``None`` if it can, or if the model takes no other number of rows."""
    for arguments in guess_inputs(model) if example_inputs is None else [as_arguments(example_inputs)]:
        given = [x for x in internals.pytree.tree_leaves(arguments) if isinstance(x, Tensor) and x.ndim]
        if not given:
            continue
        prime = _prime_not_in([*model.parameters(), *model.buffers(), *given])
        rows = prime * _GROUPS
        inputs = _with_rows(arguments, len(given[0]), rows)
        with contextlib.suppress(UsageError):
            traced = trace(model, inputs, with_values=False, watch=_in_training)
            return next(_meetings(traced, prime, rows), None)
    return None


def _in_training(copy: nn.Module, _: object) -> None:
    copy.train()


def _prime_not_in(tensors: list[Tensor]) -> int:
    sizes, prime = {size for tensor in tensors for size in tensor.shape if size}, _LEAST_PRIME
    while any(size % prime == 0 for size in sizes):
        prime = sympy.nextprime(prime)
    return prime


def _with_rows(arguments: Arguments, present: int, rows: int) -> ExampleCall:
    def resized(x: Tensor) -> Tensor:
        return x.new_empty(rows, *x.shape[1:], device="meta") if x.shape[:1] == (present,) else x

    return ExampleCall(*internals.pytree.tree_map_only(Tensor, resized, arguments))


def _meetings(traced: Trace, prime: int, rows: int) -> Iterator[str]:
    def dims_of_rows(node: fx.Node) -> list[list[int]]:
        """For each of the node's results that has rows, the sizes that count them."""
        found = ([size for size in x.shape if size > prime and size % prime == 0] for x in _floats(node))
        return list(filter(None, found))

    learnt, totals = set(traced.weights), set()  # what depends on weights, and what of it is a sum over the rows
    for node in traced.graph.nodes:
        sources = [each for each in node.all_input_nodes if each in learnt]
        if node.op == "output":
            outputs = [x for each in node.all_input_nodes for x in _floats(each) if x.ndim]
            if any(map(dims_of_rows, sources)) and any(len(x) % rows for x in outputs):
                yield "an output does not have the rows in its first dimension"
        if not (sources and _floats(node)):
            continue
        learnt.add(node)
        found, takes_total = dims_of_rows(node), any(each in totals for each in sources)
        if not found and (takes_total or (any(map(dims_of_rows, sources)) and name_of(node) not in _PICKS)):
            totals.add(node)
        is_regrouped = any(len(sizes) > 1 or sizes[0] % rows for sizes in found)
        if is_regrouped or (found and takes_total) or _works_across(node, rows):
            yield f"{node.meta.get('place', 'forward')} makes rows depend on each other"


def _floats(node: fx.Node) -> list[Tensor]:
    return [x for x in as_list(node.meta.get("val")) if isinstance(x, Tensor) and x.is_floating_point()]


def _works_across(node: fx.Node, rows: int) -> bool:
    """Whether an op keeps about all rows, and yet gives each something of the others."""
    name = name_of(node)
    if name not in _ALONG_A_DIM and "batch_norm" not in name:
        return False
    call = Call.of_node(node)
    sizes = call.first.sizes
    if name not in _ALONG_A_DIM:
        return bool(call.arguments.get("training")) and sizes[0] % rows == 0
    dims = as_list(call.arguments.get("dim", call.arguments.get("dims")))
    kept = range(2, rows) if name == "slice" else (rows,)
    return any(sizes and sizes[dim] == rows and call.result.sizes[dim] in kept for dim in dims)
