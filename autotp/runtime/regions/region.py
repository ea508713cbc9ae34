"""Regions: the modules that are compiled, each as one graph. Repeated blocks share one compilation."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import re
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from autotp.core.layout import layout_of, own_shard
from autotp.core.transformers_internals import traceable_recording
from autotp.passes import torch_internals as internals
from autotp.runtime.context import Context
from autotp.runtime.generation import kv_cache
from autotp.runtime.means.graphs import may_take_mean
from autotp.runtime.regions.slices import slice_output
from autotp.runtime.tensors.compaction import Compaction
from autotp.zero.loss_scale.scaled_hooks import unscaling_for_hooks_on

from . import graph_breaks
from .arguments import expect_any_batch, pack, pack_cache_layer, pack_compact, unpack
from .compact_outputs import compact_outputs
from .graph_compiler import Compiled, compile_graph, wants_inductor
from .stripe_outputs import stripe_outputs

_RECOMPILE_LIMIT = 256  # some blocks specialise on their own index
_log = logging.getLogger("autotp")
_code_numbers = itertools.count()


def find_regions(module: nn.Module, limit: float | None = None) -> Iterator[nn.Module]:
    """The repeated blocks, and around them the largest modules that hold none.

    ZeRO holds a region's weights and gradients at once. It gives a ``limit`` on their elements, and under one,
    even a stack of single layers counts as blocks.
    """
    least_parameters = 3 if limit is None else 1
    found: Iterable[nn.Module]
    if _is_stack(module, least_parameters):
        found = parts_of(module)
    elif any(_is_stack(inner, least_parameters) for inner in module.modules()):
        found = _regions_of_children(module, limit)
    else:
        found = _callable_parts(module)
    for region in found:
        if limit is not None and _can_and_must_be_divided(region, limit):
            yield from _regions_of_children(region, limit)
        else:
            yield region


def _regions_of_children(module: nn.Module, limit: float | None) -> Iterator[nn.Module]:
    for child in module.children():
        yield from find_regions(child, limit)


def _can_and_must_be_divided(region: nn.Module, limit: float) -> bool:
    layouts = filter(None, map(layout_of, region.parameters()))
    elements = sum(math.prod(layout.piece_shape) for layout in layouts)
    return elements > limit and next(region.children(), None) is not None


def _is_stack(module: nn.Module, least_parameters: int) -> bool:
    """Whether the module holds blocks: it is a list of them, or another container in which a class is repeated."""
    classes = [type(child) for child in module.children() if len(list(child.parameters())) >= least_parameters]
    if isinstance(module, nn.ModuleList):
        return bool(classes)
    is_repeated = len(set(classes)) < len(classes)
    return is_repeated and isinstance(module, (nn.ModuleDict, nn.Sequential))


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The module itself or, if it has no forward, the outermost modules in it that have one."""
    if type(module).forward is nn.Module.forward:
        yield from parts_of(module)
    else:
        yield module


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """What to compile instead, when a region cannot be captured whole."""
    for child in module.children():
        yield from _callable_parts(child)


def kind_of(module: nn.Module) -> Hashable:
    """What modules must have in common to share their graphs: the class, and the shapes and placements of weights."""
    weights = []
    for parameter in module.parameters():
        layout = layout_of(parameter)
        weights.append((own_shard(parameter).shape, layout.placement if layout else None))
    return (id(type(module)), *weights)


def with_own_code(function: Any, name: str) -> Any:
    """A copy that Dynamo takes for another function: it keeps graphs and shape history by code object and name."""
    code = function.__code__.replace(co_name=re.sub(r"\W", "_", f"{name}_{next(_code_numbers)}"))
    return types.FunctionType(code, function.__globals__, code.co_name, function.__defaults__, function.__closure__)


def _traced(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The function that Dynamo captures. It gives the module's result, and its one update of each cache."""
    if not torch.compiler.is_dynamo_compiling():
        raise _NoGraph
    caches: list[kv_cache.LayerCache] = []
    result = module.forward(*unpack(args, caches), **{name: unpack(value, caches) for name, value in kwargs.items()})
    updates = []
    for cache in caches:
        (update,) = cache.updates  # any other number ends the capture
        updates.append(update)
    return result, updates


class CaptureFailed(Exception):
    """Nothing has run, and the caller should run the module uncompiled."""


class _NoGraph(CaptureFailed):
    """No graph fits these arguments. If one was asked for, the user has turned Dynamo off."""


class Region:
    """The compiled form of the modules of one kind. Inductor is used only if there is something that it ``fuses``."""

    def __init__(self, name: str, context: Context, fuses: bool) -> None:
        self.name = name
        self.context = context
        self.fuses = fuses
        self.compilations = 0
        self._failed_modes: set[Hashable] = set()
        self._profiler_range = f"autotp::block {name}"
        self._function = with_own_code(_traced, name)
        self._known_graph = internals.without_compiling(self._function)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        internals.try_oldest_graphs_first()
        return torch.compile(self._function, backend=self._backend, fullgraph=True)

    def _run(self, may_capture: bool, *arguments: Any) -> Any:
        """Run a known graph, or else capture one. Dynamo's settings are slow to change, and only that needs them."""
        try:
            return self._known_graph(*arguments)
        except _NoGraph:
            if not may_capture:
                raise
        if self.context.compaction:
            expect_any_batch(arguments[1:], self.context.compaction)
        with internals.capture_settings(_RECOMPILE_LIMIT):
            return self._compiled(*arguments)

    @internals.without_saving_hooks()
    def _backend(self, module: fx.GraphModule, inputs: list[Any]) -> Compiled:
        coordinator = self.context.coordinator
        if coordinator and (coordinator.shares.is_on or self.context.pipeline) and may_take_mean(module):
            raise graph_breaks.MeantToBreak  # backward must stop at the mean, to learn the other ranks' counts
        finish_compact = compact_outputs(module, self.context)
        self.compilations += 1
        inductor = self.fuses and wants_inductor(self.context, inputs)
        slices = self.context.options.sequence_parallel and torch.is_grad_enabled()
        compile_it = functools.partial(compile_graph, module, inputs, self.context, inductor=inductor, fuses=self.fuses)
        if not (slices or finish_compact) and self.context.mesh["cp"].size == 1:
            return compile_it()
        finish_stripes = stripe_outputs(module, inputs, self.context)
        finish_slices = slice_output(module, self.context) if slices else list
        compiled = compile_it()
        return lambda *args: (finish_compact or list)(finish_stripes(finish_slices(compiled(*args)), args))

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], cache: Any, index: Any) -> Any:
        """Run a module of this kind. ``index`` is its layer of the ``cache``, if there is one among the arguments."""
        layer = None if cache is None else cache.layers[index]
        mode = (module.training, torch.is_grad_enabled(), layer is None, layer is None or kv_cache.is_empty(layer))

        def packed(value: Any) -> Any:
            return pack_cache_layer(layer) if layer is not None and value is cache else pack(value)

        result, updates = self._call(module, args, kwargs, packed, mode)
        for update in updates:
            kv_cache.store(layer, *update)
        return result

    def on_compact(self, module: nn.Module, args: Any, kwargs: Any, first: Tensor, compaction: Compaction) -> Any:
        """Run a module whose ``first`` tensor holds the tokens, on those that are computed."""
        packed = functools.partial(pack_compact, module=module, first=first, compaction=compaction)
        with internals.temporarily(self.context, compaction=compaction):
            return self._call(module, args, kwargs, packed, (module.training, torch.is_grad_enabled()))[0]

    def _call(self, module: nn.Module, args: Any, kwargs: Any, packed: Callable[[Any], Any], mode: Hashable) -> Any:
        """A call that has had a graph keeps it after another call's capture has failed, for a checkpoint repeats it."""
        may_capture = mode not in self._failed_modes
        if not (may_capture or self.compilations):
            raise CaptureFailed
        scaler = self.context.scaler
        unscaling = unscaling_for_hooks_on((args, kwargs), scaler) if scaler.scales else contextlib.nullcontext()
        try:
            with internals.named_range(self._profiler_range), traceable_recording(), unscaling:
                packed_kwargs = {name: packed(value) for name, value in kwargs.items()}
                return self._run(may_capture, module, tuple(map(packed, args)), packed_kwargs)
        except internals.CAPTURE_ERRORS as error:
            _log.debug("cannot capture %s", self.name, exc_info=True)
            failure = CaptureFailed(graph_breaks.describe(error))
        self._failed_modes.add(mode)
        raise failure

    def forget_failures(self) -> None:
        self._failed_modes.clear()
