"""Products and collectives that overlap chunk by chunk, and torch's async TP."""

import contextlib
import copy
import re
import socket
from unittest import mock

import graphs
import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from testbed import compare
from testbed.compare import assert_close, assert_same_step, compiled_copy
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

import autotp
from autotp.passes.overlap import chunked, collectives

wait = torch.ops._c10d_functional.wait_tensor


class Block(nn.Module):
    def __init__(self, gated, bias):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(16), nn.Linear(16, 40, bias), nn.Linear(40, 16, bias)
        self.gate = nn.Linear(16, 40, bias) if gated else None

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(self.up(h).tanh() * self.gate(h) if self.gate else self.up(h).tanh())


def stack(gated=True, bias=False):
    return nn.Sequential(*(Block(gated, bias) for _ in range(2)))


def inputs(*tokens, device="cpu"):
    return (torch.randn(*tokens, 16, device=device, requires_grad=True),)


@hypothesis.given(st.integers(1, 40), st.integers(1, 8), st.integers(1, 6))
def test_each_row_is_dealt_once_and_padding_is_zero(rows, ranks, chunks):
    whole = torch.arange(1.0, rows + 1)[:, None]
    dealt = torch.cat([chunked.own_rows(whole, rank, ranks, chunks) for rank in range(ranks)])
    assert len(dealt) < rows + ranks and dealt[dealt != 0].sort().values.equal(whole[:, 0])


def test_a_collective_whose_result_is_unused_is_dropped():
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    started = [graph.call_function(torch.ops._c10d_functional.all_reduce.default, (x, "sum", "0")) for _ in range(2)]
    waits = [graph.call_function(wait.default, (each,)) for each in started]
    graph.output(waits[1])
    collectives.drop_unused(torch.fx.GraphModule({}, graph))
    assert list(graph.nodes)[1:-1] == [started[1], waits[1]]


def ops_against_whole_tensors():
    rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD.group_name
    for rows, chunks, addend_rows in [(12, 1, 1), (12, 3, 12), (13, 2, 1), (10, 4, 10), (2, 5, 2)]:
        lefts, rights = torch.randn(size, 2, rows, 3), torch.randn(size, 2, 3, 4)
        addends = torch.randn(size, addend_rows, 4)
        total = (lefts @ rights).sum((0, 1)) + addends.sum(0)
        piece = chunked.own_rows(total, rank, size, chunks)
        apart = addends[rank], list(lefts[rank]), list(rights[rank])
        for terms in apart, ((lefts[rank] @ rights[rank]).sum(0) + addends[rank], [], []):
            assert_close(wait(chunked.START_ALL_REDUCE(*terms, chunks, group)), total)
            assert_close(wait(chunked.START_REDUCE_SCATTER(*terms, size, chunks, group)), piece)
        assert wait(chunked.START_GATHER(piece, rows, size, chunks, group)).equal(total)
        whole, product = chunked.GATHER_PRODUCTS(piece, [total.T], rows, size, chunks, group)
        assert whole.equal(total)
        assert_close(product, total @ total.T)


def test_the_ops_give_what_whole_tensors_give(ranks):
    ranks(3, ops_against_whole_tensors)


class Work(TorchDispatchMode):
    """Notes the ops that touch memory or communicate."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and op._opname != "new_empty":
            self.ops.append(op._opname.replace("_into_tensor_out", "").replace("_tensor_out", ""))
        return op(*args, **(kwargs or {}))


def work_of(function, *args):
    with Work() as work:
        result = function(*args, 2, dist.group.WORLD.group_name)
    wait(result[0])
    return " ".join(work.ops)


def interleaving():
    x, w = torch.randn(8, 4), torch.randn(4, 4)
    assert work_of(chunked.start_all_reduce, None, [x, x], [w, w]) == "mm addmm_ all_reduce_ mm addmm_ all_reduce_"
    assert work_of(chunked.start_reduce_scatter, None, [x], [w], 2) == "mm reduce_scatter mm reduce_scatter"
    assert work_of(chunked.start_reduce_scatter, x, [], [], 2) == "reduce_scatter reduce_scatter"
    assert work_of(chunked.start_gather, x, 16, 2) == "all_gather all_gather"
    assert work_of(chunked.gather_products, x, [w], 16, 2) == "all_gather wait_tensor all_gather mm wait_tensor mm"


def test_a_chunk_travels_behind_a_product_and_nothing_is_copied(ranks):
    ranks(2, interleaving)


def all_reduces(chunks, bias=False):
    """In forward, and in backward."""
    reference = stack(bias=bias)
    model = compiled_copy(reference, chunks=chunks)
    for length in (5, 7, 6):
        assert_same_step(model, reference, batch := inputs(3, length))
    forward = graphs.launched(lambda: model(*batch))["all_reduce"]
    return forward, graphs.launched(lambda: compare.step(model, batch))["all_reduce"] - forward


@pytest.mark.parametrize(("chunks", "bias", "expected"), [(None, False, 2), (3, True, 6)])
def test_chunks_cut_the_all_reduces(ranks, chunks, bias, expected):
    assert ranks(3, all_reduces, chunks, bias) == [(expected, expected)] * 3


def as_on_a_gpu(sequence_parallel):
    """The default count follows each call's length, so one graph serves lengths on both sides of its threshold."""
    reference, counts = stack(), []
    model = compiled_copy(reference, sequence_parallel=sequence_parallel)
    with mock.patch.object(chunked, "default_chunks", lambda rows, device: 2 if rows >= 16 else 1):
        for length in (8, 5, 9):
            assert_same_step(model, reference, batch := inputs(2, length))
            launched = graphs.launched(lambda batch=batch: compare.step(model, batch))
            counts.append(launched["reduce_scatter" if sequence_parallel else "all_reduce"])
    return counts


@pytest.mark.parametrize(
    ("sequence_parallel", "expected"), [(False, [6, 4, 6]), pytest.param(True, [8, 4, 8], marks=pytest.mark.slow)]
)
def test_the_default_follows_the_length(ranks, sequence_parallel, expected):
    assert ranks(2, as_on_a_gpu, sequence_parallel)[0] == expected


def generated_calls(sequence_parallel):
    reference, batch = stack(), inputs(2, 6)
    model = compiled_copy(reference, inductor=True, chunks=2, sequence_parallel=sequence_parallel)
    _, sources = run_and_get_code(compare.step, model, batch)
    assert_same_step(model, reference, batch)
    call = r"^ +(?:buf\d+ = )?(?:torch\.ops\.(?:autotp_graph|_c10d_functional)|extern_kernels)\.(\w+)"
    return [" ".join(re.findall(call, source, re.MULTILINE)) for source in sources]


def test_inductor_keeps_weight_gradients_behind_the_all_reduce(ranks):
    calls = ranks(2, generated_calls, False)[0]
    assert calls == ["mm mm start_all_reduce wait_tensor", "mm start_all_reduce mm mm mm wait_tensor"]


@pytest.mark.slow
def test_inductor_keeps_the_overlap_of_sequence_parallelism(ranks):
    _, forward, backward, _ = ranks(2, generated_calls, True)[0]
    assert forward == "gather_products start_reduce_scatter wait_tensor"
    assert backward.startswith("gather_products start_gather mm start_reduce_scatter wait_tensor mm mm wait_tensor")


@contextlib.contextmanager
def mock_symmetric_memory():
    """In its test mode the GPU's ops call plain collectives, so they can serve CPUs."""
    with symmetric_memory._test_mode(), torch.library._scoped_library("symm_mem", "IMPL") as library:
        library.impl("fused_all_gather_matmul", symmetric_memory._fused_all_gather_matmul, "CPU")
        library.impl("fused_matmul_reduce_scatter", symmetric_memory._fused_matmul_reduce_scatter, "CPU")
        yield


def fused_ops(lengths, inductor=False, **kind):
    """Of the second block's forward and backward, for each length that is compiled."""
    reference, found = stack(**kind), []
    with mock_symmetric_memory():
        model = compiled_copy(reference, sequence_parallel=True, async_tp=True, inductor=inductor)
        for length in lengths:
            with graphs.recorded() as made:
                assert_same_step(model, reference, inputs(3, length))
            found += [[op for op in graphs.ops(graph) if op.startswith("fused")] for graph in made[1:3]]
    return found


BOTH = ["fused_all_gather_matmul", "fused_matmul_reduce_scatter"]


def test_async_tp_fuses_a_gather_and_a_reduce_scatter(ranks):
    assert ranks(2, fused_ops, [4], gated=False, bias=True) == [[BOTH] * 2] * 2


@pytest.mark.slow
def test_async_tp_fuses_the_lengths_that_need_no_padding(ranks):
    assert ranks(2, fused_ops, [4, 6, 8, 7], gated=False, bias=True) == [[BOTH] * 4 + [[], []]] * 2


@pytest.mark.slow
def test_async_tp_through_inductor(ranks):
    assert ranks(2, fused_ops, [4], True) == [[BOTH, BOTH[:1]]] * 2


def refused():
    def warns(remedy, **options):
        reference = stack()
        with pytest.warns(autotp.SlowPathWarning, match=remedy), graphs.recorded() as made:
            assert_same_step(compiled_copy(reference, async_tp=True, **options), reference, inputs(2, 4))
        assert not any(op.startswith("fused") for graph in made for op in graphs.ops(graph))

    warns("Pass sequence_parallel=True")
    warns("needs GPUs and NCCL", sequence_parallel=True)
    with mock_symmetric_memory(), mock.patch.object(socket, "gethostname", lambda: f"host-{dist.get_rank()}"):
        warns("a tp that fits one host", sequence_parallel=True)


def test_async_tp_says_why_it_cannot_be_used(ranks):
    ranks(2, refused)


def in_bfloat16(sequence_parallel):
    reference, batch = stack(bias=True), inputs(3, 5)
    model = compiled_copy(reference, sequence_parallel=sequence_parallel, chunks=2)
    for each in (model, reference):
        with torch.autocast("cpu", torch.bfloat16):
            loss = compare.loss_of(each, batch)
        loss.backward()
    compare.assert_same_gradients(model, reference, 3e-2)


@pytest.mark.parametrize("sequence_parallel", [pytest.param(False, marks=pytest.mark.slow), True])
def test_chunks_under_autocast(ranks, sequence_parallel):
    ranks(3, in_bfloat16, sequence_parallel)


def backward_twice():
    reference, batch = stack(), inputs(2, 4)
    model = compiled_copy(reference)
    compare.step(model, batch)
    for each in (model, reference):
        each.zero_grad()
        loss = compare.loss_of(each, batch)
        loss.backward(retain_graph=True)
        loss.backward()
    compare.assert_same_gradients(model, reference)


def test_a_graph_can_be_retained_after_a_plain_step(ranks):
    ranks(2, backward_twice)


def on_a_gpu(sequence_parallel):
    reference = stack(bias=True).cuda()
    model = autotp.compile(copy.deepcopy(reference), 2, sequence_parallel=sequence_parallel)
    assert_same_step(model, reference, batch := inputs(1, 4096, device="cuda"), 1e-3)
    assert graphs.launched(lambda: model(*batch))["reduce_scatter" if sequence_parallel else "all_reduce"] == 2 * 2


@pytest.mark.gpu
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_default_chunks_on_a_gpu(ranks, sequence_parallel):
    ranks(2, on_a_gpu, sequence_parallel)
