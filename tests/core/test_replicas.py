"""Ranks whose arithmetic differs in the last bit, as GPUs' does, still take one choice and keep equal weights."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from marks import compiles_float32_experts, slow
from testbed import compare, models
from torch import nn

import autotp
from autotp.core.layout import layout_of


class Noise(nn.Module):
    """Moves values by their last bit: down, or after ``make_noisy`` up on every other rank."""

    def __init__(self):
        super().__init__()
        self.toward = torch.tensor(-torch.inf)

    def forward(self, x):
        return x + (x.detach().nextafter(self.toward) - x.detach())


def make_noisy(model):
    for module in model.modules():
        if isinstance(module, Noise) and dist.get_rank() % 2:
            module.toward = -module.toward
    return model


def assert_copies_are_identical(model):
    for name, parameter in model.named_parameters():
        whole = autotp.get_full_param(parameter)  # it takes a shared row from its first holder
        compare.assert_same_on_all_ranks(whole, name)
        assert layout_of(parameter).local_of(whole).equal(autotp.get_local_param(parameter)), name


def parallel_copy(reference, how, **options):
    model = make_noisy(copy.deepcopy(reference))
    return (
        autotp.shard(model, 2)
        if how == "uncompiled"
        else autotp.compile(model, 2, inductor=how == "inductor", **options)
    )


class TiedRouter(nn.Module):
    """The last expert's score is the first one's, but for the noise."""

    def __init__(self):
        super().__init__()
        self.weight, self.noise = nn.Parameter(torch.randn(3, 32) / 5), Noise()

    def forward(self, x):
        logits = F.linear(x, self.weight)
        scores = logits.softmax(-1)
        weights, experts = torch.cat([scores, self.noise(scores[:, :1])], 1).topk(2)
        return logits, weights / weights.sum(-1, keepdim=True), experts


def mixture(how, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.MixtralConfig(**sizes, **experts, vocab_size=64, num_hidden_layers=1, initializer_range=0.2)
    reference = transformers.MixtralForCausalLM(config).train()
    block = reference.model.layers[0]
    block.mlp.gate, block.input_layernorm = TiedRouter(), nn.Sequential(Noise(), block.input_layernorm, Noise())
    reference.model.norm = nn.Sequential(Noise(), reference.model.norm)
    model = parallel_copy(reference, how, **options)
    optimizer, where = torch.optim.SGD(model.parameters(), lr=0.1), autotp.topology(model)
    assert compare.parameter_share(model, reference) < 0.6
    for step in range(20):
        ids = torch.randint(64, (4, 8), generator=torch.Generator().manual_seed(step))
        reference.load_state_dict(model.state_dict())
        compare.step(reference, {"input_ids": ids, "labels": ids})
        compare.step(model, dict.fromkeys(("input_ids", "labels"), ids.chunk(where.dp)[where.dp_rank]))
        compare.assert_same_gradients(model, reference)
        optimizer.step()
    assert_copies_are_identical(model)


@pytest.mark.parametrize(
    ("world", "how", "options"),
    [
        (2, "compiled", {}),
        (2, "uncompiled", {}),
        slow(2, "inductor", {}),
        slow(2, "compiled", {"sequence_parallel": True}),
        slow(2, "compiled", {"offload": "cpu"}),
        slow(4, "compiled", {"zero": 0}),
        slow(4, "compiled", {"zero": 3}),
    ],
    ids=["compiled", "uncompiled", "inductor", "sequence-parallel", "offload", "dp", "stage 3"],
)
@compiles_float32_experts
def test_a_noisy_mixture_of_experts_stays_right(ranks, world, how, options):
    ranks(world, mixture, how, **options)


# Each gives 1 for a token if its second score is the higher, and 0 otherwise.
CHOICES = {
    "topk": lambda scores: scores.topk(1).indices[:, 0],
    "sort": lambda scores: scores.sort(stable=True).indices[:, 1],
    "argsort": lambda scores: torch.argsort(scores, descending=True)[:, 0],
    "max": lambda scores: scores.max(1)[1],
    "min": lambda scores: 1 - torch.min(scores, dim=-1, keepdim=True).indices[:, 0],
    "argmax": lambda scores: scores.argmax(-1),
    "kthvalue": lambda scores: scores.kthvalue(2).indices,
    "threshold": lambda scores: scores[:, 1] - scores[:, 0] > 0,
    "equality": lambda scores: scores[:, 1] == scores.amax(1),
    "cast": lambda scores: ((scores[:, 1] - scores[:, 0]).sign() / 2 + 1).long(),
    "bucketize": lambda scores: torch.bucketize(scores[:, 1] - scores[:, 0], torch.zeros(1)),
}


class Switch(nn.Module):
    """Two experts for each way to choose between them."""

    def __init__(self, breaks):
        super().__init__()
        self.router, self.noise, self.breaks = nn.Linear(16, 1), Noise(), breaks
        self.first, self.second = (nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(2))

    def forward(self, x):
        score = self.router(x).sigmoid()
        if self.breaks:
            torch._dynamo.graph_break()
        with torch.no_grad():
            scores = torch.cat([score, self.noise(score)], 1)
            share = sum(choose(scores).float() for choose in CHOICES.values())[:, None] / len(CHOICES)
        return score * (self.first(x) * (1 - share) + self.second(x) * share)


def every_kind_of_choice(how, breaks=False):
    reference = Switch(breaks)
    model = parallel_copy(reference, how)
    with warnings.catch_warnings(action="ignore" if breaks else "error", category=autotp.SlowPathWarning):
        compare.assert_same_step(model, reference, (torch.randn(8, 16),))
    assert compare.parameter_share(model, reference) < 0.6


@pytest.mark.parametrize(("how", "breaks"), [("compiled", False), ("compiled", True), ("uncompiled", False)])
def test_every_kind_of_choice_is_the_first_ranks(ranks, how, breaks):
    ranks(2, every_kind_of_choice, how, breaks)


def logging_on_one_rank():
    reference, seen = models.Mlp(), []
    model = nn.Sequential(nn.LayerNorm(reference.up.in_features), reference)
    if dist.get_rank() == 0:
        model[0].register_forward_hook(lambda module, args, output: seen.append((output > 0).float().mean().item()))
    model = autotp.shard(model, 2)
    model(torch.randn(4, reference.up.in_features)).sum().backward()
    return len(seen)


def test_a_hook_may_look_at_activations_on_one_rank(ranks):
    assert ranks(2, logging_on_one_rank) == [1, 0]


def shared_heads(**options):
    """Two ranks hold each key-value head, and each computes its weight's gradient from its own input."""
    reference, batch = compare.build("llama", kv_heads=2)
    for block in reference.model.layers:
        block.input_layernorm = nn.Sequential(block.input_layernorm, Noise())
    model = autotp.compile(make_noisy(copy.deepcopy(reference)), 4, inductor=False, **options)
    assert not layout_of(model.model.layers[0].self_attn.k_proj.weight).placement.cut.disjoint
    compare.assert_same_step(model, reference, batch)
    torch.optim.SGD(model.parameters(), lr=10).step()
    assert_copies_are_identical(model)


@pytest.mark.parametrize(
    ("world", "options"), [(4, {}), slow(4, {"offload": "cpu"}), slow(8, {"zero": 2})], ids=["tp", "offload", "stage 2"]
)
def test_rows_that_two_ranks_hold_stay_equal(ranks, world, options):
    ranks(world, shared_heads, **options)


def updated_by_hand():
    reference, batch = compare.build("llama")
    reference.model.norm = nn.Sequential(Noise(), reference.model.norm).requires_grad_(False)
    reference.gradient_checkpointing_enable({"use_reentrant": True})
    model = parallel_copy(reference, "compiled")
    model.model.norm.requires_grad_(True)
    for _ in range(2):
        compare.step(model, batch)
        for parameter in model.parameters():
            parameter.data -= 10 * parameter.grad
    assert_copies_are_identical(model)


def test_copies_stay_equal_without_an_optimizer(ranks):
    ranks(2, updated_by_hand)
