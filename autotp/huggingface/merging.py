"""The weights of a checkpoint of LoRA, merged with those of its base model. Each is computed when it is read."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autotp.checkpoint.loading import match_weights
from autotp.checkpoint.model_state import named_tensors, names_by_first_name
from autotp.checkpoint.stored import Contents, Stored
from autotp.core.errors import UsageError

from . import finding
from .reading import open_model

_BY_HAND = "Load it into the model with autotp.load, and call PEFT's merge_and_unload"


def merged(contents: Contents, base: str, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Stored]]:
    """The base model on the meta device, and its weights. ``settings`` are those of PEFT's config."""
    if importlib.util.find_spec("peft") is None:
        raise UsageError("merging an adapter needs PEFT. Run: pip install peft")
    import peft

    if settings.get("peft_type") != "LORA" or settings.get("init_lora_weights", True) not in (True, False, "gaussian"):
        raise UsageError(f"only plain LoRA can be merged from a checkpoint. {_BY_HAND}")
    config = finding.load_config(base)
    cls = finding.class_named(contents.values.get("base_model")) or finding.model_class(config)
    model, sources = open_model(base, cls, "auto")
    stored = {tensor: Stored.of(tensor) for tensor in named_tensors(model).values()}  # a tensor's hash is its identity
    stored |= {tensor: sources[name] for name, tensor in model.named_parameters() if name in sources}
    with torch.device("meta"):
        adapted = peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**settings))
    tensors = named_tensors(adapted)
    saved = match_weights(contents.weights, adapted, strict=False)
    stored |= {tensors[name]: each for name, each in saved.items()}
    lacking = [name for name, tensor in tensors.items() if tensor not in stored]
    unknown = [name for name in contents.weights if "lora_" in name and name not in tensors]
    if lacking or unknown:
        raise UsageError(f"the adapter does not fit {base}: only one of them has {[*lacking, *unknown][0]}")
    is_tied = {tensors[name]: len(names) > 1 for name, names in names_by_first_name(tensors).items()}
    layers: list[Any] = [module for module in adapted.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
    for layer in layers:
        weight = layer.get_param() if hasattr(layer, "parameter_name") else layer.get_base_layer().weight
        if layer.lora_variant or any(layer.lora_bias.values()) or is_tied[weight]:
            raise UsageError(f"a variant of LoRA, or LoRA on a tied weight, cannot be merged here. {_BY_HAND}")
        own = {name: stored[tensor] for name, tensor in layer.named_parameters() if name.startswith("lora_")}
        stored[weight] = _plus(stored[weight], functools.partial(_change_by, layer, own))
    model = adapted.unload()
    tensors = named_tensors(model)
    return model, {name: stored[tensors[name]] for name in names_by_first_name(tensors)}


def _plus(weight: Stored, change: Callable[[], Tensor]) -> Stored:
    return Stored.computed(weight.shape, weight.dtype, lambda: weight.whole().float() + change())


def _change_by(layer: Any, weights: Mapping[str, Stored]) -> Tensor:
    for name, stored in weights.items():
        path, _, attribute = name.rpartition(".")
        layer.get_submodule(path).register_parameter(attribute, nn.Parameter(stored.whole().float(), False))
    if hasattr(layer, "parameter_name"):  # PEFT gives the change the device and the type of the weight
        stand_in = nn.Parameter(torch.zeros(()).expand(layer.get_param().shape), False)
        layer.get_base_layer().register_parameter(layer.parameter_name, stand_in)
    [adapter] = layer.active_adapters
    return layer.get_delta_weight(adapter)
