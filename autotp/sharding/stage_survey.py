"""Trace a model to learn in which order it uses its layers and weights, and refuse what a pipeline could not follow."""

from __future__ import annotations

import functools
import math
import sys
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from autotp.core.errors import UsageError
from autotp.core.places import model_line
from autotp.passes import torch_internals as internals
from autotp.passes.call import name_of
from autotp.planner.example_inputs import Inputs
from autotp.planner.recording import Recorder
from autotp.planner.tracing import trace
from autotp.runtime.pipeline.effects import Effects, left_on, tensor_attributes
from autotp.runtime.pipeline.encoding import CannotEncode, encode
from autotp.runtime.pipeline.stage import cannot_follow
from autotp.runtime.regions.region import find_regions

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "grouped_mm_fallback")


@dataclass
class Use:
    """A call of a layer, or the code between two."""

    layer: str | None
    weights: set[str] = field(default_factory=set)
    cost: float = 0  # multiplications in forward


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that a stage runs as a whole, by name."""
    regions = {region for region in find_regions(model, math.inf) if next(region.parameters(), None) is not None}
    return {name: module for name, module in model.named_modules() if module in regions}


def uses_in_order(model: nn.Module, example_inputs: Inputs | None) -> list[Use]:
    tries: list[_LayerWatch] = []
    traced = trace(model, example_inputs, fold=False, watch=lambda *given: tries.append(_LayerWatch(*given)))
    watch = tries[-1]
    if watch.refusal:
        raise watch.refusal
    nodes = list(traced.graph.nodes)
    if exchange := next((node for node in nodes if "c10d" in getattr(node.target, "namespace", "")), None):
        raise UsageError(f"pp cannot cut this model: {exchange.meta['place']} exchanges tensors with other ranks")
    ends = [*watch.starts[1:], len(nodes)]
    for use, start, stop in zip(watch.uses, watch.starts, ends, strict=True):
        own = {node for node in nodes[start:stop] if node.op == "call_function"}
        use.weights = {traced.weights[x] for node in own for x in node.all_input_nodes if x in traced.weights}
        use.cost = sum(map(_multiplications, own))
        if use.layer is not None:
            _require_no_stray_result(use.layer, own, watch.declared)
    return watch.uses


def uses_by_registration(model: nn.Module) -> list[Use]:
    """For a model that cannot be traced yet."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [
        Use(name, {names[each] for each in layer.parameters()}, sum(map(Tensor.numel, layer.parameters())))
        for name, layer in layers_of(model).items()
    ]


class _LayerWatch:
    """Notes where each call of a layer lies among the nodes of a trace."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        self._recorder = recorder
        self.uses, self.starts = [Use(None)], [0]
        self.declared: set[fx.Node] = set()  # the results that a journal would have
        self.refusal: UsageError | None = None
        for name, layer in layers_of(model).items():
            vars(layer)["forward"] = functools.partial(self._call, name, layer, layer.forward)

    def _begin(self, layer: str | None) -> None:
        self.uses.append(Use(layer))
        self.starts.append(len(self._recorder.graph.nodes))

    def _call(self, name: str, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.uses[-1].layer is not None:
            return forward(*args, **kwargs)
        if internals.in_custom_function():
            self.refusal = self.refusal or UsageError(
                f"pp cannot cut this model: an autograd function calls {name} at {model_line(sys._getframe())}. "
                "If that is a checkpoint, pass use_reentrant=False"
            )
        effects, before = Effects([*args, *kwargs.values()]), tensor_attributes(layer)
        self._begin(name)
        result = forward(*args, **kwargs)
        self._begin(None)
        effects.apply(changes := effects.take_changes())
        known = set(map(id, effects.known))

        def refer(value: Any) -> int | None:
            if isinstance(value, Tensor) and self._recorder.has_seen(value):
                self.declared.add(self._recorder.node_of(value))
            return 0 if isinstance(value, Tensor) or id(value) in known else None

        try:
            encode([result, changes, left_on(layer, before)], refer)
        except CannotEncode as error:
            self.refusal = cannot_follow(name, error)
        list(map(refer, effects.known))  # it may have written to them
        return result


def _require_no_stray_result(layer: str, own: set[fx.Node], declared: set[fx.Node]) -> None:
    for node in own - declared:
        users = [user for user in node.users if user not in own]
        if users and getattr(node.meta.get("val"), "requires_grad", False):
            raise UsageError(
                f"pp cannot cut this model: a tensor from {node.meta.get('place', layer)} leaves {layer} other than "
                f"as its result, its attribute, or in a list or a dict among its arguments. Return it from {layer}"
            )


def _multiplications(node: fx.Node) -> int:
    name, operands = name_of(node), [each.meta["val"] for each in node.all_input_nodes]
    if name == "convolution":
        return node.meta["val"].numel() * operands[1].shape[1:].numel()
    return node.meta["val"].numel() * operands[name in ("addmm", "baddbmm")].shape[-1] if name in _PRODUCTS else 0
