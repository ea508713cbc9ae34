"""The strategy that ``autotp run`` puts in the place of a program's own."""

from __future__ import annotations

import importlib
from typing import Any

from autotp.core.errors import UsageError
from autotp.core.options import Options

from .for_trainer import trainer_strategy
from .grouped import Grouped

_SHARDING = ("deepspeed", "fsdp", "modelparallel")


def for_launched_ranks(kind: str, options: Options, given: Any) -> Any:
    """``kind`` is the class that takes it, with its package. ``None`` if the program's strategy is already autotp's."""
    name = given if isinstance(given, str) else type(given).__name__
    if isinstance(given, Grouped) or type(given).__module__.startswith("autotp."):
        return None
    if name.lower().startswith(_SHARDING):
        raise UsageError(f"autotp shards the model itself, so leave the strategy {name} out")
    if options.tp == "auto":
        raise UsageError('data may be prepared before the model, so tp cannot be "auto". autotp plan suggests one')
    package = "pytorch_lightning" if kind.startswith("pytorch_lightning") else "lightning.pytorch"
    ranks = importlib.import_module(f"{package}.plugins.environments").TorchElasticEnvironment()
    if kind.endswith("Trainer"):
        return trainer_strategy(package)(options, cluster_environment=ranks)
    from .for_fabric import FabricStrategy  # lightning is optional

    return FabricStrategy(options, cluster_environment=ranks)
