"""Turn a model into one rank's part of it, in place.

A parameter keeps its name and holds this rank's piece. Inside forward, reading it gives a tensor of the whole shape,
so the model's own code runs unchanged.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .access import keep_state_dict_whole
from .clipping import make_stock_clipping_global
from .context import Context
from .data_parallel import average_gradients
from .graph_compiler import device_of
from .kv_cache import cache_is_unwanted, holds_cache, mark_missing_cache
from .layout import Layout, layout_of
from .mesh import Ranks
from .outputs import Deferred, release
from .passes import torch_internals as internals
from .passes.boundary import UNSHARD, decode, encode
from .plans import Plan
from .regions import CaptureFailed, Region, find_regions, kind_of, parts_of, with_own_code
from .split_tensor import map_tensors, wrap_weight


@dataclass
class _State:
    """What autotp keeps on a module."""

    context: Context
    regions: dict[Hashable, Region]  # of the whole model, by kind
    own_forward: Callable[..., Any] | None = None  # a forward that was set on the instance
    region: Region | None = None
    outermost: bool = False  # its last call came from outside the model


class _Thread(threading.local):
    in_forward = False


_thread = _Thread()


def context_of(owner: object) -> Context | None:
    """The context of a sharded module or of one of its parameters."""
    return getattr(owner, "__dict__", {}).get("_autotp_context")


def shard_model(model: nn.Module, plan: Plan, context: Context) -> None:
    with torch.no_grad():
        for buffer in model.buffers():
            take_from_rank_zero(buffer, context.ranks)
        for name, parameter in model.named_parameters():
            take_from_rank_zero(parameter, context.ranks)
            layout = Layout(name, tuple(parameter.shape), plan[name].placement, context.ranks)
            if layout.placement.cut:
                parameter.grad = None
                parameter.data = layout.piece_of(parameter.data).clone(memory_format=torch.contiguous_format)
            layout.attach(parameter)
            vars(parameter)["_autotp_context"] = context
    make_stock_clipping_global(model.parameters())
    average_gradients(model.parameters(), context.ranks)
    regions: dict[Hashable, Region] = {}
    for module in model.modules():
        vars(module).update(_autotp_context=context, _autotp=_State(context, regions, vars(module).get("forward")))
        _read_weights_whole(module, context)
    for module in model.modules():
        has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
        if has_forward and (module is model or any(True for _ in module.parameters())):
            module.forward = types.MethodType(_entry(type(module)), module)
    _make_regions(find_regions(model))


def take_from_rank_zero(tensor: Tensor, ranks: Ranks) -> None:
    if ranks.size > 1 and tensor.numel():
        packed = tensor.detach().contiguous()
        group = ranks.world_host if tensor.device.type == "cpu" else None
        dist.broadcast(packed.reshape(-1).view(torch.uint8), 0, group)
        if not tensor.is_contiguous() and not packed.equal(tensor):
            tensor.detach().copy_(packed)


def _make_regions(modules: Iterator[nn.Module]) -> None:
    for module in modules:
        state: _State = vars(module)["_autotp"]
        layouts = [layout_of(parameter) for parameter in module.parameters()]
        fuses = any(True for _ in module.children()) or len(layouts) > 2  # a lone layer has nothing to fuse
        if state.region is None and layouts and (fuses or any(each and each.placement.cut for each in layouts)):
            region = Region(type(module).__name__, state.context, fuses)
            state.region = state.regions.setdefault(kind_of(module), region)


# Reading a weight


def _read_weights_whole(module: nn.Module, context: Context) -> None:
    layouts = {name: layout_of(p) for name, p in module.named_parameters(recurse=False, remove_duplicate=False)}
    where = {name: encode(x.placement, context.ranks.tp) for name, x in layouts.items() if x and x.placement.cut}
    if where:
        vars(module)["_autotp_where"] = where
        module.__class__ = _with_weight_properties(type(module), tuple(where))  # type: ignore[arg-type]
        keep_state_dict_whole(module)


@functools.cache
def _with_weight_properties(cls: type, names: tuple[str, ...]) -> type:
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls.__name__, (cls,), namespace | {name: _weight_property(name) for name in names})


def _weight_property(name: str) -> property:
    def read(module: Any) -> Tensor:
        parameter = module._parameters[name]
        if torch.compiler.is_dynamo_compiling():
            return UNSHARD(parameter, module._autotp_where[name]) if internals.tracing_one_graph() else parameter
        if _thread.in_forward or internals.recomputing():
            return wrap_weight(parameter, decode(module._autotp_where[name])[0], module._autotp_context)
        return parameter

    return property(read)


# Calling a module

_entries: weakref.WeakKeyDictionary[type, Callable[..., Any]] = weakref.WeakKeyDictionary()


def _entry(cls: type[nn.Module]) -> Callable[..., Any]:
    """The forward of a sharded module, with the signature of its class's."""
    if cls not in _entries:
        _entries[cls] = functools.wraps(cls.forward, updated=())(with_own_code(_forward, cls.__name__))
    return _entries[cls]


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return _call(self, False, args, kwargs)
    if internals.tracing_one_graph():
        return _original(self, args, kwargs)
    return _call(self, True, args, kwargs)  # under the user's torch.compile, which then compiles region by region


def _original(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    own = module._autotp.own_forward
    return type(module).forward(module, *args, **kwargs) if own is None else own(*args, **kwargs)


@torch.compiler.disable
def _call(module: nn.Module, compile: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    state: _State = vars(module)["_autotp"]
    state.context.compiled |= compile
    uncached = cache_is_unwanted(module, args, kwargs)
    kwargs = kwargs | {"use_cache": False} if uncached else kwargs
    state.outermost = not _thread.in_forward and (state.outermost or not internals.recomputing())
    if state.outermost:
        args, kwargs = map_tensors(Deferred.read, (args, kwargs), Deferred)
        with _in_forward(), state.context.shared_rng(device_of([next(module.parameters(), None)])):
            outputs = release(_run(module, state, args, kwargs))
    else:
        with contextlib.nullcontext() if _thread.in_forward else _in_forward():
            outputs = _run(module, state, args, kwargs)
    if uncached:
        mark_missing_cache(outputs)
    return outputs


@contextlib.contextmanager
def _in_forward() -> Iterator[None]:
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # a whole layer as one op could not be split
    _thread.in_forward = True
    try:
        yield
    finally:
        _thread.in_forward = False
        torch.backends.mha.set_fastpath_enabled(fused)


def _run(module: nn.Module, state: _State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    region = state.region if state.context.compiled and not internals.under_dispatch_mode() else None
    # A block that is given a cache would be compiled once for each layer index.
    if region is None or holds_cache([*args, *kwargs.values()]):
        return _original(module, args, kwargs)
    try:
        return region(module, args, kwargs)
    except CaptureFailed as failure:
        cause = str(failure)
    _make_regions(parts_of(module))
    try:
        outputs = _original(module, args, kwargs)
    except Exception:
        region.forget_failures()  # the input was at fault, not the capture
        raise
    if cause:
        state.context.warn_once(cause, f"graph break in {region.name}, part of which runs uncompiled: {cause}")
    return outputs
