"""Every rule, run on pieces under every strategy it allows, against the op on whole tensors."""

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (it registers the op)
from hypothesis import given, settings
from hypothesis import strategies as st
from simulate import assert_pieces_of, on_threads, scatter
from torch.utils._python_dispatch import TorchDispatchMode

from autotp.passes import rules
from autotp.passes.call import Call, as_list, members, named, replaced
from autotp.passes.local_ops import Site, run_local
from autotp.passes.placement import WHOLE, cut, deal, place
from autotp.passes.redistribute import Group, redistribute, routes
from autotp.passes.runs import Runs
from autotp.passes.strategy import Settings, candidates, choose

aten = torch.ops.aten
ENDS = torch.tensor([2, 2, 6, 7], dtype=torch.int32)  # the second expert has no tokens


@st.composite
def placements(draw, shape, ranks, floating=True):
    partial = floating and draw(st.integers(0, 3)) == 0
    if not shape or draw(st.integers(0, 4)) == 0:
        return place(None, partial=partial)
    dim = draw(st.integers(0, len(shape) - 1))
    length = shape[dim]
    if length == 0:
        return WHOLE
    if draw(st.booleans()):
        units = draw(st.sampled_from([n for n in range(length, 0, -1) if length % n == 0]))
        return place(deal(length, ranks, units), dim, partial)
    held = [{draw(st.integers(0, length - 1))} for _ in range(ranks)]
    for index in range(length):
        held[draw(st.integers(0, ranks - 1))].add(index)
    return place(cut(length, tuple(Runs.of((k, k + 1) for k in piece) for piece in held)), dim, partial)


@settings(max_examples=300)
@given(st.data(), st.integers(2, 4))
def test_redistribute(data, ranks):
    whole = torch.randn(6, 4, dtype=torch.float64)
    source, target = (data.draw(placements(whole.shape, ranks)) for _ in range(2))
    pieces = scatter(whole, source, ranks)
    moved, issued = on_threads(ranks, lambda group: redistribute(pieces[group.rank], source, target, group))
    assert_pieces_of(moved, target, whole)
    assert issued == routes(source, target, ranks) and len(issued) <= 1


def r(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def ids(limit, *shape):
    return torch.randint(limit, shape)


def cross_entropy(reduction, *extra, **options):
    target = torch.arange(12).view(4, 3) % 7 if extra else torch.tensor([0, 6, 2, 3])
    return lambda: F.cross_entropy(r(4, 7, *extra), target, reduction=reduction, **options)


# Each program's ops are recorded, forward and backward.
PROGRAMS = {
    "arithmetic": lambda: (r(4, 6) + r(6)) * r(4, 1) / r(4, 6).exp() - r(4, 6) + 1.5,
    "selection": lambda: torch.where(r(4, 6) > 0, -r(4, 6), 2.0).masked_fill(r(6) > 0, 3.0).clone(),
    "activations": lambda: F.gelu(F.silu(r(4, 6))).relu() + F.glu(r(4, 12)) + F.softplus(r(6)),
    "constants": lambda: r(4, 6).new_ones(6, 3) + torch.zeros_like(r(6, 3)) + r(6, 3),
    "reshape": lambda: r(2, 12).view(2, 3, 4).view(6, 4).view(2, 2, 6).view(-1),
    "squeeze": lambda: r(2, 1, 4).squeeze(1).unsqueeze(0).squeeze(),
    "permute": lambda: r(2, 3, 4).permute(2, 0, 1).transpose(-1, 0)[0].t(),
    "expand": lambda: r(3, 1, 4).expand(2, -1, 5, 4) + r(3, 5, 2).repeat(2, 1, 1, 2),
    "slice": lambda: r(4, 12)[:, 2:-4][1:, ::2] + r(4, 12)[-3:, 9:10],
    "interleaved": lambda: r(3, 12)[:, ::2] * r(3, 18)[:, 2::3],
    "split": lambda: torch.cat([*r(3, 12).split([6, 5, 1], -1)[::-1], *r(3, 8).chunk(2, 1), torch.ones(0)], 1),
    "stack": lambda: torch.stack(r(3, 2, 4).unbind(1), -1),
    "scatter_views": lambda: r(3, 4, 5).select_scatter(r(3, 5), 1, 2).slice_scatter(r(3, 4, 2), 2, 1, 3),
    "along": lambda: F.pad(r(3, 4, 5).cumsum(1).flip(2).roll(1, 0).tril(), (1, 2), value=1.0).sort(1)[0].topk(2)[0],
    "sums": lambda: r(3, 4, 6).sum(1).mean(-1, keepdim=True) + r(3, 4).mean() + r(3, 4).sum((0, 1)),
    "extremes": lambda: r(3, 4, 6).amax(1).logsumexp(-1) + r(3, 6).max(1)[0] + r(3, 6).var(1) + r(3, 6).norm(dim=1),
    "softmax": lambda: r(3, 6).softmax(-1) + r(3, 6).log_softmax(0) + aten._safe_softmax(r(3, 6), 1),
    "masked_softmax": lambda: (r(3, 6) + torch.full((3, 6), -torch.inf).triu(1)).softmax(-1),
    "layer_norm": lambda: F.layer_norm(r(3, 4, 6), (6,), r(6), r(6)) + F.layer_norm(r(3, 4, 6), (4, 6)),
    "loss_mean": cross_entropy("mean", ignore_index=2, label_smoothing=0.1),
    "loss_sum": cross_entropy("sum", weight=torch.rand(7, dtype=torch.float64)),
    "loss_none": cross_entropy("none", ignore_index=0),
    "loss_2d": cross_entropy("mean", 3),
    "products": lambda: torch.addmm(r(6), r(3, 4) @ r(4, 5), r(5, 6), beta=0.5) @ r(6),
    "batched": lambda: torch.baddbmm(r(4, 1, 5), r(4, 3, 6) @ r(4, 6, 2), r(4, 2, 5)),
    "convolution": lambda: F.conv_transpose1d(F.conv1d(r(3, 4, 7), r(6, 4, 3), r(6)), r(6, 5, 2), r(5)),
    "windows": lambda: torch.view_as_real(torch.view_as_complex(r(3, 4, 2)) * 1j).unfold(1, 2, 1),
    "depthwise": lambda: F.conv1d(r(3, 6, 7), r(6, 1, 3), r(6), padding=2, groups=6),
    "experts": lambda: torch.ops.transformers.grouped_mm_fallback(r(7, 4), r(4, 4, 6), ENDS),
    "triangular": lambda: torch.linalg.solve_triangular(
        r(4, 3, 3) + torch.eye(3, dtype=torch.float64) * 9, r(4, 3, 2), upper=False
    ),
    "deposits": lambda: r(4, 6).index_copy(0, torch.tensor([2, 0]), r(2, 6)).index_add(0, ids(4, 3), r(3, 6)),
    "attention": lambda: F.scaled_dot_product_attention(
        r(2, 6, 3, 4), r(2, 6, 3, 4), r(2, 6, 3, 4), r(2, 6, 3, 3).detach()
    ),
    "grouped": lambda: F.scaled_dot_product_attention(r(2, 6, 3, 4), r(2, 2, 3, 4), r(2, 2, 3, 4), enable_gqa=True),
    "one_key_head": lambda: F.scaled_dot_product_attention(
        r(2, 4, 3, 4), r(2, 1, 3, 4), r(2, 1, 3, 4), enable_gqa=True
    ),
    "embedding": lambda: F.embedding(ids(7, 3, 5), r(7, 4), padding_idx=2, scale_grad_by_freq=True),
    "index_select": lambda: r(3, 7, 4).index_select(1, ids(7, 5)),
    "gather": lambda: r(3, 7).gather(1, ids(7, 3, 2)) + r(3, 2).scatter(1, ids(2, 3, 1), 2.0),
    "index": lambda: r(3, 7, 4)[:, ids(7, 2, 5) - 3].sum() + r(3, 4, 5)[ids(3, 2), :, ids(5, 2)].sum(),
}


def record(program):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            copies = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)
            result = op(*args, **(kwargs or {}))
            kept = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in as_list(result)]
            calls.append((Call.of(op, args, kwargs or {}, result), named(op, copies, kwargs or {}), kept))
            return result

    torch.manual_seed(0)
    with Recorder():
        output = program()
        output.backward(torch.randn(output.shape, dtype=output.dtype))
    return [entry for entry in calls if entry[0].operands and rules.rule_for(entry[0]) and "empty" not in entry[0].name]


@pytest.mark.parametrize("name", PROGRAMS)
def test_rule_on_pieces_equals_whole(name):
    calls, cut_runs = record(PROGRAMS[name]), []

    @settings(max_examples=25)
    @given(st.data(), st.integers(2, 4))
    def run(data, ranks):
        for call, arguments, expected in calls:
            rule = rules.rule_for(call)
            given_as = {
                key: data.draw(placements(spec.shape, ranks, spec.dtype.is_floating_point))
                for key, spec in call.operands.items()
            }
            for strategy in candidates(rule, given_as, Settings(ranks)):
                operands = dict(members(arguments, lambda value: isinstance(value, torch.Tensor)))
                pieces = {key: scatter(x.detach(), strategy.operands[key], ranks) for key, x in operands.items()}

                def local(group, call=call, strategy=strategy, arguments=arguments, pieces=pieces):
                    mine = {key: each[group.rank] for key, each in pieces.items()}
                    return as_list(run_local(Site(call, strategy, group), replaced(arguments, mine)))

                results, issued = on_threads(ranks, local) if strategy.coupled else (serially(ranks, local), [])
                assert bool(issued) == strategy.coupled
                cut_runs.append(strategy.cut is not None)
                for index, whole in enumerate(expected):
                    if whole is not None:
                        assert_pieces_of([each[index] for each in results], strategy.results[index], whole)

    run()
    assert any(cut_runs)


def serially(ranks, function):
    return [function(Group("", rank, ranks)) for rank in range(ranks)]


def call_of(op, *args):
    return Call.of(op, args, {}, op(*args))


def meta(*shape):
    return torch.empty(shape, device="meta", dtype=torch.bfloat16)


def test_rules_print_as_einsum():
    assert str(rules.rule_for(call_of(aten.addmm.default, meta(5), meta(3, 4), meta(4, 5)))) == "n,mk,kn->mn"


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_gpu_attention_is_cut_by_heads(kind):
    q = meta(2, 6, 16, 8)
    op = getattr(aten, f"_scaled_dot_product_{kind}_attention").default
    call = call_of(op, q, q, q, *(() if kind == "flash" else (meta(2, 6, 16, 16), True)), 0.1)
    heads = place(deal(6, 4), 1)
    placed = {name: heads if name in ("query", "key", "value") else WHOLE for name in call.operands}
    strategy = choose(rules.rule_for(call), placed, Settings(4))
    assert list(strategy.results[:2]) == [heads, heads] and set(strategy.operands.values()) == {heads}
    assert choose(rules.rule_for(call), placed, Settings(4, exact_rng=True)).cut is None

    names = [argument.name for argument in getattr(aten, f"{op._opname}_backward").default._schema.arguments]
    results = op(q, q, q, *(() if kind == "flash" else (meta(2, 6, 16, 16), True)), 0.1)
    values = {"attn_bias": meta(2, 6, 16, 16), "logsumexp": results[1], "max_q": 16, "max_k": 16, "dropout_p": 0.1}
    values |= {"is_causal": False, "grad_input_mask": [True] * 4}
    args = [values.get(name, meta() if name.startswith(("philox", "cum")) else q) for name in names[:-1]]
    backward = call_of(getattr(aten, f"{op._opname}_backward").default, *args)
    placed = {name: heads if spec.ndim > 2 else WHOLE for name, spec in backward.operands.items()}
    strategy = choose(rules.rule_for(backward), placed, Settings(4))
    assert dict(strategy.operands) == placed and set(strategy.results) == {heads}
    placed["logsumexp"] = WHOLE  # the forward ran whole, so the backward must too
    assert choose(rules.rule_for(backward), placed, Settings(4)).cut is None


@pytest.mark.parametrize("index", [7, -1])
def test_an_index_outside_the_table_is_refused_on_every_rank(index):
    table, along = torch.randn(7, 4), place(deal(7, 2), 0)
    call = call_of(aten.embedding.default, table, torch.tensor([0]))
    strategy = choose(rules.rule_for(call), {"weight": along, "indices": WHOLE}, Settings(2))

    def look_up(group):
        arguments = named(call.op, (scatter(table, along, 2)[group.rank], torch.tensor([index])), {})
        with pytest.raises(IndexError):
            run_local(Site(call, strategy, group), arguments)

    serially(2, look_up)
