"""Trainers compute each token once by default, unless their loss is the script's own."""

import warnings
from unittest import mock

import pytest
import torch
import transformers
import trl_runs
from scripts import llama, seeded
from testbed import real_batches
from testbed.ranks import as_under_torchrun

import autotp
from autotp.runtime.compact.choosing import Compactor

BATCH = real_batches.batch_from([(7, [9, 2]), (4, [3, 11])], 64, pads_prompts=True)


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).logits.square().mean()


def watching_choices():
    choices = []

    def choose(*args):
        choices.append(stock(*args))
        return choices[-1]

    stock = Compactor.choose
    return choices, mock.patch.object(Compactor, "choose", choose)


def train(folder, base, options=None, labels="answers", callbacks=(), **changes):
    """The weights after three steps, and whether each forward left positions out."""
    batch = BATCH if labels == "answers" else BATCH | {"labels": BATCH["input_ids"]}
    rows = [{name: x[row % 4] for name, x in batch.items()} for row in range(12)]
    settings = {"per_device_train_batch_size": 4, "learning_rate": 0.1, "optim": "sgd", "num_train_epochs": 1}
    settings |= {"save_strategy": "no", "use_cpu": not torch.cuda.is_available(), "disable_tqdm": True}
    cls = base if options is None else autotp.trainer(base, inductor=False, **options)
    args = transformers.TrainingArguments(str(folder), **settings | changes)
    choices, watch = watching_choices()
    with watch:
        trainer = cls(seeded(llama), args, train_dataset=rows, callbacks=list(callbacks))
        trainer.train()
    return {name: x.clone() for name, x in trainer.model.state_dict().items()}, choices


@pytest.mark.parametrize(
    ("base", "changes", "skips"),
    [
        (transformers.Trainer, {}, True),
        pytest.param(OwnLoss, {}, False, marks=pytest.mark.slow),
        pytest.param(transformers.Trainer, {"label_smoothing_factor": 0.1}, True, marks=pytest.mark.slow),
        pytest.param(
            transformers.Trainer, {"label_smoothing_factor": 0.1, "labels": "all"}, False, marks=pytest.mark.slow
        ),
        pytest.param(transformers.Trainer, {"gradient_checkpointing": True}, True, marks=pytest.mark.slow),
    ],
    ids=["Trainer", "its own loss", "smoothed", "smoothed, with labels on padding", "checkpointed"],
)
def test_a_trainer_skips_padding_if_its_loss_is_known(tmp_path, base, changes, skips):
    expected, _ = train(tmp_path, base, **changes)
    found, choices = train(tmp_path, base, {}, **changes)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert [bool(each and each.is_skipped.any()) for each in choices] == [skips] * 3


def with_trl(name, folder):
    choices, watch = watching_choices()
    with watch:
        return trl_runs.on_ranks(name, folder, 1, {"tp": 2}, compiled=True, eval_strategy="no"), list(
            map(bool, choices)
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DPO", "GRPO"])
def test_trl_shares_prompts_in_the_policy_and_in_the_reference(ranks, tmp_path, name):
    expected = trl_runs.run(name, tmp_path, eval_strategy="no")
    found, are_compact = ranks(2, with_trl, name, tmp_path)[0]
    trl_runs.require_same_run(found, expected)
    assert sum(are_compact) >= 9 and (name == "GRPO" or all(are_compact))  # generate() computes all positions


def waits_in_the_last_step(folder, compact_tokens):
    class Count(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            caught.clear()

    with as_under_torchrun(), warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            options = {"compact_tokens": compact_tokens}
            _, choices = train(folder, transformers.Trainer, options, callbacks=[Count()], bf16=True)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(each.message) for each in caught), [
        bool(each and each.sequences) for each in choices
    ]


@pytest.mark.gpu
def test_on_a_gpu_it_adds_no_wait(ranks, tmp_path):
    (on, choices), (off, _) = (ranks(1, waits_in_the_last_step, tmp_path, each)[0] for each in (None, False))
    assert choices == [True] * 3 and 0 < on <= off
