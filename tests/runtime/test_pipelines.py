from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from marks import slow
from testbed import compare, pipelines
from torch import nn

import autotp
from autotp.runtime.pipeline import links, scheduling
from autotp.zero.pipeline.sums import GradientSums


def _trains(name, layers=4, **options):
    reference = pipelines.build(name, layers)
    model = pipelines.cut(reference, **options)
    pipelines.assert_same_training(model, reference)
    return compare.parameter_share(model, reference)


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_each_schedule_trains_as_one_process(ranks, name, schedule):
    assert max(ranks(2, _trains, name, schedule=schedule)) < 0.7


def _zero_bubble():
    late, stock = [], GradientSums.accumulator_for

    def accumulator_for(sums, weight):
        late.append(torch._C._current_graph_task_id() == -1)
        return stock(sums, weight)

    with (
        mock.patch("autotp.runtime.regions.accumulating.LEAST_ELEMENTS", 2000),
        mock.patch.object(GradientSums, "accumulator_for", accumulator_for),
    ):
        _trains("llama", compiled=True, micro_batches=5)
    return late


def test_zero_bubble_is_the_default_and_computes_weights_gradients_after_backward(ranks):
    for late in ranks(2, _zero_bubble):
        assert len(late) >= 2 * 5 * 2 * 3  # steps, micro-batches, blocks and the weights that are large enough
        assert all(late)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"pp": 4, "layers": 8, "micro_batches": 3}),
        ("llama", {"tp": 2}),
        slow("llama", {"cp": 2}),
        slow("llama", {"zero": 0}),
        ("llama", {"zero": 3, "offload": "cpu"}),
        ("mixtral", {"ep": 2, "zero": 1}),
    ],
    ids=str,
)
def test_it_composes_on_four_ranks(ranks, name, options):
    assert max(ranks(4, _trains, name, **options)) < 0.7


def _with_own_factors(factor):
    reference = pipelines.build("mixtral", 2)
    model, batches = pipelines.cut(reference, ep=2), [pipelines.batch_of(0), pipelines.batch_of(1)]
    own = autotp.topology(model).dp_rank
    sum(reference(**batch).loss * factor(number, batch) / 2 for number, batch in enumerate(batches)).backward()
    for _ in range(3):
        model.zero_grad()
        (model(**batches[own]).loss * factor(own, batches[own])).backward()
        compare.assert_same_gradients(model, reference)
    return model._autotp.context.pipeline.habits.misses


def _by_labels(rank, batch):
    return (batch["labels"][:, 1:] != -100).sum() / 30


def _by_rank(rank, batch):
    return 1.0 + rank


def test_experts_get_each_dp_ranks_own_factor(ranks):
    assert ranks(4, _with_own_factors, _by_labels) == [0] * 4
    assert ranks(4, _with_own_factors, _by_rank) == [2] * 4


def _given_micro_batches():
    reference = pipelines.build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    model = pipelines.cut(reference)
    for step in range(2):
        batches = [
            pipelines.batch_of(number + step, 1 + number % 2, 6 + (3 * number + step) % 7) for number in range(3)
        ]
        model.zero_grad()
        loss = model(micro_batches=batches).loss
        loss.backward()
        compare.assert_close(loss, pipelines.accumulate(reference, batches))
        compare.assert_same_gradients(model, reference)


def test_a_scripts_own_micro_batches_may_differ_in_length_and_have_an_auxiliary_loss(ranks):
    ranks(2, _given_micro_batches)


def _own_loss(logits):
    return F.logsigmoid(logits[:2, :, 5].sum() - logits[3:, :, 7].sum())


def _outside_forward(dropout):
    reference, batch = pipelines.build("llama", dropout=dropout), pipelines.batch_of(0)
    model, ids = pipelines.cut(reference), batch["input_ids"]
    ways = [
        lambda each: _own_loss(each(ids).logits),
        lambda each: (output := each(**batch)).loss + _own_loss(output.logits),
        lambda each: _own_loss(each.model(ids).last_hidden_state @ each.lm_head.weight.T),
        lambda each: _own_loss(each(inputs_embeds=each.get_input_embeddings()(ids) * 2).logits),
        lambda each: each(**batch, output_hidden_states=True).hidden_states[1].square().mean(),
        lambda each: _own_loss(each(ids, logits_to_keep=torch.arange(len(ids))).logits),
        lambda each: each(**batch, num_items_in_batch=7).loss,
    ]
    for way in ways:
        for each in (model, reference):
            each.zero_grad()
            way(each).backward()
        compare.assert_same_gradients(model, reference)


def test_a_loss_outside_forward(ranks):
    ranks(2, _outside_forward, 0.0)


def _evaluates():
    for name in ("llama", "t5"):
        reference, batch = pipelines.build(name).eval(), pipelines.batch_of(0)
        model = pipelines.cut(reference)
        with torch.inference_mode():
            actual, expected = model(**batch), reference(**batch)
        compare.assert_close(actual.loss, expected.loss)
        is_real = batch["attention_mask"].bool()
        compare.assert_close(actual.logits[is_real], expected.logits[is_real])
        for beams in (1, 2):
            options = {"inputs": batch["input_ids"][:2, :2], "max_new_tokens": 4, "num_beams": beams, "use_cache": True}
            assert model.generate(**options).equal(reference.generate(**options))


def test_evaluation_and_generation(ranks):
    ranks(2, _evaluates)


def _with_lora(reentrant):
    reference = pipelines.build("llama")
    reference.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model, settings = (
        pipelines.cut(reference),
        {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False},
    )
    model, reference = (peft.get_peft_model(each, peft.LoraConfig(**settings)) for each in (model, reference))
    model.load_state_dict(reference.state_dict())
    pipelines.assert_same_training(model, reference)


@pytest.mark.parametrize("reentrant", [False, True])
def test_adapters_on_a_cut_model_with_checkpoints(ranks, reentrant):
    ranks(2, _with_lora, reentrant)


def _two_adapters():
    """Backward runs the first forward again when the other adapter is active."""
    settings = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}
    reference = peft.get_peft_model(pipelines.build("llama", 2), peft.LoraConfig(**settings))
    reference.add_adapter("other", peft.LoraConfig(**settings))
    model, ids = pipelines.cut(reference.requires_grad_()), pipelines.batch_of(0)["input_ids"]
    for each in (model, reference):
        logits = []
        for name in ("default", "other"):
            each.set_adapter(name)
            logits.append(each.requires_grad_()(ids).logits)
        _own_loss(logits[0] - 2 * logits[1]).backward()
    compare.assert_same_gradients(model, reference)


def test_a_forward_that_runs_again_has_the_settings_of_its_first_run(ranks):
    ranks(2, _two_adapters)


def _loss_from_hooks(has_labels):
    model, kept = pipelines.cut(pipelines.build("llama", 2)), []
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda _, args, output: kept.append(output))
    batch = pipelines.batch_of(0)
    loss = model(**batch).loss if has_labels else _own_loss(model(batch["input_ids"]).logits)
    with pytest.raises(autotp.UsageError, match="that a hook or an attribute has kept"):
        (loss + sum(each.square().mean() for each in kept)).backward()


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_loss_from_what_hooks_have_kept_is_refused(ranks, has_labels):
    ranks(2, _loss_from_hooks, has_labels)


def _with_hooks_that_only_look():
    reference, kept = pipelines.build("llama", 2), []
    model = pipelines.cut(reference)
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda _, args, output: kept.append(output))
    pipelines.assert_same_training(model, reference)
    assert kept


def test_hooks_may_keep_what_the_loss_does_not_use(ranks):
    ranks(2, _with_hooks_that_only_look)


def _with_dropout():
    """The gradient of a linear function of the output is right only if backward's pass draws the first one's masks."""
    blocks = [nn.Sequential(nn.Linear(8, 8, bias=False), nn.Dropout(0.5)) for _ in range(4)]
    model, x = pipelines.cut(nn.Sequential(*blocks), example_inputs=(torch.ones(4, 8),)), torch.ones(4, 8)
    first, second = model(x), model(x)
    second.sum().backward()
    assert not first.equal(second) and not second[0].equal(second[1])
    for weight in model.parameters():
        compare.assert_close((weight.grad * weight).sum(), second.sum())
    compare.assert_same_on_all_ranks(torch.rand(3))


def test_dropout_differs_between_rows_and_calls_and_is_the_same_in_backward(ranks):
    ranks(2, _with_dropout)


def _held_and_sent(micro_batches):
    model = pipelines.cut(pipelines.build("llama"), micro_batches=micro_batches, schedule="1f1b")
    held, sent, forward, send = [], [], scheduling.ScheduleRun._forward, links.Link.send
    with (
        mock.patch.object(
            scheduling.ScheduleRun, "_forward", lambda run, *a: held.append(len(run._in_flight)) or forward(run, *a)
        ),
        mock.patch.object(links.Link, "send", lambda link, *a: sent.append(len(a[-1])) or send(link, *a)),
        mock.patch("pickle.dumps", side_effect=AssertionError),
    ):
        output = model(**pipelines.batch_of(0, micro_batches))
    output.loss.backward()
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(autotp.UsageError, match="before the optimizer's step"):
        output.logits.sum()
    return 1 + max(held), sent[-1]


def test_a_rank_holds_as_many_micro_batches_as_there_are_stages_and_sends_only_what_is_needed(ranks):
    assert ranks(2, _held_and_sent, 8) == ranks(2, _held_and_sent, 32) == [(2, 1), (1, 1)]


def _with_plan(folder):
    reference = pipelines.build("llama", tie_word_embeddings=False)
    plan, path = autotp.plan(reference, 1), folder / f"plan-{torch.distributed.get_rank()}.json"
    for cuts, message in ([["nothing"], "names nothing"], [["model.layers.1", "model.layers.2"], "makes 3 stages"]):
        plan.cuts = cuts
        with pytest.raises(autotp.UsageError, match=message):
            pipelines.cut(reference, plan=plan)
    plan.cuts = ["model.layers.3"]
    plan.save(path)
    model = pipelines.cut(reference, plan=path)
    pipelines.assert_same_training(model, reference, steps=1)
    return [bool(autotp.get_local_param(block.mlp.up_proj.weight).numel()) for block in model.model.layers]


def test_a_plan_names_the_cuts(ranks, tmp_path):
    assert ranks(2, _with_plan, tmp_path) == [[True, True, True, False], [False, False, False, True]]


def _different_batches():
    model = pipelines.cut(pipelines.build("llama"))
    with pytest.raises(autotp.UsageError, match=r"different batches: .* on rank 0 and .* on rank 1"):
        model(**pipelines.batch_of(torch.distributed.get_rank()))


def test_stages_with_different_batches_are_stopped(ranks):
    ranks(2, _different_batches)


OPTIMIZERS = {
    "AdamW": lambda parameters: autotp.AdamW(parameters, lr=1e-2, eps=1e-3, max_grad_norm=0.5),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters),
}


def _resumes(folder, kind, first, second):
    reference = pipelines.build("llama")
    models = [reference, pipelines.cut(reference, **first), pipelines.cut(reference, **second)]
    optimizers = [OPTIMIZERS[kind](each.parameters()) for each in models]

    def step(number, seed):
        models[number](**pipelines.batch_of(seed)).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(models[number].parameters(), 1.0)
        optimizers[number].step()
        optimizers[number].zero_grad()
        return norm

    compare.assert_close(step(1, 0), step(0, 0))
    autotp.save(folder / "step-1", models[1], optimizers[1])
    autotp.load(folder / "step-1", models[2], optimizers[2])
    compare.assert_close(step(2, 1), step(0, 1))
    compare.assert_same_weights(models[2], reference)
    if torch.distributed.get_rank() == 0:
        models[2].save_pretrained(folder / "model")
        compare.assert_same_weights(type(reference).from_pretrained(folder / "model"), reference)
    torch.distributed.barrier()


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [("AdamW", {}, {"pp": 1, "tp": 2}), ("AdamW", {"pp": 1, "zero": 3}, {}), ("Adafactor", {"schedule": "1f1b"}, {})],
)
def test_a_checkpoint_opens_on_other_stages_and_one_rank_saves_the_model(ranks, tmp_path, kind, first, second):
    ranks(2, _resumes, tmp_path, kind, first, second)


def _on_a_gpu(schedule):
    reference = pipelines.build("llama")
    model = pipelines.cut(reference, compiled=schedule == "zero-bubble", schedule=schedule, dtype=torch.bfloat16)
    pipelines.assert_same_training(model, reference, tolerance=0.1)
    batch = {name: x for name, x in pipelines.batch_of(0).items() if name != "attention_mask"}
    batch["attention_mask"] = torch.ones(1, 1, 12, 12, dtype=torch.bool, device=batch["labels"].device).tril()
    model(**batch).loss.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(**batch).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble"])
def test_each_schedule_on_a_gpu_where_messages_have_no_tags_and_the_host_reads_nothing(ranks, schedule):
    ranks(2, _on_a_gpu, schedule)
