"""Expert parallelism, against one process."""

import copy
import functools

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from marks import compiles_float32_experts, slow
from testbed import axes, compare
from torch import nn

import autotp
from autotp.checkpoint.boxes import Box, owned_boxes
from autotp.core.layout import ExpertLayout
from autotp.core.mesh import Mesh
from autotp.passes.placement import WHOLE, deal, place
from autotp.planner.costs import expert_splits
from autotp.planner.experts import expert_weights, find_experts


def batches(count):
    """The dp ranks' differ even in length."""
    generator = torch.Generator().manual_seed(0)
    ids = [torch.randint(3, 200, (2, 5 + number), generator=generator) for number in range(count)]
    return [{"input_ids": each, "labels": each} for each in ids]


def surveyed(name):
    result = axes.survey_experts(*compare.build(name))
    assert result["experts"] == 0.5 and not result["weights_gathered"]


@pytest.mark.parametrize("name", ["qwen2_moe", *map(slow, ("gpt_oss", "jetmoe", "llama4_text", "longcat_flash"))])
@compiles_float32_experts
def test_a_rank_holds_half_and_gathers_none(ranks, name):
    ranks(2, surveyed, name)


def uncompiled(name, extra, **options):
    reference, _ = compare.build(name)
    model = autotp.shard(copy.deepcopy(reference), ep=2, **options)
    axes.assert_same_step_over_dp(model, reference, [batch | extra for batch in batches(autotp.topology(model).dp)])


@pytest.mark.parametrize(
    ("name", "extra", "options"),
    [
        ("mixtral", {"output_router_logits": True}, {"chunks": 2, "zero": 3}),
        ("gpt_oss", {}, {"zero": 1, "offload": "cpu"}),
        ("jetmoe", {}, {"zero": 2}),
        ("llama4_text", {}, {}),
        ("mixtral", {}, {"cp": 2, "zero": 3}),
        ("mixtral", {}, {"zero": 3, "offload": autotp.Offload(parameters="cpu")}),
    ],
)
def test_each_way_of_calling_experts(ranks, name, extra, options):
    ranks(2, uncompiled, name, extra, **options)


class Stack(nn.Module):
    """It loops over all its experts, of which it has as many as it is wide."""

    def __init__(self, count):
        super().__init__()
        self.count, self.width = count, 5
        self.weight, self.bias = nn.Parameter(torch.randn(count, 5, 5)), nn.Parameter(torch.randn(count, 5))

    def forward(self, x, factors, chosen):
        result = x.new_zeros(len(x), self.width)
        for expert in range(self.count):
            rows, slots = torch.where(chosen == expert)
            term = F.linear(x[rows], self.weight[expert], self.bias[expert]).tanh() * factors[rows, slots, None]
            result = result.index_add(0, rows, term)
        return result


class Normalising(Stack):
    def forward(self, x, factors, chosen):
        return Stack.forward(self, x, factors / factors.sum(1, keepdim=True), chosen)


class Mixture(nn.Module):
    def __init__(self, count=5, stack=Stack):
        super().__init__()
        self.router, self.experts, self.peeks = nn.Linear(5, 2), stack(count), False

    def forward(self, x, chosen):
        result = self.experts(x.to(self.experts.weight.dtype), self.router(x).sigmoid(), chosen=chosen)
        return result + self.experts.bias.sum() if self.peeks else result


def uneven(compiled, ep, **options):
    torch.manual_seed(0)
    reference = Mixture()
    model = (autotp.compile if compiled else autotp.shard)(copy.deepcopy(reference), ep=ep, inductor=False, **options)
    optimizers = [torch.optim.Adafactor(each.parameters(), 0.1) for each in (model, reference)]
    world = dist.get_world_size()
    for highest, rows in ((5, 7), (1, 3), (6, 1), (5, 0)):  # 1: the other ranks get no token. 6: one past the last
        sizes = [rows + rank for rank in range(world)]
        given = [(torch.randn(size, 5), torch.randint(highest, (size, 2))) for size in sizes]
        axes.assert_same_step_over_dp(model, reference, given)
        for optimizer in optimizers:
            optimizer.step()
    compare.assert_same_weights(model, reference)
    with autotp.whole(model), torch.no_grad():
        compare.assert_close(model.experts.weight.norm(), reference.experts.weight.norm())
        for each in (model, reference):
            each.experts.weight[4].zero_()
    compare.assert_same_weights(copy.deepcopy(model), reference)


@pytest.mark.parametrize(
    ("world", "compiled", "ep", "options"),
    [
        (2, True, 2, {"chunks": 2}),
        (4, False, 2, {"zero": 3}),
        slow(4, False, 4, {"zero": 2}),
        slow(4, False, 2, {}),
        slow(4, False, 2, {"zero": autotp.Zero(3, group_size=2)}),
    ],
)
def test_counts_that_do_not_divide_and_ranks_without_tokens(ranks, world, compiled, ep, options):
    ranks(world, uneven, compiled, ep, **options)


def within_tp(name, entry, by_width=False):
    reference, _ = compare.build(name)
    plan = autotp.plan(reference, 2) if by_width else None
    model = getattr(autotp, entry)(copy.deepcopy(reference), 2, ep=2, plan=plan, inductor=False)
    for weight in expert_weights(reference):
        experts = len(reference.get_parameter(weight))
        assert len(autotp.get_local_param(model.get_parameter(weight))) == experts // (2 if by_width else 4)
    axes.assert_same_step_over_dp(model, reference, batches(2))


@pytest.mark.parametrize(
    ("name", "entry", "by_width"),
    [
        ("mixtral", "shard", True),
        ("gpt_oss", "shard", False),
        slow("mixtral", "compile", True),
        *(slow(name, "compile", False) for name in ("qwen2_moe", "gpt_oss", "deepseek_v3")),
    ],
)
def test_a_tp_group_takes_whole_experts_unless_the_plan_says_width(ranks, name, entry, by_width):
    ranks(4, within_tp, name, entry, by_width)


class Choosy(Stack):
    """It makes discrete choices on its rows, and has dropout."""

    def forward(self, x, factors, chosen):
        return F.dropout(super().forward(x.where(x > 0, x / 2), factors, chosen), self.dropout, self.training)


def dealt_by_hand(entry):
    torch.manual_seed(0)
    reference = Mixture(6, Choosy)
    reference.experts.dropout = 0.0
    example = torch.randn(3, 5), torch.randint(6, (3, 2))
    plan = expert_splits.with_whole_experts(
        autotp.plan(reference, 2, example_inputs=example), expert_weights(reference)
    )
    model = getattr(autotp, entry)(copy.deepcopy(reference), 2, ep=2, zero=3, plan=plan, inductor=False)
    for highest, rows in ((6, 7), (1, 3), (8, 4), (6, 0)):  # 1: three ranks get no token. 8: two past the last
        torch.manual_seed(rows)
        given = [(torch.randn(size, 5), torch.randint(highest, (size, 2))) for size in (rows, rows + 1)]
        axes.assert_same_step_over_dp(model, reference, given)
    model.experts.dropout, drawn = 0.5, []
    model.register_forward_hook(lambda *_: drawn.append(torch.rand(()).item()))
    model.experts.register_forward_hook(lambda *_: drawn.append(torch.rand(()).item()))
    model(torch.randn(9, 5), torch.arange(18).view(9, 2) % 4)
    by_rank = compare.all_ranks(drawn)
    assert by_rank[0] == by_rank[1] and by_rank[2] == by_rank[3]


@pytest.mark.parametrize("entry", ["shard", slow("compile")])
def test_tp_ranks_with_different_experts_stay_in_step(ranks, entry):
    ranks(4, dealt_by_hand, entry)


def test_a_plan_can_be_edited_to_deal_experts_with_their_biases():
    model, _ = compare.build("gpt_oss")
    plan = autotp.plan(model, 2)
    plan["*.experts.*"] = "expert"
    assert all(plan[name].placement == expert_splits.dealt(4, 2) for name in expert_weights(model))


def test_few_large_experts_are_cut_by_width_and_many_small_ones_are_dealt():
    def parts(count, choices, hidden, width, tp, ep):
        routing = expert_splits.Routing((count,), choices, 2 * hidden, 6 * choices * 3 * hidden * width)
        return expert_splits.tp_parts(routing, tp, ep)

    assert parts(8, 2, 4096, 14336, tp=2, ep=2) == 1  # Mixtral
    assert parts(256, 8, 7168, 2048, tp=4, ep=16) == 4  # DeepSeek-V3
    assert parts(256, 8, 7168, 2048, tp=4, ep=128) == parts(256, 8, 7168, 2048, tp=3, ep=16) == 1  # too few, or uneven


def test_predicted_memory_is_that_of_the_busiest_rank(monkeypatch):
    def activations(ep):
        return autotp.cost(compare.build("mixtral")[0], ep=ep).at(2, 64, dp=2, stage=3).activations

    expected = activations(1), activations(2)
    monkeypatch.setattr(expert_splits, "_UNEVENNESS", 0)
    assert activations(1) == expected[0]
    assert 1 < expected[1] / activations(2) < 1.5


def test_only_modules_that_treat_each_choice_alone_count_as_experts():
    (found,) = find_experts(Mixture()).values()
    assert (found.form, found.counters) == ("routed, factors first", ("count",))
    assert not find_experts(Mixture(stack=Normalising))


class OnlyOnGpus(Stack):
    @functools.wraps(Stack.forward)
    def forward(self, x, factors, chosen):
        raise RuntimeError("this kernel needs a GPU")


class WrappedAndNormalising(Stack):
    forward = functools.wraps(Stack.forward)(lambda *args: Normalising.forward(*args))


def test_a_forward_that_needs_a_gpu_is_tried_as_the_one_that_it_wraps():
    assert find_experts(Mixture(stack=OnlyOnGpus))
    assert not find_experts(Mixture(stack=WrappedAndNormalising))


class InBfloat16(Stack):
    def forward(self, x, factors, chosen):
        return super().forward(x, factors, chosen).bfloat16().to(x.dtype)


def test_experts_that_round_to_bfloat16_count():
    assert find_experts(Mixture(stack=InBfloat16))


def refusals():
    for model, ep, message in (
        (nn.Linear(2, 2), 2, "found no experts"),
        (Mixture(stack=Normalising), 2, "found no experts"),
        (Mixture(), 3, "ep=3 does not divide dp=2"),
    ):
        with pytest.raises(autotp.UsageError, match=message):
            autotp.shard(model, ep=ep)
    model = autotp.shard(Mixture(), ep=2)
    assert (autotp.topology(model).ep, autotp.topology(model).ep_rank) == (2, dist.get_rank())
    model.peeks = True
    with pytest.raises(autotp.UsageError, match="only in their own module"):
        model(torch.randn(3, 5), torch.zeros(3, 2, dtype=torch.long))


def test_refusals(ranks):
    ranks(2, refusals)


def with_lora(after, tp):
    reference, _ = compare.build("mixtral")
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, copy.deepcopy(config))

    model = copy.deepcopy(reference)
    if after:
        model = adapted(autotp.compile(model, tp, ep=2, zero=3, inductor=False))
    else:
        model = adapted(model)
        plan = expert_splits.with_whole_experts(autotp.plan(model, tp), expert_weights(model)) if tp > 1 else None
        model = autotp.shard(model, tp, ep=2, plan=plan)
    axes.assert_same_step_over_dp(model, adapted(reference), batches(2))


@pytest.mark.parametrize(("after", "tp"), [(False, 1), slow(True, 1), slow(False, 2), slow(True, 2)])
def test_lora_on_the_experts(ranks, after, tp):
    ranks(2 * tp, with_lora, after, tp)


def test_tokens_travel_as_far_to_experts_with_lora():
    model, _ = compare.build("mixtral")
    before = autotp.cost(model, ep=2).at(2, 16, dp=2).ep_traffic
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_parameters=["mlp.experts.gate_up_proj"]))
    assert autotp.cost(adapted, ep=2).at(2, 16, dp=2).ep_traffic == before > 0


def generating():
    reference, _ = compare.build("mixtral")
    model = autotp.shard(copy.deepcopy(reference), ep=2, zero=3).eval()
    ids, count = batches(2)[dist.get_rank()]["input_ids"], 2 + 2 * dist.get_rank()
    ours, theirs = (each.generate(ids, max_new_tokens=count, use_cache=True) for each in (model, reference.eval()))
    assert ours.equal(theirs)


def test_ranks_generate_different_numbers_of_tokens(ranks):
    ranks(2, generating)


MESHES = [{"tp": 2, "cp": 2}, {"cp": 2}, {"tp": 2, "ep": 2}]


def in_turn(folder, entry):
    """Each mesh trains three steps, from the checkpoint of the one before."""
    reference, _ = compare.build("mixtral", heads=9, kv_heads=3)
    theirs = torch.optim.SGD(reference.parameters(), 0.3, momentum=0.9)
    generator = torch.Generator().manual_seed(0)
    for number, mesh in enumerate([*MESHES, MESHES[0]]):
        fresh, _ = compare.build("mixtral", heads=9, kv_heads=3)
        model = getattr(autotp, entry)(fresh, zero=3, inductor=False, **mesh)
        ours = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
        if number:
            autotp.load(folder / "saved", model, ours)
        for _ in range(3 if number < len(MESHES) else 1):
            ids = torch.randint(3, 200, (2, 13), generator=generator).chunk(autotp.topology(model).dp)
            axes.assert_same_step_over_dp(model, reference, [{"input_ids": each, "labels": each} for each in ids])
            norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5) for each in (model, reference)]
            compare.assert_close(*norms)
            ours.step(), theirs.step()
        autotp.save(folder / "saved", model, ours)
        if "ep" in mesh:
            model.save_pretrained(folder / "export")
            compare.assert_same_weights(autotp.from_pretrained(folder / "export", ep=4, zero=1), reference)
    compare.assert_same_weights(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["shard", "compile"])
def test_the_axes_compose_and_resume_from_each_other(ranks, tmp_path, entry):
    ranks(4, in_turn, tmp_path, entry)


@given(st.integers(2, 3), st.integers(1, 3), st.integers(3, 7), st.booleans(), st.sampled_from([None, 0, 1]))
def test_each_element_of_the_experts_has_one_owner(ep, holders, count, is_sharded, cut_dim):
    shape = (2 * count if cut_dim == 0 else count, 5, 2)
    placement = WHOLE if cut_dim is None else place(deal(shape[cut_dim], 2), cut_dim)
    whole, seen = torch.randn(shape), torch.zeros(shape)
    for rank in range(2 * ep * holders):
        mesh = Mesh.seen_by(rank, ep, dp=ep * holders, tp=2)
        layout = ExpertLayout("w", shape, placement, mesh, ep * holders if is_sharded else ep)
        local = layout.local_of(whole)
        assert local.shape == layout.for_zero.local_shape
        for owned in owned_boxes(layout):
            seen[Box.whole(shape).selector(owned.box)] += owned.extract(local)
    assert seen.equal(whole)
