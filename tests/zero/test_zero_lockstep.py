"""dp ranks that leave the order they have learnt: alike, which is allowed, or differently, which stops all of them."""

import copy

import pytest
import torch
import torch.distributed as dist
from testbed import compare, models

import autotp
from autotp import UsageError, Zero
from autotp.core.layout import layout_of


class Pair:
    def __init__(self, tp, zero=3):
        self.reference = models.Routed(models.Mlp(hidden=hidden) for hidden in (8, 16, 24, 32))
        self.model = autotp.shard(
            copy.deepcopy(self.reference), tp, zero=zero, example_inputs=(torch.ones(3, 16), (0, 1, 2, 3))
        )
        self.topology = autotp.topology(self.model)
        self.optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (self.model, self.reference)]
        self.rows = torch.randn(self.topology.dp, 3, 16)
        self.mine = self.rows[self.topology.dp_rank]

    def step(self, *routes):
        for each, x in ((self.model, self.mine), (self.reference, self.rows)):
            each.zero_grad()
            sum(each(x, route) for route in routes or [(0, 1, 2)]).backward()
        self.assert_same(autotp.get_local_grad)
        for optimizer in self.optimizers:
            optimizer.step()

    def assert_same(self, value_of):
        """Each rank checks its own shards."""
        for ours, theirs in zip(self.model.parameters(), self.reference.parameters(), strict=True):
            expected = None if value_of(theirs) is None else layout_of(ours).local_of(value_of(theirs))
            torch.testing.assert_close(value_of(ours), expected, rtol=1e-4, atol=1e-7)


def disagree(tp):
    pair = Pair(tp)
    last = pair.topology.dp_rank == pair.topology.dp - 1
    faults = [
        ({"route": (0, 3, 2)}, {}, r"blocks\.1 on rank \d and blocks\.3 on rank"),
        ({}, {"route": (3, 1, 2)}, r"blocks\.3 on rank \d and blocks\.0 on rank"),
        ({"route": (0, 1)}, {}, r"blocks\.2 on rank \d and none on rank"),
        ({"route": (0, 1, 2, 3)}, {}, r"none on rank \d and blocks\.3 on rank"),
        ({"route": (0, 1, 3)}, {"route": (0, 3, 1)}, r"blocks\.3 on rank \d and blocks\.1 on rank"),
        ({"cut": 2}, {}, r".* on rank \d and none on rank"),  # only backward differs
    ]
    for on_last, on_others, message in faults:
        for _ in range(3):
            pair.step()
        with pytest.raises(UsageError, match=f"same modules in the same order, but the next module is {message}"):
            pair.model(pair.mine, **(on_last if last else on_others)).backward()
        pair.optimizers[0].step()
        pair.assert_same(autotp.get_local_param)
    pair.step()


@pytest.mark.parametrize(("world", "tp"), [(2, 1), (3, 1), (4, 2)])
def test_ranks_that_leave_a_learnt_order_differently_all_raise_and_can_go_on(ranks, world, tp):
    ranks(world, disagree, tp)


def evaluate_alone(tp):
    pair = Pair(tp)
    for _ in range(3):
        pair.step()
    for _ in range(7):
        with torch.no_grad():
            pair.model(pair.mine)
    with pytest.raises(UsageError, match=r"next module is blocks\.1 on rank \d and blocks\.3"), torch.no_grad():
        pair.model(pair.mine, (0, 3) if pair.topology.dp_rank else (0, 1, 2))


def test_a_forward_without_gradients_raises_by_itself(ranks):
    ranks(4, evaluate_alone, 2)


def change_together(tp, zero):
    pair = Pair(tp, zero)
    for routes in [[(0, 1, 2)]] * 3 + [[(0, 3, 2)]] * 3 + [[(0, 3)], [(1, 0, 1)], *[[(0, 1), (2, 3)]] * 3, [(0, 1)]]:
        pair.step(*routes)
        if len(routes[0]) == 2:
            with torch.inference_mode():
                compare.assert_close(pair.model(pair.rows), pair.reference(pair.rows))
    for _ in range(12):  # with gradients, and never a backward
        compare.assert_close(pair.model(pair.rows), pair.reference(pair.rows))
    pair.step()


@pytest.mark.parametrize(
    ("world", "tp", "zero"),
    [(2, 1, Zero(3)), (2, 1, Zero(3, param_persistence_threshold=20)), (4, 2, Zero(3, max_reuse_distance=600))],
)
def test_ranks_may_change_their_order_together(ranks, world, tp, zero):
    ranks(world, change_together, tp, zero)


def one_rank_writes(zero):
    pair = Pair(1, zero)
    for _ in range(3):
        pair.step()
        pair.model(pair.mine).backward()  # a micro-batch, so that no optimizer step comes before the next forward
        with torch.no_grad():
            pair.reference.blocks[1].up.bias[8:] += 1
            if dist.get_rank() == 1:
                bias = pair.model.blocks[1].up.bias
                autotp.set_local_param(bias, autotp.get_local_param(bias) + 1)
    pair.step()


@pytest.mark.parametrize("zero", [Zero(2), Zero(3), Zero(3, param_persistence_threshold=20)])
def test_a_write_on_one_rank_reaches_all(ranks, zero):
    ranks(2, one_rank_writes, zero)
