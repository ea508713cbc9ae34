"""The strategy that ``autotp run`` puts in the place of a program's own."""

from __future__ import annotations

import importlib
from typing import Any

from autotp.core.errors import UsageError
from autotp.core.options import Options

from .choosing import Undecided, lightning_package
from .grouped import Grouped

_SHARDING = ("deepspeed", "fsdp", "modelparallel")


def for_launched_ranks(kind: str, options: Options, given: Any) -> Any:
    """``kind`` is the class that takes it, with its package. ``None`` if the program's strategy is already autotp's."""
    name = given if isinstance(given, str) else type(given).__name__
    if isinstance(given, (Grouped, Undecided)):
        return None
    if name.lower().startswith(_SHARDING):
        raise UsageError(f"autotp shards the model itself, so leave the strategy {name} out")
    ranks = importlib.import_module(f"{lightning_package(kind)}.plugins.environments").TorchElasticEnvironment()
    return Undecided(options, {"cluster_environment": ranks})
