"""A large weight's product adds its gradient straight to the sum, wherever nothing else must see that gradient."""

import contextlib
import copy
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from testbed import compare
from torch import nn
from torch.utils.checkpoint import checkpoint

import autotp
from autotp.core.mesh import local_device
from autotp.runtime.regions import accumulating
from autotp.zero.gradients import Accumulator


@contextlib.contextmanager
def counting_products():
    """Any weight is large enough inside. The list gets an entry for each product that adds to a sum."""
    added, add_product = [], Accumulator.add_product
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accumulating, "LEAST_ELEMENTS", 1)
        patch.setattr(Accumulator, "add_product", lambda *args: added.append(add_product(*args)))
        yield added


class SquareBlock(nn.Module):
    """A gradient that was transposed, or given to the other weight, would fit."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x):
        return x + self.first(x).tanh() @ self.second, self.second


class SharingStack(nn.Module):
    """Its first block runs twice, and one weight is also used outside its block."""

    reentrant = None

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([SquareBlock(), SquareBlock()])

    def forward(self, x):
        for block in (*self.blocks, self.blocks[0]):
            if self.reentrant is None:
                x, *self.lent = block(x)
            else:
                x = checkpoint(lambda x, block=block: block(x)[0], x, use_reentrant=self.reentrant)
        return (x @ self.blocks[1].second).square().mean()


def rows(seed, device="cpu"):
    return torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(seed)).to(device).requires_grad_()


def backward_twice(model, x):
    loss = model(x)
    loss.backward(retain_graph=True)
    loss.backward()


def hooking_a_parameter(model, x):
    with model.blocks[0].first.weight.register_hook(lambda grad: grad * 3):
        model(x).backward()


def checkpointed(model, x, reentrant):
    model.reentrant = reentrant
    model(x).backward()
    model.reentrant = None


def scaling_the_sum(model, x):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.mul_(0.5)


ACTIONS = {
    "backward": lambda model, x: model(x).backward(),
    "two forwards": lambda model, x: (model(x) + model(2 * x)).backward(),
    "twice": backward_twice,
    "some inputs": lambda model, x: model(x).backward(inputs=[model.blocks[0].second]),
    "grad of the input": lambda model, x: torch.autograd.grad(model(x), x),
    "grad of a weight": lambda model, x: torch.autograd.grad(model(x), model.blocks[0].first.weight),
    "hook": hooking_a_parameter,
    "checkpoint": lambda model, x: checkpointed(model, x, False),
    "reentrant checkpoint": lambda model, x: checkpointed(model, x, True),
    "scale": scaling_the_sum,
    "drop": lambda model, x: model.zero_grad(),
    "zero": lambda model, x: model.zero_grad(set_to_none=False),
}


@pytest.fixture(scope="module")
def pair():
    with counting_products() as added:
        torch.manual_seed(0)
        reference = SharingStack()
        yield autotp.compile(copy.deepcopy(reference), dtype=torch.float32, inductor=False), reference, added


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(sorted(ACTIONS)), max_size=5))
def test_any_order_of_a_scripts_actions(pair, names):
    model, reference, added = pair
    model.zero_grad(), reference.zero_grad()
    for seed, name in enumerate([*names, "backward"]):
        added.clear()
        actual, expected = (ACTIONS[name](each, rows(seed)) for each in (model, reference))
        if expected is not None:
            compare.assert_close(actual[0], expected[0], name)
    assert len(added) == 6
    compare.assert_same_gradients(model, reference)


def test_a_hook_on_the_compute_copy_gets_its_gradient(pair):
    model, _, added = pair
    loss, seen = model(rows(0)), []
    model.lent[0].register_hook(seen.append)
    added.clear()
    loss.backward()
    assert len(added) == 5 and seen[0].any()


def accumulates(options, products, tolerance=compare.TOLERANCE):
    device = local_device()
    reference = SharingStack().to(device)
    with counting_products() as added, warnings.catch_warnings():
        warnings.simplefilter("ignore", autotp.SlowPathWarning)  # the weight that leaves its block is gathered
        model = compare.compiled_copy(reference, example_inputs=(rows(0, device),), **options)
        where = autotp.topology(model)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, reference)]
        for _ in range(2):
            added.clear()
            for micro in range(3):
                batches = [rows(10 * micro + rank, device) for rank in range(where.dp)]
                compare.accumulate(reference, batches)
                with autotp.no_sync(model) if micro < 2 else contextlib.nullcontext():
                    model(batches[where.dp_rank]).backward()
            compare.assert_same_gradients(model, reference, tolerance)
            assert len(added) == products, len(added)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


CASES = {
    "tp": ({"tp": 2, "dtype": torch.float32}, 9),  # the weight that the block returns has a second term in its gradient
    "stage 1": ({"tp": 1, "zero": 1}, 15),  # the first gradient of three of the weights has no sum to go to
    "stage 2": ({"tp": 1, "zero": 2}, 0),
    "inductor": ({"tp": 2, "dtype": torch.float32, "inductor": True}, 9),
}


@pytest.mark.parametrize(
    "name", ["stage 1", *(pytest.param(x, marks=pytest.mark.slow) for x in CASES if x != "stage 1")]
)
def test_micro_batches(ranks, name):
    ranks(2, accumulates, *CASES[name])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "products", "tolerance"),
    [
        ({"tp": 2, "dtype": autotp.Precision(torch.float16, loss_scale=64.0)}, 9, 0.005),
        ({"tp": 1, "dtype": torch.bfloat16, "inductor": True}, 15, 0.04),
    ],
    ids=["float16 at tp", "bfloat16 at stage 0"],
)
def test_a_gpu_widens_the_product(ranks, options, products, tolerance):
    ranks(2, accumulates, options, products, tolerance)
