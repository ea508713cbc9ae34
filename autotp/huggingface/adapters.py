"""PEFT on a sharded model: merging and saving adapters, and refusing ones that come too late."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.mesh import shared_errors
from autotp.passes import torch_internals as internals
from autotp.runtime.access import get_full_param
from autotp.runtime.context import context_of, require_context


def adapt(model: nn.Module) -> None:
    _refuse_new_parameters()
    for module in model.modules():
        cls: Any = type(module)
        if hasattr(cls, "adapter_layer_names"):
            vars(module).update(
                {key: functools.partial(_on_whole_weights, module, key) for key in ("merge", "unmerge")}
            )
        if hasattr(cls, "get_base_model") and hasattr(cls, "save_pretrained"):
            vars(module)["save_pretrained"] = types.MethodType(_save_adapters, module)
        if hasattr(cls, "resize_token_embeddings"):
            vars(module)["resize_token_embeddings"] = lambda *args, **kwargs: _refuse("resize_token_embeddings")


def _refuse(what: str) -> NoReturn:
    raise UsageError(
        f"{what} would give a sharded model new parameters, which no rank would keep in step. "
        "Change the model first, as with get_peft_model, and call autotp.compile last"
    )


@functools.cache
def _refuse_new_parameters() -> None:
    def check(module: nn.Module, name: str, value: nn.Module | Tensor | None) -> None:
        if value is not None and context_of(module):
            parameters = value.parameters() if isinstance(value, nn.Module) else [value]
            if not all(map(layout_of, parameters)):
                _refuse(f"setting {name} of {type(module).__name__}")

    register_module_module_registration_hook(check)
    register_module_parameter_registration_hook(check)


def _on_whole_weights(layer: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    """PEFT multiplies and adds weights outside forward, where they are shards. Every rank must call this."""
    with _whole_weights(layer):
        return getattr(type(layer), method)(layer, *args, **kwargs)


@contextlib.contextmanager
def _whole_weights(layer: nn.Module) -> Iterator[None]:
    slots = [(module, name, p) for module in layer.modules() for name, p in module.named_parameters(recurse=False)]
    for module, name, parameter in slots:
        internals.parameter_table(module)[name] = nn.Parameter(get_full_param(parameter), parameter.requires_grad)
    try:
        yield
    finally:
        for module, name, parameter in slots:
            whole, internals.parameter_table(module)[name] = internals.parameter_table(module)[name], parameter
            if whole is not None and (layout := layout_of(parameter)):
                with torch.no_grad():
                    parameter.copy_(layout.local_of(whole))


def _save_adapters(model: Any, save_directory: Any, *args: Any, **options: Any) -> None:
    """As PEFT's, without gathering the base model's matrices. Without a ``state_dict``, every rank calls it."""
    if options.get("state_dict") is not None:
        return type(model).save_pretrained(model, save_directory, *args, **options)
    mesh = require_context(model).mesh
    mesh.meet("save_pretrained")
    ends = (getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    tables = {id(parameter) for end in ends if end is not None for parameter in end.parameters()}
    options["state_dict"] = dict(model.named_buffers()) | {
        name: get_full_param(p)
        for name, p in model.named_parameters(remove_duplicate=False)
        if p.ndim < 2 or id(p) in tables or not model.peft_config.keys().isdisjoint(name.split("."))
    }
    with shared_errors():
        try:
            if mesh.rank == 0:
                type(model).save_pretrained(model, save_directory, *args, **options)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot save the adapter in {save_directory}: {error}") from error
