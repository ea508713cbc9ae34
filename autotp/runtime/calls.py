"""What happens when a module of a sharded model is called.

A call passes through these functions in turn: ``_forward`` stands in for the module's own, ``_call`` tells calls from
outside the model from nested ones, ``_run_outermost`` and ``_run_in_step`` do what is needed once a forward, ``_run``
lends the weights, ``_run_parallel`` brings the tokens to their ranks, ``_run_region`` leaves out the
positions that need not be computed, and ``_run_padded`` chooses between a compiled graph and the module's own code.
Under pp, ``_run_in_step`` hands the call to the pipeline, which comes back through ``_run_on_stage``.
"""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.batch_check import Batch
from autotp.core.host_copies import FollowOnHost, is_known_on_host
from autotp.core.layout import layout_of, own_shard
from autotp.passes import torch_internals as internals
from autotp.zero.coordinator import Coordinator
from autotp.zero.loss_scale.scaled_hooks import UnscaleForHooks

from . import devices, out_of_memory
from .choices import AgreeOnChoices
from .compact.calls import run_compact, run_held_experts
from .compact.rows import on_rows
from .context import Context
from .experts.modules import AROUND, HeldExperts
from .generation import kv_cache
from .generation.kv_cache import cache_is_unwanted, mark_missing_cache
from .hooks import marking_hooks
from .loss.logits import Logits, postponed_logits
from .means.following import FindMeans, LabelMeans, means_of_forward
from .module_state import ModuleState, find_state, state_of
from .parameters.gradients import first_order_only
from .parameters.whole_tensor import WholeTensor, plain
from .parameters.wrappers import transform_refused
from .pipeline.stage import FollowStage, StageRun
from .regions.graph_compiler import device_of
from .regions.region import CaptureFailed, Region, kind_of, parts_of, with_own_code
from .running import running
from .striping import StripeSquares, call_on_stripe, lengths_of, with_all_tokens
from .tensors.outputs import Postponed, leaving_for, release
from .tensors.split_tensor import SplitTensor, map_tensors, unwrap, wrap

Keywords = dict[str, Any]


_MODES = (FollowStage, AgreeOnChoices, StripeSquares, FindMeans, UnscaleForHooks, FollowOnHost)  # the innermost first
_entries: weakref.WeakKeyDictionary[type, Callable[..., Any]] = weakref.WeakKeyDictionary()


def intercept_calls(model: nn.Module, regions: list[nn.Module], experts: Mapping[nn.Module, HeldExperts]) -> None:
    """Replace the forward of the model, and of each module in it that has parameters."""
    for module in model.modules():
        state_of(module).experts = experts.get(module)
        has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
        has_parameters = next(module.parameters(), None) is not None
        if has_forward and (module is model or has_parameters):
            module.forward = types.MethodType(_entry(type(module)), module)
    _make_regions(regions)


def adopt_forward(module: nn.Module) -> None:
    """Bring a forward that was wrapped around the sharded one inside it, where weights read as whole."""
    state = state_of(module)
    inner = state.own_forward
    outer = vars(module).get("forward")
    entry = _entry(type(module))
    if outer is None or outer is inner or getattr(outer, "__func__", None) is entry:
        return

    def forward(*args: Any, **kwargs: Any) -> Any:
        state.own_forward = inner  # for its call of what it wrapped
        try:
            return outer(*args, **kwargs)
        finally:
            state.own_forward = forward

    state.own_forward = forward
    state.adopted.append(outer)
    module.forward = types.MethodType(entry, module)


def wrapped_forwards(module: nn.Module) -> list[Callable[..., Any]]:
    """The forwards that were wrapped around a module's sharded one, the innermost first."""
    state = find_state(module)
    if state is None or "forward" not in state.replaced:
        return []
    adopt_forward(module)
    return state.adopted


def _make_regions(modules: Iterable[nn.Module], are_parts: bool = False) -> None:
    """Give each module its unit of weights, and a region if compiling it can gain anything.

    Tokens reach experts between graphs. So a module around experts runs its own code, and its parts become regions.
    """
    for module in modules:
        state = state_of(module)
        if coordinator := state.context.coordinator:
            state.unit = tuple(filter(None, map(coordinator.weight_of, module.parameters())))
        layouts = [layout_of(parameter) for parameter in module.parameters()]
        if state.region is not None or not layouts:
            continue
        has_cp = state.context.mesh["cp"].size > 1
        state.takes_tokens = has_cp and not state.experts and not hasattr(module, "kernel_size")
        if not state.experts and any(state_of(inner).experts for inner in module.modules()):
            _make_regions(parts_of(module), are_parts=True)
            continue
        has_children = next(module.children(), None) is not None
        is_lone_layer = not (has_children or len(layouts) > 2 or state.experts)  # with a weight and a bias
        fuses = not is_lone_layer or (are_parts and not isinstance(module, nn.Linear))
        is_cut = any(layout and layout.placement.cut for layout in layouts)
        if fuses or is_cut or has_cp:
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
    """Run the forward that the module had before it was sharded."""
    if AROUND in kwargs:
        return kwargs[AROUND](lambda *inner: _original(module, inner, {}), *args)
    state = module._autotp
    if state.routes_rows and torch.compiler.is_dynamo_compiling() and state.context.compaction is not None:
        return on_rows(lambda *a, **k: _own_forward(module, a, k), args, kwargs, state.context.compaction.indices)
    return _own_forward(module, args, kwargs)


def _own_forward(module: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    own = module._autotp.own_forward
    return type(module).forward(module, *args, **kwargs) if own is None else own(*args, **kwargs)


@torch.compiler.disable
def _call(module: nn.Module, compile: bool, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    state = state_of(module)
    if state.is_root and state.context.plan_from_batch:
        state.context.plan_from_batch(state.context, args, kwargs)
        state = state_of(module)
    state.context.compiled |= compile
    uncached = state.has_config and cache_is_unwanted(module, args, kwargs, bool(state.context.pipeline))
    if uncached:
        kwargs = kwargs | {"use_cache": False}
    if running.in_forward:
        state.outermost = False
        outputs = _run_nested(module, state, args, kwargs)
    else:
        if not internals.recomputing():  # a checkpoint repeats a call as it was made
            state.outermost = True
        run = _run_outermost if state.outermost else _run
        first_node = internals.next_node_number()
        with _in_forward(state), internals.named_range("autotp::forward"):
            if not state.outermost:
                running.compaction = state.context.compactor.of_running_backward()
            outputs = run(module, state, args, kwargs)
            if state.outermost and running.compaction:
                state.context.compactor.note_forward(first_node, running.compaction)
        state.context.scaler.scale_attached_losses(outputs, first_node)
    if uncached:
        mark_missing_cache(outputs)
    return outputs


@contextlib.contextmanager
def _in_forward(state: ModuleState) -> Iterator[None]:
    had_fastpath = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # a whole layer as one op could not be split
    running.in_forward = True
    follows = internals.leave_function_mode(FollowOnHost)  # a front end's, which compiled graphs need not see
    try:
        with marking_hooks(state.modules) if state.context.mesh["tp"].size > 1 else contextlib.nullcontext():
            yield
    except RuntimeError as error:
        out_of_memory.explain(error)
        raise
    finally:
        running.in_forward = False
        running.has_logits = running.follows_on_host = False
        running.lengths = running.means = running.compaction = None
        if follows:
            follows.__enter__()
        torch.backends.mha.set_fastpath_enabled(had_fastpath)


def _run_nested(module: nn.Module, state: ModuleState, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """The caller's code was being watched for choices. autotp's own and compiled graphs need not be."""
    modes = [internals.leave_function_mode(cls) for cls in _MODES]
    try:
        return _run(module, state, args, kwargs)
    finally:
        for mode in filter(None, reversed(modes)):
            mode.__enter__()


def _run_uncompiled(module: nn.Module, state: ModuleState, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    context = state.context
    with contextlib.ExitStack() as modes:
        if running.in_hook:
            modes.enter_context(internals.temporarily(running, in_hook=False))
        if running.follows_on_host and not state.region:
            modes.enter_context(FollowOnHost())
        if context.scaler.scales:
            modes.enter_context(UnscaleForHooks(context.scaler))
        if running.means:
            modes.enter_context(FindMeans(running.means))
        if running.lengths:
            modes.enter_context(StripeSquares(running.lengths, context))
        if context.mesh["tp"].size > 1 and not context.on_own_experts:
            modes.enter_context(AgreeOnChoices(context.mesh["tp"], context.device))
        if running.stage:
            modes.enter_context(FollowStage())
        outputs = _original(module, args, kwargs)
    if running.means:
        running.means.weigh_results_of_functions()
    return outputs


def _run_outermost(module: nn.Module, state: ModuleState, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """Run a call that comes from outside the model."""
    context = state.context
    coordinator = context.coordinator
    if internals.under_transform() and (coordinator or context.mesh.size > 1):
        raise transform_refused()
    state.parameters.require_unchanged(context)
    if context.backward and not internals.recomputing():
        context.backward.before_forward()
    args, kwargs = map_tensors(_ordinary_input, (args, kwargs), (Postponed, WholeTensor))
    if torch.is_grad_enabled() and (context.compiled or coordinator or context.mesh.size > 1):
        args, kwargs = _first_order_only(args, kwargs)
    if context.options.kept_share < 1 and not context.compiled and torch.is_grad_enabled():
        context.slow_paths.warn_once("recompute", "recompute= does nothing until the model is compiled")
    if context.options.precision.float8 and not context.compiled:
        context.slow_paths.warn_once("float8", "float8 does nothing until the model is compiled")
    if coordinator and coordinator.host:
        device = coordinator.host.device
        return devices.call_on(device, functools.partial(_run_in_step, module, state, device), args, kwargs)
    return _run_in_step(module, state, device_of([own_shard(next(module.parameters(), None))]), args, kwargs)


def _run_in_step(
    module: nn.Module, state: ModuleState, device: torch.device, args: tuple[Any, ...], kwargs: Keywords
) -> Any:
    """Run a call together with the other ranks, and make its outputs ready for the script."""
    context = state.context
    coordinator = context.coordinator
    context.device = context.history.device = device
    if context.pipeline:
        assert coordinator is not None
        on_stage, cast = functools.partial(_run_on_stage, module, state), functools.partial(_cast_inputs, coordinator)
        with internals.temporarily(running, in_forward=False):  # it runs backwards too
            return context.pipeline.call(module, on_stage, cast, (args, kwargs))
    cache = _note_arguments(context, args, kwargs)
    batch = Batch.of(args, kwargs, cache=cache) if context.mesh.cp_tp.size > 1 else Batch()
    running.compaction = context.compactor.choose(module, args, kwargs)
    run = functools.partial(_run, module, state)
    if context.replayer:
        run = functools.partial(context.replayer, run)
    leaving = leaving_for(context)
    if coordinator is None:
        with context.in_step(device, batch):
            outputs = run(args, kwargs)
            if context.gradient_factor or (context.backward and torch.is_grad_enabled()):
                outputs = map_tensors(functools.partial(_prepare_output, leaving), outputs, Tensor)
            return release(outputs, context, leaving)

    first_node = internals.next_node_number()
    args, kwargs = _cast_inputs(coordinator, args, kwargs)
    running.means = means_of_forward(coordinator.shares, args, kwargs)
    with context.in_step(device, batch), coordinator.forward(module, state.is_root, device):
        outputs = run(args, kwargs)
    coordinator.scaler.note_forward(first_node)
    if torch.is_grad_enabled():
        outputs = map_tensors(functools.partial(_prepare_output, leaving), outputs, Tensor)
    return release(outputs, context, leaving)


def _run_on_stage(
    module: nn.Module, state: ModuleState, stage: StageRun, arguments: Any, compaction: Any, means: LabelMeans | None
) -> Any:
    """Run one stage's part of a call, on one micro-batch."""
    context, (args, kwargs) = state.context, arguments
    assert context.coordinator is not None
    first_node = internals.next_node_number()
    with _in_forward(state), context.coordinator.forward(module, state.is_root, stage.device):
        _note_arguments(context, args, kwargs)
        running.compaction, running.means = compaction, means
        outputs = stage.forward(functools.partial(_run, module, state, args, kwargs))
    if compaction:
        context.compactor.note_forward(first_node, compaction)
    return outputs


def _note_arguments(context: Context, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """Returns the cache among them, if ranks share the batch."""
    running.follows_on_host = any(map(is_known_on_host, kwargs.values()))
    if context.mesh.cp_tp.size == 1:
        return None
    cache = kv_cache.find_cache([*args, *kwargs.values()])
    if cache is not None and context.mesh["tp"].size > 1:
        kv_cache.split_static_layers(cache)
    if cache is None and context.mesh["cp"].size > 1:
        running.lengths = lengths_of(args, kwargs, context)
    return cache


def _ordinary_input(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, Postponed) else plain(tensor)


def _first_order_only(args: tuple[Any, ...], kwargs: Keywords) -> tuple[tuple[Any, ...], Keywords]:
    """Inputs stay the objects that they are, unless one of them needs a gradient."""
    leaves = internals.pytree.tree_leaves((args, kwargs))
    if not any(type(leaf) is Tensor and leaf.requires_grad for leaf in leaves):
        return args, kwargs
    return map_tensors(functools.cache(first_order_only), (args, kwargs), Tensor)


def _cast_inputs(coordinator: Coordinator, args: tuple[Any, ...], kwargs: Keywords) -> tuple[tuple[Any, ...], Keywords]:
    if not coordinator.precision.dtype:
        return args, kwargs
    cast_args, cast_kwargs = map_tensors(coordinator.scaler.cast_input, (args, kwargs), Tensor)
    if "labels" in kwargs:  # regression targets keep their bits
        cast_kwargs = cast_kwargs | {"labels": kwargs["labels"]}
    return cast_args, cast_kwargs


def _prepare_output(leaving: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
    """Pass an output, or this rank's piece of it, through ``leaving``. Postponed logits are left to ``release``."""
    if isinstance(output, Logits):
        return output
    if isinstance(output, SplitTensor):
        piece = _prepare_output(leaving, unwrap(output))
        return wrap(piece, output.distribution, output.context) if output.placement.cut else piece
    return leaving(output)


def _run(module: nn.Module, state: ModuleState, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    if running.stage and module in running.stage.stages.layers:  # it was reached other than by a region's ``__call__``
        return running.stage.call_layer(module, functools.partial(_run, module, state), args, kwargs)
    coordinator = state.context.coordinator
    if not (coordinator and state.unit):
        return _run_parallel(module, state, args, kwargs)
    with coordinator.lender.lending(state.unit):
        return _run_parallel(module, state, args, kwargs)


def _run_parallel(module: nn.Module, state: ModuleState, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    if not (state.experts or state.takes_tokens):
        return _run_region(module, state, args, kwargs)
    run = functools.partial(_run_region, module, state)
    has_cache = kv_cache.find_cache([*args, *kwargs.values()]) is not None  # it holds the keys of all tokens
    has_all_tokens = running.has_all_tokens or has_cache or bool(state.experts)
    # A checkpoint that runs this again would not know the lengths.
    with internals.temporarily(running, lengths=None, has_all_tokens=has_all_tokens):
        if state.experts:
            return run_held_experts(state.experts, run, args, kwargs)
        if has_cache:
            args, kwargs = map_tensors(with_all_tokens, (args, kwargs), SplitTensor)
        return run(args, kwargs) if has_all_tokens else call_on_stripe(run, args, kwargs, state.context)


def _run_region(module: nn.Module, state: ModuleState, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    is_compiled = state.context.compiled and not internals.under_dispatch_mode()
    if is_compiled and state.head and not state.own_forward and len(args) == 1 and not kwargs:
        logits = postponed_logits(module, state.head, args[0])
        if logits is not None:
            running.has_logits = True
            return logits
    if running.compaction:
        return run_compact(module, state, functools.partial(_run_padded, module, state), args, kwargs)
    return _run_padded(module, state, args, kwargs)


def _run_padded(module: nn.Module, state: ModuleState, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    region = state.region
    if region is None or not state.context.compiled or internals.under_dispatch_mode():
        return _run_uncompiled(module, state, args, kwargs)
    if running.has_logits or internals.recomputing():
        args, kwargs = map_tensors(Logits.read, (args, kwargs), Logits)
    cache = kv_cache.find_cache([*args, *kwargs.values()])
    if cache is not None and not kv_cache.can_compile(cache, state.cache_layer):
        before = kv_cache.contents(cache)
        outputs = _run_uncompiled(module, state, args, kwargs)
        state.cache_layer = kv_cache.updated_layer(cache, before, state.cache_layer)
        return outputs
    try:
        return region(module, args, kwargs, cache, state.cache_layer)
    except CaptureFailed as failure:
        cause = str(failure)
    # The module cannot be one graph, so its own code runs, and its parts become regions.
    _make_regions(parts_of(module), are_parts=state.context.mesh["cp"].size > 1)
    try:
        outputs = _run_uncompiled(module, state, args, kwargs)
    except Exception:
        if cause:  # the input was at fault, not the capture
            region.forget_failures()
        raise
    if cause:
        state.context.slow_paths.warn_once(
            cause, f"graph break in {region.name}, part of which runs uncompiled: {cause}"
        )
    return outputs
