"""Buckets of any shapes and types, with all dp ranks in one process and the collectives done by hand."""

import dataclasses
import types
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from autotp.core.layout import Layout
from autotp.core.mesh import Axis, Mesh
from autotp.passes.placement import WHOLE
from autotp.zero import collectives
from autotp.zero.transport import Gather, Reduce
from autotp.zero.weight import Weight

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
SHAPES = st.lists(st.sampled_from([1, 2, 3, 8, 0, 67]), max_size=3).map(tuple)
BUCKETS = st.lists(st.tuples(SHAPES, TYPES, st.booleans()), min_size=1, max_size=4)


def numbers(shape, dtype, device):
    """Small multiples of 60, whose means over up to 5 ranks are exact in every type."""
    return (torch.randint(-1, 2, shape) * 60).to(device, dtype)


def weight_of(whole, dp, rank, shards, dtype):
    axis = Axis(dp, rank, group=group_of(dp), second_group=group_of(dp))
    layout = Layout("w", tuple(whole.shape), WHOLE, dataclasses.replace(Mesh.seen_by(rank, dp=dp), dp_cp=axis), shards)
    return Weight(nn.Parameter(layout.local_of(whole).clone()), layout, dtype)


def group_of(dp):
    return types.SimpleNamespace(size=lambda: dp)


@pytest.mark.parametrize("device", DEVICES)
@given(BUCKETS, st.integers(2, 5))
def test_a_gather_gives_every_rank_the_whole_weights(device, bucket, dp):
    torch.manual_seed(0)
    wholes, sent = [torch.randn(shape).to(device) for shape, _, _ in bucket], []
    ranks = [
        [weight_of(x, dp, rank, dp, each[1]) for x, each in zip(wholes, bucket, strict=True)] for rank in range(dp)
    ]

    def gather_rows(mine, rows, group):
        sent.append(mine)
        return lambda: rows.copy_(torch.stack(sent))

    for weights in ranks:
        for weight, (_, _, lasts) in zip(weights, bucket, strict=True):
            if not lasts:
                weight.release_between_uses()
    with mock.patch.object(collectives, "gather_rows", gather_rows), torch.no_grad():
        for gather in [Gather(weights) for weights in ranks]:
            gather.finish()
    for weights in ranks:
        for weight, whole in zip(weights, wholes, strict=True):
            assert weight.copy.equal(whole.to(weight.dtype)) and weight.copy.is_contiguous()
            assert weight.parameter.equal(weight.layout.local_of(whole))


@pytest.mark.parametrize("device", DEVICES)
@given(BUCKETS, st.integers(2, 5), st.booleans(), TYPES, st.data())
def test_a_reduction_adds_the_mean_to_each_shard(device, bucket, dp, sharded, travels_as, data):
    torch.manual_seed(0)
    wholes = [numbers(shape, torch.float32 if has_master else dtype, device) for shape, dtype, has_master in bucket]
    ranks = [[weight_of(x, dp, rank, dp if sharded else 1, None) for x in wholes] for rank in range(dp)]
    expected, sent = [torch.zeros_like(x, dtype=torch.float64) for x in wholes], []

    def send(rows, group):
        rank = len(sent)
        sent.append(rows)
        return lambda: torch.stack(sent).sum(0)[rank if sharded else ...]

    for _ in range(2):
        sent.clear()
        started = []
        for weights in ranks:
            grads = dict.fromkeys(weights)
            for weight, (shape, dtype, _), total in zip(weights, bucket, expected, strict=True):
                kind = data.draw(st.sampled_from(["plain", "plain", "transposed", "missing"]))
                if kind != "missing":
                    grad = numbers(shape if kind == "plain" else shape[::-1], dtype, device)
                    grads[weight] = grad if kind == "plain" else grad.permute(tuple(reversed(range(grad.ndim))))
                    total += grads[weight] / dp / 4
            with mock.patch.multiple(collectives, sum_own_row=send, sum_in_place=send):
                started.append(Reduce(grads, travels_as, 0.25))
        for reduce in started:
            reduce.finish()
    for weights in ranks:
        for weight, total in zip(weights, expected, strict=True):
            grad = weight.parameter.grad
            torch.testing.assert_close(grad, weight.layout.local_of(total).to(weight.parameter.dtype))


@pytest.mark.parametrize("width", [0, 1, 2**20 + 3])
def test_a_cpu_adds_rows_in_float32_without_widening_the_whole_bucket(width):
    rows = torch.randn(3, width).bfloat16()
    with mock.patch.object(torch, "sum", wraps=torch.sum) as add:
        total = collectives._add_rows(rows)
    torch.testing.assert_close(total, rows.float().sum(0), rtol=0, atol=0)
    assert max(call.args[0].numel() for call in add.call_args_list) <= 2**20
