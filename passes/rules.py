"""The sharding rules of ordinary ops, and the way to any op's rule. An op without one runs on whole tensors."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import torch

from . import attention_rules, fused_kernels, product_rules  # noqa: F401  they add their rules
from . import torch_internals as internals
from .call import Call, Spec, op_name
from .operations import Op
from .rule import Dims, Part, Reshape, Rule
from .rule_table import RULES, rule_of

RESHAPES = ["view", "_unsafe_view", "reshape", "_reshape_alias"]
# Random ops that read only their operand's shape.
NOISE = ["rand_like", "randn_like", "uniform", "normal", "normal_functional", "bernoulli"]


def has_rule(op: Op) -> bool:
    return op_name(op) in RULES or torch.Tag.pointwise in op.tags


def rule_for(call: Call) -> Rule | None:
    if not has_rule(call.op) or not any(call.results) or internals.is_out_variant(call.op):
        return None
    return RULES.get(call.name, _pointwise)(call)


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


@rule_of("_to_copy", "alias", "clone", "copy", "detach", "fill", "lift_fresh_copy", "masked_fill", "where", "zero")
@rule_of("empty_like", "full_like", "ones_like", "zeros_like", "native_dropout", "native_dropout_backward")
@rule_of(
    "elu_backward", "gelu", "gelu_backward", "hardswish", "hardswish_backward", "hardtanh_backward", "mish_backward"
)
@rule_of("leaky_relu_backward", "silu_backward", "softplus_backward", "threshold_backward", "floor_divide")
@rule_of("log_sigmoid_backward", "hardsigmoid_backward", "__and__", "__or__")
def _pointwise(call: Call) -> Rule:
    dims = range(call.result.ndim)
    linear: Sequence[Sequence[str]] = ()
    if call.name in ("add", "sub") and len(call.operands) == 2:
        linear = [["self", "other"]]
    elif call.name == "mul":
        linear = [["self"], ["other"]]
    elif call.name in ("_to_copy", "alias", "clone", "detach", "div", "neg"):
        dtype = call.result.dtype  # terms that were rounded to float8 would not add up to the rounded sum
        exact = dtype.is_floating_point and dtype.itemsize > 1 and call.arguments.get("rounding_mode") is None
        linear = [["self"]] if exact else []
    return Rule(call, dict.fromkeys(call.operands, dims), [dims] * len(call.results), linear)


@rule_of(*NOISE)
def _noise(call: Call) -> Rule | None:
    reads_values = call.op is torch.ops.aten.bernoulli.default
    return _pointwise(call) if list(call.operands) == ["self"] and not reads_values else None


@rule_of("empty", "full", "ones", "zeros", "new_empty", "new_full", "new_ones", "new_zeros")
def _constant(call: Call) -> Rule:
    return Rule(call, {}, [range(call.result.ndim)], ignored=["self"])


@rule_of("new_empty_strided")
def _like(call: Call) -> Rule | None:
    return _pointwise(call) if call.first.shape == call.result.shape else None


# Ops that move elements


@rule_of("view_as_complex", "view_as_real", "unfold", "unfold_backward")
def _last_dimension(call: Call) -> Rule:
    """One side has a last dimension more. The other dimensions pass, but for the one that windows run along."""
    ndim = min(call.first.ndim, call.result.ndim)
    along = call.arguments.get("dimension", call.arguments.get("dim"))
    dims = _without(ndim, [] if along is None else [along % max(ndim, 1)])
    operand, result = ([*dims, *[None] * (spec.ndim - ndim)] for spec in (call.first, call.result))
    return Rule(call, dict.fromkeys(call.operands, operand), [result])


@rule_of(*RESHAPES)
def _reshape(call: Call) -> Rule | None:
    return Reshape(call) if "dtype" not in call.arguments and call.first.numel else None


@rule_of("squeeze", "unsqueeze")
def _squeeze(call: Call) -> Rule:
    def numbered(shape: Sequence[object]) -> Dims:
        factors = itertools.count()
        return [None if size == 1 else next(factors) for size in shape]

    return Rule(call, {"self": numbered(call.first.shape)}, [numbered(call.result.shape)], [["self"]])


@rule_of("permute", "t", "transpose")
def _permute(call: Call) -> Rule:
    ndim = call.first.ndim
    order = list(range(ndim))
    if call.name == "permute":
        order = [dim % ndim for dim in call["dims"]]
    elif ndim > 1:
        a, b = call.arguments.get("dim0", 0), call.arguments.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    return Rule(call, {"self": range(ndim)}, [order], [["self"]])


@rule_of("expand")
def _expand(call: Call) -> Rule:
    dims = range(call.result.ndim)
    return Rule(call, {"self": dims}, [dims], [["self"]])


@rule_of("repeat")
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


@rule_of("slice", "slice_backward")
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


@rule_of("split", "split_with_sizes", "unsafe_split")
def _split(call: Call) -> Rule:
    whole, parts = _windows(_dim(call), [result.shape for result in call.results if result])
    return Rule(call, {"self": whole}, parts, [["self"]])


@rule_of("cat")
def _cat(call: Call) -> Rule:
    whole, parts = _windows(_dim(call, call.result.ndim), [spec.shape for spec in call.operands.values()])
    return Rule(call, dict(zip(call.operands, parts, strict=True)), [whole], [list(call.operands)])


@rule_of("select", "unbind")
def _select(call: Call) -> Rule:
    ndim, gone = call.first.ndim, [_dim(call)]
    return Rule(call, {"self": _without(ndim, gone)}, [_dropped(ndim, gone)] * len(call.results), [["self"]])


@rule_of("select_backward", "stack")
def _stack(call: Call) -> Rule:
    ndim = call.result.ndim
    new = [_dim(call, ndim)]
    return Rule(call, dict.fromkeys(call.operands, _dropped(ndim, new)), [_without(ndim, new)], [list(call.operands)])


@rule_of("select_scatter")
def _select_scatter(call: Call) -> Rule:
    ndim, fixed = call.first.ndim, [_dim(call)]
    return Rule(call, {"self": _without(ndim, fixed), "src": _dropped(ndim, fixed)}, [_without(ndim, fixed)])


def _along(call: Call, whole: Collection[int]) -> Rule:
    dims = _without(call.first.ndim, whole)
    return Rule(call, dict.fromkeys(call.operands, dims), [dims] * len(call.results))


@rule_of("cummax", "cumprod", "cumsum", "logcumsumexp", "glu", "glu_backward", "slice_scatter", "sort", "topk")
def _along_dim(call: Call) -> Rule:
    return _along(call, [_dim(call)])


@rule_of("flip", "roll")
def _along_dims(call: Call) -> Rule:
    return _along(call, _dims(call, "dims"))


@rule_of("tril", "triu")
def _triangle(call: Call) -> Rule:
    return _along(call, [call.first.ndim - 2, call.first.ndim - 1])


@rule_of("linalg_solve_triangular", "linalg_inv_ex")
def _matrices(call: Call) -> Rule:
    dims = _without(call.result.ndim, [call.result.ndim - 2, call.result.ndim - 1])
    return Rule(call, dict.fromkeys(call.operands, dims), [dims, dims[:-2]])


@rule_of("constant_pad_nd")
def _pad(call: Call) -> Rule:
    return _along(call, [call.first.ndim - 1 - k // 2 for k, amount in enumerate(call["pad"]) if amount != 0])


# Reductions


@rule_of("sum", "mean", "amax", "logsumexp", "all", "amin", "any", "argmax", "argmin", "linalg_vector_norm")
@rule_of("max", "min", "std", "var", "var_mean")
def _reduction(call: Call) -> Rule | None:
    if "other" in call.operands:
        return _pointwise(call)
    ndim, reduced = call.first.ndim, _dims(call)
    results = [_without(ndim, reduced) if call.result.ndim == ndim else _dropped(ndim, reduced)] * len(call.results)
    if call.name in ("sum", "mean") and call.result.dtype.is_floating_point:
        return Rule(call, {"self": range(ndim)}, results, [["self"]], summed=reduced)
    is_extreme = call.name in ("amax", "amin", "max", "min") and len(call.results) == 1  # without its position
    if (is_extreme or call.name == "logsumexp") and call.first.dtype.is_floating_point:
        return Rule(call, {"self": range(ndim)}, results, coupled=reduced, idempotent=is_extreme)
    return Rule(call, {"self": _without(ndim, reduced)}, results)


@rule_of("_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data", "_log_softmax_backward_data")
def _softmax(call: Call) -> Rule:
    dims = range(call.first.ndim)
    return Rule(call, dict.fromkeys(call.operands, dims), [dims], coupled=[_dim(call)])


@rule_of("native_layer_norm", "_fused_rms_norm", "native_layer_norm_backward", "_fused_rms_norm_backward")
def _norm(call: Call) -> Rule:
    dims = range(call.first.ndim)
    rows, features = dims[: -len(call["normalized_shape"])], dims[-len(call["normalized_shape"]) :]
    operands = dict.fromkeys(call.operands, dims)
    if call.name.endswith("backward"):
        return Rule(call, operands, [dims, features, features], [["grad_out"]], summed=rows, coupled=features)
    return Rule(call, operands, [dims] * 3, coupled=features)


@rule_of("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit")
@rule_of("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training", "_batch_norm_no_update")
@rule_of("_batch_norm_with_update", "_batch_norm_with_update_functional", "batch_norm_backward")
@rule_of("native_batch_norm_backward", "cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def _batch_norm(call: Call) -> Rule:
    """Each channel by itself. Statistics that were not computed are empty, and cuDNN's workspace is bytes."""
    x = call["input"]

    def dims(spec: Spec | None) -> Dims:
        if spec and spec.ndim == x.ndim:
            return [None, "c", *[None] * (x.ndim - 2)]
        return "c" if spec and spec.shape == x.shape[1:2] and spec.dtype.is_floating_point else ""

    operands = {name: dims(spec) for name, spec in call.operands.items()}
    # A workspace fits only the channels that forward had.
    has_workspace = "reserve" in call.operands or "reserveSpace" in call.operands
    pinned = "save_mean" if has_workspace and operands.get("save_mean") else None
    return Rule(call, operands, [dims(result) for result in call.results], pinned=pinned)


@rule_of("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
def _nll_loss(call: Call) -> Rule:
    scores = [None, "c", None, None][: call["self"].ndim] if call["self"].ndim > 1 else ["c"]
    if call.name.endswith("backward"):
        return Rule(call, {"self": scores, "weight": "c"}, [scores])
    return Rule(call, {"self": scores, "weight": "c"}, [], coupled="c")


# Products


@rule_of("mm", "bmm", "addmm", "baddbmm")
def _matmul(call: Call) -> Rule:
    *bias, left, right = call.operands
    operands = {left: "bmk", right: "bkn"} | dict.fromkeys(bias, "bmn")
    return Rule(call, operands, ["bmn"], [[left, *bias], [right, *bias]], summed="k")


@rule_of("mv")
def _matrix_vector(call: Call) -> Rule:
    return Rule(call, {"self": "mk", "vec": "k"}, ["m"], [["self"], ["vec"]], summed="k")


@rule_of("convolution", "convolution_backward")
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


# Lookups and their gradients. The factor "v" is the dimension that is indexed.


@rule_of("embedding")
def _embedding(call: Call) -> Rule | None:
    if call["sparse"]:
        return None
    dims = range(call["indices"].ndim)
    return Rule(call, {"weight": "ve", "indices": dims}, [[*dims, "e"]], [["weight"]], summed="v")


@rule_of("embedding_dense_backward")
def _embedding_backward(call: Call) -> Rule:
    return Rule(call, {"grad_output": "e"}, ["ve"], [["grad_output"]])


@rule_of("index_select", "index_add", "index_copy", "index_fill")
def _index_select(call: Call) -> Rule:
    dims, dim = range(call.first.ndim), _dim(call)
    table, rows = _with(dims, dim, "v"), _with(dims, dim, None)
    if call.name == "index_select":
        return Rule(call, {"self": table}, [rows], [["self"]], summed="v")
    table = table if call.name == "index_add" else rows
    linear = [["self", "source"]] if "source" in call.operands else []
    return Rule(call, {"self": table, "source": rows}, [table], linear)


@rule_of("gather", "scatter", "scatter_add")
def _gather(call: Call) -> Rule:
    dim, shapes = _dim(call), [spec.shape for spec in call.operands.values()]
    rows = [k if k != dim and len({shape[k] for shape in shapes}) == 1 else None for k in range(call.first.ndim)]
    plain = call.name == "scatter" or ("src" in call.operands and call["src"].shape != call["index"].shape)
    table = rows if plain else _with(rows, dim, "v")
    if call.name == "gather":
        return Rule(call, {"self": table, "index": rows}, [rows], [["self"]], summed="v")
    return Rule(call, {"self": table, "index": rows, "src": rows}, [table])


@rule_of("index", "index_put", "_index_put_impl")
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
