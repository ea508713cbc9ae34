"""What the compiler cannot handle costs one warning, never a wrong number."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from testbed import compare, models
from torch import nn

import autotp


@torch.library.custom_op("autotp_tests::mix", mutates_args=())
def mix(x: torch.Tensor) -> torch.Tensor:
    return x + x.flip(-1)


mix.register_fake(lambda x: torch.empty_like(x))
mix.register_autograd(lambda ctx, grad: mix(grad))


def with_break(x):
    x = F.gelu(x)
    torch._dynamo.graph_break()
    return x * 2


def with_branch(x):
    return x.tanh() if x.sum() > 0 else x.sin()


def with_numpy(x):
    return x * float(x.detach().numpy().std())


def with_writes(x):
    """Writes through views that cross the ranks' pieces, and then reads an older view."""
    torch._dynamo.graph_break()
    x = x * 1
    row = x[0]
    x[:, 20:30] *= 2
    x[..., 3] = 0.5
    return (x + row.mul_(3)).sin() + (row * 1).unsqueeze_(0)


def run(between, overrides=True):
    reference, batch = models.Mlp(between), (torch.randn(3, 16),)
    plan = autotp.plan(models.Mlp(), 2) if overrides else None
    model = compare.compiled_copy(reference, plan=plan)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            compare.assert_same_step(model, reference, batch)
    messages = [str(each.message) for each in caught if each.category is autotp.SlowPathWarning]
    return messages, compare.measure(lambda: compare.step(model, batch)).collectives


def unknown(x):
    return mix(x)


def test_an_unknown_op_is_gathered_and_named_once(ranks):
    for messages, collectives in ranks(2, run, unknown):
        assert len(messages) == 1 and "autotp_tests.mix" in messages[0] and "no sharding rule" in messages[0]
        assert collectives["all_gather"] == 2


@pytest.mark.parametrize(("between", "cause"), [(with_break, "graph_break"), (with_branch, "x.sum() > 0")])
def test_a_graph_break_is_named_once_and_stays_parallel(ranks, between, cause):
    for messages, collectives in ranks(2, run, between):
        assert len(messages) == 1 and cause in messages[0]
        assert "all_gather" not in collectives


@pytest.mark.parametrize("between", [with_numpy, with_writes, pytest.param(unknown, marks=pytest.mark.slow)])
@pytest.mark.parametrize("overrides", [True, False])
def test_hostile_code_gives_the_right_numbers(ranks, between, overrides):
    ranks(2, run, between, overrides)


def test_the_plan_names_an_op_without_a_rule():
    plan = autotp.plan(models.Mlp(unknown), 2)
    assert plan["down.weight"].style == "replicated" and "autotp_tests.mix" in plan["up.weight"].reason


class Clamping(models.Mlp):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.1, 0.1)
        with torch.no_grad():
            self.down.weight.mul_(0.9)
        return super().forward(x)


def writes_to_weights():
    reference, batch = Clamping(), (torch.randn(3, 16),)
    assert "writes" in autotp.plan(reference, 2)["down.weight"].reason
    model = compare.compiled_copy(reference, plan=autotp.plan(models.Mlp(), 2))
    with pytest.warns(autotp.SlowPathWarning):
        compare.assert_same_step(model, reference, batch)
    compare.assert_same_weights(model, reference)
    assert compare.parameter_share(model, reference) < 0.6


def test_forward_may_write_to_its_weights(ranks):
    ranks(2, writes_to_weights)


class Regularised(models.Mlp):
    def forward(self, x):
        return super().forward(x) * sum(parameter.norm() for parameter in self.parameters())


def reads_parameters():
    reference, batch = Regularised(), (torch.randn(3, 16),)
    compare.assert_same_step(compare.compiled_copy(reference), reference, batch)
    reference.zero_grad()
    compare.assert_same_step(compare.compiled_copy(reference, tp=1, zero=1), reference, batch)


def test_forward_that_walks_its_parameters_never_sees_a_shard(ranks):
    ranks(2, reads_parameters)


def renormalising():
    reference = nn.Sequential(nn.Embedding(40, 8, max_norm=1.0), nn.Linear(8, 3))
    compare.assert_same_step(compare.compiled_copy(reference), reference, (torch.randint(40, (2, 5)),))


def test_an_embedding_that_renormalises_itself(ranks):
    ranks(2, renormalising)


def any_plan(seed):
    """Random overrides, which pair nothing with anything."""
    reference, batch = models.LanguageModel(models.BmmBlock), models.tokens()
    plan, generator = autotp.plan(reference, 3), torch.Generator().manual_seed(seed)
    for name, entry in plan.items():
        styles = [*entry.dims, "replicated"] if len(entry.shape) > 1 else ["column", "replicated"]
        plan[name] = styles[torch.randint(len(styles), (), generator=generator)]
    warnings.simplefilter("ignore", autotp.SlowPathWarning)
    compare.assert_same_step(autotp.shard(copy.deepcopy(reference), 3, plan=plan), reference, batch)
    if seed < 2:
        compare.assert_same_step(compare.compiled_copy(reference, plan=plan), reference, batch)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.slow),
        pytest.param(1, marks=pytest.mark.slow),
        2,
        3,
        pytest.param(4, marks=pytest.mark.slow),
        pytest.param(5, marks=pytest.mark.slow),
    ],
)
def test_any_plan_gives_the_right_numbers(ranks, seed):
    ranks(3, any_plan, seed)


def whole_weight_beside_split_tensors(options):
    reference, batch = compare.build("xlnet")
    model = autotp.shard(copy.deepcopy(reference), 2, **options)
    for _ in range(2):
        for each in (model, reference):
            compare.loss_of(each, batch).backward()
    compare.assert_same_gradients(model, reference)
    assert not any(hasattr(parameter.grad, "piece") for parameter in model.parameters())


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32}])
def test_a_whole_weight_gets_a_plain_gradient_and_no_warning(ranks, options):
    ranks(2, whole_weight_beside_split_tensors, options)
