"""The kernels that GPU users run are given pieces. Those that need a GPU are stood in for."""

import copy
import ctypes
import math
import types
import warnings
from unittest import mock

import compare
import kernel_models
import models
import pytest
import stand_ins
import torch
import torch.distributed as dist
from kernel_models import Attention, assert_split
from torch import nn
from torch.nn.attention import flex_attention as flex

import autotp


def flex_on_cpu():
    """torch has FlexAttention's backward for the CPU only unfused, and refuses to use it."""
    warnings.filterwarnings("ignore", "flex_attention called without")
    return mock.patch.object(flex, "_validate_device", lambda *_: None)


def flex_attention(heads, key_heads, mask_heads, how):
    with flex_on_cpu():
        assert_split(*kernel_models.flex_case(heads, key_heads, mask_heads), how, share=0.85)


@pytest.mark.parametrize(
    ("heads", "key_heads", "mask_heads", "how"), [(6, 3, 6, "compiled"), (4, 1, None, "compiled"), (4, 2, 4, "eager")]
)
def test_flex_attention(ranks, heads, key_heads, mask_heads, how):
    ranks(2, flex_attention, heads, key_heads, mask_heads, how)


def scores_by_head(module, q, k, v, blocks):
    slopes = module.slopes
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return flex.flex_attention(q, k, v, lambda s, b, h, m, n: s + slopes[h] * (n - m), blocks).transpose(1, 2)


def flex_with_inductor():
    reference, batch = Attention(scores_by_head, 4, 4, 8), kernel_models.flex_case(4, 4, 4)[1]
    model = autotp.compile(copy.deepcopy(reference), 2, example_inputs=batch, inductor=True)
    with torch.no_grad(), flex_on_cpu():
        compare.assert_close(model(*batch), reference(*batch))
    assert compare.parameter_share(model, reference) < 0.6


@pytest.mark.slow
def test_flex_attention_through_inductor(ranks):
    ranks(2, flex_with_inductor)


def flex_in_transformers():
    (reference, batch), (model, _) = compare.build("llama"), compare.build("llama", attention="flex_attention")
    assert autotp.plan(model, 2).to_json() == autotp.plan(reference, 2).to_json()
    with flex_on_cpu(), mock.patch("transformers.masking_utils.create_block_mask", uncompiled_mask):
        compare.assert_same_step(autotp.compile(model, 2, inductor=False), reference, batch)


def uncompiled_mask(_compile, **options):
    return flex.create_block_mask(**options)


def test_flex_attention_in_transformers(ranks):
    ranks(2, flex_in_transformers)


def with_slopes(module, q, k, v):
    return stand_ins.flash_attn_func(q, k, v, alibi_slopes=module.slopes)


def with_sinks(module, q, k, v):
    return stand_ins.Flash3.apply(q, k, v, module.slopes)


def flash_attention(attend, key_heads, how):
    stand_ins.HEADS.clear()
    assert_split(Attention(attend, 4, key_heads), (torch.randn(2, 5, 16),), how, share=0.85)
    assert stand_ins.HEADS == [2, 2, 4, 4, 2, 2]  # forward and backward: split, whole, split


@pytest.mark.parametrize("how", ["compiled", "eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("attend", "key_heads"), [(with_slopes, 1), (with_sinks, 2)])
def test_flash_attention(ranks, attend, key_heads, how):
    ranks(2, flash_attention, attend, key_heads, how)


def flash_in_transformers(rows, how="compiled"):
    reference, batch = compare.build("llama")
    stand_ins.use_flash_attention(reference)
    ids = batch["input_ids"]
    if rows == "padded":
        batch["attention_mask"] = (
            torch.arange(ids.shape[1]) < ids.shape[1] - 3 * torch.arange(len(ids))[:, None]
        ).long()
    else:
        ends = torch.tensor([0, 3, ids.shape[1]], dtype=torch.int32)
        batch = {"input_ids": ids[:1], "labels": ids[:1], "cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
        batch |= dict.fromkeys(("max_length_q", "max_length_k"), ids.shape[1] - 3)
    model = compare.compiled_copy(reference, inductor=how == "inductor")
    compare.assert_same_step(model, reference, batch)
    stand_ins.HEADS.clear()
    compare.step(model, batch)
    assert set(stand_ins.HEADS) == {4}


@pytest.mark.parametrize("rows", ["padded", "packed"])
def test_flash_attention_in_transformers(ranks, rows):
    ranks(2, flash_in_transformers, rows)


@pytest.mark.slow
def test_padded_flash_attention_through_inductor(ranks):
    ranks(2, flash_in_transformers, "padded", "inductor")


@pytest.mark.parametrize("how", ["compiled", "eager"])
def test_batch_norm(ranks, how):
    ranks(2, kernel_models.assert_batch_norm_is_split, how)


def float8(recipe, emulate, how):
    # A scale from one rank's piece alone would be wrong by the rounding of float8, which is several percent.
    reference, batch = kernel_models.float8_case(recipe, emulate)
    model = assert_split(reference, batch, how, gathers=None, share=0.55)
    gathered = compare.measure(lambda: compare.step(model, batch)).gathered
    assert max(map(math.prod, gathered)) <= (1 if recipe == "tensorwise" else 32), "only maxima are exchanged"


@pytest.mark.parametrize(
    ("recipe", "emulate", "how"),
    [("tensorwise", False, "compiled"), ("rowwise", True, "compiled"), ("tensorwise", False, "eager")],
)
def test_float8_training_has_the_scales_of_one_device(ranks, recipe, emulate, how):
    pytest.importorskip("torchao")
    ranks(2, float8, recipe, emulate, how)


def fused(name, training, how):
    reference, batch = compare.build(name)
    with stand_ins.fused_kernels(reference):
        reference.train(training)
        model = (autotp.shard if how == "eager" else autotp.compile)(copy.deepcopy(reference), 2, inductor=False)
        compare.assert_same_step(model, reference, batch)
        counts = []
        for each in (model, reference):
            stand_ins.HEADS.clear()
            compare.step(each, batch)
            counts.append(sorted(set(stand_ins.HEADS)))
    assert all(ours < 0.6 * theirs for ours, theirs in zip(*counts, strict=True)) and counts[0]
    assert compare.parameter_share(model, reference) < 0.65


@pytest.mark.parametrize(
    ("name", "training", "how"),
    [
        ("mamba", True, "compiled"),
        ("mamba2", True, "compiled"),
        ("mamba", False, "eager"),
        ("mamba2", False, "eager"),
        ("qwen3_5_text", True, "eager"),
        pytest.param("qwen3_5_text", True, "compiled", marks=pytest.mark.slow),
    ],
)
def test_fused_kernels_in_transformers(ranks, name, training, how):
    ranks(2, fused, name, training, how)


def by_address(x):
    """What a Triton launch is to a tensor: its address and its strides."""
    memory = torch.frombuffer((ctypes.c_float * x.numel()).from_address(x.data_ptr()), dtype=torch.float)
    return memory.as_strided(x.shape, x.stride())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        by_address(result).copy_(by_address(x).flip(-1))
        return result

    @staticmethod
    def backward(ctx, grad):
        return Reverse.forward(None, grad.contiguous())


def reverse(x):
    return Reverse.apply(x)


def unknown_kernel():
    reference, batch = models.Mlp(reverse), (torch.randn(3, 16),)
    model = autotp.shard(copy.deepcopy(reference), 2, plan=autotp.plan(models.Mlp(), 2))
    with pytest.warns(autotp.SlowPathWarning, match="by address"):
        compare.assert_same_step(model, reference, batch)
    model.between = torch._C.TensorBase.data_ptr  # as a C++ extension asks
    with pytest.raises(RuntimeError, match="custom op"):
        model(*batch)


def test_an_unknown_kernel_gets_whole_tensors_or_an_error(ranks):
    ranks(2, unknown_kernel)


def test_the_planner_gives_no_kernel_a_null_pointer():
    with torch.device("meta"):
        model = models.Mlp(reverse)
    with pytest.raises(autotp.UsageError, match="data pointer"):
        autotp.plan(model, 2, example_inputs=(torch.randn(3, 16),))


def as_ligers(function):
    return types.FunctionType(function.__code__, {"__name__": "liger_kernel.transformers.model"})


def liger():
    model, x = models.Mlp(), torch.randn(3, 16)
    plan = autotp.plan(model, 2)
    model.up.forward = types.MethodType(as_ligers(nn.Linear.forward), model.up)
    for options in ({}, {"plan": plan}):
        with pytest.raises(autotp.UsageError, match=r"up runs a kernel of Liger's.*already fuses"):
            autotp.compile(model, dist.get_world_size(), **options)
    model = autotp.compile(models.Mlp(), dist.get_world_size())
    model.forward = types.MethodType(as_ligers(models.Mlp.forward), model)
    with pytest.raises(autotp.UsageError, match="Liger has replaced the forward"):
        model(x)


def test_liger_is_refused_before_and_after_compiling(ranks):
    ranks(2, liger)
