"""Each argument of transformers' ``from_pretrained`` works, or is refused by name."""

import pytest
import torch
import transformers
from scripts import llama, seeded

import autotp


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds four models."""
    path = tmp_path_factory.mktemp("model")
    seeded(llama).bfloat16().save_pretrained(path)
    llama().bfloat16().save_pretrained(path, variant="ema")
    llama().bfloat16().save_pretrained(path, variant="parts", max_shard_size="20KB")
    torch.save(llama().bfloat16().state_dict(), path / "pytorch_model.bin")
    llama(num_hidden_layers=1).config.save_pretrained(path / "short")
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"variant": "ema"},
        {"variant": "parts"},
        {"use_safetensors": False},
        {"dtype": "auto", "trust_remote_code": False, "device_map": None, "low_cpu_mem_usage": True},
        {"dtype": "float32", "trust_remote_code": True, "device_map": {"": "cpu"}},
        {"torch_dtype": torch.float16, "attn_implementation": "eager", "output_loading_info": False},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=3), "proxies": None},
        {"config": "short", "dtype": torch.float32},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_loads_what_transformers_does(folder, options):
    if "config" in options:
        options = options | {"config": str(folder / options["config"])}
    ours, theirs = (each.from_pretrained(folder, **options) for each in (autotp, transformers.LlamaForCausalLM))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours.config._attn_implementation == theirs.config._attn_implementation
    assert ours.generation_config.max_new_tokens == theirs.generation_config.max_new_tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "fp16"}, "no model.fp16.safetensors"),
        ({"device_map": "auto"}, "device_map"),
        ({"tp_plan": "auto"}, "tp_plan"),
        ({"output_loading_info": True}, "output_loading_info"),
        ({"dtype": "float7"}, "dtype must be"),
        ({"trust_remote_code": True, "config": transformers.LlamaConfig(auto_map={"a": "b.C"})}, "never runs"),
    ],
)
def test_the_rest_is_named(folder, options, message):
    with pytest.raises(autotp.UsageError, match=message):
        autotp.from_pretrained(folder, **options)
