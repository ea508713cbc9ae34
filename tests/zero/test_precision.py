"""Mixed precision: float32 masters, 16-bit compute, loss scaling and skipped steps."""

import copy

import pytest
import torch
import torch.distributed as dist
from testbed import compare, models
from torch import nn

import autotp
from autotp import Precision


def accuracy(tp, stage, dtype, compiled):
    """Against float32, the error is that of plain PyTorch in the same type."""
    exact, _ = compare.build("llama")
    plain, precision = copy.deepcopy(exact).to(dtype), Precision(dtype, initial_scale=1024)
    make = autotp.compile if compiled else autotp.shard
    model = make(copy.deepcopy(exact), tp, zero=stage, dtype=precision, inductor=False)
    topology = autotp.topology(model)
    ids = torch.randint(3, 256, (topology.dp, 2, 12))
    output = model(ids[topology.dp_rank], labels=ids[topology.dp_rank])
    output.loss.backward()
    for each in (exact, plain):
        each(ids.flatten(0, 1), labels=ids.flatten(0, 1)).loss.backward()
    assert output.logits.dtype == (dtype if dtype == torch.bfloat16 else torch.float32)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    for (name, ours), theirs, true in zip(
        model.named_parameters(), plain.parameters(), exact.parameters(), strict=True
    ):
        grad = autotp.get_full_grad(ours)
        assert ours.dtype == grad.dtype == torch.float32 and autotp.get_full_param(ours).equal(true)
        assert 1e-5 * true.grad.norm() < (grad - true.grad).norm() <= 1.5 * (theirs.grad - true.grad).norm(), name


@pytest.mark.parametrize(
    ("tp", "stage", "dtype", "compiled"),
    [
        (2, 0, torch.bfloat16, False),
        (1, 0, torch.float16, False),
        pytest.param(1, 3, torch.bfloat16, True, marks=pytest.mark.slow),
        (2, 1, torch.float16, True),
    ],
)
def test_gradients_are_as_good_as_the_type_allows(ranks, tp, stage, dtype, compiled):
    ranks(2, accuracy, tp, stage, dtype, compiled)


class WithBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.randn(16))
        self.mlp, self.norm, self.batch_norm = models.Mlp(), nn.LayerNorm(16), nn.BatchNorm1d(16)

    def forward(self, x):
        return self.batch_norm(self.mlp(self.norm(x + self.positions)))


def masters():
    model, x = WithBuffers(), torch.randn(4, 16)
    model.mlp.up.requires_grad_(False)
    autotp.shard(model, zero=2, dtype=torch.bfloat16)
    assert (model.mlp.up.weight.dtype, model.mlp.down.weight.dtype) == (torch.bfloat16, torch.float32)
    assert model(x).dtype == torch.bfloat16 and model.batch_norm.running_mean.dtype == torch.float32
    model.mlp.up.requires_grad_(True)
    optimizer, start = torch.optim.SGD(model.parameters(), lr=1e-6), autotp.get_full_param(model.mlp.up.weight).float()
    for _ in range(50):  # each update is far below what bfloat16 can hold
        model(x).sum().backward()
        autotp.set_full_grad(model.mlp.up.weight, torch.ones_like(start))
        optimizer.step()
    compare.assert_close(
        start - autotp.get_full_param(model.mlp.up.weight), torch.full_like(start, 5e-5), tolerance=0.02
    )


def test_buffers_keep_their_type_and_only_trained_weights_have_masters(ranks):
    ranks(2, masters)


def sent_as(reduce_dtype):
    model = autotp.shard(models.Mlp(), zero=2, dtype=Precision(torch.bfloat16, reduce_dtype))
    loss = model(torch.ones(2, 16)).sum()
    return {event.dtypes()[0] for event in compare.profiled(loss.backward, "gloo:all_to_all")}


def test_the_reduction_type(ranks):
    assert (ranks(2, sent_as, None)[0], ranks(2, sent_as, torch.float32)[0]) == ({"c10::BFloat16"}, {"float"})


def test_loss_scaling_saves_small_gradients_and_is_invisible():
    reference, x = models.Mlp(), torch.randn(4, 16, requires_grad=True)
    model, grads = autotp.shard(copy.deepcopy(reference), dtype=torch.float16), []
    for each in (model, reference):
        (each(x).square().mean() * 1e-6).backward()
        grads.append(x.grad.clone())
        x.grad = None
    compare.assert_same_gradients(model, reference, 0.01)
    compare.assert_close(*grads, tolerance=0.01)


def test_a_loss_that_bypasses_the_outputs_is_refused_in_float16():
    model, kept = autotp.shard(models.Mlp(), dtype=torch.float16), []
    model.up.register_forward_hook(lambda module, inputs, output: kept.append(output))
    with pytest.raises(autotp.UsageError, match="what forward returns"):
        (model(torch.ones(2, 16)).sum() + kept[0].sum()).backward()


def overflow(tp, dtype):
    precision = Precision(dtype, initial_scale=8, growth_interval=2, max_skipped_steps=12)
    model = autotp.shard(models.Mlp(), tp, zero=2, dtype=precision)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(poisoned):
        def closure():
            optimizer.zero_grad()
            model(torch.ones(2, 16)).mean().backward()
            if poisoned and dist.get_rank() == 1:
                grad = autotp.get_local_grad(model.up.weight)
                grad[0, 0] = torch.inf if dtype == torch.float16 else torch.nan
                autotp.set_local_grad(model.up.weight, grad)

        optimizer.step(closure) if tp == 1 else (closure(), optimizer.step())
        return autotp.step_status(model)

    scaled = dtype == torch.float16
    assert [step(False).loss_scale for _ in range(2)] == ([8, 16] if scaled else [1, 1])
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    with pytest.warns(autotp.SkippedStepWarning) as caught:
        statuses = [step(True) for _ in range(10)]
    assert len(caught) == statuses[-1].skipped_steps == 10 and statuses[-1].last_step_skipped
    assert [status.loss_scale for status in statuses[:6]] == ([16, 8, 4, 2, 1, 1] if scaled else [1] * 6)
    compare.assert_equal_shards(
        (dict(model.state_dict()), optimizer.state_dict()["state"]), (dict(before[0]), before[1])
    )
    assert not step(False).last_step_skipped and not model.state_dict()["up.weight"].equal(before[0]["up.weight"])
    with pytest.warns(autotp.SkippedStepWarning), pytest.raises(autotp.NonFiniteError, match="12 steps in a row"):
        for _ in range(20):
            step(True)


def test_bfloat16_skips_are_counted_and_end_the_run(ranks):
    ranks(2, overflow, 1, torch.bfloat16)


def test_float16_overflow_on_one_rank_skips_the_step_on_all(ranks):
    ranks(4, overflow, 2, torch.float16)


@pytest.mark.slow
def test_bfloat16_on_a_2x2_mesh_at_stage_3(ranks):
    ranks(4, accuracy, 2, 3, torch.bfloat16, True)


@pytest.mark.parametrize("options", [{"zero": 4}, {"zero": "3"}, {"dtype": "bf16"}, {"dtype": torch.int8}])
def test_bad_options(options):
    with pytest.raises(autotp.UsageError, match=f"{next(iter(options))} must be"):
        autotp.compile(models.Mlp(), **options)
