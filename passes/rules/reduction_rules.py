"""Rules for ops that take statistics over some dimensions: reductions, softmax, norms and the loss."""

from __future__ import annotations

from ..call import Call, Spec
from .dimensions import dim_argument, dims_argument, dropping, whole_at
from .elementwise_rules import pointwise
from .rule import Dims, Rule
from .table import rule_of

EXTREMES = ("amax", "amin", "max", "min")
LARGEST_MAGNITUDE = "autotp_graph::absmax"


@rule_of(*EXTREMES, "sum", "mean", "logsumexp", "all", "any", "argmax", "argmin", "linalg_vector_norm")
@rule_of("std", "var", "var_mean")
def _reduction(call: Call) -> Rule | None:
    if "other" in call.operands:  # the maximum or minimum of two tensors
        return pointwise(call)
    ndim = call.first.ndim
    reduced = dims_argument(call)
    result = whole_at(ndim, reduced) if call.result.ndim == ndim else dropping(ndim, reduced)
    results = [result] * len(call.results)
    if call.name in ("sum", "mean") and call.result.dtype.is_floating_point:
        return Rule(call, {"self": range(ndim)}, results, linear=[["self"]], summed=reduced)
    is_extreme = call.name in EXTREMES and len(call.results) == 1  # without its position
    if (is_extreme or call.name == "logsumexp") and call.first.dtype.is_floating_point:
        return Rule(call, {"self": range(ndim)}, results, coupled=reduced, idempotent=is_extreme)
    return Rule(call, {"self": whole_at(ndim, reduced)}, results)


@rule_of(LARGEST_MAGNITUDE)
def _largest_magnitude(call: Call) -> Rule:
    dims = range(call.first.ndim)
    return Rule(call, {"x": dims}, [dims], coupled=call["dim"], idempotent=True)


@rule_of("_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data", "_log_softmax_backward_data")
def _softmax(call: Call) -> Rule:
    dims = range(call.first.ndim)
    return Rule(call, dict.fromkeys(call.operands, dims), [dims], coupled=[dim_argument(call)])


@rule_of("native_layer_norm", "_fused_rms_norm", "native_layer_norm_backward", "_fused_rms_norm_backward")
def _norm(call: Call) -> Rule:
    dims = range(call.first.ndim)
    first_feature = len(dims) - len(call["normalized_shape"])
    rows, features = dims[:first_feature], dims[first_feature:]
    operands = dict.fromkeys(call.operands, dims)
    if call.is_backward:
        return Rule(call, operands, [dims, features, features], linear=[["grad_out"]], summed=rows, coupled=features)
    return Rule(call, operands, [dims] * 3, coupled=features)


@rule_of("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit")
@rule_of("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training", "_batch_norm_no_update")
@rule_of("_batch_norm_with_update", "_batch_norm_with_update_functional", "batch_norm_backward")
@rule_of("native_batch_norm_backward", "cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def _batch_norm(call: Call) -> Rule:
    """Each channel is normalised by itself."""
    x = call["input"]

    def dims_of(spec: Spec | None) -> Dims:
        if spec and spec.ndim == x.ndim:
            return [None, "c"] + [None] * (x.ndim - 2)
        if spec and spec.shape == x.shape[1:2] and spec.dtype.is_floating_point:
            return ["c"]
        return []  # statistics that were not computed are empty, and cuDNN's workspace is bytes

    operands = {name: dims_of(spec) for name, spec in call.operands.items()}
    # A workspace fits only the channels that forward had.
    has_workspace = "reserve" in call.operands or "reserveSpace" in call.operands
    pinned = "save_mean" if has_workspace and operands.get("save_mean") else None
    return Rule(call, operands, [dims_of(result) for result in call.results], pinned=pinned)


@rule_of("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
def _nll_loss(call: Call) -> Rule:
    """Only the classes, ``c``, can be cut."""
    ndim = call["self"].ndim
    scores = [None, "c", None, None][:ndim] if ndim > 1 else ["c"]
    if call.is_backward:
        return Rule(call, {"self": scores, "weight": "c"}, [scores])
    return Rule(call, {"self": scores, "weight": "c"}, [], coupled="c")
