"""Decide what a torch call on a shard does, from what the call is and from who makes it."""

from __future__ import annotations

import dataclasses
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from autotp.core.layout import layout_of
from autotp.passes import torch_internals as internals

from .calls import in_forward
from .context import Context
from .outside import gradients, scope, warning
from .outside.functions import TAKE_ONLY_A_TYPE, Function, Kind, calls_for_each, describe
from .outside.parts import Part, part_of, tensors_in
from .outside.scope import Sight
from .outside.shard import Arguments, Keywords, Shard, beside_other_classes, on_shards, resume_watching, track, use_grad
from .outside.state_copies import warn_of_writes
from .outside.watched_calls import call_on_lists, call_watched
from .outside.whole_memory import from_first_rank
from .outside.whole_tensor import WholeTensor, as_whole, call_on_whole, plain
from .outside.wrappers import refuse_other_sharding
from .weight_properties import weight_in_forward


def watch_parameter(parameter: nn.Parameter, context: Context) -> None:
    """From now on, each torch call on the parameter comes here."""
    Shard.watcher[:] = [classmethod(_see_call)]
    resume_watching()
    layout = layout_of(parameter)
    assert layout is not None
    part = Part(layout, context, parameter)
    hooks, later_hooks = internals.gradient_hooks(parameter)
    if hooks or later_hooks:
        gradients.require_hooks_run(part)
    for key, hook in hooks.items():
        hooks[key] = gradients.hook_on_whole(getattr(hook, "users_hook", hook), part)
    track(parameter, part)


@internals.never_compiled
def _see_call(cls: type, function: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None) -> Any:
    kwargs = kwargs or {}
    if torch.compiler.is_dynamo_compiling():
        if not internals.tracing_one_graph():
            internals.end_graph()  # the call then comes here again, uncompiled
        with internals.without_subclass_functions():
            return function(*args, **kwargs)
    described = describe(function)
    if described.name == "grad" and described.kind is Kind.FACT:
        return use_grad(function, args, sys._getframe(1))
    if described.kind is Kind.FACT and described.name != "register_post_accumulate_grad_hook":
        return on_shards(function, args, kwargs)
    return _route(function, described, types, args, kwargs, sys._getframe(1))


def _route(function: Any, described: Function, types: Any, args: Arguments, kwargs: Keywords, frame: FrameType) -> Any:
    operands = tensors_in(args, kwargs)
    counted = operands[:1] if described.name in TAKE_ONLY_A_TYPE else operands
    parts = [part for part in map(part_of, counted) if part]
    if not parts:
        return beside_other_classes(function, types, args, kwargs)
    if described.name == "amp_foreach_non_finite_check_and_unscale":
        return gradients.unscale_and_agree(function, *args)
    if frame.f_code is nn.Parameter.__new__.__code__ and isinstance(args[0], nn.Parameter):
        return _alias_of_same_class(args[0], parts[0])
    sights = {scope.sight_of(frame, context) for context in {part.context for part in parts}}
    if Sight.SHARD in sights:
        return beside_other_classes(function, types, args, kwargs)
    refuse_other_sharding(frame)
    if described.name in ("register_hook", "register_post_accumulate_grad_hook"):
        return _register_hook(function, described, args, kwargs, parts[0])
    if function is torch.autograd.backward and any(map(part_of, kwargs.get("inputs") or ())):
        edges = [on_shards(get_gradient_edge, (x,), {}) if part_of(x) else x for x in kwargs["inputs"]]
        kwargs["inputs"] = edges
        return function(*args, **kwargs)
    if function is torch.autograd.grad:
        return _gradients_of(args, kwargs, Sight.WHOLE in sights)

    is_whole = Sight.WHOLE in sights or any(isinstance(operand, WholeTensor) for operand in operands)
    if described.kind is Kind.SIZE:
        tensor = on_shards(Tensor.new_empty, (args[0], parts[0].layout.shape), {"device": "meta"})
        return on_shards(function, (tensor, *args[1:]) if is_whole and parts[0].layout.is_split else args, kwargs)
    if in_forward() or internals.recomputing():
        return _in_forward(function, described, types, args, kwargs)
    if described.takes_lists and not is_whole and len(calls := calls_for_each(args, kwargs)) > 1:
        return call_on_lists(function, described, args, kwargs, calls)
    if not any(part.layout.is_split for part in parts) and not any(isinstance(x, WholeTensor) for x in operands):
        return _on_unsplit(function, described, types, args, kwargs, is_whole)
    if is_whole:
        warn_of_writes(operands[:1] if described.writes else [])
        return call_on_whole(function, args, kwargs)
    return call_watched(function, described, types, args, kwargs)


def _alias_of_same_class(parameter: Tensor, part: Part) -> Tensor:
    """``nn.Parameter(parameter)`` requires that ``detach`` keeps the class."""
    alias = on_shards(Tensor.detach, (parameter,), {})
    alias.__class__ = type(parameter)
    return track(alias, part)


def _register_hook(function: Any, described: Function, args: Arguments, kwargs: Keywords, part: Part) -> Any:
    tensor, hook = (*args, *kwargs.values())
    if tensor is part.parameter:
        gradients.require_hooks_run(part)
    if described.name == "register_hook":
        hook = gradients.hook_on_whole(hook, part)
    return on_shards(function, (tensor, hook), {})


def _gradients_of(args: Arguments, kwargs: Keywords, is_whole: bool) -> tuple[Tensor | None, ...]:
    outputs, inputs = args
    results = []
    for source, grad in zip(inputs, gradients.gradients_of(outputs, inputs, **kwargs), strict=True):
        part = part_of(source)
        if grad is not None and part and part.layout.is_split:
            track(grad, part.of_copy())
            grad = as_whole(grad) if is_whole else grad
        results.append(grad)
    return tuple(results)


def _in_forward(function: Any, described: Function, types: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Forward has reached a parameter other than as its module's attribute. It gets what the attribute would give."""

    def for_forward(shard: Tensor) -> Tensor:
        part = part_of(shard)
        if part is None or not (part.layout.is_split or part.context.coordinator):
            return shard
        if shard is part.parameter:
            return weight_in_forward(shard)
        if part.parameter is not None and part.layout is layout_of(part.parameter):  # its ``.data``
            return weight_in_forward(part.parameter).data
        return plain(as_whole(shard))

    operands = tensors_in(args, kwargs)
    part = part_of(operands[0])
    if described.writes and part and (part.layout.is_split or part.context.coordinator):
        return call_on_whole(function, args, kwargs)
    args, kwargs = internals.pytree.tree_map_only(Shard, for_forward, (args, kwargs))
    classes = {type(tensor) for tensor in tensors_in(args, kwargs) if torch.overrides.has_torch_function((tensor,))}
    return beside_other_classes(function, classes, args, kwargs)


def _on_unsplit(
    function: Any, described: Function, types: Any, args: Arguments, kwargs: Keywords, is_whole: bool
) -> Any:
    """Every rank has all of these tensors. What is left to do is to keep their copies, and their gradients, equal."""
    operands = tensors_in(args, kwargs)
    first, part = operands[0], part_of(operands[0])
    if described.writes and part:
        result = beside_other_classes(function, types, args, kwargs)
        part.note_write()
        has_own_source = any(part_of(source) is None and source.ndim for source in operands[1:])
        if is_whole and (described.kind is Kind.RANDOM or has_own_source):
            on_shards(Tensor.copy_, (on_shards(Tensor.detach, (first,), {}), from_first_rank(first, part)), {})
        elif described.kind is Kind.RANDOM and part.layout.mesh.size > 1:
            warning.warn(part.context, f"`{described.name}` draws each rank's copy of {part.layout.name} by itself")
        return first if isinstance(result, Tensor) else result

    def with_averaged_gradient(shard: Tensor) -> Tensor:
        own = part_of(shard)
        is_trained = own and own.context.coordinator and shard is own.parameter and shard.requires_grad
        return plain(as_whole(shard)) if is_trained else shard

    if torch.is_grad_enabled() and described.name != "detach":
        args, kwargs = internals.pytree.tree_map_only(Shard, with_averaged_gradient, (args, kwargs))
    result = beside_other_classes(function, types, args, kwargs)
    is_alias = type(result) is Tensor and (described.name == "detach" or internals.is_view(result))
    if part and is_alias and not (result.requires_grad and torch.is_grad_enabled()):  # a write would reach the weight
        layout = dataclasses.replace(part.layout, shape=tuple(result.shape))
        track(result, dataclasses.replace(part, layout=layout))
    return result
