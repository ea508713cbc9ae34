"""To other libraries a tp group is one process, which draws one stream of numbers and evaluates each row once."""

import random

import accelerate
import numpy
import pytest
import torch
import torch.distributed as dist
import torchmetrics
import transformers
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import broadcast, broadcast_object_list, gather, gather_object, reduce, set_seed
from scripts import X, llama, mlp, seeded
from testbed import compare
from testbed.ranks import as_under_torchrun
from torch import nn
from torch.utils.data import DataLoader

import autotp


def launched(function, *args):
    with as_under_torchrun():
        try:
            return function(*args)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def counting():
    accelerator, state = autotp.accelerator(tp=2), accelerate.PartialState()
    rank, dp = dist.get_rank(), dist.get_world_size() // 2
    firsts, own = list(range(0, 2 * dp, 2)), torch.tensor([float(rank)])
    for each in (accelerator, accelerator.state, state):
        assert (each.num_processes, each.process_index) == (dp, rank // 2)
        assert (each.is_main_process, each.is_last_process) == (rank == 0, rank == firsts[-1])
    assert state.on_main_process(lambda: True)() == (rank == 0 or None)
    assert gather(own).tolist() == gather_object([rank]) == firsts
    assert (reduce(own, "sum").item(), reduce(own, "mean").item()) == (sum(firsts), sum(firsts) / dp)
    assert broadcast(own.clone(), dp - 1).tolist() == broadcast_object_list([rank], dp - 1) == firsts[-1:]
    with state.split_between_processes(list("abc")) as letters:
        assert gather_object(letters) == list("abc")
    set_seed(5, device_specific=True)
    assert torch.initial_seed() == 5 + rank // 2
    rows, values = torchmetrics.SumMetric(), torchmetrics.CatMetric()
    rows.update(3), values.update(torch.ones(1 + rank // 2))
    assert (rows.compute(), values.compute().numel()) == (3 * dp, sum(range(dp + 1)))
    arguments = transformers.TrainingArguments(use_cpu=True)
    assert (arguments.process_index, arguments.world_size, arguments.should_save) == (rank, 2 * dp, rank == 0)


def test_accelerate_and_torchmetrics_count_groups(ranks):
    ranks(4, launched, counting)


def noisy_losses(way, is_parallel=True):
    accelerator = autotp.accelerator(tp=2, inductor=False) if is_parallel else accelerate.Accelerator(cpu=True)
    model, losses = accelerator.prepare(seeded(mlp)), []
    batches = accelerator.prepare(DataLoader(X, 2)) if way == "loader" else X.split(2)
    set_seed(1)
    for _ in range(2):
        for x in batches:
            with accelerator.accumulate(model) if way == "accumulate" else torch.enable_grad():
                loss = model(x + torch.randn_like(x) * random.random() * numpy.random.rand()).square().mean()
                accelerator.backward(loss)
            losses.append(loss.item())
            if accelerator.is_main_process:
                mlp(), random.random(), numpy.random.rand()
            if way == "barrier":
                accelerator.wait_for_everyone()
    return losses


@pytest.mark.parametrize("way", ["loader", "accumulate", "barrier"])
def test_a_group_draws_alike_after_the_main_process_has_drawn_alone(ranks, way):
    expected = noisy_losses(way, is_parallel=False)
    AcceleratorState._reset_state(reset_partial_state=True)
    assert ranks(2, launched, noisy_losses, way) == [pytest.approx(expected, rel=1e-5)] * 2


def causes():
    with pytest.raises(autotp.UsageError, match="Their random state differs"):
        noisy_losses("with no hint")
    model = autotp.shard(seeded(mlp), tp=2)
    with pytest.raises(autotp.UsageError, match="so the cause is the data"):
        model(X + dist.get_rank())


def test_the_error_tells_random_state_from_data(ranks):
    ranks(2, launched, causes)


def evaluation(folder, kind, count, rows, options=None):
    ids = torch.randint(3, 60, (count, 6), generator=torch.Generator().manual_seed(0))
    labels = ids.where(torch.arange(6) <= torch.arange(count)[:, None] + 1, -100)
    if kind == "classifier":
        model, labels = seeded(lambda: transformers.LlamaForSequenceClassification(llama().config)), ids[:, 0] % 2
    else:
        model = seeded(llama) if kind == "llama" else compare.build(kind, vocab=64)[0]
    arguments = transformers.TrainingArguments(folder, per_device_eval_batch_size=rows, use_cpu=True, disable_tqdm=True)
    dataset = [{"input_ids": each, "labels": wanted} for each, wanted in zip(ids, labels, strict=True)]
    cls = autotp.trainer(transformers.Trainer) if options else transformers.Trainer
    result = cls(autotp.shard(model, inductor=False, **options) if options else model, arguments).predict(dataset)
    logits = result.predictions[0] if isinstance(result.predictions, tuple) else result.predictions
    return result.metrics["test_loss"], logits, result.label_ids


@pytest.mark.parametrize(("kind", "rows_alone"), [("llama", 4), ("classifier", 4), ("t5", 2)])
def test_a_short_last_batch_is_evaluated_as_in_one_process(ranks, tmp_path, kind, rows_alone):
    for count in (1, 6, 7):
        ours, _ = ranks(2, launched, evaluation, tmp_path, kind, count, 2, {"zero": 3})
        torch.testing.assert_close(ours, evaluation(tmp_path, kind, count, rows_alone), rtol=1e-5, atol=1e-5)


class OnDicts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, features):
        features["result"] = self.down(self.up(features["x"]).relu())
        return features


def from_the_first_batch():
    accelerator, reference = autotp.accelerator(tp=2, inductor=False), seeded(OnDicts)
    model = accelerator.prepare(seeded(OnDicts))
    with torch.inference_mode(), torch.compiler.set_stance("force_eager"):
        model({"x": X})
    assert autotp.get_local_param(model.up.weight).shape == (4, 4)
    with torch.compiler.set_stance("force_eager"):
        for each in (model, reference):
            each({"x": X})["result"].square().sum().backward()
    compare.assert_same_gradients(model, reference)


def test_a_model_without_guessable_inputs_is_planned_from_its_first_batch(ranks):
    ranks(2, launched, from_the_first_batch)
