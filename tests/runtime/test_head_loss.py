"""The output head fused with the loss, and every other use of its logits, on real ranks against plain PyTorch."""

import collections
import contextlib
import copy
import functools
import importlib.util
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from testbed import compare, models
from torch import nn
from torch.utils.checkpoint import checkpoint

import autotp
from autotp.runtime.logits import Logits
from autotp.runtime.loss import chunks, trl_internals
from autotp.runtime.loss.ledger import Habits
from autotp.runtime.loss.product import Product

VOCABULARY, BATCH, LENGTH = 107, 3, 8
CHUNKS = 6  # of 4 tokens, which is a quarter of the width


def small_chunks():
    return mock.patch.object(chunks, "CHUNK_BYTES", 1)


def never_made():
    return mock.patch.object(Product, "make", side_effect=AssertionError("the logits were made"))


def uneven(x):
    """A sum that gives each element another gradient."""
    return (x * torch.arange(1, x.numel() + 1, device=x.device).cos().view(x.shape)).sum()


def mean_loss(logits, labels, **options):
    return F.cross_entropy(logits.float().view(-1, VOCABULARY), labels.flatten(), **options)


def ignoring(labels):
    return labels.where(labels % 3 > 0, -100)


def log_probabilities(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[..., None])


def shifted(logits, labels):
    return mean_loss(logits[..., :-1, :].contiguous(), labels[:, 1:])


def label_smoother(logits, labels):
    from transformers.trainer_pt_utils import LabelSmoother

    return LabelSmoother(0.2)({"logits": logits}, ignoring(labels), shift_labels=True)


def selective(logits, labels):
    from trl.trainer.utils import selective_log_softmax

    return uneven(selective_log_softmax(logits[:, :-1] / 0.7, labels[:, 1:]))


def row_by_row(logits, labels):
    return uneven(torch.stack([log_probabilities(*each) for each in zip(logits, labels, strict=True)]))


def divided_in_place(logits, labels):
    logits = logits[:, 1:]
    logits /= 0.7
    logits.mul_(1.5)
    return uneven(log_probabilities(logits, labels[:, 1:]))


def with_a_metric(logits, labels):
    with torch.no_grad():
        metric = log_probabilities(logits, labels).mean()
    return mean_loss(logits, labels) * metric


def masked(logits, labels):
    mask = torch.arange(BATCH * LENGTH, device=labels.device).view(BATCH, LENGTH) % 3 > 0
    return F.cross_entropy(logits[mask], labels[mask])


# Each use, the chunks whose statistics it gathers, and its products of a chunk in a steady step.
FUSED = {
    "mean": (mean_loss, 6, 18),
    "sum": (lambda z, y: mean_loss(z, ignoring(y), reduction="sum") / 7, 6, 18),
    "ignore_index": (lambda z, y: mean_loss(z, y.where(y % 2 > 0, 4), ignore_index=4), 6, 18),
    "none": (lambda z, y: uneven(mean_loss(z, ignoring(y), reduction="none", label_smoothing=0.1)), 6, 24),
    "smoothed": (lambda z, y: mean_loss(z, ignoring(y), label_smoothing=0.2), 6, 18),
    "scaled": (lambda z, y: mean_loss(0.5 * z / 3, y), 6, 18),
    "capped": (lambda z, y: mean_loss(torch.tanh(z / 0.8) * 0.8, y, label_smoothing=0.1), 6, 18),
    "shifted": (shifted, 6, 18),
    "masked": (masked, 4, 12),
    "transposed": (lambda z, y: nn.CrossEntropyLoss()(z.transpose(1, 2), y), 6, 18),
    "nll": (lambda z, y: F.nll_loss(F.log_softmax(z, dim=-1).flatten(0, 1), y.flatten()), 6, 18),
    "z_loss": (lambda z, y: mean_loss(z, ignoring(y)) + 0.1 * z.logsumexp(dim=-1).square().mean(), 6, 24),
    "log_probabilities": (lambda z, y: uneven(log_probabilities((z.tanh() * 3).float() / 0.7, y)), 6, 24),
    "picked_first": (lambda z, y: uneven(z.gather(2, y[..., None]) - torch.logsumexp(z, 2, keepdim=True)), 6, 24),
    "picked_last": (lambda z, y: uneven(z.logsumexp(-1) - z.take_along_dim(y[..., None], -1)[..., 0]), 12, 30),
    "mean_logit": (lambda z, y: uneven(z.mean(-1)) + uneven((-z.log_softmax(-1)).mean(-1)), 6, 24),
    "two_targets": (lambda z, y: mean_loss(z, y) - uneven(log_probabilities(z, y.flip(0))), 12, 42),
    "loss_by_parts": (lambda z, y: sum(map(mean_loss, z.chunk(3), y.chunk(3))), 6, 24),
    "last_token": (lambda z, y: F.cross_entropy(z[:, -1], y[:, -1]), 1, 3),
    "label_smoother": (label_smoother, 6, 24),
    "row_by_row": (row_by_row, 6, 24),
    "divided_in_place": (divided_in_place, 6, 24),
    "with_a_metric": (with_a_metric, 12, 24),
}
if importlib.util.find_spec("trl"):
    FUSED["trl"] = (selective, 6, 24)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def written_through_a_view(logits, labels):
    flat = logits.view(-1, VOCABULARY)
    logits[:, 1:].mul_(0.5)
    return F.cross_entropy(flat, labels.flatten())


def written_after_a_copy(logits, labels):
    half = logits / 2
    logits.add_(torch.arange(VOCABULARY) / 50)
    return mean_loss(half, labels) + mean_loss(logits, labels)


def function_after_a_write(logits, labels):
    logits.div_(3)
    return mean_loss(Doubled.apply(logits[:, 1:]), labels[:, 1:])


def through_a_hooked_module(logits, labels):
    module = nn.Identity()
    module.register_full_backward_hook(lambda module, inputs, outputs: (outputs[0] * 3,))
    return mean_loss(module(logits), labels)


MADE = {
    "and_more": lambda z, y: mean_loss(z, y) + z.square().mean(),
    "function": lambda z, y: mean_loss(Doubled.apply(z), y),
    "function_of_derived": lambda z, y: uneven(Doubled.apply((z / 2).tanh()[:, 1:].log_softmax(-1).unbind()[1])),
    "function_after_a_write": function_after_a_write,
    "written_through_a_view": written_through_a_view,
    "written_after_a_copy": written_after_a_copy,
    "some_classes": lambda z, y: F.cross_entropy(z[..., :60].flatten(0, 1), y.flatten() % 60),
    "over_tokens": lambda z, y: uneven(z.log_softmax(1).gather(-1, y[..., None])) + uneven(z.logsumexp(0)),
    "several_picks": lambda z, y: uneven(z.log_softmax(-1).gather(-1, torch.stack([y, y // 2], -1))),
    "class_weights": lambda z, y: mean_loss(z, y, weight=torch.arange(1.0, VOCABULARY + 1)),
    "capped_twice": lambda z, y: mean_loss(z.tanh().tanh(), y),
    "checkpointed": lambda z, y: checkpoint(mean_loss, z / 2, y, use_reentrant=False),
    "reentrant": lambda z, y: checkpoint(mean_loss, z / 2, y, use_reentrant=True),
    "reciprocal": lambda z, y: uneven((0.1 / z).clamp(-1, 1)),
    "compiled": lambda z, y: torch.compile(mean_loss, backend="eager")(z, y) + uneven(z),
    "hooked": through_a_hooked_module,
}


class Model(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.table, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY, bias=not tied)
        self.blocks = nn.ModuleList([nn.LayerNorm(16), models.Mlp()])
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids, use=None):
        logits = self.head(self.blocks[1](self.blocks[0](self.table(ids))))
        return logits if use is None else (use(logits, ids.roll(1)), logits)


def inside(model, ids, use):
    return model(ids, use)[0]


def outside(model, ids, use):
    return use(model(ids), ids.roll(1))


def pair(tp, tied=False, **options):
    """A compiled model, its reference, and a batch for each dp rank."""
    reference = Model(tied)
    batches = torch.randint(VOCABULARY, (dist.get_world_size() // tp, BATCH, LENGTH))
    model = compare.compiled_copy(reference, tp, example_inputs=(batches[0],), **{"lazy_logits": True} | options)
    return model, reference, batches


def step(model, batches, loss_of, factor=1):
    model.zero_grad()
    losses = [loss_of(model, ids) for ids in batches]
    (sum(losses) / len(losses) * factor).backward()
    return torch.stack(losses).detach()


def assert_same_step(model, reference, batches, loss_of, name, tolerance=compare.TOLERANCE):
    mine = slice(autotp.topology(model).dp_rank, autotp.topology(model).dp_rank + 1)
    try:
        loss = step(model, batches[mine], loss_of)
        compare.assert_close(loss, step(reference, batches, loss_of)[mine], "loss", tolerance)
        compare.assert_same_gradients(model, reference, tolerance)
    except Exception as error:
        raise AssertionError(f"in {name}") from error
    return loss


def head_work(function):
    """The collectives by kind, and the tokens of each product with the head's weight or its gradient."""
    collectives, tokens = collections.Counter(), []
    for event in compare.profiled(function, r"gloo:|aten::(add)?mm$"):
        if event.name().startswith("gloo:"):
            collectives[event.name()[5:]] += event.dtypes() == ["float"] and len(event.shapes()[0]) > 1
            continue
        left, right = event.shapes()[1:3] if "add" in event.name() else event.shapes()[:2]
        if {*left, *right} & {VOCABULARY, 53, 54}:
            tokens.append(min(*left, *right, key=lambda size: size in (16, 53, 54, VOCABULARY)))
    return collectives, tokens


@small_chunks()
def fused_uses(tp, where, tied, names, **options):
    model, reference, batches = pair(tp, tied, **options)
    mine = batches[autotp.topology(model).dp_rank][None]
    for name in names:
        use, gathers, products = FUSED[name]
        loss_of = functools.partial(where, use=use)
        assert_same_step(model, reference, batches, loss_of, name)  # with the habits of the last use
        loss = assert_same_step(model, reference, batches, loss_of, name)
        collectives, tokens = head_work(functools.partial(step, model, mine, loss_of))
        assert (len(tokens), max(tokens) <= 4) == (products, True), (name, tokens)
        if tp > 1:
            compare.assert_same_on_all_ranks(loss, name)
            assert collectives["all_gather"] == gathers, (name, collectives)
            # The table's and the block's in forward; the head's and the block's in backward.
            assert collectives["all_reduce"] == 4 + (name == "two_targets"), (name, collectives)


SOME = ["mean", "capped", "shifted", "z_loss", "row_by_row", "divided_in_place"]


@pytest.mark.parametrize(
    ("tp", "where", "tied", "names", "options"),
    [
        (2, inside, False, list(FUSED), {}),
        (2, outside, True, SOME, {}),
        (1, inside, True, SOME, {"zero": autotp.Zero(3, param_persistence_threshold=0)}),
        (1, outside, False, SOME, {"zero": autotp.Zero(3, param_persistence_threshold=0)}),
    ],
    ids=["tp-inside", "tp-outside-tied", "zero-inside-tied", "zero-outside"],
)
def test_uses_that_never_make_the_logits(ranks, tp, where, tied, names, options):
    ranks(2, fused_uses, tp, where, tied, names, **options)


@small_chunks()
def made_uses(tp, **options):
    warnings.simplefilter("ignore", autotp.SlowPathWarning)  # some of these gather split logits
    model, reference, batches = pair(tp, **options)
    for where in (inside, outside):
        for name, use in MADE.items():
            assert_same_step(model, reference, batches, functools.partial(where, use=use), (name, where.__name__))


@pytest.mark.parametrize(("tp", "zero"), [(2, 0), (1, 3)])
def test_other_uses_make_them(ranks, tp, zero):
    ranks(2, made_uses, tp, zero=zero)


@small_chunks()
def narrow_types(tp, dtype):
    """Against float32, the error is that of plain PyTorch in the same type. Tiny gradients need the loss scale."""
    factor = 1e-5 if dtype == torch.float16 else 1
    model, exact, batches = pair(tp, dtype=autotp.Precision(dtype, initial_scale=2**22 if factor < 1 else 1))
    plain, mine = copy.deepcopy(exact).to(dtype), batches[autotp.topology(model).dp_rank][None]
    cases = [(inside, "mean"), (inside, "capped"), (outside, "shifted"), (outside, "row_by_row"), (outside, "function")]
    for where, name in cases:
        loss_of = functools.partial(where, use=FUSED[name][0] if name in FUSED else MADE[name])
        with never_made() if name in FUSED else contextlib.nullcontext():
            step(model, mine, loss_of, factor)
        step(exact, batches, loss_of, factor), step(plain, batches, loss_of)
        for (key, ours), theirs, true in zip(
            model.named_parameters(), plain.parameters(), exact.parameters(), strict=True
        ):
            error = (autotp.get_full_grad(ours) - true.grad).norm()
            assert error <= 2 * (theirs.grad.float() * factor - true.grad).norm(), (name, key)


@pytest.mark.parametrize(("tp", "dtype"), [(1, torch.float16), (2, torch.float16), (2, torch.bfloat16)])
def test_16_bit_types(ranks, tp, dtype):
    ranks(2, narrow_types, tp, dtype)


@small_chunks()
def under_autocast():
    model, reference, batches = pair(2)
    for name in ("mean", "none", "picked_first"):
        loss_of = torch.autocast("cpu", torch.bfloat16)(functools.partial(inside, use=FUSED[name][0]))
        loss = assert_same_step(model, reference, batches, loss_of, name, tolerance=0.03)
        assert loss.dtype == loss_of(reference, batches[0]).dtype
        assert max(head_work(functools.partial(step, model, batches, loss_of))[1]) <= 4


def test_autocast(ranks):
    ranks(2, under_autocast)


@small_chunks()
def over_time():
    model, reference, (ids,) = pair(2)

    def twice(model):
        loss = inside(model, ids, mean_loss)
        (3 * loss).backward(retain_graph=True)
        loss.backward()

    def two_forwards(model):
        (inside(model, ids, mean_loss) + 2 * inside(model, ids.flip(0), mean_loss)).backward()

    def checkpointed_head(model):
        hidden = model.table(ids)
        parts = zip(hidden.chunk(3), ids.chunk(3), strict=True)
        sum(
            checkpoint(lambda x, y: mean_loss(model.head(x), y), *part, use_reentrant=False) for part in parts
        ).backward()

    def nothing_counted(model):
        loss = inside(model, ids, lambda z, y: mean_loss(z, torch.full_like(y, -100)))
        assert loss.isnan()
        (loss + inside(model, ids, mean_loss)).backward()

    def frozen_head(model):
        model.head.weight.requires_grad_(False)
        inside(model, ids, mean_loss).backward()
        model.head.weight.requires_grad_(True)

    for script in (twice, two_forwards, checkpointed_head, nothing_counted, frozen_head):
        for each in (model, reference):
            each.zero_grad()
            script(each)
        compare.assert_same_gradients(model, reference)

    def by_hand(model):
        loss, logits = model(ids, mean_loss)
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad
        return logits

    def by_an_optimizer(model):
        inside(model, ids, mean_loss).backward()
        logits = model(ids)
        torch.optim.AdamW(model.head.parameters(), lr=0.5, fused=True).step()
        return logits

    def without_gradients(model):
        with torch.no_grad():
            logits = model(ids)
            model.head.weight.data *= 2
        assert not log_probabilities(logits, ids).requires_grad
        return logits

    for script in (by_hand, by_an_optimizer, without_gradients):
        compare.assert_close(script(model), script(reference), f"logits read after {script.__name__}")
    with torch.no_grad():
        assert max(head_work(lambda: outside(model, ids, log_probabilities))[1]) == 4
    with torch.inference_mode():
        assert type(model(ids)) is torch.Tensor


def test_several_backwards_and_late_reads(ranks):
    ranks(2, over_time)


@small_chunks()
def read_on_one_rank():
    model, reference, batches = pair(2, lazy_logits=False)
    with small_chunks():
        with pytest.warns(autotp.SlowPathWarning, match="lazy_logits=True"):
            trained = model(batches[0])
        with torch.no_grad():
            evaluated = model(batches[0])
    for logits in (trained, evaluated) if dist.get_rank() == 0 else ():
        compare.assert_close(logits, reference(batches[0]))


def test_logits_without_a_loss_are_whole_unless_asked_to_wait(ranks):
    ranks(2, read_on_one_rank)


def refusals():
    model, _, (ids,) = pair(2)
    for label in (VOCABULARY, -1):
        for use in (mean_loss, log_probabilities):
            with pytest.raises(IndexError):
                use(model(ids), ids.where(ids != ids[1, 1], label))
    _, logits = model(ids, mean_loss)
    with pytest.raises(autotp.UsageError, match="before computing the loss"):
        logits.retain_grad()
    logits = model(ids)
    logits.mul_(2)
    with pytest.raises(autotp.UsageError, match="changed in place"):
        Doubled.apply(logits)
    logits = model(ids)
    with torch.no_grad():
        model.head.weight.mul_(2)
    with pytest.raises(autotp.UsageError, match="Read them earlier"):
        mean_loss(logits, ids)


def test_refusals_reach_every_rank(ranks):
    ranks(2, refusals)


def architecture(name, tp):
    reference, batch = compare.build(name, vocab=VOCABULARY * 3)
    model = compare.compiled_copy(reference, tp)
    with never_made():
        compare.assert_same_step(model, reference, batch)


@pytest.mark.parametrize(("name", "tp"), [("gemma2", 2), ("cohere", 1)])
def test_models_that_cap_or_scale_their_logits(ranks, name, tp):
    ranks(tp, architecture, name, tp)


def operands_on(device, dtype=torch.float32, tokens=BATCH * LENGTH, width=16, size=VOCABULARY):
    torch.manual_seed(0)
    shapes = (tokens, width), (size, width)
    return [(torch.randn(shape, device=device) * width**-0.25).to(dtype).requires_grad_() for shape in shapes]


def postponed(x, weight, tokens=(BATCH, LENGTH)):
    vocabulary = chunks.Vocabulary(len(weight), 0, len(weight))
    return Logits.of(Product(x, weight, None, vocabulary, Habits(), lambda piece: piece), tokens)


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
