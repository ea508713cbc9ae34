"""The simulated GPU sees each kind of race, and accepts the same work once it is in order."""

import contextlib

import pytest
import simulated_gpu
import torch
import torch.distributed as dist
from marks import simulation_only

pytestmark = [pytest.mark.gpu, simulation_only]
both_ways = pytest.mark.parametrize("is_ordered", [True, False])


@contextlib.contextmanager
def fault(words, unless=False):
    with contextlib.suppress(RuntimeError) if not unless else contextlib.nullcontext():
        yield
        torch.empty(1, device="cuda")  # freed memory is handed out again
    faults = simulated_gpu.take_faults()
    with contextlib.suppress(RuntimeError):
        torch.cuda.synchronize()
    simulated_gpu.take_faults()
    assert not faults if unless else faults and words in faults[0], faults


def ones(count=8):
    tensor = torch.ones(count, device="cuda")
    torch.cuda.synchronize()
    return tensor


WAITS = {
    "stream": lambda side: torch.cuda.current_stream().wait_stream(side),
    "event": lambda side: side.record_event().wait(),
    "host for the stream": lambda side: side.synchronize(),
    "host for an event": lambda side: side.record_event().synchronize(),
    "host for the device": lambda side: torch.cuda.synchronize(),
    "none": lambda side: None,
    "wrong way round": lambda side: side.wait_stream(torch.cuda.current_stream()),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize(("first", "second"), [("neg_", "neg"), ("neg", "neg_"), ("neg_", "neg_"), ("neg", "neg")])
def test_two_streams_race_if_one_writes(wait, first, second):
    x, side = ones(), torch.cuda.Stream()
    with fault("race", unless=wait not in ("none", "wrong way round") or first == second == "neg"):
        with torch.cuda.stream(side):
            getattr(x, first)()
        WAITS[wait](side)
        getattr(x, second)()


def test_an_event_covers_only_what_came_before_it():
    x, side = ones(), torch.cuda.Stream()
    with fault("race"):
        with torch.cuda.stream(side):
            event = side.record_event()
            x.neg_()
        event.wait()
        x.neg()


def test_order_passes_through_a_third_stream():
    x, first, second = ones(), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        x.neg_()
    second.wait_stream(first)
    torch.cuda.current_stream().wait_stream(second)
    assert x.sum() == -8


@both_ways
def test_parts_of_a_tensor_race_only_where_they_overlap(is_ordered):
    x = ones()
    with fault("race", unless=is_ordered):
        with torch.cuda.stream(torch.cuda.Stream()):
            x[:4].neg_()
        x[4 if is_ordered else 3 :].neg_()


@pytest.mark.parametrize("remedy", ["record_stream", "wait", None])
def test_a_tensor_that_another_stream_reads_may_not_be_freed(remedy):
    x, side = ones(), torch.cuda.Stream()
    with fault("use after free", unless=bool(remedy)):
        with torch.cuda.stream(side):
            x.neg()
        if remedy == "record_stream":
            x.record_stream(side)
        del x
        if remedy == "wait":
            torch.cuda.current_stream().wait_stream(side)


@both_ways
def test_new_memory_may_still_be_in_use_by_its_own_stream(is_ordered):
    side = torch.cuda.Stream()
    ones().neg_()
    x = torch.empty(8, device="cuda")
    with fault("from before its allocation", unless=is_ordered):
        if is_ordered:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.zero_()


@both_ways
@pytest.mark.parametrize("read", [torch.sum, torch.Tensor.tolist, lambda x: x.numpy().sum()])
def test_the_host_must_wait_for_a_download(is_ordered, read):
    with fault("the host uses pinned memory", unless=is_ordered):
        arrived = ones().to("cpu", non_blocking=True)
        if is_ordered:
            torch.cuda.current_stream().synchronize()
        read(arrived)


@pytest.mark.parametrize("case", ["writes", "reads", "waits", "writes elsewhere", "pageable", "frees"])
def test_the_host_may_not_write_what_is_being_uploaded(case):
    source = torch.ones(16, pin_memory=case != "pageable")
    with fault("the host writes pinned memory", unless=case != "writes"):
        uploaded = source[:8].to("cuda", non_blocking=True)
        if case == "waits":
            uploaded.sum().item()
        if case == "frees":
            source = torch.ones(16, pin_memory=True)
        source.sum() if case == "reads" else source[8 * (case == "writes elsewhere") :].zero_()


def test_backward_runs_each_op_on_the_stream_of_its_forward():
    x, side = ones().requires_grad_(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        y = x.square()
    torch.cuda.current_stream().wait_stream(side)
    y.sum().backward()
    assert x.grad.tolist() == [2] * 8


def test_a_bad_index_is_a_fault_even_if_its_error_is_caught():
    with fault("device-side assert"), contextlib.suppress(Exception):
        ones()[torch.tensor([8], device="cuda")]


def collectives():
    group, rank = dist.new_group(backend="nccl"), dist.get_rank()
    for is_ordered in (True, False):
        x = ones()
        with fault("all_reduce on a stream of nccl writes", unless=is_ordered):
            work = dist.all_reduce(x, group=group, async_op=True)
            if is_ordered:
                work.wait()
            assert x.sum() == 16
        work.wait()

        whole, side = ones(16), torch.cuda.Stream()
        with fault("use after free: all_gather", unless=is_ordered):
            work = dist.all_gather(list(whole.chunk(2)), torch.full((8,), float(rank), device="cuda"), group, True)
            with torch.cuda.stream(None if is_ordered else side):  # the handle lets go of the input here
                work.wait()
        assert whole.tolist() == [0] * 8 + [1] * 8
    with fault("dropped collective"):
        dist.all_reduce(ones(), group=group, async_op=True)
    with pytest.raises(ValueError, match="must be contiguous"):
        dist.all_reduce(ones()[::2], group=group)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2), group=group)
    x = ones() * rank
    dist.send(x, 0, group) if rank else dist.recv(x, 1, group)
    assert x.sum() == 8


def test_a_collective_runs_on_its_own_stream_until_it_is_waited_for(ranks):
    ranks(2, collectives)


def triton_fills():
    triton = pytest.importorskip("triton")
    import triton.language as tl

    globals()["tl"] = tl  # the interpreter looks for it there

    @triton.jit
    def fill(address, COUNT: tl.constexpr):
        tl.store(tl.load(address).to(tl.pointer_type(tl.float32)) + tl.arange(0, COUNT), 3.0)

    return fill[(1,)]


def test_triton_kernels_are_checked_by_the_addresses_that_they_use():
    fill, x = triton_fills(), ones()
    table = torch.tensor([x.data_ptr()], device="cuda")
    fill(table, 8)
    assert x.tolist() == [3] * 8
    with fault("race"), torch.cuda.stream(torch.cuda.Stream()):
        fill(table, 8)
        with torch.cuda.stream(torch.cuda.default_stream()):
            x.neg()
    with fault("illegal memory access"), contextlib.suppress(Exception):
        fill(table, 16)
    with pytest.raises(ValueError, match="cpu tensor"):
        fill(table.cpu(), 8)


def test_a_graph_computes_nothing_until_it_is_replayed():
    x, factor, graph = ones(), torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.add_(1)[:2] * factor
    assert x.tolist() == [1] * 8 and y.isnan().all()
    factor.zero_()  # a CPU's number was captured by value
    for expected in (4, 6):
        graph.replay()
        assert y.tolist() == [expected] * 2
    del x
    with fault("use after free: a graph replays"):
        graph.replay()


def test_a_capture_may_not_wait():
    x = ones()
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):  # noqa: SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.sum().item()
