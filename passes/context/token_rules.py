"""The rules by which ops run on stripes. They are tp's own, but for a few ops whose tokens tp never cuts."""

from __future__ import annotations

from collections.abc import Callable

from ..boundary import SHARD, UNSHARD, decode
from ..call import Call
from ..rules.attention_rules import FLEX
from ..rules.dimensions import whole_at
from ..rules.elementwise_rules import pointwise
from ..rules.finding import rule_for
from ..rules.product_rules import GROUPED, GROUPED_BACKWARD, SCALED, SCALED_GROUPED
from ..rules.reduction_rules import LARGEST_MAGNITUDE
from ..rules.rule import Dims, Rule

_HEAD_ARGUMENTS = {"score_mod": 2, "score_mod_backward": 2, "mask_mod": 1}


def token_rule(call: Call) -> Rule | None:
    if call.op in (SHARD, UNSHARD):
        placement, _ = decode(call["where"])
        dims = whole_at(call.first.ndim, [placement.dim])
        return Rule(call, dict.fromkeys(call.operands, dims), [dims], linear=[list(call.operands)])
    return _RULES.get(call.name, rule_for)(call)


def _embedding_backward(call: Call) -> Rule | None:
    if call["scale_grad_by_freq"]:
        return None
    tokens = list(range(call["indices"].ndim))
    operands: dict[str, Dims] = {"grad_output": [*tokens, None], "indices": tokens}
    return Rule(call, operands, [[None, None]], linear=[["grad_output"]], summed=tokens)


def _nll_loss(call: Call) -> Rule | None:
    """Forward sums over the ranks by itself, since a mean needs the total weight."""
    if call["self"].ndim != 2:
        return None
    per_token = "t" if call["reduction"] == 0 else ""
    operands: dict[str, Dims] = {"self": ["t", None], "target": "t", "grad_output": per_token}
    return Rule(call, operands, [["t", None]] if call.is_backward else [per_token, ""], copied="t")


def _largest_magnitude(call: Call) -> Rule:
    """It compares the ranks' results by itself."""
    dims = range(call.first.ndim)
    return Rule(call, {"x": dims}, [dims], copied=call["dim"])


def _slice(call: Call) -> Rule | None:
    return pointwise(call) if call.first.shape == call.result.shape else rule_for(call)


def _triangle(call: Call) -> Rule:
    dims = whole_at(call.first.ndim, [call.first.ndim - 1])
    return Rule(call, {"self": dims}, [dims])


def _flex(call: Call) -> Rule | None:
    """Its functions would be told a head's number on this rank, so they must not ask for it."""
    functions = call.given | {"mask_mod": call.given["block_mask"][-1]}
    for name, position in _HEAD_ARGUMENTS.items():
        graph = getattr(functions.get(name), "graph", None)
        if name in functions and (graph is None or graph.find_nodes(op="placeholder")[position].users):
            return None
    return rule_for(call)


def _no_rule(call: Call) -> None:
    return None


_RULES: dict[str, Callable[[Call], Rule | None]] = {
    "embedding_dense_backward": _embedding_backward,
    LARGEST_MAGNITUDE: _largest_magnitude,
    **dict.fromkeys(("nll_loss_forward", "nll_loss_backward"), _nll_loss),
    **dict.fromkeys(("slice", "slice_backward"), _slice),
    **dict.fromkeys(("tril", "triu"), _triangle),
    **dict.fromkeys(FLEX, _flex),
    # These kernels need sizes that are aligned, which a stripe's need not be.
    **dict.fromkeys((*GROUPED, GROUPED_BACKWARD, *SCALED_GROUPED, *SCALED), _no_rule),
}
