"""A loss that an autograd function attaches in backward trains as on one device, also under float16's loss scale."""

import copy
import warnings

import pytest
import torch
from testbed import compare
from torch import nn
from torch.utils.checkpoint import checkpoint

import autotp
from autotp.core.mesh import local_device

FLOAT16 = autotp.Precision(torch.float16, initial_scale=256)


def function(name, gradients):
    """It passes on ``hidden``. ``gradients`` gives those of both inputs, from the output's and the second input."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, shares):
            ctx.save_for_backward(shares)
            return hidden.clone()

        @staticmethod
        def backward(ctx, grad):
            return gradients(grad, *ctx.saved_tensors)

    Function.__name__ = name
    return Function


def masked(grad, shares):
    grad = grad.clone()
    grad[grad < 0] = 0
    grad[0] = 0
    return grad, shares * grad.sum()


def through_complex_numbers(grad, shares):
    return torch.fft.irfft(torch.fft.rfft(grad.float())).to(grad.dtype), None


def scattered(grad, shares):
    largest, index = shares.max(0, keepdim=True)
    return grad, torch.zeros_like(shares).scatter_(0, index, largest)


FUNCTIONS = {
    "ones": lambda grad, shares: (grad, torch.ones(4, device=grad.device).cumsum(0)),
    "from a saved tensor": lambda grad, shares: (grad, 8 * shares),
    "a saved tensor": lambda grad, shares: (grad, shares),
    "scattered": scattered,
    "masked": masked,
    "complex": through_complex_numbers,
    "reversed": lambda grad, shares: (-grad, shares * grad.sum()),
    "added": lambda grad, shares: (grad + shares[0].to(grad.dtype), None),
}


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.router, self.up, self.down = nn.Linear(8, 4), nn.Linear(8, 16), nn.Linear(16, 8)
        self.function = function("Attach", FUNCTIONS[kind])

    def forward(self, x):
        return self.function.apply(self.down(self.up(x).tanh()), self.router(x).float().softmax(-1).mean((0, 1)))


class Net(nn.Module):
    def __init__(self, kind, reentrant=None):
        super().__init__()
        self.first, self.blocks, self.reentrant = nn.Linear(8, 8), nn.ModuleList([Block(kind)]), reentrant

    def forward(self, x):
        (block,), x = self.blocks, self.first(x)
        x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x.float().square().mean()


def check(kinds, compiled=False, reentrant=None, tolerance=1e-2, **options):
    x = torch.arange(2 * 9 * 8.0, device=local_device()).view(2, 9, 8).sin()
    for kind in kinds:
        reference = Net(kind, reentrant).to(x.device)
        make = autotp.compile if compiled else autotp.shard
        model = make(copy.deepcopy(reference), inductor=False, example_inputs=(x,), **options)
        with warnings.catch_warnings(record=True, action="always", category=autotp.SlowPathWarning) as caught:
            for _ in range(2):
                compare.assert_same_step(model, reference, (x,), tolerance)
        is_broken = any("attaches a loss" in str(each.message) for each in caught)
        assert is_broken == (compiled and "dtype" in options and kind != "reversed"), kind


def test_every_kind_in_float16(ranks):
    ranks(2, check, [kind for kind in FUNCTIONS if kind != "added"], zero=3, dtype=FLOAT16)


def test_compiled_in_float16(ranks):
    ranks(2, check, ["ones", "reversed"], compiled=True, zero=3, dtype=FLOAT16)


@pytest.mark.parametrize("reentrant", [False, True, pytest.param(True, marks=pytest.mark.gpu)])
def test_under_a_checkpoint(ranks, reentrant):
    ranks(2, check, ["ones"], reentrant=reentrant, tp=2, dtype=FLOAT16)


def test_under_cp(ranks):
    ranks(2, check, ["ones"], compiled=True, tolerance=compare.TOLERANCE, cp=2)


def refused():
    with pytest.raises(autotp.UsageError, match=r"Attach adds a term .* use bfloat16"):
        check(["added"], dtype=FLOAT16)


def test_a_term_that_is_added_to_the_gradient_is_refused(ranks):
    ranks(1, refused)


class HookedBlock(nn.Module):
    def __init__(self, hook, is_on_input):
        super().__init__()
        self.up, self.down, self.hook, self.is_on_input = nn.Linear(8, 16), nn.Linear(16, 8), hook, is_on_input

    def forward(self, x):
        hidden = self.up(x).tanh()
        (x if self.is_on_input else hidden).register_hook(self.hook)
        return self.down(hidden)


def hooks(make):
    x = torch.arange(2 * 9 * 8.0).view(2, 9, 8).sin()
    kinds = lambda grad: grad + 0.01, lambda grad: grad.clamp(-1e-3, 1e-3), lambda grad: None
    for number, hook in enumerate(kinds):
        reference = Net("ones")
        reference.blocks[0] = HookedBlock(hook, is_on_input=number == 1)
        model = make(copy.deepcopy(reference), inductor=False, dtype=FLOAT16)
        with warnings.catch_warnings(action="ignore", category=autotp.SlowPathWarning):
            compare.assert_same_step(model, reference, (x,), 1e-2)


@pytest.mark.parametrize("make", [autotp.shard, autotp.compile])
def test_a_hook_on_a_tensor_sees_no_scale(ranks, make):
    ranks(1, hooks, make)
