"""Under ep, whether the ranks of a tp group each take a part of every expert's width, or whole experts.

With whole experts a rank receives only the tokens that chose one of its own, so less travels. With width, the ranks of
a tp group have the same work however uneven the choices are. Without ep no token travels, and width is always cheaper.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from autotp.passes.placement import Placement, deal, place
from autotp.planner.experts import Experts
from autotp.planner.plans import Plan

from .terms import DEVICES_A_HOST, FLOPS, LINK, NETWORK

_UNEVENNESS = 0.5  # the standard deviation of an expert's number of tokens, as a share of their mean


class Routing(NamedTuple):
    """What a model's experts do for one token."""

    counts: tuple[int, ...]  # of the experts in each kind of stack
    choices: float
    row_bytes: float
    flops: float  # in forward and backward, for all its choices


def arrivals(choices: float, ep: int, parts: int) -> float:
    """The rows that a rank receives for each token that it has. A token goes once to each rank that it chose."""
    return ep * (1 - (1 - 1 / (ep * parts)) ** choices)


def busiest(experts: int, ranks: int, layers: int = 1) -> float:
    """The rows that the busiest of these ranks can expect in so many layers, as a multiple of the mean."""
    return 1 + _UNEVENNESS * math.sqrt(2 * math.log(ranks) * ranks / (experts * layers))


def can_deal(count: int, tp: int, ep: int) -> bool:
    return tp > 1 and ep > 1 and count % tp == 0 and count >= tp * ep


def dealt(count: int, tp: int) -> Placement:
    """Whole experts, equally many for each rank of a tp group."""
    return place(deal(count, tp), 0)


def tp_parts(routing: Routing | None, tp: int, ep: int) -> int:
    """Into how many sets of whole experts tp divides a stack: 1 if it cuts by width.

    It takes the nominal cluster, so that ``compile`` chooses what ``autotp plan`` has predicted.
    """
    if routing is None or not all(can_deal(count, tp, ep) for count in routing.counts):
        return 1
    return min((1, tp), key=lambda parts: _seconds_a_token(routing, tp, ep, parts))


def _seconds_a_token(routing: Routing, tp: int, ep: int, parts: int) -> float:
    arriving = arrivals(routing.choices, ep, parts) * routing.row_bytes
    exchanges = 4 * arriving * (ep - 1) / ep / (LINK if tp * ep <= DEVICES_A_HOST else NETWORK)
    summed = arriving if parts == 1 else routing.row_bytes  # widths are added up before the rows go back
    all_reduces = 2 * summed * 2 * (tp - 1) / tp / LINK
    return exchanges + all_reduces + busiest(min(routing.counts), ep * parts) * routing.flops / tp / FLOPS


def with_whole_experts(plan: Plan, weights: Mapping[str, Experts]) -> Plan:
    """The plan with these weights dealt by expert. Under ep, that takes as many all-reduces as width does."""
    entries = dict(plan)
    for name, experts in weights.items():
        placement, dims = dealt(experts.count, plan.tp), {**plan[name].dims, "expert": 0}
        entries[name] = dataclasses.replace(plan[name], style="expert", placement=placement, reason="", dims=dims)
    return Plan(plan.model, plan.tp, entries, lambda edited: plan.collectives if dict(edited) == entries else None)
