"""The loss's kernels and chunks against torch. Triton's run in its interpreter, or on the GPU if there is one."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from simulate import on_threads

from autotp.passes.placement import deal
from autotp.runtime.loss import chunks, kernels
from autotp.runtime.loss.chunks import Head, Needs, Vocabulary
from autotp.runtime.loss.kernels import Plain, Transform, Triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRANSFORMS = st.sampled_from([Transform(), Transform(-0.3), Transform(30.0, 1 / 30), Transform(2.5, 0.7)])
TYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def statistics_of(logits, targets, transform):
    scores = transform.outer * (logits if transform.inner is None else torch.tanh(transform.inner * logits))
    return torch.stack([scores.logsumexp(1), scores.gather(1, targets[:, None])[:, 0], scores.sum(1)])


def padded(logits):
    """With padding that would spoil any sum."""
    width = logits.shape[1]
    return F.pad(logits, (0, -width % 16), value=torch.nan).to(DEVICE)[:, :width]


def small_blocks():
    return mock.patch.multiple(kernels, STATISTICS_BLOCK=32, GRADIENT_BLOCK=32)


@pytest.mark.parametrize("kind", [Plain, Triton])
@settings(max_examples=25)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(3, 150), TRANSFORMS, TYPES, st.sampled_from([0.1, 40.0]))
def test_row_kernels_match_autograd(kind, ranks, rows, size, transform, dtype, spread):
    torch.manual_seed(size)
    logits, targets, grads = (
        (spread * torch.randn(rows, size)).to(dtype),
        torch.randint(size, (rows,)),
        torch.randn(3, 5),
    )
    exact = logits.double().requires_grad_()
    expected = statistics_of(exact, targets, transform)
    expected.backward(grads[:, 1 : rows + 1].double())

    spans = [piece.spans[0] for piece in deal(size, ranks).over(size)] if ranks > 1 else [(0, size)]
    pieces = [padded(logits[:, start:stop]) for start, stop in spans]
    found, targets = torch.empty(ranks, 3, rows, device=DEVICE), targets.to(DEVICE)
    with small_blocks():
        for piece, (start, _), out in zip(pieces, spans, found, strict=True):
            kind.statistics(piece, targets, start, transform, out)
        for piece, (start, _) in zip(pieces, spans, strict=True):
            kind.gradient(piece, targets, start, transform, found[:, 0], grads.to(DEVICE)[:, 1 : rows + 1])
    combined = torch.cat([found[:, :1].logsumexp(0), found[:, 1:].sum(0)])
    torch.testing.assert_close(combined.cpu().double(), expected, rtol=1e-5, atol=1e-4 * spread)
    rounding = max(torch.finfo(dtype).eps, 1e-4)  # the interpreter truncates to bfloat16, which loses a whole step
    torch.testing.assert_close(torch.cat(pieces, 1).cpu().double(), exact.grad, rtol=rounding, atol=5e-5)


@pytest.mark.parametrize("kind", [Plain, Triton])
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_masked_classes_may_fill_a_block_or_a_rank(kind):
    logits, targets = torch.randn(2, 140), torch.tensor([110, 139], device=DEVICE)
    logits[:, :105] = -torch.inf
    pieces, found = [padded(piece) for piece in logits.chunk(2, 1)], torch.empty(2, 3, 2, device=DEVICE)
    grads = torch.tensor([[1.0, 1], [-1, -1], [0, 0]], device=DEVICE)
    with small_blocks():
        for rank, piece in enumerate(pieces):
            kind.statistics(piece, targets, 70 * rank, Transform(), found[rank])
        for rank, piece in enumerate(pieces):
            kind.gradient(piece, targets, 70 * rank, Transform(), found[:, 0], grads)
    torch.testing.assert_close(found[:, 0].logsumexp(0).cpu(), logits.logsumexp(1))
    torch.testing.assert_close(torch.cat(pieces, 1).cpu(), logits.softmax(1) - F.one_hot(targets.cpu(), 140))


@pytest.mark.parametrize("kind", [Plain, Triton])
@pytest.mark.parametrize(
    ("source", "dtype", "factor"),
    [(torch.bfloat16, torch.bfloat16, 1.0), (torch.float32, torch.float32, 1 / 3), (torch.float32, torch.float16, 2e5)],
)
def test_rescaling(kind, source, dtype, factor):
    x = (torch.randn(3, 1500, device=DEVICE) / 100).to(source)
    expected = (x.float() * factor).to(dtype)
    torch.testing.assert_close(kind.rescale(x, torch.tensor(factor, device=DEVICE), dtype), expected)


@given(st.integers(2, 3), st.integers(1, 40), st.booleans(), TRANSFORMS, st.booleans())
def test_chunks_give_the_statistics_and_gradients_of_torch(ranks, tokens, biased, transform, early):
    torch.manual_seed(tokens)
    x, weight, bias = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((tokens, 4), (7, 4), 7)
    )
    targets, grads = torch.randint(7, (tokens,)), torch.randn(3, tokens, dtype=torch.float64)
    expected = statistics_of(F.linear(x, weight, bias if biased else None), targets, transform)
    expected.backward(3 * grads)
    spans, needs = [piece.spans[0] for piece in deal(7, ranks).over(7)], Needs(True, True, biased)

    def one(group):
        rows = slice(*spans[group.rank])
        vocabulary = Vocabulary(7, rows.start, spans[0][1], group)
        head = Head(x, weight[rows], bias[rows] if biased else None, vocabulary, transform)
        if early:
            statistics, gradients = head.statistics_and_gradients(targets, grads, needs)
            found = gradients.finish(head, torch.tensor(3.0))
        else:
            statistics = head.statistics(targets)
            found = head.gradients(targets, statistics[0], 3 * grads, needs).finish(head)
        torch.testing.assert_close(statistics, expected)
        torch.testing.assert_close(
            found[: 2 + biased], (x.grad, weight.grad[rows], *([bias.grad[rows]] if biased else []))
        )
        return statistics

    with mock.patch.object(chunks, "CHUNK_BYTES", 1):
        results, issued = on_threads(ranks, one)
        count = kernels.ceil_div(tokens, chunks.chunk_rows(tokens, 4, 8 * spans[0][1]))
    assert all(each.equal(results[0]) for each in results)
    assert issued == ["all_gather"] * count + ["all_reduce"]


@pytest.mark.parametrize(
    ("tokens", "tp", "rows"),
    [
        (8192, 8, 2048),
        (8192, 4, 1024),
        (8191, 4, 1024),
        (8192, 1, 1024),
        (16384, 4, 2048),
        (2**17, 4, 4096),
        (100, 4, 100),
    ],
)
def test_chunk_sizes_for_llama_3(tokens, tp, rows):
    assert chunks.chunk_rows(tokens, 4096, 2 * 128256 // tp) == rows


def mean_loss_and_gradients(head, targets, scale):
    shares = torch.full(targets.shape, 1 / len(targets), device=targets.device)
    needs = Needs(True, True, head.bias is not None)
    statistics, gradients = head.statistics_and_gradients(targets, torch.stack([shares, -shares, 0 * shares]), needs)
    return (statistics[0] - statistics[1]).mean(), gradients.finish(head, shares.new_full((), scale))


def assert_as_good_as_torch(tokens, width, size, dtype, transform, biased=False, scale=1.0):
    """Against float32, the error is within 2.5 times that of plain PyTorch in the same type."""
    torch.manual_seed(0)
    shapes = [(tokens, width), (size, width), (size,)][: 2 + biased]
    operands = [(torch.randn(shape, device=DEVICE) * width**-0.25).to(dtype) for shape in shapes]
    targets = torch.randint(size, (tokens,), device=DEVICE)

    def by_torch(dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in operands]
        log_sum_exp, picked, _ = statistics_of(F.linear(*leaves).float(), targets, transform)
        loss = (log_sum_exp - picked).mean()
        return loss.detach(), torch.autograd.grad(loss * scale, leaves)

    head = Head(*operands[:2], operands[2] if biased else None, Vocabulary(size, 0, size), transform)
    loss, gradients = mean_loss_and_gradients(head, targets, scale)
    (_, exact), (plain_loss, plain) = by_torch(torch.float32), by_torch(dtype)
    torch.testing.assert_close(loss, plain_loss, rtol=1e-4, atol=0)
    for ours, theirs, true in zip(gradients, plain, exact, strict=False):
        assert ours.dtype == dtype
        assert (ours.float() - true).norm() <= 2.5 * (theirs.float() - true).norm() + 1e-5 * true.norm()


@pytest.mark.parametrize(
    ("tokens", "dtype", "scale"),
    [(128, torch.bfloat16, 1.0), (2048, torch.bfloat16, 1.0), (256, torch.float16, 2.0**16)],
    ids=["narrow sums", "wide sums", "float16"],
)
def test_many_chunks_lose_no_accuracy(tokens, dtype, scale):
    with mock.patch.object(chunks, "CHUNK_BYTES", 1):
        assert_as_good_as_torch(tokens, 16, 1001, dtype, Transform(), biased=True, scale=scale)


def test_float16_gradients_do_not_overflow_before_the_loss_scale_is_known():
    x, weight = torch.full((4096, 2), 200.0, device=DEVICE).half(), torch.zeros(3, 2, device=DEVICE).half()
    head = Head(x, weight, None, Vocabulary(3, 0, 3), Transform())
    _, (_, grad, _) = mean_loss_and_gradients(head, torch.zeros(4096, dtype=torch.long, device=DEVICE), 3.0)
    torch.testing.assert_close(grad[:, 0].cpu(), torch.tensor([-400.0, 200, 200]).half())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "width", "size", "dtype", "transform", "options"),
    [
        (8192, 4096, 32064, torch.bfloat16, Transform(), {}),
        (2048, 3584, 256000, torch.bfloat16, Transform(30.0, 1 / 30), {"scale": 1 / 3}),
        (8191, 768, 50257, torch.bfloat16, Transform(0.5), {"biased": True}),  # sums in float32
        (4096, 1024, 16033, torch.float16, Transform(), {"biased": True, "scale": 2.0**16}),
        (1000, 256, 50257, torch.float32, Transform(), {}),
    ],
    ids=["llama", "gemma", "gpt2", "float16", "float32"],
)
def test_real_sizes(tokens, width, size, dtype, transform, options):
    assert_as_good_as_torch(tokens, width, size, dtype, transform, **options)


@pytest.mark.gpu
def test_a_chunk_may_have_more_than_2_to_the_31_logits():
    rows, size = 8400, 256000
    logits = torch.zeros(rows, size, dtype=torch.bfloat16, device="cuda")
    targets, found = torch.full((rows,), size - 1, device="cuda"), torch.empty(1, 3, rows, device="cuda")
    logits[-1, -1] = 30
    Triton.statistics(logits, targets, 0, Transform(), found[0])
    assert found[0, :, -1].tolist() == pytest.approx([30, 30, 30])
    Triton.gradient(logits, targets, 0, Transform(), found[:, 0], torch.ones(3, rows, device="cuda"))
    assert logits[-1, -2:].tolist() == [1, 3]
    assert Triton.rescale(logits, torch.tensor(2.0, device="cuda"), logits.dtype)[-1, -1] == 6
