"""Bad input gets one clear error on every rank, and the ranks stay usable."""

import pytest
import torch
import torch.distributed as dist
from scripts import llama
from testbed import compare, models
from torch import nn

import autotp
from autotp import UsageError


def test_without_a_launcher_it_says_what_to_type():
    with pytest.raises(UsageError, match="torchrun --nproc-per-node 2"):
        autotp.compile(models.Mlp(), tp=2)


def test_tp_1_needs_no_launcher():
    reference = models.Mlp()
    model = compare.compiled_copy(reference, 1)
    compare.assert_same_step(model, reference, (torch.randn(3, 16),))
    assert autotp.topology(model) == autotp.Topology()


@pytest.mark.parametrize("tp", [0, -2, 1.5, "2", True])
def test_tp_must_be_a_positive_integer(tp):
    with pytest.raises(UsageError, match="whole number"):
        autotp.compile(models.Mlp(), tp)


def refusals():
    def refused(message, model, tp=2, **options):
        with pytest.raises(UsageError, match=message):
            autotp.compile(model, tp, **options)

    refused("tp=3 does not divide the world size 2", models.Mlp(), 3)
    refused("another model.*up.weight", models.Mlp(), plan=autotp.plan(models.Mlp(hidden=40), 2))
    refused("made for tp=4", models.Mlp(), plan=autotp.plan(models.Mlp(), 4))
    refused("missing.json", models.Mlp(), plan="missing.json")
    refused("missing.json", models.Mlp(), plan="missing.json" if dist.get_rank() else None)
    refused(
        r"model differs.*up.weight is \(50, 16\).*rank 0 and \(51, 16\).*rank 1",
        models.Mlp(hidden=50 + dist.get_rank()),
    )
    refused("exact_rng is False on rank 0 and True on rank 1", models.Mlp(), exact_rng=bool(dist.get_rank()))
    refused("tp is 1 on rank 0 and 2 on rank 1", models.Mlp(), tp=1 + dist.get_rank())
    plan, (llama, _) = autotp.plan(models.Mlp(), 2), compare.build("llama")
    plan["down.weight"] = "replicated" if dist.get_rank() else "row"
    refused("plan differs.*down.weight is row.*replicated", models.Mlp(), plan=plan)
    llama.config.rms_norm_eps = 1.0 + dist.get_rank()
    refused("config.rms_norm_eps is 1.0 on rank 0 and 2.0", llama)
    refused("meta device", nn.Sequential(models.Mlp(), models.Mlp().to("meta")))
    refused("already sharded", autotp.compile(models.Mlp(), 2))
    with pytest.raises(UsageError, match="has not been through"):
        autotp.topology(models.Mlp())


def test_refusals_reach_every_rank(ranks):
    ranks(2, refusals)


def bad_batch():
    reference, batch = compare.build("llama")
    model = compare.compiled_copy(reference)
    for key in ("input_ids", "labels"):
        with pytest.raises(IndexError):
            model(**batch | {key: torch.full_like(batch[key], 256)})
    with pytest.raises(RuntimeError, match="reduction dim"):
        model.model.layers[0].mlp(torch.ones(2, 3, 5))
    compare.assert_same_step(model, reference, batch)


def test_a_bad_batch_raises_as_in_one_process(ranks):
    ranks(2, bad_batch)


class Unrepeatable(models.Mlp):
    """Its gradient is doubled when it is compiled, and its loss is not."""

    def forward(self, x):
        hidden = self.up(x)
        return self.down(hidden.detach() + (hidden - hidden.detach()) * (1 + torch.compiler.is_compiling()))


def checks():
    torch.manual_seed(dist.get_rank())
    model = models.Mlp(torch.nn.Dropout(0.3))
    good = autotp.check(model, (torch.randn(3, 16),), 2, inductor=False)
    assert good.ok and good.parameter_share < 0.55 and set(good.gradient_errors) == set(dict(model.named_parameters()))
    assert model.up.weight.shape == (50, 16) and model.up.weight.grad is None
    bad = autotp.check(Unrepeatable(), (torch.randn(3, 16),), 2, inductor=False)
    assert not bad and bad.mismatches == ["up.weight", "up.bias"] and "MISMATCH" in str(bad)


def test_check_sees_a_wrong_gradient_behind_an_equal_loss(ranks):
    ranks(2, checks)


def configs_in_another_order():
    rope = [("rope_type", "default"), ("rope_theta", 1e4)][:: -1 if dist.get_rank() else 1]
    assert autotp.topology(autotp.shard(llama(rope_parameters=dict(rope)), 2)).tp == 2
    with pytest.raises(autotp.UsageError, match="rope_parameters"):
        autotp.shard(llama(rope_parameters=dict(rope) | {"rope_theta": 1e4 + dist.get_rank()}), 2)


def test_the_order_of_a_configs_keys_is_no_difference(ranks):
    ranks(2, configs_in_another_order)
