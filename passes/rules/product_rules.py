"""Rules for products. The factors are those of ``mk,kn->mn``, with ``b`` for a batch and ``e`` for the experts."""

from __future__ import annotations

import torch

from ..call import Call, Spec
from .notation import rule_from
from .rule import Dims, Part, Rule
from .table import rule_of

FLOAT8, FLOAT8_GROUPED = "autotp_graph::float8_mm", "autotp_graph::float8_grouped_mm"
GROUPED = ["_grouped_mm", "transformers::grouped_mm_fallback", FLOAT8_GROUPED]
GROUPED_BACKWARD = "transformers::grouped_mm_fallback_backward"
SCALED = ["_scaled_mm", "_scaled_mm_v2"]
SCALED_GROUPED = ["_scaled_grouped_mm", "_scaled_grouped_mm_v2"]
PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "convolution", *GROUPED, *SCALED, *SCALED_GROUPED)

# The left, the right and the result, by the operands' numbers of dimensions. The groups divide "t".
GROUPED_FORMS = {
    (2, 3): ("tk", "ekn", "tn"),
    (2, 2): ("mt", "tn", "emn"),
    (3, 2): ("emk", "kt", "mt"),
    (3, 3): ("emk", "ekn", "emn"),
}
_PLAIN_RECIPES = ([0], [1])  # one scale for the tensor, or one for each row


def _whole_at(letters: str, whole: str) -> Dims:
    return [None if letter in whole else letter for letter in letters]


@rule_of("mm", "bmm", "addmm", "baddbmm")
def _matmul(call: Call) -> Rule:
    """Dimensions align from the right, so products without a batch have no ``b``."""
    *bias, left, right = call.operands
    operands = {left: "bmk", right: "bkn"} | dict.fromkeys(bias, "bmn")
    return Rule(call, operands, ["bmn"], linear=[[left, *bias], [right, *bias]], summed="k")


@rule_of(FLOAT8)
def _float8(call: Call) -> Rule:
    operands = {"left": "mk", "right": "kn", "left_scale": "mk", "right_scale": "kn"}
    return Rule(call, operands, ["mn"], linear=[["left"], ["right"]], summed="k", rounds=True)


@rule_of("mv")
def _matrix_vector(call: Call) -> Rule:
    return rule_from("mk,k->m; sum k", call, linear=[["self"], ["vec"]])


@rule_of("convolution", "convolution_backward")
def _convolution(call: Call) -> Rule | None:
    if call["groups"] != 1:
        return _grouped_convolution(call)
    space = [None] * (call["input"].ndim - 2)
    x, y = ["b", "k", *space], ["b", "n", *space]
    weight = ["k", "n", *space] if call["transposed"] else ["n", "k", *space]
    if call.is_backward:
        operands = {"grad_output": y, "input": x, "weight": weight}
        return Rule(call, operands, [x, weight, "n"], linear=[["grad_output"]], summed="bn", copied="k")
    return Rule(call, {"input": x, "weight": weight, "bias": "n"}, [y], linear=[["input", "bias"]], summed="k")


def _grouped_convolution(call: Call) -> Rule | None:
    """With as many outputs as inputs, a rank can take whole groups of the channels ``c``."""
    channels, weight_shape = call["input"].shape[1], call["weight"].shape
    if weight_shape[0] != channels or weight_shape[1] * call["groups"] != channels:
        return None
    space = [None] * (call["input"].ndim - 2)
    x, weight = ["b", "c", *space], ["c", None, *space]
    blocks = {"c": weight_shape[1]}
    if call.is_backward:
        operands = {"grad_output": x, "input": x, "weight": weight}
        return Rule(call, operands, [x, weight, "c"], linear=[["grad_output"]], summed="b", blocks=blocks)
    return Rule(call, {"input": x, "weight": weight, "bias": "c"}, [x], blocks=blocks)


@rule_of(*GROUPED)
def _grouped(call: Call) -> Rule | None:
    """Rows sorted by expert, times each one's matrix; or, for the matrices' gradient, each one's sum over its rows."""
    if "bias" in call.operands:
        return None
    left, right, *_ = call.operands
    form = GROUPED_FORMS[call[left].ndim, call[right].ndim]
    left_dims, right_dims, result = (_whole_at(letters, "t") for letters in form)
    apart = "" if "e" in result else "e"
    operands = {left: left_dims, right: right_dims, "right_scale": right_dims}
    rounds = call.name == FLOAT8_GROUPED
    return Rule(call, operands, [result], linear=[[left], [right]], summed="k", apart=apart, rounds=rounds)


@rule_of(GROUPED_BACKWARD)
def _grouped_backward(call: Call) -> Rule:
    left, right, *_ = call.operands
    operands: dict[str, Dims] = {left: [None, "k"], right: "ekn", "grad_output": [None, "n"]}
    return Rule(call, operands, [[None, "k"], "ekn"], linear=[["grad_output"]], summed="n", apart="e")


def scale_names(call: Call) -> tuple[str, str]:
    """The operands that scale the left and the right matrix. The ops named ``_v2`` take lists of them."""
    return ("scale_a", "scale_b") if "scale_a" in call.operands else ("scale_a.0", "scale_b.0")


def _plain_scales(call: Call) -> tuple[Spec, Spec] | None:
    """The two scales, unless they belong to blocks, which a cut might divide, or the result is rounded to float8."""
    recipes = [call.arguments.get(name, [0]) for name in ("recipe_a", "recipe_b")]
    if any(recipe not in _PLAIN_RECIPES for recipe in recipes) or call.arguments.get("contraction_dim"):
        return None
    left, right = (call.operands[name] for name in scale_names(call))
    if left.dtype != torch.float32 or call.result.dtype.itemsize == 1 or "scale_result" in call.operands:
        return None
    return left, right


@rule_of(*SCALED)
def _scaled(call: Call) -> Rule | None:
    scales = _plain_scales(call)
    if scales is None:
        return None
    rows, columns = call.result.shape
    by_tensor = all(set(scale.shape) <= {1} for scale in scales)
    if not by_tensor and (scales[0].shape, scales[1].shape) != ((rows, 1), (1, columns)):
        return None
    left_scale, right_scale = scale_names(call)
    operands: dict[str, Dims] = {"self": "mk", "mat2": "kn", "bias": "n", left_scale: ["m", None], right_scale: "n"}
    return Rule(call, operands, ["mn"], linear=[["self", "bias"]], summed="k")


@rule_of(*SCALED_GROUPED)
def _scaled_grouped(call: Call) -> Rule | None:
    scales = _plain_scales(call)
    if scales is None or "bias" in call.operands:
        return None
    left, right = call["self"], call["mat2"]
    if (scales[0].ndim, scales[1].ndim) != (left.ndim - 1, right.ndim - 1):
        return None
    form = GROUPED_FORMS[left.ndim, right.ndim]
    whole = "te" if "offs" in call.operands else ""
    left_dims, right_dims, result = (_whole_at(letters, whole) for letters in form)
    scale_dims: list[Dims] = [left_dims[:-1], [*right_dims[:-2], right_dims[-1]]]
    if left.ndim == right.ndim == 2:  # each group's scales follow the last group's
        scale_dims = [[Part("m", tiled=True)], [Part("n", tiled=True)]]
    operands = {"self": left_dims, "mat2": right_dims} | dict(zip(scale_names(call), scale_dims, strict=True))
    return Rule(call, operands, [result], linear=[["self"]], summed="k")
