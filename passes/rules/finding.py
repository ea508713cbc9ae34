"""Find the rule of any op. An op without one runs on whole tensors."""

from __future__ import annotations

import torch

from .. import torch_internals as internals
from ..call import Call, op_name
from ..operations import Op
from . import attention_rules, fused_kernels, image_rules, lookup_rules, movement_rules, product_rules, reduction_rules  # noqa: F401  they add their rules
from .elementwise_rules import pointwise
from .rule import Rule
from .table import RULES, USER_RULES


def has_built_in_rule(op: Op) -> bool:
    return op_name(op) in RULES or torch.Tag.pointwise in op.tags


def has_rule(op: Op) -> bool:
    return has_built_in_rule(op) or op in USER_RULES


def rule_for(call: Call) -> Rule | None:
    """The rule of this call. An op that has rules may still have none for these arguments."""
    if call.op in USER_RULES:
        return USER_RULES[call.op](call)
    if not has_built_in_rule(call.op) or not any(call.results) or internals.is_out_variant(call.op):
        return None
    return RULES.get(call.name, pointwise)(call)
