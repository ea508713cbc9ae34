"""Context parallelism, against one process."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from marks import compiles_float32_experts, slow
from testbed import axes, compare
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autotp


def tokens(length, rows=2, seed=0):
    ids = torch.randint(3, 200, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids}


def padded(length):
    batch = tokens(length)
    mask = torch.ones_like(batch["input_ids"])
    mask[0, :2] = mask[1, -3:] = 0
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill((mask * mask.roll(1, 1)) == 0, -100)}


def packed(length):
    positions = torch.cat([torch.arange(5), torch.arange(length - 5)])
    return tokens(length, rows=1) | {"position_ids": positions[None], "use_cache": False}


def parallel(reference, compiled=True, tp=1, **options):
    entry = autotp.compile if compiled else autotp.shard
    return entry(copy.deepcopy(reference), tp, **{"cp": dist.get_world_size() // tp, "inductor": False} | options)


def same_steps(name, batches, compiled=True, sizes=(), **options):
    reference, _ = compare.build(name, **dict(sizes))
    model = parallel(reference, compiled, **options)
    for batch in batches:
        compare.assert_same_step(model, reference, batch)
    return model, reference


def counted(kv_heads, expected):
    model, reference = same_steps("llama", [tokens(32)], sizes={"kv_heads": kv_heads})
    work = compare.measure(lambda: compare.step(model, tokens(32)))
    assert {kind: work.collectives[kind] for kind in expected} == expected, work.collectives
    assert work.multiplications < 0.55 * compare.measure(lambda: compare.step(reference, tokens(32))).multiplications
    assert axes.kept_bytes(model, tokens(32)) < 0.55 * axes.kept_bytes(compare.compiled_copy(reference, 1), tokens(32))


@pytest.mark.parametrize(("kv_heads", "expected"), [(4, {"all_to_all": 16, "all_gather": 1}), (1, {"all_gather": 9})])
def test_attention_trades_for_heads_or_gathers_keys(ranks, kv_heads, expected):
    ranks(2, counted, kv_heads, expected)


@pytest.mark.parametrize(
    ("name", "compiled"),
    [
        *((name, False) for name in ("mistral", "gpt2", "gemma2", "mixtral", "bart", "lfm2", "mamba2")),
        *(
            slow(name, True)
            for name in ("mistral", "gpt2", "gemma2", "mixtral", "bart", "lfm2", "mamba2", "qwen3_next")
        ),
    ],
)
def test_padding_and_windows_at_a_prime_length(ranks, name, compiled):
    ranks(2, same_steps_only, name, [padded(13)], compiled)


def same_steps_only(*args, **options):
    same_steps(*args, **options)


@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_any_lengths_and_packed_documents(ranks, compiled):
    batches = [tokens(3), tokens(4), tokens(17, rows=1), packed(11), packed(14), tokens(9, rows=3)]
    ranks(2, same_steps_only, "llama", batches, compiled, sizes={"kv_heads": 1})


@pytest.mark.parametrize(
    ("name", "compiled", "sizes"),
    [
        slow("llama", True, {"kv_heads": 1}),
        ("llama", False, {"heads": 6, "kv_heads": 3}),
        ("gpt_bigcode", False, {"kv_heads": 1}),
        slow("gemma", True, {"kv_heads": 1}),
        slow("qwen3", True, {"heads": 6, "kv_heads": 3}),
        slow("deepseek_v3", True, {"heads": 3, "kv_heads": 3}),
    ],
)
def test_key_heads_that_tp_ranks_share(ranks, name, compiled, sizes):
    ranks(4, same_steps_only, name, [tokens(13), padded(13)], compiled, sizes, tp=2)


@pytest.mark.parametrize("name", ["mamba", slow("lfm2"), slow("bamba")])
def test_one_row_trades_tokens_for_channels(ranks, name):
    ranks(2, same_steps_only, name, [tokens(10, rows=1)], name == "lfm2")


@pytest.mark.parametrize("name", ["bert", "t5", slow("vit"), slow("whisper")])
def test_other_kinds_of_model(ranks, name):
    ranks(2, same_steps_only, name, [compare.build(name)[1]], False)


def with_auxiliary_loss():
    same_steps("mixtral", [padded(13) | {"output_router_logits": True}])


@compiles_float32_experts
def test_a_routers_auxiliary_loss(ranks):
    ranks(2, with_auxiliary_loss)


class Largest(TorchDispatchMode):
    """Notes the tensors with memory of their own whose last two dimensions both count all tokens."""

    def __init__(self, length):
        super().__init__()
        self.length, self.squares = length, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.shape[-2:] == (self.length,) * 2 and result.stride(-2):
            self.squares.append(op)
        return result


def no_squares():
    for name, batch in (("mistral", padded(21)), ("llama", packed(21)), ("gemma2", tokens(21)), ("bert", padded(21))):
        model = parallel(compare.build(name)[0], compiled=False)
        with Largest(21) as seen:
            compare.step(model, batch)
        assert not seen.squares, name


def test_no_rank_builds_tokens_by_tokens(ranks):
    ranks(2, no_squares)


def log_probabilities(model, ids):
    logits = model(ids, use_cache=False).logits[:, :-1]
    rows = [row.log_softmax(-1).gather(-1, wanted[:, None]) for row, wanted in zip(logits, ids[:, 1:], strict=True)]
    return torch.stack(rows)


def own_losses(lazy, generates):
    reference, _ = compare.build("llama")
    model, ids = parallel(reference, lazy_logits=lazy), tokens(11)["input_ids"]
    results = [log_probabilities(each, ids) for each in (model, reference)]
    for result in results:
        result.cos().sum().backward()
    compare.assert_close(*results)
    compare.assert_same_gradients(model, reference)
    compare.assert_same_step(model, reference, tokens(11))
    if generates:
        with torch.no_grad():
            compare.assert_close(*(log_probabilities(each, ids) for each in (model, reference)))
        assert model.generate(ids, max_new_tokens=3).equal(reference.generate(ids, max_new_tokens=3))


@pytest.mark.parametrize(("lazy", "generates"), [(True, False), slow(True, True), slow(False, True)])
def test_log_probabilities_and_generation(ranks, lazy, generates):
    ranks(2, own_losses, lazy, generates)


def recomputed(how):
    reference, _ = compare.build("mixtral" if how == "experts" else "llama", kv_heads=1)
    if how != "compiler":
        reference.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    model = parallel(reference, zero=3, recompute="all" if how == "compiler" else None)
    compare.assert_same_step(model, reference, tokens(13))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["compiler", "checkpoint", "reentrant", "experts"])
def test_recomputation(ranks, how):
    ranks(2, recomputed, how)


class Block(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.up, self.down, self.p = nn.Linear(8, 16), nn.Linear(16, 8), p

    def forward(self, x):
        return F.dropout(self.down(F.dropout(self.up(x), self.p)), self.p)


def dropout(compiled, tp):
    torch.manual_seed(0)
    model = parallel(nn.Sequential(Block(0.5)), compiled, tp, example_inputs=(torch.ones(1, 16, 8),))
    x = torch.ones(1, 16, 8, requires_grad=True)
    y = model(x)
    compare.assert_same_on_all_ranks(y)
    assert len({tuple(row.tolist()) for row in y[0]}) == 16  # no two tokens got the same masks
    y.sum().backward()
    compare.assert_same_on_all_ranks(x.grad)
    compare.assert_close(autotp.get_full_grad(model[0].down.bias), 2.0 * (y != 0).sum((0, 1)))
    compare.assert_same_on_all_ranks(torch.rand(3), "the generator")


@pytest.mark.parametrize(("compiled", "tp"), [(True, 1), (False, 1), slow(True, 2), slow(False, 2)])
def test_dropout_differs_between_stripes(ranks, compiled, tp):
    ranks(2 * tp, dropout, compiled, tp)


def checked(compiled):
    reference, batch = compare.build("gpt2", dropout=0.2)
    assert autotp.check(reference, batch, 1, cp=2, inductor=False).ok
    batch = tokens(13)
    model = parallel(reference, compiled)
    assert compare.step(model, batch).isfinite()


@pytest.mark.slow
def test_check_compares_dropout_too(ranks):
    ranks(2, checked, True)


class Awkward(nn.Module):
    """It mixes tokens, writes through views and reads values, as no rule foresees."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = nn.Linear(8, 8), nn.Linear(8, 8), nn.Parameter(torch.randn(8))

    def forward(self, x):
        x *= 2
        y = self.first(x)
        y[:, 1:3] += self.gain
        y[..., :2] *= 3
        y = y - y.mean(1, keepdim=True) + y.cumsum(1).flip(1) * y.amax(1, keepdim=True)
        y = y * self.gain if y.sum().item() > -1e9 else y
        return self.second(y.roll(1, 1)) + x[:, :1] + y[y > 0].sum()


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Awkward(), Awkward()])

    def forward(self, x):
        x = x.clone()
        return self.blocks[1](self.blocks[0](x).sin()).sin() + x


def awkward(compiled, rows):
    warnings.filterwarnings("ignore", "autotp: graph break in Awkward")
    torch.manual_seed(0)
    reference = Twice().double()
    model = parallel(reference, compiled)
    inputs = [torch.randn(rows, 7, 8, dtype=torch.float64).div(50).requires_grad_()]
    inputs.append(inputs[0].detach().clone().requires_grad_())
    compare.assert_close(compare.step(model, inputs[:1]), compare.step(reference, inputs[1:]))
    compare.assert_same_gradients(model, reference)
    assert type(inputs[0].grad) is torch.Tensor
    compare.assert_close(inputs[0].grad, inputs[1].grad)


@pytest.mark.parametrize(("compiled", "rows"), [(True, 1), (False, 2)])
def test_code_that_needs_all_tokens(ranks, compiled, rows):
    ranks(2, awkward, compiled, rows)


def refusals():
    with pytest.raises(autotp.UsageError, match="tp=2 x cp=2 does not divide the world size 2"):
        autotp.shard(Block(0), 2, cp=2)
    model = parallel(compare.build("llama")[0], compiled=False)
    assert autotp.topology(model).cp_rank == dist.get_rank() and autotp.topology(model).dp == 1
    with pytest.raises(autotp.UsageError, match="different batches"):
        model(**tokens(8, seed=dist.get_rank()))


def test_refusals(ranks):
    ranks(2, refusals)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"inductor": True},
        {"tp": 2, "sequence_parallel": True, "recompute": 0.5},
        {"zero": 2, "offload": "cpu"},
        {"zero": autotp.Zero(3, group_size=2)},
    ],
    ids=str,
)
def test_with_other_options(ranks, options):
    ranks(2 if "inductor" in options else 4, same_steps_only, "llama", [tokens(29), padded(29)], **options)
