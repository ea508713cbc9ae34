"""Interrupted saves, damaged files and wrong checkpoints lose nothing, and are named on every rank."""

import errno
import json
import os
import signal
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from testbed import models
from torch import nn

import autotp
from autotp import UsageError
from autotp.checkpoint import tensor_files


def filled(value, tp=None):
    model = models.Mlp()
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return autotp.shard(model, tp) if tp else model


def value_in(path, tp=None):
    model = filled(-1, tp)
    extra = autotp.load(path, model)
    assert all((autotp.get_local_param(p) == extra).all() for p in model.parameters())
    return extra


def save_and_die(path, value, at):
    """In a forked process, which is killed at that call into C while files are written. Returns the calls made."""
    model, calls = filled(value), 0

    def count(frame, event, _):
        nonlocal calls
        if event == "c_call" and (calls or frame.f_code.co_name == "mkdir"):
            calls += 1
            if calls == at:
                os.kill(os.getpid(), signal.SIGKILL)

    if at and (child := os.fork()):
        return os.waitpid(child, 0)[1]
    try:
        sys.setprofile(count)
        autotp.save(path, model, extra=value, overwrite=True)
    finally:
        sys.setprofile(None)
        if at:
            os._exit(0)
    return calls


@pytest.mark.filterwarnings("ignore:.*fork")
def test_killing_a_save_at_any_point_leaves_the_last_good_one(tmp_path):
    autotp.save(tmp_path, filled(0), extra=0)
    calls, found = save_and_die(tmp_path, 0, None), []
    for point in range(1, 41):
        assert save_and_die(tmp_path, 1, calls * point // 42) == signal.SIGKILL
        found.append(value_in(tmp_path))
        autotp.save(tmp_path, filled(0), extra=0, overwrite=True)
        assert len(list(tmp_path.iterdir())) == 2
    assert found == sorted(found) and set(found) == {0, 1}


def failing_write(path, background):
    autotp.save(path, filled(1, 2), extra=1)
    full = mock.patch.object(
        os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left") if dist.get_rank() else None
    )
    with full, pytest.raises(UsageError, match=r"rank-1\.safetensors: No space left"):
        autotp.save(path, filled(2, 2), extra=2, background=background).result()
    if background:
        with pytest.raises(UsageError, match="No space left"):
            value_in(path, 2)
    assert value_in(path, 2) == 1 and len(list(path.iterdir())) == 2


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_write_on_one_rank_reaches_all(ranks, tmp_path, background):
    ranks(2, failing_write, tmp_path, background)


def in_background(path):
    model, go, write = filled(0, 2), threading.Event(), tensor_files.write
    autotp.save(path / "best", model, extra=0)
    with mock.patch.object(tensor_files, "write", lambda *a, **k: go.wait() and write(*a, **k)):
        for step in (8, 9, 10):
            saving = autotp.save(path / f"step-{step}", model, extra=step - 8, background=True, keep=2)
            for parameter in model.parameters():
                parameter.data += 1
            assert step > 8 or not saving.done()
            go.set()
        saving.result()
    assert sorted(each.name for each in path.iterdir()) == ["best", "step-10", "step-9"]
    assert [value_in(each, 2) for each in (path / "step-9", path)] == [1, 2]


def test_background_saves_are_snapshots_and_keep_the_last(ranks, tmp_path):
    ranks(2, in_background, tmp_path)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


DAMAGE = {
    r"rank-1\.safetensors: No such file": lambda file, manifest: file.unlink(),
    r"rank-1\.safetensors has 100 bytes": lambda file, manifest: os.truncate(file, 100),
    r"rank-1\.safetensors is damaged, or": lambda file, manifest: flip(file, 40),
    r"rank-1\.safetensors is damaged: weights/": lambda file, manifest: flip(file, -5056 - 624 * 4 - 2000),
    r"autotp\.json was altered": lambda file, manifest: edit(manifest, tp=1),
    r"autotp\.json has format version 2": lambda file, manifest: edit(manifest, version=2),
    r"autotp\.json: JSONDecodeError": lambda file, manifest: os.truncate(manifest, 30),
    "holds no complete checkpoint": lambda file, manifest: manifest.unlink(),
}


def damaged(path):
    for number, (message, damage) in enumerate(DAMAGE.items()):
        autotp.save(folder := path / str(number), filled(1, 2))
        if dist.get_rank() == 0:
            damage(next(folder.rglob("rank-1.*")), folder / "autotp.json")
        with pytest.raises(UsageError, match=message):
            value_in(folder, 2)


def test_damage_is_named_on_every_rank(ranks, tmp_path):
    ranks(2, damaged, tmp_path)


def test_what_does_not_fit_is_refused_before_anything_changes(tmp_path):
    autotp.save(tmp_path / "weights", model := filled(1))
    autotp.save(tmp_path / "sgd", model, torch.optim.SGD(model.parameters()))
    wider, deeper, same = models.Mlp(hidden=51), filled(0), filled(0)
    deeper.extra = nn.Linear(2, 2)
    cases = [
        ("weights", wider, None, r"up\.weight is \(50, 16\) in it, and \(51, 16\) here"),
        ("weights", deeper, None, r"it has no extra\.weight"),
        ("weights", same.up, None, r"this one has no down\.bias"),
        ("weights", same, autotp.AdamW(same.parameters()), "no optimizer state"),
        ("sgd", same, autotp.AdamW(same.parameters()), "state of SGD, not of AdamW"),
        ("absent", same, None, "absent: No such file"),
    ]
    for name, target, optimizer, message in cases:
        with pytest.raises(UsageError, match=message):
            autotp.load(tmp_path / name, target, optimizer)
    assert not same.up.weight.any() and not deeper.up.weight.any()
    autotp.load(tmp_path / "weights", deeper, strict=False)
    assert deeper.up.weight.all()
    with pytest.raises(UsageError, match=r"extra\['model'\], a Mlp"):
        autotp.save(tmp_path / "weights", model, extra={"model": model})
