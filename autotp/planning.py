"""Derive a plan from a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import fx, nn

from .errors import UsageError
from .example_inputs import Inputs
from .layout import layout_of
from .passes.boundary import SHARD, UNSHARD, encode
from .passes.find_splits import Choice, find_splits
from .passes.propagate import Propagation
from .passes.redistribute import Group
from .passes.strategy import Settings
from .plans import Entry, Plan
from .settings import require_count
from .tracing import Trace, trace


def plan(model: nn.Module, tp: int, *, example_inputs: Inputs | None = None) -> Plan:
    """How ``model`` would be split over ``tp`` ranks. It needs no process group and no weights."""
    if any(map(layout_of, model.parameters())):
        raise UsageError("this model is already sharded. Call autotp.plan before autotp.compile")
    return derive_plan(model, tp, example_inputs, count_collectives=True)


def derive_plan(model: nn.Module, tp: int, example_inputs: Inputs | None, count_collectives: bool) -> Plan:
    require_count("tp", tp)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    name = type(model).__name__
    if tp == 1 or not shapes:
        whole = {key: Entry(shape, "replicated", reason="tp is 1") for key, shape in shapes.items()}
        return Plan(name, tp, whole, lambda _: {})
    traced = trace(model, example_inputs)
    choices = find_splits(traced.graph, traced.weights, traced.inputs, tp, traced.read_raw)
    unused = {name for node, name in traced.weights.items() if not node.users}
    choices |= dict(_split_unused(model, "", unused, tp, {}))
    entries = {key: Entry(shape, **vars(choices[key])) for key, shape in shapes.items()}
    return Plan(name, tp, entries, _Step(traced, tp).collectives if count_collectives else None)


def _split_unused(
    module: nn.Module, prefix: str, unused: set[str], tp: int, known: dict[str, dict[str, Choice]]
) -> Iterator[tuple[str, Choice]]:
    """Trace by itself each largest part that the inputs did not reach, such as cross-attention or a vision tower."""
    names = {f"{prefix}{name}" for name, parameter in module.named_parameters() if parameter.ndim > 1}
    if len(names & unused) < 2:
        return
    if names <= unused and type(module).forward is not nn.Module.forward:
        kind = repr((module, [parameter.shape for parameter in module.parameters()]))
        if kind not in known:
            try:
                part = trace(module, None, with_values=False)
                known[kind] = find_splits(part.graph, part.weights, part.inputs, tp, part.read_raw, is_part=True)
                known[kind] = {name: known[kind][name] for node, name in part.weights.items() if node.users}
            except UsageError:
                known[kind] = {}
        reached = {prefix + name: choice for name, choice in known[kind].items() if prefix + name in unused}
        yield from reached.items()
        unused = unused - reached.keys()
    for name, child in module.named_children():
        yield from _split_unused(child, f"{prefix}{name}.", unused, tp, known)


class _Step:
    """The graph of a forward and backward, which tells what any plan for the model would communicate."""

    def __init__(self, traced: Trace, tp: int) -> None:
        self.gradients, self.tp = traced.add_backward(), tp
        self.graph, self.weights = traced.graph, traced.weights

    def collectives(self, plan: Plan) -> Mapping[str, int]:
        graph, group = fx.Graph(), Group("", 0, self.tp)
        copies: dict[fx.Node, fx.Node] = {}

        def boundary(op: object, node: fx.Node, name: str) -> fx.Node:
            if plan[name].placement.cut is None:
                return node
            marked = graph.call_function(op, (node, encode(plan[name].placement, group)))  # type: ignore[arg-type]
            marked.meta["val"] = node.meta["val"]
            return marked

        *nodes, output = self.graph.nodes
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node in self.weights:
                copies[node] = boundary(UNSHARD, copies[node], self.weights[node])
        gradients = [boundary(SHARD, copies[node], name) for name, node in self.gradients.items()]
        graph.output([*(copies[node] for node in output.all_input_nodes), *gradients])
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        return Propagation(graph, Settings(self.tp)).collectives()
