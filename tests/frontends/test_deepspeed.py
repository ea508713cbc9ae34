"""DeepSpeed's config files and training loop."""

import copy
import json
import re
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stored import DATA, ROOT
from testbed import compare, models

import autotp
from autotp import Precision, UsageError, Zero
from autotp.core import batch_check
from autotp.frontends.deepspeed import keys
from autotp.frontends.deepspeed.config import Config
from autotp.runtime.context import coordinator_of


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_as_people_write_it(tmp_path, encoding, newline):
    (tmp_path / "ds.json").write_text((DATA / "zero3.json").read_text(), encoding=encoding, newline=newline)
    config = Config(tmp_path / "ds.json")
    limits = {"max_live_parameters": 1e9, "max_reuse_distance": 1e9}
    assert config.zero == Zero(3, reduce_bucket_size=5e8, prefetch_bucket_size=15099494, **limits)
    assert (config.tp, config.precision, config.clipping, config.batch(4)) == (2, Precision(), 1.0, (2, 2))


def test_legacy_and_precision_keys():
    assert Config({"zero_optimization": True, "allgather_size": 7}).zero == Zero(1, allgather_bucket_size=7)
    assert Config({"bfloat16": {"enabled": True}, "communication_data_type": "FP32"}).precision == Precision(
        torch.bfloat16, torch.float32
    )
    half = Config(
        {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 9}, "amp": {"enabled": False}}
    )
    assert half.precision == Precision(torch.float16, initial_scale=16, growth_interval=9)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gradient_cliping": 1}, "gradient_cliping. Did you mean gradient_clipping?"),
        ({"ZeRO_optimization": {}}, "Did you mean zero_optimization?"),
        ({"stage": 2}, "Did you mean zero_optimization.stage?"),
        ({"zero_optimization": {"overlap_com": True}}, "Did you mean zero_optimization.overlap_comm?"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights is not supported"),
        ({"zero_optimization": {"stage": 2.5}}, "zero_optimization.stage must be a whole number"),
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage must be"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, "reduce_bucket_size must be a number"),
        ({"zero_optimization": {"max_live_parameters": 1, "stage3_max_live_parameters": 2}}, "same setting"),
        ({"zero_optimization": {"cpu_offload": True, "offload_optimizer": {}}}, "old form"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"fp16": True}, "fp16 must be a block"),
        ({"pipeline": {"stages": 2}}, "pipeline is not supported"),
        ({"optimizer": {"type": "Lamb"}}, "pass an optimizer"),
        ({"optimizer": {"type": "AdamWW"}}, "Did you mean AdamW?"),
        ({"optimizer": {"type": "SGD", "params": {"momentun": 1}}}, "Did you mean optimizer.params.momentum?"),
        ({"scheduler": {"type": "OneCycle"}}, "scheduler.type must be one of"),
        ({"scheduler": {"type": "WarmupLR", "params": 3}}, "scheduler.params must be a block"),
    ],
)
def test_a_mistake_is_named(config, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        Config(config)


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"fp16": {}, "fp16": {}}', "twice"), ('{"fp16": {', "line 1"), ("", "no settings"), ("[" * 10**5, "nested")],
    ids=["repeat", "cut", "empty", "nested"],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "ds.json").write_text(content)
    with pytest.raises(UsageError, match=rf"ds\.json.*{message}"):
        Config(tmp_path / "ds.json")


def test_comments_and_keys_that_deepspeed_ignores(tmp_path):
    text = '{"_comment": "a", "_comment": "b", "zero_optimization": {"//": 1, "stage": 2}, "comms_config": {}, '
    (tmp_path / "ds.json").write_text(text + '"cuda_visible_devices": "0"}')
    with pytest.warns(UserWarning, match="is unknown") as caught:
        assert Config(tmp_path / "ds.json").zero.stage == 2
    assert [str(each.message).split()[4] for each in caught] == ["comms_config", "cuda_visible_devices"]


def dotted(block, prefix=()):
    for key, rule in block.items():
        yield from dotted(rule, (*prefix, key)) if isinstance(rule, dict) else [(*prefix, key)]


@pytest.mark.filterwarnings("ignore:autotp")
@given(
    st.sampled_from(list(dotted(keys.KEYS))),
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=4), st.just("auto"), st.just([1])),
)
def test_any_value_is_read_or_refused_by_name(path, value):
    for key in reversed(path):
        value = {key: value}
    try:
        assert Config(value).tp >= 1
    except UsageError as error:
        assert path[-1] in str(error) or path[-1] == "params" or ("zenflow" in path and "zenflow needs" in str(error))


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs" / "deepspeed.md").read_text()
    blocks = [keys.KEYS, keys.ADAM_KEYS, *keys.SCHEDULER_KEYS.values()]
    names = {key.removeprefix("stage3_") for block in blocks for path in dotted(block) for key in path}
    assert [name for name in sorted(names) if not re.search(rf"[`._]{name}[`.]", manual)] == []


@pytest.mark.filterwarnings("ignore:autotp")
def test_any_two_batch_sizes_give_the_third():
    total, rows, forwards = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    for given_keys in ({total: 24, rows: 4}, {total: 24, forwards: 3}, {rows: 4, forwards: 3}):
        assert Config(given_keys).batch(2) == (4, 3)
    for both in (24, 48):  # DeepSpeed counts the tp ranks
        assert Config({total: both, rows: 4, forwards: 3, "tensor_parallel": {"autotp_size": 2}}).batch(2) == (4, 3)
    with pytest.raises(UsageError, match="train_batch_size=25"):
        Config({total: 25, rows: 4}).batch(2)


@pytest.mark.parametrize(
    "line", (DATA / "deepspeed-0.20.3-rates.jsonl").read_text().splitlines(), ids=lambda x: x[10:22]
)
def test_rates_equal_those_that_deepspeed_gave(line):
    case = json.loads(line)
    expected = case.pop("rates")
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in (0.5, 0.25)])
    scheduler = Config({"scheduler": case}).make_scheduler(optimizer)
    for rates in expected:
        assert scheduler.get_last_lr() == pytest.approx(rates, rel=1e-12)
        optimizer.step()
        scheduler.step()


def rates_used(on_host):
    config = {"fp16": {"enabled": True, "initial_scale_power": 17, "hysteresis": 1}, "scheduler": {"type": "WarmupLR"}}
    torch.manual_seed(0)
    model, rates = models.Mlp(), []
    engine, optimizer, *_ = autotp.initialize(
        None, model, autotp.AdamW(model.parameters()), config=config, inductor=False
    )
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    with mock.patch.object(batch_check, "is_on_host", lambda x: on_host), pytest.warns(autotp.SkippedStepWarning):
        for _ in range(6):
            engine.backward(engine(torch.ones(1, 16))[0, 0])
            engine.step()
            assert on_host or coordinator_of(model).scaler.is_waiting
    return [*rates, *engine.get_lr()]


def test_the_schedule_is_the_same_if_the_engine_does_not_wait_for_the_device():
    assert rates_used(on_host=False) == rates_used(on_host=True)


def test_a_skipped_step_holds_the_schedule():
    config = {"fp16": {"enabled": True, "initial_scale_power": 17, "hysteresis": 1}, "scheduler": {"type": "WarmupLR"}}
    model = models.Mlp()
    engine, _, _, scheduler = autotp.initialize(
        None, model, torch.optim.SGD(model.parameters()), config=config, inductor=False
    )
    with pytest.warns(autotp.SkippedStepWarning):
        for _ in range(6):
            engine.backward(engine(torch.ones(1, 16))[0, 0])
            engine.step()
    assert engine.was_step_applied() and 0 < engine.skipped_steps == 6 - scheduler.last_epoch


def loop(stance):
    reference, _ = compare.build("llama")
    rows = torch.randint(3, 256, (24, 9))
    engine, optimizer, loader, scheduler = autotp.initialize(
        model=copy.deepcopy(reference), config=DATA / "zero3.json", training_data=rows, inductor=False
    )
    assert (engine.train_batch_size(), engine.config.model_type, len(loader)) == (8, "llama", 6)
    assert engine.optimizer is optimizer and engine.lr_scheduler is scheduler
    with torch.compiler.set_stance(stance):
        for ids in loader:
            engine.backward(engine(ids, labels=ids).loss)
            engine.step()
    plain = torch.optim.AdamW(reference.parameters(), eps=1e-5, weight_decay=0.1)
    order = torch.randperm(24, generator=torch.Generator().manual_seed(0))
    for ids, rate in zip(rows[order].chunk(3), (1e-3, 1e-3, 1e-3 + 2e-3 / 3), strict=True):
        compare.step(reference, {"input_ids": ids, "labels": ids})
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        plain.param_groups[0]["lr"] = rate
        plain.step()
    assert engine.global_steps == 3 and engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-4)
    compare.assert_same_weights(engine.module, reference)


@pytest.mark.parametrize("stance", ["force_eager", pytest.param("default", marks=pytest.mark.slow)])
def test_the_engine_follows_one_process(ranks, stance):
    ranks(4, loop, stance)


def plain_backward(block, tp):
    """Every way of calling backward, within one update."""
    reference, batch = compare.build("llama")
    config = {"gradient_accumulation_steps": 4, "train_micro_batch_size_per_gpu": 2}
    config["optimizer"] = {"type": "SGD", "params": {"lr": 0.1}}
    config |= {"zero_optimization": block, "tensor_parallel": {"autotp_size": tp}}
    engine = autotp.initialize(model=copy.deepcopy(reference), config=config, inductor=False, lazy_logits=True)[0]

    def loss_of(model, number):
        outputs = model(**batch)
        loss = outputs.loss
        loss *= 2
        return loss + outputs.logits.square().mean() if number % 2 else loss

    ways = [torch.Tensor.backward, lambda loss: engine.scale(loss).backward(), engine.backward, engine.backward]
    for number, backward in enumerate(ways):
        with torch.compiler.set_stance("force_eager"):
            backward(loss_of(engine, number))
        (loss_of(reference, number) / 4).backward()
        engine.set_gradient_accumulation_boundary(False)
        engine.step()
    compare.assert_same_gradients(engine.module, reference)
    engine.set_gradient_accumulation_boundary(True)
    engine.step()
    assert (engine.global_steps, engine.global_samples) == (1, 8 * engine.dp_world_size)


@pytest.mark.parametrize(("block", "tp"), [({}, 2), ({"stage": 3}, 1)])
def test_a_plain_backward_is_divided_as_the_engines_is(ranks, block, tp):
    ranks(2, plain_backward, block, tp)
