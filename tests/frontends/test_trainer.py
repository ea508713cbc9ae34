"""transformers' Trainer and TRL's SFTTrainer, against the same classes in one plain process."""

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from testbed import compare, pipelines
from testbed.models import make_tokenizer
from testbed.ranks import as_under_torchrun

import autotp

TEXTS = [f"{n} times {n} is {n * n}" + ", truly" * (n % 4) for n in range(16)]
KEYS = ("loss", "grad_norm", "learning_rate", "epoch", "num_input_tokens_seen", "num_tokens", "eval_loss", "eval_rows")
AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"},
}
SCHEDULE = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")


def make(folder, dp=1, options=None, sft=None, precompile=False, name="llama", layers=None, **changes):
    """An epoch is two steps of two micro-batches of four rows."""
    model = pipelines.build(name, layers, vocab_size=129) if layers else compare.build(name, vocab=129)[0]
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "~"
    settings = {"per_device_train_batch_size": 4 // dp, "per_device_eval_batch_size": 4 // dp, "num_train_epochs": 2}
    settings |= {"gradient_accumulation_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "logging_steps": 1}
    settings |= {"save_steps": 3, "eval_strategy": "epoch", "include_num_input_tokens_seen": "non_padding"}
    settings |= {"bf16": False, "use_cpu": not dist.is_initialized(), "disable_tqdm": True} | changes
    cls, parts = trl.SFTTrainer if sft else transformers.Trainer, {"processing_class": tokenizer}
    if sft:
        settings["per_device_eval_batch_size"] = 2  # its eval_loss is a mean of the batches' means
        rows = datasets.Dataset.from_dict({"text": TEXTS})
        parts["peft_config"] = peft.LoraConfig(target_modules="all-linear") if sft == "lora" else None
    else:
        rows = datasets.Dataset.from_dict(dict(tokenizer(TEXTS)))
        parts["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        parts["compute_metrics"] = lambda result: {"rows": len(result.predictions)}
    if precompile:
        model, options = autotp.compile(model, inductor=False, **options), {}
    if options is not None:
        cls = autotp.trainer(cls, **options)
    args = (trl.SFTConfig if sft else transformers.TrainingArguments)(folder, **settings)
    torch.manual_seed(0)
    return cls(model, args, train_dataset=rows, eval_dataset=rows.select(range(8)), **parts)


def history(trainer, resume=None):
    trainer.train(resume and str(resume))
    return [{key: each[key] for key in KEYS if key in each} for each in trainer.state.log_history]


def parallel(folder, dp, options, resume=None, compiled=False, **changes):
    with as_under_torchrun():
        trainer = make(folder, dp, options if changes.get("precompile") else options | {"inductor": False}, **changes)
        trainer.model._autotp.context.compiled = compiled
        logs = history(trainer, resume)
        trainer.save_model(str(folder / "final"))
    assert sum(autotp.get_local_param(p).numel() for p in trainer.model.parameters()) < 0.6 * sum(
        map(torch.numel, trainer.model.state_dict().values())
    )
    return logs


def assert_same_history(actual, expected):
    assert len(actual) == len(expected) == 7
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    trainer = make(folder)
    return folder, trainer.model, history(trainer)


def test_trainer_equals_one_process_and_resumes_on_another_topology(ranks, tmp_path, plain):
    _, model, expected = plain
    assert_same_history(ranks(4, parallel, tmp_path, 2, {"tp": 2, "zero": 3})[-1], expected)
    resumed = ranks(2, parallel, tmp_path / "on", 1, {"tp": 2}, tmp_path / "checkpoint-3", compiled=True)[0]
    assert_same_history(resumed, expected)
    for folder in (tmp_path, tmp_path / "on"):
        compare.assert_same_weights(type(model).from_pretrained(folder / "final"), model)


def test_trainer_under_cp(ranks, tmp_path, plain):
    assert_same_history(ranks(2, parallel, tmp_path, 1, {"cp": 2, "zero": 3})[-1], plain[2])


@pytest.mark.slow
@pytest.mark.parametrize(("dp", "options"), [(2, {"ep": 2}), (1, {"cp": 2, "ep": 2})])
def test_trainer_under_ep(ranks, tmp_path, dp, options):
    expected = history(make(tmp_path / "plain", name="mixtral"))
    logs = ranks(2, parallel, tmp_path, dp, options | {"zero": 3}, compiled=True, name="mixtral")
    assert_same_history(logs[-1], expected)


def test_a_plain_trainers_checkpoint_resumes(ranks, tmp_path, plain):
    folder, _, expected = plain
    options = {"tp": 2, "offload": "cpu"}
    assert_same_history(ranks(2, parallel, tmp_path, 1, options, folder / "checkpoint-3")[0], expected)


def test_a_deepspeed_config_full_of_auto(ranks, tmp_path, plain):
    assert_same_history(ranks(2, parallel, tmp_path, 2, {"config": AUTO})[0], plain[2])


def test_the_configs_schedule_and_contradictions(tmp_path):
    config = {"scheduler": {"type": "WarmupDecayLR", "params": SCHEDULE}, "bf16": {"enabled": "auto"}}
    trainer = make(tmp_path, options={"config": config}, warmup_steps=3, bf16=True)
    trainer.create_optimizer_and_scheduler(9)
    assert trainer.lr_scheduler.params == {"warmup_max_lr": [1e-2] * 2, "warmup_num_steps": 3, "total_num_steps": 9}
    assert trainer.model._autotp.context.coordinator.precision.dtype == torch.bfloat16
    for key, message in (("gradient_clipping", "max_grad_norm is 1.0"), ("train_batch_size", "train_batch_size=3")):
        with pytest.raises(autotp.UsageError, match=message):
            make(tmp_path, options={"config": {key: 3}})


@pytest.mark.slow
def test_sft_trainer_with_lora(ranks, tmp_path):
    expected = history(make(tmp_path / "plain", sft="lora"))
    assert_same_history(ranks(2, parallel, tmp_path, 1, {"tp": 2}, sft="lora")[0], expected)
    resumed = ranks(2, parallel, tmp_path / "on", 2, {"zero": 3}, tmp_path / "checkpoint-3", sft="lora")[0]
    assert_same_history(resumed, history(make(tmp_path / "plain", sft="lora"), tmp_path / "plain" / "checkpoint-3"))
    assert "o_proj.base_layer.weight" not in str(
        autotp.checkpoint.loading.open_checkpoint(tmp_path / "checkpoint-3" / "autotp").weights
    )


@pytest.mark.slow
def test_sft_trainer_on_a_compiled_model(ranks, tmp_path):
    expected = history(make(tmp_path / "plain", sft="full"))
    assert_same_history(ranks(2, parallel, tmp_path, 1, {"tp": 2}, sft="full", precompile=True)[0], expected)


def test_liger_is_refused(tmp_path):
    with pytest.raises(autotp.UsageError, match=r"use_liger_kernel.*already fuses"):
        make(tmp_path, options={}, use_liger_kernel=True)


def in_pipeline(folder, dp, options, resume=None, **changes):
    with as_under_torchrun():
        trainer = make(folder, dp, options | {"inductor": False}, **changes)
        trainer.model._autotp.context.compiled, calls = False, []
        trainer.model.register_forward_pre_hook(lambda _, __, x: calls.append(x.get("micro_batches")), with_kwargs=True)
        return history(trainer, resume), [len(each) for each in calls if each]


@pytest.mark.slow
def test_trainer_under_pp_accumulates_in_the_pipeline_and_resumes_on_other_stages(ranks, tmp_path, plain):
    logs, micro_batches = ranks(4, in_pipeline, tmp_path, 1, {"pp": 2, "tp": 2})[-1]
    assert_same_history(logs, plain[2])
    assert micro_batches == [1, 1, 2, 2, 2]
    resumed, _ = ranks(4, in_pipeline, tmp_path / "on", 2, {"pp": 2, "zero": 3}, tmp_path / "checkpoint-3")[0]
    assert_same_history(resumed, plain[2])


@pytest.mark.slow
@pytest.mark.parametrize("sft", ["full", "lora"])
def test_sft_trainer_under_pp(ranks, tmp_path, sft):
    expected = history(make(tmp_path / "plain", sft=sft))
    assert_same_history(ranks(2, in_pipeline, tmp_path, 1, {"pp": 2}, sft=sft)[0][0], expected)


@pytest.mark.slow
def test_pipelines_of_a_mixture_resume_from_each_other(ranks, tmp_path):
    model = {"name": "mixtral", "layers": 4}
    expected = history(make(tmp_path / "plain", **model))
    settings = [(1, {"pp": 2, "tp": 2}), (2, {"pp": 2, "ep": 2}), (1, {"pp": 4})]
    for number, (dp, options) in enumerate(settings):
        assert_same_history(ranks(4, in_pipeline, tmp_path / str(number), dp, options, **model)[0][0], expected)
    for number, (dp, options) in enumerate(settings):
        resume = tmp_path / str((number + 1) % 3) / "checkpoint-3"
        assert_same_history(
            ranks(4, in_pipeline, tmp_path / f"on-{number}", dp, options, resume, **model)[0][0], expected
        )


def test_trainer_under_pp(ranks, tmp_path, plain):
    logs, micro_batches = ranks(2, in_pipeline, tmp_path, 1, {"pp": 2})[-1]
    assert_same_history(logs, plain[2])
    assert micro_batches[-1] == 2
