"""``copy.deepcopy`` of a parallel model, or of a part of one. Each rank copies its own shards."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of, own_shard
from autotp.runtime.context import Context, require_context
from autotp.serving.history import begin_history
from autotp.zero.building import make_host

from .originals import Install, parameter_attributes, plain_attributes, plain_class


def deep_copy(module: nn.Module, install: Install, memo: dict[int, Any]) -> nn.Module:
    """A parallel model of its own, with the same plan and options."""
    context = require_context(module)
    is_split = any(layout and layout.is_split for layout in map(layout_of, module.parameters()))
    if is_split:  # a copy on one rank would lack the other shards
        context.mesh.meet("copy.deepcopy of a parallel model")
    for name, parameter in module.named_parameters():
        memo[id(parameter)] = _copy_parameter(parameter, name, memo)
    modules = list(module.modules())
    for original in modules:
        memo[id(original)] = object.__new__(plain_class(original))
    for original in modules:
        attributes = plain_attributes(original)
        memo.setdefault(id(memo), []).append(attributes)  # the memo goes by ids, so all that is in it must stay alive
        memo[id(original)].__setstate__(copy.deepcopy(attributes, memo))
    copied = memo[id(module)]
    host = context.coordinator.host if context.coordinator else None
    if host:
        layouts = {name: layout_of(parameter) for name, parameter in copied.named_parameters()}
        host = make_host(copied, layouts, context.options, host.device)  # type: ignore[arg-type]
    own = Context(context.mesh, context.options, compiled=context.compiled)
    own.history = begin_history(own, context.mesh, context.history.desk if is_split else None)
    install(copied, own, host)
    return copied


def _copy_parameter(parameter: Tensor, name: str, memo: dict[int, Any]) -> nn.Parameter:
    layout = layout_of(parameter)
    assert layout is not None
    copied = nn.Parameter(own_shard(parameter).detach().clone(), parameter.requires_grad)
    vars(copied).update(parameter_attributes(parameter))
    dataclasses.replace(layout, name=name).attach(copied)
    earlier = memo.get(id(parameter))
    if earlier is None:
        return copied
    raise UsageError(
        f"{layout.name} is reached twice in one copy.deepcopy, first outside the module that holds it. "
        "Copy the parallel model by itself, and build the rest around the copy"
    )
