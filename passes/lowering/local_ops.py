"""Run an op on one rank's pieces. Most run unchanged; those here need sizes that are true of the pieces."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..call import Arguments, members, replaced
from ..rules.image_rules import RESIZES
from ..rules.movement_rules import RESHAPES, slice_start, source_and_window
from ..rules.table import USER_RULES
from . import local_attention, local_lookups, local_products, local_statistics  # noqa: F401  they add their lowerings
from .site import LOWERINGS, Site, lowering

aten = torch.ops.aten


def run_local(site: Site, args: Arguments) -> Any:
    """This rank's share of an op that draws no random numbers. ``args`` hold its pieces."""
    if site.call.name in RESHAPES and "dtype" not in args:  # pieces need not have the whole tensor's strides
        size = args["size"] if "size" in args else args["shape"]
        return aten.reshape(args["self"], site.local_size(size) if site.strategy.cut else size)
    if site.strategy.cut is None:
        return site.run(args)
    if site.call.op in USER_RULES:
        return run_users_op(site, args)
    return LOWERINGS.get(site.call.name, Site.run)(site, args)


def run_users_op(site: Site, args: Arguments) -> Any:
    """Run an op that a user gave a rule. Its pieces are packed, as its kernel may never have met a view with gaps."""
    tensors = members(args, lambda value: isinstance(value, Tensor))
    pieces = {name: tensor.contiguous() for name, tensor in tensors if site.strategy.operands[name].cut}
    return site.run(replaced(args, pieces))


@lowering("expand", "empty", "full", "ones", "zeros", "new_empty", "new_full", "new_ones", "new_zeros")
def _sized(site: Site, args: Arguments) -> Tensor:
    return site.run(args, size=site.local_size(args["size"]))


@lowering("new_empty_strided")
def _like(site: Site, args: Arguments) -> Tensor:
    return torch.empty_like(args["self"], dtype=args["dtype"])


@lowering("select_backward", "unfold_backward")
def _select_backward(site: Site, args: Arguments) -> Tensor:
    return site.run(args, input_sizes=site.local_size(args["input_sizes"]))


@lowering("squeeze")
def _squeeze(site: Site, args: Arguments) -> Tensor:
    """A dimension stays if only this rank's piece of it has the size 1."""
    whole = site.call.first
    dims = args.get("dim", range(whole.ndim))
    if isinstance(dims, int):
        dims = [dims]
    return aten.squeeze.dims(args["self"], [dim for dim in dims if whole.shape[dim] == 1])


@lowering("slice", "slice_backward")
def _slice(site: Site, args: Arguments) -> Tensor:
    if site.call.is_backward:
        args = args | {"input_sizes": site.local_size(args["input_sizes"])}
    dim = args["dim"]
    if not site.cuts(dim):
        return site.run(args)
    source, window = source_and_window(site.call)
    piece = site.piece(source.shape[dim])
    start = slice_start(site.call, source.shape[dim])
    assert start is not None
    if args["step"] > 1:
        return site.run(args, start=start, end=piece.count)
    return site.run(args, start=piece.position(start), end=piece.position(start + window.shape[dim]))


@lowering("split", "split_with_sizes", "unsafe_split")
def _split(site: Site, args: Arguments) -> Any:
    dim = args["dim"]
    if not site.cuts(dim):
        return site.run(args)
    results = zip(site.call.results, site.strategy.results, strict=True)
    sizes = [placement.local_shape(spec.shape, site.group.rank)[dim] for spec, placement in results if spec]
    return aten.split_with_sizes(args["self"], sizes, dim)


@lowering("convolution", "convolution_backward")
def _convolution(site: Site, args: Arguments) -> Any:
    changes = {}
    if args.get("bias_sizes"):
        changes["bias_sizes"] = [args["grad_output"].shape[1]]
    if args["groups"] != 1:
        changes["groups"] = args["groups"] * args["input"].shape[1] // site.call["input"].shape[1]
    return site.run(args, **changes)


@lowering("native_group_norm", "native_group_norm_backward")
def _group_norm(site: Site, args: Arguments) -> Any:
    channels = args["input"].shape[1]
    return site.run(args, C=channels, group=args["group"] * channels // site.call["C"])


@lowering(*(f"{name}_backward" for name in RESIZES))
def _resize_backward(site: Site, args: Arguments) -> Tensor:
    return site.run(args, input_size=site.local_size(args["input_size"]))


@lowering("mean")
def _mean(site: Site, args: Arguments) -> Tensor:
    """A mean over a cut dimension is the sum of the pieces' means, each weighted by its length."""
    along = site.strategy.cut
    if site.strategy.results[0].cut or along is None:
        return site.run(args)
    return site.run(args) * (along.pieces[site.group.rank].count / along.size)
