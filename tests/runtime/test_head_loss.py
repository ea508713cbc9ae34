"""The output head fused with the loss, and every other use of its logits, on real ranks against plain PyTorch."""

import contextlib
import copy
import functools
import warnings

import pytest
import torch
from logit_uses import (
    FUSED,
    MADE,
    VOCABULARY,
    assert_same_step,
    head_work,
    inside,
    labels_unknown_to_the_host,
    never_made,
    outside,
    pair,
    small_chunks,
    step,
)
from testbed import compare

import autotp


@small_chunks()
def fused_uses(tp, where, tied, names, **options):
    model, reference, batches = pair(tp, tied, **options)
    mine = batches[autotp.topology(model).dp_rank][None]
    for name in names:
        use, gathers, products = FUSED[name]
        loss_of = functools.partial(where, use=use)
        assert_same_step(model, reference, batches, loss_of, name)  # with the habits of the last use
        loss = assert_same_step(model, reference, batches, loss_of, name)
        _, tokens_if_known = head_work(functools.partial(step, model, mine, loss_of))
        with labels_unknown_to_the_host():
            collectives, tokens = head_work(functools.partial(step, model, mine, loss_of))
        assert (len(tokens), max(tokens) <= 4) == (products, True), (name, tokens)
        assert sum(tokens_if_known) <= sum(tokens), (name, tokens_if_known)
        if tp > 1:
            compare.assert_same_on_all_ranks(loss, name)
            assert collectives["all_gather"] == gathers, (name, collectives)
            # The table's and the block's in forward; the head's and the block's in backward.
            assert collectives["all_reduce"] == 4 + (name == "two_targets"), (name, collectives)


SOME = ["mean", "capped", "shifted", "z_loss", "row_by_row", "divided_in_place"]


@pytest.mark.parametrize(
    ("tp", "where", "tied", "names", "options"),
    [
        (2, inside, False, list(FUSED), {}),
        (2, outside, True, SOME, {}),
        (1, inside, True, SOME, {"zero": autotp.Zero(3, param_persistence_threshold=0)}),
        pytest.param(
            1, outside, False, SOME, {"zero": autotp.Zero(3, param_persistence_threshold=0)}, marks=pytest.mark.slow
        ),
    ],
    ids=["tp-inside", "tp-outside-tied", "zero-inside-tied", "zero-outside"],
)
def test_uses_that_never_make_the_logits(ranks, tp, where, tied, names, options):
    ranks(2, fused_uses, tp, where, tied, names, **options)


@small_chunks()
def made_uses(tp, **options):
    warnings.simplefilter("ignore", autotp.SlowPathWarning)  # some of these gather split logits
    model, reference, batches = pair(tp, **options)
    for where in (inside, outside):
        for name, use in MADE.items():
            assert_same_step(model, reference, batches, functools.partial(where, use=use), (name, where.__name__))


@pytest.mark.parametrize(("tp", "zero"), [(2, 0), (1, 3)])
def test_other_uses_make_them(ranks, tp, zero):
    ranks(2, made_uses, tp, zero=zero)


@small_chunks()
def narrow_types(tp, dtype):
    """Against float32, the error is that of plain PyTorch in the same type. Tiny gradients need the loss scale."""
    factor = 1e-5 if dtype == torch.float16 else 1
    model, exact, batches = pair(tp, dtype=autotp.Precision(dtype, initial_scale=2**22 if factor < 1 else 1))
    plain, mine = copy.deepcopy(exact).to(dtype), batches[autotp.topology(model).dp_rank][None]
    cases = [(inside, "mean"), (inside, "capped"), (outside, "shifted"), (outside, "row_by_row"), (outside, "function")]
    for where, name in cases:
        loss_of = functools.partial(where, use=FUSED[name][0] if name in FUSED else MADE[name])
        with never_made() if name in FUSED else contextlib.nullcontext():
            step(model, mine, loss_of, factor)
        step(exact, batches, loss_of, factor), step(plain, batches, loss_of)
        for (key, ours), theirs, true in zip(
            model.named_parameters(), plain.parameters(), exact.parameters(), strict=True
        ):
            error = (autotp.get_full_grad(ours) - true.grad).norm()
            assert error <= 2 * (theirs.grad.float() * factor - true.grad).norm(), (name, key)


@pytest.mark.parametrize(
    ("tp", "dtype"), [(1, torch.float16), (2, torch.float16), pytest.param(2, torch.bfloat16, marks=pytest.mark.slow)]
)
def test_16_bit_types(ranks, tp, dtype):
    ranks(2, narrow_types, tp, dtype)


@small_chunks()
def under_autocast():
    model, reference, batches = pair(2)
    for name in ("mean", "none", "picked_first"):
        loss_of = torch.autocast("cpu", torch.bfloat16)(functools.partial(inside, use=FUSED[name][0]))
        loss = assert_same_step(model, reference, batches, loss_of, name, tolerance=0.03)
        assert loss.dtype == loss_of(reference, batches[0]).dtype
        assert max(head_work(functools.partial(step, model, batches, loss_of))[1]) <= 4


def test_autocast(ranks):
    ranks(2, under_autocast)


def architecture(name, tp):
    reference, batch = compare.build(name, vocab=VOCABULARY * 3)
    model = compare.compiled_copy(reference, tp)
    with never_made():
        compare.assert_same_step(model, reference, batch)


@pytest.mark.parametrize(("name", "tp"), [pytest.param("gemma2", 2, marks=pytest.mark.slow), ("cohere", 1)])
def test_models_that_cap_or_scale_their_logits(ranks, name, tp):
    ranks(tp, architecture, name, tp)
