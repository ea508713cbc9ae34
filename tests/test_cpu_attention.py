"""The bfloat16 attention kernel, against float64 and against torch's kernel."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotp.core import native
from autotp.runtime import cpu_attention

OURS = cpu_attention._forward, cpu_attention._backward
TORCH = cpu_attention._FORWARD, cpu_attention._BACKWARD
needs_processor = pytest.mark.skipif(not cpu_attention.supported(), reason="needs AVX-512 BF16")


def run(kernels, tensors, mask, causal, scale, dtype=torch.bfloat16):
    grad, *inputs = (x.to(dtype) for x in tensors)
    options = {"attn_mask": None if mask is None else mask.to(dtype), "scale": scale}
    out, logsumexp = kernels[0](*inputs, 0.0, causal, **options)
    return out, logsumexp, *kernels[1](grad, *inputs, out, logsumexp, 0.0, causal, **options)


def test_the_library_was_built():
    assert native.library().attention_supported() in (0, 1)


@needs_processor
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 3), st.sampled_from([16, 64, 80])),
    st.tuples(*[st.sampled_from([1, 5, 16, 63, 64, 67, 150])] * 2),
    st.sampled_from(["none", "causal", "hide", "bias"]),
    st.sampled_from([None, 0.7]),
    st.booleans(),
)
def test_as_accurate_as_torch(sizes, lengths, masking, scale, transposed):
    torch.manual_seed(0)
    (rows, key_heads, group, width), (queries, keys) = sizes, lengths
    shapes = [(key_heads * group, queries)] * 2 + [(key_heads, keys)] * 2
    tensors = [torch.randn(rows, length, heads, width).bfloat16().transpose(1, 2) for heads, length in shapes]
    tensors = tensors if transposed else [x.contiguous() for x in tensors]
    mask = {
        "hide": torch.zeros(rows, 1, queries, keys).masked_fill(torch.rand(rows, 1, queries, keys) < 0.5, -torch.inf),
        "bias": (8 * torch.randn(1, key_heads * group, 1, keys)).bfloat16(),
    }.get(masking)
    arguments = tensors, mask, masking == "causal", scale
    for ours, theirs, exact in zip(
        run(OURS, *arguments), run(TORCH, *arguments), run(TORCH, *arguments, torch.float64), strict=True
    ):
        assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
        assert (ours - exact).norm() <= 1.25 * (theirs - exact).norm() + 2**-9 * exact.norm() + 1e-4


@needs_processor
def test_nan_is_passed_on():
    tensors = [torch.randn(1, 1, 20, 16) for _ in range(4)]
    tensors[1][0, 0, 3, 0] = torch.nan
    out, _, grad_query, *_ = run(OURS, tensors, None, False, None)
    assert out.isnan().any(-1).flatten().nonzero().flatten().tolist() == [3] and grad_query[0, 0, 3].isnan().all()
