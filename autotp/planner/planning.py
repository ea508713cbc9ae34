"""Derive a plan from a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

from torch import nn

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.options import require_count
from autotp.core.places import with_layer_renamed
from autotp.ops.liger import refuse_liger
from autotp.ops.quantized.converting import converted_outline
from autotp.passes.splits.find_splits import WeightSplit, find_splits
from autotp.passes.splits.reasons import UNUSED

from .example_inputs import Inputs
from .plans import Entry, Plan
from .steps import Step
from .tracing import Trace, trace


def plan(model: nn.Module, tp: int, *, example_inputs: Inputs | None = None) -> Plan:
    """How ``model`` would be split over ``tp`` ranks. It needs no process group and no weights."""
    require_unsharded(model)
    return derive_plan(converted_outline(model), tp, example_inputs, count_collectives=True)


def require_unsharded(model: nn.Module) -> None:
    if any(map(layout_of, model.parameters())):
        raise UsageError("this model is already sharded. Call autotp.plan and autotp.cost before autotp.compile")


def derive_plan(model: nn.Module, tp: int, example_inputs: Inputs | None, count_collectives: bool) -> Plan:
    """Trace the model, if it has anything to split, and make its plan."""
    require_count("tp", tp)
    if tp == 1 or next(model.parameters(), None) is None:
        return plan_from(None, model, tp)
    refuse_liger(model)
    return plan_from(trace(model, example_inputs), model, tp, count_collectives)


def plan_from(traced: Trace | None, model: nn.Module, tp: int, count_collectives: bool = False) -> Plan:
    """The plan for a trace of the model. One that can count its collectives keeps the trace alive."""
    model_name = type(model).__name__
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    if tp == 1 or traced is None:
        whole = {name: Entry(shape, "replicated", reason="tp is 1") for name, shape in shapes.items()}
        return Plan(model_name, tp, whole, lambda _: {})

    choices = find_splits(traced.graph, traced.weights, traced.inputs, tp, traced.read_raw)
    choices |= dict(_split_unused(model, "", traced.unused, tp, {}))
    entries = {}
    for name, shape in shapes.items():
        entries[name] = Entry(shape, **vars(choices[traced.skipped.get(name, name)]))
    _name_own_blocks(entries, traced)

    def count(plan: Plan) -> Mapping[str, int]:
        return Step.of(traced, plan).collectives()

    return Plan(model_name, tp, entries, count if count_collectives else None)


def plan_of_parts(model: nn.Module, tp: int) -> Plan:
    """For a model that cannot be traced whole: the plans of its largest parts that can."""
    parameters = dict(model.named_parameters())
    choices = dict(_split_unused(model, "", set(parameters), tp, {}))
    entries = {
        name: Entry(tuple(parameter.shape), **vars(choices.get(name, WeightSplit(reason=UNUSED))))
        for name, parameter in parameters.items()
    }
    return Plan(type(model).__name__, tp, entries)


def optional_weights(model: nn.Module) -> set[str]:
    """The weights that text alone does not reach, in a model that says it takes text and also images or sound."""
    for module in model.modules():
        modalities = getattr(module, "input_modalities", ())
        if isinstance(modalities, (tuple, list)) and "text" in modalities and len(modalities) > 1:
            try:
                unused = trace(module, None, with_values=False).unused
            except UsageError:  # it needs more than text
                return set()
            ids = {id(parameter) for name, parameter in module.named_parameters() if name in unused}
            return {name for name, parameter in model.named_parameters() if id(parameter) in ids}
    return set()


def _name_own_blocks(entries: dict[str, Entry], traced: Trace) -> None:
    """Make the reasons of a skipped block name that block, and not the one that was traced in its place."""
    for name, stand_in in traced.skipped.items():
        entry = entries[name]
        if not entry.reason:
            continue
        block = next(block.name for block in traced.blocks if stand_in.startswith(f"{block.name}."))
        own_block = name.removesuffix(stand_in.removeprefix(block))
        entries[name] = dataclasses.replace(entry, reason=with_layer_renamed(entry.reason, block, own_block))


def _split_unused(
    module: nn.Module, prefix: str, unused: set[str], tp: int, known: dict[str, dict[str, WeightSplit]]
) -> Iterator[tuple[str, WeightSplit]]:
    """Trace by itself each largest part that the inputs did not reach, such as cross-attention or a vision tower.

    ``known`` holds the choices for each kind of part that has been traced so far.
    """
    matrices = {prefix + name for name, parameter in module.named_parameters() if parameter.ndim > 1}
    if len(matrices & unused) < 2:
        return
    if matrices <= unused and type(module).forward is not nn.Module.forward:
        kind = repr((module, [parameter.shape for parameter in module.parameters()]))
        if kind not in known:
            known[kind] = _split_part(module, tp)
        reached = {prefix + name: choice for name, choice in known[kind].items() if prefix + name in unused}
        yield from reached.items()
        unused = unused - reached.keys()
    for name, child in module.named_children():
        yield from _split_unused(child, f"{prefix}{name}.", unused, tp, known)


def _split_part(module: nn.Module, tp: int) -> dict[str, WeightSplit]:
    """The choices for the weights that a part reads when it runs alone. There are none if it cannot be traced."""
    try:
        part = trace(module, None, with_values=False, fold=False)
        choices = find_splits(part.graph, part.weights, part.inputs, tp, part.read_raw, is_part=True)
    except UsageError:
        return {}
    return {name: choices[name] for node, name in part.weights.items() if node.users}
