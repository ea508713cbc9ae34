"""What a plan says of a weight that stays whole: the cause, where in the model it lies, and what to do."""

from __future__ import annotations

import re

from torch import fx

from ..operations import operation_of
from ..rules.finding import has_rule
from ..walk import label_of

ONE_RANK = "tp is 1"
WHOLE_ACTIVATIONS = "applied to activations that every rank holds whole"
UNUSED = "not used by the example inputs. Pass example_inputs= that use it"
READ_RAW = (
    "forward reads it, or a weight split with it, other than as an attribute. "
    "Read it from its module at each use, as in self.weight"
)
_SPLIT_ANYWAY = "To split it at the cost of more collectives, set its style in the plan"
_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?![^.])")


def _at(node: fx.Node) -> str:
    """Where the trace says that the node was made, as in ", at blocks.*.mlp (model.py:12)", if it says.

    A block's number becomes ``*``, as in the plan's table, because one traced block stands for all of its kind.
    """
    place = node.meta.get("place")
    if not place:
        return ""
    layer, space, line = place.partition(" ")
    return f", at {_BLOCK_NUMBER.sub('*', layer, count=1)}{space}{line}"


def no_rule(node: fx.Node) -> str:
    operation = operation_of(node)
    if operation and has_rule(operation.op):
        return f"no rule for {label_of(node)} with these arguments{_at(node)}. Call it in a form that its rule covers"
    return f"no rule for {label_of(node)}{_at(node)}. Give it one with autotp.register_rule"


def written(writer: fx.Node) -> str:
    return f"forward writes to it, or to a weight that is split with it{_at(writer)}. Move the write out of forward"


def looked_up_by_position(lookup: fx.Node) -> str:
    return f"looked up by position, not by token{_at(lookup)}. {_SPLIT_ANYWAY}"


def too_few_rows(lookup: fx.Node) -> str:
    return f"too few rows to be worth a collective{_at(lookup)}. {_SPLIT_ANYWAY}"


def no_product_before(product: fx.Node) -> str:
    return f"its input does not come from a product that can be split{_at(product)}. {_SPLIT_ANYWAY}"


def input_is_a_sum(user: fx.Node) -> str:
    return f"its input is a sum over the ranks, and no later product contracts its output{_at(user)}. {_SPLIT_ANYWAY}"


def on_residual_path(user: fx.Node) -> str:
    return f"its input is on the residual path, and no later product contracts its output{_at(user)}. {_SPLIT_ANYWAY}"
