"""Offloaded training equals training without offload. With no GPU, the device is a second set of host buffers."""

import copy
import errno
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from testbed import compare, models
from torch import nn

import autotp
from autotp import Offload, UsageError
from autotp.frontends.deepspeed.config import Config
from autotp.optim import cpu, hooks
from autotp.zero.offload import swap
from autotp.zero.offload.host import Host

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
OPTIMIZERS = [
    functools.partial(autotp.AdamW, lr=0.01, eps=1e-4, max_grad_norm=0.01),
    functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
]


def same_as_resident(folder, tp, stage, dtype, places, device="cpu"):
    start = models.LanguageModel(models.BmmBlock).to(device)
    start.blocks[0].q.requires_grad_(False)
    offload = Offload(*places, nvme_path=folder, sub_group_size=200, buffer_count=3)
    ours, resident = (
        autotp.shard(copy.deepcopy(start), tp, zero=stage, dtype=dtype, offload=each) for each in (offload, None)
    )
    assert all(p.is_cpu and swap.is_swapped(p) == (places[0] == "nvme") for p in compare.shards(ours.to(device)))
    topology = autotp.topology(ours)
    for make in OPTIMIZERS:
        optimizers = [make(model.parameters()) for model in (ours, resident)]
        for step in range(3):
            for _ in range(2):
                batch = [x.chunk(topology.dp)[topology.dp_rank].to(device) for x in models.tokens(rows=4)]
                losses = [compare.loss_of(model, batch) for model in (ours, resident)]
                assert losses[0] == losses[1]
                torch.autograd.backward(losses[0]), torch.autograd.backward(losses[1])
            for model, optimizer in zip((ours, resident), optimizers, strict=True):
                optimizer.step()
                optimizer.zero_grad(set_to_none=step != 1)
                if step == 1:
                    autotp.set_full_param(model.table, start.table)
            torch.testing.assert_close(ours.state_dict(), resident.state_dict(), rtol=0, atol=1e-6, check_device=False)
            shards = [map(autotp.get_local_param, model.parameters()) for model in (ours, resident)]
            if not all(a.equal(b.cpu()) for a, b in zip(*shards, strict=True)):
                with torch.no_grad():  # so that a last bit cannot grow into a bfloat16 step
                    torch._foreach_copy_(list(resident.parameters()), list(ours.parameters()))
        states = [optimizers[0].state.get(shard, {}) for shard in compare.shards(ours)]
        moments = [x for state in states for x in state.values() if x.ndim]
        assert moments and all(x.is_cpu and swap.is_swapped(x) == (places[0] == "nvme") for x in moments)


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_of_a_backward_that_raised_do_not_arrive_later(device):
    reference, rows = models.Mlp().to(device), torch.randn(3, 16, device=device)
    model, failing = autotp.shard(copy.deepcopy(reference), offload="cpu"), rows.clone().requires_grad_()
    failing.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(failing).sum().backward()
    for each in (model, reference):
        compare.step(each, (rows,))
    compare.assert_same_gradients(model, reference.cpu())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("stage", "dtype", "places"),
    [
        (0, None, ["cpu"]),
        (0, torch.bfloat16, ["nvme"]),
        (3, torch.bfloat16, ["cpu", "cpu"]),
        (3, None, ["nvme", "nvme"]),
    ],
)
def test_in_one_process(tmp_path, device, stage, dtype, places):
    same_as_resident(tmp_path, 1, stage, dtype, places, device)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("world", "tp", "stage", "dtype", "places"),
    [
        (2, 1, 1, None, ["nvme"]),
        (2, 1, 2, torch.bfloat16, ["cpu"]),
        (2, 1, 3, torch.bfloat16, ["cpu"]),
        pytest.param(2, 2, 3, torch.bfloat16, ["cpu", "nvme"], marks=pytest.mark.slow),
        pytest.param(4, 2, 3, torch.bfloat16, ["nvme", "cpu"], marks=pytest.mark.slow),
    ],
)
def test_on_a_mesh(ranks, tmp_path, world, tp, stage, dtype, places):
    ranks(world, same_as_resident, tmp_path, tp, stage, dtype, places)


def accumulated(forwards, zero):
    """Four backward calls and a clipped step, counted by the engine or by the user."""
    reference, _ = compare.build("llama")
    config = {
        "gradient_accumulation_steps": forwards,
        "gradient_clipping": 0.01,
        "zero_optimization": zero,
        "optimizer": {"type": "SGD", "params": {"lr": 5.0}},
    }
    engine = autotp.initialize(model=copy.deepcopy(reference), config=config, inductor=False)[0]
    rows = torch.randint(3, 256, (4, 2, 1, 9))
    for micro, ids in enumerate(rows[:, dist.get_rank()]):
        engine.backward(engine(ids, labels=ids).loss * forwards / 4)
        if forwards == 4 or micro == 3:
            engine.step()
    compare.step(reference, {"input_ids": rows.view(8, 9), "labels": rows.view(8, 9)})
    compare.assert_close(
        torch.tensor(engine.get_global_grad_norm()), nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    )
    torch.optim.SGD(reference.parameters(), lr=5.0).step()
    compare.assert_same_weights(engine.module, reference)


@pytest.mark.parametrize(
    ("forwards", "zero"),
    [(1, {"stage": 2}), (1, {"stage": 2, "cpu_offload": True}), (4, {"stage": 1, "cpu_offload": True})],
)
def test_accumulation_matches_one_large_batch(ranks, forwards, zero):
    ranks(2, accumulated, forwards, zero)


def test_config_blocks_become_settings():
    blocks = {
        "stage": 3,
        "sub_group_size": 1e5,
        "offload_optimizer": {"device": "NVMe", "nvme_path": "swap", "buffer_count": 2, "pin_memory": False},
        "offload_param": {"device": "cpu"},
    }
    assert Config({"zero_optimization": blocks}).offload == Offload("nvme", "cpu", "swap", False, 100_000, 2)
    assert Config({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "none"}}}).offload is None


@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.integers(1, 17), st.integers(1, 4))
def test_streaming_reads_and_writes_each_element_once(tmp_path_factory, sizes, run, buffers):
    offload = Offload("nvme", nvme_path=tmp_path_factory.getbasetemp(), sub_group_size=run, buffer_count=buffers)
    host = Host(offload, torch.device("cpu"), [17], [])  # it expects too little, so the swap has to grow
    values = [torch.arange(float(size)) for size in sizes] + [torch.arange(2000.0)] * (run == 17)
    groups = [[host.copy(host.zeros(x.shape, x.dtype, "nvme"), x), None, x] for x in values]
    for _, _, (stored, _, plain) in host.buckets(groups, written=[0]):
        assert not swap.is_swapped(stored) and len(stored) <= run
        stored += plain
    assert all(stored.equal(2 * plain) for stored, _, plain in groups)


def resident_bytes(with_files):
    """The system may drop pages of files at any time, such as those of torch's code."""
    with open("/proc/self/statm") as file:
        _, resident, of_files, *_ = map(int, file.read().split())
    return (resident - (0 if with_files else of_files)) * os.sysconf("SC_PAGESIZE")


def memory(folder, places, layers):
    """The most that layers of 1M parameters each add to a process, in each of several steps."""
    compare.trim_heap()
    before = resident_bytes("nvme" in places)
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(layers)))
    offload = Offload(*places, nvme_path=folder, sub_group_size=2**18, buffer_count=4)
    model = autotp.shard(model, zero=3, dtype=torch.bfloat16, offload=offload)
    optimizer, peaks = autotp.AdamW(model.parameters(), max_grad_norm=1.0), []

    def sample(*_):
        compare.trim_heap()
        peaks[-1] = max(peaks[-1], resident_bytes("nvme" in places) - before)

    for _ in range(3):
        peaks.append(0)
        model(torch.ones(2, 1024)).sum().backward()
        sample()
        with mock.patch.object(hooks, "unmap_pages", sample):
            optimizer.step()
        sample()
        optimizer.zero_grad()
    return peaks


@pytest.mark.parametrize("layers", [5, pytest.param(48, marks=pytest.mark.slow)])
def test_nvme_stays_within_its_buffers(ranks, tmp_path, layers):
    ranks(1, memory, tmp_path, ["cpu"], layers)  # the first run also loads code
    [on_disk] = ranks(1, memory, tmp_path, ["nvme", "nvme"], layers)
    [in_memory] = ranks(1, memory, tmp_path, ["cpu", "cpu"], layers)
    budget, blocks = 20 * 4 * 2**18, 4 * 4 * 2**20
    assert max(on_disk) < budget + blocks and min(in_memory) > 16 * layers * 2**20


def without_a_disk(folder):
    with pytest.raises(UsageError, match="missing: No such file"):
        autotp.shard(models.Mlp(), 2, offload=Offload("nvme", nvme_path=folder / ("missing" * dist.get_rank())))
    full = mock.patch.object(os, "posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(UsageError, match=r"cannot reserve [\d,]+ bytes .* No space left"):
        autotp.shard(models.Mlp(), 2, offload=Offload("nvme", nvme_path=folder))


def test_a_missing_or_full_disk_is_an_error_on_every_rank(ranks, tmp_path):
    ranks(2, without_a_disk, tmp_path)


@pytest.mark.parametrize(
    ("offload", "message"), [("gpu", "cpu"), ("nvme", "nvme_path"), (Offload(parameters="cpu"), "stage 3")]
)
def test_wrong_settings_are_refused(offload, message):
    with pytest.raises(UsageError, match=message):
        autotp.shard(models.Mlp(), offload=offload)


def threads_of_an_update(cores, chosen):
    environment = {} if chosen is None else {"AUTOTP_CPU_THREADS": chosen}
    affinity = mock.patch.object(os, "sched_getaffinity", lambda _: cores[dist.get_rank()])
    with affinity, mock.patch.dict(os.environ, environment):
        model = autotp.shard(models.Mlp(), zero=2, offload="cpu")
    model(torch.ones(2, 16)).sum().backward()
    with mock.patch.object(cpu, "_run", wraps=cpu._run) as run:
        autotp.AdamW(model.parameters(), max_grad_norm=1.0).step()
    assert torch.get_num_threads() == 1
    return {call.args[1] for call in run.call_args_list}


@pytest.mark.parametrize(
    ("cores", "chosen", "expected"),
    [([range(8), range(8)], None, [4, 4]), ([range(3), range(3, 8)], None, [3, 5]), ([[0], [0]], "6", [6, 6])],
)
def test_the_update_takes_its_share_of_the_cores(ranks, cores, chosen, expected):
    assert ranks(2, threads_of_an_update, cores, chosen) == [{each} for each in expected]


def test_a_wrong_thread_count_is_refused():
    with mock.patch.dict(os.environ, AUTOTP_CPU_THREADS="all"), pytest.raises(UsageError, match="AUTOTP_CPU_THREADS"):
        autotp.shard(models.Mlp(), offload="cpu")
