"""The orders of work of torch's pipeline schedules.

Only the orders are taken. torch's own stages fix their shapes at the first step, and exchange them as pickles.
"""

from __future__ import annotations

import importlib
import types
from typing import Any

from .versions import private_parts_of

_CLASSES = {
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "zero-bubble": "ScheduleInterleavedZeroBubble",
}
_KINDS = {"FORWARD": "forward", "FULL_BACKWARD": "backward", "BACKWARD_INPUT": "backward", "BACKWARD_WEIGHT": "weights"}


def orders_of_schedule(name: str, ranks: int, stages: int, micro_batches: int) -> list[list[tuple[str, int]]]:
    """For each rank, the kind and the stage of each piece of its work. A stage takes the micro-batches in turn."""
    with private_parts_of("torch"):
        cls = getattr(importlib.import_module("torch.distributed.pipelining"), _CLASSES[name])  # it is slow to import
        facts = {"num_stages": stages, "group_size": ranks, "group_rank": 0, "submod": None}
        own: Any = [types.SimpleNamespace(stage_index=index, **facts) for index in range(0, stages, ranks)]
        orders = cls(own[0] if name == "1f1b" else own, micro_batches).pipeline_order
        named = [[(x.computation_type.name, x.stage_index) for x in orders[rank] if x] for rank in range(ranks)]
    return [[(_KINDS[kind], stage) for kind, stage in order if kind in _KINDS] for order in named]
