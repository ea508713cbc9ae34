"""GPU kernels for the CPU: the libraries' names, schemas and ways of being called, around plain arithmetic.

Each notes in ``HEADS`` how many heads it was given, and fails on a tensor that has no memory.
"""

import contextlib
import inspect
import sys
import types
from unittest import mock

import torch
import torch.nn.functional as F

HEADS = []
DRAWS = []  # a number for each head, from each forward with dropout


def _note(x, dim):
    assert type(x) in (torch.Tensor, torch.nn.Parameter) and x.data_ptr()
    HEADS.append(x.shape[dim])


# flash-attention 2 and 3


def _attend(q, k, v, ends, scale, slopes=None, sinks=None):
    """Causal, on (..., tokens, heads, width). ``ends`` divides packed rows."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    at = torch.arange(q.shape[-3])
    row = torch.zeros_like(at) if ends is None else torch.searchsorted(ends.long(), at, right=True)
    scores = torch.einsum("...she,...the->...hst", q, k) * (scale or q.shape[-1] ** -0.5)
    if slopes is not None:
        scores = scores - slopes[..., None, None] * (at[:, None] - at)
    scores = scores.masked_fill((at[:, None] < at) | (row[:, None] != row), -torch.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks[:, None])
    probabilities = (scores - lse[..., None]).exp()
    return torch.einsum("...hst,...the->...she", probabilities, v).contiguous(), lse.contiguous(), probabilities


def _gradients(a):
    q, k, v, grad = a["q"], a["k"], a["v"], a["dout"]
    scale, group = a["softmax_scale"] or q.shape[-1] ** -0.5, q.shape[-2] // k.shape[-2]
    p = _attend(q, k, v, a.get("cu_seqlens_q"), scale, a.get("alibi_slopes"))[2]
    p = (
        p
        * (_attend(q, k, v, a.get("cu_seqlens_q"), scale, a.get("alibi_slopes"))[1] - a["softmax_lse"]).exp()[..., None]
    )
    k, v = k.repeat_interleave(group, -2), v.repeat_interleave(group, -2)
    sums = (grad * a["out"]).sum(-1).mT.contiguous()
    scores = p * (torch.einsum("...she,...the->...hst", grad, v) - sums[..., None]) * scale
    a["dq"].copy_(torch.einsum("...hst,...the->...she", scores, k))
    a["dk"].copy_(torch.einsum("...hst,...she->...the", scores, q).unflatten(-2, (-1, group)).sum(-2))
    a["dv"].copy_(torch.einsum("...hst,...she->...the", p, grad).unflatten(-2, (-1, group)).sum(-2))
    return sums


def _define(name, formals):
    names = [formal.split()[1].split("=")[0] for formal in formals.split(", ")]
    backward = name.endswith("backward")

    def run(*args):
        a = dict(zip(names, args, strict=False))
        _note(a["q"], -2)
        if backward:
            return _gradients(a)
        if a.get("dropout_p"):
            DRAWS.append(torch.rand(a["q"].shape[-2]))
        options = a.get("cu_seqlens_q"), a["softmax_scale"], a.get("alibi_slopes"), a.get("s_aux")
        return *_attend(a["q"], a["k"], a["v"], *options)[:2], torch.empty(0), torch.zeros(2, dtype=torch.long)

    def shapes(*args):
        q = args[names.index("q")]
        rows = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]))
        return rows if backward else (q.new_empty(q.shape), rows, q.new_empty(0), q.new_empty(2, dtype=torch.long))

    returns = "Tensor" if backward else "(Tensor, Tensor, Tensor, Tensor)"
    written = ("dq", "dk", "dv") if backward else ()
    op = torch.library.custom_op(name, run, mutates_args=written, schema=f"({formals}) -> {returns}")
    op.register_fake(shapes)
    namespace, name = name.split("::")
    return getattr(getattr(torch.ops, namespace), name)


_QKV = "Tensor q, Tensor k, Tensor v"
_SAVED = f"Tensor dout, {_QKV}, Tensor out, Tensor softmax_lse"
_WRITTEN = "Tensor(a!)? dq, Tensor(b!)? dk, Tensor(c!)? dv"
_ROWS = "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k"
_OPTIONS = (
    "float dropout_p, float softmax_scale, bool causal, SymInt window_size_left, SymInt window_size_right, "
    "float softcap, Tensor? alibi_slopes"
)
_STATE = "bool deterministic, Tensor? rng_state=None"
_PADDED = _define("flash_attn::_flash_attn_forward", f"{_QKV}, {_OPTIONS}, bool return_softmax")
_PADDED_BACKWARD = _define("flash_attn::_flash_attn_backward", f"{_SAVED}, {_WRITTEN}, {_OPTIONS}, {_STATE}")
_PACKED = _define("flash_attn::_flash_attn_varlen_forward", f"{_QKV}, {_ROWS}, {_OPTIONS}, bool return_softmax")
_PACKED_BACKWARD = _define(
    "flash_attn::_flash_attn_varlen_backward", f"{_SAVED}, {_WRITTEN}, {_ROWS}, {_OPTIONS}, {_STATE}"
)
_THIRD = _define(
    "flash_attn_3::_flash_attn_forward", f"{_QKV}, Tensor? cu_seqlens_q, float? softmax_scale, Tensor? s_aux"
)
_THIRD_BACKWARD = _define(
    "flash_attn_3::_flash_attn_backward", f"{_SAVED}, Tensor? cu_seqlens_q, {_WRITTEN}, float? softmax_scale"
)


class _Flash2(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, ends, longest, dropout_p, scale, slopes):
        ctx.longest, ctx.options = longest, (dropout_p, scale or q.shape[-1] ** -0.5, True, -1, -1, 0.0)
        op, rows = (_PADDED, ()) if ends is None else (_PACKED, (ends, ends, longest, longest))
        out, lse, _, state = op(q, k, v, *rows, *ctx.options, slopes, False)
        ctx.save_for_backward(q, k, v, out, lse, state, ends, slopes)
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, out, lse, state, ends, slopes = ctx.saved_tensors
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        op, rows = (_PADDED_BACKWARD, ()) if ends is None else (_PACKED_BACKWARD, (ends, ends, *[ctx.longest] * 2))
        op(grad, q, k, v, out, lse, dq, dk, dv, *rows, *ctx.options, slopes, False, state)
        return dq, dk, dv, None, None, None, None, None


class Flash3(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, sinks):
        out, lse, _, _ = _THIRD(q, k, v, None, 0.5, sinks)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, out, lse = ctx.saved_tensors
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        _THIRD_BACKWARD(grad, q, k, v, out, lse, None, dq, dk, dv, 0.5)
        return dq, dk, dv, None


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, alibi_slopes=None):
    return _Flash2.apply(q, k, v, None, 0, dropout_p, softmax_scale, alibi_slopes)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
):
    return _Flash2.apply(q, k, v, cu_seqlens_q, max_seqlen_q, dropout_p, softmax_scale, None)


def use_flash_attention(model):
    from transformers import modeling_flash_attention_utils as utils

    functions = flash_attn_func, flash_attn_varlen_func, None, utils._pad_input, utils._unpad_input
    with mock.patch.object(utils, "_lazy_imports", lambda *_, **__: functions):
        utils.lazy_import_flash_attention("flash_attention_2")
    model.config._attn_implementation = "flash_attention_2"


# Linear attention and state spaces. They are made anew for each test, because autotp replaces them where they stand.


def _scan(decay, update, read, start=None):
    """``decay`` and ``update`` are (batch, tokens, heads, width, state), and ``read`` lacks the width."""
    state, outputs = torch.zeros_like(update[:, 0]) if start is None else start, []
    for t in range(update.shape[1]):
        state = state * decay[:, t] + update[:, t]
        outputs.append((state * read[:, t, :, None]).sum(-1))
    return torch.stack(outputs, 1), state


def _fused_kernels():
    @torch.compiler.disable
    def chunk_gated_delta_rule(
        q, k, v, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens=None
    ):
        _note(v, 2)
        q, k = (F.normalize(x, dim=-1).repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if initial_state is None else initial_state
        outputs = []
        for t in range(v.shape[1]):
            state = state * g[:, t, :, None, None].exp()
            error = (v[:, t] - (state * k[:, t, :, :, None]).sum(-2)) * beta[:, t, :, None]
            state = state + k[:, t, :, :, None] * error[:, :, None]
            outputs.append((state * q[:, t, :, :, None]).sum(-2))
        return torch.stack(outputs, 1), state if output_final_state else None

    def convolve(x, weight, bias):
        _note(x, 1)
        return F.silu(F.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight)))[
            ..., : x.shape[2]
        ]

    def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, initial_states=None, activation=None):
        return convolve(x, weight, bias)

    def select(u, delta, A, B, C, D, z, delta_bias):
        _note(u, 1)
        step = F.softplus(delta.mT + delta_bias)[..., None, None]
        update = step * u.mT[..., None, None] * B.mT[:, :, None, None]
        y, state = _scan((step * A[:, None]).exp(), update, C.mT[:, :, None])
        return (y[..., 0].mT + u * D[:, None]) * F.silu(z), state[:, :, 0]

    def selective_scan_fn(
        u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False
    ):
        y, state = select(u, delta, A, B, C, D, z, delta_bias)
        return (y, state) if return_last_state else y

    def mamba_inner_fn(
        xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, out_proj_weight, out_proj_bias,
        A, B=None, C=None, D=None, delta_bias=None, delta_softplus=True,
    ):  # fmt: skip
        x, z = xz.chunk(2, 1)
        x = convolve(x, conv1d_weight[:, 0], conv1d_bias)
        low, B, C = (x_proj_weight @ x).split([delta_proj_weight.shape[1], A.shape[1], A.shape[1]], 1)
        y, _ = select(x, delta_proj_weight @ low, A, B, C, D, z, delta_bias)
        return F.linear(y.mT, out_proj_weight, out_proj_bias)

    def chunks(x, dt, A, B, C, D, dt_bias, start):
        _note(x, 2)
        B, C = (each.repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (B, C))
        step = F.softplus(dt + dt_bias)[..., None, None]
        y, state = _scan((step * A[:, None, None]).exp(), step * x[..., None] * B[:, :, :, None], C, start)
        return y + x * D[:, None], state

    def mamba_chunk_scan_combined(
        x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None,
        dt_softplus=False, dt_limit=(0.0, float("inf")), return_final_states=False,
    ):  # fmt: skip
        y, state = chunks(x, dt, A, B, C, D, dt_bias, initial_states)
        return (y, state) if return_final_states else y

    def mamba_split_conv1d_scan_combined(
        zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, chunk_size, initial_states=None, seq_idx=None,
        dt_limit=(0.0, float("inf")), return_final_states=False, activation="silu", rmsnorm_weight=None,
        rmsnorm_eps=1e-6, outproj_weight=None, outproj_bias=None, headdim=None, ngroups=1, norm_before_gate=True,
    ):  # fmt: skip
        width = len(A) * headdim
        z, mixed, dt = zxbcdt.split([width, len(conv1d_weight), len(A)], -1)
        mixed = convolve(mixed.mT, conv1d_weight, conv1d_bias).mT
        B, C = mixed[..., width:].unflatten(-1, (2, ngroups, -1)).unbind(2)
        y, _ = chunks(mixed[..., :width].unflatten(-1, (-1, headdim)), dt, A, B, C, D, dt_bias, None)
        y = (y.flatten(2) * F.silu(z)).unflatten(-1, (ngroups, -1))
        y = F.rms_norm(y, y.shape[-1:], eps=rmsnorm_eps).flatten(2) * rmsnorm_weight
        return F.linear(y, outproj_weight, outproj_bias)

    return {
        "fla.ops.gated_delta_rule": [chunk_gated_delta_rule],
        "causal_conv1d": [causal_conv1d_fn],
        "mamba_ssm.ops.selective_scan_interface": [selective_scan_fn, mamba_inner_fn],
        "mamba_ssm.ops.triton.ssd_combined": [mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined],
    }


_IN_TRANSFORMERS = {
    "torch_chunk_gated_delta_rule": "chunk_gated_delta_rule",
    "causal_conv1d_fn": "causal_conv1d_fn",
    "mamba_selective_scan": "selective_scan_fn",
    "mamba_inner_fn": "mamba_inner_fn",
    "mamba2_chunk_scan": "mamba_chunk_scan_combined",
    "mamba2_split_conv1d_scan_combined": "mamba_split_conv1d_scan_combined",
}


def _as_transformers_calls(implementation):
    accepted = tuple(inspect.signature(implementation).parameters)
    return lambda *args, **kwargs: implementation(*args, **{k: x for k, x in kwargs.items() if k in accepted})


@contextlib.contextmanager
def fused_kernels(model):
    """As if the libraries had been installed when the model's code was imported."""
    libraries, source = _fused_kernels(), sys.modules[type(model).__module__]
    functions = {function.__name__: function for each in libraries.values() for function in each}
    used = {name: _as_transformers_calls(functions[x]) for name, x in _IN_TRANSFORMERS.items() if name in vars(source)}
    before = {name: sys.modules[name] for name in libraries if name in sys.modules}
    for name, each in libraries.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update({function.__name__: function for function in each})
    try:
        with mock.patch.multiple(source, **used):
            yield
    finally:
        for name in libraries:
            del sys.modules[name]
        sys.modules.update(before)
