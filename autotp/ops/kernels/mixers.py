"""Kernels that fuse a whole state-space mixer, written out as the kernels and products that they consist of.

As one op they could not be split, because they sum over all channels in their middle or at their end.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Function, is_watched, on_whole_tensors

Arguments = dict[str, Any]
Mixer = Callable[[Arguments, Function, Function], Any]  # it gives ``None`` for arguments that it does not cover

_SELECTIVE_TENSORS = (
    "xz conv1d_weight conv1d_bias x_proj_weight delta_proj_weight out_proj_weight out_proj_bias A D delta_bias"
)
_CHUNKED_TENSORS = (
    "zxbcdt conv1d_weight conv1d_bias dt_bias A D initial_states seq_idx rmsnorm_weight outproj_weight outproj_bias"
)
_PASSED_TO_SCAN = ("chunk_size", "D", "dt_bias", "initial_states", "seq_idx", "dt_limit", "return_final_states")


def through_parts(name: str, mixer: Mixer, original: Function, convolve: Function, scan: Function) -> Function:
    """A function that does what ``original`` does, by ``mixer`` wherever that covers the arguments."""
    parameters = inspect.signature(original).parameters
    formals = tuple(parameters)
    defaults = {key: formal.default for key, formal in parameters.items() if formal.default is not formal.empty}
    on_whole = on_whole_tensors(name, original)

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = {**defaults, **dict(zip(formals, args, strict=False)), **kwargs}
        result = mixer(arguments, convolve, scan) if is_watched(list(arguments.values())) else None
        return on_whole(*args, **kwargs) if result is None else result

    return call


def _has_other_tensors(given: Arguments, known: str) -> bool:
    return any(isinstance(value, Tensor) and name not in known.split() for name, value in given.items())


def _selective(given: Arguments, convolve: Function, scan: Function) -> Tensor | None:
    """A convolution, the projections that steer the scan, the selective scan, and the output projection."""
    if _has_other_tensors(given, _SELECTIVE_TENSORS) or given["A"].is_complex():
        return None
    x, gate = given["xz"].chunk(2, dim=1)
    x = convolve(x.contiguous(), given["conv1d_weight"].squeeze(1), given["conv1d_bias"], activation="silu")

    step_width = given["delta_proj_weight"].shape[1]
    state_width = given["A"].shape[1]
    projected = F.linear(x.mT, given["x_proj_weight"])
    step, into_state, from_state = projected.split([step_width, state_width, state_width], dim=-1)
    delta = F.linear(step, given["delta_proj_weight"]).mT

    options = (given["delta_bias"], given["delta_softplus"])
    y = scan(x, delta, given["A"], into_state.mT, from_state.mT, given["D"], gate, *options)
    bias = None if given["out_proj_bias"] is None else given["out_proj_bias"].to(y.dtype)
    return F.linear(y.mT, given["out_proj_weight"], bias)


def _chunked(given: Arguments, convolve: Function, scan: Function) -> Any:
    """A convolution and the chunked scan, and then a gated norm and an output projection if they have weights."""
    heads = given["A"].shape[0]
    groups = given["ngroups"]
    head_width = given["headdim"] if given["D"].ndim == 1 else given["D"].shape[1]
    width = heads * head_width
    convolved_width = given["conv1d_weight"].shape[0]
    if _has_other_tensors(given, _CHUNKED_TENSORS) or given["zxbcdt"].shape[-1] != width + convolved_width + heads:
        return None

    gate, mixed, step = given["zxbcdt"].split([width, convolved_width, heads], dim=-1)
    mixed = convolve(
        mixed.mT, given["conv1d_weight"], given["conv1d_bias"], seq_idx=given["seq_idx"], activation=given["activation"]
    )
    state_width = (convolved_width - width) // 2
    x, into_state, from_state = mixed.mT.split([width, state_width, state_width], dim=-1)

    has_norm = given["rmsnorm_weight"] is not None
    result = scan(
        x.unflatten(-1, (heads, -1)),
        step,
        given["A"],
        into_state.unflatten(-1, (groups, -1)),
        from_state.unflatten(-1, (groups, -1)),
        z=None if has_norm else gate.unflatten(-1, (heads, -1)),
        dt_softplus=True,
        **{name: given[name] for name in _PASSED_TO_SCAN},
    )
    y = result[0] if given["return_final_states"] else result
    y = y.flatten(-2)
    if has_norm:
        y = _gated_norm(y, gate, given)
    if given["outproj_weight"] is not None:
        y = F.linear(y, given["outproj_weight"], given["outproj_bias"])
    return (y, result[1]) if given["return_final_states"] else y


def _gated_norm(y: Tensor, gate: Tensor, given: Arguments) -> Tensor:
    """An RMS norm with a gate before or after it. The root mean square is that of each group of heads."""
    x = y.float()
    gate = F.silu(gate.float())
    if not given["norm_before_gate"]:
        x = x * gate
    grouped = x.unflatten(-1, (given["ngroups"], -1))
    grouped = grouped * torch.rsqrt(grouped.square().mean(-1, keepdim=True) + given["rmsnorm_eps"])
    x = grouped.flatten(-2) * given["rmsnorm_weight"]
    if given["norm_before_gate"]:
        x = x * gate
    return x.to(y.dtype)


# Each with the scan that it contains, whose module is also its own.
MIXERS: Mapping[str, tuple[Mixer, str]] = {
    "mamba_inner_fn": (_selective, "selective_scan_fn"),
    "mamba_split_conv1d_scan_combined": (_chunked, "mamba_chunk_scan_combined"),
}
