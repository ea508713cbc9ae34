"""Tell the user, once for each cause, where a model runs more slowly than it could and what would help."""

from __future__ import annotations

import sys
import warnings
from typing import NamedTuple

from torch import fx

from autotp.core import places
from autotp.core.errors import SlowPathWarning
from autotp.passes.torch_internals import running_backward_node


class WhyGathered(NamedTuple):
    """Why an op or a kernel got whole tensors where the ranks held pieces, and how to avoid that."""

    problem: str
    remedy: str


_NOT_ON_PIECES = "cannot run on the pieces it was given"
NO_RULE = WhyGathered("has no sharding rule", "Give it one with autotp.register_rule")
NEEDS_WHOLE = WhyGathered(
    _NOT_ON_PIECES,
    "Write that step so that it does not mix or index the dimension that is cut, "
    "or make the weights before it replicated in the plan",
)
WRITES_IN_PLACE = WhyGathered(_NOT_ON_PIECES, "Use the form of the op that returns a new tensor")
SHAPE_FROM_DATA = WhyGathered(_NOT_ON_PIECES, "Use torch.where or masked_fill in place of indexing with a mask")
READS_VALUES = WhyGathered(_NOT_ON_PIECES, "Reduce to one number first, as in (a == b).all()")
ATTENDS_TO_ALL = WhyGathered(
    "cannot run on a stripe of the tokens",
    "Choose a tp and a cp whose product divides the key heads, or use scaled_dot_product_attention without dropout",
)
NOT_AN_OP = WhyGathered(
    NO_RULE.problem, "Wrap the call in torch.library.custom_op, and give that op a rule with autotp.register_rule"
)


class SlowPaths:
    """The warnings of one model. The stack is read only for a cause that is new."""

    def __init__(self) -> None:
        self._causes: set[str] = set()

    def warn_once(self, cause: str, message: str, node: fx.Node | None = None) -> None:
        """Warn with a message that ends in its remedy. The place is that of ``node``, or of the code that runs now."""
        if cause in self._causes:
            return
        self._causes.add(cause)
        text = f"autotp: {message}. Seen {_place(node)}. The numbers are still right."
        warnings.warn(text, SlowPathWarning, stacklevel=2)

    def warn_of_gather(self, op: object, why: WhyGathered, node: fx.Node | None = None) -> None:
        """Warn that the inputs of an op, or of a kernel that is described in words, are gathered."""
        name = str(op)
        if name not in self._causes:
            self.warn_once(name, f"{name} {why.problem}, so its inputs are gathered from all ranks. {why.remedy}", node)


def _place(node: fx.Node | None) -> str:
    """The user's layer and line, as in ``in blocks.0.mlp at model.py:12``, as far as they can be found."""
    top = sys._getframe()
    layer = places.running_layer(top)
    line = places.model_line(top)
    if node is not None:  # its graph is being compiled, so the stack leads as far as its region
        nodes = [node, *node.all_input_nodes]  # a node that autotp added has no place of its own
        layer = places.traced_layer(nodes, region=layer)
        line = places.traced_line(nodes) or line
    if layer is None:
        backward_node = running_backward_node()
        layer = f"backward ({backward_node})" if backward_node else "code outside the model"
    return f"in {layer} at {line}" if line else f"in {layer}"
