"""Saving on one topology and loading on another."""

import collections
import copy
import math
import random

import numpy
import pytest
import stored
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from testbed import compare, models
from torch import nn

import autotp
from autotp import Offload
from autotp.checkpoint import boxes, rank_file
from autotp.checkpoint.stored import Stored
from autotp.core.layout import Layout
from autotp.core.mesh import Mesh
from autotp.passes.placement import WHOLE, cut, deal, place
from autotp.passes.spans import Spans


@st.composite
def meshes(draw, shape):
    """Every rank's layout: uneven, shared, fused or interleaved pieces, with or without shards."""
    tp, dp, sharded = draw(st.integers(1, 4)), draw(st.integers(1, 3)), draw(st.booleans())
    placement = WHOLE
    if shape and tp > 1:
        dim = draw(st.integers(0, len(shape) - 1))
        times = draw(st.sampled_from([k for k in range(1, shape[dim] + 1) if shape[dim] % k == 0]))
        if along := deal(period := shape[dim] // times, tp):
            placement = place(cut(shape[dim], tuple(p.tile(period, times) for p in along.over(period))), dim)
    meshes = (Mesh.seen_by(rank, dp=dp, tp=tp) for rank in range(dp * tp))
    return [Layout("x", shape, placement, mesh, dp if sharded else 1) for mesh in meshes]


@given(st.data(), st.lists(st.integers(1, 12), max_size=3).map(tuple), st.integers(1, 50))
def test_any_layout_opens_as_any_other(data, shape, limit):
    whole, parts = torch.arange(math.prod(shape)).view(shape), []
    for layout in data.draw(meshes(shape)):
        for owned in boxes.owned_boxes(layout, limit):
            assert owned.box.numel <= limit and rank_file.decode_box(rank_file.encode_box(owned.box), 99) == owned.box
            parts.append((owned.box, owned.extract(layout.local_of(whole)).clone))
    assert sum(box.numel for box, _ in parts) == whole.numel()
    for layout in data.draw(meshes(shape)):
        local = Stored(shape, whole.dtype, parts).read_into(torch.full(layout.local_shape, -1), layout)
        assert local.equal(layout.local_of(whole))


def test_a_rank_reads_only_the_parts_that_it_needs():
    read = []
    parts = [(boxes.Box((Spans.span(k, k + 2),)), lambda k=k: read.append(k) or torch.ones(2)) for k in range(0, 8, 2)]
    layout = Layout("x", (8,), place(deal(8, 2)), Mesh.seen_by(1, tp=2))
    Stored((8,), torch.float32, parts).read_into(torch.empty(4), layout)
    assert read == [4, 6]


def setup(name="phi3", tp=1, cls=torch.optim.AdamW, seed=0, dropout=0.0, **options):
    model = compare.build(name, heads=4, kv_heads=1, vocab=101, seed=seed, dropout=dropout)[0]
    model = autotp.shard(model, tp, **options) if tp else model
    groups = [[p for name, p in model.named_parameters() if ("norm" in name) == norms] for norms in (False, True)]
    optimizer = cls([{"params": groups[0]}, {"params": groups[1], "lr": 3e-3, "weight_decay": 0.0}], eps=1e-5)
    stages = (
        torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, 1, 2),
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8),
    )
    return model, optimizer, torch.optim.lr_scheduler.SequentialLR(optimizer, list(stages), [2])


def advance(model, optimizer, scheduler, steps):
    dp, rank = (t.dp, t.dp_rank) if hasattr(model, "_autotp") and (t := autotp.topology(model)) else (1, 0)
    for step in steps:
        ids = torch.randint(3, 101, (6, 9), generator=torch.Generator().manual_seed(step)).chunk(dp)[rank]
        compare.step(model, {"input_ids": ids, "labels": ids})
        optimizer.step()
        scheduler.step()
    return everything(model, optimizer)


def everything(model, optimizer):
    keys = ("exp_avg", "exp_avg_sq", "step")
    state = {(n, key): autotp.get_full_state(optimizer, p, key) for n, p in model.named_parameters() for key in keys}
    return copy.deepcopy(dict(model.state_dict())), state, [group["lr"] for group in optimizer.param_groups]


def first_half(path, **options):
    model, optimizer, scheduler = setup(**options)
    saved = advance(model, optimizer, scheduler, range(3))
    autotp.save(path, model, optimizer, scheduler=scheduler, extra={"step": 3})
    return saved, advance(model, optimizer, scheduler, range(3, 6))


def second_half(path, **options):
    model, optimizer, scheduler = setup(seed=1, **options)
    assert autotp.load(path, model, optimizer, scheduler=scheduler) == {"step": 3}
    return everything(model, optimizer), advance(model, optimizer, scheduler, range(3, 6))


def test_resuming_on_other_topologies(ranks, tmp_path):
    saved, continued = ranks(4, first_half, tmp_path / "a", tp=2, zero=3)[0]
    elements = sum(x.numel() for x in saved[0].values())
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) < 1.2 * 12 * elements
    on_disk = Offload("nvme", "nvme", tmp_path)
    results = [
        *ranks(3, second_half, tmp_path / "a", zero=1),
        *ranks(2, second_half, tmp_path / "a", tp=2, zero=3, offload=on_disk, cls=autotp.AdamW),
        second_half(tmp_path / "a", tp=None),
    ]
    for loaded, resumed in results:
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
        torch.testing.assert_close(resumed, continued, rtol=0, atol=1e-5)
    saved = ranks(2, first_half, tmp_path / "b", zero=3, offload=on_disk, cls=autotp.AdamW)[0][0]
    torch.testing.assert_close(second_half(tmp_path / "b")[0], saved, rtol=0, atol=0)


def overlapped(*args, **kwargs):
    return autotp.ZenFlow(*args, update_interval=2, overlap_step=True, **kwargs)


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2, "name": "gpt2", "dropout": 0.1},
        {"zero": 2, "dropout": 0.1, "dtype": autotp.Precision(torch.float16, initial_scale=64.0, growth_interval=2)},
        {"zero": 1, "dtype": torch.bfloat16, "offload": "cpu", "cls": overlapped},
    ],
    ids=["dropout", "float16", "zenflow"],
)
def test_the_same_topology_goes_on_bit_for_bit(ranks, tmp_path, options):
    torch.testing.assert_close(
        *(ranks(2, half, tmp_path, **options) for half in (first_half, second_half)), rtol=0, atol=0
    )


def test_zenflow_resumes_in_a_window_on_another_topology(ranks, tmp_path):
    expected = ranks(2, first_half, tmp_path, tp=2, offload="cpu", cls=overlapped)[0]
    torch.testing.assert_close(second_half(tmp_path, offload="cpu", cls=overlapped), expected, rtol=0, atol=1e-5)


def scale_and_own_state(path):
    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        precision = autotp.Precision(torch.float16, initial_scale=2.0**20, hysteresis=1)
        return autotp.shard(model, zero=1, dtype=precision), torch.optim.SGD(model.parameters(), momentum=0.9)

    (model, optimizer), (twin, resumed), rank = make(), make(), dist.get_rank()
    with pytest.warns(autotp.SkippedStepWarning):
        for _ in range(8):
            compare.step(model, (torch.randn(3, 4) + rank,))
            optimizer.step()
    random.seed(rank)
    autotp.save(path, model, optimizer, extra={"position": rank})
    draws = random.random(), numpy.random.rand(), torch.rand(()).item()
    assert autotp.load(path, twin, resumed) == {"position": rank}
    assert draws == (random.random(), numpy.random.rand(), torch.rand(()).item())
    assert autotp.step_status(twin) == autotp.step_status(model) and autotp.step_status(twin).loss_scale < 2**20
    compare.assert_equal_shards(
        (twin.state_dict(), resumed.state_dict()["state"]), (model.state_dict(), optimizer.state_dict()["state"])
    )


def test_the_loss_scale_and_what_differs_between_ranks_survive(ranks, tmp_path):
    ranks(2, scale_and_own_state, tmp_path)


@pytest.mark.parametrize("cls", [torch.optim.AdamW, autotp.AdamW])
def test_frozen_and_unused_parameters(tmp_path, cls):
    def make():
        model = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("frozen", "unused", "trained")})
        return model, cls(model.parameters())

    def step(model, optimizer, names):
        optimizer.zero_grad()
        sum(model[name](torch.ones(3)).square().sum() for name in names).backward()
        optimizer.step()

    (model, optimizer), (twin, resumed) = make(), make()
    step(model, optimizer, ["frozen", "trained"]), step(twin, resumed, ["unused"])
    model.frozen.requires_grad_(False)
    step(model, optimizer, ["trained"])
    autotp.save(tmp_path, model, optimizer)
    autotp.load(tmp_path, twin, resumed)
    step(model.requires_grad_(), optimizer, model), step(twin, resumed, twin)
    assert [resumed.state[twin[name].weight]["step"] for name in twin] == [2, 1, 3]
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=8,
)


@given(PLAIN)
def test_extra_keeps_its_types(tmp_path_factory, value):
    path, model = tmp_path_factory.mktemp("extra"), nn.Linear(1, 1)
    autotp.save(path, model, extra=[value, {3}, collections.Counter("ab"), torch.ones(0, 2).int(), numpy.arange(2.0)])
    expected = [value, {3}, collections.Counter("ab"), torch.ones(0, 2).int(), numpy.arange(2.0)]
    assert repr(autotp.load(path, model)) == repr(expected)


def test_a_checkpoint_of_version_1_opens():
    """Two steps of AdamW(lr=0.1) with gradients of 1 on the weights 0, 1, 2, ..., saved at tp=2 and dp=2, stage 3."""
    model = models.Mlp(width=4, hidden=5)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9)
    extra = autotp.load(stored.unpacked("checkpoint-v1"), model, optimizer, scheduler=scheduler)
    assert (extra, scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (
        {"step": 2, "seen": (1, math.inf)},
        2,
        0.1,
    )
    for p in model.parameters():
        torch.testing.assert_close(p.detach().flatten(), torch.arange(p.numel()) - 0.2)
        expected = {
            "step": torch.tensor(2.0),
            "exp_avg": torch.full_like(p, 0.19),
            "exp_avg_sq": torch.full_like(p, 0.001999),
        }
        torch.testing.assert_close(optimizer.state[p], expected)
