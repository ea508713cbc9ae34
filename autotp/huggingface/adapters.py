"""PEFT on a sharded model: merging and saving adapters."""

from __future__ import annotations

import functools
import shutil
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from autotp.checkpoint import files
from autotp.ops.quantized.linear import require_unquantized
from autotp.runtime.parameters.weight_properties import call_with_weight, with_change

from .gathering import stored, write_once

PlainCopy = Callable[[nn.Module, Callable[[Tensor], Tensor]], nn.Module]  # takes what stands in for each tensor


def adapt(model: nn.Module, plain_copy: PlainCopy) -> None:
    """Replace, on this model's own modules, the methods that merge and save adapters.

    PEFT's classes are recognised by their attributes, so that it need not be installed.
    """
    for module in model.modules():
        cls = type(module)
        is_adapter_layer = hasattr(cls, "adapter_layer_names")
        is_peft_model = hasattr(cls, "get_base_model") and hasattr(cls, "save_pretrained")
        if is_adapter_layer:
            for method in ("merge", "unmerge"):
                vars(module)[method] = functools.partial(_call_unless_quantized, module, method)
        if is_peft_model:
            vars(module)["save_pretrained"] = types.MethodType(_save_adapters, module)
        if hasattr(cls, "get_prompt_embedding_to_save"):
            vars(module)["get_prompt_embedding_to_save"] = functools.partial(_prompt_to_save, module, plain_copy)


def without_parametrizing(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The forward of LoRA on a bare parameter, such as that of all experts. PEFT's own would replace the shard."""

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        base, name = self.get_base_layer(), self.parameter_name
        is_ours = hasattr(base, "_autotp") or name in vars(base)  # the planner's copy has the latter
        if not is_ours or self.disable_adapters or self.merged or kwargs.get("adapter_names"):
            return stock(self, *args, **kwargs)
        changes = [self.get_delta_weight(adapter) for adapter in self.active_adapters if adapter in self.lora_A]
        weight = with_change(base, name, changes)
        return call_with_weight(base, name, weight, lambda: self.base_layer(*args, **kwargs))

    return forward


def _call_unless_quantized(layer: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    require_unquantized(layer, "merging an adapter")
    return getattr(type(layer), method)(layer, *args, **kwargs)


def _save_adapters(model: Any, save_directory: Any, *args: Any, **options: Any) -> None:
    """PEFT's ``save_pretrained``. All ranks may call it, or any one alone."""
    stock = type(model).save_pretrained

    def write() -> None:
        with files.blaming("save the adapter in", save_directory), files.drafting(Path(save_directory)) as draft:
            for card in Path(save_directory).glob("README.md"):  # PEFT adds to the one that is there
                shutil.copy(card, draft)
            stock(model, str(draft), *args, **options | {"is_main_process": True})

    write_once(model, save_directory, write, options.get("is_main_process", True))


def _prompt_to_save(model: Any, plain_copy: PlainCopy, adapter_name: str) -> Tensor:
    """PEFT runs a prompt's encoder to save it. A forward would take all ranks, so it gets a plain copy on the host."""

    @functools.cache
    def on_host(tensor: Tensor) -> Tensor:
        value = stored(tensor).whole().cpu()
        return nn.Parameter(value, requires_grad=False) if isinstance(tensor, nn.Parameter) else value

    encoders = {adapter_name: plain_copy(model.prompt_encoder[adapter_name], on_host)}
    with_plain_encoder = object.__new__(type(model))
    vars(with_plain_encoder).update(vars(model), prompt_encoder=encoders)
    return type(model).get_prompt_embedding_to_save(with_plain_encoder, adapter_name)
