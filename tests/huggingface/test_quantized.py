"""Quantized frozen weights are split, and adapters on them train as in one process."""

import copy

import peft
import pytest
import transformers
from scripts import IDS, SETTINGS, llama, seeded
from testbed import compare

import autotp

pytest.importorskip("bitsandbytes")
torchao = pytest.importorskip("torchao.quantization")
BATCH = {"input_ids": IDS, "labels": IDS}
CONFIGS = {
    "nf4, nested": lambda: transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "fp4": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True),
    "int8": lambda: transformers.TorchAoConfig(torchao.Int8WeightOnlyConfig()),
    "float8": lambda: transformers.TorchAoConfig(torchao.Float8WeightOnlyConfig()),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, attention_bias=True, **sizes)
    path = tmp_path_factory.mktemp("model")
    seeded(lambda: transformers.LlamaForCausalLM(config)).save_pretrained(path)
    return path


def plain(folder, config):
    return transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu").train()


def with_lora(model):
    return seeded(
        lambda: peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    )


def qlora(folder, name, options, is_loaded_whole, compiled):
    reference = with_lora(plain(folder, CONFIGS[name]()))
    if is_loaded_whole:
        model = autotp.compile(copy.deepcopy(reference), inductor=False, **options)
    else:
        model = with_lora(
            autotp.from_pretrained(folder, quantization_config=CONFIGS[name](), inductor=False, **options)
        )
    adapters = {name: weight for name, weight in reference.named_parameters() if weight.requires_grad}
    for key, weight in adapters.items():
        autotp.set_full_param(model.get_parameter(key), weight)
    model._autotp.context.compiled = compiled
    losses = [compare.step(each.train(), BATCH) for each in (model, reference)]
    compare.assert_close(*losses)
    for key, weight in adapters.items():
        compare.assert_close(autotp.get_full_grad(model.get_parameter(key)), weight.grad, key)

    held = sum(
        autotp.get_local_param(weight).nbytes
        for key, weight in model.named_parameters()
        if key.endswith("proj.base_layer.weight")
    )
    elements = 2 * (4 * 128 * 128 + 3 * 128 * 256)
    assert held <= 0.6 * elements * (33 / 64 if "4" in name else 1)
    with pytest.raises(autotp.UsageError, match="merging an adapter is not possible"):
        model.merge_adapter()


@pytest.mark.parametrize(
    ("name", "setting", "is_loaded_whole", "compiled"),
    [
        ("nf4, nested", "tp", False, True),
        ("int8", "stage 3", True, False),
        pytest.param("nf4, nested", "both", True, True, marks=pytest.mark.slow),
        pytest.param("fp4", "offload", False, False, marks=pytest.mark.slow),
        pytest.param("int8", "tp", False, False, marks=pytest.mark.slow),
        pytest.param("float8", "tp", False, False, marks=pytest.mark.slow),
    ],
)
def test_adapters_on_quantized_weights(ranks, folder, name, setting, is_loaded_whole, compiled):
    world, options = SETTINGS[setting]
    ranks(world, qlora, folder, name, options, is_loaded_whole, compiled)


def test_a_plan_leaves_the_model_as_it_is(folder):
    model = plain(folder, CONFIGS["fp4"]())
    plan = autotp.plan(model, 2)
    assert [plan[f"model.layers.0.mlp.{name}_proj.weight"].style for name in ("up", "down")] == ["column", "row"]
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"


def test_other_formats_are_refused_by_name(folder):
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    with pytest.raises(autotp.UsageError, match="BitsAndBytesConfig is not supported"):
        autotp.from_pretrained(folder, quantization_config=config)
    with pytest.raises(autotp.UsageError, match="Int8Params of bitsandbytes"):
        autotp.compile(plain(folder, config))
    with pytest.raises(autotp.UsageError, match="Int8Tensor of torchao"):
        autotp.compile(plain(folder, transformers.TorchAoConfig(torchao.Int8DynamicActivationInt8WeightConfig())))


def test_a_layer_whose_input_is_one_block_is_split_by_column(tmp_path):
    llama(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    plan = autotp.plan(plain(tmp_path, CONFIGS["fp4"]()), 2)
    assert [plan[f"model.layers.0.mlp.{name}_proj.weight"].style for name in ("up", "down")] == ["column", "row"]
