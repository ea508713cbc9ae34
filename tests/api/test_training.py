"""Training loops as people write them."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from marks import slow
from testbed import compare, models
from testbed.compare import assert_close, assert_same_step, build, compiled_copy, measure, step
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import autotp


def train(name, optimizer, clip, tp=None, masked=True, **sizes):
    reference, batch = build(name, **sizes)
    if not masked:
        del batch["attention_mask"]
    model = compiled_copy(reference, tp)
    optimizers = [optimizer(each.parameters()) for each in (model, reference)]
    for _ in range(3):
        assert_same_step(model, reference, batch)
        assert_close(clip(model.parameters(), 0.01), torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01))
        compare.assert_same_gradients(model, reference)
        for each in optimizers:
            each.step()
    compare.assert_same_weights(model, reference)
    for key, parameter in model.named_parameters():
        if autotp.get_local_param(parameter).shape == parameter.shape:
            compare.assert_same_on_all_ranks(parameter, key)
    return model


def stock_clip(parameters, limit):
    return torch.nn.utils.clip_grad_norm_(parameters, limit)


SGD = functools.partial(torch.optim.SGD, lr=10.0, momentum=0.9)


def per_head_norm():
    train("qwen3", SGD, stock_clip)


def test_stock_clipping_is_global_and_replicas_stay_identical(ranks):
    ranks(2, per_head_norm)


def tied():
    model = train("gpt2", functools.partial(torch.optim.AdamW, lr=1e-4, eps=1e-5), autotp.clip_grad_norm_, vocab=101)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert len(model.lm_head.weight) == 101 and len(autotp.get_local_param(model.lm_head.weight)) in (50, 51)
    assert type(model.lm_head).__name__ == "Linear" and model.get_parameter("lm_head.weight") is model.lm_head.weight


def test_tied_weights_stay_one_parameter(ranks):
    ranks(2, tied)


def cross_entropy(options):
    reference, batch = models.LanguageModel(models.BmmBlock, **options), models.tokens(length=9)
    model = autotp.shard(copy.deepcopy(reference), 2)
    assert_same_step(model, reference, batch)
    assert measure(lambda: step(model, batch)).collectives["all_gather"] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "mean", "ignore_index": 5, "label_smoothing": 0.1},
        {"reduction": "sum", "ignore_index": 100},
        {"reduction": "none", "label_smoothing": 0.2},
        {"weight": torch.linspace(0.5, 2, 101), "label_smoothing": 0.1},
    ],
)
def test_vocabulary_parallel_cross_entropy(ranks, options):
    ranks(2, cross_entropy, options)


def logits():
    reference, batch = build("llama", vocab=1001)
    model = compiled_copy(reference)
    step(model, batch)
    assert measure(lambda: step(model, batch)).gathered == [(1, 3, 24)]  # softmax statistics, and no logits

    def distil(module):
        module.zero_grad()
        output = module(**batch)
        assert output.logits.shape == (2, 12, 1001) and output.logits.detach().numpy().shape == (2, 12, 1001)
        (output.loss + output.logits[..., 1000].square().mean()).backward()
        return output.logits

    assert_close(distil(model), distil(reference))
    compare.assert_same_gradients(model, reference)
    unlabelled = model(batch["input_ids"]).logits
    assert type(unlabelled) is torch.Tensor
    assert_close(unlabelled, reference(batch["input_ids"]).logits)
    lazy, file = model(**batch).logits, io.BytesIO()
    assert_close(
        torch.compile(lambda x: x.sin().sum(-1), backend="aot_eager")(lazy), reference(**batch).logits.sin().sum(-1)
    )
    torch.save(model(**batch).logits, file)
    assert torch.load(io.BytesIO(file.getvalue())).shape == (2, 12, 1001)


@pytest.mark.slow
def test_logits_are_gathered_only_when_read(ranks):
    ranks(2, logits)


def checkpointed(reentrant):
    reference, batch = build("llama")
    reference.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = compiled_copy(reference)
    assert_same_step(model, reference, batch)
    work = measure(lambda: step(model, batch))
    assert work.collectives["all_gather"] == 1 and work.collectives["all_reduce"] in (12, 14)
    assert work.multiplications <= 0.55 * measure(lambda: step(reference, batch)).multiplications


@pytest.mark.parametrize("reentrant", [slow(False), True])
def test_gradient_checkpointing(ranks, reentrant):
    ranks(2, checkpointed, reentrant)


def low_precision(autocast):
    """Against fp32, the error is that of plain PyTorch in the same precision."""
    exact, batch = build("llama")
    plain = copy.deepcopy(exact) if autocast else copy.deepcopy(exact).bfloat16()
    model = compiled_copy(plain)
    step(exact, batch)
    for each in (plain, model):
        with torch.autocast("cpu", enabled=autocast):
            loss = each(**batch).loss
        loss.backward()
    for (name, ours), theirs, true in zip(
        model.named_parameters(), plain.parameters(), exact.parameters(), strict=True
    ):
        grad = autotp.get_full_grad(ours)
        assert grad.dtype == theirs.grad.dtype
        assert (grad - true.grad).norm() <= 1.5 * (theirs.grad - true.grad).norm(), name


@pytest.mark.parametrize("autocast", [True, False])
def test_bfloat16(ranks, autocast):
    ranks(2, low_precision, autocast)


def frozen():
    reference, batch = build("opt")
    model = compiled_copy(reference)
    for pattern in ("embed|fc1|q_proj", "out_proj|layer_norm"):
        for each in (model, reference):
            for name, parameter in each.named_parameters():
                parameter.requires_grad_(not any(word in name for word in pattern.split("|")))
        assert_same_step(model, reference, batch)
        assert all(p.grad is None for p in model.parameters() if not p.requires_grad)


@pytest.mark.slow
def test_freezing_can_change(ranks):
    ranks(2, frozen)


def lengths(name):
    reference, _ = build(name)
    model = compiled_copy(reference)
    region = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))[0]._autotp.region

    def batch(rows, length):
        ids = torch.randint(3, 256, (rows, length))
        return {"input_ids": ids, "labels": ids}

    for length in range(5, 25):
        assert_same_step(model, reference, batch(2, length))
    assert 1 <= region.compilations <= 3
    for rows in (3, 4, 1):
        assert_same_step(model, reference, batch(rows, 9))
    settled = counters["stats"]["unique_graphs"]
    for length in (6, 11):
        inputs = batch(5, length)
        assert_same_step(model.train(), reference.train(), inputs)
    assert counters["stats"]["unique_graphs"] == settled and region.compilations <= 4
    assert measure(lambda: step(model, inputs)).collectives["all_gather"] == 1  # the loss's statistics
    for length in (6, 11, 12):
        inputs = batch(2, length) | {"use_cache": False}
        with torch.no_grad():
            assert_close(model.eval()(**inputs).loss, reference.eval()(**inputs).loss)
    assert region.compilations <= 5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_changing_shapes_and_modes_compile_a_few_times(ranks, name):
    ranks(2, lengths, name)


def cache():
    reference, batch = build("llama")
    reference.config.use_cache = reference.generation_config.use_cache = True
    model, ids = compiled_copy(reference), batch["input_ids"]
    assert_same_step(model, reference, batch)
    expected = {"all_reduce": 10, "all_gather": 1, "check": 1, "broadcast": 1}  # the last keeps replicas equal
    assert measure(lambda: step(model, batch)).collectives == expected
    with pytest.raises(autotp.UsageError, match="use_cache=True"):
        model(ids, past_key_values=model(ids).past_key_values)

    def continued(module):
        module.zero_grad()
        past = module(ids[:, :5], use_cache=True).past_key_values
        loss = module(ids[:, 5:], past_key_values=past, labels=ids[:, 5:]).loss
        loss.backward()
        return loss

    assert_close(continued(model), continued(reference))
    compare.assert_same_gradients(model, reference)
    with torch.inference_mode():
        assert_close(model.eval()(**batch).logits, reference.eval()(**batch).logits)
    options = {"max_new_tokens": 4, "num_beams": 2}
    assert model.generate(ids[:1], **options).equal(reference.generate(ids[:1], **options))


@pytest.mark.slow
def test_use_cache_at_its_default(ranks):
    ranks(2, cache)


def extra_outputs():
    reference, batch = build("llama", attention="eager")
    model = compiled_copy(reference)
    step(model, batch)
    ours = model(**batch, output_attentions=True, output_hidden_states=True)
    theirs = reference(**batch, output_attentions=True, output_hidden_states=True)
    for a, b in zip(ours.attentions + ours.hidden_states, theirs.attentions + theirs.hidden_states, strict=True):
        assert_close(a, b)
    x = torch.randn(2, 3, 128)
    assert_close(model.model.layers[0].mlp(x), reference.model.layers[0].mlp(x))
    assert_close(model.lm_head(x), reference.lm_head(x))


def test_attentions_hidden_states_and_parts_called_alone(ranks):
    ranks(2, extra_outputs)


def state_dict():
    reference, batch = build("gpt2", vocab=101)
    model = compiled_copy(build("gpt2", vocab=101, seed=1)[0])
    model.load_state_dict(reference.state_dict())
    assert_same_step(model, reference, batch)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    model.load_state_dict(dict(model.named_parameters()), strict=False)
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_state_dict_is_whole(ranks):
    ranks(2, state_dict)


def two_steps(way):
    reference, batch = build("llama")
    model = copy.deepcopy(reference)
    if way == "unsharded":
        wrapper = torch.compile(model, backend="autotp", options={"tp": 2, "inductor": False})
    else:
        wrapper = torch.compile(autotp.shard(model, 2, inductor=False), backend="autotp", fullgraph=way == "fullgraph")
    assert_close(step(wrapper, batch), step(reference, batch))
    compare.assert_same_gradients(model, reference)
    assert_close(wrapper(**batch).logits, reference(**batch).logits)
    work = measure(lambda: step(wrapper, batch))
    assert work.multiplications <= 0.55 * measure(lambda: step(reference, batch)).multiplications
    assert work.collectives["all_reduce"] == (10 if way == "sharded" else 12)  # in one graph the loss is not fused
    assert compare.parameter_share(model, reference) == pytest.approx(1 if way == "unsharded" else 0.5, abs=0.01)
    torch.compiler.reset()


@pytest.mark.parametrize("way", ["sharded", slow("fullgraph"), slow("unsharded")])
def test_torch_compile_backend(ranks, way):
    ranks(2, two_steps, way)


def test_inductor(ranks):
    for result in ranks(2, compare.survey_zoo, "llama", inductor=None, heads=9, kv_heads=3, vocab=101):
        assert result["collectives"]["all_reduce"] == 10


def outer_checkpoint():
    reference, x = models.Mlp(), torch.randn(3, 16, requires_grad=True)
    model = compiled_copy(reference)
    for each in (model, reference):
        loss = checkpoint(each, x, use_reentrant=False).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    compare.assert_same_gradients(model, reference)


def test_checkpoint_around_the_model_and_backward_twice(ranks):
    ranks(2, outer_checkpoint)


def shared_heads(kv_heads):
    model = train("llama", SGD, autotp.clip_grad_norm_, masked=kv_heads == 2, kv_heads=kv_heads)
    weight = autotp.get_local_param(model.model.layers[1].self_attn.k_proj.weight)
    copies = [torch.empty(weight.shape) for _ in range(4)]
    dist.all_gather(copies, weight)
    assert weight.shape[0] == 16 and copies[0].equal(copies[1]) and copies[2].equal(copies[3])


@pytest.mark.parametrize("kv_heads", [1, slow(2)])
def test_fewer_key_heads_than_ranks(ranks, kv_heads):
    ranks(4, shared_heads, kv_heads)


def data_parallel():
    reference, x = models.Mlp(), torch.randn(4, 16)
    model = compiled_copy(reference, 2)
    topology, rank = autotp.topology(model), dist.get_rank()
    assert (topology.tp, topology.dp, topology.tp_rank, topology.dp_rank) == (2, 2, rank % 2, rank // 2)
    assert topology.mesh.mesh.tolist() == [[0, 1], [2, 3]]
    F.mse_loss(model(x.chunk(2)[topology.dp_rank]), x.chunk(2)[topology.dp_rank]).backward()
    F.mse_loss(reference(x), x).backward()
    compare.assert_same_gradients(model, reference)
    for order in (1, 2, torch.inf):
        expected = torch.nn.utils.get_total_norm([p.grad for p in reference.parameters()], order)
        assert_close(autotp.clip_grad_norm_(model.parameters(), 1e9, order), expected)


def test_spare_ranks_are_data_parallel(ranks):
    ranks(4, data_parallel)
