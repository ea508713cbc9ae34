"""Derive a plan from a model."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.options import require_count
from autotp.passes.find_splits import Choice, find_splits

from .example_inputs import Inputs
from .liger import refuse_liger
from .plans import Entry, Plan
from .steps import Step
from .tracing import Trace, trace


def plan(model: nn.Module, tp: int, *, example_inputs: Inputs | None = None) -> Plan:
    """How ``model`` would be split over ``tp`` ranks. It needs no process group and no weights."""
    require_unsharded(model)
    return derive_plan(model, tp, example_inputs, count_collectives=True)


def require_unsharded(model: nn.Module) -> None:
    if any(map(layout_of, model.parameters())):
        raise UsageError("this model is already sharded. Call autotp.plan and autotp.cost before autotp.compile")


def derive_plan(model: nn.Module, tp: int, example_inputs: Inputs | None, count_collectives: bool) -> Plan:
    require_count("tp", tp)
    is_trivial = tp == 1 or next(model.parameters(), None) is None
    if not is_trivial:
        refuse_liger(model)
    return plan_from(None if is_trivial else trace(model, example_inputs), model, tp, count_collectives)


def plan_from(traced: Trace | None, model: nn.Module, tp: int, count_collectives: bool = False) -> Plan:
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    name = type(model).__name__
    if tp == 1 or traced is None:
        whole = {key: Entry(shape, "replicated", reason="tp is 1") for key, shape in shapes.items()}
        return Plan(name, tp, whole, lambda _: {})
    choices = find_splits(traced.graph, traced.weights, traced.inputs, tp, traced.read_raw)
    choices |= dict(_split_unused(model, "", traced.unused, tp, {}))
    entries = {key: Entry(shape, **vars(choices[traced.skipped.get(key, key)])) for key, shape in shapes.items()}
    return Plan(name, tp, entries, (lambda plan: Step.of(traced, plan).collectives()) if count_collectives else None)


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
                part = trace(module, None, with_values=False, fold=False)
                known[kind] = find_splits(part.graph, part.weights, part.inputs, tp, part.read_raw, is_part=True)
                known[kind] = {name: known[kind][name] for node, name in part.weights.items() if node.users}
            except UsageError:
                known[kind] = {}
        reached = {prefix + name: choice for name, choice in known[kind].items() if prefix + name in unused}
        yield from reached.items()
        unused = unused - reached.keys()
    for name, child in module.named_children():
        yield from _split_unused(child, f"{prefix}{name}.", unused, tp, known)
