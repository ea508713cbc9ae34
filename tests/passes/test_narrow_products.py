"""Narrow products that share an operand run as one."""

import graphs
import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F
import transformers
from testbed import compare
from torch._functorch.aot_autograd import aot_function
from torch._inductor.decomposition import select_decomp_table

from autotp.passes.overlap.narrow_products import merge_narrow_products
from autotp.passes.torch_internals import boxed, min_cut_rematerialization_partition


def count_products(graph):
    return sum(op in ("mm", "addmm") for op in graphs.ops(graph))


def merged(function, counts):
    def compiler(module, _):
        merge_narrow_products(module)
        module.graph.lint()
        counts.append(count_products(module.graph))
        return boxed(module)

    partition = min_cut_rematerialization_partition
    return aot_function(function, compiler, partition_fn=partition, decompositions=select_decomp_table())


@hypothesis.settings(max_examples=12)
@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 4), st.booleans(), st.booleans()), min_size=2, max_size=3),
    st.sampled_from([(32,), (2, 16), (3,)]),
    st.booleans(),
)
def test_values_and_gradients_stay(layers, tokens, is_chained):
    """A layer is its width, whether it has a bias, and whether it trains."""
    torch.manual_seed(0)
    x = torch.randn(*tokens, 24, requires_grad=True)
    weights = [torch.randn(width, 24, requires_grad=trains) for width, _, trains in layers]
    biases = [torch.randn(width, requires_grad=True) if has_bias else None for width, has_bias, _ in layers]

    def function(x, weights, biases):
        outputs = [F.linear(x, weights[0], biases[0]).sin()]
        for weight, bias in zip(weights[1:], biases[1:], strict=True):
            outputs.append(F.linear(x, weight * outputs[0].mean() if is_chained else weight, bias).cos())
        return torch.cat(outputs, -1)

    leaves = [each for each in (x, *weights, *biases) if each is not None and each.requires_grad]
    actual, expected = (each(x, weights, biases) for each in (merged(function, []), function))
    compare.assert_close(actual, expected)
    for ours, theirs in zip(*(torch.autograd.grad(y.square().sum(), leaves) for y in (actual, expected)), strict=True):
        compare.assert_close(ours, theirs, floor=1.0)


@pytest.mark.parametrize(("rows", "width", "expected"), [(64, 4, [1, 2]), (64, 32, [3, 6]), (1, 4, [3, 6])])
def test_only_narrow_products_of_many_rows_are_merged(rows, width, expected):
    x, *weights = (torch.randn(length, 32, requires_grad=True) for length in (rows, width, width, width))
    counts = []
    sum(y.sum() for y in merged(lambda x, ws: [F.linear(x, w).sin() for w in ws], counts)(x, weights)).backward()
    assert counts == expected


def block_of_a_llama(**options):
    """Three heads over two ranks, of which only the one with fewer finds its products narrow."""
    sizes = {"hidden_size": 36, "intermediate_size": 64, "num_attention_heads": 3, "head_dim": 4, "vocab_size": 32}
    reference = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).train()
    ids = torch.randint(32, (2, 24))
    with graphs.recorded() as made:
        model = compare.compiled_copy(reference, inductor=True, **options)
        compare.assert_same_step(model, reference, {"input_ids": ids, "labels": ids})
    return sum(map(count_products, made))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"chunks": 1}, {"sequence_parallel": True, "chunks": 2}], ids=["whole", "sliced"])
def test_ranks_may_merge_differently(ranks, options):
    wide, narrow = ranks(2, block_of_a_llama, **options)
    assert narrow < wide
