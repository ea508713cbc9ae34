"""What scripts do with logits, a small model to do it on, and how to compare it with plain PyTorch."""

import collections
import importlib.util
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from testbed import compare, models
from torch import nn
from torch.utils.checkpoint import checkpoint

import autotp
from autotp.runtime.data_parallel import keep_mean_of_means
from autotp.runtime.loss import chunks, reductions
from autotp.runtime.loss.product import Product

VOCABULARY, BATCH, LENGTH = 107, 3, 8
CHUNKS = 6  # of 4 tokens, which is a quarter of the width


def small_chunks():
    return mock.patch.object(chunks, "CHUNK_BYTES", 1)


def labels_unknown_to_the_host():
    """As in a script's own loop on a GPU, where the head runs at positions without a label too."""
    return mock.patch.object(reductions, "host_copy", return_value=None)


def never_made():
    return mock.patch.object(Product, "make", side_effect=AssertionError("the logits were made"))


def uneven(x):
    """A sum that gives each element another gradient. The factors are positive, or terms would cancel to rounding."""
    return (x * torch.arange(1, x.numel() + 1, device=x.device).cos().square().view(x.shape)).sum()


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
    keep_mean_of_means(model)  # as ``step`` does. tests/zero/test_label_means.py has the weighting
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
