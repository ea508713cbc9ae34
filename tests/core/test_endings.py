"""How a script's ranks end, each in an interpreter of its own. On a GPU they use NCCL, and may share the GPU."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

SCRIPT = Path(__file__).with_name("faulty_job.py")


class End(NamedTuple):
    rank: int
    status: int
    output: str


def run(fault, folder):
    """The ends of two ranks, in their order. No launcher stops one rank when the other fails."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    running, ends, deadline = {}, [], time.monotonic() + 120
    for rank in range(2):
        with (folder / str(rank)).open("w") as log:
            environment = os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"}
            running[rank] = subprocess.Popen([sys.executable, SCRIPT, fault], env=environment, stderr=log)
    while running and time.monotonic() < deadline:
        time.sleep(0.02)
        for rank in [rank for rank, process in running.items() if process.poll() is not None]:
            ends.append(End(rank, running.pop(rank).returncode, (folder / str(rank)).read_text()))
    for process in running.values():
        process.kill()
    assert not running, {rank: (folder / str(rank)).read_text() for rank in range(2)}
    return ends


def assert_rank_1_is_blamed(fault, folder):
    first, second = run(fault, folder)
    assert first.rank == 1 and first.status and second.status, (first, second)
    assert fault == "exits" or "Traceback" in first.output.partition("KeyError: 'the cause'")[0], first.output
    assert any(words in second.output for words in ("rank 1 failed", "rank 1 has ended", "by peer")), second.output


@pytest.mark.parametrize(
    "fault",
    [
        "raises",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("raises_beside_a_thread", "raises_and_closes")),
    ],
)
def test_a_rank_that_fails_ends_first(tmp_path, fault):
    assert_rank_1_is_blamed(fault, tmp_path)


@pytest.mark.gpu(rehearses=True)
@pytest.mark.parametrize("fault", ["raises", "raises_and_closes", "exits"])
def test_a_rank_that_fails_ends_first_on_nccl(tmp_path, fault):
    assert_rank_1_is_blamed(fault, tmp_path)


@pytest.mark.gpu(rehearses=True)
@pytest.mark.parametrize("fault", ["mismatches", "connects_alone"])
def test_a_hang_on_nccl_is_named(tmp_path, fault):
    for end in run(fault, tmp_path):
        assert end.status == 1, end.output
        assert all(words in end.output for words in ("all ranks have waited", "1 waits", "all_reduce")), end.output


@pytest.mark.gpu
@pytest.mark.parametrize("script", ["is_far_behind", "binds_a_device"])
def test_a_healthy_job_on_nccl_ends_well(tmp_path, script):
    for end in run(script, tmp_path):
        assert end.status == 0 and "autotp: error" not in end.output, end.output


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_rank_that_exits_ends_the_job_with_its_status(tmp_path, where):
    begun = time.monotonic()
    first, second = run("exits_unseen", tmp_path)
    assert (first.rank, first.status) == (1, 3) and second.status, (first, second)
    assert time.monotonic() - begun < 60


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_rank_that_has_ended_still_answers(tmp_path, where):
    ends = run("saves_after_the_others_have_ended", tmp_path)
    assert [end.status for end in ends] == [0, 0] and not any("Traceback" in end.output for end in ends), ends
