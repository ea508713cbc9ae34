"""The README's code and the examples, with a tiny model in place of the named one."""

import contextlib
import re
from unittest import mock

import pytest
from stored import ROOT
from testbed import compare
from testbed.models import make_tokenizer
from testbed.ranks import as_under_torchrun

from autotp.passes import torch_internals

SOURCES = {path.name: path.read_text() for path in sorted((ROOT / "examples").glob("*.py"))}
SOURCES["README"] = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
WRITTEN = {"loop.py": "loop-checkpoint/autotp.json", "lora_trainer.py": "lora-adapter/adapter_model.safetensors"}


def run(name, folder):
    source, names = SOURCES[name].replace("HuggingFaceTB/SmolLM2-135M", str(folder / "model")), {}
    quick = mock.patch.object(torch_internals, "inductor_can_run", return_value=False)
    with as_under_torchrun(), contextlib.chdir(folder), quick:
        exec(compile(source, name, "exec"), names)
    return names["model"]._autotp_context.mesh.topology.tp


@pytest.mark.parametrize("name", SOURCES)
def test_it_runs(ranks, tmp_path, name):
    compare.build("llama", vocab=129)[0].save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    assert ranks(2, run, name, tmp_path) == [2, 2]
    assert (tmp_path / WRITTEN.get(name, "finished/model.safetensors")).exists()
