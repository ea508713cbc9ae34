from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotp.core.options import SCHEDULES
from autotp.planner.schedules import BACKWARD, FORWARD, Schedule, program_of
from autotp.sharding.cutting import balanced_starts


@given(st.sampled_from(SCHEDULES), st.integers(2, 5), st.integers(1, 3), st.integers(1, 13), st.booleans())
def test_every_program_ends_even_if_each_send_waits_for_its_receive(name, ranks, stages_a_rank, batches, has_backward):
    stages = ranks * (1 if name == "1f1b" else stages_a_rank)
    schedule = Schedule(name, ranks, stages, batches, has_backward)
    programs, done = [deque(program_of(schedule, rank)) for rank in range(ranks)], []
    while any(programs):
        before = sum(map(len, programs))
        for rank, program in enumerate(programs):
            verb, job, peer = program[0] if program else (None, None, None)
            if verb == "compute":
                assert job.source(stages) is None or ("sent", job.source(stages)) in done
                done.append(program.popleft().job)
            elif verb == "send" and programs[peer] and programs[peer][0] == ("receive", job, rank):
                assert job in done
                done.append(("sent", program.popleft().job))
                programs[peer].popleft()
        assert sum(map(len, programs)) < before
    for kind in (FORWARD, BACKWARD)[: 1 + has_backward]:
        assert all((kind, stage, batch) in done for stage in range(stages) for batch in range(batches))


@pytest.mark.parametrize(
    ("name", "stages", "idle"), [("1f1b", 4, 0.158), ("interleaved", 8, 0.086), ("zero-bubble", 8, 0.03)]
)
def test_the_idle_share_at_equal_costs(name, stages, idle):
    schedule = Schedule(name, 4, stages, 16)
    assert schedule.idle_share(schedule.nominal_cost) == pytest.approx(idle, abs=0.002)


def test_a_heavy_head_takes_the_place_of_blocks():
    assert balanced_starts([0, *[1] * 9, 3], range(1, 10), 3) == [5, 9]
