"""Rules for ops that move elements, such as views, slices and concatenations, or that work along one dimension."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from ..call import Call, Spec
from ..extents import Extent, Shape
from .dimensions import dim_argument, dims_argument, dropping, replacing, whole_at
from .notation import rule_from
from .rule import Dims, Part, Reshape, Rule
from .table import rule_of

RESHAPES = ["view", "_unsafe_view", "reshape", "_reshape_alias"]


@rule_of("view_as_complex", "view_as_real", "unfold", "unfold_backward")
def _last_dimension(call: Call) -> Rule:
    """One side has a last dimension more. The other dimensions pass, but for the one that windows lie along."""
    ndim = min(call.first.ndim, call.result.ndim)
    along = call.arguments.get("dimension", call.arguments.get("dim"))
    shared = whole_at(ndim, [] if along is None else [along % max(ndim, 1)])

    def dims_of(spec: Spec) -> Dims:
        return [*shared, None] if spec.ndim > ndim else shared

    return Rule(call, dict.fromkeys(call.operands, dims_of(call.first)), [dims_of(call.result)])


@rule_of(*RESHAPES)
def _reshape(call: Call) -> Rule | None:
    if "dtype" in call.arguments or call.first.numel == 0:
        return None
    return Reshape(call)


@rule_of("squeeze", "unsqueeze")
def _squeeze(call: Call) -> Rule:
    def numbered(shape: Shape) -> Dims:
        factors = itertools.count()
        return [None if size == 1 else next(factors) for size in shape]

    return Rule(call, {"self": numbered(call.first.shape)}, [numbered(call.result.shape)], linear=[["self"]])


@rule_of("permute", "t", "transpose")
def _permute(call: Call) -> Rule:
    ndim = call.first.ndim
    order = list(range(ndim))
    if call.name == "permute":
        order = [dim % ndim for dim in call["dims"]]
    elif ndim > 1:
        first, second = call.arguments.get("dim0", 0), call.arguments.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return Rule(call, {"self": range(ndim)}, [order], linear=[["self"]])


@rule_of("expand")
def _expand(call: Call) -> Rule:
    dims = range(call.result.ndim)
    return Rule(call, {"self": dims}, [dims], linear=[["self"]])


@rule_of("repeat")
def _repeat(call: Call) -> Rule:
    dims = [dim if times == 1 else None for dim, times in enumerate(call["repeats"])]
    return Rule(call, {"self": dims}, [dims])


def source_and_window(call: Call) -> tuple[Spec, Spec]:
    """The larger and the smaller tensor of a slice, or of its backward."""
    return (call.first, call.result) if call.name == "slice" else (call.result, call.first)


def slice_start(call: Call, length: Extent) -> int | None:
    """Where a slice of a dimension begins, if its bounds are fixed."""
    start, end = call["start"] or 0, call["end"] or 0
    if not all(isinstance(value, int) for value in (length, start, end)):
        return None
    return slice(start, None).indices(length)[0]


def _window_part(call: Call, dim: int) -> Part | None:
    """Where a slice lies in the dimension that it is taken from. ``None`` if that dimension cannot be cut."""
    source, window = source_and_window(call)
    start = slice_start(call, source.shape[dim])
    step = call["step"]
    if start is None:
        return None
    if step == 1 and window.shape[dim] > 0:
        return Part(dim, start)
    if isinstance(step, int) and window.shape[dim] * step == source.shape[dim]:
        return Part(dim, repeat=step, whole_blocks=True)  # one of several interleaved parts
    return None


@rule_of("slice", "slice_backward")
def _slice(call: Call) -> Rule:
    dim = dim_argument(call)
    part = _window_part(call, dim)
    source = whole_at(call.first.ndim, [] if part else [dim])
    window = replacing(source, dim, part)
    operand, result = (source, window) if call.name == "slice" else (window, source)
    name = next(iter(call.operands))
    return Rule(call, {name: operand}, [result], linear=[[name]])


def _windows(dim: int, shapes: Sequence[Shape]) -> tuple[Dims, list[Dims]]:
    """The dimensions of a tensor, and of the consecutive parts that it has along ``dim``."""
    ndim = max(map(len, shapes))
    is_fixed = all(isinstance(shape[dim], int) for shape in shapes if len(shape) == ndim)
    whole = whole_at(ndim, [] if is_fixed else [dim])
    parts: list[Dims] = []
    start = 0
    for shape in shapes:
        if len(shape) != ndim:  # cat skips 1-D empty tensors
            parts.append([])
        elif is_fixed:
            parts.append(replacing(whole, dim, Part(dim, start)))
            start += shape[dim]
        else:
            parts.append(whole)
    return whole, parts


@rule_of("split", "split_with_sizes", "unsafe_split")
def _split(call: Call) -> Rule:
    whole, parts = _windows(dim_argument(call), [result.shape for result in call.results if result])
    return Rule(call, {"self": whole}, parts, linear=[["self"]])


@rule_of("cat")
def _cat(call: Call) -> Rule:
    whole, parts = _windows(dim_argument(call, call.result.ndim), [spec.shape for spec in call.operands.values()])
    return Rule(call, dict(zip(call.operands, parts, strict=True)), [whole], linear=[list(call.operands)])


@rule_of("select", "unbind")
def _select(call: Call) -> Rule:
    ndim = call.first.ndim
    gone = [dim_argument(call)]
    results = [dropping(ndim, gone)] * len(call.results)
    return Rule(call, {"self": whole_at(ndim, gone)}, results, linear=[["self"]])


@rule_of("select_backward", "stack")
def _stack(call: Call) -> Rule:
    ndim = call.result.ndim
    new = [dim_argument(call, ndim)]
    operands = dict.fromkeys(call.operands, dropping(ndim, new))
    return Rule(call, operands, [whole_at(ndim, new)], linear=[list(call.operands)])


@rule_of("select_scatter")
def _select_scatter(call: Call) -> Rule:
    ndim = call.first.ndim
    fixed = [dim_argument(call)]
    return Rule(call, {"self": whole_at(ndim, fixed), "src": dropping(ndim, fixed)}, [whole_at(ndim, fixed)])


def _along(call: Call, whole: Collection[int]) -> Rule:
    """The rule of an op that works along the dimensions ``whole``, and keeps the others as they are."""
    dims = whole_at(call.first.ndim, whole)
    return Rule(call, dict.fromkeys(call.operands, dims), [dims] * len(call.results))


@rule_of("cummax", "cumprod", "cumsum", "logcumsumexp", "glu", "glu_backward", "slice_scatter", "sort", "topk")
def _along_dim(call: Call) -> Rule:
    return _along(call, [dim_argument(call)])


@rule_of("flip", "roll")
def _along_dims(call: Call) -> Rule:
    return _along(call, dims_argument(call, "dims"))


@rule_of("constant_pad_nd")
def _pad(call: Call) -> Rule:
    last = call.first.ndim - 1  # the amounts come in pairs, from the last dimension backward
    return _along(call, [last - position // 2 for position, amount in enumerate(call["pad"]) if amount != 0])


@rule_of("tril", "triu")
def _triangle(call: Call) -> Rule:
    return rule_from("...__->...__", call)


@rule_of("linalg_solve_triangular")
def _solve(call: Call) -> Rule:
    return rule_from("...__,...__->...__", call)


@rule_of("linalg_inv_ex")
def _inverse(call: Call) -> Rule:
    return rule_from("...__->...__,...", call)
