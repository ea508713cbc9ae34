"""ZeRO within groups of dp ranks, against one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from scripts import X, llama, mlp, seeded, weights
from testbed import compare

import autotp
from autotp.frontends.deepspeed.config import Config
from autotp.zero import collectives

OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.5, momentum=0.9),
    "ours": lambda parameters: autotp.AdamW(parameters, 1e-2, eps=1e-2, max_grad_norm=0.3),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters, 1e-2),
}


def step(model, optimizer, number, reference=False):
    """Each dp rank has a row of its own. The reference takes all four."""
    where = None if reference else autotp.topology(model)
    ids = torch.randint(1, 64, (4, 7), generator=torch.Generator().manual_seed(number))
    ids = ids if reference else ids.chunk(where.dp)[where.dp_rank]
    optimizer.zero_grad()
    model(ids, labels=ids).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return norm


def in_groups(folder, stage, kind, tp=1, size=2, **options):
    reference = seeded(llama)
    model = autotp.shard(copy.deepcopy(reference), tp, zero=autotp.Zero(stage, group_size=size), **options)
    assert 0.9 / (size * tp) < compare.parameter_share(model, reference) < 1.1 / (size * tp)
    ours, theirs = (OPTIMIZERS[kind](each.parameters()) for each in (model, reference))
    with mock.patch.object(collectives, "gather_rows", side_effect=collectives.gather_rows) as gathers:
        for number in range(3):
            compare.assert_close(step(model, ours, number), step(reference, theirs, number, reference=True))
            compare.assert_same_gradients(model, reference)
    first = dist.get_rank() // (size * tp) * size * tp + dist.get_rank() % tp
    gathered_from = {tuple(dist.get_process_group_ranks(call.args[2])) for call in gathers.call_args_list}
    assert gathered_from == ({tuple(range(first, first + size * tp, tp))} if size > 1 else set())
    compare.assert_same_weights(model, reference)
    for name, parameter in model.named_parameters():
        compare.assert_same_on_all_ranks(autotp.get_full_param(parameter), name)

    autotp.save(folder / "saved", model, ours)
    other = autotp.shard(seeded(llama), 2, zero=3)
    resumed = OPTIMIZERS[kind](other.parameters())
    autotp.load(folder / "saved", other, resumed)
    step(other, resumed, 3), step(reference, theirs, 3, reference=True)
    autotp.save(folder / "back", other, resumed)
    autotp.load(folder / "back", model, ours)
    step(model, ours, 4), step(reference, theirs, 4, reference=True)
    model.save_pretrained(folder / "export")
    compare.assert_same_weights(type(reference).from_pretrained(folder / "export"), reference)


@pytest.mark.parametrize(
    ("stage", "kind", "options"),
    [
        (3, "ours", {}),
        (2, "Adafactor", {}),
        pytest.param(1, "SGD", {}, marks=pytest.mark.slow),
        pytest.param(3, "ours", {"offload": "cpu"}, marks=pytest.mark.slow),
        pytest.param(3, "SGD", {"tp": 2, "size": 1}, marks=pytest.mark.slow),
    ],
)
def test_groups_train_and_resume_as_one_process(ranks, tmp_path, stage, kind, options):
    ranks(4, in_groups, tmp_path, stage, kind, **options)


def under_whole():
    reference = seeded(mlp)
    model = autotp.shard(copy.deepcopy(reference), zero=autotp.Zero(3, group_size=2))
    for each in (model, reference):
        with autotp.whole(each):
            (each(X).sum() + each[0].weight.norm()).backward()
    compare.assert_same_gradients(model, reference)
    torch.manual_seed(dist.get_rank())
    with autotp.whole(model):
        torch.nn.init.normal_(model[0].weight)
    compare.assert_same_on_all_ranks(weights(model)[0])
    with pytest.raises(autotp.UsageError, match="group_size=3 does not divide dp=4"):
        autotp.shard(mlp(), zero=autotp.Zero(3, group_size=3))
    with pytest.warns(UserWarning, match="does not divide dp=4, and is ignored"):
        assert Config({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 3}}).zero.group_size is None


def test_whole_and_sizes_that_do_not_divide(ranks):
    ranks(4, under_whole)


@pytest.mark.parametrize(
    ("block", "size"),
    [
        ({"stage": 3, "zero_hpz_partition_size": 8}, 8),
        ({"stage": 3, "zero_hpz_partition_size": 1}, None),
        ({"stage": 2, "zero_hpz_partition_size": 8}, None),
        ({"stage": 3, "mics_shard_size": 4, "mics_hierarchical_params_gather": True}, 4),
        ({"stage": 3, "mics_shard_size": -1}, None),
    ],
)
def test_deepspeeds_keys(block, size):
    assert Config({"zero_optimization": block}).zero.group_size == size
