"""The page that ``autotp plan --html`` writes."""

from __future__ import annotations

import math
from importlib import resources
from typing import Any

import jinja2

from autotp.planner.choosing import Setting
from autotp.planner.costs import BATCH, LENGTH, TP, Estimate

_DRAWN = 64  # spans of a rank in one weight
Station = tuple[float, dict[str, Any]]  # something to draw, after its place in the order of forward


def render(estimate: Estimate, cluster: Any, caption: str, settings: list[Setting]) -> str:
    template = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    block = max(estimate.step.trace.blocks, key=lambda each: len(each.twins), default=None)
    stations = _weight_stations(estimate, block) + _collective_stations(estimate, block, cluster)
    return jinja2.Template(template, autoescape=True).render(
        plan=estimate.plan,
        block=block,
        stations=[station for _, station in sorted(stations, key=lambda each: each[0])],
        caption=caption,
        settings=settings,
        capacity=cluster.capacity,
        scale=max(cluster.capacity, *(each.cost.memory for each in settings)),
    )


def _weight_stations(estimate: Estimate, block: Any) -> list[Station]:
    step, stations = estimate.step, []
    prefix = f"{block.name}." if block else ""
    for node, name in step.weights.items():
        uses = [user.meta["seq_nr"] for user in node.users if user in step.forward]
        if uses and name.startswith(prefix):
            stations.append((min(uses), _weight(name.removeprefix(prefix), estimate.plan[name])))
    return stations


def _collective_stations(estimate: Estimate, block: Any, cluster: Any) -> list[Station]:
    """A collective of forward is drawn just after its op, and one of backward just before."""
    step, stations = estimate.step, []
    for node, route, sent in estimate.transfers():
        if step.trace.block_of(node) is block:
            size = int(sent.subs({BATCH: cluster.batch, LENGTH: cluster.length, TP: estimate.tp}))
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
