"""Every Python example of the manual runs, on two ranks and with a tiny model in place of the named one.

An example may use the names that ``prelude`` gives. A new one is run unless ``CANNOT_RUN`` lists it.
"""

import contextlib
import copy
import json
import os
import re
import warnings
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from stored import ROOT
from testbed.models import make_tokenizer
from testbed.ranks import as_under_torchrun
from torch.utils.data import DataLoader

import autotp

CANNOT_RUN = {  # by the page, and a text that only this example has
    ("code-map.md", "@rule_of"): "it quotes autotp's own source, whose op has its rule already",
}
NAME = "HuggingFaceTB/SmolLM2-135M"
TAKES_AN_ORDINARY_MODEL = re.compile(
    r"autotp\.(compile|shard|check|plan|cost|initialize|trainer|accelerator|strategy)\("
)
SIZES = {"vocab_size": 129, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
DEEPSPEED_CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_optimization": {"stage": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
}


class Example(NamedTuple):
    page: str
    line: int
    source: str


def examples():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text()
        for match in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            yield Example(page.name, text.count("\n", 0, match.start(1)) + 1, match[1])


def matches(example, page, text):
    return example.page == page and text in example.source


EXAMPLES = list(examples())
RUNNABLE = [each for each in EXAMPLES if not any(matches(each, *key) for key in CANNOT_RUN)]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def prelude(source, model_folder):
    """What the manual leaves to the reader. ``model`` is parallel already, unless the example makes it so."""
    names = {"autotp": autotp, "copy": copy, "torch": torch, "DataLoader": DataLoader, "rank": dist.get_rank()}
    for name in re.findall(r"\b(?:Auto[A-Z]\w+|BitsAndBytesConfig)\b", source):
        names[name] = getattr(transformers, name)
    if "get_peft_model" in source:
        import peft

        names |= {"get_peft_model": peft.get_peft_model, "LoraConfig": peft.LoraConfig}
    if "lightning" in source:
        import lightning

        names["lightning"] = lightning
    if re.search(r"\bmixture\b", source):
        names["mixture"] = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **HEADS))

    ids = torch.arange(32).view(2, 16)
    dataset = [{"input_ids": row, "labels": row} for row in ids.repeat(4, 1)]
    loader = DataLoader(dataset, batch_size=4)
    names |= {"ids": ids, "dataset": dataset, "loader": loader, "micro_batches": list(loader)}

    model = transformers.LlamaForCausalLM.from_pretrained(model_folder).train()
    if re.search(r"\bmodel\b", source) and not re.search(r"autotp\.from_pretrained|\bmodel = Auto", source):
        model = model if TAKES_AN_ORDINARY_MODEL.search(source) else autotp.shard(model, tp=2)
    optimizer = torch.optim.AdamW(model.parameters())
    return names | {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.LinearLR(optimizer)}


@contextlib.contextmanager
def fresh_accelerate():
    """accelerate keeps its settings for the life of the process, which other tests share."""

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    try:
        yield
    finally:
        reset()


def on_a_rank(example, model_folder, folder):
    source = "\n" * (example.line - 1) + example.source.replace(
        NAME, str(model_folder)
    )  # tracebacks have the page's lines
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "GROUP_RANK": "0"}  # the pool has made the group
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", "autotp: float8 does nothing")  # the model is tiny
    with (
        contextlib.chdir(folder),
        as_under_torchrun(),
        fresh_accelerate(),
        mock.patch.dict(os.environ, launcher),
        torch.compiler.set_stance("force_eager"),  # compiling would take minutes, and test_examples.py does it
    ):
        exec(compile(source, example.page, "exec"), prelude(source, model_folder))


@pytest.mark.parametrize("example", RUNNABLE, ids=lambda example: f"{example.page}:{example.line}")
def test_it_runs(ranks, model_folder, tmp_path, example):
    (tmp_path / "ds_config.json").write_text(json.dumps(DEEPSPEED_CONFIG))
    ranks(2, on_a_rank, example, model_folder, tmp_path)


@pytest.mark.parametrize(("page", "text"), CANNOT_RUN)
def test_each_exception_names_one_example(page, text):
    assert sum(matches(example, page, text) for example in EXAMPLES) == 1
