"""LoRA splits with its base layers, and what it saves opens in plain PEFT."""

import copy
import itertools
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from adapters import METHODS, TARGETS
from scripts import SETTINGS
from testbed import compare, models
from testbed.compare import assert_close, assert_same_step, build

import autotp

INPUTS = (torch.linspace(-1, 1, 32).view(2, 16),)


def with_lora(base):
    return peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(r=4, target_modules=TARGETS, init_lora_weights=False)
    )


def lora(folder, tp, stage, compiled):
    base, batch = build("llama")
    reference = with_lora(base)
    if stage:
        reference.gradient_checkpointing_enable({"use_reentrant": stage == 1})
    model = (autotp.compile if compiled else autotp.shard)(copy.deepcopy(reference), tp, zero=stage, inductor=False)
    assert_same_step(model, reference, batch)
    assert compare.parameter_share(model, reference) < 0.56
    for each in (model, reference):
        torch.optim.SGD(each.parameters(), 0.5).step()
        each.eval()
    model.save_pretrained(folder)
    with torch.no_grad():
        expected = reference(**batch).logits
        assert_close(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)(**batch).logits, expected)
        with model.disable_adapter():
            assert_close(model(**batch).logits, base(**batch).logits)
        model.merge_adapter()
        assert_close(model(**batch).logits, expected)
        model.unmerge_adapter()
        assert_close(model(**batch).logits, expected)
        merged = model.merge_and_unload()
        assert_close(merged(**batch).logits, expected)
    merged.save_pretrained(folder / "merged")
    compare.assert_same_weights(type(base).from_pretrained(folder / "merged"), reference.merge_and_unload())


@pytest.mark.parametrize(
    ("world", "tp", "stage", "compiled"),
    [
        pytest.param(2, 2, 0, True, marks=pytest.mark.slow),
        pytest.param(2, 1, 1, False, marks=pytest.mark.slow),
        (2, 1, 2, False),
        (4, 2, 3, False),
    ],
)
def test_lora(ranks, tmp_path, world, tp, stage, compiled):
    ranks(world, lora, tmp_path, tp, stage, compiled)


def compiled_lora():
    reference = peft.get_peft_model(
        models.Mlp(), peft.LoraConfig(target_modules=["up", "down"], init_lora_weights=False)
    )
    assert_same_step(compare.compiled_copy(reference, example_inputs=INPUTS), reference, INPUTS)


def test_lora_compiles(ranks):
    ranks(2, compiled_lora)


def test_lora_splits_like_its_base():
    plan = autotp.plan(with_lora(build("llama")[0]), 2)
    styles = {name.split(".", 6)[-1]: entry.style for name, entry in plan.items() if "lora" in name}
    assert [styles[f"{name}.lora_{side}.default.weight"] for name in TARGETS for side in "AB"] == [
        *["replicated", "column"] * 2,
        *["row", "replicated"] * 2,
    ]


def after_loading(folder, method, options):
    base, batch = build("mixtral" if method == "experts" else "llama")
    warnings.simplefilter("ignore", autotp.SlowPathWarning)
    if dist.get_rank() == 0:
        base.save_pretrained(folder / "base")
    dist.barrier()
    pair = []
    for each in (autotp.from_pretrained(folder / "base", inductor=False, **options), copy.deepcopy(base)):
        torch.manual_seed(0)
        pair.append(peft.get_peft_model(each, METHODS[method]()).train())
    model, reference = pair
    assert compare.parameter_share(model, reference) < 0.6
    for _ in range(2):  # B begins at zero, and with it the gradient of A
        assert_same_step(model, reference, batch)
        for each in pair:
            torch.optim.SGD(each.parameters(), 0.5).step()
            each.zero_grad()
    model.save_pretrained(folder / "adapter")
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder / "adapter")
    again = peft.PeftModel.from_pretrained(autotp.shard(base, **options), folder / "adapter")
    with torch.no_grad():
        for each in (loaded, again):
            assert_close(each(**batch).logits, reference.eval()(**batch).logits)


QUICK = [("modules to save", "stage 3")]


@pytest.mark.parametrize(
    ("method", "setting"),
    [
        pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
        for case in itertools.product(METHODS, ["tp", "stage 3"])
    ],
)
def test_adapters_on_a_model_that_no_rank_loaded_whole(ranks, tmp_path, method, setting):
    world, options = SETTINGS[setting]
    ranks(world, after_loading, tmp_path, method, options)


def too_late():
    reference, batch = build("llama")
    model = autotp.shard(copy.deepcopy(reference), dist.get_world_size())
    with pytest.raises(autotp.UsageError, match=r"call autotp\.compile last"):
        model.model.extra = torch.nn.Linear(2, 2)
    assert_same_step(model, reference, batch)


def test_new_parameters_after_compile_are_refused(ranks):
    ranks(2, too_late)
