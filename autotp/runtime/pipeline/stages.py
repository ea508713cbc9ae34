"""Which stage runs each layer of a model. That follows from the stages in the layouts of its weights."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.layout import Layout, layout_of
from autotp.core.places import model_line
from autotp.passes import torch_internals as internals
from autotp.runtime.running import running
from autotp.zero.alignment import round_up

from .encoding import mapped
from .handles import own_value


class Stages:
    """``layers`` are the modules that run on one stage as a whole: the regions, and what is inside them."""

    def __init__(self, model: nn.Module, regions: Sequence[nn.Module], ranks: int) -> None:
        self.ranks = ranks
        self.count = round_up(1 + max(max(each.stages, default=0) for each in _layouts(model.parameters())), ranks)
        self.layers = {inner for region in regions for inner in region.modules()}
        self.names = {module: name or type(module).__name__ for name, module in model.named_modules()}
        self.leave_nothing: set[Hashable] = set()  # the layers, each in a mode, that store no tensor on themselves
        self._of_layers: dict[nn.Module, list[Layout]] = {}
        self._first_from: dict[tuple[nn.Module, int], int] = {}
        for region in regions:
            cls: Any = type(region)
            region.__class__ = _called_by_stage(cls)

    def of_layer(self, layer: nn.Module, earliest: int, weights: list[Tensor]) -> int:
        """``weights`` are among its arguments."""
        if weights:
            return self.of_weights([*layer.parameters(), *weights], earliest, self.names[layer])
        if (layer, earliest) not in self._first_from:
            self._first_from[layer, earliest] = self.of_weights(layer.parameters(), earliest, self.names[layer])
        return self._first_from[layer, earliest]

    def of_weights(self, weights: Iterable[Tensor], earliest: int, user: str) -> int:
        """The first stage that was planned for all these weights, or else the first whose rank has them."""
        layouts, later = _layouts(weights), range(earliest, self.count)
        planned = (stage for stage in later if all(stage in (each.stages or later) for each in layouts))
        possible = (stage for stage in later if all(stage % self.ranks in each.holders for each in layouts))
        if (stage := next(planned, None)) is None and (stage := next(possible, None)) is None:
            name = min(layouts, key=lambda each: max(each.stages, default=self.count)).name
            raise UsageError(
                f"pp cannot run {user} at {model_line(sys._getframe())}: forward has come to stage {earliest}, and "
                f"{name} is on an earlier one. Pass example_inputs= that make forward take this path"
            )
        return stage


def _layouts(weights: Iterable[Tensor]) -> list[Layout]:
    return list(filter(None, map(layout_of, weights)))


@functools.cache
def _called_by_stage(cls: Any) -> type:
    """A stage must skip a layer's hooks too, and the checkpoint that transformers puts in its ``__call__``."""

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if running.stage:
                return running.stage.call_layer(self, lambda a, k: cls.__call__(self, *a, **k), args, kwargs)
            if internals.recomputing():  # for a checkpoint around the layer, which has kept its handles
                args, kwargs = mapped(own_value, (args, kwargs), (tuple, dict))
        return cls.__call__(self, *args, **kwargs)

    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    plain = vars(cls).get("_autotp_plain_class", cls)
    return type(cls.__name__, (cls,), namespace | {"__call__": call, "_autotp_plain_class": plain})
