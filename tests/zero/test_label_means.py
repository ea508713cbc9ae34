"""Under dp every label weighs the same: the gradients are those of one process that has all ranks' rows."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from testbed import axes, compare, models
from testbed.compare import assert_close, assert_same_gradients, build
from testbed.ranks import as_under_torchrun
from torch import nn
from torch.utils.checkpoint import checkpoint

import autotp
from autotp.core.mesh import local_device

CLASSES = 24
WEIGHTS = torch.linspace(0.5, 2, CLASSES)


def per_label(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


def in_place(logits, labels):
    loss = F.cross_entropy(logits, labels, reduction="sum")
    loss /= (labels >= 0).sum()
    return loss


def by_hand(logits, labels):
    mask = (labels >= 0).float()
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[:, None])[:, 0]
    return -(picked * mask).sum() / mask.sum().clamp(min=1)


def skipping(logits, labels):
    return F.cross_entropy(logits, labels) if (labels >= 0).any() else logits.sum() * 0


def picked(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[:, None])[:, 0]


def checkpointed(loss):
    return functools.partial(checkpoint, loss, use_reentrant=True)


LOSSES = {
    "cross-entropy": F.cross_entropy,
    "skipped without labels": skipping,
    "smoothed": nn.CrossEntropyLoss(label_smoothing=0.1),
    "class weights": lambda x, y: F.cross_entropy(x, y, WEIGHTS.to(x.device)),
    "nll": lambda x, y: F.nll_loss(x.log_softmax(-1), y),
    "with an auxiliary loss": lambda x, y: F.cross_entropy(x, y) + x.square().mean(),
    "two means": lambda x, y: F.cross_entropy(x, y) + 0.3 * F.cross_entropy(x[:, :-1], y.where(y % 2 == 0, -100)),
    "regression": lambda x, y: F.mse_loss(x[y >= 0, 0], y[y >= 0].float()),
    "masked mean": lambda x, y: per_label(x, y)[y >= 0].mean(),
    "sum over count": lambda x, y: per_label(x, y).sum() / (y >= 0).sum(),
    "sum over number": lambda x, y: F.cross_entropy(x, y, reduction="sum") / int((y >= 0).sum()),
    "in place": in_place,
    "by hand": by_hand,
    "mean by hand": lambda x, y: picked(x, y)[y >= 0].mean(),
    "squared error by hand": lambda x, y: torch.mean((x[:, 0] - y)[y >= 0] ** 2),
    "by hand over a number": lambda x, y: (picked(x, y) * (y >= 0)).sum() / max(int((y >= 0).sum()), 1e-9),
    "one packed row": lambda x, y: F.cross_entropy(x, y[None][0]) / 4,
    "in a checkpoint": checkpointed(F.cross_entropy),
    "by hand in a checkpoint": lambda x, y: checkpointed(lambda *a: 2 * by_hand(*a))(x, y) + x.square().mean(),
}


class Tagger(nn.Module):
    def __init__(self, loss=F.cross_entropy):
        super().__init__()
        self.body, self.head, self.loss = models.Mlp(), nn.Linear(16, CLASSES), loss

    def forward(self, x, labels):
        return self.loss(self.head(self.body(x)).flatten(0, 1), labels.flatten())


def rows(*counts):
    """A row of 12 tokens for each dp rank, with that many labels."""
    x, labels = torch.randn(len(counts), 12, 16), torch.randint(CLASSES - 1, (len(counts), 12))
    labels[:, -1] = 0
    for row, count in zip(labels, counts, strict=True):
        row[: 12 - count] = -100
    return x.to(local_device()), labels.to(local_device())


def own(model, *batch):
    return [each[[autotp.topology(model).dp_rank]] for each in batch]


def pair(loss=F.cross_entropy, compiled=False, **options):
    reference = Tagger(loss).to(local_device())
    make = autotp.compile if compiled else autotp.shard
    return make(copy.deepcopy(reference), inductor=False, **options), reference


def check(model, reference, *counts, tolerance=compare.TOLERANCE):
    batch = rows(*counts)
    loss = compare.step(model, own(model, *batch))
    compare.step(reference, batch)
    assert_same_gradients(model, reference, tolerance)
    if counts[autotp.topology(model).dp_rank]:
        assert_close(loss, reference(*own(model, *batch)).detach(), "the rank's own loss", tolerance)


def kinds_of_mean(names, **options):
    for name in names:
        model, reference = pair(LOSSES[name], **options)
        for counts in ((11, 0), (11, 2), (0, 5), (3, 3)):
            try:
                check(model, reference, *counts)
            except AssertionError as error:
                raise AssertionError(f"{name} with {counts} labels: {error}") from None


@pytest.mark.parametrize("stage", [0, 3])
def test_each_kind_of_mean(ranks, stage):
    ranks(2, kinds_of_mean, list(LOSSES), zero=stage)


def test_a_mean_inside_a_region(ranks):
    ranks(2, kinds_of_mean, ["smoothed", "by hand"], compiled=True, zero=2)


@pytest.mark.gpu
def test_on_gpus(ranks):
    ranks(2, kinds_of_mean, ["two means", "skipped without labels", "sum over number"], zero=1)


class Regression(nn.Module):
    """Its loss is in the block, so a compiled graph would hold it."""

    def __init__(self, loss):
        super().__init__()
        self.body, self.loss = models.Mlp(), loss

    def forward(self, x, targets):
        return self.loss(self.body(x), targets)


def row_means(prediction, targets):
    return [F.mse_loss(row[each > 0], each[each > 0]) for row, each in zip(prediction, targets, strict=True)]


OVER_ROWS = {
    "by hand": lambda x, y: (x - y).abs().mean(),
    "by hand over a number": lambda x, y: (x - y).square().sum() / len(y),
    "stacked": lambda x, y: torch.stack(row_means(x, y)).mean(),
    "summed": lambda x, y: sum(row_means(x, y)) / len(y),
    "indexed": lambda x, y: sum((x[row] - y[row])[y[row] > 0].abs().mean() for row in range(len(y))) / len(y),
}


def unequal_rows(names, make):
    for name in names:
        reference = Regression(OVER_ROWS[name])
        model = make(copy.deepcopy(reference), inductor=False)
        for cut, size in ((1, 4), (2, 4), (130, 135)) if make is autotp.shard else ((2, 5),):
            batch = torch.randn(size, 3, 16), torch.randn(size, 3, 16)
            compare.step(model, [each.tensor_split([cut])[dist.get_rank()] for each in batch])
            compare.step(reference, batch)
            assert_same_gradients(model, reference)


def test_rows_weigh_the_same_where_the_model_averages_them(ranks):
    ranks(2, unequal_rows, list(OVER_ROWS), autotp.shard)
    ranks(2, unequal_rows, ["by hand", "by hand over a number"], autotp.compile)


def refused():
    model, _ = pair(checkpointed(lambda x, y: F.cross_entropy(x, y) + x.square().mean()))
    with pytest.raises(autotp.UsageError, match=r"hides a mean over labels.*use_reentrant=False"):
        model(*own(model, *rows(11, 2)))
    model, _ = pair(lambda x, y: sum(F.cross_entropy(x, y) for _ in range(128)))
    with pytest.raises(autotp.UsageError, match="128 means over labels"):
        model(*own(model, *rows(11, 2))).backward()


def test_means_that_cannot_be_weighed_are_refused(ranks):
    ranks(2, refused)


def compiled_by_the_model():
    model, reference = pair(torch.compile(lambda x, y: F.cross_entropy(x.float(), y) * 2, backend="eager"))
    check(model, reference, 11, 2)


def test_a_loss_that_the_model_compiles(ranks):
    ranks(2, compiled_by_the_model)


def in_float16():
    model, reference = pair(zero=3, dtype=autotp.Precision(torch.float16, initial_scale=256))
    for counts in ((11, 2), (0, 5)):
        check(model, reference, *counts, tolerance=5e-3)


def test_float16(ranks):
    ranks(2, in_float16)


def weighted_by_the_script():
    for loss in (F.cross_entropy, skipping):
        model, reference = pair(loss)
        for counts in ((11, 2), (11, 0)):
            batch = rows(*counts)
            model.zero_grad()
            (model(*own(model, *batch)) * 2 * counts[dist.get_rank()] / sum(counts)).backward()
            compare.step(reference, batch)
            assert_same_gradients(model, reference)
    # Of two forwards in one backward, the script weights only the first.
    first, second = rows(11, 2), rows(1, 7)
    model.zero_grad(), reference.zero_grad()
    (model(*own(model, *first)) * 2 * (11, 2)[dist.get_rank()] / 13 + model(*own(model, *second))).backward()
    (reference(*first) + reference(*second)).backward()
    assert_same_gradients(model, reference)


def test_a_script_that_weights_is_not_weighted_twice(ranks):
    ranks(2, weighted_by_the_script)


def accumulating(stage):
    model, reference = pair(skipping, zero=stage)
    for ends_held in (False, True, False):
        model.zero_grad(), reference.zero_grad()
        for micro, counts in enumerate([(0, 4), (11, 2), (1, 9)]):
            batch = rows(*counts)
            with autotp.no_sync(model) if micro < 2 or ends_held else contextlib.nullcontext():
                model(*own(model, *batch)).backward()
            reference(*batch).backward()
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_no_sync_changes_no_number(ranks, stage):
    ranks(2, accumulating, stage)


def unequal_numbers():
    model, reference = pair()
    for lengths, ends_held in (((3, 1), False), ((1, 2), False), ((1, 3), True), ((2, 2), False)):
        model.zero_grad(), reference.zero_grad()
        length = lengths[dist.get_rank()]
        for micro in range(max(lengths)):
            x, labels = rows(11, 2 + micro)
            if micro < length:
                with autotp.no_sync(model) if micro < length - 1 or ends_held else contextlib.nullcontext():
                    model(*own(model, x, labels)).backward()
            present = [rank for rank in range(2) if micro < lengths[rank]]
            (reference(x[present], labels[present]) * len(present) / 2).backward()
        assert_same_gradients(model, reference)


def test_ranks_may_hold_back_unequal_numbers_of_micro_batches(ranks):
    ranks(2, unequal_numbers)


def leaving_the_order():
    """With tp, the other dp rank is in its backward by the time this one has left the order."""
    reference, _ = build("llama", vocab=101)
    model, ids = autotp.shard(copy.deepcopy(reference), 2, zero=3), torch.randint(3, 101, (2, 12))
    labels = ids.where(torch.arange(12) < torch.tensor([[11], [3]]), -100)
    batch = dict(zip(("input_ids", "labels"), own(model, ids, labels), strict=True))
    for _ in range(2):
        compare.step(model, batch)
    layers = model.model.layers
    with pytest.raises(autotp.UsageError, match="same modules in the same order"):
        model.config.num_hidden_layers = len(layers) - autotp.topology(model).dp_rank
        compare.step(model, batch)
    model.config.num_hidden_layers = len(layers)
    compare.step(model, batch)
    compare.step(reference, {"input_ids": ids, "labels": labels})
    assert_same_gradients(model, reference)


@pytest.mark.slow
def test_a_rank_that_leaves_the_order_of_blocks_hangs_none(ranks):
    ranks(4, leaving_the_order)


def under_the_engine():
    reference, batch = Tagger().to(local_device()), rows(11, 2)
    config = {"train_micro_batch_size_per_gpu": 1}
    engine, *_ = autotp.initialize(model=copy.deepcopy(reference), config=config, inductor=False)
    engine.backward(engine(*own(engine, *batch)))
    for row in range(2):
        (reference(*(each[[row]] for each in batch)) / 2).backward()
    assert_same_gradients(engine.module, reference)


def test_deepspeeds_engine_keeps_the_mean_of_means(ranks):
    ranks(2, under_the_engine)


def language_model(name, compiled, extra=None, **options):
    reference, _ = build(name, vocab=101)
    model = (autotp.compile if compiled else autotp.shard)(copy.deepcopy(reference), inductor=False, **options)
    ids = torch.randint(3, 101, (2, 12))
    for count in (2, 0):
        labels = ids.clone()
        labels[1, : 12 - count] = -100
        batches = [{"input_ids": ids[[row]], "labels": labels[[row]]} | (extra or {}) for row in range(2)]
        if extra:  # a router's balancing loss is a micro-batch's own
            return axes.assert_same_step_over_dp(model, reference, batches)
        compare.step(model, batches[autotp.topology(model).dp_rank])
        compare.step(reference, {"input_ids": ids, "labels": labels})
        assert_same_gradients(model, reference)


def test_the_fused_head_loss(ranks):
    ranks(2, language_model, "llama", compiled=True, zero=3)


def test_beside_ep_with_a_balancing_loss(ranks):
    ranks(2, language_model, "mixtral", False, {"output_router_logits": True}, ep=2)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("axis", ["tp", pytest.param("cp", marks=pytest.mark.slow)])
def test_beside_another_axis(ranks, axis, compiled):
    ranks(4, language_model, "llama", compiled, zero=3, **{axis: 2})


def trainer_on_t5(folder):
    """T5 is given ``num_items_in_batch``, and ignores it."""
    reference, _ = build("t5", vocab=101)
    ids = torch.randint(3, 101, (4, 12))
    labels = ids.where(torch.arange(12) < torch.tensor([[11], [2], [1], [7]]), -100)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=1,
        logging_steps=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    dataset = [{"input_ids": each, "labels": targets} for each, targets in zip(ids, labels, strict=True)]
    model = autotp.shard(copy.deepcopy(reference))
    trainer = autotp.trainer(transformers.Trainer)(model, arguments, train_dataset=dataset)
    trainer.train()
    factor = 1 if trainer.model_accepts_loss_kwargs else 0.5
    loss = factor * sum(reference(input_ids=ids[part], labels=labels[part]).loss for part in (slice(2), slice(2, 4)))
    loss.backward()
    assert_close(torch.tensor(trainer.state.log_history[0]["loss"]), loss.detach(), "the logged loss")
    torch.optim.SGD(reference.parameters(), lr=1.0).step()
    compare.assert_same_weights(model, reference)


def launched(function, *args):
    with as_under_torchrun():
        function(*args)


def test_trainer_on_t5(ranks, tmp_path):
    ranks(2, launched, trainer_on_t5, tmp_path)
