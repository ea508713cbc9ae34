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
    module = sys.modules.get("transformers.cache_utils")
    return next((value for value in values if module and isinstance(value, module.Cache)), None)


class LayerCache:
    """What a compiled block gets in place of the cache: its own layer, so that all blocks can share one graph."""

    def __init__(self, keys: Tensor, values: Tensor, grows: bool) -> None:
        self.past, self.grows = (keys, values), grows
        self.updates: list[tuple[Tensor, Tensor]] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        joined = torch.cat([self.past[0], keys], -2), torch.cat([self.past[1], values], -2)
        self.updates.append(joined if self.grows else (keys, values))
        return joined

    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(f"the block uses the cache's {name}")


def can_compile(cache: Any, index: int | None) -> bool:
    """Whether that layer's ``update`` returns just what it holds with the new states behind."""
    classes = sys.modules["transformers.cache_utils"]
    if torch.is_grad_enabled() or index is None or type(cache) is not classes.DynamicCache or cache.offloading:
        return False
    layer = cache.layers[index] if index < len(cache.layers) else None
    plain = type(layer) in (classes.DynamicLayer, classes.DynamicSlidingWindowLayer)
    return plain and not getattr(layer, "record_past", False) and getattr(getattr(layer, "keys", None), "ndim", 0) == 4


def grows(layer: Any) -> bool:
    return not layer.is_sliding


def store(layer: Any, keys: Tensor, values: Tensor) -> None:
    """Take what a ``LayerCache`` has noted."""
    if grows(layer):
        layer.keys, layer.values = keys, values
    else:
        layer.update(keys, values)


def contents(cache: Any) -> dict[int, Any]:
    return {index: getattr(layer, "keys", None) for index, layer in enumerate(getattr(cache, "layers", ()))}


def updated_layer(cache: Any, before: dict[int, Any]) -> int | None:
    changed = [index for index, keys in contents(cache).items() if keys is not before.get(index)]
    return changed[0] if len(changed) == 1 else None


def generate_in_step(model: nn.Module) -> None:
    """Under ZeRO a forward is collective over dp, so a rank that has finished goes on until all have."""
    for module in model.modules():
        if callable(generate := getattr(type(module), "generate", None)) and hasattr(type(module), "can_generate"):
            vars(module)["generate"] = functools.partial(generate, module, synced_gpus=True)


def cache_is_unwanted(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this training call would build a cache only because the config says so."""
    config = getattr(module, "config", None)
    if not (module.training and torch.is_grad_enabled() and hasattr(config, "get_text_config")):
        return False
    if kwargs.get("use_cache") is not None or find_cache([*args, *kwargs.values()]) is not None:
        return False
    names = list(inspect.signature(module.forward).parameters)
    return "use_cache" in names[len(args) :] and bool(getattr(config.get_text_config(), "use_cache", False))  # type: ignore[union-attr]


def mark_missing_cache(outputs: Any) -> None:
    for name in ("cache", "past_key_values"):
        if name in getattr(outputs, "__dataclass_fields__", ()) and getattr(outputs, name) is None:
            vars(outputs)[name] = NoCache()  # an attribute only: the output's keys and positions stay as they are
            return
