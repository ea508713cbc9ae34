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

from .as_ops import Function, is_watched, on_whole_tensors

Arguments = dict[str, Any]
Mixer = Callable[[Arguments, Function, Function], Any]  # it gives ``None`` for arguments that it does not cover


def through_parts(name: str, mixer: Mixer, original: Function, convolve: Function, scan: Function) -> Function:
    parameters = inspect.signature(original).parameters
    formals, on_whole = tuple(parameters), on_whole_tensors(name, original)
    defaults = {key: each.default for key, each in parameters.items() if each.default is not each.empty}

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = {**defaults, **dict(zip(formals, args, strict=False)), **kwargs}
        result = mixer(arguments, convolve, scan) if is_watched(list(arguments.values())) else None
        return on_whole(*args, **kwargs) if result is None else result

    return call


def _has_other_tensors(a: Arguments, known: str) -> bool:
    return any(isinstance(value, Tensor) and name not in known.split() for name, value in a.items())


def _selective(a: Arguments, convolve: Function, scan: Function) -> Tensor | None:
    known = "xz conv1d_weight conv1d_bias x_proj_weight delta_proj_weight out_proj_weight out_proj_bias A D delta_bias"
    if _has_other_tensors(a, known) or a["A"].is_complex():
        return None
    x, gate = a["xz"].chunk(2, dim=1)
    x = convolve(x.contiguous(), a["conv1d_weight"].squeeze(1), a["conv1d_bias"], activation="silu")
    rank, state = a["delta_proj_weight"].shape[1], a["A"].shape[1]
    step, into_state, from_state = F.linear(x.mT, a["x_proj_weight"]).split([rank, state, state], dim=-1)
    delta = F.linear(step, a["delta_proj_weight"]).mT
    y = scan(x, delta, a["A"], into_state.mT, from_state.mT, a["D"], gate, a["delta_bias"], a["delta_softplus"])
    bias = None if a["out_proj_bias"] is None else a["out_proj_bias"].to(y.dtype)
    return F.linear(y.mT, a["out_proj_weight"], bias)


def _chunked(a: Arguments, convolve: Function, scan: Function) -> Any:
    known = "zxbcdt conv1d_weight conv1d_bias dt_bias A D initial_states seq_idx rmsnorm_weight outproj_weight"
    heads, groups, convolved = a["A"].shape[0], a["ngroups"], a["conv1d_weight"].shape[0]
    width = heads * (a["headdim"] if a["D"].ndim == 1 else a["D"].shape[1])
    if _has_other_tensors(a, known + " outproj_bias") or a["zxbcdt"].shape[-1] != width + convolved + heads:
        return None
    gate, mixed, step = a["zxbcdt"].split([width, convolved, heads], dim=-1)
    mixed = convolve(mixed.mT, a["conv1d_weight"], a["conv1d_bias"], seq_idx=a["seq_idx"], activation=a["activation"])
    states = (convolved - width) // 2
    x, into_state, from_state = mixed.mT.split([width, states, states], dim=-1)
    result = scan(
        x.unflatten(-1, (heads, -1)),
        step,
        a["A"],
        into_state.unflatten(-1, (groups, -1)),
        from_state.unflatten(-1, (groups, -1)),
        z=gate.unflatten(-1, (heads, -1)) if a["rmsnorm_weight"] is None else None,
        dt_softplus=True,
        **{name: a[name] for name in _PASSED_TO_SCAN},
    )
    y = (result[0] if a["return_final_states"] else result).flatten(-2)
    if a["rmsnorm_weight"] is not None:
        y = _gated_norm(y, gate, a)
    if a["outproj_weight"] is not None:
        y = F.linear(y, a["outproj_weight"], a["outproj_bias"])
    return (y, result[1]) if a["return_final_states"] else y


_PASSED_TO_SCAN = ("chunk_size", "D", "dt_bias", "initial_states", "seq_idx", "dt_limit", "return_final_states")


def _gated_norm(y: Tensor, gate: Tensor, a: Arguments) -> Tensor:
    """The root mean square is that of each group of heads."""
    x, gate = y.float(), F.silu(gate.float())
    x = (x if a["norm_before_gate"] else x * gate).unflatten(-1, (a["ngroups"], -1))
    x = (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + a["rmsnorm_eps"])).flatten(-2) * a["rmsnorm_weight"]
    return (x * gate if a["norm_before_gate"] else x).to(y.dtype)


# Each with the scan that it contains, whose module is also its own.
MIXERS: Mapping[str, tuple[Mixer, str]] = {
    "mamba_inner_fn": (_selective, "selective_scan_fn"),
    "mamba_split_conv1d_scan_combined": (_chunked, "mamba_chunk_scan_combined"),
}
