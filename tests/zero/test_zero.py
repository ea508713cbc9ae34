"""ZeRO on real ranks, against one process that sees the whole batch."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from testbed import compare, models
from testbed.compare import assert_close, assert_same_gradients, assert_same_weights, build
from torch import nn
from torch.utils.checkpoint import checkpoint

import autotp
from autotp import UsageError, Zero
from autotp.zero import collectives

OPTIMIZERS = [
    functools.partial(torch.optim.SGD, lr=2.0, momentum=0.9),
    functools.partial(torch.optim.AdamW, lr=1e-3, eps=1e-5, fused=True),
]


def assert_replicas_identical(model, stage):
    """A shard that several ranks hold is the same on each, bit for bit."""
    mesh = autotp.topology(model).mesh
    for name, parameter in model.named_parameters():
        shard = autotp.get_local_param(parameter)
        if stage == 0:
            compare.assert_same_on_all_ranks(shard, name, mesh.get_group("dp"))
        if "norm" in name and shard.numel():
            compare.assert_same_on_all_ranks(shard, name, mesh.get_group("tp"))


def train(tp, stage, name="qwen3", compiled=True, recompute=None, **sizes):
    reference, _ = build(name, vocab=101, **sizes)
    if recompute is not None:
        reference.gradient_checkpointing_enable({"use_reentrant": recompute})
    model = (autotp.compile if compiled else autotp.shard)(copy.deepcopy(reference), tp, zero=stage, inductor=False)
    topology = autotp.topology(model)
    assert compare.parameter_share(model, reference) < 1.25 / (tp * (topology.dp if stage else 1))
    for make in OPTIMIZERS:
        optimizers = make(model.parameters()), make(reference.parameters())
        for step in range(2):
            for micro, ids in enumerate(torch.randint(3, 101, (2, topology.dp, 2, 9))):
                with autotp.no_sync(model) if step and not micro else contextlib.nullcontext():
                    model(ids[topology.dp_rank], labels=ids[topology.dp_rank]).loss.backward()
                reference(ids.flatten(0, 1), labels=ids.flatten(0, 1)).loss.backward()
            assert_same_gradients(model, reference)
            clip = torch.nn.utils.clip_grad_norm_
            assert_close(
                (clip if step else autotp.clip_grad_norm_)(model.parameters(), 0.01), clip(reference.parameters(), 0.01)
            )
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=bool(step))
        assert_same_weights(model, reference)
        assert_replicas_identical(model, stage)


@pytest.mark.parametrize(
    "stage", [pytest.param(0, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.slow), 2, 3]
)
def test_mesh_1x2(ranks, stage):
    ranks(2, train, 1, stage, "gpt2", recompute=False)


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("recompute", [None, False, True])
def test_uncompiled(ranks, stage, recompute):
    ranks(2, train, 1, stage, compiled=False, recompute=recompute)


def with_nccl_collectives(stage):
    with mock.patch.object(collectives, "exchanges_directly", lambda device: False):
        train(1, stage, compiled=False)


@pytest.mark.parametrize("stage", [1, 3])
def test_the_collectives_that_gpus_use(ranks, stage):
    ranks(2, with_nccl_collectives, stage)


class Awkward(nn.Module):
    """A weight used twice, one never used, a scalar, a bare parameter and a branch."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(models.Mlp(hidden=7) for _ in range(3))
        self.spare, self.branch = nn.Linear(16, 16), nn.Linear(16, 16)
        self.gain, self.shift = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(1, 16))

    def forward(self, x, branch=False, reentrant=None):
        for block in [*self.blocks, self.blocks[0]]:
            x = x + self.gain * (block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant))
        x = self.branch(x) if branch else x
        return (F.linear(x, self.blocks[1].up.weight).sum() + (x * self.shift).square().sum()) / len(x)


def pair(reference, stage, tp=1, **options):
    model = autotp.shard(copy.deepcopy(reference), tp, zero=stage, **options)
    topology = autotp.topology(model)
    rows = torch.randn(topology.dp, 3, 16, requires_grad=True)
    return model, rows[topology.dp_rank], rows.flatten(0, 1)


def awkward(stage, reentrant):
    reference = Awkward()
    model, mine, everyones = pair(reference, stage)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-4) for each in (model, reference)]
    for frozen in ("blocks.0", "gain", "nothing"):
        for each, optimizer, x in zip((model, reference), optimizers, (mine, everyones), strict=True):
            for name, parameter in each.named_parameters():
                parameter.requires_grad_(frozen not in name)
            optimizer.zero_grad()
            first, second = each(x, reentrant=reentrant), each(2 * x)
            first.backward()
            second.backward()
        assert [p.grad is None for p in model.parameters()] == [p.grad is None for p in reference.parameters()]
        assert [p.ndim for p in model.parameters()][1:] == [p.ndim for p in reference.parameters()][1:]
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_weights(model, reference)
    torch.autograd.grad(model(mine), mine)  # asks for no weight's gradient, so adds to none
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("stage", range(4))
def test_tied_unused_and_frozen(ranks, stage, reentrant):
    ranks(2, awkward, stage, reentrant)


def one_sided_branch(stage):
    reference = Awkward()
    model, mine, everyones = pair(reference, Zero(stage, reduce_bucket_size=100))
    model(mine, branch=dist.get_rank() == 0).backward()
    ((reference(everyones[:3], branch=True) + reference(everyones[3:])) / 2).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("stage", range(3))
def test_a_branch_that_one_rank_takes(ranks, stage):
    ranks(2, one_sided_branch, stage)


def unused_is_an_error():
    model, mine, _ = pair(Awkward(), Zero(2, ignore_unused_parameters=False))
    with pytest.raises(UsageError, match=r"spare\.weight got no gradient"):
        model(mine).backward()


def test_ignore_unused_parameters(ranks):
    ranks(2, unused_is_an_error)


def held_back(stage):
    reference = Awkward()
    model, mine, everyones = pair(reference, stage)
    model(mine).backward()  # in the first, the hosts find that the model takes no mean over labels
    model.zero_grad()
    model(mine)
    with autotp.no_sync(model):
        loss = model(3 * mine)
        assert not compare.measure(loss.backward).collectives
        model.zero_grad(set_to_none=bool(stage))
        model(mine).backward()
    reference(everyones).backward()
    assert_close(
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1), torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
    )
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("stage", [0, 1])
def test_no_sync_is_silent_and_forgets_nothing_but_what_is_zeroed(ranks, stage):
    ranks(2, held_back, stage)


def token_mean():
    reference, _ = build("llama")
    model, ids = autotp.shard(copy.deepcopy(reference), zero=2), torch.randint(3, 256, (4, 1, 22))
    labels = ids.clone()
    for row, count in zip(labels, (1, 5, 20, 0), strict=True):
        row[:, count + 1 :] = -100
    mine = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    denominator = autotp.loss_denominator(model, (labels[mine, :, 1:] != -100).sum())
    for batch, targets in zip(ids[mine], labels[mine], strict=True):
        model(batch, labels=targets, num_items_in_batch=denominator).loss.backward()
    reference(ids[:, 0], labels=labels[:, 0]).loss.backward()
    assert_same_gradients(model, reference)


def test_the_mean_over_unequal_token_counts(ranks):
    ranks(2, token_mean)


def hand_written_updates(stage):
    reference = Awkward()
    model, mine, everyones = pair(reference, stage)
    for _ in range(2):
        for each, x in ((model, mine), (reference, everyones)):
            each(x).backward()
            for parameter in each.parameters():
                if parameter.grad is not None:
                    parameter.data.add_(parameter.grad, alpha=-0.01)
        if dist.get_rank() == 0:
            model.gain.data.abs()  # one rank looks
        with torch.inference_mode():
            assert_close(model(everyones), reference(everyones))
    loss = model(mine)
    torch.optim.SGD(model.parameters(), lr=0.1, fused=True).step()
    model(mine)
    if stage:
        with pytest.raises(RuntimeError, match=r"in ?place"):
            loss.backward()


@pytest.mark.parametrize("stage", [1, 3])
def test_no_write_goes_unnoticed(ranks, stage):
    ranks(2, hand_written_updates, stage)


def with_inductor():
    reference = models.LanguageModel(models.BmmBlock)
    model, batch = compare.compiled_copy(reference, 1, zero=3, inductor=True), models.tokens()
    for _ in range(2):
        compare.assert_same_step(model, reference, batch)


@pytest.mark.slow
def test_stage_3_with_inductor(ranks):
    ranks(2, with_inductor)


def tiny_with_inductor():
    reference, batch = nn.Sequential(models.Mlp(), models.Mlp()), (torch.randn(3, 16, requires_grad=True),)
    model = compare.compiled_copy(reference, 1, zero=3, inductor=True)
    for _ in range(2):
        compare.assert_same_step(model, reference, batch)


@pytest.mark.slow
def test_stage_3_with_inductor_on_two_small_blocks(ranks):
    ranks(2, tiny_with_inductor)


@pytest.mark.parametrize(
    "stage", [0, pytest.param(1, marks=pytest.mark.slow), 2, pytest.param(3, marks=pytest.mark.slow)]
)
def test_mesh_1x3(ranks, stage):
    ranks(3, train, 1, stage, compiled=stage == 3, recompute=False)


@pytest.mark.parametrize(
    "stage",
    [
        pytest.param(0, marks=pytest.mark.slow),
        pytest.param(1, marks=pytest.mark.slow),
        pytest.param(2, marks=pytest.mark.slow),
        3,
    ],
)
def test_mesh_2x2(ranks, stage):
    ranks(4, train, 2, stage, compiled=stage in (1, 3), recompute=False, heads=6, kv_heads=3)


@pytest.mark.slow
def test_mesh_2x2_with_a_shared_key_head(ranks):
    ranks(4, train, 2, 3, "phi3", kv_heads=1)


def accessors(stage, dtype):
    reference = models.LanguageModel(models.BmmBlock)
    model, batch = autotp.shard(copy.deepcopy(reference), 2, zero=stage, dtype=dtype), models.tokens()
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, reference)]
    with pytest.raises(UsageError, match="first step"):
        autotp.get_full_state(optimizers[0], model.table, "exp_avg")
    for each, optimizer in zip((model, reference), optimizers, strict=True):
        compare.step(each, batch)
        optimizer.step()
    compare.step(model, batch)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        values = torch.rand(4, *theirs.shape) / 4
        for parameter, optimizer in ((ours, optimizers[0]), (theirs, optimizers[1])):
            autotp.set_full_param(parameter, values[0])
            autotp.set_full_grad(parameter, values[1])
            autotp.set_full_state(optimizer, parameter, "exp_avg", values[2])
            autotp.set_full_state(optimizer, parameter, "exp_avg_sq", values[3])
            autotp.set_local_param(parameter, autotp.get_local_param(parameter) - 0.125)
            autotp.set_local_grad(parameter, -autotp.get_local_grad(parameter))
            autotp.set_local_state(
                optimizer, parameter, "step", autotp.get_local_state(optimizer, parameter, "step") + 1
            )
        assert autotp.get_full_param(ours).equal(values[0] - 0.125) and autotp.get_full_grad(ours).equal(-values[1])
        assert autotp.get_full_state(optimizers[0], ours, "exp_avg").equal(values[2])
        assert autotp.get_full_state(optimizers[0], ours, "step") == 2
    assert_close(model(batch[0]).float(), reference(batch[0]), tolerance=0.03 if dtype else 1e-4)
    for optimizer in optimizers:
        optimizer.step()
    assert_same_weights(model, reference, 1e-6)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    with pytest.raises(UsageError, match="whole shape"):
        autotp.set_full_param(model.table, autotp.get_local_param(model.table))
    return list(autotp.sampler(model, range(8), seed=1))


@pytest.mark.parametrize(
    ("stage", "dtype"),
    [
        (0, torch.bfloat16),
        pytest.param(1, None, marks=pytest.mark.slow),
        pytest.param(2, torch.bfloat16, marks=pytest.mark.slow),
        (3, None),
    ],
)
def test_accessors_and_sampler(ranks, stage, dtype):
    first, same, other, _ = ranks(4, accessors, stage, dtype)
    assert first == same and sorted(first + other) == list(range(8))
