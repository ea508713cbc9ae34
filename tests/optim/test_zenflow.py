"""ZenFlow against AdamW, and against itself on other topologies and after a pause."""

import copy
import io

import pytest
import torch
from testbed import compare, models
from torch import nn

import autotp
from autotp import UsageError, ZenFlow

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def train(model, optimizer, batches):
    losses = []
    for batch in batches:
        losses.append(compare.step(model, batch).item())
        optimizer.step()
    return losses


@pytest.mark.parametrize("device", DEVICES)
def test_an_interval_of_one_is_adamw(device):
    reference = models.LanguageModel(models.BmmBlock).to(device)
    model = autotp.shard(copy.deepcopy(reference), offload="cpu")
    batches, options = [[x.to(device) for x in models.tokens()] for _ in range(8)], {"eps": 1e-3, "weight_decay": 0.1}
    zen = ZenFlow(model.parameters(), update_interval=1, select_interval=3, full_warm_up_rounds=2, **options)
    train(model, zen, batches), train(reference, torch.optim.AdamW(reference.parameters(), **options), batches)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-6, check_device=False)


@pytest.mark.parametrize(("overlap", "late"), [(False, [3, 6, 9]), (True, [6, 9])])
def test_chosen_columns_move_at_every_step_and_the_others_once_a_window(overlap, late):
    weight = nn.Parameter(torch.zeros(4, 8))
    optimizer = ZenFlow([weight], 0.1, topk_ratio=0.25, update_interval=3, overlap_step=overlap, weight_decay=0.0)
    for step in range(1, 10):
        before, weight.grad = weight.detach().clone(), torch.tensor([1.0, 5, 1, 1, 1, 1, 7, 1]).repeat(4, 1)
        optimizer.step()
        rest = 0.1 * 3**0.5 * (step in late)  # bias correction is exact from the first window on
        torch.testing.assert_close(before - weight, torch.tensor([rest, 0.1, *[rest] * 4, 0.1, rest]).repeat(4, 1))
    assert optimizer.waited > 0


def test_an_automatic_window_ends_when_waiting_columns_have_caught_up():
    weight = nn.Parameter(torch.zeros(2, 4))
    optimizer, moved = ZenFlow([weight], topk_ratio=0.25, update_interval="auto"), []
    for _ in range(10):
        before, weight.grad = weight[0, 0].item(), torch.tensor([1.0, 4.5, 1, 1]).repeat(2, 1)
        optimizer.step()
        moved.append(weight[0, 0].item() != before)
    assert moved == ([False] * 4 + [True]) * 2


def like_one_process(tp, stage, interval):
    reference = models.LanguageModel(models.BmmBlock)
    model = autotp.shard(copy.deepcopy(reference), tp, zero=stage, offload="cpu")
    topology, batches = autotp.topology(model), [models.tokens(rows=6) for _ in range(7)]
    options = {"update_interval": interval, "select_interval": 2, "overlap_step": True, "max_grad_norm": 0.5}
    ours, theirs = (ZenFlow(each.parameters(), 0.01, eps=1e-3, **options) for each in (model, reference))
    train(model, ours, [[x.chunk(topology.dp)[topology.dp_rank] for x in batch] for batch in batches])
    train(reference, theirs, batches)
    compare.assert_same_weights(model, reference)
    moments = (autotp.get_full_state(o, m.table, "exp_avg") for o, m in ((ours, model), (theirs, reference)))
    compare.assert_close(*moments)


@pytest.mark.parametrize(
    ("world", "tp", "stage", "interval"),
    [(2, 2, 0, "auto"), (3, 1, 2, 2), pytest.param(4, 2, 3, 2, marks=pytest.mark.slow)],
)
def test_every_topology_gives_the_numbers_of_one_process(ranks, world, tp, stage, interval):
    ranks(world, like_one_process, tp, stage, interval)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_loss_stays_near_adamw_across_windows(dtype):
    start, curves = compare.build("llama")[0], []
    rows = (torch.rand(20, 2, 16, generator=torch.Generator().manual_seed(0)) ** 3 * 256).long()  # low ids are likely
    batches = [{"input_ids": ids, "labels": ids} for ids in rows]
    for overlap in (None, False, True):
        model = autotp.shard(copy.deepcopy(start), dtype=dtype, offload="cpu")
        cls, options = (autotp.AdamW, {}) if overlap is None else (ZenFlow, {"overlap_step": overlap})
        curves.append(torch.tensor(train(model, cls(model.parameters(), 1e-3, **options), batches)))
    for curve in curves[1:]:
        assert curve[-4:].mean() < curve[:4].mean() and (curve / curves[0] < 1.15).all()


@pytest.mark.parametrize(
    ("device", "pause", "steps"),
    [
        ("cpu", 10, 18),
        pytest.param("cpu", 270, 300, marks=pytest.mark.slow),
        pytest.param("cuda", 270, 300, marks=pytest.mark.gpu),
    ],
)
def test_a_run_resumes_in_the_middle_of_a_window(device, pause, steps):
    def make():
        model = autotp.shard(models.Mlp(), dtype=torch.bfloat16, offload="cpu")
        return model, ZenFlow(model.parameters(), overlap_step=True, select_interval=8)

    batches, file = [(torch.randn(2, 16, device=device),) for _ in range(steps)], io.BytesIO()
    (model, optimizer), (twin, resumed), (unbroken, steady) = make(), make(), make()
    unbroken.load_state_dict(model.state_dict())
    train(model, optimizer, batches[:pause])
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    for target, state in zip((twin, resumed), torch.load(io.BytesIO(file.getvalue())), strict=True):
        target.load_state_dict(state)
    assert train(twin, resumed, batches[pause:]) == train(unbroken, steady, batches)[pause:]
    torch.testing.assert_close(resumed.state_dict()["state"], steady.state_dict()["state"], rtol=0, atol=0)
    assert resumed.state[twin.up.weight]["step"] == steps


def test_a_weight_that_is_set_is_not_overwritten_from_the_device():
    model, batch = autotp.shard(models.Mlp(), offload="cpu"), (torch.randn(2, 16),)
    optimizer = ZenFlow(model.parameters())
    train(model, optimizer, [batch])
    autotp.set_full_param(model.up.weight, torch.ones(50, 16))
    train(model, optimizer, [batch])
    assert (model.up.weight - 1).abs().max() < 0.01


def test_the_config_block():
    zero = {"stage": 2, "cpu_offload": True, "zenflow": {"topk_ratio": 0.2, "select_interval": 2, "overlap_step": True}}
    config = {"train_batch_size": 4, "optimizer": {"type": "Adam", "params": {"lr": 1e-3}}, "zero_optimization": zero}
    optimizer = autotp.initialize(model=models.Mlp(), config=config, training_data=torch.ones(10, 16))[1]
    assert (optimizer.topk_ratio, optimizer.select_interval, optimizer.update_interval) == (0.2, 6, "auto")
    for change, message in (
        ({"cpu_offload": False}, "offload_optimizer"),
        ({"zenflow": {"topk_ratio": 1}}, "topk_ratio"),
    ):
        with pytest.raises(UsageError, match=message):
            autotp.initialize(model=models.Mlp(), config=config | {"zero_optimization": zero | change})
