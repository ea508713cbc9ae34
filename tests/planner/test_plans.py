"""Plans: what is found, how it prints, and its JSON."""

import json
import sys
import types
from unittest import mock

import pytest
import stored
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from testbed import compare, models
from torch import nn

import autotp
from autotp import Plan, UsageError
from autotp.planner import plan_cache

STORED = stored.DATA / "plan-v1.json"


def styles(plan):
    return {name: entry.style for name, entry in plan.items()}


def llama(**sizes):
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{"num_hidden_layers": 2} | sizes))


@pytest.fixture(scope="module")
def plan_text():
    return autotp.plan(compare.build("phi3", vocab=101)[0], 2).to_json()


def test_nine_heads_split_by_whole_groups_on_the_meta_device():
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
    plan = autotp.plan(llama(**sizes, vocab_size=49152, tie_word_embeddings=True), 2)
    attention = "model.layers.1.self_attn"
    assert (
        plan[f"{attention}.q_proj.weight"].pieces
        == plan[f"{attention}.o_proj.weight"].pieces
        == [[(0, 384)], [(384, 576)]]
    )
    assert plan[f"{attention}.v_proj.weight"].pieces == [[(0, 128)], [(128, 192)]]
    assert plan["model.embed_tokens.weight"].style == "vocabulary" and "lm_head.weight" not in plan
    assert plan.collectives == {"all_gather": 1, "all_reduce": 12}
    table = str(plan)
    assert "model.layers.*.mlp.down_proj.weight (x2)" in table and len(table.splitlines()) == 14
    assert "1 all-gather, 12 all-reduce" in table and "every rank holds whole" in table


def test_ranks_that_outnumber_key_heads_stay_within_one_group():
    plan = autotp.plan(llama(hidden_size=112, num_attention_heads=14, num_key_value_heads=2), 4)
    assert plan["model.layers.0.self_attn.q_proj.weight"].pieces == [[(0, 32)], [(32, 56)], [(56, 88)], [(88, 112)]]
    assert plan["model.layers.0.self_attn.k_proj.weight"].pieces == [[(0, 8)], [(0, 8)], [(8, 16)], [(8, 16)]]


def test_fused_weights_are_cut_in_each_segment():
    entry = autotp.plan(compare.build("gpt2")[0], 2)["transformer.h.0.attn.c_attn.weight"]
    assert (entry.style, entry.dim, entry.pieces[1]) == ("column", 1, [(64, 128), (192, 256), (320, 384)])


def test_bare_parameters():
    plan = autotp.plan(models.LanguageModel(models.EinsumBlock), 2)
    found = {
        name.removeprefix("blocks.0."): (entry.style, entry.dim) for name, entry in plan.items() if ".1." not in name
    }
    assert found == {
        "table": ("vocabulary", 0),
        "qkv": ("column", 2),
        "out": ("row", 0),
        "slopes": ("column", 0),
        "gate_up": ("column", 1),
        "down": ("row", 0),
    }


def test_a_chain_of_layers_alternates():
    chain = nn.Sequential(*(module for _ in range(4) for module in (nn.Linear(16, 16, bias=False), nn.ReLU())))
    assert list(styles(autotp.plan(chain, 2)).values()) == ["column", "row", "column", "row"]


def test_what_stays_whole_has_a_reason():
    plan = autotp.plan(compare.build("bert")[0], 2)
    assert "position" in plan["bert.embeddings.position_embeddings.weight"].reason
    assert all(entry.reason for entry in plan.values() if entry.style == "replicated")


def test_ops_on_a_routers_choices_are_not_blamed_for_it():
    plan = autotp.plan(compare.build("mixtral")[0], 2)
    assert "no rule" not in plan["model.layers.0.mlp.gate.weight"].reason


def test_planning_leaves_the_model_and_the_generator_alone():
    class Caching(models.Mlp):
        def forward(self, x):
            self.last = x
            return super().forward(x) + torch.rand(()).item()

    model, calls = Caching(), []
    model.up.register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    assert autotp.plan(model, 2)["up.weight"].style == "column"
    assert not calls and not hasattr(model, "last") and state.equal(torch.get_rng_state())


def test_inputs_that_cannot_be_derived_are_asked_for():
    class Keyed(models.Mlp):
        def forward(self, batch):
            return super().forward(batch["x"])

    with pytest.raises(UsageError, match="example_inputs"):
        autotp.plan(Keyed(), 2)
    assert autotp.plan(Keyed(), 2, example_inputs=({"x": torch.ones(2, 16)},))["down.weight"].style == "row"


def test_overrides_change_the_count():
    plan = autotp.plan(compare.build("llama")[0], 2)
    plan["*.mlp.*"] = "replicated"
    assert plan.collectives == {"all_gather": 1, "all_reduce": 8} and "set by the user" in str(plan)
    plan["lm_head.weight"] = "row"
    assert plan["lm_head.weight"].dim == 1
    with pytest.raises(UsageError, match="matches 'mpl'"):
        plan["mpl"] = "row"
    with pytest.raises(UsageError, match="unknown style"):
        plan["lm_head.weight"] = "colwise"


def test_json_round_trip(plan_text, tmp_path):
    plan = Plan.from_json(plan_text)
    assert plan.to_json() == plan_text and plan.collectives == {"all_gather": 1, "all_reduce": 12}
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "plan.json").write_text(plan_text, encoding=encoding, newline="\r\n")
        assert Plan.load(tmp_path / "plan.json") == plan


def test_a_stored_version_1_plan_opens(plan_text):
    assert styles(Plan.load(STORED)) == styles(Plan.from_json(plan_text))
    assert Plan.load(STORED)["model.layers.0.mlp.gate_up_proj.weight"].pieces[0] == [(0, 128), (256, 384)]


def test_editing_only_the_style_is_enough(plan_text):
    data = json.loads(plan_text)
    data["parameters"]["lm_head.weight"]["style"] = "replicated"
    data["parameters"]["model.layers.0.mlp.down_proj.weight"]["style"] = "column"
    plan = Plan.from_json(json.dumps(data))
    assert plan["lm_head.weight"].dim is None and plan["model.layers.0.mlp.down_proj.weight"].dim == 0
    assert plan.collectives is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade autotp"),
        ('"tp": 2', '"tp": 3', "each of the 3 ranks"),
        ('"tp": 2', '"tp": 2, "tp": 2', "twice"),
        ("[51, 101]", "[52, 101]", "cover"),
        ('"style": "row"', '"style": "rows"', "o_proj.weight > style"),
        ('"dim": 1', '"dim": 2', "outside"),
        ("autotp-plan", "other", "not an autotp plan"),
        ("{", "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_file_names_the_cause(plan_text, old, new, message):
    with pytest.raises(UsageError, match=message):
        Plan.from_json(plan_text.replace(old, new, 1))


@given(st.data())
def test_a_damaged_file_is_a_plan_or_a_clear_error(data):
    text = STORED.read_text()
    at = data.draw(st.integers(0, len(text) - 1))
    try:
        plan = Plan.from_json(text[:at] + data.draw(st.sampled_from(["", "0", "-", "9", '"', "]"])) + text[at + 1 :])
    except UsageError as error:
        assert str(error)
    else:
        assert Plan.from_json(plan.to_json()) == plan


def saved_plan(path):
    reference, batch = compare.build("phi3", vocab=101)
    compare.assert_same_step(autotp.shard(compare.build("phi3", vocab=101)[0], 2, plan=path), reference, batch)


def test_training_with_a_saved_plan(ranks):
    ranks(2, saved_plan, STORED)


def test_a_plan_that_took_long_is_kept_for_the_same_model_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(plan_cache, "_WORTH_KEEPING", 0)
    derived = mock.Mock(side_effect=plan_cache.derive_plan)
    monkeypatch.setattr(plan_cache, "derive_plan", derived)
    first, again = (plan_cache.cached_plan(compare.build("llama", seed=seed)[0], 2, None) for seed in (0, 1))
    assert derived.call_count == 1 and dict(first) == dict(again)
    for tp, changes in ((4, {}), (2, {"kv_heads": 2}), (2, {"attention": "eager"})):
        plan_cache.cached_plan(compare.build("llama", **changes)[0], tp, None)
    assert derived.call_count == 4
    for path in tmp_path.glob("autotp/*"):
        path.write_text("{")
    assert dict(plan_cache.cached_plan(compare.build("llama")[0], 2, None)) == dict(first)


def test_a_cached_plan_is_stale_once_a_helper_is_edited(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(plan_cache, "_WORTH_KEEPING", 0)
    derived = mock.Mock(side_effect=plan_cache.derive_plan)
    monkeypatch.setattr(plan_cache, "derive_plan", derived)
    monkeypatch.setitem(sys.modules, "helper", types.ModuleType("helper"))
    sys.modules["helper"].__file__ = str(tmp_path / "helper.py")
    for source, count in (("a = 1", 1), ("a = 1", 1), ("a = 2", 2)):
        (tmp_path / "helper.py").write_text(source)
        plan_cache.cached_plan(models.Mlp(), 2, None)
        assert derived.call_count == count
    [path] = tmp_path.glob("autotp/*")
    path.write_text(path.read_text().replace("column", "row"))
    plan_cache.cached_plan(models.Mlp(), 2, None)
    assert derived.call_count == 3


def stale_on_one_host():
    fresh = autotp.plan(models.Mlp(), 2)
    stale = autotp.Plan(fresh.model, 2, dict(autotp.plan(models.Mlp(), 1)), None)
    with mock.patch.object(plan_cache, "_read", return_value=stale if torch.distributed.get_rank() else None):
        model = autotp.shard(models.Mlp(), 2)
    assert all(autotp.get_local_param(each).numel() < each.numel() for each in model.parameters() if each.ndim == 2)


def test_ranks_plan_again_if_one_has_a_stale_plan(ranks):
    ranks(2, stale_on_one_host)
