"""torch's and transformers' other tools on a parallel model: each works, or is refused by name."""

import collections
import copy
import dataclasses
import io
import types
import warnings

import numpy
import peft
import pytest
import torch
import torch.distributed as dist
from scripts import (
    IDS,
    X,
    gradients,
    in_settings,
    llama,
    mlp,
    parallel,
    require_right,
    require_told,
    seeded,
    step,
    weights,
)
from testbed.ranks import as_under_torchrun
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import autotp
from autotp import UsageError


def scaled(model):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    for index in range(3):
        optimizer.zero_grad()
        scaler.scale(model(X).square().mean()).backward()
        if index == 0:
            model[0].weight.grad[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), weights(model)


def twice(model):
    step(model, torch.optim.SGD(model.parameters(), 0.1))
    model.zero_grad()
    loss = model(X).square().mean()
    loss.backward(retain_graph=True)
    loss.backward()
    return gradients(model)


def some_inputs(model):
    model(X).square().mean().backward(inputs=[model[0].weight])
    return gradients(model)


def functional_gradients(model):
    grads = torch.autograd.grad(model(X).square().mean(), [model[0].weight, model[2].bias])
    return [grad.norm() for grad in grads], gradients(model)


def logged_norm(model):
    model(X).square().mean().backward()
    return torch.nn.utils.get_total_norm([p.grad.detach() for p in model.parameters()])


def averaged(model):
    averages = [AveragedModel(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))]
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        step(model, optimizer)
        averages[0].update_parameters(model)
        averages[1].update_parameters(model)
    part = copy.deepcopy(model[0])
    step(part, torch.optim.SGD(part.parameters(), 0.1))
    return [each(X) for each in (*averages, reference, model, part)], reference.state_dict().keys() == {
        *model.state_dict()
    }


def compiled_by_the_script(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    losses = [step(model, optimizer) for _ in range(2)]
    return losses, torch.compile(lambda weight: weight.norm(), backend="eager")(model[0].weight)


def broadcast_by_hand(model):
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    return weights(model)


def check_what_works(options):
    require_right(broadcast_by_hand, mlp, options)
    for action in (compiled_by_the_script, scaled, twice, some_inputs, functional_gradients, logged_norm, averaged):
        require_right(action, mlp, options, compiled=True)


@in_settings("tp", "stage 3")
def test_tools_that_work(ranks, world, options):
    ranks(world, check_what_works, options)


def check_copy_is_compiled(options):
    model = parallel(mlp, options, compiled=True)
    twin = copy.deepcopy(model)
    assert [p.shape for p in twin.parameters()] == [p.shape for p in model.parameters()]
    for each in (model, twin):
        step(each, torch.optim.SGD(each.parameters(), 0.1))
    assert twin._autotp.context.compiled and twin._autotp.context is not model._autotp.context
    torch.testing.assert_close(weights(twin), weights(model))


@in_settings("both", "offload")
def test_a_copy_is_compiled_and_trains(ranks, world, options):
    ranks(world, check_copy_is_compiled, options)


def square():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def hooked(model):
    model[0].weight.register_hook(lambda grad: grad / grad.norm() * torch.arange(8.0)[:, None])
    seen = []
    model[2].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.norm()))
    model[2].weight.register_hook(lambda grad: seen.append(grad.abs().max()))
    removed = model[2].bias.register_hook(lambda grad: grad.mul_(2))
    for x in (X, X.flip(1), -X):
        (model(x).square().mean() + model[2].weight.norm()).backward()
        if x is not X:
            removed.remove()
    return gradients(model), seen


def doubled(model):
    return torch.func.functional_call(model, {name: 2 * p for name, p in model.named_parameters()}, X)


def with_whole_weights(model):
    return torch.func.functional_call(model, {"0.weight": torch.ones(4, 4)}, X)


def tied(model):
    model[2].weight = model[0].weight


def averaged_by_hand(model):
    dist.all_reduce(model[0].weight.data)


def penalty_on_inputs(model):
    x = X.clone().requires_grad_()
    (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    grad.norm().backward()


def penalty_on_weights(model):
    (grad,) = torch.autograd.grad(model(X).square().sum(), model[2].bias, create_graph=True)
    grad.norm().backward()


def check_refusals(options):
    refusals = [
        (DistributedDataParallel, "DistributedDataParallel"),
        (lambda model: fully_shard(model)(X), "FSDP"),
        (with_whole_weights, "functional_call"),
        (tied, "tying weight"),
        (lambda model: torch.vmap(model)(X), "vmap"),
        (lambda model: torch.func.grad(lambda x: model(x).sum())(X), "torch.func.grad"),
        (averaged_by_hand, "takes no collective"),
        (penalty_on_inputs, "gradient penalty"),
        (penalty_on_weights, "gradient penalty"),
        (lambda model: prune.l1_unstructured(model[0], "weight", 0.5), "pruning"),
        (lambda model: parametrize.register_parametrization(model[0], "weight", nn.Tanh()), "parametrization"),
        (lambda model: parametrizations.weight_norm(model[0]), "parametrization"),
    ]
    if "zero" in options:
        refusals += [(doubled, "functional_call")]
    else:
        require_right(doubled, square, options, compiled=True)
    require_right(hooked, mlp, options, compiled=True)
    for action, words in refusals:
        require_told(action, square, options, UsageError, words, compiled=True)
    for part in (lambda model: model, lambda model: model[0]):
        with pytest.raises(UsageError, match=r"autotp\.save"), warnings.catch_warnings(action="ignore"):
            torch.save(part(parallel(square, options)), io.BytesIO())
    for wrap in (DistributedDataParallel, fully_shard):
        with pytest.raises(UsageError, match="cannot be combined"):
            autotp.compile(nn.Sequential(wrap(square())), **options)


@in_settings("tp", "stage 3")
def test_tools_that_are_refused(ranks, world, options):
    ranks(world, check_refusals, options)


def check_accelerate():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    with as_under_torchrun():
        try:
            require_told(lambda model: Accelerator(cpu=True).prepare(model), mlp, {"tp": 2}, UsageError, "prepare")
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate_does_not_wrap_the_model(ranks):
    ranks(2, check_accelerate)


def resized(model):
    optimizer = torch.optim.SGD(model.model.parameters(), 0.1)
    model.resize_token_embeddings(64)
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    model.zero_grad()
    torch.manual_seed(1)
    table = model.resize_token_embeddings(71, mean_resizing=False)
    assert table is model.get_input_embeddings()
    output = model(IDS + 47, labels=IDS + 47)
    output.loss.backward()
    return model.config.vocab_size, model.num_parameters(), output.loss, gradients(model), dict(model.state_dict())


def check_transformers(options):
    require_right(resized, llama, options)
    require_right(resized, lambda: llama(tie_word_embeddings=True), options, compiled="tp" in options)

    def with_adapters():
        return peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear"))

    require_right(lambda model: model.get_nb_trainable_parameters(), with_adapters, options)


@in_settings("tp", "stage 3")
def test_resizing_and_counting(ranks, world, options):
    ranks(world, check_transformers, options)


class Unusual(nn.Module):
    """The branch on ``how`` is one that planning does not take."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x, how=None):
        if how == "weight data":
            self.up.weight.data = torch.renorm(self.up.weight.data, 2, 1, 0.3)
        if how == "weight data in place":
            self.down.weight.data.clamp_(-0.1, 0.1)
            self.down.bias.data.mul_(0.5)
        hidden = self.up(x)
        if how == "activation data":
            hidden.data = hidden.data.sign()
        if how == "buffer data":
            self.mean.data = 0.9 * self.mean.data + 0.1 * hidden.detach().mean(0)
        if how == "equal":
            hidden = hidden * (2 if torch.equal(hidden, hidden.abs()) else 3) * torch.allclose(hidden, hidden)
        if how == "complex":
            turned = torch.view_as_complex(hidden.view(3, 4, 2)) * torch.polar(torch.ones(4), torch.arange(4.0))
            hidden = torch.view_as_real(turned.conj().resolve_conj()).flatten(1) + turned.imag.sum()
        loss = self.down(hidden - self.mean).square().mean()
        if how == "parameters":
            loss = loss + sum(p.norm() for p in self.parameters())
        if how == "count":
            loss = loss / sum(p.numel() for p in self.parameters())
        return loss


def check_inside_forward(options, compiled):
    options = options | {"example_inputs": (X,)}
    for how in ("activation data", "buffer data", "equal", "complex", "parameters", "count"):
        require_right(lambda model, how=how: two_passes(model, how), Unusual, options, compiled, slow=True)
    for how in ("weight data", "weight data in place"):
        if "zero" not in options:
            require_right(lambda model, how=how: two_passes(model, how), Unusual, options, compiled, slow=True)
            continue
        with warnings.catch_warnings(action="ignore", category=autotp.SlowPathWarning):
            require_told(lambda model, how=how: model(X, how), Unusual, options, UsageError, "writes to", compiled)


def two_passes(model, how):
    losses = [model(X, how) for _ in range(2)]
    losses[1].backward()
    return losses, gradients(model), weights(model), model.mean


@in_settings("tp", "stage 3", slow=["stage 0"])
@pytest.mark.parametrize("compiled", [False, True])
def test_unusual_lines_inside_forward(ranks, world, options, compiled):
    ranks(world, check_inside_forward, options, compiled)


@dataclasses.dataclass(slots=True)
class Rows:
    x: object


class TakesAnObject(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, batch):
        x = batch["x"] if hasattr(batch, "keys") else batch.x
        return self.body(torch.as_tensor(x))


def check_batches_in_objects():
    model = parallel(TakesAnObject, {"tp": 2, "example_inputs": ({"x": X},)})
    for box in (Rows, collections.UserDict, types.SimpleNamespace, dict):
        for convert in (torch.clone, numpy.asarray):
            torch.testing.assert_close(model(box(x=convert(X))), seeded(TakesAnObject)(box(x=X)))
            with pytest.raises(UsageError, match="different batches"):
                model(box(x=convert(X + dist.get_rank())))


def test_batches_in_objects_are_compared(ranks):
    ranks(2, check_batches_in_objects)


def check_skipped_steps(options):
    model = seeded(mlp) if options is None else parallel(mlp, options)
    before = weights(model)
    optimizer = autotp.AdamW(model.parameters(), max_grad_norm=1.0)

    def bad_steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            (model(X) * 0).sum().abs().sqrt().backward()
            optimizer.step()

    with pytest.warns(autotp.SkippedStepWarning):
        bad_steps(5)
        assert options is None or autotp.step_status(model).skipped_steps == 5
        with pytest.raises(autotp.NonFiniteError):
            bad_steps(11)
    torch.testing.assert_close(weights(model), before)


@pytest.mark.parametrize("options", [None, {"tp": 2}, {"zero": 3}], ids=["plain", "tp", "stage 3"])
def test_float32_steps_that_are_skipped_are_announced_and_counted(ranks, options):
    ranks(2, check_skipped_steps, options)
