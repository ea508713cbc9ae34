"""Products in float8 equal torchao's on one device."""

import copy

import pytest
import torch
import transformers
from float8_models import BFLOAT16, ON_A_GPU, Blocks, assert_experts_equal_torchaos, precision, tokens, with_torchao
from hypothesis import given, settings
from hypothesis import strategies as st
from testbed import compare

import autotp
from autotp.core.errors import SlowPathWarning, UsageError
from autotp.passes.float8 import kernels
from autotp.passes.float8.ops import FLOAT8_GROUPED_MM
from autotp.passes.float8.scaling import PRECISE, scale_for, to_float8
from autotp.runtime.regions.float8 import require_float8

pytest.importorskip("torchao")
slow = pytest.mark.slow


def compared(recipe, options, lengths):
    plain = Blocks()
    reference = with_torchao(plain, recipe)
    model = compare.compiled_copy(plain, dtype=precision(recipe), example_inputs=tokens(), **options)
    for length in lengths:
        compare.assert_same_step(model, reference, tokens(length))
    return model, plain


def equals_torchao(recipe, options, lengths=(16,)):
    compared(recipe, options, lengths)


def on_pieces(recipe):
    model, plain = compared(recipe, {"tp": 2}, (16,))
    assert compare.parameter_share(model, plain) < 0.55
    work = compare.measure(lambda: compare.step(model, tokens()))
    assert work.multiplications <= compare.measure(lambda: compare.step(plain, tokens())).multiplications / 2
    assert max(torch.Size(shape).numel() for shape in work.gathered) <= 64, "only largest magnitudes are gathered"
    # For each block: its weights together, the input of ``down``, and the gradients of ``gate`` and ``up``.
    # By row, the first block's input needs no gradient, and the second's needs other scales of the weights.
    assert len(work.gathered) == {"tensorwise": 8, "rowwise": 7}[recipe]
    with torch.no_grad():
        compare.assert_close(model(*tokens()), with_torchao(plain, recipe)(*tokens()))


@pytest.mark.parametrize("recipe", ["tensorwise", pytest.param("rowwise", marks=slow)])
def test_tp_has_the_scales_of_one_device(ranks, recipe):
    ranks(2, on_pieces, recipe)


OTHER_OPTIONS = {
    "cp": {"tp": 1, "cp": 2},
    "slices": {"tp": 2, "sequence_parallel": True},
    "recomputed": {"tp": 2, "recompute": "all"},
    "half kept": {"tp": 2, "recompute": 0.5, "chunks": 2},
}


@slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("name", OTHER_OPTIONS)
def test_with_other_options_and_changing_lengths(ranks, recipe, name):
    ranks(2, equals_torchao, recipe, OTHER_OPTIONS[name], (16, 13, 11))


@slow
def test_cp_has_the_scales_of_one_device(ranks):
    ranks(2, equals_torchao, "rowwise", OTHER_OPTIONS["cp"], (13,))


def llama(recipe, options):
    """Its one key head is on both ranks of a tp group, so its gradient is a partial sum, which must not be rounded."""
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=96, use_cache=False)
    plain = transformers.LlamaForCausalLM(config)
    model = compare.compiled_copy(plain, dtype=precision(recipe), **options)
    ids = torch.randint(96, (1, 7))
    compare.assert_same_step(model, with_torchao(plain, recipe), {"input_ids": ids, "labels": ids})


@slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("options", [{"tp": 2}, {"tp": 2, "cp": 2, "zero": 3, "sequence_parallel": True}], ids=str)
def test_llama(ranks, recipe, options):
    ranks(2 * options.get("cp", 1), llama, recipe, options)


def in_bfloat16(recipe):
    plain, batch = Blocks(1).bfloat16(), tokens(dtype=torch.bfloat16)
    options = {"dtype": precision(recipe, torch.bfloat16), "example_inputs": batch}
    model, reference = compare.compiled_copy(plain, **options), with_torchao(plain, recipe)
    compare.step(model, batch), compare.step(reference, batch), compare.step(plain, batch)
    compare.assert_same_gradients(model, reference, BFLOAT16)
    with pytest.raises(AssertionError, match="relative error"):
        compare.assert_same_gradients(model, plain, BFLOAT16)


@slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_bfloat16(ranks, recipe):
    ranks(2, in_bfloat16, recipe)


@slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_inductor(ranks, recipe):
    """In float32, since Inductor skips roundings to bfloat16, and so rounds to other float8 values."""
    ranks(2, equals_torchao, recipe, {"tp": 2, "inductor": True})


@pytest.mark.parametrize("by_expert", [False, pytest.param(True, marks=slow)])
def test_experts(ranks, by_expert):
    ranks(2, assert_experts_equal_torchaos, 2, "cpu", by_expert)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 20))
def test_each_expert_sums_over_its_own_rows(sizes, unused_rows, width):
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, sum(sizes) + unused_rows, width, generator=generator).bfloat16()
    first[sum(sizes) :] = torch.nan  # no kernel writes the rows behind the last group
    ends = torch.tensor(sizes).cumsum(0, dtype=torch.int32)
    sums = kernels.KERNELS[FLOAT8_GROUPED_MM](first.T, second, ends, None, None)

    def rounded(x):
        scale = scale_for(x.abs().amax(0), PRECISE, power_of_two=True) if len(x) else 1
        return to_float8(x, scale, PRECISE).float() / scale

    for actual, size, end in zip(sums, sizes, ends.tolist(), strict=True):
        expected = rounded(first[end - size : end]).T @ rounded(second[end - size : end])
        torch.testing.assert_close(actual, expected.bfloat16())


def test_narrow_and_unaligned_weights_are_left_alone():
    plain = Blocks(1, hidden=40)
    with pytest.warns(SlowPathWarning, match="no weight has sides of at least 32"):
        model = autotp.compile(copy.deepcopy(plain), dtype=precision("tensorwise"), inductor=False)
    compare.assert_same_step(model, plain, tokens())


def test_decoding_is_left_alone():
    plain = Blocks(1)
    model = autotp.compile(copy.deepcopy(plain), dtype=precision("rowwise"), inductor=False)
    with torch.no_grad():
        compare.assert_close(model(*tokens(1)), plain(*tokens(1)))


def test_an_uncompiled_model_says_that_it_has_no_float8():
    model = autotp.shard(Blocks(1), dtype=precision("rowwise"))
    with pytest.warns(SlowPathWarning, match="until the model is compiled"):
        model(*tokens())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": torch.bfloat16, "float8": True}, '"tensorwise" or "rowwise"'),
        ({"float8": "rowwise"}, "needs the compute type"),
        ({"dtype": torch.float16, "float8": "rowwise"}, "needs the compute type"),
        ({"float8_min_width": 0}, "float8_min_width"),
    ],
)
def test_wrong_settings_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        autotp.Precision(**arguments)


def test_check_allows_for_the_rounding_of_float8():
    torch.manual_seed(0)
    result = autotp.check(Blocks(1), tokens(), dtype=precision("rowwise"), inductor=False)
    error = max(result.gradient_errors.values())
    assert result.ok and error > 0.01 and 2 * error < result.tolerance < 4 * error, (
        "three times the error, as predicted"
    )


def test_an_older_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(UsageError, match=r"8\.9 or more.*NVIDIA A100"):
        require_float8(torch.device("cuda", 0))


def on_a_gpu(recipe, inductor):
    """No rank's piece and no number of tokens is a multiple of 16."""
    dtype = torch.float32 if inductor else torch.bfloat16  # Inductor skips roundings to bfloat16
    plain = Blocks(1, hidden=80).to("cuda", dtype)
    batches = [tokens(length, dtype=dtype, device="cuda") for length in (13, 11)]
    options = {"dtype": precision(recipe, dtype), "example_inputs": batches[0], "inductor": inductor}
    model, reference = compare.compiled_copy(plain, **options), with_torchao(plain, recipe)
    for batch in batches:
        compare.step(model, batch), compare.step(reference, batch)
        compare.assert_same_gradients(model, reference, ON_A_GPU)
    assert len(compare.profiled(lambda: compare.step(model, batch), "aten::_scaled_mm$")) >= 7


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("inductor", [False, True])
def test_the_kernels_of_a_gpu(ranks, recipe, inductor):
    ranks(2, on_a_gpu, recipe, inductor)


@pytest.mark.gpu
@pytest.mark.parametrize(("by_expert", "inductor"), [(False, False), (True, False), (False, True)])
def test_the_grouped_kernel_of_a_gpu(ranks, by_expert, inductor):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this GPU multiplies experts in bfloat16")
    ranks(2, assert_experts_equal_torchaos, 2, "cuda", by_expert, inductor)
