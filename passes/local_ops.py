"""Run an op on one rank's pieces. Most run unchanged; those here need local sizes, local indices or a collective."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import local_attention, local_products  # noqa: F401  they add their lowerings
from .call import Arguments
from .rules import RESHAPES, slice_start
from .site import LOWERINGS, Lowering, Site, lowering
from .spans import Spans

aten = torch.ops.aten
_IGNORED = -100
_NONE, _MEAN, _SUM = range(3)  # ATen's reduction codes


def run_local(site: Site, arguments: Arguments) -> Any:
    if site.call.name in RESHAPES and "dtype" not in arguments:  # pieces need not have the whole tensor's strides
        size = arguments["size" if "size" in arguments else "shape"]
        return aten.reshape(arguments["self"], site.local_size(size) if site.strategy.cut else size)
    if site.strategy.cut is None:
        return site.run(arguments)
    return LOWERINGS.get(site.call.name, Site.run)(site, arguments)


# Sizes


@lowering("expand", "empty", "full", "ones", "zeros", "new_empty", "new_full", "new_ones", "new_zeros")
def _sized(site: Site, a: Arguments) -> Tensor:
    return site.run(a, size=site.local_size(a["size"]))


@lowering("new_empty_strided")
def _like(site: Site, a: Arguments) -> Tensor:
    return torch.empty_like(a["self"], dtype=a["dtype"])


@lowering("select_backward", "unfold_backward")
def _select_backward(site: Site, a: Arguments) -> Tensor:
    return site.run(a, input_sizes=site.local_size(a["input_sizes"]))


@lowering("squeeze")
def _squeeze(site: Site, a: Arguments) -> Tensor:
    shape, given = site.call.first.shape, a.get("dim", range(site.call.first.ndim))
    return aten.squeeze.dims(a["self"], [d for d in ([given] if isinstance(given, int) else given) if shape[d] == 1])


@lowering("slice", "slice_backward")
def _slice(site: Site, a: Arguments) -> Tensor:
    call, dim, changes = site.call, a["dim"], {}
    source, window = (call.first, call.result) if call.name == "slice" else (call.result, call.first)
    if call.name == "slice_backward":
        changes["input_sizes"] = site.local_size(a["input_sizes"])
    if not site.cuts(dim):
        return site.run(a, **changes)
    start, piece = slice_start(call, source.shape[dim]), site.piece(source.shape[dim])
    assert start is not None
    if a["step"] > 1:
        return site.run(a, start=start, end=piece.count, **changes)
    return site.run(a, start=piece.position(start), end=piece.position(start + window.shape[dim]), **changes)


@lowering("split", "split_with_sizes", "unsafe_split")
def _split(site: Site, a: Arguments) -> Any:
    if not site.cuts(a["dim"]):
        return site.run(a)
    results = zip(site.call.results, site.strategy.results, strict=True)
    sizes = [placement.local_shape(spec.shape, site.group.rank)[a["dim"]] for spec, placement in results if spec]
    return aten.split_with_sizes(a["self"], sizes, a["dim"])


@lowering("convolution", "convolution_backward")
def _convolution(site: Site, a: Arguments) -> Any:
    changes = {"bias_sizes": [a["grad_output"].shape[1]]} if a.get("bias_sizes") else {}
    return site.run(a, **changes, groups=a["groups"] if a["groups"] == 1 else a["input"].shape[1])


@lowering("mean")
def _mean(site: Site, a: Arguments) -> Tensor:
    along = site.strategy.cut
    if site.strategy.results[0].cut or along is None:
        return site.run(a)
    return site.run(a) * (along.pieces[site.group.rank].count / along.size)


# Lookups


def localize(index: Tensor, piece: Spans, length: int, elsewhere: int) -> tuple[Tensor, Tensor]:
    """Indices into this rank's piece, and which of them it holds. Others become ``elsewhere``.

    An index outside the table stays outside, so the op refuses it on every rank as it would on one.
    """
    local, held = torch.where((index < 0) | (index >= length), length + 1, elsewhere), None
    for start, stop in piece:
        inside = (index >= start) & (index < stop)
        local = torch.where(inside, index + (piece.position(start) - start), local)
        held = inside if held is None else held | inside
    assert held is not None
    return local, held


@lowering("embedding", "index_select", "gather", "index", "index_add", "scatter_add", "index_put", "_index_put_impl")
def _indexed(site: Site, a: Arguments) -> Tensor:
    """A lookup gives zeros for the rows of other ranks, and a deposit adds zeros in their place."""
    if site.strategy.factor != "v":
        return site.run(a)
    table, key = site.call.first, "index" if "index" in a else "indices"
    listed = isinstance(a[key], (list, tuple))
    dim = next(k for k, item in enumerate(a[key]) if item is not None) if listed else a.get("dim", 0) % table.ndim
    index, length = a[key][dim] if listed else a[key], table.shape[dim]
    if listed:
        index = torch.where(index < 0, index + length, index)
    local, held = localize(index, site.piece(length), length, 0)
    if site.call.name not in ("gather", "scatter_add"):
        held = held.reshape(*held.shape, *[1] * (table.ndim - dim - 1))
    changes: Arguments = {key: [*[None] * dim, local] if listed else local}
    for name in ("source", "src", "values"):
        if name in a:
            return site.run(a, **changes, **{name: torch.where(held, a[name], a[name].new_zeros(()))})
    if "padding_idx" in a:
        changes["padding_idx"] = -1
    return torch.where(held, site.run(a, **changes), 0)


@lowering("embedding_dense_backward")
def _embedding_backward(site: Site, a: Arguments) -> Tensor:
    if site.strategy.factor != "v":
        return site.run(a)
    length = site.call.result.shape[0]
    piece = site.piece(length)
    local, _ = localize(a["indices"], piece, length, piece.count)  # one more row, which gets no gradient
    local = torch.where(a["indices"] == a["padding_idx"], piece.count, local)
    return site.run(a, indices=local, num_weights=piece.count + 1, padding_idx=piece.count)[: piece.count]


@lowering("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
def _nll_loss(site: Site, a: Arguments) -> Any:
    length = site.call["self"].shape[site.strategy.operands["self"].dim]
    target, _ = localize(a["target"], site.piece(length), length, _IGNORED)
    a = a | {"target": torch.where(a["target"] == a["ignore_index"], _IGNORED, target), "ignore_index": _IGNORED}
    if site.call.name.endswith("backward"):
        return site.run(a)
    if a["reduction"] == _NONE:
        losses, weight = site.run(a)
        return site.group.all_reduce(losses), weight
    total, weight = site.group.all_reduce(_wide(torch.stack(site.run(a, reduction=_SUM))))
    dtype = a["self"].dtype
    return (total / weight if a["reduction"] == _MEAN else total).to(dtype, copy=True), weight.to(dtype, copy=True)


# Statistics over a cut dimension


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _coupled(*names: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        lowering(*names)(lambda site, a: function(site, a) if site.strategy.coupled else site.run(a))
        return function

    return register


def _peak_and_mass(site: Site, x: Tensor, dims: Any) -> tuple[Tensor, Tensor]:
    """The maximum over all ranks and the sum of ``exp(x - maximum)``, in one collective."""

    def finite(peak: Tensor) -> Tensor:
        return torch.where(peak.isinf(), 0, peak)

    peak = x.amax(dims, keepdim=True)
    mass = (x - finite(peak)).exp().sum(dims, keepdim=True)
    peaks, masses = site.group.all_gather(torch.stack([peak, mass])).unbind(1)
    peak = finite(peaks.amax(0))
    return peak, (masses * (peaks - peak).exp()).sum(0)


@_coupled("_softmax", "_log_softmax", "_safe_softmax")
def _softmax(site: Site, a: Arguments) -> Tensor:
    x = _wide(a["self"])
    peak, mass = _peak_and_mass(site, x, a["dim"])
    if site.call.name == "_safe_softmax":
        mass = torch.where(mass == 0, 1, mass)
    result = (x - peak).sub(mass.log()) if site.call.name == "_log_softmax" else (x - peak).exp() / mass
    return result.to(site.call.result.dtype).contiguous()


@_coupled("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_backward(site: Site, a: Arguments) -> Tensor:
    grad, output = _wide(a["grad_output"]), _wide(a["output"])
    if site.call.name == "_softmax_backward_data":
        grad = grad * output
    else:
        output = output.exp()
    total = site.group.all_reduce(grad.sum(a["dim"], keepdim=True))
    return torch.addcmul(grad, output, total, value=-1).to(a["input_dtype"]).contiguous()


@_coupled("logsumexp")
def _logsumexp(site: Site, a: Arguments) -> Tensor:
    dims = a["dim"] or list(range(a["self"].ndim))
    peak, mass = _peak_and_mass(site, _wide(a["self"]), dims)
    result = (peak + mass.log()).to(site.call.result.dtype)
    return result if a["keepdim"] else result.squeeze(dims)


@_coupled("amax", "max", "amin", "min")
def _extreme(site: Site, a: Arguments) -> Tensor:
    each = site.group.all_gather(site.run(a))  # a max all-reduce may drop NaN
    return each.amax(0) if site.call.name.endswith("max") else each.amin(0)


def _feature_means(site: Site, *terms: Tensor) -> tuple[Tensor, ...]:
    """Each term's mean over the normalised dimensions of all ranks."""
    shape = site.call["normalized_shape"]
    sums = torch.stack([term.sum(list(range(-len(shape), 0)), keepdim=True) for term in terms])
    return (site.group.all_reduce(sums) / math.prod(map(site.evaluate, shape))).unbind()


def _typed(site: Site, *results: Tensor | None) -> tuple[Tensor | None, ...]:
    pairs = zip(results, site.call.results, strict=False)
    return tuple(None if x is None or spec is None else x.to(spec.dtype).contiguous() for x, spec in pairs)


@_coupled("native_layer_norm", "_fused_rms_norm")
def _norm(site: Site, a: Arguments) -> Any:
    x = _wide(a["input"])
    means = _feature_means(site, x) if "bias" in a else ()
    if means:
        x = x - means[0]
    rstd = torch.rsqrt(_feature_means(site, x * x)[0] + (torch.finfo(x.dtype).eps if a["eps"] is None else a["eps"]))
    y = x * rstd if a["weight"] is None else x * rstd * a["weight"]
    return _typed(site, y if a.get("bias") is None else y + a["bias"], *means, rstd)


@_coupled("native_layer_norm_backward", "_fused_rms_norm_backward")
def _norm_backward(site: Site, a: Arguments) -> Any:
    grad, normal = _wide(a["grad_out"]), (_wide(a["input"]) - a.get("mean", 0)) * a["rstd"]
    inner = grad if a["weight"] is None else grad * a["weight"]
    drift, tilt = _feature_means(site, inner, inner * normal)
    grad_input = ((inner - drift if "mean" in a else inner) - normal * tilt) * a["rstd"]
    features = grad.shape[-len(a["normalized_shape"]) :]
    return _typed(site, grad_input, (grad * normal).sum_to_size(features), grad.sum_to_size(features))
