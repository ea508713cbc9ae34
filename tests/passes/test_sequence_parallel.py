"""Sequence parallelism, and the pass that merges small collectives."""

import graphs
import pytest
import torch
from testbed import compare, models
from testbed.compare import assert_same_step, build, compiled_copy
from torch import nn
from torch.utils.checkpoint import checkpoint


def saved_bytes(model, batch):
    storages = {}

    def note(x):
        storage = x.untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        compare.loss_of(model, batch)
    return sum(storages.values()) - sum(p.nbytes for p in compare.shards(model))


def tokens(*shape):
    return dict.fromkeys(("input_ids", "labels"), torch.randint(3, 256, shape))


def any_shape(name, shapes, recompute=None, inductor=False, chunks=None, **sizes):
    reference, _ = build(name, **sizes)
    if recompute is not None:
        reference.gradient_checkpointing_enable({"use_reentrant": recompute})
    model = compiled_copy(reference, sequence_parallel=True, exact_rng=True, inductor=inductor, chunks=chunks)
    with graphs.recorded() as made:
        for shape in shapes:
            assert_same_step(model, reference, batch := tokens(*shape))
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    assert blocks[0]._autotp.region.compilations <= 2 * min(len(shapes), 2)  # the first block takes all tokens
    if name != "gpt2":  # whose dropout, with nothing to drop, is a clone
        assert not any(map(graphs.copies_beside_collectives, made))
    return graphs.launched(lambda: compare.step(model, batch))


@pytest.mark.parametrize(
    ("shapes", "chunks"),
    [
        pytest.param([(2, 12)], None, marks=pytest.mark.slow),
        ([(3, 13)], 2),
        pytest.param([(3, 12), (3, 13), (3, 16), (3, 21)], 3, marks=pytest.mark.slow),
    ],
    ids=["even", "odd", "changing"],
)
def test_any_length(ranks, shapes, chunks):
    counts = ranks(2, any_shape, "llama", shapes, chunks=chunks)[0]
    assert counts["reduce_scatter"] == 2 * 4 * (chunks or 1)
    # A block gathers twice in forward and four times in backward. Those at the ends add or save one.
    assert counts["all_gather"] <= (2 * 6 + 1) * (chunks or 1)


@pytest.mark.slow
def test_layer_norms_and_checkpoints_at_tp_3(ranks):
    assert ranks(3, any_shape, "gpt2", [(2, 11)], False, chunks=2, heads=6)[0]["reduce_scatter"]


@pytest.mark.slow
def test_slices_cross_reentrant_checkpoints(ranks):
    assert ranks(2, any_shape, "llama", [(2, 12)], True)[0]["reduce_scatter"]


@pytest.mark.slow
def test_changing_lengths_through_inductor(ranks):
    assert ranks(2, any_shape, "qwen2", [(3, 12), (3, 13), (3, 16)], inductor=True, chunks=2)[0]["reduce_scatter"] == 16


class Meddling(nn.Module):
    """Between its blocks, it reads and writes the tokens."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(dropout=0) for _ in range(4))

    def forward(self, x):
        x = self.blocks[0](x)
        early = x.mean(1, keepdim=True)
        x = self.blocks[1](x)
        x[:, 1] *= 2
        x = self.blocks[2](x)
        return self.blocks[3](x.add_(early))


def meddled_with():
    reference, batch = Meddling(), (torch.randn(3, 5, 16),)
    model = compiled_copy(reference, sequence_parallel=True, chunks=2)
    assert_same_step(model, reference, batch)
    assert graphs.launched(lambda: model(*batch))["reduce_scatter"] == 4 * 2


def test_code_between_blocks_sees_all_tokens(ranks):
    ranks(2, meddled_with)


class Block(nn.Module):
    def __init__(self, dropout=0.5):
        super().__init__()
        self.norm, self.mlp, self.dropout = nn.LayerNorm(16), models.Mlp(hidden=32), nn.Dropout(dropout)

    def forward(self, x):
        return self.norm(x + self.dropout(self.mlp(x)))


def dropout_and_memory():
    reference, x = nn.Sequential(Block(), Block(), Block()), torch.ones(2, 32, 16)
    sliced, plain = (compiled_copy(reference, sequence_parallel=choice) for choice in (True, False))
    output = sliced(x)
    compare.assert_same_on_all_ranks(output)
    assert not output[0].equal(output[1]), "the slices drew the same mask"
    sizes = [saved_bytes(each, (x,)) for each in (sliced, plain)]
    assert sizes[0] < 0.9 * sizes[1], "the split products keep as much either way, the rest half"


@pytest.mark.slow
def test_slices_draw_their_own_masks_and_save_less(ranks):
    ranks(2, dropout_and_memory)


def merged():
    """Qwen3 has two norm weights in a layer whose gradients are sums over the ranks. Each pair is one all-reduce."""
    counts = [compare.survey_zoo(name)["collectives"]["all_reduce"] for name in ("llama", "qwen3")]
    assert counts[1] == counts[0] + 2


@pytest.mark.slow
def test_small_all_reduces_travel_as_one(ranks):
    ranks(2, merged)


class Checkpointed(nn.Sequential):
    """Its blocks are recomputed, one in each of torch's two ways."""

    def forward(self, x):
        x = checkpoint(self[0], x, use_reentrant=False)
        return checkpoint(self[1], x, use_reentrant=True)


def small_checkpointed_blocks():
    reference = Checkpointed(Block(dropout=0), Block(dropout=0))
    model = compiled_copy(reference, sequence_parallel=True, example_inputs=(torch.randn(1, 5, 16),))
    for length in (5, 6):
        assert_same_step(model, reference, batch := (torch.randn(1, length, 16, requires_grad=True),))
    launched = graphs.launched(lambda: compare.step(model, batch))
    # A block's three small gradients that are sums over the tokens or the ranks travel as one.
    assert launched["reduce_scatter"] and launched["all_reduce"] == 2


@pytest.mark.slow
def test_slices_with_changing_lengths_checkpoints_and_merged_all_reduces(ranks):
    ranks(2, small_checkpointed_blocks)
