"""Flags that stay on the device block an update there, and reach the host later. Here a CPU is taken for the device."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from testbed import compare, models

import autotp
from autotp import NonFiniteError, Precision, SkippedStepWarning, UsageError
from autotp.core import batch_check

OPTIMIZERS = {
    "autotp's": lambda parameters: [autotp.AdamW(parameters)],
    "two of autotp's": lambda parameters: [autotp.Lion(parameters[:2]), autotp.AdamW(parameters[2:], max_grad_norm=1)],
    "torch's": lambda parameters: [torch.optim.AdamW(parameters)],
    "one of each": lambda parameters: [autotp.AdamW(parameters[:2]), torch.optim.AdamW(parameters[2:])],
}


def as_on_a_gpu():
    return mock.patch.object(batch_check, "is_on_host", lambda x: False)


def snapshot(model, optimizers):
    shards = list(map(autotp.get_local_param, model.parameters()))
    return copy.deepcopy([shards, [o.state_dict()["state"] for o in optimizers]])


def train(model, optimizers, x, poison=False):
    model.zero_grad()
    model(x).mean().backward()
    if poison:
        autotp.set_local_grad(model.down.weight, autotp.get_local_grad(model.down.weight).fill_(torch.inf))
    for optimizer in optimizers:
        optimizer.step()


def different_batches(options, folder):
    for make in OPTIMIZERS.values():
        model, x = autotp.shard(models.Mlp(), 2, **options), torch.randn(3, 16)
        optimizers = make(list(model.parameters()))
        step = functools.partial(train, model, optimizers)
        with as_on_a_gpu():
            step(x), step(x)
            before = snapshot(model, optimizers)
            with pytest.raises(UsageError, match="the ranks of a tp group got different batches"):
                step(x + (dist.get_rank() == 1))
                autotp.save(folder / "never", model)
            compare.assert_equal_shards(snapshot(model, optimizers), before)
            assert not (folder / "never").exists() and autotp.step_status(model).skipped_steps == 0


@pytest.mark.parametrize(
    ("world", "options"),
    [(2, {}), (2, {"dtype": torch.bfloat16}), (2, {"offload": "cpu"}), (4, {"zero": 3, "dtype": torch.bfloat16})],
)
def test_different_batches_change_nothing_on_any_rank_and_are_never_saved(ranks, tmp_path, world, options):
    ranks(world, different_batches, options, tmp_path)


def overflows(dtype):
    """The steps are those of a host that reads each flag at once."""
    precision = Precision(dtype, initial_scale=8, growth_interval=2, hysteresis=1, max_skipped_steps=3)
    start, x = models.Mlp(), torch.randn(3, 16)
    for make in OPTIMIZERS.values():
        results = []
        for is_late in (False, True):
            model = autotp.shard(copy.deepcopy(start), zero=2, dtype=precision)
            optimizers = make(list(model.parameters()))
            with mock.patch.object(batch_check, "is_on_host", return_value=not is_late):
                with pytest.warns(SkippedStepWarning) as caught:
                    for poison in (0, 0, 1, 0, 1, 1, 0, 1):
                        before = snapshot(model, optimizers)
                        train(model, optimizers, x, poison and dist.get_rank() == 1)
                        if poison:
                            compare.assert_equal_shards(snapshot(model, optimizers), before)
                    status = autotp.step_status(model)
                assert len(caught) == status.skipped_steps == 4 and status.last_step_skipped
                assert status.loss_scale == 1
                results.append(snapshot(model, optimizers))
                with pytest.warns(SkippedStepWarning), pytest.raises(NonFiniteError, match="3 steps in a row"):
                    for _ in range(4):
                        train(model, optimizers, x, dist.get_rank() == 0)
        compare.assert_equal_shards(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_overflow_that_is_read_later_gives_the_same_run(ranks, dtype):
    ranks(2, overflows, dtype)


def test_a_loss_that_starts_to_bypass_the_outputs_is_refused_in_float16():
    model, kept = autotp.shard(models.Mlp(), dtype=torch.float16), []
    model.up.register_forward_hook(lambda module, inputs, output: kept.append(output))
    for _ in range(3):
        (model(torch.ones(2, 16)).mean() + 1).backward()
    with pytest.raises(UsageError, match="what forward returns"):
        (model(torch.ones(2, 16)).mean() + kept[-1].mean()).backward()


class Squares(torch.autograd.Function):
    """A tensor's class does not see that it is passed to ``apply``."""

    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.square().sum().clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class Regularised(models.Mlp):
    def forward(self, x, decay=False):
        return super().forward(x).mean() + (Squares.apply(next(self.parameters())) if decay else 0)


def through_a_function(options):
    model, reference, x = autotp.shard(Regularised(), **options), Regularised(), torch.ones(2, 16)
    model.load_state_dict(reference.state_dict())
    for decay in (False, False, True, True):
        compare.assert_same_step(model, reference, (x, decay))


@pytest.mark.parametrize("options", [{"zero": 2}, {"zero": 3}, {"tp": 2}])
def test_a_parameter_that_forward_hands_to_an_autograd_function(ranks, options):
    ranks(2, through_a_function, options)
