"""The code of the README, the guide and the examples, with a tiny model in place of the named one."""

import contextlib
import re

import pytest
from marks import slow
from safetensors.torch import load_file
from stored import ROOT
from testbed import compare
from testbed.models import make_tokenizer
from testbed.ranks import as_under_torchrun

import autotp

SOURCES = {path.name: path.read_text() for path in sorted((ROOT / "examples").glob("*.py"))}
SOURCES["README"] = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
GUIDE = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "getting-started.md").read_text(), re.DOTALL)


@pytest.fixture
def folder(tmp_path):
    compare.build("llama", heads=2, kv_heads=2, vocab=129)[0].save_pretrained(tmp_path / "model")
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path


def execute(source, folder):
    names = {}
    with contextlib.chdir(folder):
        exec(re.sub(r"HuggingFaceTB/SmolLM2-135M(-Instruct)?", str(folder / "model"), source), names)
    return names["trainer"].model if "trainer" in names else names["model"]


def on_a_rank(source, folder):
    with as_under_torchrun():
        model = execute(source, folder)
    where = autotp.topology(model)
    return where.tp, where.dp, sum(autotp.get_local_param(parameter).numel() for parameter in model.parameters())


OUTCOMES = {  # dp, and a file that it writes
    "README": (1, "finished/model.safetensors"),
    "dpo.py": (1, "dpo/model.safetensors"),
    "grpo.py": (1, "grpo/model.safetensors"),
    "loop.py": (2, "loop-checkpoint/autotp.json"),
    "lora_trainer.py": (1, "lora-adapter/adapter_model.safetensors"),
}


@pytest.mark.parametrize("name", [name if name in ("README", "loop.py") else slow(name) for name in SOURCES])
def test_it_runs(ranks, folder, name):
    dp, written = OUTCOMES[name]
    assert {result[:2] for result in ranks(2 * dp, on_a_rank, SOURCES[name], folder)} == {(2, dp)}
    assert (folder / written).exists()


@pytest.mark.slow
def test_the_guides_two_scripts_end_with_the_same_weights(ranks, folder):
    one_device, many = GUIDE
    start = load_file(folder / "model" / "model.safetensors")
    expected = execute(one_device, folder).state_dict()
    held = max(result[2] for result in ranks(4, on_a_rank, many, folder))
    assert held < 0.3 * sum(weight.numel() for weight in expected.values())
    for name, weight in load_file(folder / "finished" / "model.safetensors").items():
        update = expected[name] - start[name]
        assert (weight - expected[name]).norm() < 1e-2 * update.norm(), name
