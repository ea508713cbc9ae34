"""transformers' ``generate()`` on a parallel model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autotp.planner.costs.choosing import device_memory
from autotp.runtime import devices
from autotp.runtime.context import Context

from .replaying import Replayer


def adapt_generation(model: nn.Module, context: Context) -> None:
    for module in model.modules():
        if not (callable(getattr(type(module), "generate", None)) and hasattr(type(module), "can_generate")):
            continue
        vars(module)["get_compiled_call"] = functools.partial(_decoding_call, module, context)
        if context.coordinator:
            vars(module)["generate"] = functools.partial(_generate, module, context)


def _generate(model: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
    """Gather the weights once if they fit. Otherwise, and under ep, no rank may finish before the others."""
    assert context.coordinator is not None

    def generate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return type(model).generate(model, *args, **kwargs)

    with context.coordinator.keeping_copies(None if context.pipeline else _spare_bytes()) as keeps:
        if (not keeps or context.mesh.ep.size > 1) and context.mesh["dp"].size > 1:
            # ``Seq2SeqTrainer`` and others pass False, since they know only of DeepSpeed and FSDP.
            kwargs = kwargs | {"synced_gpus": True}
        if context.coordinator.host is None:
            return generate(args, kwargs)
        return devices.call_on(context.coordinator.host.device, generate, args, kwargs)


def _spare_bytes() -> int:
    """Half of the free memory. The other half is left for the cache and the prompt's activations."""
    if not torch.cuda.is_initialized():
        return device_memory() // 4
    free, _ = torch.cuda.mem_get_info()
    return (free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()) // 2


def _decoding_call(model: nn.Module, context: Context, compile_config: Any = None) -> Callable[..., Any]:
    """What ``generate`` calls for each token, where it would have compiled the model for a static cache."""
    replayer = Replayer(model, context)

    def call(*args: Any, **kwargs: Any) -> Any:
        context.replayer = replayer
        try:
            return model(*args, **kwargs)
        finally:
            context.replayer = None

    return call
