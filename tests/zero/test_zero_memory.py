"""What ZeRO holds and sends, as the allocator and the profiler see it."""

import functools
import gc
import itertools
import math
import statistics
import time
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from marks import slow
from testbed import compare, models
from torch import nn

import autotp
from autotp import Zero
from autotp.core.layout import Layout
from autotp.core.mesh import Mesh
from autotp.passes.placement import deal, place
from autotp.passes.zero import buckets, lookahead
from autotp.zero.transport import Gather, Reduce
from autotp.zero.weight import Master

WIDTH, HIDDEN = 256, 512
BLOCK = 2 * WIDTH * HIDDEN + WIDTH + HIDDEN


def stack(depth, zero, compiled=False, **options):
    model = nn.Sequential(*(models.Mlp(width=WIDTH, hidden=HIDDEN) for _ in range(depth)))
    return (autotp.compile if compiled else autotp.shard)(model, zero=zero, inductor=False, **options)


def step(model, autocast=False):
    with torch.autocast("cpu", enabled=autocast):
        loss = model(torch.ones(2, WIDTH)).sum()
    loss.backward()


def live_storages():
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter, Master)]
    tensors += [x.grad for x in tensors if x.is_leaf and type(x.grad) is torch.Tensor]
    storages = (x.untyped_storage() for x in tensors if x.is_cpu)
    return {storage._cdata: storage for storage in storages if storage.device.type == "cpu"}


def resting_bytes(stage, dtype):
    before = live_storages()  # an earlier test's model may be freed meanwhile
    model = stack(6, stage, dtype=dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.step()
        step(model)
    time.sleep(0.05)  # gloo's thread needs the interpreter to let go of the last bucket
    return sum(storage.nbytes() for key, storage in live_storages().items() if key not in before) / (6 * BLOCK)


@pytest.mark.parametrize(
    ("stage", "dtype", "formula"),
    [
        pytest.param(0, None, 4 + 4 + 8, marks=pytest.mark.slow),
        pytest.param(1, None, 4 + (4 + 8) / 2, marks=pytest.mark.slow),
        pytest.param(2, None, 4 + (4 + 8) / 2, marks=pytest.mark.slow),
        pytest.param(3, None, (4 + 4 + 8) / 2, marks=pytest.mark.slow),
        (0, torch.bfloat16, 2 + 4 + 12),
        (1, torch.bfloat16, 2 + (4 + 12) / 2),
        (2, torch.bfloat16, 2 + (4 + 12) / 2),
        (3, torch.bfloat16, (4 + 12) / 2),
    ],
)
def test_bytes_a_parameter(ranks, stage, dtype, formula):
    assert ranks(2, resting_bytes, stage, dtype) == pytest.approx([formula] * 2, rel=0.02)


def peak_blocks(depth, zero, compiled=False, autocast=False):
    """The most memory that a step adds to the shards and their gradients, in blocks of float32 weights."""
    model = stack(depth, zero, compiled)
    for _ in range(2):
        step(model, autocast)
    gc.collect()  # or an earlier test's model may be freed in the middle
    peaks = [compare.peak_bytes(lambda: step(model, autocast)) for _ in range(5)]
    return statistics.median(peaks) / (4 * BLOCK)  # on a busy machine, gloo's threads sometimes free buckets late


@pytest.mark.parametrize(
    ("compiled", "autocast"),
    [(False, False), slow(True, False), slow(True, True)],
)
def test_the_peak_does_not_grow_with_depth(ranks, compiled, autocast):
    shallow, deep = (max(ranks(2, peak_blocks, depth, 3, compiled, autocast)) for depth in (4, 24))
    assert deep < 6.5 and deep < shallow + 2  # of 20 more blocks; gloo's threads free a bucket a little early or late


def test_reuse_distance_and_max_live_parameters_bound_the_peak(ranks):
    keep = functools.partial(Zero, 3, max_reuse_distance=1e9)
    assert max(ranks(2, peak_blocks, 24, keep())) > 24
    assert max(ranks(2, peak_blocks, 24, keep(max_live_parameters=3 * BLOCK))) < 8


def traffic(zero):
    """A step as letters: Gather, Reduce, a reduction's End, and the forward or backward of a block."""
    model, log = stack(4, zero), []

    def logged(owner, method, letter):
        original = getattr(owner, method)
        return mock.patch.object(owner, method, lambda *args: (log.append(letter), original(*args))[1])

    def note(module, inputs, output):
        log.append("f")
        output.register_hook(lambda _: log.append("b"))

    for block in model:
        block.up.register_forward_hook(note)
    step(model)
    torch.optim.SGD(model.parameters(), lr=0.0).step()
    log.clear()
    with logged(Gather, "__init__", "G"), logged(Reduce, "__init__", "R"), logged(Reduce, "finish", "E"):
        sent = compare.measure(lambda: step(model)).collectives["all_to_all"]
    assert sent == log.count("G") + log.count("R")
    return "".join(log)


@pytest.mark.parametrize(
    ("zero", "expected"),
    [
        (Zero(2), "GGf Gf Gf f bR bER bER bER E"),
        (Zero(2, overlap_comm=False), "GGf Gf Gf f bRE bRE bRE bRE"),
        (Zero(2, reduce_bucket_size=2 * BLOCK, allgather_bucket_size=1e9), "G ffff bbR bbER E"),
        (Zero(3), "GGf Gf Gf f GbR GbER GbER bER E"),
        (Zero(3, prefetch_bucket_size=0), "Gf Gf Gf Gf bR GbER GbER GbER E"),
        (Zero(3, prefetch_bucket_size=2 * BLOCK), "GGGf Gf f f GbR GbER bER bER E"),
        (Zero(3, max_reuse_distance=1e9), "GGf Gf Gf f bR bER bER bER E"),
        (Zero(3, max_live_parameters=BLOCK), "Gf Gf Gf Gf bR GbER GbER GbER E"),
        (Zero(3, param_persistence_threshold=1e6), "GGf Gf Gf f bR bER bER bER E"),
        (Zero(3, allgather_bucket_size=BLOCK * 0.6, max_reuse_distance=1e9), "GGGGf GGf GGf f bR bER bER bER E"),
    ],
)
def test_each_setting_changes_the_schedule(ranks, zero, expected):
    assert ranks(2, traffic, zero) == [expected.replace(" ", "")] * 2


@given(st.lists(st.integers(1, 20)), st.integers(1, 30))
def test_buckets_keep_order_and_limit(sizes, limit):
    made = list(buckets(sizes, int, limit))
    assert list(itertools.chain(*made)) == sizes and all(sum(each) <= limit or len(each) == 1 for each in made)
    assert all(sum(a) + b[0] > limit for a, b in itertools.pairwise(made))


@given(st.lists(st.lists(st.integers(1, 9), min_size=1, unique=True)), st.sets(st.integers(1, 9)), st.data())
def test_lookahead_stays_within_its_room(uses, held, data):
    prefetch, reuse, room = (data.draw(st.integers(0, 40)) for _ in range(3))
    wanted = lookahead(uses, held, int, prefetch, reuse, room)
    assert sum(wanted) <= room and sum(set(wanted) - held) <= prefetch and len(set(wanted)) == len(wanted)


@given(st.lists(st.integers(1, 40), max_size=3), st.integers(1, 4), st.integers(1, 4), st.integers(0, 2), st.booleans())
def test_a_layout_gives_each_element_one_owner(shape, tp, dp, dim, sharded):
    whole = torch.arange(1.0, math.prod(shape) + 1, dtype=torch.float64).view(shape)
    placement = place(deal(shape[dim], tp), dim) if dim < len(shape) else place(None)
    owned = []
    for tp_rank, dp_rank in itertools.product(range(tp), range(dp)):
        layout = Layout(
            "w", tuple(shape), placement, Mesh.seen_by(dp_rank * tp + tp_rank, dp=dp, tp=tp), dp if sharded else 1
        )
        local = layout.local_of(whole)
        assert local.numel() <= layout.stride and local.ndim == (len(shape) or local.ndim)
        owned += [part[part != 0] for part in layout.owned(local)]
    assert torch.cat(owned).sort()[0].equal(whole.flatten())
