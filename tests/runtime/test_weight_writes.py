"""A write to a weight inside forward gives one device's result, or is refused with its cause."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from marks import slow
from scripts import STAGE_3, gradients, llama, seeded, weights
from testbed import compare
from torch import nn

import autotp

IDS = torch.arange(32).view(4, 8)
OFFLOADED = autotp.Offload("cpu", parameters="cpu")


def without_grad(write):
    def run(layer, x):
        with torch.no_grad():
            write(layer, x)

    return run


def assign(layer, x):
    layer.weight.data = layer.weight.data.clamp(-0.1, 0.1)


def assign_to_an_alias(layer, x):
    layer.weight.detach().data = torch.zeros(layer.weight.shape)


def zero_small(layer, x):
    layer.weight.data[layer.weight.abs() < 0.1] = 0


def walk(write):
    return lambda layer, x: [write(parameter) for parameter in layer.parameters()]


# These touch each element by itself, and so must be right wherever forward computes with the weight's own memory.
ELEMENTWISE = {
    "data": lambda layer, x: layer.weight.data.clamp_(-0.1, 0.1),
    "data of a view": lambda layer, x: layer.weight.T.data.mul_(0.9),
    "assignment": assign,
    "detach": lambda layer, x: layer.weight.detach().mul_(0.9),
    "no_grad": without_grad(lambda layer, x: layer.weight.mul_(0.9)),
    "data of a detached weight": lambda layer, x: layer.weight.detach().data.mul_(0.9),
    "view of data": lambda layer, x: layer.weight.data.T.mul_(0.9),
    "bias": lambda layer, x: layer.bias.data.add_(0.1),
    "parameters": walk(lambda parameter: parameter.data.mul_(0.9)),
    "view of parameters": walk(lambda parameter: parameter.data[None].mul_(0.9)),
    "alias": assign_to_an_alias,
}
OTHERS = {
    "row": lambda layer, x: layer.weight.data[0].zero_(),
    "data of a row": lambda layer, x: layer.weight[0].data.zero_(),
    "mask": zero_small,
    "out": lambda layer, x: torch.clamp(layer.weight.data, -0.1, 0.1, out=layer.weight.data),
    "norm": lambda layer, x: layer.weight.data.div_(layer.weight.data.norm()),
    "list": lambda layer, x: torch._foreach_mul_([layer.bias.data, layer.weight.data], 0.9),
    "from the batch": lambda layer, x: layer.weight.data.add_(x.detach().mean()),
}
WRITES = ELEMENTWISE | OTHERS


class Block(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.up, self.down, self.write = nn.Linear(8, 8), nn.Linear(8, 8), write

    def forward(self, x):
        if self.write:
            self.write(self.up, x)
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, write=None, **table):
        super().__init__()
        self.table, self.blocks = nn.Embedding(32, 8, **table), nn.ModuleList([Block(write)])

    def forward(self, ids):
        return self.blocks[0](self.table(ids)).square().mean()


def train(model, ids, forwards=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        sum(model(ids) for _ in range(forwards)).backward()
        optimizer.step()
    return gradients(model), weights(model)


def outcome(reference, options, compiled, forwards=1):
    """Whether the result is right. Otherwise it must have been refused."""
    options = options | {"example_inputs": (IDS,)}
    if options.pop("split", False):
        options["plan"] = autotp.plan(Net(), options["tp"], example_inputs=(IDS,))
        assert options["plan"]["blocks.0.up.weight"].style != "replicated"
    model = (autotp.compile if compiled else autotp.shard)(copy.deepcopy(reference), inductor=False, **options)
    where = autotp.topology(model)
    try:
        with warnings.catch_warnings(action="ignore", category=autotp.SlowPathWarning):
            ours = train(model, IDS.chunk(where.dp)[where.dp_rank], forwards)
    except autotp.UsageError as error:
        assert "forward writes" in str(error) and ("out of forward" in str(error) or "replicated" in str(error)), error
        return "refused"
    torch.testing.assert_close(ours, train(reference, IDS, forwards), rtol=1e-4, atol=1e-5)
    return "right"


SETTINGS = {  # the ranks, the options, and the writes that must not be refused
    "split": (2, {"tp": 2, "split": True}, ELEMENTWISE),
    "planned": (2, {"tp": 2}, WRITES.keys() - {"list"}),
    "stage 0": (2, {}, WRITES.keys() - {"from the batch"}),
    "stage 1": (2, {"zero": 1}, ()),
    "stage 3": (2, {"zero": STAGE_3}, ()),
    "split at stage 3": (4, {"tp": 2, "split": True, "zero": STAGE_3}, ()),
    "split at stage 0": (4, {"tp": 2, "split": True}, ELEMENTWISE),
    "split and offloaded": (2, {"tp": 2, "split": True, "zero": STAGE_3, "offload": OFFLOADED}, ()),
    "cp": (2, {"cp": 2}, WRITES),
}


def check_writes(setting, compiled, names):
    _, options, must_be_right = SETTINGS[setting]
    for name in names:
        try:
            found = outcome(seeded(lambda name=name: Net(WRITES[name])), options, compiled)
        except Exception as error:
            raise AssertionError(name) from error
        assert found == "right" or name not in must_be_right, name


@pytest.mark.parametrize(
    "setting",
    ["split", "planned", "stage 0", "stage 3", "split at stage 3", *map(slow, list(SETTINGS)[6:]), slow("stage 1")],
)
def test_uncompiled(ranks, setting):
    ranks(SETTINGS[setting][0], check_writes, setting, False, list(WRITES))


@pytest.mark.parametrize("setting", ["split", "stage 3"])
def test_compiled(ranks, setting):
    ranks(2, check_writes, setting, True, ["data", "data of a view", "no_grad"])


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_all_compiled(ranks, setting):
    ranks(SETTINGS[setting][0], check_writes, setting, True, list(WRITES))


def two_forwards(setting, compiled):
    """A write through ``.data`` does not trouble the backward of an earlier forward."""
    assert outcome(seeded(lambda: Net(WRITES["data"])), SETTINGS[setting][1], compiled, forwards=2) == "right"


@pytest.mark.parametrize("setting", ["split", "stage 0"])
@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_two_forwards_before_a_backward(ranks, setting, compiled):
    ranks(2, two_forwards, setting, compiled)


def clamp(layer, *_):
    layer.weight.data.clamp_(-0.02, 0.02)


def language_models(is_written, when, **options):
    reference = seeded(lambda: llama(num_hidden_layers=1))
    model = autotp.compile(copy.deepcopy(reference), **{"tp": 2, "inductor": False} | options)
    for name, layer in (*model.named_modules(), *reference.named_modules()):
        if isinstance(layer, (nn.Linear, nn.Embedding)) and is_written(name):
            (layer.register_forward_pre_hook if when == "before" else layer.register_forward_hook)(clamp)
    warnings.simplefilter("ignore", autotp.SlowPathWarning)
    return model, reference


def clamps_every_layer(when, **options):
    """Weights that are split by columns, by rows and by the vocabulary."""
    found = []
    for model in language_models(lambda name: when == "before" or name != "lm_head", when, **options):
        loss = model(IDS, labels=IDS).loss
        loss.backward()
        found.append((loss, gradients(model), weights(model)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("when", "options"), [("before", {}), slow("after", {}), slow("before", {"sequence_parallel": True})]
)
def test_clamping_a_language_model(ranks, when, options):
    ranks(2, clamps_every_layer, when, **options)


def clamps_the_head(when, message, **options):
    if options.pop("is_whole", False):
        options["plan"] = autotp.plan(llama(num_hidden_layers=1), 2)
        options["plan"]["lm_head.weight"] = "replicated"
    model, _ = language_models(lambda name: name == "lm_head", when, **options)
    with pytest.raises(autotp.UsageError, match=message):
        model(IDS, labels=IDS)


def test_a_write_to_a_split_compute_copy_is_refused(ranks):
    ranks(2, clamps_the_head, "before", "forward writes to lm_head.weight, .* is a copy", dtype=torch.bfloat16)


@pytest.mark.parametrize("options", [{}, {"tp": 1}, slow({"is_whole": True})])
def test_a_write_behind_postponed_logits_is_refused(ranks, options):
    ranks(2, clamps_the_head, "after", "not computed before the head's weight", **options)


def renormalises(setting, compiled):
    return outcome(seeded(lambda: Net(max_norm=1.0)), SETTINGS[setting][1], compiled)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("planned", "right"), ("stage 0", "refused"), ("stage 3", "refused"), slow("cp", "right")],
)
@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_max_norm(ranks, setting, expected, compiled):
    assert ranks(2, renormalises, setting, compiled) == [expected] * 2


def writes_on_one_rank():
    model = autotp.shard(seeded(lambda: Net(WRITES["data"] if dist.get_rank() else None)))
    with pytest.raises(autotp.UsageError, match=r"replicas now differ.*blocks\.0\.up\.weight"):
        model(IDS).backward()


def test_a_write_on_one_dp_rank_is_refused_on_all(ranks):
    ranks(2, writes_on_one_rank)


def writes_to_experts():
    reference, batch = compare.build("mixtral")
    model = autotp.shard(reference, ep=2)
    experts = model.model.layers[0].mlp.experts
    stock = type(experts).forward

    def forward(self, *args):
        self.down_proj.data.mul_(0.9)
        return stock(self, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(autotp.UsageError, match=r"down_proj.*under ep"):
        patch.setattr(type(experts), "forward", forward)
        model(**batch)


def test_a_write_to_experts_is_refused(ranks):
    ranks(2, writes_to_experts)
