"""A replacement for torch's fused CPU attention in bfloat16, on processors that have AVX-512 BF16 and no AMX.

There torch's kernel multiplies at the speed of float32, a fifth of what the processor can do.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotp.core import native
from autotp.passes.call import named
from autotp.passes.torch_internals import has_amx

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_TENSORS = ("query", "key", "value", "mask", "out", "grad_out", "grad_query", "grad_key", "grad_value")
_SIZES = ("batch", "heads", "key_heads", "queries", "keys", "width", "causal", "threads")


class _Heads(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), *((name, ctypes.c_int64) for name in ("batch", "head", "position"))]


class _Attention(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in _SIZES),
        ("scale", ctypes.c_double),
        ("logsumexp", ctypes.c_void_p),
        *((name, _Heads) for name in _TENSORS),
    ]


def supported() -> bool:
    library = native.library()
    return library is not None and bool(library.attention_supported())


def replacements() -> dict[Any, Callable[..., Any]]:
    """Decompositions for the fused ops. Each declines a call that the kernel does not cover."""
    return {_FORWARD: _forward, _BACKWARD: _backward} if supported() and not has_amx() else {}


def _covers(a: dict[str, Any]) -> bool:
    query, key, value, mask = a["query"], a["key"], a["value"], a["attn_mask"]
    width = query.shape[-1]
    return (
        all(x is None or x.dtype == torch.bfloat16 for x in (query, key, value, mask))
        and isinstance(width, int)
        and width % 16 == 0
        and not a["dropout_p"]
    )


def _forward(*args: Any, **kwargs: Any) -> Any:
    a = named(_FORWARD, args, kwargs)
    if not _covers(a):
        return NotImplemented
    results = torch.ops.autotp_graph.cpu_attention(
        *(a[k] for k in ("query", "key", "value", "attn_mask", "is_causal", "scale"))
    )
    return tuple(x.transpose(1, 2) for x in results)


def _backward(*args: Any, **kwargs: Any) -> Any:
    a = named(_BACKWARD, args, kwargs)
    if not _covers(a):
        return NotImplemented
    names = ("query", "key", "value", "attn_mask", "is_causal", "scale", "out", "logsumexp", "grad_out")
    return tuple(x.transpose(1, 2) for x in torch.ops.autotp_graph.cpu_attention_backward(*(a[k] for k in names)))


def _launch(function: str, causal: bool, scale: float | None, logsumexp: Tensor, **given: Tensor | None) -> None:
    tensors = {name: x for name, x in given.items() if x is not None}
    (batch, heads, queries, width), (_, key_heads, keys, _) = tensors["query"].shape, tensors["key"].shape
    if tensors["key"].shape != (batch, key_heads, keys, width) or tensors["value"].shape != tensors["key"].shape:
        raise ValueError(f"keys {tensors['key'].shape} and values {tensors['value'].shape} do not fit the queries")
    if "mask" in tensors:
        tensors["mask"] = tensors["mask"].expand(batch, heads, queries, keys)
    tensors = {name: x if x.stride(-1) == 1 else x.contiguous() for name, x in tensors.items()}
    sizes = (batch, heads, key_heads, queries, keys, width, causal, torch.get_num_threads())
    heads_of = {name: _Heads(x.data_ptr(), *x.stride()[:3]) for name, x in tensors.items()}
    problem = _Attention(*sizes, width**-0.5 if scale is None else scale, logsumexp.data_ptr(), **heads_of)
    getattr(native.library(), function)(ctypes.byref(problem))


def _empty_by_position(x: Tensor) -> Tensor:
    """Results are ``(batch, positions, heads, ...)``, which is how the next product reads them."""
    return x.new_empty(x.shape[0], x.shape[2], x.shape[1], x.shape[3])


def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    out = _empty_by_position(query)
    return out, out.new_empty(out.shape[:3], dtype=torch.float32)


def _empty_gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_by_position(query), _empty_by_position(key), _empty_by_position(value)


@torch.library.custom_op("autotp_graph::cpu_attention", mutates_args=())
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    out, logsumexp = _empty_results(query)
    _launch(
        "attention_forward",
        causal,
        scale,
        logsumexp,
        query=query,
        key=key,
        value=value,
        mask=mask,
        out=out.transpose(1, 2),
    )
    return out, logsumexp


@torch.library.custom_op("autotp_graph::cpu_attention_backward", mutates_args=())
def _attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    out: Tensor,
    logsumexp: Tensor,
    grad_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    grads = _empty_gradients(query, key, value)
    tensors = (query, key, value, mask, out, grad_out, *(grad.transpose(1, 2) for grad in grads))
    _launch(
        "attention_backward",
        causal,
        scale,
        logsumexp.transpose(1, 2).contiguous(),
        **dict(zip(_TENSORS, tensors, strict=True)),
    )
    return grads


_attention.register_fake(_empty_results)
_attention_backward.register_fake(_empty_gradients)
