"""Resuming, exporting and watching a run of ``autotp train``. The commands run in this process, op by op."""

import json
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from marks import slow
from testbed import compare
from testbed.models import make_tokenizer

import autotp
from autotp import cli
from autotp.cli import train

pytestmark = pytest.mark.filterwarnings("ignore:autotp")
FLAGS = "--data data.jsonl --lr 0.01 --schedule cosine --warmup 2 --batch-size 2 --seq-len 24 --held-out 2"


def save_model(name, kind="llama", seed=0):
    compare.build(kind, vocab=129, seed=seed)[0].save_pretrained(name)
    make_tokenizer().save_pretrained(name)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a line and returns what it printed. With ``fails``, it must end with that message."""
    monkeypatch.chdir(tmp_path)
    save_model("model")
    records = [{"prompt": f"{n} squared is ", "completion": n * n} for n in range(30)]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, records)))

    def run(line, fails=None, mfu=False):
        eager = torch.compiler.set_stance("force_eager")
        with monkeypatch.context() as patch, eager, pytest.raises(SystemExit) as ended:
            patch.setattr(sys, "argv", ["autotp", *shlex.split(line)])
            if not mfu:
                patch.setattr(train.TrainingJob, "_least_seconds_a_token", lambda *_: None)
            cli.main()
        printed = capsys.readouterr()
        assert (ended.value.code or 0) == (2 if fails else 0) and (fails or "") in printed.err, printed
        return printed.out + printed.err

    verbosity = transformers.logging.get_verbosity()
    yield run
    transformers.logging.set_verbosity(verbosity)


def logged(path, *keys):
    return [[record[key] for key in keys] for record in map(json.loads, Path(path).read_text().splitlines())]


def test_a_resumed_run_takes_its_own_flags_and_data(command):
    command(f"train model {FLAGS} --lora 2 --seed 3 --steps 5 --save-every 2 --out run --log all")
    assert "going on from step 2" in command("train model --resume run/step-2 --log rest")
    assert logged("rest", "step", "loss", "lr") == logged("all", "step", "loss", "lr")[2:]


def test_a_flag_that_differs_is_followed_or_refused(command):
    command("train model --data data.jsonl --lr 0.01 --steps 1 --out run")
    command("train model --resume run --steps 2 --lr 0.5 --log followed")
    assert logged("followed", "step", "lr") == [[2, 0.5]]
    for flag in ("--seed 1", "--lora 2", "--held-out 3", "--loss-on all"):
        command(f"train model --resume run --steps 2 {flag}", fails=f"{flag.split()[0]}")
    command("train model --resume run --steps 2 --out run --keep 1", fails="pass --data")
    save_model("other", seed=1)
    command("train other --resume run --steps 2", fails="has other weights")
    shutil.copytree("model", "moved"), shutil.copy("data.jsonl", "moved.jsonl")
    assert "top of the data" not in command("train moved --resume run --steps 2 --data moved.jsonl --out run")
    Path("new.jsonl").write_text('{"text": "something else"}')
    command("train model --resume run --steps 3 --data new.jsonl --out run", fails="has other records")
    assert "top of the data" in command("train model --resume run --steps 3 --data new.jsonl --out second")
    Path("moved.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    command("train model --resume run --steps 3", fails="has other records")


def test_another_runs_folder_is_refused(command):
    command("train model --steps 1 --out a")
    command("train model --steps 2 --resume a --out b")
    before = Path("b/step-2/autotp.json").read_text()
    for flags in ("", "--resume a"):
        command(f"train model --steps 2 --out b {flags}", fails="holds checkpoints of another run")
    assert Path("b/step-2/autotp.json").read_text() == before
    command("train model --steps 3 --resume b --out b --keep 1")
    assert [path.name for path in Path("b").iterdir()] == ["step-3"]


def test_the_newest_checkpoint_is_taken_beside_a_file_latest(command):
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    config = {"train_batch_size": 4, "optimizer": {"type": "AdamW", "params": {"lr": 0.125}}}
    autotp.initialize(model=model, config=config, inductor=False)[0].save_checkpoint("run")
    for steps in (2, 3):
        command(f"train model --steps {steps} --resume run --out run --keep 1 --log log-{steps}")
    assert logged("log-3", "step", "lr") == [[3, 0.125]] and "after 3 steps" in command("inspect run")


@pytest.mark.parametrize("kind", [slow("llama"), slow("gpt2"), "mixtral"])
def test_export_merges_an_adapter(command, kind):
    save_model("base", kind)
    command("train base --data data.jsonl --lora 2 --lr 0.05 --steps 2 --out run")
    assert "with its tokenizer" in command("export run merged")
    base, merged = map(transformers.AutoModelForCausalLM.from_pretrained, ("base", "merged"))
    ids = torch.arange(12)[None]
    before = base(ids).logits
    expected = peft.PeftModel.from_pretrained(base, "run/adapter")(ids).logits
    assert not torch.allclose(before, expected, atol=1e-3)
    torch.testing.assert_close(merged(ids).logits, expected, rtol=1e-4, atol=1e-5)
    save_model("base", kind, seed=1)
    command("export run merged", fails="has other weights")


def test_a_full_disk_under_the_log_does_not_cost_the_run(command):
    printed = command("train model --steps 2 --log /dev/full --out run")
    assert printed.count("cannot write the log") == 1 and Path("run/step-2/autotp.json").exists()


def test_a_run_can_be_watched(command, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    with mock.patch.object(wandb.Run, "log", autospec=True, side_effect=wandb.Run.log) as sent:
        printed = command("train model --steps 2 --log log --tensorboard board --wandb project", mfu=True)
    wandb.teardown()
    losses = [loss for loss, mfu in logged("log", "loss", "mfu") if 0 < mfu < 1]
    assert " left " in printed and "MFU" in printed and len(losses) == 2
    assert [event.value for event in EventAccumulator("board").Reload().Scalars("loss")] == pytest.approx(losses)
    assert [call.args[1]["loss"] for call in sent.call_args_list] == losses and list(Path().glob("wandb/*/*.wandb"))
