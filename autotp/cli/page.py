"""The page that ``autotp plan --html`` writes."""

from __future__ import annotations

import math
from importlib import resources
from typing import Any

import jinja2

from autotp.planner.costs import traffic
from autotp.planner.costs.choosing import Candidate
from autotp.planner.costs.pricing import BATCH, LENGTH, TP
from autotp.planner.costs.step_sizes import StepSizes
from autotp.planner.plans import Plan

_DRAWN = 64  # spans of a rank in one weight
Station = tuple[float, dict[str, Any]]  # something to draw, after its place in the order of forward


def render(
    estimate: StepSizes,
    plan: Plan,
    request: Any,
    caption: str,
    candidates: list[Candidate],
    rows: list[dict[str, str]],
    conclusion: list[str],
) -> str:
    """``rows`` are those of the printed table, and ``conclusion`` the lines below it."""
    job, capacity = request.job, request.cluster.memory
    length = job.length // candidates[0].setting.cp
    template = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    block = max(estimate.step.trace.blocks, key=lambda each: len(each.twins), default=None)
    stations = _weight_stations(estimate, plan, block) + _collective_stations(estimate, block, job.rows, length)
    return jinja2.Template(template, autoescape=True).render(
        plan=plan,
        block=block,
        stations=[station for _, station in sorted(stations, key=lambda each: each[0])],
        caption=caption,
        rows=list(zip(rows, (each.cost for each in candidates), strict=True)),
        conclusion=conclusion,
        capacity=capacity,
        scale=max(capacity, *(each.cost.memory for each in candidates)),
    )


def _weight_stations(estimate: StepSizes, plan: Plan, block: Any) -> list[Station]:
    step, stations = estimate.step, []
    prefix = f"{block.name}." if block else ""
    for node, name in step.weights.items():
        uses = [user.meta["seq_nr"] for user in node.users if user in step.forward]
        if uses and name.startswith(prefix):
            stations.append((min(uses), _weight(name.removeprefix(prefix), plan[name])))
    return stations


def _collective_stations(estimate: StepSizes, block: Any, batch: int, length: int) -> list[Station]:
    """A collective of forward is drawn just after its op, and one of backward just before."""
    step, stations = estimate.step, []
    for node, route, sent in traffic.over_tp(estimate):
        if step.trace.block_of(node) is block:
            size = int(sent.subs({BATCH: batch, LENGTH: length, TP: estimate.tp}))
            forward = node in step.forward
            place = node.meta["seq_nr"] + (0.5 if forward else -1.5)
            stations.append((place, {"route": route.replace("_", "-"), "forward": forward, "size": size}))
    return stations


def _weight(name: str, entry: Any) -> dict[str, Any]:
    """Each rank's spans, in percent of the dimension that is cut."""
    length = 1 if entry.dim is None else entry.shape[entry.dim]
    parts = []
    for rank, piece in enumerate(entry.pieces or ()):
        parts += [(rank, 100 * start / length, 100 * (stop - start) / length) for start, stop in piece[:_DRAWN]]
    held = math.prod(entry.placement.local_shape(entry.shape, 0)) / max(math.prod(entry.shape), 1)
    return {"name": name, "entry": entry, "parts": parts, "held": held}
