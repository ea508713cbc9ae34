"""Run an op on one rank's stripes. Most run unchanged; those here need sizes or positions that are true of a stripe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..call import AVERAGED, SUMMED, UNREDUCED, Arguments, Call, members, replaced
from ..kernel_operands import run_kernel
from ..placement import PARTIAL, WHOLE
from ..rules.attention_rules import HEADS_FIRST
from ..rules.movement_rules import RESHAPES
from ..rules.reduction_rules import LARGEST_MAGNITUDE
from ..rules.table import USER_RULES
from ..strategy import Strategy
from .attention import run_on_queries
from .moves import Mover
from .stripes import Stripe

aten = torch.ops.aten
_SIZES = ("size", "shape", "input_sizes")  # arguments that give the shape of the result


def run_local(call: Call, strategy: Strategy, mover: Mover, args: Arguments) -> Any:
    """This rank's share of an op. ``args`` hold its stripes, and the padding of the ``summands`` is zero."""
    result = strategy.results[0]
    if isinstance(result, Stripe):
        for name in _SIZES:
            if isinstance(args.get(name), list):
                args = args | {name: [mover.evaluate(size) for size in result.local_shape(call.result.shape)]}
    if call.name in RESHAPES and "dtype" not in args:  # what has been moved need not have the strides that were traced
        return aten.reshape(args["self"], args["size"] if "size" in args else args["shape"])
    if strategy.factor is None:
        return _run(call, args)
    if call.op in USER_RULES:
        tensors = members(args, lambda value: isinstance(value, Tensor))
        return _run(call, replaced(args, {name: tensor.contiguous() for name, tensor in tensors}))
    if call.name in HEADS_FIRST and strategy.factor == "q":
        return run_on_queries(call, _first_stripe(strategy), mover, args)
    if call.name in _LOWERINGS:
        return _LOWERINGS[call.name](call, strategy, mover, args)
    return _run(call, args)


def _run(call: Call, arguments: Arguments, /, **changes: Any) -> Any:
    return run_kernel(call.op, arguments | changes)


def _first_stripe(strategy: Strategy) -> Stripe:
    return next(spread for spread in strategy.operands.values() if isinstance(spread, Stripe))


def _slice(call: Call, strategy: Strategy, mover: Mover, args: Arguments) -> Tensor:
    """A slice that takes everything would end too early in a stripe that is mostly padding."""
    return _run(call, args, start=0, end=2**63 - 1) if call.first.shape == call.result.shape else _run(call, args)


def _squeeze(call: Call, strategy: Strategy, mover: Mover, args: Arguments) -> Tensor:
    """A dimension stays if only this rank's stripe of it has the size 1."""
    dims = args.get("dim", range(call.first.ndim))
    dims = [dims] if isinstance(dims, int) else dims
    return aten.squeeze.dims(args["self"], [dim for dim in dims if call.first.shape[dim] == 1])


def _like(call: Call, strategy: Strategy, mover: Mover, args: Arguments) -> Tensor:
    return torch.empty_like(args["self"], dtype=args["dtype"])


def _mean(call: Call, strategy: Strategy, mover: Mover, args: Arguments) -> Tensor:
    if strategy.results[0] != PARTIAL:
        return _run(call, args)
    stripe = _first_stripe(strategy)
    return _run(call, args) * mover.evaluate(stripe.rows) / mover.evaluate(stripe.length)


def _largest_magnitude(call: Call, strategy: Strategy, mover: Mover, args: Arguments) -> Tensor:
    if strategy.results[0] != WHOLE:
        return _run(call, args)
    return mover.largest(_run(call, args, x=mover.without_padding(args["x"], _first_stripe(strategy))))


def _convolution(call: Call, strategy: Strategy, mover: Mover, args: Arguments) -> Any:
    changes = {}
    if args.get("bias_sizes"):
        changes["bias_sizes"] = [args["grad_output"].shape[1]]
    if args["groups"] != 1:
        changes["groups"] = args["input"].shape[1]
    return _run(call, args, **changes)


def _triangle(call: Call, strategy: Strategy, mover: Mover, args: Arguments) -> Tensor:
    x, stripe = args["self"], _first_stripe(strategy)
    if stripe.dim != x.ndim - 2:
        return _run(call, args)
    row_count = mover.evaluate(call.first.shape[-2])
    rows = mover.move(torch.arange(row_count, device=x.device), WHOLE, stripe.at(0))
    offsets = torch.arange(x.shape[-1], device=x.device) - rows[:, None]
    stays = offsets <= args["diagonal"] if call.name == "tril" else offsets >= args["diagonal"]
    return torch.where(stays, x, torch.zeros((), dtype=x.dtype, device=x.device))


def _nll_loss(call: Call, strategy: Strategy, mover: Mover, args: Arguments) -> Any:
    if args["reduction"] == UNREDUCED:
        return _run(call, args)
    target = mover.without_padding(args["target"], _first_stripe(strategy).at(0), filler=args["ignore_index"])
    dtype = args["self"].dtype
    sums = torch.stack(_run(call, args, target=target, reduction=SUMMED))
    total, weight = mover.move(sums.to(torch.promote_types(dtype, torch.float32)), PARTIAL, WHOLE).unbind()
    loss = total / weight if args["reduction"] == AVERAGED else total
    return loss.to(dtype, copy=True), weight.to(dtype, copy=True)


_LOWERINGS: dict[str, Callable[[Call, Strategy, Mover, Arguments], Any]] = {
    **dict.fromkeys(("slice", "slice_backward"), _slice),
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    **dict.fromkeys(("tril", "triu"), _triangle),
    "squeeze": _squeeze,
    "new_empty_strided": _like,
    "mean": _mean,
    LARGEST_MAGNITUDE: _largest_magnitude,
    "nll_loss_forward": _nll_loss,
}
