"""When each rank of a pipeline computes, sends and receives.

The order of each rank's work is torch's. It is played through with nominal costs, and the messages are ordered by the
times that come out. All ranks keep to that one order, and a rank receives a message before it begins any later work.
So no send waits for a rank that waits for the sender, even where messages have no tags, share one stream, and hold up
a ``torch.cuda.synchronize()``.
"""

from __future__ import annotations

import functools
from collections import Counter, deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from autotp.passes.torch_internals import orders_of_schedule

FORWARD, BACKWARD, WEIGHTS = "forward", "backward", "weights"  # with the last, backward leaves out weights' gradients


class StageJob(NamedTuple):
    """One stage's work on one micro-batch."""

    kind: str
    stage: int
    batch: int

    def source(self, stages: int) -> StageJob | None:
        """The job that must end first, besides the earlier ones of the same rank."""
        if self.kind == WEIGHTS or (self.kind == BACKWARD and self.stage == stages - 1):
            return None
        stage = self.stage + (1 if self.kind == BACKWARD else -1)
        return self._replace(stage=stage) if stage >= 0 else None


class Instruction(NamedTuple):
    verb: Literal["compute", "send", "receive"]
    job: StageJob  # of a message, the job that makes it
    peer: int = -1


class Schedule(NamedTuple):
    name: str
    ranks: int
    stages: int
    batches: int
    has_backward: bool = True

    @property
    def defers_weights(self) -> bool:
        return self.name == "zero-bubble"

    def orders(self) -> list[list[StageJob]]:
        """torch has orders for some numbers of micro-batches only. One for more is right without the last ones."""
        enough = self.batches
        while enough % max(enough // self.ranks, 1) or (self.name == "1f1b" and enough < self.ranks):
            enough += 1
        orders = []
        for order in orders_of_schedule(self.name, self.ranks, self.stages, enough):
            counts: Counter[tuple[str, int]] = Counter()
            jobs = []
            for kind, stage in order:
                if counts[kind, stage] < self.batches and (self.has_backward or kind == FORWARD):
                    jobs.append(StageJob(kind, stage, counts[kind, stage]))
                counts[kind, stage] += 1
            orders.append(jobs)
        return orders

    def nominal_cost(self, job: StageJob) -> float:
        return 2 if job.kind == BACKWARD and not self.defers_weights else 1

    def times(self, cost: Callable[[StageJob], float]) -> dict[StageJob, tuple[float, float]]:
        """When each job begins and ends, if messages take no time."""
        times: dict[StageJob, tuple[float, float]] = {}
        queues, clocks = list(map(deque, self.orders())), [0.0] * self.ranks
        while any(queues):
            finished = len(times)
            for rank, queue in enumerate(queues):
                while queue and ((source := queue[0].source(self.stages)) is None or source in times):
                    job = queue.popleft()
                    begin = max(clocks[rank], times[source][1] if source else 0)
                    clocks[rank] = begin + cost(job)
                    times[job] = begin, clocks[rank]
            if len(times) == finished:
                raise RuntimeError(f"torch's order for {self} cannot be followed")
        return times

    def idle_share(self, cost: Callable[[StageJob], float]) -> float:
        """Of all ranks' time, from the first job to the last."""
        times = self.times(cost).values()
        return 1 - sum(end - begin for begin, end in times) / (self.ranks * max(end for _, end in times))


@functools.lru_cache(maxsize=64)
def program_of(schedule: Schedule, rank: int) -> list[Instruction]:
    times = schedule.times(schedule.nominal_cost)
    timed: list[tuple[tuple[float, int], Instruction]] = []
    for job, (begin, _) in times.items():
        own, source = job.stage % schedule.ranks, job.source(schedule.stages)
        if own == rank:
            timed.append(((begin, schedule.ranks), Instruction("compute", job)))
        if source and rank in (own, sender := source.stage % schedule.ranks):
            message = Instruction("receive", source, sender) if own == rank else Instruction("send", source, own)
            timed.append(((times[source][1], sender), message))
    return [instruction for _, instruction in sorted(timed)]
