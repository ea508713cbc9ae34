"""transformers' key-value cache, which configs ask for even in training."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError


class NoCache:
    """Stands where a training forward would have returned its cache. ``None`` would pass for an empty one."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name in ("to", "detach", "dtype"):  # probes of libraries that walk outputs
            raise AttributeError(name)
        raise UsageError("autotp builds no key-value cache in training unless you pass use_cache=True")

    def __repr__(self) -> str:
        return "NoCache(pass use_cache=True to get one in training)"


def find_cache(values: Iterable[Any]) -> Any:
    """The first of these values that is a cache. None can be one unless transformers has been imported."""
    classes = sys.modules.get("transformers.cache_utils")
    if classes is None:
        return None
    return next((value for value in values if isinstance(value, classes.Cache)), None)


class LayerCache:
    """What a compiled block gets in place of the cache: its own layer, so that all blocks can share one graph."""

    def __init__(self, past: tuple[Tensor, ...], grows: bool) -> None:
        self.past = past  # the keys and the values, or nothing before the prompt
        self.grows = grows
        self.updates: list[tuple[Tensor, Tensor]] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Return all states, and note what ``store`` must be given afterwards."""
        joined = (keys, values)
        if self.past:
            joined = (torch.cat([self.past[0], keys], -2), torch.cat([self.past[1], values], -2))
        self.updates.append(joined if self.grows else (keys, values))
        return joined

    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(f"the block uses the cache's {name}")


def can_compile(cache: Any, index: int | None) -> bool:
    """Whether a ``LayerCache`` can stand for a layer, whose ``update`` must only add the new states to its own."""
    classes = sys.modules["transformers.cache_utils"]
    if torch.is_grad_enabled() or type(cache) is not classes.DynamicCache or cache.offloading:
        return False
    if index is None or index >= len(cache.layers):
        return False
    layer = cache.layers[index]
    if type(layer) not in (classes.DynamicLayer, classes.DynamicSlidingWindowLayer):
        return False
    has_states = getattr(layer.keys, "ndim", 0) == 4
    return (has_states or is_empty(layer)) and not getattr(layer, "record_past", False)


def is_empty(layer: Any) -> bool:
    return not layer.is_initialized


def grows(layer: Any) -> bool:
    """Whether a layer keeps all states, and not only a window of them."""
    return not layer.is_sliding


def store(layer: Any, keys: Tensor, values: Tensor) -> None:
    """Put an update that a ``LayerCache`` has noted into the real layer."""
    if grows(layer) and not is_empty(layer):
        layer.keys, layer.values = keys, values
    else:
        layer.update(keys, values)


def contents(cache: Any) -> dict[int, Any]:
    """The keys that each layer holds now, for ``updated_layer`` to compare with."""
    return {index: getattr(layer, "keys", None) for index, layer in enumerate(getattr(cache, "layers", ()))}


def updated_layer(cache: Any, before: dict[int, Any]) -> int | None:
    """The layer that has changed since, if there is just one."""
    changed = [index for index, keys in contents(cache).items() if keys is not before.get(index)]
    return changed[0] if len(changed) == 1 else None


def generate_in_step(model: nn.Module) -> None:
    """Have a rank that has finished generating go on until all have, since under ZeRO a forward is collective."""
    for module in model.modules():
        generate = getattr(type(module), "generate", None)
        if callable(generate) and hasattr(type(module), "can_generate"):
            vars(module)["generate"] = functools.partial(_generate_in_step, module)


def _generate_in_step(model: Any, *args: Any, **kwargs: Any) -> Any:
    """``Seq2SeqTrainer`` and others pass ``synced_gpus=False``, since they know only of DeepSpeed and FSDP."""
    return type(model).generate(model, *args, **kwargs | {"synced_gpus": True})


def cache_is_unwanted(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this training call would build a cache only because the config says so."""
    config: Any = getattr(module, "config", None)
    if not (module.training and torch.is_grad_enabled() and hasattr(config, "get_text_config")):
        return False
    if kwargs.get("use_cache") is not None or find_cache([*args, *kwargs.values()]) is not None:
        return False
    formals = list(inspect.signature(module.forward).parameters)
    can_be_keyword = "use_cache" in formals[len(args) :]
    return can_be_keyword and bool(getattr(config.get_text_config(), "use_cache", False))


def mark_missing_cache(outputs: Any) -> None:
    """Put a ``NoCache`` where the model's output would have had its cache."""
    for name in ("cache", "past_key_values"):
        if name in getattr(outputs, "__dataclass_fields__", ()) and getattr(outputs, name) is None:
            vars(outputs)[name] = NoCache()  # an attribute only: the output's keys and positions stay as they are
            return
