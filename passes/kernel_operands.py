"""Lay out an op's operands in memory as its kernel assumes.

Some kernels take an operand's strides for granted, because in plain PyTorch it comes straight from their own forward.
Here it may be a view of some heads, or have been joined from pieces, and the kernel would silently read other elements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .call import Arguments, op_name, unnamed
from .extents import estimate
from .operations import Op

_BIAS_ALIGNMENT = 8  # elements between the rows of a bias
Arranger = Callable[[Tensor, Arguments], Tensor]  # takes the operand, and all arguments of the call


def run_kernel(op: Op, arguments: Arguments) -> Any:
    """Call the op. An operand is copied only if its kernel could not read it as it is."""
    arrangers = _ARRANGERS.get(op_name(op))
    if arrangers:
        given = [name for name in arrangers if isinstance(arguments.get(name), Tensor)]
        arguments = arguments | {name: arrangers[name](arguments[name], arguments) for name in given}
    args, kwargs = unnamed(op, arguments)
    return op(*args, **kwargs)


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    """Without gaps, and with its dimensions in this order in memory, the outermost first."""
    if x.permute(order).is_contiguous():
        return x
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def _packed(x: Tensor, _: Arguments) -> Tensor:
    return x.contiguous()


def _with_packed_rows(x: Tensor, _: Arguments) -> Tensor:
    return x if estimate(x.stride(-1)) == 1 else x.contiguous()


def _tokens_before_heads(x: Tensor, _: Arguments) -> Tensor:
    return _in_order(x, [0, 2, 1, 3])


def _like_the_query(x: Tensor, arguments: Arguments) -> Tensor:
    strides = [estimate(stride) for stride in arguments["query"].stride()]
    return _in_order(x, [*sorted(range(3), key=lambda dim: -strides[dim]), 3])


def _channels_first_or_last(x: Tensor, _: Arguments) -> Tensor:
    is_last = x.ndim > 3 and estimate(x.stride(1)) == 1
    return _in_order(x, [0, *range(2, x.ndim), 1]) if is_last else x.contiguous()


def _with_aligned_rows(bias: Tensor, _: Arguments) -> Tensor:
    """A dimension that is only expanded stays so, or a mask would take memory for each head."""
    if all(stride % _BIAS_ALIGNMENT == 0 for stride in bias.stride()[:-1]):
        return bias
    length = bias.shape[-1]
    without_repeats = bias[tuple(slice(1) if estimate(stride) == 0 else slice(None) for stride in bias.stride()[:-1])]
    padded = torch.constant_pad_nd(without_repeats.contiguous(), (0, -length % _BIAS_ALIGNMENT))
    return padded[..., :length].expand(bias.shape)


_ATTENTION: dict[str, Arranger] = {
    **dict.fromkeys(("query", "key", "value"), _with_packed_rows),
    **dict.fromkeys(("logsumexp", "lse", "softmax_lse"), _packed),
}
_EFFICIENT = _ATTENTION | {"attn_bias": _with_aligned_rows, "out": _tokens_before_heads}
# cuDNN keeps a plan for each layout of query, key and value, with the strides that these had when it was made.
_CUDNN = _ATTENTION | dict.fromkeys(("out", "grad_out"), _like_the_query)
_NORM: dict[str, Arranger] = dict.fromkeys(("mean", "rstd"), _packed)
_BATCH_NORM: dict[str, Arranger] = {"input": _channels_first_or_last}

_ARRANGERS: dict[str, dict[str, Arranger]] = {
    "_scaled_dot_product_efficient_attention": _EFFICIENT,
    "_scaled_dot_product_efficient_attention_backward": _EFFICIENT,
    "_scaled_dot_product_cudnn_attention": _CUDNN,
    "_scaled_dot_product_cudnn_attention_backward": _CUDNN,
    "_scaled_dot_product_flash_attention": _ATTENTION,
    "_scaled_dot_product_flash_attention_backward": _ATTENTION,
    "_scaled_dot_product_flash_attention_for_cpu": _ATTENTION,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _ATTENTION,
    "_flash_attention_backward": _ATTENTION,
    "torch_attn::_varlen_attn_backward": _ATTENTION,
    "flash_attn::_flash_attn_backward": _ATTENTION,
    "flash_attn::_flash_attn_varlen_backward": _ATTENTION,
    "native_layer_norm_backward": _NORM,
    "_fused_rms_norm_backward": _NORM,
    "cudnn_batch_norm": _BATCH_NORM,
    "cudnn_batch_norm_backward": _BATCH_NORM,
    "miopen_batch_norm": _BATCH_NORM,
    "miopen_batch_norm_backward": _BATCH_NORM,
    "native_group_norm": dict.fromkeys(("input", "weight", "bias"), _packed),
    "native_group_norm_backward": dict.fromkeys(("grad_out", "input", "mean", "rstd", "weight"), _packed),
}
