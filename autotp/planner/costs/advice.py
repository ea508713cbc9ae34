"""When nothing fits: what is too large, and the least of each change that would make it fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from .choosing import Candidate, Workload, candidates
from .cluster import HEADROOM, Cluster
from .pricing import Costs
from .terms import Cost

KINDS = ("weights", "gradients", "moments", "activations", "workspace")
_MOST_DEVICES = 4096


def largest_kind(cost: Cost) -> str:
    return max(KINDS, key=lambda kind: getattr(cost, kind))


def changes(
    costs: Costs, cluster: Cluster, job: Workload, smallest: Candidate, with_lora: Callable[[], Costs | None]
) -> list[str]:
    """Each is enough by itself, and is given as a flag of ``autotp plan``."""

    def fits(costs: Costs, cluster: Cluster, job: Workload) -> bool:
        return any(cluster.fits(each.cost) for each in candidates(costs, cluster, job))

    def first(flag: str, values: Iterable[int], works: Callable[[int], bool]) -> list[str]:
        value = next(filter(works, values), None)
        return [] if value is None else [f"{flag} {value}"]

    def halves(number: int) -> list[int]:
        return [number >> shift for shift in range(1, number.bit_length())]

    more = [cluster.devices << shift for shift in range(1, (_MOST_DEVICES // cluster.devices).bit_length())]
    found = first("--devices", more, lambda count: fits(costs, replace(cluster, devices=count), job))
    if fits(costs, cluster, replace(job, rows=1, length=1)):  # or else the state alone is too large
        found += first("--batch-size", halves(job.rows), lambda rows: fits(costs, cluster, replace(job, rows=rows)))
        found += first("--seq", halves(job.length), lambda length: fits(costs, cluster, replace(job, length=length)))
    if job.fixed and fits(costs, cluster, replace(job, fixed={})):
        found.append("leaving out " + " and ".join(f"--{name}" for name in job.fixed))
    if (adapted := with_lora()) and fits(adapted, cluster, job):
        found.append("--lora 16")
    return [*found, f"--memory {math.ceil(smallest.cost.memory / HEADROOM / 1e9)}GB"]
