"""The table of sharding rules. An op that is not here runs on whole tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence

import torch

from .call import Call, op_name
from .rule import Dims, Part, Reshape, Rule
from .torch_internals import OpOverload

Builder = Callable[[Call], Rule | None]
_RULES: dict[str, Builder] = {}

ATTENTION = [f"_scaled_dot_product_{kind}" for kind in (
    "flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention",
)]  # fmt: skip
GROUPED = ["_grouped_mm", "transformers::grouped_mm_fallback", "transformers::grouped_mm_fallback_backward"]
RESHAPES = ["view", "_unsafe_view", "reshape", "_reshape_alias"]
# Random ops that read only their operand's shape.
NOISE = ["rand_like", "randn_like", "uniform", "normal", "normal_functional", "bernoulli"]


def has_rule(op: OpOverload) -> bool:
    return op_name(op) in _RULES or torch.Tag.pointwise in op.tags


def rule_for(call: Call) -> Rule | None:
    if not has_rule(call.op) or not any(call.results) or "out" in call.op._overloadname.split("_"):
        return None
    return _RULES.get(call.name, _pointwise)(call)


def _rule(*names: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        _RULES.update(dict.fromkeys(names, builder))
        return builder

    return register


def _without(ndim: int, whole: Collection[int]) -> list[int | None]:
    return [None if dim in whole else dim for dim in range(ndim)]


def _dim(call: Call, ndim: int | None = None) -> int:
    return int(call["dim"]) % max(call.first.ndim if ndim is None else ndim, 1)


def _dims(call: Call, name: str = "dim") -> list[int]:
    """The dimensions that an argument names; none means all."""
    given = call.arguments.get(name)
    given = [given] if isinstance(given, int) else given or range(call.first.ndim)
    return [dim % max(call.first.ndim, 1) for dim in given]


def _with(dims: Dims, dim: int, entry: object) -> Dims:
    return [*dims[:dim], entry, *dims[dim + 1 :]]


def _dropped(ndim: int, gone: Collection[int]) -> Dims:
    return [dim for dim in range(ndim) if dim not in gone]


# Elementwise ops


@_rule("_to_copy", "alias", "clone", "copy", "detach", "fill", "lift_fresh_copy", "masked_fill", "where", "zero")
@_rule("empty_like", "full_like", "ones_like", "zeros_like", "native_dropout", "native_dropout_backward")
@_rule("elu_backward", "gelu", "gelu_backward", "hardswish", "hardswish_backward", "hardtanh_backward", "mish_backward")
@_rule("leaky_relu_backward", "silu_backward", "softplus_backward", "threshold_backward", "floor_divide")
@_rule("log_sigmoid_backward", "hardsigmoid_backward", "__and__", "__or__")
def _pointwise(call: Call) -> Rule:
    dims = range(call.result.ndim)
    linear: Sequence[Sequence[str]] = ()
    if call.name in ("add", "sub") and len(call.operands) == 2:
        linear = [["self", "other"]]
    elif call.name == "mul":
        linear = [["self"], ["other"]]
    elif call.name in ("_to_copy", "alias", "clone", "detach", "div", "neg"):
        exact = call.result.dtype.is_floating_point and call.arguments.get("rounding_mode") is None
        linear = [["self"]] if exact else []
    return Rule(call, dict.fromkeys(call.operands, dims), [dims] * len(call.results), linear)


@_rule(*NOISE)
def _noise(call: Call) -> Rule | None:
    reads_values = call.op is torch.ops.aten.bernoulli.default
    return _pointwise(call) if list(call.operands) == ["self"] and not reads_values else None


@_rule("empty", "full", "ones", "zeros", "new_empty", "new_full", "new_ones", "new_zeros")
def _constant(call: Call) -> Rule:
    return Rule(call, {}, [range(call.result.ndim)], ignored=["self"])


@_rule("new_empty_strided")
def _like(call: Call) -> Rule | None:
    return _pointwise(call) if call.first.shape == call.result.shape else None


# Ops that move elements


@_rule("view_as_complex", "view_as_real", "unfold", "unfold_backward")
def _last_dimension(call: Call) -> Rule:
    """One side has a last dimension more. The other dimensions pass, but for the one that windows run along."""
    ndim = min(call.first.ndim, call.result.ndim)
    along = call.arguments.get("dimension", call.arguments.get("dim"))
    dims = _without(ndim, [] if along is None else [along % max(ndim, 1)])
    operand, result = ([*dims, *[None] * (spec.ndim - ndim)] for spec in (call.first, call.result))
    return Rule(call, dict.fromkeys(call.operands, operand), [result])


@_rule(*RESHAPES)
def _reshape(call: Call) -> Rule | None:
    return Reshape(call) if "dtype" not in call.arguments and call.first.numel else None


@_rule("squeeze", "unsqueeze")
def _squeeze(call: Call) -> Rule:
    def numbered(shape: Sequence[object]) -> Dims:
        factors = itertools.count()
        return [None if size == 1 else next(factors) for size in shape]

    return Rule(call, {"self": numbered(call.first.shape)}, [numbered(call.result.shape)], [["self"]])


@_rule("permute", "t", "transpose")
def _permute(call: Call) -> Rule:
    ndim = call.first.ndim
    order = list(range(ndim))
    if call.name == "permute":
        order = [dim % ndim for dim in call["dims"]]
    elif ndim > 1:
        a, b = call.arguments.get("dim0", 0), call.arguments.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    return Rule(call, {"self": range(ndim)}, [order], [["self"]])


@_rule("expand")
def _expand(call: Call) -> Rule:
    dims = range(call.result.ndim)
    return Rule(call, {"self": dims}, [dims], [["self"]])


@_rule("repeat")
def _repeat(call: Call) -> Rule:
    dims = [dim if times == 1 else None for dim, times in enumerate(call["repeats"])]
    return Rule(call, {"self": dims}, [dims])


def slice_start(call: Call, length: object) -> int | None:
    """Where a slice of a dimension begins, if its bounds are fixed."""
    start, end = call["start"] or 0, call["end"] or 0
    if all(isinstance(value, int) for value in (length, start, end)):
        assert isinstance(length, int)
        return slice(start, None).indices(length)[0]
    return None


@_rule("slice", "slice_backward")
def _slice(call: Call) -> Rule:
    dim, dims = _dim(call), range(call.first.ndim)
    source, window = (call.first, call.result) if call.name == "slice" else (call.result, call.first)
    start = slice_start(call, source.shape[dim])
    step = call["step"]
    sides: list[Dims] = [_without(len(dims), [dim])] * 2
    if start is not None and step == 1 and window.shape[dim] > 0:
        sides = [dims, _with(dims, dim, Part(dim, start))]
    elif start is not None and isinstance(step, int) and window.shape[dim] * step == source.shape[dim]:
        sides = [dims, _with(dims, dim, Part(dim, 0, step, whole_blocks=True))]  # one of several interleaved parts
    operand, result = sides if call.name == "slice" else reversed(sides)
    name = next(iter(call.operands))
    return Rule(call, {name: operand}, [result], [[name]])


def _windows(dim: int, shapes: Sequence[Sequence[object]]) -> tuple[Dims, list[Dims]]:
    """The dimensions of a tensor, and of the consecutive parts that it has along ``dim``."""
    ndim = max(map(len, shapes))
    lengths = [shape[dim] if len(shape) == ndim else 0 for shape in shapes]  # cat skips 1-D empty tensors
    fixed = [length for length in lengths if isinstance(length, int)]
    dims = _without(ndim, [] if len(fixed) == len(lengths) else [dim])
    starts = [0, *itertools.accumulate(fixed)]
    parts = [_with(dims, dim, Part(dim, starts[k])) if dims[dim] is not None else dims for k in range(len(shapes))]
    return dims, [part if len(shape) == ndim else [] for part, shape in zip(parts, shapes, strict=True)]


@_rule("split", "split_with_sizes", "unsafe_split")
def _split(call: Call) -> Rule:
    whole, parts = _windows(_dim(call), [result.shape for result in call.results if result])
    return Rule(call, {"self": whole}, parts, [["self"]])


@_rule("cat")
def _cat(call: Call) -> Rule:
    whole, parts = _windows(_dim(call, call.result.ndim), [spec.shape for spec in call.operands.values()])
    return Rule(call, dict(zip(call.operands, parts, strict=True)), [whole], [list(call.operands)])


@_rule("select", "unbind")
def _select(call: Call) -> Rule:
    ndim, gone = call.first.ndim, [_dim(call)]
    return Rule(call, {"self": _without(ndim, gone)}, [_dropped(ndim, gone)] * len(call.results), [["self"]])


@_rule("select_backward", "stack")
def _stack(call: Call) -> Rule:
    ndim = call.result.ndim
    new = [_dim(call, ndim)]
    return Rule(call, dict.fromkeys(call.operands, _dropped(ndim, new)), [_without(ndim, new)], [list(call.operands)])


@_rule("select_scatter")
def _select_scatter(call: Call) -> Rule:
    ndim, fixed = call.first.ndim, [_dim(call)]
    return Rule(call, {"self": _without(ndim, fixed), "src": _dropped(ndim, fixed)}, [_without(ndim, fixed)])


def _along(call: Call, whole: Collection[int]) -> Rule:
    dims = _without(call.first.ndim, whole)
    return Rule(call, dict.fromkeys(call.operands, dims), [dims] * len(call.results))


@_rule("cummax", "cumprod", "cumsum", "logcumsumexp", "glu", "glu_backward", "slice_scatter", "sort", "topk")
def _along_dim(call: Call) -> Rule:
    return _along(call, [_dim(call)])


@_rule("flip", "roll")
def _along_dims(call: Call) -> Rule:
    return _along(call, _dims(call, "dims"))


@_rule("tril", "triu")
def _triangle(call: Call) -> Rule:
    return _along(call, [call.first.ndim - 2, call.first.ndim - 1])


@_rule("linalg_solve_triangular", "linalg_inv_ex")
def _matrices(call: Call) -> Rule:
    dims = _without(call.result.ndim, [call.result.ndim - 2, call.result.ndim - 1])
    return Rule(call, dict.fromkeys(call.operands, dims), [dims, dims[:-2]])


@_rule("constant_pad_nd")
def _pad(call: Call) -> Rule:
    return _along(call, [call.first.ndim - 1 - k // 2 for k, amount in enumerate(call["pad"]) if amount != 0])


# Reductions


@_rule("sum", "mean", "amax", "logsumexp", "all", "amin", "any", "argmax", "argmin", "linalg_vector_norm")
@_rule("max", "min", "std", "var", "var_mean")
def _reduction(call: Call) -> Rule | None:
    if "other" in call.operands:
        return _pointwise(call)
    ndim, reduced = call.first.ndim, _dims(call)
    results = [_without(ndim, reduced) if call.result.ndim == ndim else _dropped(ndim, reduced)] * len(call.results)
    if call.name in ("sum", "mean") and call.result.dtype.is_floating_point:
        return Rule(call, {"self": range(ndim)}, results, [["self"]], summed=reduced)
    if call.name in ("amax", "logsumexp") and call.first.dtype.is_floating_point:
        return Rule(call, {"self": range(ndim)}, results, coupled=reduced)
    return Rule(call, {"self": _without(ndim, reduced)}, results)


@_rule("_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data", "_log_softmax_backward_data")
def _softmax(call: Call) -> Rule:
    dims = range(call.first.ndim)
    return Rule(call, dict.fromkeys(call.operands, dims), [dims], coupled=[_dim(call)])


@_rule("native_layer_norm", "_fused_rms_norm", "native_layer_norm_backward", "_fused_rms_norm_backward")
def _norm(call: Call) -> Rule:
    dims = range(call.first.ndim)
    rows, features = dims[: -len(call["normalized_shape"])], dims[-len(call["normalized_shape"]) :]
    operands = dict.fromkeys(call.operands, dims)
    if call.name.endswith("backward"):
        return Rule(call, operands, [dims, features, features], [["grad_out"]], summed=rows, coupled=features)
    return Rule(call, operands, [dims] * 3, coupled=features)


@_rule("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
def _nll_loss(call: Call) -> Rule:
    scores = [None, "c", None, None][: call["self"].ndim] if call["self"].ndim > 1 else ["c"]
    if call.name.endswith("backward"):
        return Rule(call, {"self": scores, "weight": "c"}, [scores])
    return Rule(call, {"self": scores, "weight": "c"}, [], coupled="c")


# Products


@_rule("mm", "bmm", "addmm", "baddbmm")
def _matmul(call: Call) -> Rule:
    *bias, left, right = call.operands
    operands = {left: "bmk", right: "bkn"} | dict.fromkeys(bias, "bmn")
    return Rule(call, operands, ["bmn"], [[left, *bias], [right, *bias]], summed="k")


@_rule(*GROUPED)
def _grouped_matmul(call: Call) -> Rule | None:
    """Rows sorted by expert, times each one's matrix; or, for the matrices' gradient, each one's sum over its rows."""
    left, right, *_ = call.operands
    if "bias" in call.operands or "offs" not in call.operands or call[left].ndim != 2:
        return None
    if call[right].ndim == 2:
        return Rule(call, {left: ["k", None], right: [None, "n"]}, ["ekn"], [[left], [right]])
    operands: dict[str, Dims] = {left: [None, "k"], right: "ekn", "grad_output": [None, "n"]}
    if call.name.endswith("backward"):
        return Rule(call, operands, [[None, "k"], "ekn"], [["grad_output"]], summed="n", apart="e")
    return Rule(call, operands, [[None, "n"]], [[left], [right]], summed="k", apart="e")


@_rule("mv")
def _matrix_vector(call: Call) -> Rule:
    return Rule(call, {"self": "mk", "vec": "k"}, ["m"], [["self"], ["vec"]], summed="k")


@_rule("convolution", "convolution_backward")
def _convolution(call: Call) -> Rule | None:
    space = [None] * (call["input"].ndim - 2)
    x, y, weight = ["b", "k", *space], ["b", "n", *space], [*("kn" if call["transposed"] else "nk"), *space]
    if call["groups"] != 1:
        if not (call["groups"] == call["input"].shape[1] == call["weight"].shape[0] and call["weight"].shape[1] == 1):
            return None
        x = y = ["b", "c", *space]  # each channel by itself
        if call.name == "convolution":
            return Rule(call, {"input": x, "weight": ["c", None, *space], "bias": "c"}, [y])
        weight = ["c", None, *space]
        return Rule(call, {"grad_output": y, "input": x, "weight": weight}, [x, weight, "c"], [["grad_output"]], "b")
    if call.name == "convolution":
        return Rule(call, {"input": x, "weight": weight, "bias": "n"}, [y], [["input", "bias"]], summed="k")
    return Rule(call, {"grad_output": y, "input": x, "weight": weight}, [x, weight, "n"], [["grad_output"]], "bn")


@_rule(*ATTENTION, *(f"{name}_backward" for name in ATTENTION))
def _attention(call: Call) -> Rule | None:
    query, key = call["query"].shape, call["key"].shape
    fixed = len(query) == 4 and isinstance(query[1], int) and isinstance(key[1], int)
    if not fixed or call["value"].shape[1] != key[1]:
        return None
    heads = [None, "h", None, None]
    groups = heads if key[1] == query[1] else [None, Part("h", repeat=query[1] // key[1]), None, None]
    operands: dict[str, Dims] = {"query": heads, "key": groups, "value": groups, "attn_mask": heads, "attn_bias": heads}

    def statistics(slot: str | int) -> Dims:
        spec = call[slot] if isinstance(slot, str) else call.results[slot]
        return heads[: spec.ndim] if spec and spec.ndim > 2 else []

    if not call.name.endswith("backward"):
        return Rule(call, operands, [heads, statistics(1)])
    grad = next(iter(call.operands))
    operands |= {grad: heads, "out": heads, "logsumexp": statistics("logsumexp")}
    # The kernel redraws the forward's dropout mask from head positions, so both must see the same heads.
    pinned = "logsumexp" if call["dropout_p"] else None
    return Rule(call, operands, [heads, groups, groups, heads], [[grad]], summed="h", pinned=pinned)


# Lookups and their gradients. The factor "v" is the dimension that is indexed.


@_rule("embedding")
def _embedding(call: Call) -> Rule | None:
    if call["sparse"]:
        return None
    dims = range(call["indices"].ndim)
    return Rule(call, {"weight": "ve", "indices": dims}, [[*dims, "e"]], [["weight"]], summed="v")


@_rule("embedding_dense_backward")
def _embedding_backward(call: Call) -> Rule:
    return Rule(call, {"grad_output": "e"}, ["ve"], [["grad_output"]])


@_rule("index_select", "index_add", "index_copy", "index_fill")
def _index_select(call: Call) -> Rule:
    dims, dim = range(call.first.ndim), _dim(call)
    table, rows = _with(dims, dim, "v"), _with(dims, dim, None)
    if call.name == "index_select":
        return Rule(call, {"self": table}, [rows], [["self"]], summed="v")
    table = table if call.name == "index_add" else rows
    linear = [["self", "source"]] if "source" in call.operands else []
    return Rule(call, {"self": table, "source": rows}, [table], linear)


@_rule("gather", "scatter", "scatter_add")
def _gather(call: Call) -> Rule:
    dim, shapes = _dim(call), [spec.shape for spec in call.operands.values()]
    rows = [k if k != dim and len({shape[k] for shape in shapes}) == 1 else None for k in range(call.first.ndim)]
    plain = call.name == "scatter" or ("src" in call.operands and call["src"].shape != call["index"].shape)
    table = rows if plain else _with(rows, dim, "v")
    if call.name == "gather":
        return Rule(call, {"self": table, "index": rows}, [rows], [["self"]], summed="v")
    return Rule(call, {"self": table, "index": rows, "src": rows}, [table])


@_rule("index", "index_put", "_index_put_impl")
def _index(call: Call) -> Rule | None:
    indices = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return None
    kept = _dropped(call.first.ndim, indices)
    start = min(indices) if len(indices) == max(indices) - min(indices) + 1 else 0
    picked = [*kept[:start], *[None] * max(index.ndim for index in indices.values()), *kept[start:]]
    table: Dims = _without(call.first.ndim, indices)
    if len(indices) == 1 and (call.name == "index" or call["accumulate"]):
        table = _with(table, start, "v")
    if call.name == "index":
        return Rule(call, {"self": table}, [picked], [["self"]], summed="v")
    return Rule(call, {"self": table, "values": picked}, [table], [["self", "values"]])
