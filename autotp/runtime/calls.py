"""What happens when a module of a sharded model is called."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.batch_check import Batch
from autotp.core.layout import layout_of
from autotp.passes import torch_internals as internals
from autotp.zero.gathering import Unit

from . import kv_cache
from .choices import AgreeOnChoices
from .context import Context
from .graph_compiler import device_of
from .kv_cache import cache_is_unwanted, mark_missing_cache
from .logits import Logits, postponed_logits
from .outputs import Postponed, release
from .regions import CaptureFailed, Region, kind_of, parts_of, with_own_code
from .split_tensor import SplitTensor, map_tensors, unwrap, wrap

Keywords = dict[str, Any]


@dataclass
class _State:
    """What autotp keeps on a module."""

    context: Context
    regions: dict[Hashable, Region]  # of the whole model, by kind
    is_root: bool
    own_forward: Callable[..., Any] | None  # a forward that was set on the instance
    has_config: bool
    region: Region | None = None
    unit: Unit = ()  # the weights that the ZeRO runtime lends to each call
    cache_layer: int | None = None  # the one layer of a key-value cache that it was seen to update
    outermost: bool = False  # its last call came from outside the model


class _Thread(threading.local):
    in_forward = False
    has_logits = False  # whether this forward has postponed a head's product


_thread = _Thread()
_entries: weakref.WeakKeyDictionary[type, Callable[..., Any]] = weakref.WeakKeyDictionary()


def in_forward() -> bool:
    return _thread.in_forward


def intercept_calls(model: nn.Module, regions: list[nn.Module], context: Context) -> None:
    kinds: dict[Hashable, Region] = {}
    for module in model.modules():
        own_forward, has_config = vars(module).get("forward"), hasattr(module, "config")
        vars(module)["_autotp"] = _State(context, kinds, module is model, own_forward, has_config)
        has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
        if has_forward and (module is model or any(True for _ in module.parameters())):
            module.forward = types.MethodType(_entry(type(module)), module)
    _make_regions(regions)


def adopt_forward(module: nn.Module) -> None:
    """Bring a forward that was wrapped around the sharded one inside it, where weights read as whole."""
    state: _State = vars(module)["_autotp"]
    inner, outer, ours = state.own_forward, vars(module).get("forward"), _entry(type(module))
    if outer is None or outer is inner or getattr(outer, "__func__", None) is ours:
        return

    def forward(*args: Any, **kwargs: Any) -> Any:
        state.own_forward = inner  # for its call of what it wrapped
        try:
            return outer(*args, **kwargs)
        finally:
            state.own_forward = forward

    state.own_forward, module.forward = forward, types.MethodType(ours, module)


def _make_regions(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        state: _State = vars(module)["_autotp"]
        if runtime := state.context.runtime:
            state.unit = tuple(runtime.weights[id(p)] for p in module.parameters() if id(p) in runtime.weights)
        layouts = [layout_of(parameter) for parameter in module.parameters()]
        fuses = any(True for _ in module.children()) or len(layouts) > 2  # a lone layer has nothing to fuse
        if state.region is None and layouts and (fuses or any(each and each.placement.cut for each in layouts)):
            region = Region(type(module).__name__, state.context, fuses)
            state.region = state.regions.setdefault(kind_of(module), region)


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


def _original(module: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    own = module._autotp.own_forward
    return type(module).forward(module, *args, **kwargs) if own is None else own(*args, **kwargs)


@torch.compiler.disable
def _call(module: nn.Module, compile: bool, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    state: _State = vars(module)["_autotp"]
    state.context.compiled |= compile
    uncached = state.has_config and cache_is_unwanted(module, args, kwargs)
    kwargs = kwargs | {"use_cache": False} if uncached else kwargs
    if _thread.in_forward:
        state.outermost = False
        outputs = _run_nested(module, state, args, kwargs)
    else:
        state.outermost = state.outermost or not internals.recomputing()
        with _in_forward(), internals.named_range("autotp::forward"):
            outputs = (_run_outermost if state.outermost else _run)(module, state, args, kwargs)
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
        _thread.in_forward = _thread.has_logits = False
        torch.backends.mha.set_fastpath_enabled(fused)


def _run_nested(module: nn.Module, state: _State, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """The caller's code was being watched for choices. autotp's own and compiled graphs need not be."""
    watching = internals.leave_function_mode(AgreeOnChoices)
    try:
        return _run(module, state, args, kwargs)
    finally:
        if watching:
            watching.__enter__()


def _run_uncompiled(module: nn.Module, state: _State, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    if state.context.mesh["tp"].size == 1:
        return _original(module, args, kwargs)
    with AgreeOnChoices(state.context.tp_group, state.context.device):
        return _original(module, args, kwargs)


def _run_outermost(module: nn.Module, state: _State, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    args, kwargs = map_tensors(lambda x: x.read(), (args, kwargs), Postponed)
    device, runtime = device_of([next(module.parameters(), None)]), state.context.runtime
    if runtime and runtime.host:  # ``model.device`` is then the host, and users send their inputs there
        device = runtime.host.device
        args, kwargs = map_tensors(lambda x: x.to(device), (args, kwargs), Tensor)
    state.context.device = device
    batch = Batch.of(args, kwargs) if state.context.mesh["tp"].size > 1 else Batch()
    if runtime is None:
        with state.context.in_step(device, batch):
            return release(_run(module, state, args, kwargs), state.context)

    def leaving(x: Tensor) -> Tensor:
        if isinstance(x, Logits):
            return x
        if isinstance(x, SplitTensor):
            piece = leaving(unwrap(x))
            return wrap(piece, x.placement, x.context) if x.placement.cut else piece
        return runtime.leaving(x)

    first_node = internals.next_node_number()
    if runtime.precision.dtype:
        labels = {name: kwargs[name] for name in ("labels",) if name in kwargs}  # regression targets keep their bits
        args, kwargs = map_tensors(runtime.entering, (args, kwargs), Tensor)
        kwargs |= labels
    with state.context.in_step(device, batch), runtime.forward(module, state.is_root, device):
        outputs = _run(module, state, args, kwargs)
    runtime.require_no_raw_reads(
        [x for x in internals.pytree.tree_leaves(outputs) if isinstance(x, Tensor)], first_node
    )
    outputs = map_tensors(leaving, outputs, Tensor) if torch.is_grad_enabled() else outputs
    runtime.scaler.note_forward(first_node)
    return release(outputs, state.context, runtime.leaving)


def _run(module: nn.Module, state: _State, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    runtime = state.context.runtime
    if not (runtime and state.unit):
        return _run_region(module, state, args, kwargs)
    with runtime.lending(state.unit):
        return _run_region(module, state, args, kwargs)


def _run_region(module: nn.Module, state: _State, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    if not state.context.compiled or internals.under_dispatch_mode():
        return _run_uncompiled(module, state, args, kwargs)
    is_linear = type(module).forward is nn.Linear.forward and not state.own_forward
    if is_linear and len(args) == 1 and not kwargs and (logits := postponed_logits(module, args[0])) is not None:
        _thread.has_logits = True
        return logits
    if (region := state.region) is None:
        return _run_uncompiled(module, state, args, kwargs)
    if _thread.has_logits or internals.recomputing():
        args, kwargs = map_tensors(Logits.read, (args, kwargs), Logits)
    cache = kv_cache.find_cache([*args, *kwargs.values()])
    if cache is not None and not kv_cache.can_compile(cache, state.cache_layer):
        before = kv_cache.contents(cache)
        outputs = _run_uncompiled(module, state, args, kwargs)
        state.cache_layer = kv_cache.updated_layer(cache, before)
        return outputs
    try:
        return region(module, args, kwargs, cache, state.cache_layer)
    except CaptureFailed as failure:
        cause = str(failure)
    _make_regions(parts_of(module))
    try:
        outputs = _run_uncompiled(module, state, args, kwargs)
    except Exception:
        region.forget_failures()  # the input was at fault, not the capture
        raise
    if cause:
        state.context.slow_paths.warn_once(
            cause, f"graph break in {region.name}, part of which runs uncompiled: {cause}"
        )
    return outputs
