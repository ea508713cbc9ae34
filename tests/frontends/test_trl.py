"""trl's trainers, against the same classes in one plain process."""

import copy
import itertools
import math
from unittest import mock

import peft
import pytest
import torch
from scripts import SETTINGS, seeded
from testbed.ranks import as_under_torchrun
from trl_runs import make, needs_trl, on_ranks, require_same_run, run

import autotp
from autotp.core.layout import layout_of
from autotp.frontends.trainer import trl_heads
from autotp.runtime.parameters.whole_tensor import WholeTensor, piece_of_parameter
from autotp.runtime.tensors.distributions import Pieces
from autotp.runtime.tensors.split_tensor import wrap

CASES = {
    "DPO": ("DPO", {}),
    "DPO, synced": ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "DPO, precomputed": ("DPO", {"precompute_ref_log_probs": True}),
    "DPO, LoRA": ("DPO", {"peft_config": peft.LoraConfig(target_modules=["q_proj", "up_proj"])}),
    "DPO, trained adapter": ("DPO", {"has_adapter": True}),
    **{name: (name, {}) for name in ("KTO", "Reward", "GRPO", "RLOO", "Distillation")},
    "two teachers": ("Distillation", {"two_teachers": True}),
}
QUICK = [("DPO, trained adapter", "tp"), ("GRPO", "tp"), ("two teachers", "stage 3"), ("DPO", "pp")]
MORE = [("Distillation", "offload"), ("two teachers", "stage 0"), ("two teachers", "both")]
MORE += [(case, "pp") for case in ("DPO", "DPO, LoRA", "Reward", "GRPO", "Distillation")]


@pytest.mark.parametrize(
    ("case", "setting"),
    [
        pytest.param(
            case,
            setting,
            marks=[
                *[pytest.mark.slow] * ((case, setting) not in QUICK),
                *[needs_trl("1.20")] * (case == "two teachers"),
            ],
        )
        for case, setting in [*itertools.product(CASES, ("tp", "stage 3", "cp")), *MORE]
    ],
)
def test_a_trainer_follows_one_process(ranks, tmp_path, case, setting):
    (name, changes), (world, options) = CASES[case], (SETTINGS | {"pp": (2, {"pp": 2})})[setting]
    dp = world // math.prod(options.get(axis, 1) for axis in ("tp", "cp", "pp"))
    expected = run(name, tmp_path, **copy.deepcopy(changes))
    results = ranks(world, on_ranks, name, tmp_path, dp, options, **changes)
    assert len(expected[0]) == 5
    require_same_run(results[0], expected)
    assert sorted(prompt for result in results[:: world // dp] for prompt in result[2]) == sorted(expected[2])


def first_loss_in_bfloat16(folder):
    with as_under_torchrun():
        trainer = make("DPO", folder, options={"tp": 2}, bf16=True, max_steps=1, eval_strategy="no")
        trainer.ref_model.load_state_dict(trainer.model.state_dict())
        assert trainer.ref_model.lm_head.weight.dtype == torch.bfloat16
        return trainer.train().training_loss


@pytest.mark.slow
def test_a_reference_computes_as_the_policy_does(ranks, tmp_path):
    assert ranks(2, first_loss_in_bfloat16, tmp_path)[0] == pytest.approx(math.log(2), abs=1e-6)


def as_in_forward(parameter):
    if not isinstance(parameter, WholeTensor):
        return parameter
    memory = parameter.memory
    return wrap(piece_of_parameter(parameter, parameter.device), Pieces(memory.layout.placement), memory.context)


def heads(vocabulary, tokens):
    """Uneven pieces, a bias, a cap, and lists of words. ``vocabulary`` holds the size of one that pads the head."""

    from trl.kernels import ChunkedLogProbFunction
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def make():
        return torch.nn.Sequential(torch.nn.Embedding(131, 8), torch.nn.Linear(8, 131))

    plain = seeded(make), make().requires_grad_(False)
    split = [autotp.shard(copy.deepcopy(model), 2, example_inputs=(torch.arange(4),)) for model in plain]
    assert layout_of(split[0][1].weight).placement.cut
    x, other = torch.randn(2, 9, 8)[:, :tokens]
    words = min(vocabulary, default=131)
    targets = torch.cat([plain[0][1](x)[:4, :words].argmax(1), torch.tensor([0, 65, 66, 130, 7]) % words])[:tokens]
    support = torch.stack([targets, (targets + 70) % words, torch.full_like(targets, -1)], 1)
    outputs = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")

    def results(models, log_probabilities, divergence):
        student, teacher = ([as_in_forward(each) for each in model[1].parameters()] for model in models)
        head = (x.clone().requires_grad_(), *student)
        found = []
        for lists in ((None, None), (support, support[:, 1:])):
            found += log_probabilities.apply(*head, targets, 0.7, 64, 3.0, 1.5, outputs, *lists, *vocabulary)
        for beta in (0.0, 0.3, 1.0):
            found += divergence.apply(*head, other, *teacher, beta, 0.7, 1.5, 3.0, 1.0, None, *vocabulary)
        sum(found[index].square().sum() for index in (0, 1, 6, 11, 12, 14, 16)).backward()
        return found, head[0].grad, [autotp.get_full_grad(each) for each in models[0][1].parameters()]

    stock = ChunkedLogProbFunction, ChunkedDivergenceFunction
    expected = results(plain, *stock)
    with mock.patch.object(trl_heads, "whole", wraps=trl_heads.whole) as whole:
        got = results(split, trl_heads.LogProbabilities(stock[0]), trl_heads.Divergence(stock[1]))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    return any(len(call.args[0]) == 131 for call in whole.call_args_list)


@pytest.mark.parametrize(
    ("vocabulary", "tokens", "is_gathered"),
    [
        pytest.param((), 9, False, marks=needs_trl("1.17"), id="all words"),
        pytest.param((), 0, False, marks=needs_trl("1.17"), id="no tokens"),
        pytest.param((100,), 9, False, marks=needs_trl("1.21"), id="padded"),
        pytest.param((40,), 9, True, marks=needs_trl("1.21"), id="a rank has only padding"),
    ],
)
def test_the_split_vocabulary_gives_trls_numbers(ranks, vocabulary, tokens, is_gathered):
    assert ranks(2, heads, vocabulary, tokens) == [is_gathered] * 2
