"""LoRA splits with its base layers, and what it saves opens in plain PEFT."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from testbed import compare, models
from testbed.compare import assert_close, assert_same_step, build

import autotp

TARGETS = ["q_proj", "v_proj", "o_proj", "down_proj"]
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


def too_late():
    reference, batch = build("llama")
    model = autotp.shard(copy.deepcopy(reference), dist.get_world_size())
    with pytest.raises(autotp.UsageError, match=r"get_peft_model.*, and call autotp\.compile last"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=TARGETS))
    assert_same_step(model, reference, batch)


def test_new_parameters_after_compile_are_refused(ranks):
    ranks(2, too_late)
