"""transformers' key-value cache, which configs ask for even in training."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from .errors import UsageError


class NoCache:
    """Stands where a training forward would have returned its cache. ``None`` would pass for an empty one."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name in ("to", "detach", "dtype"):  # probes of libraries that walk outputs
            raise AttributeError(name)
        raise UsageError("autotp builds no key-value cache in training unless you pass use_cache=True")

    def __repr__(self) -> str:
        return "NoCache(pass use_cache=True to get one in training)"


def holds_cache(values: Iterable[Any]) -> bool:
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and any(isinstance(value, module.Cache) for value in values)


def cache_is_unwanted(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this training call would build a cache only because the config says so."""
    config = getattr(module, "config", None)
    if not (module.training and torch.is_grad_enabled() and hasattr(config, "get_text_config")):
        return False
    if kwargs.get("use_cache") is not None or holds_cache([*args, *kwargs.values()]):
        return False
    names = list(inspect.signature(module.forward).parameters)
    return "use_cache" in names[len(args) :] and bool(getattr(config.get_text_config(), "use_cache", False))  # type: ignore[union-attr]


def mark_missing_cache(outputs: Any) -> None:
    for name in ("cache", "past_key_values"):
        if name in getattr(outputs, "__dataclass_fields__", ()) and getattr(outputs, name) is None:
            vars(outputs)[name] = NoCache()  # an attribute only: the output's keys and positions stay as they are
            return
