"""The output head fused with the loss, and every other use of its logits."""

import compare
import models
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from simulate import on_threads
from torch import nn

from autotp.head_loss import HeadLoss, Task
from autotp.passes.placement import deal


@given(st.integers(2, 3), st.integers(1, 11), st.booleans(), st.booleans(), st.sampled_from([0.0, 0.2]))
def test_chunks_give_the_loss_and_gradients_of_torch(ranks, tokens, biased, mean, smoothing):
    torch.manual_seed(tokens)
    whole = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((tokens, 8), (7, 8), (7,))]
    x, weight, bias = whole = [*whole[:2], whole[2] if biased else None]
    targets, pieces = torch.randint(7, (tokens,)), deal(7, ranks).over(7)
    options = {"ignore_index": 2, "label_smoothing": smoothing, "reduction": "mean" if mean else "sum"}
    expected = F.cross_entropy(F.linear(x, weight, bias), targets, **options)
    grads = torch.autograd.grad(3 * expected, whole[: 2 + biased])

    def one(group):
        rows = slice(*pieces[group.rank].spans[0])
        mine = x, weight[rows], bias[rows] if biased else None
        loss = HeadLoss.apply(*mine, targets, Task(group, pieces[group.rank], 7, 2, smoothing, mean))
        torch.testing.assert_close(loss, expected, equal_nan=True)
        if loss.isfinite():
            actual = torch.autograd.grad(3 * loss, mine[: 2 + biased])
            torch.testing.assert_close(actual, (grads[0], *(grad[rows] for grad in grads[1:])))

    on_threads(ranks, one)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def written_through_a_view(logits, labels):
    flat = logits.view(-1, 101)
    logits.mul_(0.5)
    return F.cross_entropy(flat, labels)


LOSSES = {
    "fused": lambda logits, labels: F.cross_entropy(logits.float().view(-1, 101), labels),
    "and_more": lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels) + logits.logsumexp(-1).mean(),
    "function": lambda logits, labels: F.cross_entropy(Doubled.apply(logits).flatten(0, 1), labels),
    "written": written_through_a_view,
}


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.table, self.head, self.loss = nn.Embedding(101, 16), nn.Linear(16, 101), loss
        self.blocks = nn.ModuleList([nn.LayerNorm(16), models.Mlp()])

    def forward(self, ids):
        logits = self.head(self.blocks[1](self.blocks[0](self.table(ids))))
        return LOSSES[self.loss](logits, ids.flatten()), logits


def uses(name):
    reference, batch = Model(name), (torch.randint(101, (4, 16)),)
    model = compare.compiled_copy(reference)
    compare.assert_same_step(model, reference, batch)
    if name == "fused":
        with torch.profiler.profile(record_shapes=True) as profile:
            compare.step(model, batch)
        products = [event.input_shapes for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
        shapes = [shape for operands in products for shape in operands]
        assert [4, 16] in shapes and not any(shape in ([64, 51], [64, 50]) for shape in shapes)
    outputs = [each(*batch) for each in (model, reference)]
    for each, (loss, _) in zip((model, reference), outputs, strict=True):
        loss.backward()
        for parameter in each.parameters():
            parameter.data -= parameter.grad
    compare.assert_close(outputs[0][1], outputs[1][1], "logits read after the step")


@pytest.mark.parametrize("name", LOSSES)
def test_uses_of_the_logits(ranks, name):
    ranks(2, uses, name)
