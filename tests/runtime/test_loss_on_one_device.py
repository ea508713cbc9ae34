"""The fused loss without a process group: its reads of the device, its memory, and trl's kernel."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from logit_uses import (
    BATCH,
    FUSED,
    LENGTH,
    VOCABULARY,
    Model,
    assert_same_step,
    log_probabilities,
    mean_loss,
    never_made,
    outside,
    small_chunks,
    uneven,
)
from testbed import compare

import autotp
from autotp.runtime.loss import chunks, trl_internals
from autotp.runtime.loss.ledger import Habits
from autotp.runtime.loss.logits import Logits
from autotp.runtime.loss.product import Product
from autotp.runtime.loss.tokens import Tokens


def operands_on(device, dtype=torch.float32, tokens=BATCH * LENGTH, width=16, size=VOCABULARY):
    torch.manual_seed(0)
    shapes = (tokens, width), (size, width)
    return [(torch.randn(shape, device=device) * width**-0.25).to(dtype).requires_grad_() for shape in shapes]


def postponed(x, weight, tokens=(BATCH, LENGTH)):
    vocabulary = chunks.Vocabulary(len(weight), 0, len(weight))
    return Logits.of(Product(x, weight, None, vocabulary, Tokens(len(x)), Habits(), lambda piece: piece), tokens)


@pytest.mark.parametrize("name", ["mean", "capped", "shifted", "z_loss", "label_smoother", "row_by_row"])
def test_no_value_is_read_from_the_device(name):
    x, weight = operands_on("meta")
    with never_made():
        FUSED[name][0](postponed(x, weight), torch.empty(BATCH, LENGTH, dtype=torch.long, device="meta")).backward()
    assert (x.grad.shape, weight.grad.shape) == (x.shape, weight.shape)


def test_forward_and_backward_have_a_profiler_range():
    loss_of = functools.partial(mean_loss, postponed(*operands_on("cpu")), torch.ones(BATCH, LENGTH).long())
    assert len(compare.profiled(lambda: loss_of().backward(), "autotp::loss")) == 2


def test_the_kernel_of_trl_is_not_given_logits_for_log_probabilities():
    """trl takes its kernel only on a GPU. Here it is told to anyway."""
    utils = pytest.importorskip("trl.trainer.utils")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (x, weight), labels = operands_on(device), torch.randint(VOCABULARY, (BATCH, LENGTH - 1), device=device)
    options = {"temperature": 0.7, "row_mask": labels % 3 > 0}
    plain = F.linear(x, weight).view(BATCH, LENGTH, -1)[:, :-1]
    expected = log_probabilities(plain / 0.7, labels)[..., 0] * options["row_mask"]
    kernel = mock.Mock(return_value=("log-probabilities", "entropy"))
    with mock.patch.multiple(
        utils, _supports_trl_loss_kernel=lambda logits, *_: logits.stride(-1) == 1, _fused_logprob_entropy=kernel
    ):
        trl_internals.go_before(Logits)
        with never_made():
            found = utils.selective_log_softmax(postponed(x, weight)[:, :-1], labels, **options)
        assert utils.selective_log_softmax_and_entropy(postponed(x, weight)[:, :-1], labels)[1] == "entropy"
    torch.testing.assert_close(kernel.call_args.args[0], plain)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(uneven(each), (x, weight)) for each in (found, expected)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_fused_use_on_one_device(device):
    reference, ids = Model().to(device), torch.randint(VOCABULARY, (1, BATCH, LENGTH), device=device)
    model = autotp.compile(copy.deepcopy(reference), inductor=False, lazy_logits=True)
    with small_chunks(), never_made():
        for name in sorted(FUSED.keys() - {"trl"}):
            assert_same_step(model, reference, ids, functools.partial(outside, use=FUSED[name][0]), name)


@pytest.mark.gpu
def test_a_rank_of_llama_3_never_waits_and_holds_one_chunk():
    x, weight = operands_on("cuda", torch.bfloat16, 8192, 4096, 32064)
    labels = torch.randint(32064, (8192,), device="cuda")
    for mode in ("default", "error"):
        x.grad = weight.grad = None
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_sync_debug_mode(mode)
        try:
            F.cross_entropy(postponed(x, weight, (8192,)).float(), labels).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before <= x.nbytes + weight.nbytes + chunks.CHUNK_BYTES + 2**23
