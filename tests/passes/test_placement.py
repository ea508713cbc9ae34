"""Index sets and cuts, against Python sets and plain tensors."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from autotp.passes.placement import align, cut, deal, place, reshaped
from autotp.passes.spans import Spans

sets = st.frozensets(st.integers(0, 23))


def runs_of(members):
    return Spans.of((k, k + 1) for k in members)


def members(runs):
    return {k for span in runs for k in range(*span)}


@given(sets, sets, st.integers(0, 24), st.integers(1, 5))
def test_runs_behave_as_sets(a, b, index, factor):
    x, y = runs_of(a), runs_of(b)
    assert (x | y, x & y, x - y) == (runs_of(a | b), runs_of(a & b), runs_of(a - b))
    assert (x <= y, x.count, x.position(index)) == (a <= b, len(a), sum(k < index for k in a))
    assert members(x.coarsen(factor)) == {k // factor for k in a}


@given(st.lists(sets, min_size=2, max_size=4).filter(any), st.integers(1, 3), st.integers(1, 3))
def test_equal_cuts_compare_equal(held, times, unit):
    pieces = tuple(map(runs_of, held))
    spelled_out = tuple(piece.scale(unit).tile(24 * unit, times) for piece in pieces)
    along = cut(24, pieces, unit)
    assert along == cut(24 * unit * times, spelled_out)
    assert along is None or along.over(24 * unit * times) == spelled_out


@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 4), st.integers(2, 9))
def test_deal_covers_and_balances(groups, blocks, unit, ranks):
    groups = min(groups, ranks)
    length = groups * blocks * unit
    along = deal(length, ranks, groups * blocks, groups)
    if along:
        pieces = along.over(length)
        assert along.covers and len(pieces) == ranks
        assert all(piece.coarsen(blocks * unit).count == 1 for piece in pieces)
        if groups == 1:
            assert max(p.count for p in pieces) - min(p.count for p in pieces) <= unit


def test_nine_heads_over_two_ranks():
    assert [str(piece) for piece in deal(576, 2, 9).over(576)] == ["0:320", "320:576"]


@given(st.sampled_from([2, 3, 4, 6, 12]), st.sampled_from([2, 3, 4, 6, 12]), st.integers(2, 4))
def test_align_keeps_the_indices(a, b, ranks):
    first, second = deal(24, ranks, a), deal(24, ranks, b)
    x, y = align(first, second)
    assert (x.size, x.inner) == (y.size, y.inner)
    assert (x.over(24), y.over(24)) == (first.over(24), second.over(24))


@st.composite
def two_shapes(draw):
    primes = draw(st.lists(st.sampled_from([1, 2, 2, 3]), min_size=2, max_size=6))

    def grouping():
        order = draw(st.permutations(primes))
        edges = [0, *sorted(draw(st.sets(st.integers(1, len(primes) - 1)))), len(primes)]
        return tuple(math.prod(order[a:b]) for a, b in itertools.pairwise(edges))

    return grouping(), grouping()


@given(two_shapes(), st.integers(0, 5), st.integers(2, 4))
def test_a_reshape_never_loses_an_element(shapes, dim, ranks):
    def held(placement, shape, rank):
        index = torch.tensor(sorted(members(placement.cut.over(shape[placement.dim])[rank])))
        return set(torch.arange(math.prod(shape)).view(shape).index_select(placement.dim, index).flatten().tolist())

    old, new = shapes
    before = place(deal(old[dim % len(old)], ranks), dim % len(old))
    after = reshaped(before, old, new)
    if before.cut and after:
        exact = reshaped(after, new, old) == before
        for rank in range(ranks):
            assert held(before, old, rank) <= held(after, new, rank)
            assert not exact or held(before, old, rank) == held(after, new, rank)
