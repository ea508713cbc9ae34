"""Dropout on ranks that were seeded differently."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from testbed import compare
from testbed.compare import assert_close, assert_same_on_all_ranks, build, compiled_copy, step
from torch import nn
from torch.utils.checkpoint import checkpoint

import autotp


class Dropping(nn.Module):
    """Returns both masks: the one on the split hidden layer, and the one on the replicated output."""

    def __init__(self, recompute=False, hidden=257):
        super().__init__()
        self.up, self.down, self.recompute = nn.Linear(16, hidden), nn.Linear(hidden, 16), recompute

    def body(self, x):
        hidden = F.dropout(self.up(x).exp(), 0.5)
        return F.dropout(self.down(hidden), 0.5), hidden

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self.recompute else self.body(x)


def masks(tp, engine, recompute):
    x = torch.randn(8, 16)
    torch.manual_seed(dist.get_rank() if dist.get_world_size() == tp else 0)
    model = Dropping(recompute)
    model = autotp.shard(model, tp) if engine == "eager" else autotp.compile(model, tp, inductor=engine == "inductor")
    group, seen = autotp.topology(model).mesh.get_group("tp"), []
    for _ in range(2):
        torch.rand(autotp.topology(model).tp_rank + 1)  # the user's own draws differ between ranks
        model.zero_grad()
        output, hidden = model(x)
        output.sum().backward()
        assert_same_on_all_ranks(output, "the output", group)
        inner, outer = hidden != 0, output != 0
        assert 0.4 < inner.float().mean() < 0.6
        assert 0.4 < (inner[:, :128] == inner[:, 129:]).float().mean() < 0.6
        seen.append((inner, outer))
        if dist.get_world_size() == tp:  # backward saw the masks that forward returned
            up, bias, down = (autotp.get_full_param(p).requires_grad_() for p in list(model.parameters())[:3])
            (F.linear(F.linear(x, up, bias).exp() * inner * 2, down) * outer * 2).sum().backward()
            assert_close(autotp.get_full_grad(model.up.weight), up.grad)
            assert_close(autotp.get_full_grad(model.down.weight), down.grad)
    assert not any(a.equal(b) for a, b in zip(*seen, strict=True))
    assert_same_on_all_ranks(torch.rand(3), "the generator afterwards", group)
    return seen[0]


@pytest.mark.parametrize(
    ("engine", "recompute"),
    [
        ("eager", False),
        ("eager", True),
        pytest.param("compiled", False, marks=pytest.mark.slow),
        ("compiled", True),
        pytest.param("inductor", False, marks=pytest.mark.slow),
        pytest.param("inductor", True, marks=pytest.mark.slow),
    ],
)
def test_replicas_share_masks_and_pieces_do_not(ranks, engine, recompute):
    ranks(2, masks, 2, engine, recompute)


def test_dp_ranks_draw_different_masks_from_one_seed(ranks):
    first, _, other, _ = ranks(4, masks, 2, "compiled", False)
    assert not first[0].equal(other[0]) and not first[1].equal(other[1])


def exact(recompute):
    reference, batch = build("gpt2", dropout=0.1, heads=6)
    if recompute:
        reference.gradient_checkpointing_enable()
    model = copy.deepcopy(reference) if dist.get_rank() == 0 else build("gpt2", dropout=0.1, heads=6, seed=5)[0]
    if recompute:
        model.gradient_checkpointing_enable()
    autotp.compile(model, dist.get_world_size(), inductor=False, exact_rng=True)
    curves = []
    for each, seed in ((model, dist.get_rank()), (reference, 0)):
        torch.manual_seed(seed)
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        curves.append(torch.stack([(step(each, batch), optimizer.step())[0] for _ in range(3)]))
    assert_close(*curves)
    compare.assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("tp", "recompute"),
    [pytest.param(4, False, marks=pytest.mark.slow), (2, True), pytest.param(1, False, marks=pytest.mark.slow)],
)
def test_exact_mode_follows_one_plain_process(ranks, tp, recompute):
    ranks(tp, exact, recompute)


def exact_with_inductor():
    reference, batch = Dropping(), (torch.randn(8, 16),)
    model = compiled_copy(reference, inductor=True, exact_rng=True)
    for each in (model, reference):
        torch.manual_seed(1)
        step(each, batch)
    compare.assert_same_gradients(model, reference)


@pytest.mark.slow
def test_exact_mode_with_inductor(ranks):
    ranks(2, exact_with_inductor)
