"""What a step asks of the host once it has settled, as one rank of torch's fake process group."""

import collections
import contextlib
import dataclasses
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from testbed import compare, models
from testbed.ranks import processes
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import autotp
from autotp.core import batch_check
from autotp.core.ranks import agreement
from autotp.core.readback import Readback
from autotp.optim import gpu
from autotp.passes import torch_internals
from autotp.zero import collectives
from autotp.zero.lockstep import Lockstep
from autotp.zero.loss_scale.scaled_paths import ScaledPathCheck

BLOCKS = 4
READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__")
# These read only what is in host memory on a GPU machine too: messages, generator states and the CPU kernels' tensors.
ON_HOST = ("zero/lockstep.py", "core/ranks/agreement.py", "runtime/context.py", "optim/cpu.py", "core/readback.py")


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(*(models.Mlp(width=64, hidden=128) for _ in range(layers))) for _ in range(BLOCKS)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.mean()


class WithLabelsAndBuffers(Stack):
    def __init__(self, layers):
        super().__init__(layers)
        self.norm = nn.BatchNorm1d(64)

    def forward(self, x):
        x = self.norm(x + super().forward(x))
        return nn.functional.cross_entropy(x, torch.arange(len(x), device=x.device))


@pytest.fixture(scope="module")
def alone():
    with ProcessPoolExecutor(1, processes) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


def settled_step(tp, dp, stage, dtype, fused, layers=1, kind=Stack, device="cpu", **options):
    """Forward, backward and the update as three functions, after two steps."""
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=tp * dp, store=FakeStore())
    torch.manual_seed(0)
    x, losses = torch.randn(3, 64, device=device), []
    precision = autotp.Precision(dtype, initial_scale=4)
    model = autotp.shard(kind(layers).to(device), tp, zero=stage, dtype=precision, example_inputs=(x,), **options)
    optimizer = autotp.AdamW(model.parameters(), max_grad_norm=1.0) if fused else torch.optim.SGD(model.parameters())

    def update():
        torch._foreach_zero_([p.grad for p in model.parameters()])  # the fake group may leave any bits in them
        if not fused:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    phases = [lambda: losses.append(model(x)), lambda: losses.pop().backward(), update]
    for phase in phases * 2:
        phase()
    return phases


@dataclasses.dataclass
class Counts:
    reads: list  # the place of each read that would wait for a GPU
    exchanges: list  # in forward, backward and the update
    walks: int


def counts(*args):
    found, watches = Counts([], [], 0), contextlib.ExitStack()

    def watch(owner, name, note):
        original = getattr(owner, name)

        def watched(*args, **kwargs):
            note(sys._getframe(1), *args[:1])
            return original(*args, **kwargs)

        watches.enter_context(mock.patch.object(owner, name, watched))

    def read(frame, _):
        path = frame.f_code.co_filename
        if f"{os.sep}autotp{os.sep}" in path and not path.endswith(ON_HOST):
            found.reads.append(f"{os.path.basename(path)}:{frame.f_code.co_name}")

    def exchange(*_):
        found.exchanges[-1] += 1

    def walk(*_):
        found.walks += 1

    fresh = []
    with mock.patch.object(batch_check, "is_on_host", lambda x: False), watches:
        phases = settled_step(*args)
        for name in READS:
            watch(torch.Tensor, name, read)
        watch(Readback, "__init__", lambda _, readback: fresh.append(readback))
        watch(Readback, "read", lambda frame, readback: readback in fresh and read(frame, None))
        watch(Lockstep, "_compare", exchange)
        watch(agreement, "gather_bytes", exchange)
        watch(ScaledPathCheck, "_walk", walk)
        for phase in phases:
            found.exchanges.append(0)
            phase()
    return found


@pytest.mark.parametrize(("tp", "dp", "stage"), [(1, 4, 0), (1, 4, 1), (1, 4, 2), (1, 4, 3), (2, 4, 1), (2, 4, 3)])
@pytest.mark.parametrize(("dtype", "fused"), [(torch.float16, True), (torch.bfloat16, True), (torch.float16, False)])
def test_a_step_waits_for_no_device_and_exchanges_once_a_pass(alone, tp, dp, stage, dtype, fused):
    reads = [] if fused else ["hooks.py:_guard_update"]
    assert alone(counts, tp, dp, stage, dtype, fused) == Counts(reads, [int(tp > 1 or stage == 3), 1, 0], 0)


@pytest.mark.parametrize("stage", [0, 3])
def test_labels_and_buffers_add_no_wait(alone, stage):
    found = alone(counts, 1, 4, stage, torch.float16, True, 1, WithLabelsAndBuffers)
    assert found == Counts([], [int(stage == 3), 1, 0], 0)


@pytest.mark.parametrize("fused", [True, False])
def test_tp_alone_reads_the_veto_only_for_a_stock_optimizer(alone, fused):
    reads = [] if fused else ["hooks.py:_guard_update"]
    assert alone(counts, 2, 1, 0, None, fused) == Counts(reads, [1, 0, 0], 0)


def calls(*args, as_on_gpus=False, **options):
    """The calls that a step makes into torch, and those among them that lie in each of ZeRO's ranges."""
    with mock.patch.object(collectives, "exchanges_directly", lambda device: not as_on_gpus):
        phases = settled_step(*args, **options)
        events = compare.profiled(lambda: [phase() for phase in phases], "aten::|c10d::|autotp::")
    found, inside, end = collections.Counter(), None, 0
    for event in events:
        if event.name().startswith("autotp::"):
            found[event.name()] += 1
            inside = event if event.name() in ("autotp::gather", "autotp::reduce") else inside
        elif event.start_ns() >= end:  # what an op calls in turn is torch's business, and differs on a GPU
            end = event.end_ns()
            found[event.name()] += 1
            if inside and end <= inside.end_ns():
                found[inside.name(), event.name()] += 1
    return found


@pytest.mark.parametrize(("tp", "stage"), [(1, 0), (1, 1), (1, 2), (1, 3), (2, 2), (2, 3)])
@pytest.mark.parametrize("as_on_gpus", [False, True])
def test_calls_do_not_grow_with_dp(alone, tp, stage, as_on_gpus):
    few, many = (alone(calls, tp, dp, stage, torch.bfloat16, True, as_on_gpus=as_on_gpus) for dp in (4, 8))
    assert few == many


@pytest.mark.parametrize(("stage", "gathers"), [(0, 0), (1, BLOCKS), (2, BLOCKS), (3, 2 * BLOCKS - 1)])
def test_a_block_is_one_collective_and_a_fixed_number_of_kernels(alone, stage, gathers):
    small, large = (alone(calls, 1, 64, stage, torch.bfloat16, True, layers, as_on_gpus=True) for layers in (1, 3))
    sent = {name[6:]: count for name, count in large.items() if name[:6] == "c10d::"}
    checks = 2 + (stage == 3)  # the norm, and the meetings
    sharded = {"_allgather_base_": gathers, "_reduce_scatter_base_": BLOCKS, "allreduce_": checks}
    assert sent == (sharded if stage else {"allreduce_": BLOCKS + checks})
    assert (large["autotp::gather"], large["autotp::reduce"]) == (2 * gathers, 2 * BLOCKS)
    assert large["autotp::optimizer"] == large["autotp::clip"] == 1
    growing = {key[1][6:] for key in large - small if isinstance(key, tuple)}
    assert growing <= {"empty", "as_strided", "view"}, "only calls that launch nothing may be made for each weight"


def compiled_step(layers):
    """The collectives of a Llama's third step at tp=2, and how often Dynamo's settings were changed in it."""
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    model, batch = compare.build("llama")
    model.model.layers = model.model.layers[:layers]
    autotp.compile(model, 2, inductor=False)
    for _ in range(2):
        compare.step(model, batch)
    with mock.patch.object(torch_internals, "capture_settings", wraps=torch_internals.capture_settings) as settings:
        events = compare.profiled(lambda: compare.step(model, batch), "c10d::|autotp::block LlamaDecoderLayer")
    return collections.Counter(event.name().partition("::")[2] for event in events), settings.call_count


@pytest.mark.parametrize("layers", [1, 2])
def test_a_compiled_block_costs_its_four_all_reduces_and_no_settings(alone, layers):
    once = {"allgather_": 1, "allgather_into_tensor_coalesced_": 1, "broadcast_": 1}  # batch, loss, whole weights
    assert alone(compiled_step, layers) == (once | {"allreduce_": 4 * layers + 2, "block LlamaDecoderLayer": layers}, 0)


def test_the_tables_are_kept_until_a_tensor_moves():
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parameter, grads = nn.Parameter(torch.ones(5, device=device)), torch.ones(2, 5, device=device)
    optimizer, built = autotp.AdamW([parameter], max_grad_norm=1.0), []
    gpu._table.cache_clear()
    with mock.patch.object(autotp.optim.kernels, "cpu", gpu):
        for row in (0, 0, 1, 1, 0):
            parameter.grad, optimizer.param_groups[0]["lr"] = grads[row], 0.01 * (len(built) + 1)
            optimizer.step()
            built.append(gpu._table.cache_info().misses)
    assert built == [2, 2, 4, 4, 4]  # the norm's and the update's
    compare.assert_close(parameter, torch.full_like(parameter, 0.85), tolerance=0.01)


def without_waiting(*args):
    phases = settled_step(*args, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for phase in phases * 2:
            phase()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize(("tp", "dp", "stage"), [(1, 1, 0), (1, 4, 0), (1, 4, 2), (1, 4, 3), (2, 4, 3)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cuda_sees_no_wait(alone, tp, dp, stage, dtype):
    alone(without_waiting, tp, dp, stage, dtype, True)


@pytest.mark.gpu
def test_cuda_sees_no_wait_for_labels_and_buffers(alone):
    alone(without_waiting, 1, 4, 1, torch.float16, True, 1, WithLabelsAndBuffers)
