"""``resize_token_embeddings`` on a parallel model."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.layout import Layout, keep_own_shard, layout_of
from autotp.passes.placement import WHOLE, deal, place
from autotp.runtime.context import require_context
from autotp.serving import changes
from autotp.serving.history import UPDATES
from autotp.zero.building import make_host

from .originals import Install, uninstall


def resize(module: Any, install: Install, *args: Any, **kwargs: Any) -> Any:
    """transformers' own method runs on whole embeddings, which are then split again. Every rank must call this."""
    context = require_context(module)
    context.mesh.meet("resize_token_embeddings")
    with changes.changing(context.history, UPDATES, waits=True):
        return _resize(module, install, args, kwargs)


def _resize(module: Any, install: Install, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    context = require_context(module)
    model = context.root
    assert model is not None
    host = context.coordinator.host if context.coordinator else None
    skipped_steps = context.scaler.state_dict()
    old = {name: _layout(parameter) for name, parameter in model.named_parameters(remove_duplicate=False)}

    wrapped = uninstall(model)
    grads = {parameter: _make_whole(parameter) for parameter in _with_vocabulary(module)}
    try:
        return module.resize_token_embeddings(*args, **kwargs)
    finally:
        for name, parameter in model.named_parameters():
            if layout_of(parameter) is None:
                _split_again(parameter, name, old, grads.get(parameter))
        if host:
            layouts = {name: _layout(parameter) for name, parameter in model.named_parameters()}
            host = make_host(model, layouts, context.options, host.device)
        install(model, context, host, wrapped)
        context.scaler.load_state_dict(skipped_steps)


def _layout(parameter: Tensor) -> Layout:
    layout = layout_of(parameter)
    assert layout is not None
    return layout


def _with_vocabulary(module: Any) -> list[nn.Parameter]:
    """The parameters that the method may read or replace."""
    words = _layout(module.get_input_embeddings().weight).shape[0]
    head = module.get_output_embeddings()
    of_head = set() if head is None else set(map(id, head.parameters()))
    found = []
    for parameter in module.parameters():
        if id(parameter) in of_head or _layout(parameter).shape[:1] == (words,):
            found.append(parameter)
    return found


def _make_whole(parameter: nn.Parameter) -> Tensor | None:
    """Returns the shard of its gradient."""
    grad, parameter.grad = parameter.grad, None
    parameter.data = _layout(parameter).whole_from(parameter.detach()).clone()
    Layout.detach(parameter)
    return grad


def _split_again(parameter: nn.Parameter, name: str, old: dict[str, Layout], grad: Tensor | None) -> None:
    """Split a whole parameter along the dimension along which the one of its name was split."""
    if name not in old:
        raise UsageError(f"resize_token_embeddings has added {name}. Call it before autotp.compile")
    layout, shape = old[name], tuple(parameter.shape)
    placement, dim = layout.placement, layout.placement.dim
    if placement.cut and shape[dim] != layout.shape[dim]:
        ranks = layout.mesh["tp"].size
        placement = place(deal(shape[dim], ranks), dim) if shape[dim] >= ranks else WHOLE
    resized = dataclasses.replace(layout, name=name, shape=shape, placement=placement)
    layout.mesh.take_from_first(parameter)
    keep_own_shard(parameter, resized)
    resized.attach(parameter)
    if shape == layout.shape:
        parameter.grad = grad
