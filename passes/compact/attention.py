"""Causal attention on rows of different lengths, by the kernel that torch's flash attention has for them."""

from __future__ import annotations

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .ops import causal_mask
from .per_token import example_of

ROUNDED_TO = 16  # tokens. Those that are added for it make one more row
_WIDEST_HEAD = 256


def has_kernel(device: torch.device) -> bool:
    is_enabled = device.type == "cuda" and torch.backends.cuda.flash_sdp_enabled()
    return is_enabled and torch.cuda.get_device_capability(device) >= (8, 0)


def _formals(  # type: ignore[no-untyped-def]
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
) -> None:
    """The arguments of ``scaled_dot_product_attention``, which shows none itself."""


def causal_call(node: fx.Node) -> dict[str, Any] | None:
    """The arguments of a node that the kernel could replace, with ``causal_mask``'s node for its mask."""
    if node.target is not F.scaled_dot_product_attention:
        return None
    given = dict(inspect.signature(_formals).bind(*node.args, **node.kwargs).arguments)
    mask = given.get("attn_mask")
    while getattr(mask, "target", None) is operator.getitem and _is_whole_of_its_operand(mask):
        mask = mask.args[0]  # type: ignore[union-attr]
    if getattr(mask, "target", None) is not causal_mask or given.get("dropout_p") or given.get("is_causal"):
        return None
    operands = [example_of(given[name]) for name in ("query", "key", "value")]
    widths = {str(x.shape[-1]) for x in operands}  # as text, which adds no guard
    width = operands[0].shape[-1]
    fits = len(widths) == 1 and isinstance(width, int) and width % 8 == 0 and width <= _WIDEST_HEAD
    is_half = example_of(node).dtype in (torch.bfloat16, torch.float16)
    return (
        given | {"attn_mask": mask} if fits and is_half and str(operands[1].shape) == str(operands[2].shape) else None
    )


def _is_whole_of_its_operand(node: Any) -> bool:
    whole, index = node.args
    is_sliced = all(
        isinstance(each, slice) or each is Ellipsis for each in (index if type(index) is tuple else [index])
    )
    return is_sliced and str(getattr(example_of(whole), "shape", None)) == str(example_of(node).shape)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rows: Any, scale: float | None, dtype: torch.dtype
) -> Tensor:
    """Operands and result are compact, as ``(1, heads, tokens, width)``. ``rows`` has the fields of ``Sequences``.

    The kernel lets a row's last query see its last key, so a row may have keys for which it has no queries.
    """
    keys, query_ends, key_ends = rows
    query, key, value = (x.to(dtype).squeeze(0).transpose(0, 1) for x in (query, key, value))
    key, value = key.index_select(0, keys), value.index_select(0, keys)
    longest = mask.shape[-1] + ROUNDED_TO
    output, *_ = torch.ops.aten._flash_attention_forward(
        query.contiguous(), key, value, query_ends, key_ends, longest, longest, 0.0, True, False, scale=scale
    )
    return output.transpose(0, 1).unsqueeze(0)
