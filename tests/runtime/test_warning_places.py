"""A warning names the user's layer and line, and says what to do."""

import inspect
import sysconfig
import warnings
from unittest import mock

import pytest
import torch
from testbed import compare, models
from torch import nn

import autotp
from autotp.core import places
from autotp.runtime.loss import chunks


@torch.library.custom_op("autotp_tests::mirror", mutates_args=())
def mirror(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


mirror.register_fake(lambda x: torch.empty_like(x))
mirror.register_autograd(lambda ctx, grad: mirror(grad))


def without_a_rule(x):
    return mirror(x)


def across_the_cut(x):
    return x.cumsum(-1)


def into_an_argument(x):
    return x * torch.sin(x.detach(), out=torch.empty(x.shape))


def through_a_mask(x):
    return x * x.detach()[torch.ones(x.shape, dtype=torch.bool)].mean()


def by_address(x):
    return x if x.detach().clone().data_ptr() else -x


def with_a_branch(x):
    return x.tanh() if x.sum() > 0 else x.sin()


class Block(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.mlp = models.Mlp(between)

    def forward(self, x):
        return x + self.mlp(x)


class Stack(nn.Module):
    def __init__(self, between=torch.relu, block=Block):
        super().__init__()
        self.blocks = nn.ModuleList([block(between) for _ in range(2)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def line_of(function, offset=1):
    """How a warning shows a line of a function in this file."""
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + offset} (`{lines[offset].strip()}`)"


def only_warning(model, batch):
    """The one warning of two steps."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            compare.step(model, batch)
    (message,) = [str(each.message) for each in caught if each.category is autotp.SlowPathWarning]
    return message


def warning_of_stack(between, compiled, block=Block, **options):
    prepare = autotp.compile if compiled else autotp.shard
    options |= {"inductor": False} if compiled else {}
    model = prepare(Stack(between, block), 2, plan=autotp.plan(Stack(), 2), **options)
    return only_warning(model, (torch.randn(3, 16),))


@pytest.mark.parametrize(
    ("between", "compiled", "remedy"),
    [
        (without_a_rule, True, "Give it one with autotp.register_rule"),
        (without_a_rule, False, "Give it one with autotp.register_rule"),
        (into_an_argument, False, "returns a new tensor"),
        (through_a_mask, False, "masked_fill"),
        (by_address, False, "torch.library.custom_op"),
    ],
)
def test_a_gather_names_its_layer_line_and_remedy(ranks, between, compiled, remedy):
    for message in ranks(2, warning_of_stack, between, compiled):
        assert f"in blocks.0.mlp at {line_of(between)}" in message and remedy in message


def first_warning_across_the_cut():
    with warnings.catch_warnings(action="error", category=autotp.SlowPathWarning):
        model = autotp.shard(Stack(across_the_cut), 2, plan=autotp.plan(Stack(), 2))
        with pytest.raises(autotp.SlowPathWarning) as caught:
            model(torch.randn(3, 16))
    return str(caught.value)


def test_an_op_that_has_a_rule_is_not_said_to_need_one(ranks):
    for message in ranks(2, first_warning_across_the_cut):
        assert f"in blocks.0.mlp at {line_of(across_the_cut)}" in message
        assert "replicated in the plan" in message and "register_rule" not in message


def test_a_graph_break_names_its_layer_line_and_remedy(ranks):
    for message in ranks(2, warning_of_stack, with_a_branch, True):
        assert "in blocks.0" in message and f"at {line_of(with_a_branch)}. Rewrite that line" in message


class ClampingBlock(Block):
    def forward(self, x):
        self.mlp.up.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.slow
def test_a_write_to_a_weight_names_its_line(ranks):
    for message in ranks(2, warning_of_stack, torch.relu, True, ClampingBlock):
        assert f"at {line_of(ClampingBlock.forward)}. Compute a new tensor" in message and "in blocks.0" in message


@pytest.mark.slow
def test_async_tp_names_the_first_layer_that_would_use_it(ranks):
    for message in ranks(2, warning_of_stack, torch.relu, True, async_tp=True):
        assert "sequence_parallel=True" in message and f"in blocks.0 at {line_of(Stack.forward, 2)}" in message


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks, self.head = nn.Embedding(107, 16), Stack(), nn.Linear(16, 107)

    def forward(self, ids):
        return self.head(self.blocks(self.table(ids)))


def call(model, ids):
    return model(ids)


def gathered_logits():
    model = autotp.compile(Predictor(), 2, inductor=False)
    with mock.patch.object(chunks, "CHUNK_BYTES", 1), pytest.warns(autotp.SlowPathWarning) as caught:
        call(model, torch.ones(2, 4, dtype=torch.long))
    return str(caught.pop(autotp.SlowPathWarning).message)


@pytest.mark.slow
def test_gathered_logits_name_the_call_of_the_model(ranks):
    for message in ranks(2, gathered_logits):
        assert "Pass lazy_logits=True" in message and f"in Predictor at {line_of(call)}" in message


def test_installed_models_count_as_model_code():
    assert places.is_model_code(f"{sysconfig.get_path('purelib')}/transformers/models/llama/modeling_llama.py")
    assert not any(map(places.is_model_code, [torch.__file__, autotp.__file__, inspect.__file__, "<string>"]))
