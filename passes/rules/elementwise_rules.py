"""Rules for ops that treat each element by itself. They can be cut along any dimension."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..call import Call
from .rule import Rule
from .table import rule_of


# Ops with torch's tag "pointwise" get this rule without being named.
@rule_of("_to_copy", "alias", "clone", "copy", "detach", "fill", "lift_fresh_copy", "masked_fill", "where", "zero")
@rule_of("empty_like", "full_like", "ones_like", "zeros_like", "native_dropout", "native_dropout_backward")
@rule_of("elu_backward", "gelu", "gelu_backward", "hardswish", "hardswish_backward", "hardtanh_backward")
@rule_of("leaky_relu_backward", "silu_backward", "softplus_backward", "threshold_backward", "mish_backward")
@rule_of("log_sigmoid_backward", "hardsigmoid_backward", "floor_divide", "__and__", "__or__")
def pointwise(call: Call) -> Rule:
    dims = range(call.result.ndim)
    return Rule(call, dict.fromkeys(call.operands, dims), [dims] * len(call.results), _linear_operands(call))


def _linear_operands(call: Call) -> Sequence[Sequence[str]]:
    if call.name in ("add", "sub") and len(call.operands) == 2:
        return [["self", "other"]]
    if call.name == "mul":
        return [["self"], ["other"]]
    if call.name in ("_to_copy", "alias", "clone", "detach", "div", "neg"):
        dtype = call.result.dtype  # terms that were rounded to float8 would not add up to the rounded sum
        if dtype.is_floating_point and dtype.itemsize > 1 and call.arguments.get("rounding_mode") is None:
            return [["self"]]
    return []


@rule_of("rand_like", "randn_like", "uniform", "normal", "normal_functional", "bernoulli")
def _noise(call: Call) -> Rule | None:
    """Random ops have a rule if they read only their operand's shape."""
    reads_values = call.op is torch.ops.aten.bernoulli.default
    if reads_values or list(call.operands) != ["self"]:
        return None
    return pointwise(call)


@rule_of("empty", "full", "ones", "zeros", "new_empty", "new_full", "new_ones", "new_zeros")
def _constant(call: Call) -> Rule:
    return Rule(call, {}, [range(call.result.ndim)], ignored=["self"])


@rule_of("new_empty_strided")
def _like(call: Call) -> Rule | None:
    return pointwise(call) if call.first.shape == call.result.shape else None
