"""``Trainer`` and ``Fabric`` each want a strategy of their own class, and the script makes it before either."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autotp.core import patches
from autotp.core.errors import UsageError
from autotp.core.imports import after_import
from autotp.core.options import Options

from .for_trainer import trainer_strategy

# Each is called with the name of the class, the new object and the constructor's keywords, which it may change.
before_construction: list[Callable[[str, Any, dict[str, Any]], None]] = []


@dataclass(eq=False)
class Undecided:
    """It becomes a strategy when a ``Trainer`` or a ``Fabric`` is given it."""

    options: Options
    keywords: dict[str, Any]

    def __post_init__(self) -> None:
        if self.options.tp == "auto":
            raise UsageError('data may be prepared before the model, so tp cannot be "auto". autotp plan suggests one')
        watch_constructors()


@functools.cache
def watch_constructors() -> None:
    for name in patches.LIGHTNING_CLASSES:
        wrapper = functools.partial(_deciding, name)
        after_import(name.partition(".")[0], functools.partial(patches.wrap, f"{name}.__init__", wrapper))


def lightning_package(name: str) -> str:
    return "pytorch_lightning" if name.startswith("pytorch_lightning") else "lightning.pytorch"


def _deciding(name: str, stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        for change in before_construction:
            change(name, self, kwargs)
        strategy: Any = kwargs.get("strategy")
        if isinstance(strategy, Undecided):
            _become(strategy, _strategy_class(name))
        stock(self, *args, **kwargs)

    return init


def _strategy_class(name: str) -> type:
    if name.endswith("Trainer"):
        return trainer_strategy(lightning_package(name))
    from .for_fabric import FabricStrategy  # lightning is optional

    return FabricStrategy


def _become(strategy: Any, cls: Any) -> None:
    """The script may still hold this very object."""
    strategy.__class__ = cls
    cls.__init__(strategy, strategy.options, **vars(strategy).pop("keywords"))
