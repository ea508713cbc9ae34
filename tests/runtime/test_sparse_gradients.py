"""Embeddings with ``sparse=True`` train as on one device, or say what to change."""

import copy
import warnings

import pytest
import torch
from marks import slow
from scripts import STAGE_3, gradients, seeded, weights
from torch import nn

import autotp

IDS = torch.randint(96, (2, 4, 8), generator=torch.Generator().manual_seed(0))  # a batch for each step
OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.1, eps=1e-3),
    "SparseAdam": lambda parameters: torch.optim.SparseAdam(parameters, 0.1, eps=1e-3),
}
SETTINGS = {
    "tp": {"tp": 2},
    "split": {"tp": 2, "split": True},
    "stage 0": {},
    "stage 3": {"zero": STAGE_3},
    "cp": {"cp": 2},
    "sequence parallel": {"tp": 2, "sequence_parallel": True},
}


class Net(nn.Module):
    def __init__(self, table, sparse=True):
        super().__init__()
        self.table, self.up, self.down = table(96, 8, sparse=sparse), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, ids):
        return self.down(self.up(self.table(ids)).tanh()).square().mean()


def parallel(reference, setting, compiled):
    options = SETTINGS[setting] | {"example_inputs": (IDS[0],)}
    if options.pop("split", False):
        options["plan"] = autotp.plan(Net(type(reference.table), sparse=False), 2, example_inputs=(IDS[0],))
        options["plan"]["table.weight"] = "vocabulary"
    return (autotp.compile if compiled else autotp.shard)(copy.deepcopy(reference), inductor=False, **options)


def train(model, name, rank=0, ranks=1):
    optimizers = [OPTIMIZERS[name]([model.table.weight]), torch.optim.SGD(model.up.parameters(), 0.1)]
    for ids in IDS:
        model.zero_grad()
        with warnings.catch_warnings(action="ignore", category=autotp.SlowPathWarning):
            for rows in ids.chunk(ranks)[rank].chunk(2):
                model(rows).mul(1 / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
    return [gradient.to_dense() for gradient in gradients(model)], weights(model)


def check(table, setting, compiled):
    for name in OPTIMIZERS:
        reference = seeded(lambda: Net(table))
        model = parallel(reference, setting, compiled)
        where = autotp.topology(model)
        if name == "SparseAdam" and not (where.tp == 2 and setting != "split"):
            with pytest.raises(autotp.UsageError, match=r"SparseAdam.*table\.weight.*sparse=False"):
                train(model, name, where.dp_rank, where.dp)
            continue
        ours = train(model, name, where.dp_rank, where.dp)
        torch.testing.assert_close(ours, train(reference, name), rtol=1e-4, atol=1e-5, msg=lambda x, n=name: n + x)


@pytest.mark.parametrize(
    ("table", "setting"),
    [
        *((nn.Embedding, setting) for setting in SETTINGS),
        *((nn.EmbeddingBag, setting) for setting in SETTINGS if setting != "split"),  # no plan splits a bag
    ],
)
def test_uncompiled(ranks, table, setting):
    ranks(2, check, table, setting, False)


@pytest.mark.parametrize(
    ("table", "setting"),
    [
        (nn.Embedding, "tp"),
        (nn.EmbeddingBag, "stage 3"),
        *(slow(nn.Embedding, setting) for setting in list(SETTINGS)[1:]),
        slow(nn.EmbeddingBag, "tp"),
    ],
)
def test_compiled(ranks, table, setting):
    ranks(2, check, table, setting, True)


def around_the_step(folder):
    reference = seeded(lambda: Net(nn.Embedding))
    model, resumed = (parallel(reference, "tp", False) for _ in range(2))
    optimizer, resumed_optimizer = (OPTIMIZERS["SGD"](each.parameters()) for each in (model, resumed))
    model(IDS[0]).backward()
    optimizer.step()
    autotp.save(folder / "step", model, optimizer)
    autotp.load(folder / "step", resumed, resumed_optimizer)
    for each, its_optimizer in ((model, optimizer), (resumed, resumed_optimizer)):
        each.zero_grad()
        each(IDS[1]).backward()
        its_optimizer.step()
    torch.testing.assert_close(weights(resumed), weights(model))
    with pytest.raises(autotp.UsageError, match=r"AdamW.*sparse=False"):
        autotp.AdamW(model.parameters()).step()
    with warnings.catch_warnings(action="ignore", category=autotp.SlowPathWarning):
        assert autotp.check(seeded(lambda: Net(nn.Embedding)), (IDS[0],), 2, inductor=False)


def test_saving_and_checking(ranks, tmp_path):
    ranks(2, around_the_step, tmp_path)
