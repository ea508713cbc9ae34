"""``recompute=``: the same gradients in less memory, and no collective or random draw twice."""

import copy

import pytest
import torch
import transformers
from marks import slow
from scripts import llama, mlp, seeded
from testbed import compare
from torch import nn

import autotp


def kept_bytes(model, batch):
    """Of what the blocks save for backward, other than weights."""
    storages, weights = {}, {parameter.data_ptr() for parameter in compare.shards(model)}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    first, last = model.model.layers[0], model.model.layers[-1]
    with (
        first.register_forward_pre_hook(lambda *_: hooks.__enter__()),
        last.register_forward_hook(lambda *_: hooks.__exit__()),
    ):
        model(**batch)
    return sum(size for address, size in storages.items() if address not in weights)


def measured(recompute, inductor=False, **options):
    reference = seeded(lambda: llama(hidden_size=128, intermediate_size=448))
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(1, 64, (2, 96)))
    model = autotp.compile(copy.deepcopy(reference), recompute=recompute, inductor=inductor, **options)
    compare.assert_same_step(model, reference, batch)
    work = compare.measure(lambda: compare.step(model, batch))
    return kept_bytes(model, batch), work.multiplications, work.collectives


def test_half_the_memory_costs_little_arithmetic_and_no_collective(ranks):
    full, half, least = (ranks(2, measured, recompute, tp=2)[0] for recompute in (None, 0.5, "all"))
    print(full, half, least)
    assert least[0] < 0.3 * full[0] and half[0] <= 0.55 * full[0]
    assert half[1] <= 1.1 * full[1] < least[1]
    assert full[2] == half[2] == least[2]


def left_by_forward(recompute, tp, inductor):
    """The bytes that a whole forward leaves allocated, also outside the blocks."""
    sizes = {"hidden_size": 72, "intermediate_size": 200, "num_hidden_layers": 4, "num_attention_heads": 9}
    reference = seeded(lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=101, **sizes)))
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(101, (1, 509)))
    model = autotp.compile(reference, tp, recompute=recompute, inductor=inductor)
    compare.step(model, batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        outputs = model(**batch)
    outputs.loss.backward()
    return sum(event.self_cpu_memory_usage for event in profile.key_averages())


@pytest.mark.parametrize(("tp", "inductor"), [(3, False), slow(1, False), slow(2, False), slow(2, True)])
def test_the_share_is_of_all_that_forward_leaves(ranks, tp, inductor):
    full, half = (ranks(tp, left_by_forward, recompute, tp, inductor) for recompute in (None, 0.5))
    print(shares := [ours / theirs for ours, theirs in zip(half, full, strict=True)])
    assert all(0.4 < share <= 0.55 for share in shares)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [0.3, "all"])
@pytest.mark.parametrize(
    ("world", "options"),
    [
        (3, {"tp": 3}),
        (2, {"tp": 2, "sequence_parallel": True, "chunks": 2}),
        (2, {"zero": 3}),
        (2, {"tp": 2, "inductor": True}),
    ],
)
def test_with_other_options(ranks, recompute, world, options):
    ranks(world, measured, recompute, **options)


def with_dropout(recompute, tp, exact_rng):
    reference, batch = compare.build("gpt2")
    for module in reference.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.3
    pair = [compare.compiled_copy(reference, tp, recompute=each, exact_rng=exact_rng) for each in (None, recompute)]
    for model in pair:
        torch.manual_seed(1)
        compare.step(model, batch)
    torch.testing.assert_close(*([autotp.get_full_grad(weight) for weight in model.parameters()] for model in pair))


@pytest.mark.parametrize(
    ("recompute", "tp", "exact_rng"),
    [
        (0.1, 2, False),
        pytest.param("all", 2, True, marks=pytest.mark.slow),
        pytest.param("all", 1, False, marks=pytest.mark.slow),
        pytest.param(0.1, 1, False, marks=pytest.mark.slow),
    ],
)
def test_backward_sees_forwards_dropout(ranks, recompute, tp, exact_rng):
    ranks(2, with_dropout, recompute, tp, exact_rng)


def test_what_cannot_be_recomputed_is_said():
    reference, x = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)), torch.randn(5, 4)
    model = autotp.compile(copy.deepcopy(reference), recompute="all", inductor=False)
    with pytest.warns(autotp.SlowPathWarning, match="writes to a buffer"):
        torch.testing.assert_close(model(x), reference(x))
    with pytest.warns(autotp.SlowPathWarning, match="until the model is compiled"):
        autotp.shard(mlp(), recompute=0.5)(x)


@pytest.mark.parametrize("value", [True, 1.5, -0.1, float("nan"), "half"])
def test_bad_values(value):
    with pytest.raises(autotp.UsageError, match="recompute must be"):
        autotp.compile(mlp(), recompute=value)
