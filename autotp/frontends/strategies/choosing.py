"""``Trainer`` and ``Fabric`` each want a strategy of their own class, and the script makes it before either."""

from __future__ import annotations

import sys
from typing import Any

from lightning import fabric, pytorch

from autotp.core.options import Options

from .for_fabric import FabricStrategy
from .for_trainer import trainer_strategy

_CLASS_BY_PACKAGE = {"lightning.fabric.": FabricStrategy, "lightning.pytorch.": trainer_strategy("lightning.pytorch")}


@fabric.strategies.Strategy.register
@pytorch.strategies.Strategy.register
class Undecided:
    """It passes for both, and becomes the class of the package that first looks at it."""

    def __init__(self, options: Options, keywords: dict[str, Any]) -> None:
        self._arguments = options, keywords

    def __getattr__(self, name: str) -> Any:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        for package, cls in _CLASS_BY_PACKAGE.items():
            if caller.startswith(package):
                options, keywords = vars(self).pop("_arguments")
                self.__class__ = cls
                cls.__init__(self, options, **keywords)  # type: ignore[misc]
                return getattr(self, name)
        raise AttributeError(f"the strategy has no {name} before it is given to lightning's Trainer or Fabric")
