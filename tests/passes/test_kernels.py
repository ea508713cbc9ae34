"""The kernels that GPU users run are given pieces. Those that need a GPU are stood in for."""

import copy
import ctypes
import math
import sys
import types
import warnings
from unittest import mock

import kernel_models
import pytest
import stand_ins
import torch
import torch.distributed as dist
from kernel_models import Attention, assert_split
from testbed import compare, models
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn.attention import flex_attention as flex

import autotp
from autotp.passes.boundary import SHARD, UNSHARD, encode
from autotp.passes.placement import deal, place
from autotp.passes.propagate import Propagation
from autotp.passes.redistribute import Group
from autotp.passes.strategy import Settings
from autotp.passes.tensor_parallel import lower


def flex_on_cpu():
    """torch has FlexAttention's backward for the CPU only unfused, and refuses to use it."""
    warnings.filterwarnings("ignore", "flex_attention called without")
    return mock.patch.object(flex, "_validate_device", lambda *_: None)


def flex_attention(heads, key_heads, mask_heads, how):
    with flex_on_cpu():
        assert_split(*kernel_models.flex_case(heads, key_heads, mask_heads), how, share=0.85)


@pytest.mark.parametrize(
    ("heads", "key_heads", "mask_heads", "how"),
    [(6, 3, 6, "compiled"), pytest.param(4, 1, None, "compiled", marks=pytest.mark.slow), (4, 2, 4, "eager")],
)
def test_flex_attention(ranks, heads, key_heads, mask_heads, how):
    ranks(2, flex_attention, heads, key_heads, mask_heads, how)


def scores_by_head(module, q, k, v, blocks):
    slopes = module.slopes
    # Inductor's template for CPUs fails on a view of a product's result.
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return flex.flex_attention(q, k, v, lambda s, b, h, m, n: s + slopes[h] * (n - m), blocks).transpose(1, 2)


def flex_with_inductor():
    # A whole block of tokens: with 8, torch's own compiled kernel gives arbitrary results on AVX2.
    reference, batch = Attention(scores_by_head, 4, 4, 8), kernel_models.flex_case(4, 4, 4, tokens=128)[1]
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


@pytest.mark.slow
def test_flex_attention_in_transformers(ranks):
    ranks(2, flex_in_transformers)


def flex_generation():
    (reference, batch), (model, _) = compare.build("llama"), compare.build("llama", attention="flex_attention")
    options = {"inputs": batch["input_ids"][:1], "max_new_tokens": 4, "do_sample": False, "use_cache": True}
    with flex_on_cpu(), mock.patch("transformers.masking_utils.create_block_mask", uncompiled_mask):
        autotp.compile(model.eval(), 2, inductor=False)
        assert model.generate(**options).equal(reference.eval().generate(**options))


@pytest.mark.slow
def test_generation_with_flex_attention(ranks):
    ranks(2, flex_generation)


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


def with_dropout(module, q, k, v):
    ends = torch.tensor([0, 2, q.shape[1]], dtype=torch.int32)
    return stand_ins.flash_attn_varlen_func(q[0], k[0], v[0], ends, ends, q.shape[1], q.shape[1], 0.1)[None]


def flash_dropout(how):
    reference = Attention(with_dropout, 3, 3)
    model = assert_split(reference, (torch.randn(1, 5, 16),), how, share=0.85)
    torch.manual_seed(0)
    compare.step(model, (torch.randn(1, 7, 16),))
    return stand_ins.DRAWS[-1][0].item(), torch.rand(()).item()


@pytest.mark.parametrize("how", ["compiled", "eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_flash_attention_draws_on_each_ranks_own_stream(ranks, how):
    (first, after_first), (second, after_second) = ranks(2, flash_dropout, how)
    assert first != second and after_first == after_second  # though the ranks have two heads and one


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_gpu_attention_with_dropout_is_lowered_for_any_length(kind):
    group = Group("", 1, 2)
    where, op = encode(place(deal(6, 2), 1), group), getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention")

    def attend(piece):
        q = UNSHARD(piece, where)
        results = op(q, q, q, *(() if kind == "flash" else (None, True)), 0.1)
        return SHARD(results[0], where), SHARD(results[1], where), *results[2:]

    piece = torch.empty(2, 3, 16, 8, dtype=torch.bfloat16, device="meta")
    mode = FakeTensorMode(shape_env=ShapeEnv())
    sizes = StatelessSymbolicContext([DimDynamic.DYNAMIC if dim == 2 else DimDynamic.STATIC for dim in range(4)])
    with mode:
        module = make_fx(attend)(mode.from_tensor(piece, symbolic_context=sizes))
    lowered = lower(module, Propagation(module.graph, Settings(2)), group)
    (wrapped,) = lowered.graph.find_nodes(op="call_function", target=torch.ops.autotp_graph.with_state.default)
    assert wrapped.meta["val"][0].shape[1] == 3 and "all_gather" not in lowered.code
    kinds = [[type(x.meta["val"] if x else x) for x in m.graph.output_node().args[0]] for m in (module, lowered)]
    assert kinds[0] == kinds[1]


def flash_in_transformers(rows, how="compiled"):
    reference, batch = compare.build("llama")
    usual = autotp.plan(reference, 2).to_json()
    stand_ins.use_flash_attention(reference)
    assert autotp.plan(reference, 2).to_json() == usual  # with its count of collectives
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


@pytest.mark.slow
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
        entry = autotp.shard if how == "eager" else autotp.compile
        model = entry(copy.deepcopy(reference), 2, inductor=how == "inductor")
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
        pytest.param("mamba", True, "compiled", marks=pytest.mark.slow),
        ("mamba2", True, "compiled"),
        ("mamba", False, "eager"),
        pytest.param("mamba2", False, "eager", marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", True, "eager", marks=pytest.mark.slow),
        pytest.param("mamba2", True, "inductor", marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", True, "compiled", marks=pytest.mark.slow),
    ],
)
def test_fused_kernels_in_transformers(ranks, name, training, how):
    ranks(2, fused, name, training, how)


def convolve_with_odd_indices(x):
    return sys.modules["causal_conv1d"].causal_conv1d_fn(x, torch.ones(50, 2), None, torch.zeros(3), None, "silu")


def undescribed_arguments():
    reference, batch = models.Mlp(lambda x: convolve_with_odd_indices(x.mT).mT), (torch.randn(2, 3, 16),)
    with stand_ins.fused_kernels(compare.build("mamba")[0]), pytest.warns(autotp.SlowPathWarning) as caught:
        model = autotp.shard(copy.deepcopy(reference), 2, plan=autotp.plan(models.Mlp(), 2))
        compare.assert_same_step(model, reference, batch)
    assert any("causal_conv1d_fn with these arguments" in str(each.message) for each in caught)


def test_a_known_kernel_gets_whole_tensors_where_its_entry_does_not_fit(ranks):
    ranks(2, undescribed_arguments)


def test_a_kernel_in_the_graph_gets_the_strides_that_it_was_traced_with():
    group, seen = Group("", 0, 2), []
    where = encode(place(deal(4, 2), 0), group)
    module = make_fx(lambda piece: UNSHARD(piece, where).T.exp().expand(5, 3, 4), tracing_mode="fake")(torch.ones(2, 3))
    output = module.graph.output_node()
    with module.graph.inserting_before(output):
        output.args = (module.graph.call_function(lambda x: seen.append(x.stride()) or x, output.args),)
    with mock.patch.object(Group, "all_gather", lambda self, x: torch.stack([x, x])):
        lower(module, Propagation(module.graph, Settings(2)), group)
    assert seen == [(0, 1, 3)]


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
