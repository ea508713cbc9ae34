"""Sequence parallelism, and the passes that merge and halve collectives."""

from unittest import mock

import compare
import models
import pytest
import torch
import torch.distributed as dist
from compare import assert_same_step, build, compiled_copy
from torch import nn

from autotp.passes import collectives


def saved_bytes(model, batch):
    storages = {}

    def note(x):
        storage = getattr(x, "piece", x).untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        compare.loss_of(model, batch)
    return sum(storages.values()) - sum(p.nbytes for p in model.parameters())


def any_length(name, lengths, recompute=None, inductor=False, **sizes):
    reference, _ = build(name, **sizes)
    if recompute is not None:
        reference.gradient_checkpointing_enable({"use_reentrant": recompute})
    model = compiled_copy(reference, sequence_parallel=True, exact_rng=True, inductor=inductor)
    for length in lengths:
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(3, 256, (2, length)))
        assert_same_step(model, reference, batch)
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    assert blocks[0]._autotp.region.compilations <= 2 * min(len(lengths), 2)  # the first block takes all tokens
    return compare.measure(lambda: compare.step(model, batch)).collectives


@pytest.mark.parametrize("lengths", [[13], [12, 13, 16, 21]], ids=["odd", "changing"])
def test_any_length(ranks, lengths):
    counts = ranks(2, any_length, "llama", lengths)[0]
    assert counts["all_to_all"] == 2 * 4 and counts["all_reduce"] <= 2 + 3


def test_layer_norms_and_checkpoints_at_tp_3(ranks):
    assert ranks(3, any_length, "gpt2", [11], False, heads=6)[0]["all_to_all"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.dropout = nn.LayerNorm(16), models.Mlp(hidden=32), nn.Dropout(0.5)

    def forward(self, x):
        return self.norm(x + self.dropout(self.mlp(x)))


def dropout_and_memory():
    reference, x = nn.Sequential(Block(), Block(), Block()), torch.ones(2, 32, 16)
    sliced, plain = (compiled_copy(reference, sequence_parallel=choice) for choice in (True, False))
    output = sliced(x)
    compare.assert_same_on_all_ranks(output)
    assert not output[:, :16].equal(output[:, 16:]), "the slices drew the same mask"
    sizes = [saved_bytes(each, (x,)) for each in (sliced, plain)]
    assert sizes[0] < 0.9 * sizes[1], "the split products keep as much either way, the rest half"


def test_slices_draw_their_own_masks_and_save_less(ranks):
    ranks(2, dropout_and_memory)


def merged():
    """Qwen3 has two norm weights in a layer whose gradients are sums over the ranks. Each pair is one all-reduce."""
    counts = [compare.survey_zoo(name)["collectives"]["all_reduce"] for name in ("llama", "qwen3")]
    assert counts[1] == counts[0] + 2


def test_small_all_reduces_travel_as_one(ranks):
    ranks(2, merged)


def halved(inductor):
    reference, batch = models.Mlp(), (torch.randn(9, 16),)
    reference.down.bias = None
    with mock.patch.dict(collectives.LONG, cpu=8):
        assert_same_step(model := compiled_copy(reference, inductor=inductor), reference, batch)
    assert compare.measure(lambda: model(*batch)).collectives["all_reduce"] == dist.get_world_size()


@pytest.mark.parametrize("inductor", [False, True])
def test_a_long_product_is_reduced_in_halves(ranks, inductor):
    ranks(2, halved, inductor)
