"""Checkpoints on the storage that clusters have, and of more ranks than a test can start."""

import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from scripts import llama, mlp, seeded, step
from testbed import clusters, compare

import autotp
from autotp.checkpoint import files, folder
from autotp.checkpoint.boxes import Box, owned_boxes
from autotp.checkpoint.holders import SavedLayout, ranks_with
from autotp.checkpoint.saving import require_shared_folder
from autotp.core.layout import ExpertLayout, Layout
from autotp.core.mesh import Mesh, everyone
from autotp.passes.placement import WHOLE, deal, place
from autotp.passes.spans import Spans


def on_an_object_store(path):
    model, other = (autotp.shard(seeded(mlp), zero=3) for _ in range(2))
    optimizer = torch.optim.AdamW(model.parameters())
    language_model = autotp.shard(seeded(llama), 2)
    with clusters.like_an_object_store():
        require_shared_folder(path, everyone())
        for number in (1, 2, 2):
            step(model, optimizer)
            autotp.save(path / f"step-{number}", model, optimizer, keep=1, background=number == 1).result()
            language_model.save_pretrained(path / "export")
        autotp.load(path, other)
    compare.assert_equal_shards(list(other.parameters()), list(model.parameters()))
    assert sorted(os.listdir(path)) == ["export", "step-2"] and len(os.listdir(path / "step-2")) == 2
    compare.assert_same_weights(autotp.from_pretrained(path / "export"), seeded(llama))


def test_a_folder_that_forbids_renames_links_and_rewriting(ranks, tmp_path):
    ranks(2, on_an_object_store, tmp_path)


@pytest.mark.parametrize("manifest", [None, "{"])
def test_a_save_that_was_killed_while_it_copied_its_manifest(tmp_path, manifest):
    path = tmp_path / "step-1"
    autotp.save(path, seeded(mlp), extra=1)
    (path / folder.MANIFEST).rename(files.draft_of(path / folder.MANIFEST))
    if manifest:
        (path / folder.MANIFEST).write_text(manifest)
    assert autotp.load(tmp_path, mlp()) == 1
    autotp.save(path, mlp(), extra=2, overwrite=True)
    assert autotp.load(tmp_path, mlp()) == 2 and len(os.listdir(path)) == 2


def test_the_next_save_clears_what_a_killed_one_left(tmp_path):
    for name in ("step-1", "step-2", "step-3", "other-1"):
        with mock.patch.object(folder, "commit", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            autotp.save(tmp_path / name, mlp())
    (tmp_path / "step-2" / "notes.txt").touch()
    (note,) = (tmp_path / "step-3").glob("*/writer")
    note.write_text(note.read_text().replace(str(os.getpid()), str(os.getppid())))  # a job that is still running
    autotp.save(tmp_path / "step-4", mlp())
    assert sorted(path.parent.name for path in tmp_path.glob("*/data-*")) == ["other-1", "step-3", "step-4"]
    assert not (tmp_path / "step-1").exists() and (tmp_path / "step-2" / "notes.txt").exists()


def seen_late(path):
    model = autotp.shard(seeded(mlp), 2)
    stock, shows_at = folder.require_files, time.monotonic() + 1

    def late(*args):
        if time.monotonic() < shows_at:
            raise autotp.UsageError("no such file")
        stock(*args)

    with mock.patch.object(folder, "require_files", late):
        autotp.save(path / "saved", model, extra=1)
    if dist.get_rank() == 1:
        threading.Timer(1, (path / "late").symlink_to, [path / "saved"]).start()
    assert autotp.load(path / ("late" if dist.get_rank() else "saved"), model) == 1


def test_files_that_show_late(ranks, tmp_path):
    ranks(2, seen_late, tmp_path)


def unshared(path):
    with mock.patch.dict(os.environ, AUTOTP_TIMEOUT="0.3"), pytest.raises(autotp.UsageError, match="all hosts share"):
        require_shared_folder(path / str(dist.get_rank()), everyone())


def test_hosts_that_share_no_disk_are_refused(ranks, tmp_path):
    ranks(2, unshared, tmp_path)


def test_a_rank_opens_the_files_that_hold_its_shards(tmp_path):
    tensors = {"first": torch.randn(64, 24), "second": torch.randn(24, 7)}
    for size in (16, 128):
        clusters.write_as_ranks(tmp_path / str(size), size, tensors)
        assert clusters.read_as_rank(tmp_path / str(size), size - 1, size, tensors)[0] == 3
    assert clusters.read_as_rank(tmp_path / "128", 9, 64, tensors)[0] <= 8


def test_hosts_connect_to_few_others():
    assert clusters.connections_a_rank(24) <= 4


@given(st.integers(1, 3), st.integers(1, 2), st.integers(1, 3), st.booleans(), st.integers(0, 2), st.data())
def test_the_layout_names_every_rank_that_saved_a_part(tp, ep, holders, is_sharded, dim, data):
    shape, size = (5, 4, 3), tp * ep * holders
    placement = place(deal(shape[dim], tp), dim) if dim or ep == 1 else WHOLE
    kind, shards = ExpertLayout if ep > 1 else Layout, ep * holders if is_sharded else ep
    layouts = [kind("", shape, placement, Mesh.seen_by(rank, ep, dp=size // tp, tp=tp), shards) for rank in range(size)]
    starts = [data.draw(st.integers(0, length - 1)) for length in shape]
    wanted = Box(tuple(Spans.span(start, min(start + 2, length)) for start, length in zip(starts, shape, strict=True)))
    have = {rank for rank, each in enumerate(layouts) if any((own.box & wanted).numel for own in owned_boxes(each))}
    assert have <= set(ranks_with(wanted, shape, SavedLayout.of(layouts[0]), tp, size))
