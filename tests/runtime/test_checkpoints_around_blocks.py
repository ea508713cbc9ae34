"""A checkpoint around a compiled block must see the same tensors saved in forward and when it runs that again."""

import copy

import pytest
import torch
from testbed import compare, pipelines
from torch import nn
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import checkpoint

import autotp


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        if len(x) == 7:
            x = x * len(str(x))  # no graph can hold this
        h = self.up(x)
        is_fixed = statically_known_true(x.shape[0] < 100)  # the graphs save different tensors, as Inductor's may
        return x + self.down(h.softmax(1) if is_fixed else h.exp() / h.exp().sum(1, keepdim=True))


class Checkpointed(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()


def _forwards_before_one_backward(lengths):
    reference = Checkpointed([Block(), Block()])
    model = autotp.compile(copy.deepcopy(reference), tp=2, inductor=False, example_inputs=torch.randn(3, 8))
    runs = []
    for block in model:
        block.register_forward_pre_hook(lambda *_: runs.append(1))
    inputs = [torch.randn(length, 8) for length in lengths]
    for each in (model, reference):
        sum(map(each, inputs)).backward()
    compare.assert_same_gradients(model, reference)
    assert len(runs) == 4 * len(lengths)


def test_a_later_graph_does_not_take_over_a_call_that_runs_again(ranks):
    ranks(2, _forwards_before_one_backward, [4, 9, 4])


def _with_a_length_that_has_no_graph():
    with pytest.warns(autotp.SlowPathWarning, match="graph break"):
        _forwards_before_one_backward([4, 7, 4, 5])


def test_nor_does_uncompiled_code(ranks):
    ranks(2, _with_a_length_that_has_no_graph)


def _under_the_scripts_hooks(options):
    reference, batch, kinds = pipelines.build("llama", 2), pipelines.batch_of(0, length=40), set()
    model = autotp.compile(copy.deepcopy(reference), inductor=False, **options)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kinds.add(type(x)) or x.detach(), lambda x: x):
        compare.assert_same_step(model, reference, batch)
    assert torch.Tensor in kinds and FakeTensor not in kinds


@pytest.mark.parametrize("options", [{"compact_tokens": True, "tp": 2}, {"pp": 2}], ids=str)
def test_what_is_only_traced_is_not_saved(ranks, options):
    ranks(2, _under_the_scripts_hooks, options)
