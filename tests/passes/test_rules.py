"""Every rule, run on pieces under every strategy it allows, against the op on whole tensors."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (it registers the op)
from hypothesis import given, settings
from hypothesis import strategies as st
from simulate import assert_pieces_of, on_threads, scatter
from torch.utils._python_dispatch import TorchDispatchMode

from autotp.passes.call import Call, as_list, members, named, replaced
from autotp.passes.context import attention
from autotp.passes.lowering import local_attention
from autotp.passes.lowering.local_ops import run_local
from autotp.passes.lowering.site import Site
from autotp.passes.placement import WHOLE, cut, deal, place
from autotp.passes.redistribute import Group, redistribute, routes
from autotp.passes.rules import finding
from autotp.passes.rules.rule import Part, Rule
from autotp.passes.spans import Spans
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
    return place(cut(length, tuple(Spans.of((k, k + 1) for k in piece) for piece in held)), dim, partial)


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


def on_a_stripe(key_heads):
    """The ops that the context-parallel pass leaves in a graph, which tp then cuts."""

    def program():
        query, key, value = (x.detach() for x in (r(2, 6, 4, 4), r(2, key_heads, 7, 4), r(2, key_heads, 7, 4)))
        kernel, place = "aten._scaled_dot_product_flash_attention_for_cpu", (None, 1, 2)
        out, statistics = attention.causal_attention(query, key, value, f"{kernel}.default", *place)
        saved = (query, key, value, out, statistics)
        attention.causal_attention_backward(out.cos(), *saved, f"{kernel}_backward.default", *place)
        return r(1)

    return program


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
    "peaks": lambda: r(3, 6).abs().max() * r(3, 6).min() + r(3, 6).amin(1),
    "batch_norm": lambda: F.batch_norm(r(4, 6, 3), r(6).detach(), r(6).detach().exp(), r(6), r(6), training=True),
    "fixed_batch_norm": lambda: F.batch_norm(r(4, 6), r(6).detach(), r(6).detach().exp(), r(6), r(6)),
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
    "in_groups": lambda: F.conv1d(r(3, 8, 7), r(8, 2, 3), r(8), groups=4),
    "group_norm": lambda: F.group_norm(F.group_norm(r(2, 8, 3), 4, r(8), r(8)), 8) + F.group_norm(r(2, 8, 3), 1),
    "pools": lambda: F.adaptive_avg_pool2d(F.avg_pool2d(F.max_pool2d(r(3, 4, 9, 9), 2, 1), 2), 3),
    "resizes": lambda: F.interpolate(F.interpolate(r(3, 4, 2, 3), scale_factor=2), (3, 5), mode="bilinear"),
    "borders": lambda: F.pad(F.pad(r(3, 4, 5), (1, 2), "reflect"), (2, 1), "replicate"),
    "shuffles": lambda: F.pixel_unshuffle(F.pixel_shuffle(r(2, 16, 2, 3), 2), 2),
    "unsafe_index": lambda: aten._unsafe_index(r(3, 4, 5, 2), [None, None, ids(5, 3, 1), ids(2, 4)]),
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
    **{f"stripe_with_{count}_key_heads": on_a_stripe(count) for count in (1, 2, 6)},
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
    return [
        entry for entry in calls if entry[0].operands and finding.rule_for(entry[0]) and "empty" not in entry[0].name
    ]


@pytest.mark.parametrize("name", PROGRAMS)
def test_rule_on_pieces_equals_whole(name):
    calls, cut_runs = record(PROGRAMS[name]), []

    @settings(max_examples=15)
    @given(st.data(), st.integers(2, 4), st.booleans())
    def run(data, ranks, are_views):
        for call, arguments, expected in calls:
            rule = finding.rule_for(call)
            given_as = {
                key: data.draw(placements(spec.shape, ranks, spec.dtype.is_floating_point))
                for key, spec in call.operands.items()
            }
            for strategy in candidates(rule, given_as, Settings(ranks)):
                operands = dict(members(arguments, lambda value: isinstance(value, torch.Tensor)))
                pieces = {key: scatter(x.detach(), strategy.operands[key], ranks) for key, x in operands.items()}
                if are_views:
                    pieces = {key: [with_gaps(piece) for piece in each] for key, each in pieces.items()}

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


def with_gaps(x):
    """The same values in a view of a larger tensor, as a rank's piece of a whole tensor is."""
    room = x.new_zeros([size + 2 for size in x.shape])
    return room[tuple(slice(size) for size in x.shape)].copy_(x)


def serially(ranks, function):
    return [function(Group("", rank, ranks)) for rank in range(ranks)]


def call_of(op, *args):
    return Call.of(op, args, {}, op(*args))


def meta(*shape):
    return torch.empty(shape, device="meta", dtype=torch.bfloat16)


def test_rules_print_as_einsum():
    assert str(finding.rule_for(call_of(aten.addmm.default, meta(5), meta(3, 4), meta(4, 5)))) == "n,mk,kn->mn"


@pytest.mark.parametrize("result", [[None], [Part("n", repeat=3)]], ids=["lacks it", "has it in groups"])
def test_a_rule_that_forgets_a_sum_does_not_cut_that_factor(result):
    call = Call.of(aten.sum.default, (meta(6),), {}, meta(2))
    placed, group = {"self": place(deal(6, 6), 0)}, [["self"]]
    assert choose(Rule(call, {"self": "n"}, [result], group), placed, Settings(6)).cut is None
    assert choose(Rule(call, {"self": "n"}, [result], group, summed="n"), placed, Settings(6)).results[0].partial


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_gpu_attention_is_cut_by_heads(kind):
    q = meta(2, 6, 16, 8)
    op = getattr(aten, f"_scaled_dot_product_{kind}_attention").default
    call = call_of(op, q, q, q, *(() if kind == "flash" else (meta(2, 6, 16, 16), True)), 0.1)
    heads = place(deal(6, 4), 1)
    placed = {name: heads if name in ("query", "key", "value") else WHOLE for name in call.operands}
    strategy = choose(finding.rule_for(call), placed, Settings(4))
    assert list(strategy.results[:2]) == [heads, heads] and set(strategy.operands.values()) == {heads}
    assert choose(finding.rule_for(call), placed, Settings(4, exact_rng=True)).cut is None

    names = [argument.name for argument in getattr(aten, f"{op._opname}_backward").default._schema.arguments]
    results = op(q, q, q, *(() if kind == "flash" else (meta(2, 6, 16, 16), True)), 0.1)
    values = {"attn_bias": meta(2, 6, 16, 16), "logsumexp": results[1], "max_q": 16, "max_k": 16, "dropout_p": 0.1}
    values |= {"is_causal": False, "grad_input_mask": [True] * 4}
    args = [values.get(name, meta() if name.startswith(("philox", "cum")) else q) for name in names[:-1]]
    backward = call_of(getattr(aten, f"{op._opname}_backward").default, *args)
    placed = {name: heads if spec.ndim > 2 else WHOLE for name, spec in backward.operands.items()}
    strategy = choose(finding.rule_for(backward), placed, Settings(4))
    assert dict(strategy.operands) == placed and set(strategy.results) == {heads}
    placed["logsumexp"] = WHOLE  # the forward ran whole, so the backward must too
    assert choose(finding.rule_for(backward), placed, Settings(4)).cut is None


def assert_every_strategy(op, args, kwargs=None, compare=None):
    """Cut each dimension of each operand in turn. Without ``compare``, only the shapes of the pieces are checked."""
    arguments, wholes = named(op, args, kwargs or {}), as_list(op(*args, **(kwargs or {})))
    call = Call.of(op, args, kwargs or {}, wholes)
    rule, factors = finding.rule_for(call), set()
    operands = dict(members(arguments, lambda value: isinstance(value, torch.Tensor)))
    cuts = [(name, dim) for name, x in operands.items() for dim in range(x.ndim) if x.shape[dim] > 1]
    strategies = []
    for (name, dim), ranks in itertools.product(cuts, (2, 3)):
        given_as = dict.fromkeys(operands, WHOLE) | {name: place(deal(operands[name].shape[dim], ranks), dim)}
        found = (s for s in candidates(rule, given_as, Settings(ranks)) if s.cut and not s.coupled)
        strategies += [(s, ranks) for s in found if (s, ranks) not in strategies]
    for strategy, ranks in strategies:

        def local(group, strategy=strategy):
            mine = {key: redistribute(x, WHOLE, strategy.operands[key], group) for key, x in operands.items()}
            return as_list(run_local(Site(call, strategy, group), replaced(arguments, mine)))

        factors.add(strategy.factor)
        for whole, placement, *pieces in zip(wholes, strategy.results, *serially(ranks, local), strict=True):
            for rank, piece in enumerate(pieces if isinstance(whole, torch.Tensor) else ()):
                assert list(piece.shape) == placement.local_shape(whole.shape, rank)
            if compare:
                compare(pieces, placement, whole)
    return factors


def to_rounding(pieces, placement, whole):
    assert_pieces_of(pieces, placement, whole, tolerance=1e-4)


def by_column(x):
    return x.mT.contiguous().mT


def float8(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


@pytest.mark.parametrize("form", ["tk,ekn", "mt,tn", "emk,kt", "emk,ekn"])
def test_grouped_products_in_every_form(form):
    sizes = {"t": 16, "e": 4, "m": 8, "k": 12, "n": 20}
    left, right = (torch.randn([sizes[letter] for letter in word]) for word in form.split(","))
    ends = torch.tensor([4, 4, 12, 16], dtype=torch.int32) if "t" in form else None
    for layout in (torch.Tensor.contiguous, by_column):
        factors = assert_every_strategy(aten._grouped_mm.default, (layout(left), layout(right), ends), {}, to_rounding)
        assert factors >= set(form) - set("t,")


@pytest.mark.parametrize("form", ["tk,ekn", "mt,tn", "emk,kt", "emk,ekn"])
def test_scaled_grouped_products_in_every_form(form):
    """The shape function refuses what the kernel would: a wrong layout, alignment or number of scales."""
    sizes = {"t": 64, "e": 4, "m": 16, "k": 80, "n": 80}
    words = form.split(",")
    left, right = (float8(*[sizes[letter] for letter in word]).to("meta") for word in words)
    scales = [left.shape[:-1], right.shape[:-2] + right.shape[-1:]] if form != "mt,tn" else [[4 * 16], [4 * 80]]
    ends = torch.empty(4, dtype=torch.int32, device="meta") if "t" in form else None
    args = (left, by_column(right), *(torch.empty(shape, device="meta") for shape in scales), ends)
    factors = assert_every_strategy(aten._scaled_grouped_mm.default, args, {"out_dtype": torch.bfloat16})
    assert factors >= set(form) - set("te,")


@pytest.mark.parametrize("device", ["cpu", "meta"])  # the first has the numbers, the second a GPU's demands
@pytest.mark.parametrize("by_row", [False, True])
def test_scaled_products(device, by_row):
    shapes = [(6, 1), (1, 80)] if by_row else [(), ()]
    args = [float8(6, 80), by_column(float8(80, 80)), *(torch.rand(shape) + 1 for shape in shapes), torch.randn(80)]
    if by_row and device == "cpu" and torch.__version__ < "2.13":
        pytest.skip("this torch has only one scale a tensor on the CPU")
    compare = to_rounding if device == "cpu" else None
    args = [x.to(device) for x in args]
    assert assert_every_strategy(aten._scaled_mm.default, args, {"out_dtype": torch.float}, compare) == set("mkn")


def small(*shape, dtype):
    """Sums of products of these are exact in bfloat16."""
    return torch.randint(-1, 2, shape).to("cuda", torch.float).to(dtype)


def exactly(pieces, placement, whole):
    assert_pieces_of([piece.double().cpu() for piece in pieces], placement, whole.double().cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("form", ["tk,ekn", "mt,tn", "emk,kt", "emk,ekn"])
def test_grouped_products_on_a_gpu(form, dtype):
    sizes = {"t": 64, "e": 3, "m": 16, "k": 48, "n": 48}
    left, right = (small(*[sizes[letter] for letter in word], dtype=dtype) for word in form.split(","))
    ends = torch.tensor([16, 48, 64], dtype=torch.int32, device="cuda") if "t" in form else None
    if dtype == torch.bfloat16:
        assert assert_every_strategy(aten._grouped_mm.default, (left, by_column(right), ends), {}, exactly)
        return
    shapes = [left.shape[:-1], right.shape[:-2] + right.shape[-1:]] if form != "mt,tn" else [[3 * 16], [3 * 48]]
    args = (left, by_column(right), *(small(*shape, dtype=torch.float).exp2() for shape in shapes), ends)
    assert assert_every_strategy(aten._scaled_grouped_mm.default, args, {"out_dtype": torch.bfloat16}, exactly)


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [[(), ()], [(32, 1), (1, 48)]])
def test_scaled_products_on_a_gpu(shapes):
    left, right = small(32, 48, dtype=torch.float8_e4m3fn), small(48, 48, dtype=torch.float8_e4m3fn)
    scales = [small(*shape, dtype=torch.float).exp2() for shape in shapes]
    args = (left, by_column(right), *scales, small(48, dtype=torch.bfloat16))
    assert assert_every_strategy(aten._scaled_mm.default, args, {"out_dtype": torch.bfloat16}, exactly) == set("mkn")


def test_scales_of_blocks_have_no_rule():
    left, right, scale = float8(256, 256), by_column(float8(256, 256)), torch.ones(256, 2)
    call = Call.of(aten._scaled_mm.default, (left, right, scale, scale.T), {}, torch.empty(256, 256))
    assert finding.rule_for(call) is None


def by_schema(op, **values):
    """Arguments for an op, by the names in this version of torch. Other tensors are scalars, and flags false."""
    plain = {"Tensor": meta(), "bool": False, "float": 0.0, "int": 16}
    given = [a for a in op._schema.arguments if not a.kwarg_only]
    return op, [values.get(a.name, a.default_value if a.has_default_value() else plain.get(str(a.type))) for a in given]


def gpu_ops():
    import torch.nn.attention.varlen

    def attention(op, q, k, statistics, **more):
        like_query = dict.fromkeys(("query", "out", "grad_out", "grad_out_"), q)
        return by_schema(op.default, **like_query, key=k, value=k, logsumexp=statistics, lse=statistics, **more), "h"

    q, k, rows, ends = meta(2, 6, 16, 8), meta(2, 2, 16, 8), meta(2, 6, 16).float(), meta(3).int()
    for name in (f"_scaled_dot_product_{kind}_attention{end}" for kind in KINDS for end in ("", "_backward")):
        options = {"attn_bias": meta(2, 6, 16, 16), "compute_log_sumexp": True, "grad_input_mask": [True] * 4}
        yield attention(getattr(aten, name), q, q if "efficient" in name else k, rows, **options)
    yield attention(aten._scaled_dot_product_flash_attention, q, k, rows, return_debug_mask=True)
    for op in (aten._flash_attention_forward, aten._flash_attention_backward):
        yield attention(op, q.transpose(1, 2), k.transpose(1, 2), rows)
    for op in (torch.ops.torch_attn._varlen_attn, torch.ops.torch_attn._varlen_attn_backward):
        yield attention(op, meta(16, 6, 8), meta(16, 2, 8), meta(6, 16).float(), cu_seq_q=ends, cu_seq_k=ends)
    x, vector = meta(4, 6, 5, 5).float(), meta(6).float()
    names = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_var")
    values = dict.fromkeys(names, vector) | {"input": x, "grad_output": x, "training": True}
    for op in (aten.cudnn_batch_norm, aten.cudnn_batch_norm_backward, aten._batch_norm_with_update):
        yield by_schema(op.default, **values, reserveSpace=meta(0).byte()), "c"
    x, rstd, vector = meta(4, 6), meta(4, 1).float(), meta(6)
    values = {"input": x, "grad_out": x, "normalized_shape": [6], "weight": vector, "rstd": rstd}
    for op in (aten._fused_rms_norm, aten._fused_rms_norm_backward):
        yield by_schema(op.default, **values, output_mask=[True, True]), 0
    yield (aten.native_dropout.default, [x, 0.1, True]), 1
    yield (aten.mm.dtype, [x, meta(6, 8), torch.float32]), "k"


KINDS = ("flash", "efficient", "cudnn")


def test_gpu_ops_give_the_pieces_that_their_rules_promise():
    for (op, args), factor in gpu_ops():
        assert factor in assert_every_strategy(op, args), op


def test_heads_from_several_places_keep_their_numbers_in_flex_attention():
    heads = Spans.of([(1, 3), (6, 7), (9, 11)])
    score_mod = torch.fx.symbolic_trace(lambda score, batch, head: score + head)
    assert local_attention._renumbering(score_mod, 2, heads)(0, 0, torch.arange(5)).tolist() == [1, 2, 6, 9, 10]


@pytest.mark.parametrize("index", [7, -1])
def test_an_index_outside_the_table_is_refused_on_every_rank(index):
    table, along = torch.randn(7, 4), place(deal(7, 2), 0)
    call = call_of(aten.embedding.default, table, torch.tensor([0]))
    strategy = choose(finding.rule_for(call), {"weight": along, "indices": WHOLE}, Settings(2))

    def look_up(group):
        arguments = named(call.op, (scatter(table, along, 2)[group.rank], torch.tensor([index])), {})
        with pytest.raises(IndexError):
            run_local(Site(call, strategy, group), arguments)

    serially(2, look_up)
