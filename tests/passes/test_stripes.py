"""Stripes of the tokens: how they move and reshape, and attention on them. Ranks are threads."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from simulate import on_threads

from autotp.passes.context import attention
from autotp.passes.context.moves import Mover
from autotp.passes.context.stripes import Stripe
from autotp.passes.placement import PARTIAL, WHOLE


class ThreadMover(Mover):
    def _exchange(self, x, kind):
        stacked = self.group.all_gather(x)
        if kind == "all_reduce":
            return stacked.sum(0)
        return stacked if kind == "all_gather" else stacked[:, self.group.rank]


@st.composite
def tensors_and_spreads(draw):
    ranks, length = draw(st.integers(2, 4)), draw(st.integers(1, 19))
    outer, inner = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    tokens = dataclasses.replace(Stripe.for_tokens(1, length, ranks), inner=inner)
    spreads = st.sampled_from([WHOLE, PARTIAL, tokens, Stripe.even(0, ranks), Stripe.even(2, ranks, 2)])
    shape = (2 * ranks, outer * length * inner, 2 * ranks)
    return ranks, shape, draw(spreads), draw(spreads)


@given(tensors_and_spreads())
def test_any_move_keeps_the_tensor(case):
    ranks, shape, source, target = case
    whole = torch.randn(shape, dtype=torch.float64)

    def there_and_back(group):
        mover = ThreadMover(group)
        moved = mover.move(mover.move(whole, WHOLE, source), source, target)
        if isinstance(target, Stripe):
            assert list(moved.shape) == target.local_shape(shape)
            total = group.all_reduce(mover.without_padding(moved, target).sum())
            torch.testing.assert_close(total, whole.sum())
        return mover.move(moved, target, WHOLE)

    for result in on_threads(ranks, there_and_back)[0]:
        torch.testing.assert_close(result, whole)


@given(
    st.integers(2, 3), st.sampled_from([6, 7, 12]), st.sampled_from([(-1, 4), (2, -1), (2, -1, 2, 2), (-1,), (4, -1)])
)
def test_a_reshape_of_the_stripe_is_the_stripe_of_the_reshape(ranks, length, new):
    whole = torch.randn(2, length, 4)
    before = Stripe.for_tokens(1, length, ranks)
    after = before.reshaped(tuple(whole.shape), tuple(whole.reshape(new).shape))
    assert (after is None) == (new == (4, -1))

    def compare(group):
        mover = Mover(group)
        expected = mover.move(whole.reshape(new), WHOLE, after)
        assert mover.move(whole, WHOLE, before).reshape(expected.shape).equal(expected)

    if after:
        on_threads(ranks, compare)


@given(st.integers(2, 4), st.integers(9, 23), st.sampled_from([1, 2]))
def test_causal_attention_on_stripes(ranks, length, key_heads):
    query, grad = torch.randn(2, 2, 4, length, 8, dtype=torch.float64)
    key, value = torch.randn(2, 2, key_heads, length, 8, dtype=torch.float64)
    inputs = [x.clone().requires_grad_() for x in (query, key, value)]
    expected = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    expected = [expected.detach(), *torch.autograd.grad(expected, inputs, grad)]
    stripe = Stripe.for_tokens(2, length, ranks)
    kernel = "aten._scaled_dot_product_flash_attention_for_cpu"

    def attend(group):
        mover, place = ThreadMover(group), (None, group.rank, ranks)
        own, own_grad = (mover.move(x, WHOLE, stripe) for x in (query, grad))
        out, statistics = attention.causal_attention(own, key, value, f"{kernel}.default", *place)
        saved = (own, key, value, out, statistics)
        grads = attention.causal_attention_backward(own_grad, *saved, f"{kernel}_backward.default", *place)
        spreads = (stripe, stripe, PARTIAL, PARTIAL)
        return [mover.move(x, spread, WHOLE) for x, spread in zip((out, *grads), spreads, strict=True)]

    torch.testing.assert_close(on_threads(ranks, attend)[0][0], expected)


def test_all_ranks_have_the_same_causal_work():
    stripe = Stripe.for_tokens(0, 64, 4)
    keys_met, _ = on_threads(4, lambda group: int(Mover(group).tokens(stripe, torch.device("cpu")).sum()))
    assert len(set(keys_met)) == 1


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_gpu_kernels_are_called_as_their_schemas_ask(kernel):
    name = f"aten._scaled_dot_product_{kernel}_attention"
    query, key = (torch.empty(1, 2, rows, 16, device="meta", dtype=torch.bfloat16) for rows in (20, 37))
    out, statistics = attention.in_blocks(query, key, key, f"{name}.default", None, 1, 2)
    grads = attention.in_blocks_backward(out, query, key, key, out, statistics, f"{name}_backward.default", None, 1, 2)
    assert [x.shape for x in (out, *grads)] == [query.shape, query.shape, key.shape, key.shape]
