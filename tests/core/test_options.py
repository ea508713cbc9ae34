"""One ``Options`` behind every entry point, and a mesh of named axes."""

import dataclasses
import inspect

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from stored import ROOT

import autotp
from autotp.core.mesh import Mesh
from autotp.core.options import OPTION_NAMES, Options
from autotp.runtime.context import require_context

CONFIG = {"train_micro_batch_size_per_gpu": 1}
WAYS_IN = {
    "compile": lambda **options: autotp.compile(torch.nn.Linear(2, 2), **options),
    "shard": lambda **options: autotp.shard(torch.nn.Linear(2, 2), **options),
    "initialize": lambda **options: autotp.initialize(model=torch.nn.Linear(2, 2), config=CONFIG, **options)[0],
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_in_keeps_the_options(way):
    options = require_context(WAYS_IN[way](chunks=3, lazy_logits=True)).options
    assert (options.chunks, options.lazy_logits) == (3, True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.chunks = 2
    with pytest.raises(autotp.UsageError, match="chunks must be a whole number"):
        WAYS_IN[way](chunks=0)
    with pytest.raises(TypeError, match="chunk_count"):
        WAYS_IN[way](chunk_count=2)


def test_a_bad_option_is_named_before_any_file_is_read():
    with pytest.raises(autotp.UsageError, match="zero must be"):
        autotp.from_pretrained("no such folder", zero=4)
    with pytest.raises(autotp.UsageError, match="no option chunk_count"):
        autotp.trainer(transformers.Trainer, chunk_count=2)


def test_each_field_is_an_argument_and_is_documented():
    manual = (ROOT / "docs" / "interface.md").read_text()
    for function in (autotp.compile, autotp.shard):
        assert list(inspect.signature(function).parameters) == ["model", *OPTION_NAMES]
        assert all(f"{name}: " in function.__doc__ and f"`{name}`" in manual for name in OPTION_NAMES)


def test_ranks_compare_the_long_forms():
    short, long = Options(zero=3, offload="cpu"), Options(zero=autotp.Zero(3), offload=autotp.Offload(buffer_count=2))
    assert short.shared_by_ranks() == long.shared_by_ranks() != Options(zero=3).shared_by_ranks()


@given(st.integers(1, 6), st.integers(1, 6))
def test_a_mesh_numbers_its_ranks_as_a_grid(dp, tp):
    grid = torch.arange(dp * tp).view(dp, tp)
    for rank in range(dp * tp):
        mesh = Mesh.seen_by(rank, dp=dp, tp=tp)
        assert grid[mesh["dp"].rank, mesh["tp"].rank] == rank == mesh.rank and mesh.size == dp * tp
        assert mesh.topology == autotp.Topology(tp, dp, rank % tp, rank // tp)
