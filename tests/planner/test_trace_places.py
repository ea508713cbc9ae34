"""The trace says in which layer and at which line each op ran, so that a plan's reasons can."""

import inspect
from unittest import mock

import torch
from torch import nn

from autotp.passes.splits.find_splits import WeightSplit
from autotp.planner import planning
from autotp.planner.tracing import trace

aten = torch.ops.aten


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Model(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(Mlp()) for _ in range(blocks)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.sin()


def at(function, offset):
    return f"(test_trace_places.py:{inspect.getsourcelines(function)[1] + offset})"


def places(model, op):
    graph = trace(model, (torch.ones(2, 8),)).graph
    return [node.meta["place"] for node in graph.find_nodes(op="call_function", target=op)]


def test_each_op_has_its_layer_and_the_line_of_the_model():
    line = at(Mlp.forward, 1)
    assert places(Model(2), aten.tanh.default) == [f"blocks.0.0 {line}", f"blocks.1.0 {line}"]
    assert places(Model(1), aten.mm.default) == [f"blocks.0.0.up {line}", f"blocks.0.0.down {line}"]
    assert places(Model(1), aten.sin.default) == [f"Model {at(Model.forward, 3)}"]


def test_a_model_of_torch_layers_does_not_name_the_line_that_planned_it():
    (place,) = places(nn.Sequential(nn.Linear(8, 8, bias=False)), aten.mm.default)
    assert place.startswith("0 (linear.py:")


def test_a_skipped_block_is_named_in_its_own_reasons_and_folded_in_the_table():
    def with_places_as_reasons(graph, weights, *args):
        return {name: WeightSplit(reason=place_of_use(node)) for node, name in weights.items()}

    def place_of_use(weight):
        return next((user.meta["place"] for user in weight.users), "")

    with mock.patch.object(planning, "find_splits", with_places_as_reasons):
        plan = planning.plan(Model(4), 2, example_inputs=(torch.ones(2, 8),))
    line = at(Mlp.forward, 1)
    assert plan["blocks.3.0.up.weight"].reason == f"blocks.3.0.up {line}"
    assert "blocks.*.0.up.weight (x4)" in str(plan) and f"blocks.*.0.up {line}" in str(plan)
