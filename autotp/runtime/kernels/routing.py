"""Wrap every kernel function that a sharded model may call with split tensors."""

from __future__ import annotations

from autotp.ops.kernels.routing import route, route_fused_kernels

from . import flex


def route_kernels() -> None:
    """Wrap the kernels that the planner wraps, and FlexAttention. On plain tensors each does what it did."""
    route_fused_kernels()
    route("torch.nn.attention.flex_attention", "flex_attention", flex.on_split_tensors)
