"""Find out what micro-batches would do to a model's numbers.

Its rows may depend on each other, as under a contrastive loss or batch norm, and its loss may be a sum, a mean or
neither. The model is traced on a number of rows that has a prime factor which none of its other sizes has, so the
shapes show where the rows are.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.passes.call import Call, as_list, name_of
from autotp.planner.example_inputs import Arguments, ExampleCall
from autotp.planner.recording import Recorder
from autotp.planner.tracing import Trace, trace
from autotp.runtime.means.following import FindMeans, LabelMeans
from autotp.runtime.pipeline.outcomes import NoteMeans, find_loss, take_tensors
from autotp.runtime.pipeline.row_facts import RowFacts

from .originals import at_whole_shapes
from .row_totals import RowTotals, floats_of

_LEAST_PRIME = 131  # twice this is longer than the chunks that scans go through token by token
_PRIMES = 2  # a size that forward computes, such as the length less one, may have the first by chance
_GROUPS = 6  # the rows may be pairs or triples
_ALONG_A_DIM = ("_log_softmax", "_softmax", "cumprod", "cumsum", "flip", "logcumsumexp", "roll", "slice", "sort")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")
_UNCOUNTED = "forward may take a mean over what a mask has picked, which is more in some rows than in others"
_UNTRACED = "forward could not be traced on another number of rows, to see whether they depend on each other"


def survey_rows(module: nn.Module, arguments: Arguments, rows: int, dtype: torch.dtype | None = None) -> RowFacts:
    """For a call that has so many ``rows``, and computes in ``dtype``."""
    outline, given = at_whole_shapes(module), [x for x in internals.tensors_in(arguments) if x.ndim]
    for prime in itertools.islice(_primes_not_in([*outline.parameters(), *outline.buffers(), *given]), _PRIMES):
        try:
            facts = _survey(outline, functools.partial(_with_rows, arguments, rows), prime, dtype)
        except UsageError:
            return RowFacts(_UNTRACED)
        if facts.obstacle is None:
            break
    return facts


def _survey(model: nn.Module, with_rows: Callable[[int], ExampleCall], prime: int, dtype: Any) -> RowFacts:
    rows = prime * _GROUPS

    def trace_on(count: int) -> tuple[Trace, _Scalars]:
        tries: list[_Scalars] = []
        traced = trace(model, with_rows(count), False, dtype=dtype, watch=lambda *each: tries.append(_Scalars(*each)))
        return traced, tries[-1]

    @functools.cache
    def doubled() -> Trace | None:
        with contextlib.suppress(UsageError):
            return trace_on(2 * rows)[0]
        return None

    traced, scalars = trace_on(rows)
    totals = RowTotals(traced, lambda node: bool(_dims_of_rows(node, prime)), doubled)
    growths = {key: totals.growth.get(node, math.nan) for key, node in scalars.nodes.items()}
    are_sums = {key: growth == 1 for key, growth in growths.items() if growth == (key not in scalars.seeming_sums)}
    may_be_uncounted = traced.has_guessed_mask and not scalars.has_count and set(growths.values()) - {1}
    return RowFacts(next(_meetings(traced, totals, prime, rows), _UNCOUNTED if may_be_uncounted else None), are_sums)


class _Scalars:
    """Notes a trace's outputs of one number, and which of them a step would take for sums."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        self.nodes: dict[Hashable, fx.Node] = {}
        self.seeming_sums: set[Hashable] = set()
        self.has_count = False  # of labels, by which a step would weigh each micro-batch
        vars(model)["forward"] = functools.partial(self._call, model.forward, recorder)

    def _call(self, forward: Any, recorder: Recorder, /, *args: Any, **kwargs: Any) -> Any:
        noted, positions = NoteMeans(), dict[Hashable, int]()
        with FindMeans(means := LabelMeans(noted, args, kwargs)):
            outputs = forward(*args, **kwargs)
        self.has_count = bool(noted.means)
        tensors = list(take_tensors(outputs, positions)[1].values())
        for position, (key, tensor) in enumerate(zip(positions, tensors, strict=True)):
            if tensor.ndim == 0 and tensor.is_floating_point():
                self.nodes[key] = recorder.node_of(tensor)
            if position == find_loss(outputs, tensors) and not self.has_count and means.is_sum(tensor):
                self.seeming_sums.add(key)
        return outputs


def _primes_not_in(tensors: list[Tensor]) -> Iterator[int]:
    sizes = {size for tensor in tensors for size in tensor.shape if size}
    primes = filter(sympy.isprime, itertools.count(_LEAST_PRIME))
    return (prime for prime in primes if all(size % prime for size in sizes))


def _with_rows(arguments: Arguments, present: int, rows: int) -> ExampleCall:
    def resized(x: Tensor) -> Tensor:
        return x.new_empty(rows, *x.shape[1:], device="meta") if x.shape[:1] == (present,) else x

    return ExampleCall(*internals.pytree.tree_map_only(Tensor, resized, arguments))


def _dims_of_rows(node: fx.Node, prime: int) -> list[list[int]]:
    """For each of the node's results that has rows, the sizes that count them."""
    tensors = [x for x in as_list(node.meta.get("val")) if isinstance(x, Tensor)]
    return list(filter(None, ([size for size in x.shape if size > prime and size % prime == 0] for x in tensors)))


def _meetings(traced: Trace, totals: RowTotals, prime: int, rows: int) -> Iterator[str]:
    *nodes, output = traced.graph.nodes
    for node in filter(floats_of, nodes):
        found, is_learnt = _dims_of_rows(node, prime), node in totals.learnt
        taken = [each for each in node.all_input_nodes if each in totals.growth]
        takes_total = bool(found and taken) and (name_of(node) in _ARITHMETIC or not totals.learnt.isdisjoint(taken))
        is_regrouped = any(len(sizes) > 1 or sizes[0] % rows for sizes in found)
        if takes_total or (is_learnt and node.op != "placeholder" and (is_regrouped or _works_across(node, rows))):
            yield f"{node.meta.get('place', 'forward')} makes rows depend on each other"
    for node in filter(totals.learnt.__contains__, _single_rows(nodes, totals, prime, rows)):
        yield f"{node.meta.get('place', 'forward')} takes single rows, and may combine them in any way"
    results = output.all_input_nodes
    has_rows = any(_dims_of_rows(each, prime) for each in totals.learnt.intersection(results))
    if has_rows and any(len(x) % rows for each in results for x in floats_of(each) if x.ndim):
        yield "an output does not have the rows in its first dimension"
    for each in filter(totals.learnt.__contains__, results):
        if each in totals.faults or totals.growth.get(each, 0) not in (0, 1):
            place = totals.faults.get(each, each.meta.get("place", "forward"))
            yield f"{place} makes an output that may be neither a sum nor a mean over the rows"


def _single_rows(nodes: list[fx.Node], totals: RowTotals, prime: int, rows: int) -> Iterator[fx.Node]:
    """What comes from rows that were picked by their numbers. The tokens that an expert picks are not among it."""
    found: set[fx.Node] = set()
    for node in filter(totals.picked.__contains__, nodes):
        if any(each in found or [rows] in _dims_of_rows(each, prime) for each in node.all_input_nodes):
            found.add(node)
            yield node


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
