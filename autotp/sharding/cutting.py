"""Cut a model into the stages of a pipeline, so that they take about as long."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.options import Options
from autotp.planner.planning import optional_weights

from .stage_survey import Use, layers_of

_STAGES_A_RANK = 2  # where a schedule takes several


def stages_of_weights(
    model: nn.Module, uses: list[Use], options: Options, cuts: Sequence[str] | None
) -> dict[str, tuple[int, ...]]:
    """For each parameter, the stages that use it. ``cuts`` names the layers with which the later stages begin."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    in_layers = {name: [names[each] for each in layer.parameters()] for name, layer in layers_of(model).items()}
    used = set().union(*(use.weights for use in uses))
    towers = optional_weights(model) - used
    uses = [_use_of_towers(model, uses, towers, used), *uses]
    first_calls = {use.layer: position for position, use in reversed(list(enumerate(uses))) if use.layer is not None}
    starts = _named_starts(cuts, first_calls, options) if cuts else _best_starts(model, uses, first_calls, options)
    stages: dict[str, set[int]] = defaultdict(set)
    for position, use in enumerate(uses):
        for name in (*use.weights, *in_layers.get(use.layer or "", ())):
            stages[name].add(sum(start <= position for start in starts))
    latest = {0}
    for name in names.values():  # what forward did not reach goes with what comes before it in the model
        together = next((weights for weights in in_layers.values() if name in weights), ()) if not stages[name] else ()
        latest = stages[name] = stages[name] or set().union(*map(stages.__getitem__, together)) or {max(latest)}
    return {name: tuple(sorted(stages[name])) for name in names.values()}


def stages_as_before(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """For a sharded model. A new parameter joins its layer, and a new layer is on every rank."""
    known = {parameter: layout.stages for parameter in model.parameters() if (layout := layout_of(parameter))}
    for layer in layers_of(model).values():
        of_layer = [set(known[each]) for each in layer.parameters() if known.get(each)]
        for parameter in layer.parameters() if of_layer else ():
            known.setdefault(parameter, tuple(sorted(set.intersection(*of_layer))))
    return {name: known.get(parameter, ()) for name, parameter in model.named_parameters()}


def _use_of_towers(model: nn.Module, uses: list[Use], towers: set[str], used: set[str]) -> Use:
    """A tower that the trace did not reach runs before the text's layers. It is priced by its size."""
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    cost_of_element = sum(use.cost for use in uses) / max(sum(sizes[name] for name in used), 1)
    return Use(None, towers, cost_of_element * sum(sizes[name] for name in towers))


def _named_starts(cuts: Sequence[str], first_calls: dict[str, int], options: Options) -> list[int]:
    if unknown := [name for name in cuts if name not in first_calls]:
        example = next(iter(first_calls))
        raise UsageError(f"plan.cuts names {unknown[0]}, which is no layer that forward calls, such as {example}")
    starts = [first_calls[name] for name in cuts]
    if starts != sorted(set(starts)):
        raise UsageError("plan.cuts must name different layers, in the order in which forward calls them")
    stages, pp = len(cuts) + 1, options.pp
    if stages % pp or (options.schedule == "1f1b" and stages != pp):
        wanted = f"{pp}" if options.schedule == "1f1b" else f"a multiple of {pp}"
        raise UsageError(f"plan.cuts makes {stages} stages, and pp={pp} needs {wanted}")
    return starts


def _best_starts(model: nn.Module, uses: list[Use], first_calls: dict[str, int], options: Options) -> list[int]:
    stacks = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
    in_stacks = {name for name in first_calls if isinstance(model.get_submodule(name.rpartition(".")[0]), stacks)}
    blocks, pp = sorted(first_calls[name] for name in in_stacks - {""}), options.pp
    has_enough = len(blocks) >= _STAGES_A_RANK * pp
    stages = (
        pp * _STAGES_A_RANK if options.schedule == "interleaved" or (has_enough and options.schedule != "1f1b") else pp
    )
    if len(blocks) < stages - 1:
        raise UsageError(
            f"pp cannot cut {type(model).__name__} into {stages} stages: forward calls {len(blocks)} blocks in an "
            "nn.ModuleList or an nn.Sequential. Lower pp, or name the layers that begin stages in plan.cuts"
        )
    costs = [use.cost + 1e-3 * len(use.weights) for use in uses]  # so that layers without products count a little
    return balanced_starts(costs, blocks, stages)


def balanced_starts(costs: Sequence[float], allowed: Sequence[int], parts: int) -> list[int]:
    """Where each part but the first begins, so that the sum of the squares of their costs is least."""
    before = [0.0, *itertools.accumulate(costs)]
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # by where the parts so far end
    for part in range(parts):
        ends = allowed if part < parts - 1 else [len(costs)]
        best = {
            end: min(
                (
                    (total + (before[end] - before[start]) ** 2, [*cuts, end])
                    for start, (total, cuts) in best.items()
                    if start < end
                ),
                default=(math.inf, []),
            )
            for end in ends
        }
    return best[len(costs)][1][:-1]
