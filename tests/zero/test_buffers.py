"""All dp ranks go on with the first rank's buffers, as under DDP."""

import copy

import pytest
import torch
import torch.distributed as dist
from testbed import compare
from torch import nn

import autotp
from autotp.core.mesh import local_device


class Tracking(nn.Module):
    """Each way to keep a statistic, and a cache whose size depends on the rank's batch."""

    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 4)
        for name in ("through_data", "replaced", "unsaved", "cache"):
            self.register_buffer(name, torch.zeros(4), persistent=name != "unsaved")

    def forward(self, x):
        if self.training:
            self.through_data.data.add_(x.mean(0))
            self.replaced = 0.5 * self.replaced + x.mean(0)
            self.unsaved += x.mean(0)
            self.cache = x.new_ones(len(x))
        return self.down(self.norm(self.up(x)).tanh()) + 0.1 * (self.through_data + self.replaced + self.unsaved)


def batch(rank):
    return torch.linspace(-1, 1, 4 * (3 + rank), device=local_device()).view(-1, 4).sin() + rank


def as_under_ddp(make, compiled, **options):
    reference, rank = make().to(local_device()), dist.get_rank()
    model = (autotp.compile if compiled else autotp.shard)(copy.deepcopy(reference), inductor=False, **options)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    for step in range(3):
        compare.step(model, (batch(rank),))
        other = copy.deepcopy(reference)
        for each, x in ((reference, batch(0)), (other, batch(1))):
            compare.step(each, (x,))
        for parameter, second in zip(reference.parameters(), other.parameters(), strict=True):
            parameter.grad.lerp_(second.grad, 0.5)
        compare.assert_same_gradients(model, reference)
        for optimizer in optimizers if step < 2 else ():
            optimizer.step()
    with torch.no_grad():
        output = model.eval()(batch(0))
        compare.assert_close(output, reference.eval()(batch(0)))
    compare.assert_same_on_all_ranks(output)
    state = model.state_dict()
    for name, expected in reference.named_buffers() if rank == 0 else ():
        compare.assert_close(state.get(name, expected), expected, name)


def with_batch_norm():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))


def test_batch_norm(ranks):
    ranks(2, as_under_ddp, with_batch_norm, compiled=True)


@pytest.mark.parametrize("stage", [0, 3, pytest.param(1, marks=pytest.mark.gpu)])
def test_every_kind_of_write(ranks, stage):
    ranks(2, as_under_ddp, Tracking, compiled=False, zero=stage)


def between_backward_and_step():
    model, rank = autotp.shard(Tracking().to(local_device())), dist.get_rank()
    compare.step(model, (batch(rank),))
    compare.assert_close(model.unsaved, batch(rank).mean(0), "the rank's own")
    model.unsaved.fill_(7)
    model.through_data.data.fill_(5)
    if rank == 1:  # alone
        with torch.no_grad():
            model.eval()(batch(0))
        compare.assert_close(model.replaced, batch(0).mean(0), floor=1)
    assert (model.unsaved == 7).all() and (model.through_data == 5).all()


def test_a_scripts_writes_stand_and_one_rank_may_evaluate(ranks):
    ranks(2, between_backward_and_step)
