"""PEFT on a sharded model: merging and saving adapters."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.mesh import shared_errors
from autotp.passes import torch_internals as internals
from autotp.planner.quantized.linear import require_unquantized
from autotp.runtime.access import get_full_param
from autotp.runtime.context import require_context
from autotp.runtime.weight_properties import call_with_weight, with_change


def adapt(model: nn.Module) -> None:
    """Replace, on this model's own modules, the methods that would take its shards for whole weights.

    PEFT's classes are recognised by their attributes, so that it need not be installed.
    """
    for module in model.modules():
        cls = type(module)
        is_adapter_layer = hasattr(cls, "adapter_layer_names")
        is_peft_model = hasattr(cls, "get_base_model") and hasattr(cls, "save_pretrained")
        if is_adapter_layer:
            for method in ("merge", "unmerge"):
                vars(module)[method] = functools.partial(_call_on_whole_weights, module, method)
        if is_peft_model:
            vars(module)["save_pretrained"] = types.MethodType(_save_adapters, module)


def without_parametrizing(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The forward of LoRA on a bare parameter, such as that of all experts. PEFT's own would replace the shard."""

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        base, name = self.get_base_layer(), self.parameter_name
        is_ours = hasattr(base, "_autotp_context") or name in vars(base)  # the planner's copy has the latter
        if not is_ours or self.disable_adapters or self.merged or kwargs.get("adapter_names"):
            return stock(self, *args, **kwargs)
        changes = [self.get_delta_weight(adapter) for adapter in self.active_adapters if adapter in self.lora_A]
        weight = with_change(base, name, changes)
        return call_with_weight(base, name, weight, lambda: self.base_layer(*args, **kwargs))

    return forward


def _call_on_whole_weights(layer: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    """PEFT multiplies and adds weights outside forward, where they are shards. Every rank must call this."""
    require_unquantized(layer, "merging an adapter")
    with _whole_weights(layer):
        return getattr(type(layer), method)(layer, *args, **kwargs)


@contextlib.contextmanager
def _whole_weights(layer: nn.Module) -> Iterator[None]:
    """Give a layer whole copies of its parameters. Afterwards, each shard takes its part of what they have become."""
    slots = []
    for module in layer.modules():
        table = internals.parameter_table(module)
        slots += [(table, name, parameter) for name, parameter in module.named_parameters(recurse=False)]
    for table, name, parameter in slots:
        table[name] = nn.Parameter(get_full_param(parameter), parameter.requires_grad)
    try:
        yield
    finally:
        for table, name, parameter in slots:
            whole = table[name]
            table[name] = parameter
            layout = layout_of(parameter)
            if whole is not None and layout:
                with torch.no_grad():
                    parameter.copy_(layout.local_of(whole))


def _save_adapters(model: Any, save_directory: Any, *args: Any, **options: Any) -> None:
    """PEFT's ``save_pretrained``, without gathering the base model. Without a ``state_dict``, every rank calls it."""
    stock = type(model).save_pretrained
    if options.get("state_dict") is not None:
        return stock(model, save_directory, *args, **options)
    mesh = require_context(model).mesh
    mesh.meet("save_pretrained")
    options["state_dict"] = _state_that_peft_may_save(model)
    with shared_errors():
        try:  # it may gather, or run a prompt's encoder, so all ranks go through it
            stock(model, save_directory, *args, **options | {"is_main_process": mesh.rank == 0})
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot save the adapter in {save_directory}: {error}") from error


def _state_that_peft_may_save(model: Any) -> dict[str, Tensor]:
    """The adapters, the embeddings, and what is small, all whole. Every rank must call this."""
    embedding_ids: set[int] = set()
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        embeddings = getattr(model, getter)() if hasattr(model, getter) else None
        if embeddings is not None:
            embedding_ids.update(id(parameter) for parameter in embeddings.parameters())
    state = dict(model.named_buffers())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        is_of_adapter = any(word in model.peft_config for word in name.split("."))
        if is_of_adapter or id(parameter) in embedding_ids or parameter.ndim < 2:
            state[name] = get_full_param(parameter)
    return state
