"""Ranks that disagree, die or go on alone end the job, with the cause."""

import copy
import datetime
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from marks import slow
from testbed import compare, models
from testbed.ranks import processes
from torch import nn

import autotp
from autotp.cli import launch
from autotp.core.batch_check import Batch
from autotp.core.ranks.board import Board, Note
from autotp.core.ranks.restarts import fresh_store
from autotp.core.ranks.waits import Waits
from autotp.passes.torch_internals import unfinished_collectives


def different_batches():
    reference, batch = compare.build("llama")
    model, ids = autotp.shard(copy.deepcopy(reference), 2), batch["input_ids"]
    swapped = ids.clone()
    swapped[0, :2] = ids[0, :2].flip(0)
    for wrong, message in ((swapped, "checksum"), (ids[:, :5], r"\(2, 5\)"), (ids.flip(0), "checksum")):
        with pytest.raises(autotp.UsageError, match=f"different batches: input_ids is .* and .*{message}.* on rank 1"):
            model(input_ids=wrong if dist.get_rank() else ids)
        compare.assert_same_step(model, reference, batch)


def test_different_batches_are_caught_at_any_step(ranks):
    ranks(2, different_batches)


@given(st.sampled_from([1, 7, 2**15, 2**16 + 3]), st.sampled_from([torch.bool, torch.bfloat16, torch.long]), st.data())
def test_the_checksum_follows_values_alone(size, dtype, data):
    x = (torch.arange(2 * size) % 3).view(size, 2).to(dtype)
    changed, index = x.clone(), data.draw(st.integers(0, size - 1))
    changed[index, 0] = x[index, 0] == 0
    same, strided, other = (Batch.of((each,), {}).description for each in (x, x.T.contiguous().T, changed))
    assert same == strided != other


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.extra = nn.ModuleList([models.Mlp(), models.Mlp()]), models.Mlp()

    def forward(self, x, branch):
        x = self.blocks[0](x)
        return self.blocks[1](self.extra(x) if branch else x)


def one_rank_branches(stage):
    reference, x = Optional(), torch.randn(3, 16)
    model = autotp.shard(copy.deepcopy(reference), zero=stage)
    if stage == 3:
        with pytest.raises(autotp.UsageError, match=r"next module is extra on rank 0 and blocks\.1 on rank 1"):
            model(x, dist.get_rank() == 0)
    model(x, dist.get_rank() == 0 or stage == 3).square().sum().backward()
    sum(reference(x, branch).square().sum() / 2 for branch in (True, stage == 3)).backward()
    compare.assert_same_gradients(model, reference)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_branch_on_one_dp_rank(ranks, stage):
    ranks(2, one_rank_branches, stage)


class Job:
    def __init__(self, fault, folder):
        self.fault, self.folder = fault, folder

    def validate(self):
        pass

    def run(self, device):
        (self.folder / f"pid-{os.getpid()}").touch()
        model, x = autotp.shard(models.Mlp(), 2), torch.ones(3, 16)
        if dist.get_rank() == 1:
            self.fault(model, x)
        dist.barrier()
        model(x).sum().backward()
        return 0


class PipelineJob(Job):
    def run(self, device):
        (self.folder / f"pid-{os.getpid()}").touch()
        model, x = autotp.shard(nn.Sequential(models.Mlp(), models.Mlp()), pp=2), torch.ones(3, 16)
        model(x).sum().backward()
        if dist.get_rank() == 1:
            model[1].register_forward_pre_hook(lambda *_: self.fault(model, x))
        model(x).sum().backward()
        return 0


def raises(model, x):
    raise KeyError("the cause")


def exhausts(model, x):
    torch.empty(2**60)


def is_killed(model, x):
    os.kill(os.getpid(), signal.SIGKILL)


def goes_on_alone(model, x):
    model(x)


def spin(is_done=lambda: False):
    while not is_done():
        torch.ones(64, 64).square().sum()


def goes_on_alone_beside_a_busy_thread(model, x):
    threading.Thread(target=spin, daemon=True).start()
    model(x)


def goes_on_alone_in_a_thread(model, x):
    ThreadPoolExecutor().submit(model, x).result()


def receives_alone(model, x):
    dist.recv(x, 0)


def makes_a_group_alone(model, x):
    dist.new_group()


def is_slow(model, x):
    time.sleep(5)


def is_stopped(model, x):
    time.sleep(1)  # so that it has had a pulse
    os.kill(os.getpid(), signal.SIGSTOP)


def supervise(job):
    with (job.folder / "stderr").open("w") as sys.stderr, mock.patch.dict(os.environ, AUTOTP_TIMEOUT="1"):
        try:
            launch.run(job, 2, None, 1)
        except SystemExit as end:
            print(end.code, file=sys.stderr)
            os._exit(sys.stderr.flush() or 1)


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        (raises, ["KeyError: 'the cause'", "rank 1 failed"]),
        (exhausts, ["allocate memory", "rank 1 failed"]),
        (is_killed, ["rank 1 was killed by SIGKILL"]),
        (goes_on_alone, ["rank 0 waits at", "`dist.barrier()`", "rank 1 waits at", "`model(x)`", "gloo:all_gather"]),
        (goes_on_alone_beside_a_busy_thread, ["rank 0 waits at", "rank 1 waits at", "`model(x)`"]),
        slow(goes_on_alone_in_a_thread, ["rank 0 waits at", "rank 1 waits at", "gloo:all_gather"]),
        (receives_alone, ["rank 0 waits at", "`dist.recv(x, 0)`", "a transfer"]),
        slow(makes_a_group_alone, ["rank 0 waits at", "`dist.new_group()`"]),
        (is_stopped, ["rank 1 gave no sign of life", "rank 0 waits at", "gloo:barrier"]),
        (is_slow, []),
    ],
)
def test_a_fault_ends_the_job_with_its_cause(tmp_path, fault, messages):
    assert_ends(Job(fault, tmp_path), messages)


@pytest.mark.parametrize(
    ("fault", "message"),
    [slow(raises, "rank 1 failed"), slow(is_killed, "rank 1 was killed"), (is_stopped, "rank 1 gave no sign of life")],
)
def test_a_stage_that_is_lost_within_a_call_is_named(tmp_path, fault, message):
    assert_ends(PipelineJob(fault, tmp_path), [message])


def assert_ends(job, messages):
    process = processes.Process(target=supervise, args=(job,))
    process.start()
    process.join(60)
    process.kill()
    text = (job.folder / "stderr").read_text()
    first = text.partition("closed by peer")[0]
    assert process.exitcode == bool(messages) and all(each in first for each in messages), text
    assert [os.path.exists(f"/proc/{path.name[4:]}") for path in job.folder.glob("pid-*")] == [False, False]


def slow_before(call, folder):
    """Rank 0 writes, or compiles, for several times as long as ranks are given to meet."""
    model = autotp.shard(models.Mlp(), 2)
    with mock.patch.dict(os.environ, AUTOTP_TIMEOUT="0.2"):
        end = time.monotonic() + 4 * (dist.get_rank() == 0)
        while time.monotonic() < end:
            time.sleep(0.1 if call == "save" else 0)
        if call == "save":
            autotp.save(folder, model)
        else:
            model(torch.ones(3, 16))


@pytest.mark.parametrize("call", ["save", "forward"])
def test_a_rank_that_works_is_waited_for(ranks, tmp_path, call):
    ranks(2, slow_before, call, tmp_path)


def with_timeout(store):
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=77), world_size=1, rank=0)
    axis = autotp.shard(models.Mlp())._autotp.context.mesh["dp"]
    os._exit(axis.group._get_backend(torch.device("cpu")).options._timeout.seconds)


def test_the_scripts_timeout_reaches_our_groups(tmp_path):
    process = processes.Process(target=with_timeout, args=(tmp_path / "store",))
    process.start()
    process.join(60)
    assert process.exitcode == 77


def compiles_with_a_collective_begun():
    """Rank 0 is idle and has a collective that is unfinished, but what it waits for is another process."""
    autotp.shard(models.Mlp(), 2)
    other = dist.new_group()
    with mock.patch.dict(os.environ, AUTOTP_TIMEOUT="0.2"):
        if dist.get_rank() == 0:
            begun = dist.barrier(other, async_op=True)
            subprocess.run(["sleep", "5"])
        dist.barrier()
        (begun if dist.get_rank() == 0 else dist.barrier(other, async_op=True)).wait()


def test_a_rank_that_waits_for_a_compiler_is_waited_for(ranks):
    ranks(2, compiles_with_a_collective_begun)


def saves_alone_beside_a_busy_thread(folder):
    model, stop = autotp.shard(models.Mlp(), 2), threading.Event()
    for _ in range(2000):  # a full recorder is dear to read
        dist.barrier()
    with mock.patch.dict(os.environ, AUTOTP_TIMEOUT="0.2"):
        if dist.get_rank() == 0:
            with pytest.raises(autotp.UsageError, match=r"(?s)only 1 of 2.*rank 1 waits at .*gloo:barrier"):
                autotp.save(folder, model)
        else:
            threading.Thread(target=spin, args=(stop.is_set,)).start()
        dist.barrier()
    stop.set()


def test_a_call_on_one_rank_is_named_however_busy_the_other_process_is(ranks, tmp_path):
    ranks(2, saves_alone_beside_a_busy_thread, tmp_path)


@pytest.fixture(params=["nccl", "nccl2"])
def nccl(request):
    """A stand-in for the records of either backend. Group 1 has two collectives to go, and group 2 many."""
    statuses = {
        group: {"last_enqueued_collective": begun, "last_completed_collective": "5"}
        for group, begun in (("1", "7"), ("2", "90"))
    }
    common = {"process_group": ["1", ""], "profiling_name": "nccl:all_reduce"}
    entries = [
        common | {"retired": False, "input_sizes": [[1]]},  # a part of a coalesced call
        common | {"retired": True, "input_sizes": [[2]]},
        common | {"retired": False, "input_sizes": [[8, 4]]},
    ]

    def dump(includeCollectives, onlyActive, backend="gloo"):
        """As torch's, it names its backend parameter here."""
        record = {"pg_status": statuses} | ({"entries": entries} if includeCollectives else {})
        return json.dumps(record if backend == request.param else {})

    with (
        mock.patch.object(
            torch._C._distributed_c10d, "_dump_nccl_trace_json", partial(dump, backend="nccl"), create=True
        ),
        mock.patch("autotp.passes.torch_internals.distributed._dump_fr_trace_json", dump),
    ):
        yield statuses, entries


@pytest.mark.parametrize(("begun", "ended"), [("0", "-1"), ("5", "500")], ids=["the first", "after many transfers"])
def test_a_collective_is_unfinished_whatever_its_number(nccl, begun, ended):
    statuses, _ = nccl
    statuses.clear()
    statuses["1"] = {"last_enqueued_collective": begun, "last_completed_collective": ended}
    waits = Waits(threading.get_ident())
    assert waits.sample() == 0 < waits.sample()


def test_both_ends_of_a_transfer_know_it_by_one_name(nccl):
    _, entries = nccl
    entries[:] = [entries[-1] | {"profiling_name": f"nccl:{name}"} for name in ("send 0->1", "recv 1<-0", "recv 0<-1")]
    sent, received, other = unfinished_collectives(on_gpu=True)
    assert sent == received != other and sent.ranks == 2


def test_a_gpu_waits_only_while_none_of_its_groups_advances(nccl):
    waits = Waits(threading.get_ident())
    assert waits.sample() == 0 < waits.sample()
    assert "nccl:all_reduce of [[8, 4]]" in waits.describe()
    for finished in range(6, 9):
        nccl[0]["2"]["last_completed_collective"] = str(finished)
        assert waits.sample() == 0


@pytest.mark.parametrize(
    ("collectives", "stands_still"),
    [
        ([{"a": 2}, {"a": 2}, {"b": 3}], False),
        ([{"a": 3}, {"a": 3}, {"b": 3}], True),
        ([{"a": 2, "b": 2}, {"c": 2}, {"b": 2}], False),
        ([{}, {"a": 2}, {"b": 2}], True),
    ],
)
def test_a_collective_that_has_all_its_ranks_is_slow_and_no_hang(collectives, stands_still):
    store = dist.HashStore()
    for rank, each in enumerate(collectives):
        Board(store, rank, 3).post(Note("waits", each))
    with mock.patch("autotp.core.ranks.board.TICK", 0):
        assert Board(store, 0, 3).standstill() == (["waits"] * 3 if stands_still else None)


def identities_of_a_begun_reduction():
    group, identities = dist.new_group(), []
    for first in range(2):  # each rank in turn is there before the other
        if dist.get_rank() == first:
            begun = dist.all_reduce(torch.ones(3), group=group, async_op=True)
            identities = [(each.identity, each.ranks) for each in unfinished_collectives(on_gpu=False)]
        dist.barrier()
        (begun if dist.get_rank() == first else dist.all_reduce(torch.ones(3), group=group, async_op=True)).wait()
        dist.barrier()
    return group.group_name, identities


def test_a_collective_is_known_by_its_group_number_and_sizes(ranks):
    for number, (group, identities) in enumerate(ranks(2, identities_of_a_begun_reduction), 1):
        assert (f"{group} {number} gloo:all_reduce of [[3]] ['Float']", 2) in identities


class Greedy(nn.Linear):
    def forward(self, x):
        return torch.empty(2**60)


def out_of_memory():
    autotp.runtime.out_of_memory._contexts.clear()  # the models of earlier tests
    with pytest.raises(RuntimeError) as caught:
        autotp.shard(Greedy(1024, 1024))(torch.ones(1))
    (note,) = caught.value.__notes__
    assert "of weights" in note and "zero=3 would free" in note and "autotp plan MODEL --devices 2" in note


def test_running_out_of_memory_says_what_would_help(ranks):
    ranks(2, out_of_memory)


def test_a_restart_gets_keys_of_its_own():
    store = dist.HashStore()
    for attempt, size in enumerate((3, 2, 3)):
        with ThreadPoolExecutor(size) as pool:
            fresh = list(pool.map(lambda rank, size=size: fresh_store(store, rank, size), range(size)))
        assert [each.add("arrived", 1) for each in fresh] == list(range(1, size + 1)), attempt
