"""transformers' key-value cache, which configs ask for even in training."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from autotp.core.errors import UsageError
from autotp.runtime.tensors.split_tensor import SplitTensor, unwrap, wrap

_HEADS = 1  # the dimension of keys and values that counts them


class NoCache:
    """Stands where a training forward would have returned its cache. ``None`` would pass for an empty one."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name in ("to", "detach", "dtype"):  # probes of libraries that walk outputs
            raise AttributeError(name)
        raise UsageError("autotp builds no key-value cache in training or under pp, unless you pass use_cache=True")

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

    def __init__(self, past: tuple[Tensor, ...], grows: bool, room: int | None = None) -> None:
        self.past = past  # the keys and the values, or nothing before the prompt
        self.grows = grows
        self.room = room  # the tokens that a static layer will be made for
        self.updates: list[tuple[Tensor, Tensor]] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Return all states, and note what ``store`` must be given afterwards."""
        joined = (keys, values)
        if self.past:
            joined = (torch.cat([self.past[0], keys], -2), torch.cat([self.past[1], values], -2))
        self.updates.append(joined if self.grows else (keys, values))
        if self.room is None:
            return joined
        unused = (0, 0, 0, self.room - keys.shape[-2])
        return pad(keys, unused), pad(values, unused)

    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(f"the block uses the cache's {name}")


def can_compile(cache: Any, index: int | None) -> bool:
    """Whether a ``LayerCache`` can stand for a layer, whose ``update`` must only add the new states to its own."""
    classes = sys.modules["transformers.cache_utils"]
    if torch.is_grad_enabled() or type(cache) not in (classes.DynamicCache, classes.StaticCache) or cache.offloading:
        return False
    if index is None or index >= len(cache.layers):
        return False
    layer = cache.layers[index]
    if is_static(layer):
        return True
    if type(layer) not in (classes.DynamicLayer, classes.DynamicSlidingWindowLayer):
        return False
    has_states = getattr(layer.keys, "ndim", 0) == 4
    return (has_states or is_empty(layer)) and not getattr(layer, "record_past", False)


def is_empty(layer: Any) -> bool:
    return not layer.is_initialized


def grows(layer: Any) -> bool:
    """Whether a layer gets longer with each token, and keeps neither a window nor a fixed length."""
    return not (layer.is_sliding or is_static(layer))


def is_static(layer: Any) -> bool:
    """Whether a layer has a fixed length, and all its state in tensors that it writes in place."""
    is_plain = type(layer) is sys.modules["transformers.cache_utils"].StaticLayer
    return is_plain and isinstance(getattr(layer, "cumulative_length", None), Tensor)


def split_static_layers(cache: Any) -> None:
    """Have the layers of a static cache allocate only this rank's heads. They would go by the states' whole shape."""
    static = sys.modules["transformers.cache_utils"].StaticLayer
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        if isinstance(layer, static) and is_empty(layer):
            layer.lazy_initialization = functools.partial(_allocate_pieces, layer)


def _allocate_pieces(layer: Any, keys: Tensor, values: Tensor) -> None:
    del layer.lazy_initialization
    states = {"keys": keys, "values": values}
    split = {name: x for name, x in states.items() if isinstance(x, SplitTensor) and x.placement.dim == _HEADS}
    layer.lazy_initialization(*(states | {name: unwrap(x) for name, x in split.items()}).values())
    for name, x in split.items():
        setattr(layer, name, wrap(getattr(layer, name), x.distribution, x.context))


def store(layer: Any, keys: Tensor, values: Tensor) -> None:
    """Put an update that a ``LayerCache`` has noted into the real layer."""
    if grows(layer) and not is_empty(layer):
        layer.keys, layer.values = keys, values
    else:
        layer.update(keys, values)


def contents(cache: Any) -> dict[int, Any]:
    """The keys that each layer holds now, for ``updated_layer`` to compare with."""
    return {index: getattr(layer, "keys", None) for index, layer in enumerate(getattr(cache, "layers", ()))}


def updated_layer(cache: Any, before: dict[int, Any], known: int | None) -> int | None:
    """The layer that has changed since, if there is just one. A write in place leaves it at the ``known`` one."""
    changed = [index for index, keys in contents(cache).items() if keys is not before.get(index)]
    if not changed:
        return known
    return changed[0] if len(changed) == 1 else None


def cache_is_unwanted(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], is_pipeline: bool) -> bool:
    """Whether this call, in training or through a pipeline, would build a cache only because the config says so."""
    config: Any = getattr(module, "config", None)
    if not ((is_pipeline or (module.training and torch.is_grad_enabled())) and hasattr(config, "get_text_config")):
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
