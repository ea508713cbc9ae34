"""What a model's own code does between its layers, under pp."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from testbed import compare, pipelines
from torch import nn
from torch.utils.checkpoint import checkpoint

from autotp.runtime.pipeline.buffers import StageBuffers
from autotp.runtime.pipeline.stage import StageRun


@dataclasses.dataclass
class State:
    total: torch.Tensor | float = 0.0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, notes=None):
        y = self.second(self.first(x).tanh())
        self.penalty = y.square().mean()
        if isinstance(notes, list):
            notes.append(y)
        elif isinstance(notes, State):
            notes.total = notes.total + y
        elif callable(notes):
            notes(y)
        return x + y


class Flip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


class Attach(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, loss: x * 1)
    backward = staticmethod(lambda ctx, grad: (grad, torch.ones(())))


class Net(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.start = way, nn.Parameter(torch.randn(8))
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.norm = nn.BatchNorm1d(8, affine=True)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, target):
        self.calls += 1
        way, left, table = self.way, [], torch.zeros(*x.shape, 4)
        notes = {"list": left, "dataclass": State(), "closure": lambda y: left.append(y)}.get(way)
        x = first = x + self.start
        for number, block in enumerate(self.blocks):
            x = checkpoint(block, x, use_reentrant=way == "reentrant") if "ent" in way else block(x, notes)
            if way == "write":
                table[..., number] = x
            if way == "view" and number == 0:
                view = first[:, :2]
            if way == "function":
                x = Flip.apply(x)
            if way == "branch" and x.abs().mean() < 0:
                break
        if way == "view":
            first.add_(1)
            x = x + view.sum()
        x = x + first * self.start + sum(left) + table.prod(-1) + getattr(notes, "total", 0)
        x = {"function at the end": Flip.apply, "statistics": self.norm}.get(way, lambda x: x)(x)
        x = Attach.apply(x, x.mean()) if way == "attached" else x
        loss = F.mse_loss(x, target, reduction="sum" if way == "sum" else "mean")
        return loss + sum(block.penalty for block in self.blocks) if way == "attribute" else loss


def _net(way):
    reference, x, target = Net(way), torch.randn(4, 8), torch.randn(4, 8)
    model = pipelines.cut(reference, example_inputs=(x, target), micro_batches=2)
    for _ in range(3):  # the first runs backward after forward, and the third sends only what the second has needed
        model.zero_grad()
        reference.zero_grad()
        (loss := model(x, target)).backward()
        parts = [
            reference(*part) / (1 if way == "sum" else 2) for part in zip(x.chunk(2), target.chunk(2), strict=True)
        ]
        sum(parts).backward()
        compare.assert_close(loss, sum(parts))
        compare.assert_same_gradients(model, reference)
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


RIGHT = [
    "list",
    "dataclass",
    "attribute",
    "write",
    "branch",
    "sum",
    "statistics",
    "function at the end",
    "not re-entered",
]


@pytest.mark.parametrize("way", RIGHT)
def test_what_a_models_own_code_does_between_its_layers(ranks, way):
    ranks(2, _net, way)


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ("closure", "leaves blocks.0 other than"),
        ("reentrant", "an autograd function calls blocks.0 at .*test_pipeline_events.py"),
        ("function", "cannot follow the autograd function at .*test_pipeline_events.py"),
        ("view", "shared its memory with another one"),
        ("attached", "Attach adds a loss of its own"),
    ],
)
def test_what_cannot_be_cut_is_refused(ranks, way, message):
    with pytest.raises(AssertionError, match=message):
        ranks(2, _net, way)
    ranks.close() if way in ("function", "view", "attached") else None  # the other stage may be waiting


def test_a_result_is_not_taken_for_an_earlier_one_that_had_its_address():
    """In generation, a stage gets its own results back. The first tensors are then freed, and their ids reused."""
    stage, tensor = StageRun(SimpleNamespace(count=2), 0, torch.device("cpu"), StageBuffers([])), torch.zeros(2)
    earlier = stage._event("earlier", lambda: tensor, [], [])
    stage.take(stage.journal, dict.fromkeys(stage.held(), torch.ones(2)))
    later = stage._event("later", lambda: tensor, [], [])
    assert (stage.value_of(earlier).tolist(), stage.value_of(later).tolist()) == ([1, 1], [0, 0])
