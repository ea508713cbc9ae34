"""The real kernels, on two ranks that share one GPU."""

import copy
import warnings

import kernel_models
import pytest
import torch
import torch.nn.functional as F
import transformers
from kernel_models import Attention
from testbed import compare, models
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

import autotp
from autotp.passes.call import name_of
from autotp.planner import tracing

pytestmark = pytest.mark.gpu
DEVICE, HALF = "cuda", 0.05  # the second is the tolerance in bfloat16


def in_full_precision(function, *args):
    warnings.filterwarnings("ignore", "flex_attention called without")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        function(*args)


def assert_split(reference, batch, how, tolerance=HALF):
    return kernel_models.assert_split(reference, batch, how, gathers=None, share=0.85, tolerance=tolerance)


def in_half(attend, key_heads, *rest):
    model = Attention(attend, 4, key_heads, 64).to(DEVICE, torch.bfloat16)
    return model, (torch.randn(2, 67, 16, device=DEVICE, dtype=torch.bfloat16), *rest)


def test_the_plan_is_traced_for_the_gpu():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=512)).bfloat16()
    kernels = {name for name in map(name_of, tracing.trace(model, None).graph.nodes) if "attention" in name}
    assert kernels and not any("cpu" in name for name in kernels)
    plan = autotp.plan(model, 2)
    assert plan["model.layers.1.self_attn.q_proj.weight"].style == "column" and "all-reduce" in str(plan)


def causal(module, q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def biased(module, q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    distance = torch.arange(q.shape[2], device=q.device).to(q.dtype) / 16
    bias = (module.learned[:, None, None] * (distance[:, None] - distance))[None]
    return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2)


def attention(backend, attend, key_heads, how):
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        assert_split(*in_half(attend, key_heads), how)


@pytest.mark.parametrize("how", ["inductor", "eager"])
@pytest.mark.parametrize(
    ("backend", "attend", "key_heads"), [("FLASH", causal, 1), ("CUDNN", causal, 2), ("EFFICIENT", biased, 4)]
)
def test_scaled_dot_product_attention(ranks, backend, attend, key_heads, how):
    ranks(2, in_full_precision, attention, backend, attend, key_heads, how)


def with_dropout(module, q, k, v, keep):
    """A mask whose rows are not a multiple of 8 long must reach the kernel as torch padded it."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, keep, 0.5, keep is None).transpose(1, 2)


def dropout(backend):
    """The output is linear in the values, so their gradient fits the loss only if backward redraws the same mask."""
    keep = torch.ones(2, 1, 67, 67, dtype=torch.bool, device=DEVICE).tril() if backend == "EFFICIENT" else None
    model, batch = in_half(with_dropout, 4, keep)
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        autotp.compile(model, 2, example_inputs=batch)
        output = model(*batch).float() - batch[0] - autotp.get_full_param(model.out.bias)
        loss = output.square().sum() / 2
        loss.backward()
    parts = (autotp.get_full_param(p).float() * autotp.get_full_grad(p) for p in model.v.parameters())
    compare.assert_close(sum(part.sum() for part in parts), 2 * loss.detach(), tolerance=HALF)


@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attention_dropout(ranks, backend):
    ranks(2, in_full_precision, dropout, backend)


def flex_attention(heads, key_heads, mask_heads, how):
    case = kernel_models.flex_case(heads, key_heads, mask_heads, tokens=256, head_width=16, device=DEVICE)
    assert_split(*case, how, tolerance=2e-3)


@pytest.mark.parametrize(("heads", "key_heads", "mask_heads"), [(6, 3, 6), (4, 1, None)])
def test_flex_attention(ranks, heads, key_heads, mask_heads):
    ranks(2, in_full_precision, flex_attention, heads, key_heads, mask_heads, "inductor")


def packed(module, q, k, v, ends):
    return varlen.varlen_attn(*(x.flatten(0, 1) for x in (q, k, v)), ends, ends, 100, 100).view_as(q)


def variable_lengths(how):
    assert_split(*in_half(packed, 4, torch.tensor([0, 34, 134], dtype=torch.int32, device=DEVICE)), how)


@pytest.mark.parametrize("how", ["inductor", "eager"])
def test_varlen_attention(ranks, how):
    ranks(2, in_full_precision, variable_lengths, how)


@pytest.mark.parametrize("how", ["compiled", "eager"])
def test_batch_norm(ranks, how):
    ranks(2, in_full_precision, kernel_models.assert_batch_norm_is_split, how, DEVICE, None)


def normalised(how):
    reference = models.Mlp(torch.nn.RMSNorm(64), hidden=64).to(DEVICE)
    assert_split(reference, (torch.randn(8, 16, device=DEVICE),), how, compare.TOLERANCE)


@pytest.mark.parametrize("how", ["compiled", "eager"])
def test_fused_rms_norm(ranks, how):
    ranks(2, in_full_precision, normalised, how)


def float8(recipe, how):
    assert_split(*kernel_models.float8_case(recipe, False, DEVICE, torch.bfloat16), how)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_float8_training(ranks, recipe):
    """Not through Inductor, which skips the roundings to bfloat16 and so rounds to other float8 values."""
    pytest.importorskip("torchao")
    ranks(2, in_full_precision, float8, recipe, "compiled")


def recurrent(module, q, k, v):
    from fla.ops import gated_delta_rule

    gates = {"g": F.logsigmoid(q[..., 0].float()), "beta": k[..., 0].sigmoid()}
    return gated_delta_rule.fused_recurrent_gated_delta_rule(q, k, v, **gates, use_qk_l2norm_in_kernel=True)[0]


def chunked(module, q, k, v):
    from fla.ops import kda

    return kda.chunk_kda(q, k, v, F.logsigmoid(q.float()), k[..., 0].sigmoid(), use_qk_l2norm_in_kernel=True)[0]


def linear_attention(attend):
    import fla.ops.gated_delta_rule
    import fla.ops.kda  # noqa: F401

    reference, batch = in_half(attend, 4)
    if attend is chunked:
        assert_split(reference, batch, "compiled")
        return
    model = autotp.compile(copy.deepcopy(reference), 2, example_inputs=batch, inductor=False)
    with torch.no_grad():  # this kernel has no backward
        compare.assert_close(model(*batch), reference(*batch), tolerance=HALF)
    assert compare.parameter_share(model, reference) < 0.6


@pytest.mark.parametrize("attend", [recurrent, pytest.param(chunked, marks=pytest.mark.slow)])
def test_linear_attention(ranks, attend):
    pytest.importorskip("fla")
    ranks(2, in_full_precision, linear_attention, attend)
