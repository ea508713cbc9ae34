"""Short programs of what scripts do between steps. They give one process's results, with and without ``whole``."""

import contextlib
import copy
import functools
import io
import random
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from scripts import X, gradients, in_settings, llama, mlp, parallel, require_right, seeded, step, weights
from torch import nn

import autotp
from autotp.core.layout import Layout
from autotp.serving import reads


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 6, 6) / 3)

    def forward(self, rows, chosen, factors):
        return (torch.einsum("tk,tcko->tco", rows, self.weight[chosen]) * factors[..., None]).sum(1)


class Net(nn.Module):
    """Uneven sizes, a tied table, a weight that is not split, experts, and a scalar that forward does not use."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(67, 6)
        self.norm = nn.LayerNorm(6)
        self.up, self.down = nn.Linear(6, 11), nn.Linear(11, 6)
        self.experts = Experts()
        self.head = nn.Linear(6, 67, bias=False)
        self.head.weight = self.table.weight
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, ids):
        hidden = self.table(ids)
        chosen = ids.reshape(-1, 1) // 6 % 3
        hidden = hidden + self.experts(hidden.flatten(0, 1), chosen, torch.ones(chosen.shape)).view_as(hidden)
        return self.head(hidden + self.down(self.up(self.norm(hidden)).tanh()))

    def penalty(self):
        return self.up.weight.norm(dim=1).sum() + sum(p.abs().mean() for p in self.parameters())


IDS = torch.arange(10).view(2, 5) * 6
MATRICES = ("table.weight", "up.weight", "down.weight", "experts.weight")


def numbers(*shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel()).view(shape)


def set_rows(p, o):
    p[1] = 0.25
    p[-2:] = p[:2].mean(0)
    p.data[[0, 2], 1, ...] = numbers(2, *p.shape[2:])


def swap_data(p, o):
    old = p.data
    p.data = numbers(*p.shape)
    total = p.sum()
    p.data = old
    return total


def set_grad(p, o):
    p.grad = p.grad / p.grad.norm()


def through_a_view(p, o):
    flat = p.detach().view(-1)
    p.mul_(0.9)
    flat[::3].neg_()
    return flat[4]


def noisy_copy(p, o):
    copy = p.detach().clone()
    copy[1] = copy[0]
    return copy.add_(torch.randn(p.shape)).norm()


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


# Each takes a weight and its optimizer, and runs without gradients. These only read, so one rank may do them alone.
READS = {
    "shape": lambda p, o: [torch.tensor(x.shape) for x in (p, p.grad, p.data, o.state[p]["momentum_buffer"])],
    "norm": lambda p, o: p.norm(),
    "row norms": lambda p, o: p.norm(dim=1),
    "statistics": lambda p, o: [p.mean(), p.std(), p.max(), p.abs().sum(), p.isfinite().all(), (p > 0).sum()],
    "grad norm": lambda p, o: p.grad.detach().float().pow(2).sum().sqrt().item(),
    "all norms": lambda p, o: [x.grad.pow(2).sum() for x in o.param_groups[0]["params"] if x.grad is not None],
    "largest gradient": lambda p, o: torch.linalg.vector_norm(p.grad.data, float("inf")),
    "foreach norm": lambda p, o: torch._foreach_norm([p.grad, p]),
    "ratio": lambda p, o: (p.grad / (p.abs() + p.grad.norm())).abs_().amin(),
    "index": lambda p, o: [p[2].clone(), p.flatten(1).T[1, 2].item(), p.data[p > 0.1]],
    "product": lambda p, o: p @ p.mT,
    "list": lambda p, o: p.detach().cpu().numpy().tolist(),
    "new tensor": lambda p, o: [torch.as_tensor(p).double().sum(), p.new_ones(2), torch.zeros(p.shape).copy_(p)],
    "singular values": lambda p, o: torch.linalg.svdvals(p),
    "snapshot": lambda p, o: [p.detach().clone(), copy.deepcopy(o.state[p])["momentum_buffer"]],
    "noisy copy": noisy_copy,
    "file": lambda p, o: saved([p, o.state_dict()["state"]]),
    "state norm": lambda p, o: o.state[p]["momentum_buffer"].norm(),
}
ACTIONS = READS | {
    "decay": lambda p, o: p.data.mul_(0.9).sum(),
    "clamp": lambda p, o: p.clamp_(-0.3, 0.3).mean(),
    "sign step": lambda p, o: p.sub_(p.grad.sign(), alpha=0.01).numel(),
    "max norm": lambda p, o: p.copy_(torch.renorm(p, 2, 0, 0.5)).norm(),
    "normalise rows": lambda p, o: p.div_(p.norm(dim=1, keepdim=True) + 1).norm(),
    "mask": lambda p, o: p.mul_(numbers(*p.shape) > 0).norm(),
    "prune": lambda p, o: p.masked_fill_(p.abs() < p.abs().median(), 0).norm(),
    "rows": set_rows,
    "swap data": swap_data,
    "view": through_a_view,
    "kaiming": lambda p, o: nn.init.kaiming_uniform_(p).norm(),
    "xavier": lambda p, o: nn.init.xavier_normal_(p).norm(),
    "truncated": lambda p, o: nn.init.trunc_normal_(p, std=0.3).norm(),
    "orthogonal": lambda p, o: nn.init.orthogonal_(p).norm(),
    "noise": lambda p, o: p.add_(torch.randn_like(p), alpha=0.01).norm(),
    "set grad": set_grad,
    "zero grad rows": lambda p, o: p.grad[:2].zero_().sum(),
    "new state": lambda p, o: o.state[p].update(momentum_buffer=torch.zeros_like(p) + 0.1),
    "reset state row": lambda p, o: o.state[p]["momentum_buffer"][0].fill_(0.1).sum(),
}


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.square().sum()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


# Each takes the model and its logits, and adds to the loss.
TERMS = {
    "norms": lambda m, y: sum(p.norm() for p in m.parameters()),
    "squares": lambda m, y: sum((p**2).sum() for p in m.parameters()) * y.detach().mean(),
    "anchor": lambda m, y: (m.up.weight - numbers(11, 6)).square().mean(),
    "orthogonality": lambda m, y: (m.down.weight @ m.down.weight.T - torch.eye(6)).norm(),
    "second head": lambda m, y: F.linear(y[..., :6], m.head.weight).square().mean() * 0.01,
    "temperature": lambda m, y: (y / m.temperature).logsumexp(-1).mean(),
    "row": lambda m, y: (m.table.weight[5] * y[0, 0, :6]).sum(),
    "method": lambda m, y: m.penalty(),
    "function": lambda m, y: Squares.apply(m.up.weight),
}
PROGRAMS = st.lists(st.tuples(st.sampled_from([*ACTIONS, *TERMS]), st.sampled_from(MATRICES)), min_size=1, max_size=3)


def run(model, program, scope, batches, reads=True):
    """``batches`` are those of all dp ranks for one process, and this rank's own for a parallel model."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    results, grads = [], []
    for number, (name, matrix) in enumerate([(None, None), *program]):
        optimizer.zero_grad()
        for ids in batches:
            logits = model(ids)
            loss = logits.square().mean()
            if name in TERMS:
                with scope(model):
                    loss = loss + 0.1 * TERMS[name](model, logits)
            (loss / len(batches)).backward()
        optimizer.step()
        torch.manual_seed(number)
        if name in ACTIONS and (reads or name not in READS):
            with scope(model), torch.no_grad():
                results.append(ACTIONS[name](model.get_parameter(matrix), optimizer))
        grads.append(gradients(model))
    return grads, weights(model), model(IDS).detach(), results


@functools.cache
def plan_for(tp):
    return autotp.plan(Net(), tp, example_inputs=(IDS,))


def check_program(program, options, how):
    model = parallel(Net, options | {"example_inputs": (IDS,), "plan": plan_for(options.get("tp", 1))})
    place = autotp.topology(model)
    batches = [IDS + rank for rank in range(place.dp)]
    reads = how != "alone" or dist.get_rank() == len(program) % 2
    expected = run(seeded(Net), program, contextlib.nullcontext, batches, reads)
    scope = autotp.whole if how == "whole" else contextlib.nullcontext
    got = run(model, program, scope, [batches[place.dp_rank]], reads)
    torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-5, msg=lambda text: f"{how} {program}: {text}")


def check_each(options):
    names = random.Random(0)
    for name in [*ACTIONS, *TERMS]:
        program = [(name, names.choice(MATRICES))]
        for how in ("whole", "all", "alone")[: 3 if name in READS else 2]:
            check_program(program, options, how)


@in_settings("stage 3", slow=("tp", "ep", "offload", "both", "stage 0", "stage 1"))
def test_each_action(ranks, world, options):
    ranks(world, check_each, options)


@in_settings("tp", "stage 3", "ep", "offload", slow=["both"])
@seed(0)
@settings(max_examples=12, deadline=None)
@given(program=PROGRAMS, how=st.sampled_from(["all", "alone", "whole"]))
def test_programs(ranks, world, options, program, how):
    ranks(world, check_program, program, options, how)


def check_what_is_gathered(options, scope):
    model = parallel(Net, options | {"example_inputs": (IDS,)})
    gathered = []

    def noting(stock, name_of):
        return lambda first, *args: (gathered.append(name_of(first)), stock(first, *args))[1]

    with pytest.MonkeyPatch.context() as patch, scope(model):
        patch.setattr(Layout, "whole_from", noting(Layout.whole_from, lambda layout: layout.name))
        patch.setattr(reads, "fetch", noting(reads.fetch, lambda memory: memory.layout.name))
        matrices = [model.get_parameter(name) for name in MATRICES[:3]]
        assert [p.shape for p in matrices] == [(67, 6), (11, 6), (6, 11)]
        assert sum(p.numel() for p in model.parameters()) == sum(p.numel() for p in Net().parameters())
        sum(p.norm() + p.square().sum() for p in matrices).backward()
        with torch.no_grad():
            assert all(p.grad.norm() > 0 and p.grad.abs().max() > 0 for p in matrices)
            averages = [p.detach().clone() for p in matrices]
            model.table.weight[3] = 1.0
            torch._foreach_lerp_(averages, matrices, 0.1)
        assert gathered == []
        (model.up.weight @ torch.ones(6)).sum()
        assert gathered == ["up.weight"]
    assert averages[0].shape == (67, 6) and averages[0].memory.local.numel() < 67 * 6


@in_settings("tp", "stage 3")
@pytest.mark.parametrize("scope", [autotp.whole, contextlib.nullcontext])
def test_counts_norms_averages_and_row_writes_gather_nothing(ranks, world, options, scope):
    ranks(world, check_what_is_gathered, options, scope)


def check_seeds_that_differ(options):
    model = parallel(Net, options | {"example_inputs": (IDS,)})
    torch.manual_seed(dist.get_rank())
    with torch.no_grad():
        for p in model.parameters():
            p.normal_()
            p.add_(torch.rand(p.shape))
        model.norm.weight[:2].uniform_()
    torch.manual_seed(0)
    expected = [torch.empty(p.shape).normal_().add_(torch.rand(p.shape)) for p in weights(model)]
    expected[2][:2].uniform_()
    torch.testing.assert_close(weights(model)[1:], expected[1:])


@in_settings("tp", "stage 0")
def test_ranks_with_different_seeds_write_the_first_one_s_draw(ranks, world, options):
    ranks(world, check_seeds_that_differ, options)


def reinitialise(module):
    if isinstance(module, nn.Linear):
        module.reset_parameters()


def own_code(model):
    seen = []
    model.register_forward_hook(lambda module, *_: seen.append(module[0].weight.norm(dim=0).detach()))
    model.register_forward_pre_hook(lambda module, _: seen.append(len(module[0].weight)))
    torch.manual_seed(1)
    model.apply(reinitialise)
    return model(X), seen


def through_state_dict(model):
    for value in model.state_dict().values():
        value.mul_(0.5)
    return model(X), saved(model.state_dict())


def with_an_average_from_before(model):
    averages = [p.detach().clone() for p in seeded(mlp).parameters()]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        step(model, optimizer)
        with torch.no_grad():
            for average, p in zip(averages, model.parameters(), strict=True):
                average -= 0.5 * (average - p)
    return averages


class Counter:
    @staticmethod
    def count(model):
        return sum(p.numel() for p in model.parameters())


def frozen_and_converted(model):
    model[0].requires_grad_(False)
    step(model, torch.optim.SGD(model.parameters(), 0.1))
    frozen = model[0].weight.grad is None
    model.requires_grad_(True).double()
    model(X.double()).sum().backward()
    return frozen, Counter.count(model), [p.dtype == torch.float64 for p in model.parameters()], gradients(model)


def swapped_for_evaluation(model):
    step(model, torch.optim.SGD(model.parameters(), 0.1))
    model(X)
    kept = [p.data for p in model.parameters()]
    for p in model.parameters():
        p.data = p.data * 2
    doubled = model(X).detach()
    for p, data in zip(model.parameters(), kept, strict=True):
        p.data = data
    return doubled, model(X)


def held_data(model):
    held = [p.data for p in model.parameters()]
    model(X)
    for data in held:
        data.mul_(2)
    return model(X)


def elementwise(model):
    averages = [copy.deepcopy(p.data) for p in model.parameters()]
    for _ in range(2):
        model.zero_grad()
        model(X).square().mean().backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        with torch.no_grad():
            for p, average in zip(model.parameters(), averages, strict=True):
                p -= 0.1 * torch.where(p.grad > 0, p.grad, p.grad / 2).to(p)
                average.lerp_(p, 0.5)
    with torch.no_grad():
        torch._foreach_copy_(list(model.parameters()), averages)
    return model(X)


def penalty_while_accumulating(model):
    for last in (False, True):
        is_held = not last and hasattr(model, "_autotp")
        with autotp.no_sync(model) if is_held else contextlib.nullcontext():
            model(X).square().mean().backward()
            model[0].weight.norm().backward()
    return gradients(model)


def in_inference_mode(model):
    with torch.inference_mode():
        return model[0].weight.reshape(-1)[3:9].std(), model[2].weight.norm()


def check_scripts(options):
    for action in (own_code, through_state_dict, swapped_for_evaluation, held_data, elementwise):
        require_right(action, mlp, options)
    for action in (penalty_while_accumulating, in_inference_mode, with_an_average_from_before, frozen_and_converted):
        require_right(action, mlp, options)


@in_settings("tp", "stage 3", "stage 1")
def test_scripts(ranks, world, options):
    ranks(world, check_scripts, options)


def with_outputs_that_are_read_late(model):
    logits = model(IDS).logits
    with autotp.whole(model):
        loss = (logits @ model.lm_head.weight).square().mean() + (logits[..., :32] * model.model.norm.weight).mean()
        loss = loss + (logits * model.lm_head.weight[:, 0]).logsumexp(-1).mean()
    loss.backward()
    return loss, gradients(model)


def check_late_outputs(options):
    require_right(with_outputs_that_are_read_late, llama, options, compiled=True, slow=True)
    require_right(lambda model: model(IDS).logits @ model.lm_head.weight, llama, options, compiled=True, slow=True)


@in_settings("tp", "stage 3")
def test_a_weight_sees_a_call_that_begins_with_an_output(ranks, world, options):
    ranks(world, check_late_outputs, options | {"lazy_logits": True})


def check_once_a_line():
    model = parallel(lambda: nn.Sequential(nn.Linear(4, 2**18), nn.Linear(2**18, 4)), {"tp": 2})
    expected = seeded(lambda: nn.Linear(4, 2**18)).weight.norm(dim=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            torch.testing.assert_close(model[0].weight.norm(dim=0), expected)
            model[0].weight.norm(), model[0].bias.std(), saved(model.state_dict())
            with autotp.whole(model):
                model[0].weight.norm(dim=0)
    assert [each.category for each in caught] == [autotp.ShardWarning]
    assert "weight.norm(dim=0), expected" in str(caught[0].message) and "0.weight" in str(caught[0].message)


def test_a_line_that_gathers_a_large_tensor_warns_once(ranks):
    ranks(2, check_once_a_line)


def grown_if_too_small(model):
    if model.get_input_embeddings().weight.shape[0] < 60:
        model.resize_token_embeddings(60)
    return model.config.vocab_size, model.num_parameters()


@in_settings("tp", "stage 3")
def test_the_usual_check_of_the_vocabulary(ranks, world, options):
    ranks(world, require_right, grown_if_too_small, llama, options)
