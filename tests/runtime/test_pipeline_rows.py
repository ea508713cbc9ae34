"""Cutting a batch into micro-batches keeps the whole batch's numbers."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from marks import slow
from testbed import compare, pipelines
from torch import nn

import autotp
from autotp.runtime.pipeline.row_facts import RowFacts
from autotp.sharding.row_mixing import survey_rows


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())


class Pairwise(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.norm = way, nn.BatchNorm1d(8)
        self.blocks = nn.ModuleList(block() for _ in range(2))

    def forward(self, x):
        return (ACROSS_ROWS | BY_ROWS)[self.way](self.blocks[1](self.blocks[0](x)), self)


ACROSS_ROWS = {
    "contrastive": lambda y, _: F.cross_entropy(y[:, :4] @ y[:, 4:].T, torch.arange(len(y))),
    "distances": lambda y, _: (y[:, None] - y).square().mean(),
    "chosen and rejected": lambda y, _: F.logsigmoid(torch.sub(*y.chunk(2))).mean(),
    "every other": lambda y, _: F.logsigmoid(y[::2] - y[1::2]).mean(),
    "neighbours": lambda y, _: (y[1:] * y[:-1]).mean(),
    "rolled": lambda y, _: (y * y.roll(1, 0)).mean(),
    "softmax": lambda y, _: y.log_softmax(0)[:, 0].mean(),
    "centred": lambda y, _: (y - y.mean(0)).abs().mean(),
    "batch norm": lambda y, net: net.norm(y).sin().mean(),
    "rows last": lambda y, _: torch.stack([y, y.tanh()]),
    "dice": lambda y, _: 1 - 2 * (y[:, 0] * y[:, 1]).sum() / y.square().sum(),
    "root of a mean": lambda y, _: y.square().mean().sqrt(),
    "product of means": lambda y, _: (y[:, :4].mean(0) * y[:, 4:].mean(0)).sum(),
    "worst row": lambda y, _: y.square().sum(1).max(),
    "norm": lambda y, _: y.norm(),
    "variance": lambda y, _: y.var(0).mean(),
    "mean and sum": lambda y, _: y.square().mean() + y.sin().sum(),
    "sum and penalty": lambda y, net: y.square().sum() + net.blocks[1][0].weight.square().sum(),
    "all rows but one": lambda y, _: y.square().sum() / (len(y) - 1),
    "shares of a count": lambda y, _: (y / (y > 0).sum()).square().sum(),
    "mean of what a mask picks": lambda y, _: y[y > 0].square().mean(),
    "sum over a tensor of the rows": lambda y, _: y.square().sum() / torch.tensor(len(y)),
    "sum over a tensor of a constant": lambda y, _: y.square().sum() / torch.tensor(1000.0),
    "sum over a number that is read": lambda y, _: y.square().sum() / (1000 + int((y > 9).sum())),
    "sum times a number that is read": lambda y, _: -y.square().sum() * (1 + (y > 9).sum().item()),
    "half of the rows' sums": lambda y, _: sum(row.sum() for row in y) / 2,
    "rows by their numbers": lambda y, _: y[0] @ y[1],
    "from the first row": lambda y, _: (y - y[0]).square().mean(),
    "the last row": lambda y, _: y[-1:].square().mean(),
    "rows split apart": lambda y, _: -y.split(1)[1].sin().sum(),
    "no other number of rows": lambda y, _: y.square().mean() if len(y) < 9 else None.loss,
}
BY_ROWS = {
    "by itself": lambda y, _: y[torch.arange(len(y)), 3].square().mean(),
    "minus a sum": lambda y, _: -y.sigmoid().log().sum(),
    "difference of sums": lambda y, _: y.square().sum() - y.sin().sum(),
    "half a sum": lambda y, _: y.square().sum() / 2,
    "sum over a constant": lambda y, _: F.mse_loss(y, torch.ones_like(y), reduction="sum") / 1000,
    "mean of sums": lambda y, _: y.square().sum(0).mean(),
    "sum of means": lambda y, _: y.square().mean(0).sum(),
    "sum times a share": lambda y, _: y.square().sum() * (0.3 / len(y)),
    "mean times the rows": lambda y, _: y.square().mean() * len(y),
    "sum over the elements": lambda y, _: y.square().sum() / (y.numel() + 1e-8),
    "sum over a count": lambda y, _: (y * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "sum of what a mask picks": lambda y, _: -y[y > 0].square().sum(),
    "sum of selected": lambda y, _: y.masked_select(y > 0).square().sum() / 3,
    "sum over a buffer": lambda y, net: y.square().sum() / (net.norm.running_var[0] + 6),
    "a sum beside the loss": lambda y, _: (y.square().mean(), y.sin().sum()),
}


def _is_as_the_whole_batch(way, **options):
    reference, x = Pairwise(way), torch.randn(5 if way in BY_ROWS else 4, 8)
    model = pipelines.cut(reference, example_inputs=(x[:2],), **options)
    for call in range(2):  # the second runs backward within forward
        warns = way in ACROSS_ROWS and call == 0
        with pytest.warns(autotp.SlowPathWarning, match="in one piece") if warns else contextlib.nullcontext():
            outputs = model(x), reference(x)
        torch.testing.assert_close(*outputs)
        for output in outputs:
            sum(each.square().sum() for each in (output if isinstance(output, tuple) else [output])).backward()
        compare.assert_same_gradients(model, reference)


@pytest.mark.parametrize("way", ACROSS_ROWS)
def test_rows_that_depend_on_each_other_stay_together(ranks, way):
    ranks(2, _is_as_the_whole_batch, way)


@pytest.mark.parametrize("way", BY_ROWS)
def test_sums_are_added_and_means_are_averaged(ranks, way):
    ranks(2, _is_as_the_whole_batch, way)


@pytest.mark.parametrize("options", [{"micro_batches": 2}, slow({"compiled": True})], ids=str)
@pytest.mark.parametrize("way", ["sum of means", "sum over a constant"])
def test_so_they_are_under_other_options(ranks, way, options):
    ranks(2, _is_as_the_whole_batch, way, **options)


class WithTable(nn.Sequential):
    def __init__(self, way):
        super().__init__(block(), block())
        self.way = way

    def forward(self, x, table):
        if self.way == "standardised":
            return super().forward((x - table.mean(0)) / table.std(0)).square().mean()
        return (super().forward(x) @ table.T).logsumexp(1).mean()


def _with_table(way):
    reference, x, table = WithTable(way), torch.randn(4, 8), torch.randn(4, 8)
    model = pipelines.cut(reference)
    with pytest.warns(autotp.SlowPathWarning, match="in one piece"):
        model(x, table).backward()
    reference(x, table).backward()
    compare.assert_same_gradients(model, reference)


@pytest.mark.parametrize("way", ["classes", "standardised"])
def test_an_argument_that_has_the_size_of_the_rows_by_chance_is_not_cut(ranks, way):
    ranks(2, _with_table, way)


class Switched(nn.Sequential):
    """No guessed input reaches the code in which its rows meet."""

    def __init__(self):
        super().__init__(block(), block())
        self.centres = False

    def forward(self, x, targets=None, way="plain", weight=0.0):
        y = super().forward(x)
        if targets is not None:
            return 1 - 2 * (y * targets).sum() / (y.square() + targets.square()).sum()
        if self.centres or way == "centred" or weight or not self[1].training:
            y = y - y.mean(0)
        return y.abs().mean()


SWITCHES = {
    "targets": lambda _: {"targets": torch.linspace(0, 1, 32).view(4, 8)},
    "a word": lambda _: {"way": "centred"},
    "a number": lambda _: {"weight": 0.5},
    "an attribute": lambda model: setattr(model, "centres", True) or {},
    "a layer's mode": lambda model: model[1].eval() and {},
}


def _after_a_switch(switch):
    reference, x, rows = Switched(), torch.randn(4, 8), []
    model = pipelines.cut(reference)
    for layer in model:
        layer.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    for each in (model, reference):
        each(x).backward()
    assert set(rows) == {1}
    with pytest.warns(autotp.SlowPathWarning, match="in one piece"):
        for each in (model, reference):
            each(x, **SWITCHES[switch](each)).backward()
    compare.assert_same_gradients(model, reference)


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_kind_of_call_is_traced(ranks, switch):
    ranks(2, _after_a_switch, switch)


def _in_a_copy():
    reference, x = Pairwise("dice"), torch.randn(4, 8)
    model = copy.deepcopy(pipelines.cut(reference, example_inputs=(x,)))
    with pytest.warns(autotp.SlowPathWarning, match="in one piece"):
        model(x).backward()
    reference(x).backward()
    compare.assert_same_gradients(model, reference)


def test_so_is_a_copy_of_the_model(ranks):
    ranks(2, _in_a_copy)


class Placed(nn.Sequential):
    def __init__(self):
        super().__init__(block(), block())

    def forward(self, x, positions):
        return super().forward(x + positions[:, None]).square().mean()


def _as_many_rows_as_tokens():
    reference, x, positions = Placed(), torch.randn(4, 4, 8), torch.arange(4.0)
    model = pipelines.cut(reference, example_inputs=(x[:2], positions))
    with pytest.warns(autotp.SlowPathWarning, match="argument 1 may count rows or tokens"):
        model(x, positions).backward()
    reference(x, positions).backward()
    compare.assert_same_gradients(model, reference)


def test_an_argument_that_may_count_tokens_is_not_cut(ranks):
    ranks(2, _as_many_rows_as_tokens)


@pytest.mark.parametrize("name", ["llama", "mixtral", slow("qwen2_moe")])
@pytest.mark.parametrize("more", [{}, {"attention_mask": None}], ids=str)
def test_a_mean_over_labels_and_a_routers_loss_are_no_obstacle(name, more):
    model = pipelines.build(name, 2, output_router_logits=True)
    assert survey_rows(model, ((), pipelines.batch_of(0) | more), 5) == RowFacts()


class Shifted(nn.Sequential):
    def forward(self, x):
        return super().forward(x)[:, 1:].square().mean()


def test_a_length_near_the_traced_number_of_rows_is_no_obstacle():
    assert survey_rows(Shifted(block(), block()), ((torch.randn(2, 263, 8),), {}), 2) == RowFacts()


class Masked(nn.Sequential):
    def __init__(self):
        super().__init__(block(), block())

    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x)[labels > 0], labels[labels > 0])


def _on_picked_labels():
    reference, x = Masked(), torch.randn(3, 4, 8)
    labels = torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0], [0, 5, 0, 0]])
    model = pipelines.cut(reference, example_inputs=(x, labels))
    for each in (model, reference, model, reference):
        each(x, labels).backward()
    compare.assert_same_gradients(model, reference)


def test_a_mean_over_the_labels_that_a_mask_picks_is_cut(ranks):
    ranks(2, _on_picked_labels)
