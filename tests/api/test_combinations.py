"""A seeded few of the combinations that ``benchmarks/combinations.py`` sweeps, and the least case of each fault."""

import dataclasses
import itertools

import pytest
from marks import slow
from testbed.combinations.choices import AXES, CHOICES, OPTIONS, PLAINEST, unusual, world_of
from testbed.combinations.covering import Space, not_met_by
from testbed.combinations.shrinking import shrink
from testbed.combinations.training import outcome_of

from autotp.core.options import Options


def test_every_option_is_in_the_sweep():
    assert set(OPTIONS) == {field.name for field in dataclasses.fields(Options)}, "declare it in choices.py"
    assert all(len(set(values)) > 1 for values in CHOICES.values())


@pytest.mark.parametrize("world", [4, slow(2), slow(8)])
def test_the_sweep_has_every_pair_and_every_triple_with_two_axes(world):
    space = Space(world)
    cases, meetings = list(itertools.islice(space.combinations(seed=0), 150)), list(space.meetings())
    assert {world_of(case) for case in cases} == {world}
    assert frozenset({"tp": 2, "cp": world // 2 if world < 8 else 2, "heads": "2 and 1"}.items()) in meetings
    assert frozenset({"ep": 2, "model": "llama"}.items()) not in meetings
    assert not not_met_by(cases, meetings)


def test_a_failure_shrinks_to_the_choices_that_cause_it():
    def fails(case):
        return case["ep"] > 1 and case["mask"] == "left" and case["zero"] == 3

    case = next(filter(fails, Space(8, ep=4, cp=1).combinations(seed=0)))
    least = unusual(shrink(case, fails))
    assert least.keys() == {"ep", "dp", "model", "mask", "zero", "seed"}
    assert [least.get(axis, 1) for axis in AXES] == [1, 1, 2, 2, 1]


def assert_right(case, ranks):
    result = outcome_of(PLAINEST | case, ranks)
    assert result["outcome"] == "right", f"{unusual(case)}\n{result['why']}"


def drawn(world, count, **fixed):
    return list(itertools.islice(Space(world, inductor=False, **fixed).combinations(seed=1), count))


@pytest.mark.parametrize("count", [3, slow(12)])
def test_a_seeded_few_op_by_op(ranks, count):
    for case in drawn(4, count, entry="shard"):
        assert_right(case, ranks)


ONE_GRAPH = {"entry": "compile", "lengths": "same", "evaluation": None, "frozen": "some"}  # for each kind of block


@pytest.mark.parametrize("count", [1, slow(4)])
def test_a_seeded_few_compiled(ranks, count):
    for case in drawn(2, count, **ONE_GRAPH):
        assert_right(case, ranks)


@pytest.mark.gpu
def test_a_seeded_few_on_a_gpu(ranks):
    for case in drawn(2, 4, entry="shard"):
        assert_right(case, ranks)


def test_stage_3_and_cp_and_recomputation_by_default_through_inductor(ranks):
    assert_right({"entry": "compile", "inductor": None, "cp": 2, "zero": 3, "recompute": 0.3, "length": 13}, ranks)


LEAST_CASES = {
    "one key head under tp and cp": {"tp": 2, "cp": 2, "heads": "2 and 1", "entry": "compile"},
    "a reentrant checkpoint under tp and ep": {
        **{"tp": 2, "ep": 2, "dp": 2},
        **{"model": "mixtral", "checkpointing": "reentrant"},
    },
    "compact tokens are compiled inside a checkpoint": {
        **{"ep": 2, "dp": 2, "model": "mixtral", "checkpointing": "plain", "entry": "compile"},
        **{"compact_tokens": True, "rows": 3, "length": 19, "prompts": "shared"},
    },
    "float16 with split logits and the script's loss": {"tp": 2, "dtype": "float16", "loss": "the script's"},
}


@pytest.mark.parametrize("fault", LEAST_CASES)
def test_the_least_case_of(ranks, fault):
    assert_right(LEAST_CASES[fault], ranks)
