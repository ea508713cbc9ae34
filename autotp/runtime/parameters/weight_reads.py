"""Where the attributes of one module find its weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from autotp.runtime.experts.modules import HeldExperts
from autotp.zero.lending import Slot


@dataclass(eq=False)
class WeightReads:
    """Each dict goes by the name of a parameter. Dynamo traces the reads, so they hold only what it can guard on."""

    shards: dict[str, Tensor] = field(default_factory=dict)
    placements: dict[str, str] = field(default_factory=dict)  # encoded, of those that tp splits
    slots: dict[str, Slot] = field(default_factory=dict)  # of those that ZeRO lends
    stand_ins: dict[str, Any] = field(default_factory=dict)  # what is given in a weight's place, also packed
    experts: HeldExperts | None = None  # those that the module is, or is a part of
    loading_hook: int | None = None  # the number of autotp's hook for ``load_state_dict``


def weight_reads_of(module: object) -> WeightReads | None:
    """``None`` if the module's attributes give its parameters themselves."""
    state = vars(module).get("_autotp")
    return state and state.weights
