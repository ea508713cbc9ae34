"""Rules for grouped and float8 products. The factors are ``m``, ``k`` and ``n``, and ``e`` for the experts."""

from __future__ import annotations

import torch

from .call import Call, Spec
from .rule import Dims, Part, Rule
from .rule_table import rule_of

GROUPED = ["_grouped_mm", "transformers::grouped_mm_fallback"]
GROUPED_BACKWARD = "transformers::grouped_mm_fallback_backward"
SCALED = ["_scaled_mm", "_scaled_mm_v2"]
SCALED_GROUPED = ["_scaled_grouped_mm", "_scaled_grouped_mm_v2"]

# The left, the right and the result, by the operands' numbers of dimensions. The groups divide "t".
GROUPED_FORMS = {
    (2, 3): ("tk", "ekn", "tn"),
    (2, 2): ("mt", "tn", "emn"),
    (3, 2): ("emk", "kt", "mt"),
    (3, 3): ("emk", "ekn", "emn"),
}
_PLAIN_RECIPES = ([0], [1])  # one scale for the tensor, or one for each row


def _except(letters: str, whole: str) -> Dims:
    return [None if letter in whole else letter for letter in letters]


@rule_of(*GROUPED)
def _grouped(call: Call) -> Rule | None:
    """Rows sorted by expert, times each one's matrix; or, for the matrices' gradient, each one's sum over its rows."""
    if "bias" in call.operands:
        return None
    left, right, *_ = call.operands
    form = GROUPED_FORMS[call[left].ndim, call[right].ndim]
    left_dims, right_dims, result = (_except(letters, "t") for letters in form)
    apart = "" if "e" in result else "e"
    return Rule(call, {left: left_dims, right: right_dims}, [result], [[left], [right]], summed="k", apart=apart)


@rule_of(GROUPED_BACKWARD)
def _grouped_backward(call: Call) -> Rule:
    left, right, *_ = call.operands
    operands: dict[str, Dims] = {left: [None, "k"], right: "ekn", "grad_output": [None, "n"]}
    return Rule(call, operands, [[None, "k"], "ekn"], [["grad_output"]], summed="n", apart="e")


def scale_names(call: Call) -> tuple[str, str]:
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
    if (scales := _plain_scales(call)) is None:
        return None
    rows, columns = call.result.shape
    by_tensor = all(set(scale.shape) <= {1} for scale in scales)
    if not by_tensor and (scales[0].shape, scales[1].shape) != ((rows, 1), (1, columns)):
        return None
    left_scale, right_scale = scale_names(call)
    operands: dict[str, Dims] = {"self": "mk", "mat2": "kn", "bias": "n", left_scale: ["m", None], right_scale: "n"}
    return Rule(call, operands, ["mn"], [["self", "bias"]], summed="k")


@rule_of(*SCALED_GROUPED)
def _scaled_grouped(call: Call) -> Rule | None:
    scales, left, right = _plain_scales(call), call["self"], call["mat2"]
    if scales is None or "bias" in call.operands or (scales[0].ndim, scales[1].ndim) != (left.ndim - 1, right.ndim - 1):
        return None
    form = GROUPED_FORMS[left.ndim, right.ndim]
    left_dims, right_dims, result = (_except(letters, "te" if "offs" in call.operands else "") for letters in form)
    scale_dims: list[Dims] = [left_dims[:-1], [*right_dims[:-2], right_dims[-1]]]
    if left.ndim == right.ndim == 2:  # each group's scales follow the last group's
        scale_dims = [[Part("m", tiled=True)], [Part("n", tiled=True)]]
    operands = {"self": left_dims, "mat2": right_dims} | dict(zip(scale_names(call), scale_dims, strict=True))
    return Rule(call, operands, [result], [["self"]], summed="k")
