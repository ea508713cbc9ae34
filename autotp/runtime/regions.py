"""Regions: the modules that are compiled, each as one graph. Repeated blocks share one compilation."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import re
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from autotp.core.errors import first_line
from autotp.core.layout import layout_of
from autotp.core.transformers_internals import traceable_recording
from autotp.passes import torch_internals as internals
from autotp.passes.boundary import UNSHARD, encode

from . import kv_cache
from .context import Context
from .graph_compiler import Compiled, compile_graph, wants_inductor
from .split_tensor import SplitTensor, unwrap
from .token_slices import TokenSlice, slice_output

_RECOMPILE_LIMIT = 256  # some blocks specialise on their own index
_log = logging.getLogger("autotp")
_names = itertools.count()


def find_regions(module: nn.Module, limit: float | None = None) -> Iterator[nn.Module]:
    """The repeated blocks, and around them the largest modules that hold none.

    ZeRO holds a region's weights and gradients at once. It gives a ``limit`` on their elements, and under one,
    even a stack of single layers counts as blocks.
    """
    is_stack = functools.partial(_is_stack, least=3 if limit is None else 1)
    if not any(map(is_stack, module.modules())):
        found: Iterable[nn.Module] = _callable_parts(module)
    elif is_stack(module):
        found = parts_of(module)
    else:
        found = (region for child in module.children() for region in find_regions(child, limit))
    for region in found:
        elements = sum(math.prod(layout.piece_shape) for layout in map(layout_of, region.parameters()) if layout)
        if limit is not None and elements > limit and any(True for _ in region.children()):
            yield from (part for child in region.children() for part in find_regions(child, limit))
        else:
            yield region


def _is_stack(module: nn.Module, least: int) -> bool:
    blocks = [type(child) for child in module.children() if len(list(child.parameters())) >= least]
    repeated = len(set(blocks)) < len(blocks)
    return bool(blocks) and (isinstance(module, nn.ModuleList) or (repeated and _is_container(module)))


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    if type(module).forward is nn.Module.forward:
        for child in module.children():
            yield from _callable_parts(child)
    else:
        yield module


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """What to compile instead, when a region cannot be captured whole."""
    return (part for child in module.children() for part in _callable_parts(child))


def kind_of(module: nn.Module) -> Hashable:
    """Modules of one kind can share their graphs."""
    layouts = ((p.shape, layout and layout.placement) for p in module.parameters() for layout in [layout_of(p)])
    return (id(type(module)), *layouts)


def with_own_code(function: Any, name: str) -> Any:
    """A copy that Dynamo takes for another function: it keeps graphs and shape history by code object and name."""
    code = function.__code__.replace(co_name=re.sub(r"\W", "_", f"{name}_{next(_names)}"))
    return types.FunctionType(code, function.__globals__, code.co_name, function.__defaults__, function.__closure__)


@dataclass
class _Piece:
    """A split argument as Dynamo sees it."""

    piece: Tensor
    where: str


@dataclass
class _Layer:
    """A layer of a key-value cache as Dynamo sees it."""

    states: tuple[Any, Any]
    grows: bool


def _pack(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_pack, value))
    if not isinstance(value, SplitTensor):
        return value
    if tokens := TokenSlice.of(value):
        return tokens
    piece = unwrap(value)
    return _Piece(piece, encode(value.placement, value.context.tp_group)) if value.placement.cut else piece


def _unpack(value: Any, caches: list[kv_cache.LayerCache]) -> Any:
    if type(value) is tuple:
        return tuple([_unpack(item, caches) for item in value])
    if isinstance(value, _Layer):
        keys, values = _unpack(value.states, caches)
        caches.append(kv_cache.LayerCache(keys, values, value.grows))
        return caches[-1]
    if isinstance(value, TokenSlice):
        return value.gathered()
    return UNSHARD(value.piece, value.where) if isinstance(value, _Piece) else value


def _traced(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The module's result, and its one update of each cache."""
    if not torch.compiler.is_dynamo_compiling():
        raise _NoGraph
    caches: list[kv_cache.LayerCache] = []
    result = module.forward(*_unpack(args, caches), **{name: _unpack(x, caches) for name, x in kwargs.items()})
    return result, [only for cache in caches for (only,) in [cache.updates]]


class CaptureFailed(Exception):
    """Nothing has run, and the caller should run the module uncompiled."""


class _NoGraph(CaptureFailed):
    """No graph fits these arguments. If one was asked for, the user has turned Dynamo off."""


class Region:
    """The compiled form of the modules of one kind."""

    def __init__(self, name: str, context: Context, fuses: bool) -> None:
        self.name, self.context, self.fuses = name, context, fuses
        self.compilations = 0
        self._failed: set[tuple[bool, ...]] = set()
        self._range = f"autotp::block {name}"
        self._function = with_own_code(_traced, name)
        self._known_graph = internals.without_compiling(self._function)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(self._function, backend=self._backend, fullgraph=True)

    def _run(self, *arguments: Any) -> Any:
        """Dynamo's settings are slow to change, and matter only while it captures."""
        try:
            return self._known_graph(*arguments)
        except _NoGraph:
            pass
        with internals.capture_settings(_RECOMPILE_LIMIT):
            return self._compiled(*arguments)

    def _backend(self, module: fx.GraphModule, inputs: list[Any]) -> Compiled:
        self.compilations += 1
        inductor = self.fuses and wants_inductor(self.context, inputs)
        if not (self.context.options.sequence_parallel and torch.is_grad_enabled()):
            return compile_graph(module, inputs, self.context, inductor=inductor)
        finish = slice_output(module, self.context)
        compiled = compile_graph(module, inputs, self.context, inductor=inductor)
        return lambda *args: finish(compiled(*args))

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], cache: Any, index: Any) -> Any:
        """``index`` is the module's layer of the ``cache``, if there is one among the arguments."""
        mode = (module.training, torch.is_grad_enabled(), cache is None)
        if mode in self._failed:
            raise CaptureFailed
        layer = None if cache is None else cache.layers[index]

        def pack(value: Any) -> Any:
            if layer is not None and value is cache:
                return _Layer(_pack((layer.keys.contiguous(), layer.values.contiguous())), kv_cache.grows(layer))
            return _pack(value)

        try:
            with internals.named_range(self._range), traceable_recording():
                result, updates = self._run(module, tuple(map(pack, args)), {k: pack(x) for k, x in kwargs.items()})
            for update in updates:
                kv_cache.store(layer, *update)
            return result
        except internals.CAPTURE_ERRORS as error:
            _log.debug("cannot capture %s", self.name, exc_info=True)
            failure = CaptureFailed(_cause(error))
        self._failed.add(mode)
        raise failure

    def forget_failures(self) -> None:
        self._failed.clear()


def _cause(error: Exception) -> str:
    inner = error.inner_exception if isinstance(error, internals.BackendCompilerFailed) else error
    explanation = re.search(r"Explanation: (.*)", str(inner))
    frames = getattr(error, "real_stack", None)
    where = f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
    return f"{first_line(inner)}{f': {explanation[1].rstrip(chr(46))}' if explanation else ''}{where}"
