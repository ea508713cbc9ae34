"""Run what a script does to a model on one process and on a parallel model, and compare."""

import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import autotp

X = torch.linspace(-1, 1, 12).view(3, 4)
IDS = torch.arange(24).view(2, 12)
STAGE_3 = autotp.Zero(stage=3, param_persistence_threshold=0)
SETTINGS = {
    "tp": (2, {"tp": 2}),
    "stage 3": (2, {"zero": STAGE_3}),
    "cp": (2, {"cp": 2, "zero": STAGE_3}),
    "both": (4, {"tp": 2, "zero": STAGE_3}),
    "stage 0": (2, {}),
    "stage 1": (3, {"zero": 1}),
    "ep": (2, {"ep": 2, "zero": STAGE_3}),
    "offload": (2, {"zero": STAGE_3, "offload": "cpu"}),
}


def in_settings(*names, slow=()):
    cases = [pytest.param(*SETTINGS[name], id=name) for name in names]
    cases += [pytest.param(*SETTINGS[name], id=name, marks=pytest.mark.slow) for name in slow]
    return pytest.mark.parametrize(("world", "options"), cases)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def llama(**changes):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes | changes, num_attention_heads=4, initializer_range=0.1, pad_token_id=0)
    return transformers.LlamaForCausalLM(config)


def seeded(make):
    torch.manual_seed(0)
    return make()


def step(model, optimizer):
    optimizer.zero_grad()
    loss = model(X).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def weights(model):
    return [autotp.get_full_param(parameter) for parameter in model.parameters()]


def gradients(model):
    return [autotp.get_full_grad(parameter) for parameter in model.parameters()]


def parallel(make, options, compiled=False):
    return (autotp.compile if compiled else autotp.shard)(seeded(make), inductor=False, **options)


def require_right(action, make, options, compiled=False, slow=False):
    """``action(model)`` gives one process's numbers, and no warning but, if it is ``slow``, that of a slow path."""
    expected = action(seeded(make))
    model = parallel(make, options, compiled)
    with warnings.catch_warnings():
        if slow:
            warnings.simplefilter("ignore", autotp.SlowPathWarning)
        torch.testing.assert_close(action(model), expected, rtol=1e-4, atol=1e-5)


def require_told(action, make, options, kind, match, compiled=False):
    """``action(model)`` warns or raises with ``kind``, in words that name a line of the tests."""
    model = parallel(make, options, compiled)
    with (pytest.warns if issubclass(kind, Warning) else pytest.raises)(kind, match=match) as caught:
        action(model)
    message = str(caught[0].message if issubclass(kind, Warning) else caught.value)
    assert "tests/" in message, message
    dist.barrier()
