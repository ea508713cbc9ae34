"""Whole models on real ranks: every gradient, each rank's share, and what is communicated."""

import pytest
import torch
from marks import slow
from testbed import compare, models
from torch import nn


def assert_split(results, tp, gathers=1):
    """The one all-gather of a language model carries the softmax statistics; a weight's would be another."""
    for result in results:
        assert result["collectives"].get("all_gather", 0) == gathers
        assert max(result["parameters"], result["work"]) <= {2: 0.6, 3: 0.56, 4: 0.45}[tp]


@pytest.mark.parametrize(
    "name", ["gpt2", "bert", "vit", *map(slow, ["codegen", "gemma3_text", "gpt_neox", "falcon", "olmo2", "whisper"])]
)
def test_zoo_at_tp_2(ranks, name):
    assert_split(ranks(2, compare.survey_zoo, name), 2, gathers=name != "vit")


@pytest.mark.parametrize("name", ["bloom", slow("mpt"), slow("t5")])
def test_each_rank_uses_the_position_bias_of_its_own_heads(ranks, name):
    assert_split(ranks(2, compare.survey_zoo, name, heads=6), 2)


def test_five_heads_at_tp_2(ranks):
    for result in ranks(2, compare.survey_zoo, "gpt2", heads=5, vocab=101, attention="eager"):
        assert result["parameters"] < 0.6 and result["collectives"]["all_gather"] == 1  # the loss


def layer_cost(layers, masked):
    model, batch = compare.build("llama")
    model.model.layers = model.model.layers[:layers]
    if not masked:
        del batch["attention_mask"]
    return compare.survey(model, batch)["collectives"]


@pytest.mark.parametrize("masked", [True, slow(False)])
def test_a_llama_layer_costs_four_collectives(ranks, masked):
    one, two = (ranks(2, layer_cost, layers, masked)[0] for layers in (1, 2))
    assert two == one | {"all_reduce": one["all_reduce"] + 4}


def own_model(block):
    return compare.survey(models.LanguageModel(block), models.tokens())


@pytest.mark.parametrize("block", [models.EinsumBlock, slow(models.BmmBlock)])
def test_attention_written_by_hand(ranks, block):
    assert_split(ranks(2, own_model, block), 2)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 6)

    def forward(self, x):
        return nn.functional.softplus(self.up(x)).mT.clone(memory_format=torch.contiguous_format)


def gated():
    reference = Gated()
    return compare.assert_same_step(compare.compiled_copy(reference), reference, (torch.randn(2, 5, 8),))


def test_a_kernel_whose_strides_differ_from_the_traced_ones(ranks):
    assert max(ranks(2, gated)) < compare.TOLERANCE


def torch_transformer(decoder):
    options = {"dim_feedforward": 70, "dropout": 0.0, "batch_first": not decoder, "norm_first": decoder}
    if decoder:
        reference, batch = nn.TransformerDecoderLayer(48, 6, **options), (torch.randn(5, 2, 48), torch.randn(7, 2, 48))
    else:
        layer = nn.TransformerEncoderLayer(48, 6, **options)
        reference, batch = nn.TransformerEncoder(layer, 2), (torch.randn(2, 7, 48),)
    result = compare.survey(reference, batch)
    model = compare.compiled_copy(reference).eval()
    with torch.no_grad():  # where torch would use its fused layer
        compare.assert_close(model(*batch), reference.eval()(*batch))
    return result


@pytest.mark.parametrize("decoder", [False, slow(True)])
def test_torch_transformer_layers(ranks, decoder):
    assert_split(ranks(2, torch_transformer, decoder), 2, gathers=0)


@pytest.mark.parametrize("name", [slow("phi3"), slow("opt"), "gpt_bigcode"])
def test_nothing_divides_at_tp_3(ranks, name):
    assert_split(ranks(3, compare.survey_zoo, name, vocab=101), 3)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llama", {"heads": 10, "kv_heads": 5, "vocab": 101}),
        slow("qwen2", {"heads": 9, "kv_heads": 3, "attention": "eager"}),  # two ranks read a shared head
        slow("gemma2", {"heads": 9, "kv_heads": 3, "attention": "eager"}),
        slow("qwen3", {"heads": 6, "kv_heads": 3, "attention": "eager"}),
        slow("phi3", {"heads": 10, "kv_heads": 5, "attention": "eager"}),
        slow("phi3", {"heads": 8, "kv_heads": 2}),
    ],
)
def test_awkward_head_counts_at_tp_4(ranks, name, sizes):
    assert_split(ranks(4, compare.survey_zoo, name, **sizes), 4)
