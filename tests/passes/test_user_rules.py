"""Rules that users register for their own ops: the notation, its errors, ``check_rule``, and training."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from testbed import compare, models
from torch import Tensor, nn

import autotp
from autotp.passes.rules.notation import Notation, RuleError, parse
from autotp.passes.splits.find_splits import find_splits
from autotp.planner.tracing import trace


def as_op(function):
    """A custom op whose shapes come from running it on fake tensors."""
    op = torch.library.custom_op(f"user_rules::{function.__name__}", function, mutates_args=())
    op.register_fake(function)
    return op


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


@as_op
def swiglu(gate: Tensor, up: Tensor, scale: Tensor) -> Tensor:
    return F.silu(gate) * up * scale


@as_op
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad_gate = torch.ops.aten.silu_backward(grad * up * scale, gate)
    return grad_gate, grad * F.silu(gate) * scale, (grad * F.silu(gate) * up).sum_to_size(scale.shape)


@as_op
def project(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


def project_backward(ctx, grad):
    x, weight = ctx.saved_tensors
    return grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2)


swiglu.register_autograd(lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors), setup_context=save_inputs)
project.register_autograd(project_backward, setup_context=save_inputs)
autotp.register_rule(torch.ops.user_rules.swiglu.default, "...n,...n,n->...n")
autotp.register_rule(torch.ops.user_rules.swiglu_backward, "...n,...n,...n,n->...n,...n,n; sum ...")
autotp.register_rule(project, lambda x, weight: "...k,nk->...n; sum k" if weight.is_meta else None)


class Block(nn.Module):
    """``swiglu`` has an op for its backward, and ``project`` has plain torch code."""

    def __init__(self, plain=False):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 41, False), nn.Linear(16, 41, False), nn.Linear(41, 16, False)
        self.scale = nn.Parameter(torch.rand(41) + 0.5)
        self.plain = plain

    def forward(self, x):
        if self.plain:
            return x + self.down(F.silu(self.gate(x)) * self.up(x) * self.scale)
        return x + project(swiglu(self.gate(x), project(x, self.up.weight), self.scale), self.down.weight)


def batch_of(length):
    return (torch.randn(2, length, 16, requires_grad=True),)


def train(how):
    tp = dist.get_world_size()
    reference, model = (nn.Sequential(Block(plain), Block(plain)) for plain in (True, False))
    model.load_state_dict(reference.state_dict())
    if how == "uncompiled":
        autotp.shard(model, tp, example_inputs=batch_of(5))
    else:
        autotp.compile(model, tp, example_inputs=batch_of(5), inductor=how == "inductor")
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, reference)]
    for length in (5, 7):  # the second is traced with a symbolic length
        compare.assert_same_step(model, reference, batch_of(length))
        for optimizer in optimizers:
            optimizer.step()
    compare.assert_same_weights(model, reference)
    work = compare.measure(lambda: compare.step(model, batch_of(7)))
    assert not work.gathered
    return work.collectives["all_reduce"], set(work.collectives), compare.parameter_share(model, reference)


@pytest.mark.parametrize("tp", [2, 3])
@pytest.mark.parametrize("how", ["compiled", "uncompiled", pytest.param("inductor", marks=pytest.mark.slow)])
def test_custom_ops_train_split(ranks, how, tp):
    """The ranks turn every warning of autotp's into an error."""
    all_reduces, kinds, shares = zip(*ranks(tp, train, how), strict=True)
    in_a_block = 3 if how == "uncompiled" else 2  # uncompiled, gate's and up's input gradients are reduced apart
    assert set(all_reduces) == {2 * in_a_block} and all(each <= {"all_reduce", "check"} for each in kinds)
    assert shares == pytest.approx({2: (21 / 41, 20 / 41), 3: (14 / 41, 14 / 41, 13 / 41)}[tp])


def test_the_planner_splits_through_custom_ops():
    plan = autotp.plan(Block(), 2, example_inputs=batch_of(5))
    styles = {name: entry.style for name, entry in plan.items()}
    assert styles == {"scale": "column", "gate.weight": "column", "up.weight": "column", "down.weight": "row"}
    assert set(plan.collectives) == {"all_reduce"}


@as_op
def late(x: Tensor) -> Tensor:
    return x.sin()


late.register_autograd(lambda ctx, grad: grad * ctx.saved_tensors[0].cos(), setup_context=save_inputs)


def register_after_use():
    reference, batch = models.Mlp(lambda x: late(x)), (torch.randn(3, 16),)
    assert autotp.plan(reference, 2)["up.weight"].style == "replicated"
    model = autotp.shard(copy.deepcopy(reference), 2, plan=autotp.plan(models.Mlp(), 2))
    with pytest.warns(autotp.SlowPathWarning, match="user_rules.late"):
        assert compare.measure(lambda: compare.step(model, batch)).gathered
    autotp.register_rule(late, "...->...")
    autotp.register_rule(torch.ops.user_rules.late, "...->...")
    with pytest.raises(autotp.UsageError, match="already has a different rule"):
        autotp.register_rule(late, "*n->*n")
    assert autotp.plan(reference, 2)["up.weight"].style == "column"
    assert not compare.measure(lambda: compare.step(model, batch)).gathered
    compare.assert_same_step(model, reference, batch)


def test_a_late_rule_counts_from_then_on_and_is_never_replaced(ranks):
    ranks(2, register_after_use)


@as_op
def halves(x: Tensor) -> Tensor:
    return x[..., : x.shape[-1] // 2] * x[..., x.shape[-1] // 2 :]


def misfit_in_a_model():
    autotp.register_rule(halves, "...n->...n")
    model = models.Mlp(halves)
    model.down = nn.Linear(25, 16)
    batch = (torch.randn(3, 16),)
    with pytest.raises(autotp.UsageError, match="'n' has the size 50 in the operands, and 25 in result 0"):
        autotp.compile(model, 2, example_inputs=batch)


def test_a_rule_that_does_not_fit_its_tensors_stops_the_planner(ranks):
    ranks(2, misfit_in_a_model)


@as_op
def running(x: Tensor) -> Tensor:
    return x.cumsum(-1)


def test_a_reason_names_the_layer_the_line_and_the_remedy():
    traced = trace(models.Mlp(running), None)
    reasons = []
    for place in ("blocks.0.mlp.2 (model.py:12)", None):
        for node in traced.graph.nodes:
            node.meta["place"] = place
        reasons.append(find_splits(traced.graph, traced.weights, traced.inputs, 2)["up.weight"].reason)
    cause, remedy = "no rule for user_rules.running.default", "Give it one with autotp.register_rule"
    assert reasons == [f"{cause}, at blocks.*.mlp.2 (model.py:12). {remedy}", f"{cause}. {remedy}"]


# The parser


@st.composite
def notations(draw):
    def term(letters, many):
        symbols = draw(st.lists(st.sampled_from([*letters, "_"]), unique=True))
        return tuple(draw(st.permutations(symbols + draw(st.sampled_from(many)))))

    operands = [term("abkNs", [[], ["..."], ["*"]]) for _ in range(draw(st.integers(1, 3)))]
    factors = set().union(*operands) - {"_", "*"}
    many = [[], ["*"], ["..."]] if "..." in factors else [[], ["*"]]
    results = [term(sorted(factors - {"..."}), many) for _ in range(draw(st.integers(1, 3)))]
    return Notation(tuple(operands), tuple(results), tuple(sorted(factors - set.intersection(*map(set, results)))))


def as_text(notation, summed, space):
    operands, results = (",".join(map(space.join, terms)) for terms in (notation.operands, notation.results))
    return f"{operands}{space}->{space}{results}" + (f";{space}sum {space.join(summed)}" if summed else "")


@given(notations(), st.sampled_from(["", " "]))
def test_the_parser_reads_what_was_written_and_never_assumes_a_sum(notation, space):
    assert parse(as_text(notation, notation.summed, space)) == notation
    for factor in notation.summed:
        with pytest.raises(RuleError, match=re.escape(f"lacks the factor {factor!r}")):
            parse(as_text(notation, [other for other in notation.summed if other != factor], space))


@given(st.lists(st.sampled_from(["a", "b", ".", "...", "*", "_", ",", "->", ">", ";", "; sum ", " ", "é", "1"])))
def test_any_text_is_read_or_refused(parts):
    try:
        notation = parse("".join(parts))
    except RuleError:
        return
    assert parse(as_text(notation, notation.summed, "")) == notation


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("...n", "needs one '->'"),
        ("..n->..n", "'.' in '..n' is not a letter"),
        ("...n*->...n", "more than one"),
        ("nn->nn", "'n' twice"),
        ("n->nm", "no operand has the factor 'm'"),
        ("n->n; sum k", "no operand has the factor 'k'"),
        ("mn->m", "add '; sum n'"),
        ("...n->n", "write '*' in its place"),
        ("mn->m; max n", "must be followed by 'sum'"),
        ("m_->m; sum _", "takes letters"),
        ("n,n->n", "2 operand(s), and the op has 1 tensor argument(s): x"),
        ("n->n,n", "2 result(s), and the op returns 1"),
        (3, "a rule is a string"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(rule, cause):
    with pytest.raises(autotp.UsageError, match=re.escape(cause)):
        autotp.register_rule(running, rule)


@torch.library.custom_op("user_rules::fill", mutates_args=["x"])
def fill(x: Tensor) -> None:
    x.fill_(1)


@as_op
def width(x: Tensor) -> int:
    return x.shape[-1]


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        (torch.sin, "is not an op"),
        (torch.ops.aten.renorm, "several overloads"),
        (torch.ops.aten.mm.default, "already has one"),
        (torch.ops.aten.linear.default, "replaces it by the ops that it calls"),
        (torch.ops.aten.poisson.default, "random"),
        (fill, "writes to an argument"),
        (width, "must return tensors"),
    ],
)
def test_an_op_that_no_rule_could_split_is_refused(op, cause):
    with pytest.raises(autotp.UsageError, match=cause):
        autotp.register_rule(op, "n->n")


# check_rule


@as_op
def affine(x: Tensor, times: float, weight: Tensor, bias: Tensor | None = None, *, flip: bool = False) -> Tensor:
    assert x.is_contiguous() and weight.is_contiguous()
    y = F.linear(x, weight, bias) * times
    return y.flip(-1) if flip else y


@as_op
def products(tensors: list[Tensor], other: Tensor) -> list[Tensor]:
    return [*(each * other for each in tensors), other.new_empty(0)]


@as_op
def row_peak(x: Tensor, keepdim: bool) -> Tensor:
    return x.amax(-1, keepdim)


@as_op
def pairs(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)


def r(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def affine_rule(x, times, weight, bias, *, flip):
    if flip:
        return None
    return "...k,nk,n->...n; sum k" if bias is None else "..._,n_,n->...n"


def test_check_rule_passes_right_rules_and_tests_every_factor():
    x, weight = r(2, 3, 7), r(5, 7)
    assert autotp.check_rule(swiglu, x, r(1, 7), r(7)) == ["...[-2]", "...[-1]", "n"]
    assert autotp.check_rule(swiglu_backward, x, x, x, r(7)) == ["...[-2]", "...[-1]", "n"]
    assert autotp.check_rule(project, x.bfloat16(), weight.bfloat16())[2:] == ["k", "n"]
    assert autotp.check_rule(affine, x, 2.0, weight, rule=affine_rule)[2:] == ["k", "n"]
    assert autotp.check_rule(affine, x, 2.0, weight, kwargs={"bias": r(5)}, rule=affine_rule)[2:] == ["n"]
    assert autotp.check_rule(products, [x, x + 1], r(7), rule="*n,n->*n") == ["n"]
    assert autotp.check_rule(running, x.long(), rule="b..._->b..._", tolerance=0) == ["b", "...[-1]"]


@pytest.mark.parametrize(
    ("op", "args", "rule", "cause"),
    [
        (running, [r(3, 7)], "mn->mn", "'n' is wrong.*a piece of result 0 differs"),
        (running, [r(3, 7)], "...->...", r"'...\[-1\]' is wrong"),
        (row_peak, [r(3, 7), False], "mn->m; sum n", "'n' is wrong.*the sum of the ranks' result 0 differs"),
        (row_peak, [r(3, 7), True], "mn->mn", "'n' has the size 7 in the operands, and 1 in result 0"),
        (row_peak, [r(3, 7), False], "...->...", "has the size"),
        (affine, [r(3, 7), 2.0, r(5, 7), r(5)], "mk,nk,n->mn; sum k", "'k' is wrong"),  # each rank adds the bias
        (affine, [r(3, 7), 2.0, r(5, 7)], "mk,kn,n->mn; sum k", "'k' has the size 5 in the operand weight"),
        (affine, [r(3, 7), 2.0, r(3, 7)], "m_,__,_->_m", "'m' is wrong.*has the shape"),
        (pairs, [r(3, 6)], "mn->mn", "'n' is wrong.*the op raised RuntimeError"),
        (running, [r(3, 7)], "n->n", r"the operand x has the shape \[3, 7\]"),
        (running, [r(1, 7)], "m_->m_", "'m' has the size 1 in this example"),
        (running, [r(3, 7)], None, "has no rule"),
        (running, [r(3, 7)], lambda x: None, "returned None"),
        (running, [r(3, 7)], lambda x: 1, "must return a string or None"),
        (running, [r(3, 7)], lambda: "n->n", "raised TypeError"),
        (running, [r(3, 7)], lambda x: "mn", "needs one '->'"),
    ],
)
def test_check_rule_names_what_is_wrong(op, args, rule, cause):
    with pytest.raises(autotp.UsageError, match=cause):
        autotp.check_rule(op, *args, rule=rule)
