"""Run softmax, norms and extremes over a cut dimension. The ranks combine a few statistics for each row."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..call import Arguments
from ..rules.reduction_rules import LARGEST_MAGNITUDE
from .site import Lowering, Site, lowering


def widened(x: Tensor) -> Tensor:
    """The tensor in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _coupled(*names: str) -> Callable[[Lowering], Lowering]:
    """Make the decorated function these ops' lowering, for the strategies that cut a coupled factor."""

    def register(function: Lowering) -> Lowering:
        @lowering(*names)
        def run(site: Site, args: Arguments) -> Any:
            return function(site, args) if site.strategy.coupled else site.run(args)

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
def _softmax(site: Site, args: Arguments) -> Tensor:
    x = widened(args["self"])
    peak, mass = _peak_and_mass(site, x, args["dim"])
    if site.call.name == "_safe_softmax":
        mass = torch.where(mass == 0, 1, mass)
    shifted = x - peak
    result = shifted - mass.log() if site.call.name == "_log_softmax" else shifted.exp() / mass
    return result.to(site.call.result.dtype).contiguous()


@_coupled("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_backward(site: Site, args: Arguments) -> Tensor:
    grad, output = widened(args["grad_output"]), widened(args["output"])
    if site.call.name == "_softmax_backward_data":
        grad = grad * output
    else:
        output = output.exp()
    total = site.group.all_reduce(grad.sum(args["dim"], keepdim=True))
    return torch.addcmul(grad, output, total, value=-1).to(args["input_dtype"]).contiguous()


@_coupled("logsumexp")
def _logsumexp(site: Site, args: Arguments) -> Tensor:
    dims = args["dim"] or list(range(args["self"].ndim))
    peak, mass = _peak_and_mass(site, widened(args["self"]), dims)
    result = (peak + mass.log()).to(site.call.result.dtype)
    return result if args["keepdim"] else result.squeeze(dims)


@_coupled("amax", "max", "amin", "min", LARGEST_MAGNITUDE)
def _extreme(site: Site, args: Arguments) -> Tensor:
    by_rank = site.group.all_gather(site.run(args))  # a max all-reduce may drop NaN
    return by_rank.amax(0) if site.call.name.endswith("max") else by_rank.amin(0)


def _feature_means(site: Site, *terms: Tensor) -> tuple[Tensor, ...]:
    """Each term's mean over the normalised dimensions of all ranks."""
    shape = site.call["normalized_shape"]
    dims = list(range(-len(shape), 0))
    sums = torch.stack([term.sum(dims, keepdim=True) for term in terms])
    return (site.group.all_reduce(sums) / math.prod(map(site.evaluate, shape))).unbind()


def _as_results(site: Site, *values: Tensor) -> tuple[Tensor | None, ...]:
    """The values in the types of the op's results, with ``None`` for those that were not asked for."""
    pairs = zip(values, site.call.results, strict=False)
    return tuple(value.to(spec.dtype).contiguous() if spec else None for value, spec in pairs)


@_coupled("native_layer_norm", "_fused_rms_norm")
def _norm(site: Site, args: Arguments) -> Any:
    x = widened(args["input"])
    statistics = []
    if site.call.name == "native_layer_norm":
        (mean,) = _feature_means(site, x)
        statistics.append(mean)
        x = x - mean
    eps = torch.finfo(x.dtype).eps if args["eps"] is None else args["eps"]
    (variance,) = _feature_means(site, x * x)
    rstd = torch.rsqrt(variance + eps)
    y = x * rstd
    if args["weight"] is not None:
        y = y * args["weight"]
    if args.get("bias") is not None:
        y = y + args["bias"]
    return _as_results(site, y, *statistics, rstd)


@_coupled("native_layer_norm_backward", "_fused_rms_norm_backward")
def _norm_backward(site: Site, args: Arguments) -> Any:
    grad = widened(args["grad_out"])
    normalised = (widened(args["input"]) - args.get("mean", 0)) * args["rstd"]
    grad_normalised = grad if args["weight"] is None else grad * args["weight"]
    through_mean, through_variance = _feature_means(site, grad_normalised, grad_normalised * normalised)
    if "mean" in args:
        grad_normalised = grad_normalised - through_mean
    grad_input = (grad_normalised - normalised * through_variance) * args["rstd"]
    features = grad.shape[-len(args["normalized_shape"]) :]
    return _as_results(site, grad_input, (grad * normalised).sum_to_size(features), grad.sum_to_size(features))
