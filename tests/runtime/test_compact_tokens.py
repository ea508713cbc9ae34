"""``compact_tokens`` gives one device's loss and gradients, and saves only what the model allows."""

import copy
import warnings

import numpy
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from marks import compiles_float32_experts
from testbed import axes, compare, real_batches
from torch import nn

import autotp
from autotp.runtime.compact.positions import Positions, Savings

RECORDS = [(13, [17, 6, 11]), (9, [4, 14, 8])]
SMALL = {"heads": 4, "kv_heads": 2}


def batch_of(kind, seed=0):
    records = [(prompt + seed, [each + 2 * seed for each in answers]) for prompt, answers in RECORDS]
    return real_batches.batch_from(records, 256, pads_prompts=kind == "both", seed=seed)


def share_of_needed(model, reference, batch):
    done = torch.tensor(float(real_batches.multiplications(model, batch)))
    dist.all_reduce(done)
    return done.item() / real_batches.needed_multiplications(copy.deepcopy(reference), batch)


@given(st.data())
def test_a_position_gets_the_value_of_one_with_the_same_beginning(data):
    rows, length = data.draw(st.integers(2, 5)), data.draw(st.integers(2, 7))
    ids, mask = (
        numpy.array(data.draw(st.lists(st.integers(0, 1), min_size=rows * length, max_size=rows * length)))
        for _ in range(2)
    )
    ids, mask = ids.reshape(rows, length), mask.reshape(rows, length)
    savings = Savings(*(data.draw(st.booleans()) for _ in range(3)))
    positions = Positions.of(mask == 1, [ids, mask], savings)
    kept, stands_for = positions.indices()
    assert len(kept) % 16 == 0 and not positions.is_skipped[mask == 1].any()
    beginnings = set()
    for row, column in zip(*numpy.nonzero(~positions.is_skipped), strict=True):
        owner, same_column = divmod(kept[stands_for[row, column]], length)
        ours, theirs = (numpy.stack([ids, mask])[:, each, : column + 1] for each in (row, owner))
        assert same_column == column and (ours == theirs).all() and (savings.shares or owner == row)
        beginnings.add((ours.tobytes(), positions.is_skipped[row, : column + 1].tobytes()))
    assert not savings.shares or positions.is_kept.sum() == len(beginnings)


def composes(name, options, change=None):
    reference, _ = compare.build(name, **SMALL)
    reference.config.output_router_logits = name == "mixtral"
    if change == "lora":
        reference = peft.get_peft_model(
            reference, peft.LoraConfig(r=4, init_lora_weights=False, target_modules="all-linear")
        )
    elif change:
        reference.gradient_checkpointing_enable({"use_reentrant": change == "reentrant"})
    model = autotp.compile(copy.deepcopy(reference), **{"inductor": False} | options, compact_tokens=True)
    dp = autotp.topology(model).dp
    for seed, kind in enumerate(["both", "right", "both"]):
        batches = [batch_of(kind, seed + rank) for rank in range(dp)]
        axes.assert_same_step_over_dp(model, reference, batches)
    regions = model._autotp.regions.values()
    assert max(region.compilations for region in regions) <= 3
    if not (change or options.get("recompute")):
        share = share_of_needed(model, reference, batch_of("both", 20)) / dp
        assert 0.9 < share < 1.15, share


@pytest.mark.parametrize(
    ("world", "name", "options", "change"),
    [
        (2, "llama", {"tp": 2}, None),
        pytest.param(2, "mixtral", {"ep": 2, "zero": 3}, None, marks=[compiles_float32_experts, pytest.mark.slow]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (2, "llama", {"cp": 2}, None),
                (2, "llama", {"tp": 2, "sequence_parallel": True}, None),
                (2, "llama", {"tp": 2, "inductor": True}, None),
                (2, "llama", {"tp": 2, "recompute": "all"}, None),
                (2, "llama", {"tp": 2}, "lora"),
                (2, "llama", {"zero": 3}, "plain"),
                (2, "llama", {"cp": 2}, "reentrant"),
                (2, "mixtral", {"tp": 2}, None),
                (2, "mixtral", {"cp": 2}, None),
                (4, "llama", {"tp": 2, "cp": 2, "sequence_parallel": True}, None),
            ]
        ),
    ],
    ids=str,
)
def test_it_composes(ranks, world, name, options, change):
    ranks(world, composes, name, options, change)


class Block(nn.Module):
    def __init__(self, mixes):
        super().__init__()
        self.up, self.down, self.mixes = nn.Linear(24, 40), nn.Linear(40, 24), mixes
        self.norm = nn.BatchNorm1d(40) if mixes == "batch norm" else nn.Identity()

    def forward(self, x, mask):
        h = self.up(x).tanh()
        if self.mixes == "all real tokens":
            h = h + mask[:, None].to(h) @ h / mask.sum(1)[:, None, None]
        elif self.mixes == "earlier padding":
            h = h + h.cumsum(1) / 9
        elif self.mixes == "batch norm":
            h = self.norm(h.mT).mT
        elif self.mixes == "a capacity":
            is_first = h[..., 0] > 0
            h = h * (is_first.flatten().cumsum(0).view_as(is_first) < 60)[..., None]
        elif self.mixes == "dropout":
            h = F.dropout(h, 0.5)
        elif self.mixes == "in place":
            h = self.up(x)
            h[..., :3] += x[..., :3]
        return x + self.down(h)


class Toy(nn.Module):
    def __init__(self, mixes):
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, 24), nn.Linear(24, 256)
        self.blocks = nn.ModuleList(Block(mixes) for _ in range(2))

    def forward(self, input_ids, attention_mask, labels=None):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x, attention_mask)
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def computed_tokens(model, batch):
    """As the first block's first product shows."""
    events = compare.profiled(lambda: model(**batch), "aten::addmm")
    return events[0].shapes()[1][0]


@pytest.mark.parametrize(
    ("mixes", "savings"),
    [
        ("in place", Savings(True, True, True)),
        ("earlier padding", Savings(True, False, True)),
        ("all real tokens", Savings(True, True, False)),
        ("dropout", Savings(True, True, False)),
        ("batch norm", Savings(False, False, True)),
        ("a capacity", None),
    ],
)
def test_only_what_the_model_allows_is_saved(mixes, savings):
    torch.manual_seed(0)
    reference, batch = Toy(mixes), batch_of("both")
    model = autotp.compile(copy.deepcopy(reference), inductor=False, compact_tokens=True, exact_rng=True)
    for each in (model, reference):
        torch.manual_seed(1)
        compare.step(each, batch)
    compare.assert_same_gradients(model, reference)
    ids, mask = batch["input_ids"].numpy(), batch["attention_mask"].numpy()
    expected = len(Positions.of(mask == 1, [ids, mask], savings).indices()[0]) if savings else ids.size
    assert computed_tokens(model, batch) == expected


def test_a_gradient_for_padding_is_an_error_and_a_label_there_is_not():
    reference, batch = Toy("earlier padding"), batch_of("both")
    model = autotp.compile(copy.deepcopy(reference), inductor=False, compact_tokens=True)
    with pytest.raises(autotp.UsageError, match="attention_mask is 0"):
        model(batch["input_ids"], batch["attention_mask"]).square().mean().backward()
    compare.assert_same_step(model, reference, batch | {"labels": batch["input_ids"]})
    compare.assert_same_step(model, reference, batch)


def test_by_default_only_the_head_leaves_positions_out():
    reference, batch = Toy("in place"), batch_of("right")
    model = autotp.compile(copy.deepcopy(reference), inductor=False)
    compare.assert_same_step(model, reference, batch)
    rows = [event.shapes()[1][0] for event in compare.profiled(lambda: model(**batch), "aten::addmm")]
    assert rows == [batch["input_ids"].numel()] * 4 + [int((batch["labels"] != -100).sum())]


def encoder_and_decoder():
    reference, _ = compare.build("t5", **SMALL)
    model = compare.compiled_copy(reference, compact_tokens=True)
    batch = batch_of("right")
    for labels in (batch["input_ids"][:, :7], batch["input_ids"]):  # the second has the encoder's length
        compare.assert_same_step(model, reference, batch | {"labels": labels.contiguous()})


@pytest.mark.slow
def test_a_decoder_is_not_taken_for_its_encoder(ranks):
    ranks(2, encoder_and_decoder)


def on_a_gpu(window):
    reference, _ = compare.build("mistral", **SMALL)
    reference.config.sliding_window = window
    reference.cuda()
    model = compare.compiled_copy(reference, compact_tokens=True, dtype=torch.bfloat16)
    for seed in range(2):
        batch = {name: x.cuda() for name, x in batch_of("both", 3 * seed).items()}
        with warnings.catch_warnings(action="error", category=autotp.SlowPathWarning):
            compare.assert_same_step(model, reference, batch, tolerance=0.05)
        kernels = compare.profiled(lambda: compare.step(model, batch), "aten::_flash_attention_forward")  # noqa: B023
        assert bool(kernels) == (batch["input_ids"].shape[1] <= window)


@pytest.mark.gpu
def test_attention_takes_rows_of_any_length_unless_a_window_cuts_them(ranks):
    ranks(2, on_a_gpu, 32)
