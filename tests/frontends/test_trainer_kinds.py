"""Trainer with each kind of adapter, and Seq2SeqTrainer's generation, against one plain process."""

import warnings

import peft
import pytest
import torch
import transformers
from adapters import METHODS
from scripts import SETTINGS, llama, seeded
from testbed import compare
from testbed.ranks import as_under_torchrun

import autotp
from autotp.runtime.context import context_of

QUIET = {"use_cpu": True, "disable_tqdm": True, "logging_steps": 1, "remove_unused_columns": False}
KINDS = METHODS | {"classifier": lambda: peft.LoraConfig(task_type="SEQ_CLS")}


def base_for(kind):
    if kind == "classifier":
        return seeded(lambda: transformers.LlamaForSequenceClassification(llama().config))
    return compare.build("mixtral" if kind == "experts" else "llama")[0]


def losses(kind, folder, dp=1, options=None, resume=None):
    model = base_for(kind) if options is None else autotp.shard(base_for(kind), **options)
    model = seeded(lambda: peft.get_peft_model(model, KINDS[kind]()))
    rows = [torch.arange(1, 9) + number for number in range(16)]
    data = [{"input_ids": ids, "labels": ids[0] % 2 if kind == "classifier" else ids} for ids in rows]
    settings = {"per_device_train_batch_size": 4 // dp, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-2}
    args = transformers.TrainingArguments(folder, adam_epsilon=1e-2, **settings, **QUIET)
    cls = transformers.Trainer if options is None else autotp.trainer(transformers.Trainer)
    trainer = cls(model, args, train_dataset=data)
    (context_of(model) or trainer).compiled = False
    trainer.train(resume and str(resume))
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def on_ranks(function, *args):
    warnings.simplefilter("ignore", autotp.SlowPathWarning)
    with as_under_torchrun():
        return function(*args)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in ("classifier", "prefix") else pytest.mark.slow) for kind in KINDS]
)
def test_an_adapter_saves_resumes_elsewhere_and_opens_in_plain_peft(ranks, tmp_path, kind):
    expected = losses(kind, tmp_path / "plain")
    begun = ranks(2, on_ranks, losses, kind, tmp_path / "begun", 2, SETTINGS["stage 3"][1])[0]
    resumed = ranks(2, on_ranks, losses, kind, tmp_path / "on", 1, {"tp": 2}, tmp_path / "begun" / "checkpoint-2")[0]
    assert begun == pytest.approx(expected, rel=1e-4)
    assert resumed == pytest.approx(expected, rel=1e-4)
    ours, theirs = (
        peft.PeftModel.from_pretrained(base_for(kind), tmp_path / name / "checkpoint-4") for name in ("on", "plain")
    )
    compare.assert_same_weights(ours, theirs)


def predictions(folder):
    sizes = {"vocab_size": 24, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    model = seeded(lambda: transformers.T5ForConditionalGeneration(config))
    data = [{"input_ids": x, "labels": torch.cat([x[:3], torch.tensor([1])])} for x in torch.randint(2, 24, (7, 6))]
    settings = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "max_steps": 8}
    settings |= {"predict_with_generate": True, "generation_max_length": 7, "generation_num_beams": 2}
    args = transformers.Seq2SeqTrainingArguments(folder, learning_rate=0.02, adam_epsilon=1e-4, **settings, **QUIET)
    trainer = autotp.trainer(transformers.Seq2SeqTrainer, zero=3, inductor=False)(model, args, train_dataset=data[:4])
    model._autotp.context.compiled = False
    trainer.train()
    plain = transformers.T5ForConditionalGeneration(config).eval()
    plain.load_state_dict(model.state_dict())
    expected = [plain.generate(row["input_ids"][None], max_length=7, num_beams=2).sum().item() for row in data]
    got = trainer.predict(data).predictions.clip(0).sum(1).tolist()
    assert got == expected, (got, expected)


def test_predicting_with_generate_at_stage_3(ranks, tmp_path):
    ranks(2, on_ranks, predictions, tmp_path)
