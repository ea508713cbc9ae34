"""A save removes or replaces only checkpoints of its own run, and a load changes nothing before it has verified all."""

import copy
import os
import subprocess
import sys
import time
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from scripts import X, llama, mlp, parallel, step, weights

import autotp


def names(folder):
    return sorted(path.parent.name for path in Path(folder).glob("*/autotp.json"))


def trained():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    return model, optimizer


def test_keep_spares_other_runs_and_follows_a_resumed_one(tmp_path):
    first, second, resumed, fine_tuned = (trained() for _ in range(4))
    autotp.save(tmp_path / "llama-70b", *first)
    for size in (7, 8):
        autotp.save(tmp_path / f"llama-{size}b", *second, keep=1)
    assert names(tmp_path) == ["llama-70b", "llama-8b"]
    autotp.load(tmp_path / "llama-70b", fine_tuned[0])  # its weights alone begin another run
    autotp.save(tmp_path / "llama-1b", *fine_tuned, keep=1)
    autotp.load(tmp_path / "llama-8b", *resumed)
    autotp.save(tmp_path / "llama-9b", *resumed, keep=1)
    assert names(tmp_path) == ["llama-1b", "llama-70b", "llama-9b"]


@pytest.mark.parametrize("background", [False, True])
def test_neither_of_two_runs_with_one_path_is_lost(tmp_path, background):
    first, second, loaded = mlp(), mlp(), mlp()
    for _ in range(2):
        autotp.save(tmp_path / "last", first)
    with pytest.raises(autotp.UsageError, match=r"another run, so this one was saved as .*overwrite=True"):
        autotp.save(tmp_path / "last", second, background=background)
        autotp.load(tmp_path, loaded)
    for path, model in ((tmp_path, first), (next(tmp_path.glob("run-*")), second)):
        autotp.load(path, loaded)
        assert loaded(X).equal(model(X))
    autotp.save(tmp_path / "last", second, overwrite=True)
    autotp.load(tmp_path, loaded)
    assert loaded(X).equal(second(X))


def damaged(folder):
    def state(model, optimizer):
        moments = [optimizer.state[each]["exp_avg"].tolist() for each in model.parameters()]
        return copy.deepcopy([weights(model), moments])

    model = parallel(mlp, {"zero": 3})
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    autotp.save(folder, model, optimizer)
    step(model, optimizer)
    before, [file] = state(model, optimizer), folder.glob("data-*/rank-1.safetensors")
    whole = file.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    for position in range(start, start + 456, 64):  # over this rank's weights and moments
        dist.barrier()
        if dist.get_rank() == 0:
            file.write_bytes(whole[:position] + bytes([whole[position] ^ 64]) + whole[position + 1 :])
        dist.barrier()
        with pytest.raises(autotp.UsageError, match="is damaged"):
            autotp.load(folder, model, optimizer)
        torch.testing.assert_close(state(model, optimizer), before, rtol=0, atol=0)


def test_a_damaged_box_changes_nothing_on_any_rank(ranks, tmp_path):
    ranks(2, damaged, tmp_path)


FULL_DISK = """
import multiprocessing, resource, sys, torch, autotp
def save(asks):
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    saving = autotp.save(sys.argv[1], torch.nn.Linear(64, 64), background=True)
    asks and saving.exception()
for asks in (False, True):
    child = multiprocessing.get_context("fork").Process(target=save, args=[asks])
    child.start(), child.join(), print(child.exitcode)
log = open(sys.argv[1] + ".log", "w")
log.write("not flushed")
save(False)
"""


def test_a_failed_background_save_fails_the_process(tmp_path):
    ended = subprocess.run([sys.executable, "-c", FULL_DISK, tmp_path / "run"], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.split()) == (1, ["1", "0"]) and "File too large" in ended.stderr
    assert (tmp_path / "run.log").read_text() == "not flushed"


def exporting(folder):
    for name in ("model", "adapter_model"):
        model = parallel(llama, {})
        if name == "adapter_model":
            model = peft.get_peft_model(model, peft.LoraConfig(r=2))
        time.sleep(0.3 * (dist.get_rank() == 0))
        model.save_pretrained(folder / name)
        assert os.path.exists(folder / name / f"{name}.safetensors")
        with pytest.raises(autotp.UsageError, match=r"cannot .*config.json"):
            model.save_pretrained(next((folder / name).glob("*config.json")))


def test_save_pretrained_under_dp_returns_and_fails_alike_on_every_rank(ranks, tmp_path):
    ranks(2, exporting, tmp_path)
