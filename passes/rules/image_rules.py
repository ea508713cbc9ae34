"""Rules for what convolutional models do between their products. Each treats a channel, ``c``, or a group by itself."""

from __future__ import annotations

from ..call import Call
from .rule import Dims, Part, Rule
from .table import rule_of

_POOLS = ("avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d", "max_pool{}d_with_indices")
_PADS = ("reflection_pad{}d", "replication_pad{}d")
_NEAREST = ("upsample_nearest{}d", "_upsample_nearest_exact{}d")
_SMOOTH = ("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d")
_SMOOTH_AA = ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
RESIZES = (*(name.format(rank) for name in _NEAREST for rank in (1, 2, 3)), *_SMOOTH, *_SMOOTH_AA)
_OVER_SPACE = (*RESIZES, *(name.format(rank) for name in _POOLS + _PADS for rank in (1, 2, 3)))


@rule_of(*_OVER_SPACE, *(f"{name}_backward" for name in _OVER_SPACE))
def _over_space(call: Call) -> Rule:
    """The digit in the op's name counts the dimensions of space, which come last."""
    [space] = (int(letter) for letter in call.name if letter.isdigit())
    dims = ["b", "c", *[None] * space]
    return Rule(call, dict.fromkeys(call.operands, dims), [dims] * len(call.results))


@rule_of("native_group_norm", "native_group_norm_backward")
def _group_norm(call: Call) -> Rule:
    """A rank must hold whole groups. The statistics have a column for each."""
    channels, groups = call["C"], call["group"]
    if groups == 1 or not isinstance(channels, int):
        return Rule(call, {}, [])
    x = [None, "c", *[None] * (call["input"].ndim - 2)]
    statistics = [None, Part("c", repeat=channels // groups, whole_blocks=True) if channels > groups else "c"]
    blocks = {"c": channels // groups}
    if call.is_backward:
        operands: dict[str, Dims] = {"grad_out": x, "input": x, "mean": statistics, "rstd": statistics, "weight": "c"}
        return Rule(call, operands, [x, "c", "c"], linear=[["grad_out"]], blocks=blocks)
    return Rule(call, {"input": x, "weight": "c", "bias": "c"}, [x, statistics, statistics], blocks=blocks)


@rule_of("pixel_shuffle", "pixel_unshuffle")
def _pixel_shuffle(call: Call) -> Rule | None:
    """Each channel of the larger image is a block of the smaller one's."""
    if not isinstance(call.first.shape[-3], int):
        return None
    factor = call["upscale_factor" if call.name == "pixel_shuffle" else "downscale_factor"]
    small, large = (
        ["c", None, None],
        [Part("c", repeat=factor**2, whole_blocks=True) if factor > 1 else "c", None, None],
    )
    operand, result = (small, large) if call.name == "pixel_shuffle" else (large, small)
    return Rule(call, {"self": operand}, [result], linear=[["self"]])
