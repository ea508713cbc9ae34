"""Every released command takes every released flag. The commands run in this process, at tp=1."""

import json
import shlex
import sys
from unittest import mock

import pytest
import torch
import transformers
import typer
from released import SURFACE
from testbed.models import make_tokenizer

import autotp
from autotp import cli

# Of two opposite flags the last wins, so Inductor does not run.
LINES = {
    "plan": "model --tp 1 --devices 2 --memory 1GB --seq 8 --seq-len 8 --batch-size 2 --dtype fp32"
    " --out plan.json --html plan.html",
    "check": "model --tp 1 --dp 1 --zero 1 --dtype bf16 --batch-size 1 --seq-len 8 --tolerance 0.25 --plan plan.json"
    " --inductor --no-inductor",
    "train": "model --tp 1 --dp 1 --zero 3 --dtype bf16 --offload nvme --offload-parameters cpu --nvme-path ."
    " --config config.json --data rows.jsonl --field words --steps 3 --log log.jsonl --batch-size 2 --seq-len 8"
    " --lr 0.01 --seed 1 --exact-rng --no-exact-rng --plan plan.json --inductor --no-inductor"
    " --out run --save-every 1 --keep 2 --resume start",
    "inspect": "run",
    "export": "run exported --model model --dtype fp16",
}
NEW_DEFAULTS = {("train", "--seq-len"): None}  # the changelog has their upgrade steps


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command of ``LINES`` in a folder with the files that they name, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 129}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    model.save_pretrained("model")
    make_tokenizer().save_pretrained("model")
    autotp.save("start", model, autotp.AdamW(model.parameters(), lr=0.01))
    (tmp_path / "config.json").write_text(json.dumps({"gradient_accumulation_steps": 2}))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"words": "a few words to learn " * 9}))

    def run_command(command):
        arguments = ["autotp", command, *shlex.split(LINES[command])]
        eager = torch.compiler.set_stance("force_eager")  # the interface is under test here, and compiling is slow
        with mock.patch.object(sys, "argv", arguments), eager, pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capsys.readouterr()
        assert not ended.value.code, printed
        return printed.out

    verbosity = transformers.logging.get_verbosity()
    yield run_command
    transformers.logging.set_verbosity(verbosity)


@pytest.mark.filterwarnings("ignore:autotp")
def test_released_commands_work(run, tmp_path):
    run("plan")
    assert autotp.Plan.load("plan.json").tp == 1 and (tmp_path / "plan.html").exists()
    assert "OK: none above 0.25" in run("check")
    run("train")
    records = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [(record["step"], record["lr"]) for record in records] == [(1, 0.01), (2, 0.01), (3, 0.01)]
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["step-2", "step-3"]
    assert "after 3 steps" in run("inspect")
    run("export")
    assert transformers.AutoModelForCausalLM.from_pretrained("exported").dtype == torch.float16


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_every_released_flag_is_given_and_keeps_its_default(command):
    defaults = {}
    for parameter in typer.main.get_command(cli.app).commands[command].params:
        defaults |= dict.fromkeys(parameter.opts + parameter.secondary_opts, parameter.default)
    for spellings, default in SURFACE["commands"][command].items():
        for spelling in spellings.split():
            assert defaults.get(spelling, "gone") == NEW_DEFAULTS.get((command, spelling), default), spelling
            assert spelling in LINES[command].split() or not spelling.startswith("--")
