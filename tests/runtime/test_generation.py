"""Mixtures of experts, and generate()."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from testbed import compare
from testbed.compare import assert_same_step, build, compiled_copy

import autotp
from autotp.runtime import kv_cache
from autotp.runtime.split_dispatch import Dispatch


def allow_uncompiled_experts():
    """In transformers 5.17, the backward of float32 experts cannot be traced."""
    if not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        warnings.filterwarnings("ignore", r"autotp: graph break in \w+Experts")


def experts(name, auxiliary, style=None, compiled=True, **sizes):
    reference, batch = build(name, **sizes)
    allow_uncompiled_experts()
    reference.config.output_router_logits, reference.router_aux_loss_coef = auxiliary, 1.0
    plan = autotp.plan(reference, dist.get_world_size())
    if style:
        plan["*.experts.*"] = style
    assert plan.share < 1.25 / plan.tp
    model = (
        compiled_copy(reference, plan=plan) if compiled else autotp.shard(copy.deepcopy(reference), plan.tp, plan=plan)
    )
    assert_same_step(model, reference, batch)
    compare.assert_same_on_all_ranks(model.model.layers[0].mlp.gate.weight.grad)
    return compare.measure(lambda: compare.step(model, batch)).collectives


@pytest.mark.parametrize(
    ("name", "auxiliary"),
    [
        ("mixtral", True),
        pytest.param("mixtral", False, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", True, marks=pytest.mark.slow),
    ],
)
def test_router_gradients(ranks, name, auxiliary):
    assert ranks(2, experts, name, auxiliary)[0]["all_reduce"] <= 2 * 7 + 2


@pytest.mark.parametrize("compiled", [True, False])
def test_whole_experts(ranks, compiled):
    ranks(2, experts, "mixtral", not compiled, "expert", compiled)


def test_expert_widths_that_the_kernel_could_not_take(ranks):
    ranks(3, experts, "mixtral", True, None, False, heads=6, kv_heads=3)


def routed_apart():
    """Each rank's one token reaches two of the four experts, so some have no tokens."""
    reference, _ = build("mixtral")
    allow_uncompiled_experts()
    model, ids = compiled_copy(reference, 1, zero=3), torch.tensor([[5, 5], [77, 77]])
    compare.step(model, dict.fromkeys(("input_ids", "labels"), ids[dist.get_rank()][None]))
    compare.step(reference, dict.fromkeys(("input_ids", "labels"), ids))
    compare.assert_same_gradients(model, reference)


def test_experts_under_stage_3(ranks):
    ranks(2, routed_apart)


def generating(name):
    reference, batch = build(name)
    model, ids = compiled_copy(reference.eval()), batch["input_ids"][:, :5]
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "use_cache": True, "attention_mask": torch.ones_like(ids)}
    assert model.generate(ids, **options).equal(reference.generate(ids, **options))
    assert (
        1 <= model.model.layers[1]._autotp.region.compilations <= 4
    )  # fixed and free lengths, with and without a mask
    with mock.patch.object(Dispatch, "run", autospec=True, side_effect=Dispatch.run) as op_by_op:
        assert model.generate(ids, **options).equal(reference.generate(ids, **options))
    assert not any("mm" in str(call.args[0].op) for call in op_by_op.call_args_list), "the prompt ran uncompiled"
    torch.manual_seed(dist.get_rank())
    compare.assert_same_on_all_ranks(model.generate(ids, do_sample=True, **options))
    options |= {"num_beams": 2, "return_dict_in_generate": True, "attention_mask": torch.ones_like(ids[:1])}
    ours = model.generate(ids[:1], **options)
    assert ours.sequences.equal(reference.generate(ids[:1], **options).sequences)
    cache = next(value for key, value in ours.items() if key in ("cache", "past_key_values"))
    assert cache.layers[0].keys.piece.shape[1] == 2


@pytest.mark.parametrize("name", ["llama", pytest.param("mistral", marks=pytest.mark.slow)])
def test_generate(ranks, name):
    ranks(2, generating, name)


def test_a_sliding_window_takes_the_update_that_a_compiled_block_noted():
    ours, theirs = (transformers.cache_utils.DynamicSlidingWindowLayer(sliding_window=3) for _ in range(2))
    first, *later = torch.randn(5, 2, 1, 2, 1, 4)  # the keys and the values of each token
    ours.update(*first)
    theirs.update(*first)
    for states in later:
        noted = kv_cache.LayerCache((ours.keys, ours.values), kv_cache.grows(ours))
        torch.testing.assert_close(noted.update(*states), theirs.update(*states))
        kv_cache.store(ours, *noted.updates[0])
    assert ours.get_seq_length() == theirs.get_seq_length() == 5


def finishing_apart():
    reference, batch = build("llama")
    model, ids = autotp.shard(copy.deepcopy(reference), zero=3), batch["input_ids"][:1, :4] + dist.get_rank()
    options = {"max_new_tokens": 20 if dist.get_rank() else 2, "eos_token_id": None, "use_cache": True}
    assert model.eval().generate(ids, **options).equal(reference.eval().generate(ids, **options))
    assert_same_step(model.train(), reference.train(), batch)


def test_stage_3_ranks_finish_at_different_times(ranks):
    ranks(2, finishing_apart)
