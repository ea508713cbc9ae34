"""Small models for float8's tests, and torchao's float8 on one device as their reference."""

import copy
import dataclasses

import torch
import torch.nn.functional as F
from kernel_models import Gated
from testbed import compare
from torch import nn

import autotp

# What bfloat16's rounding of sums explains. A wrong scale or type changes float8's rounding, which is several percent.
BFLOAT16 = 0.012
ON_A_GPU = 0.05  # the sums of its kernels differ in their last bits, which tips some roundings to float8


def precision(recipe, dtype=torch.float32):
    return autotp.Precision(dtype, float8=recipe, float8_min_width=32)


def torchao_config(recipe, **changes):
    from torchao import float8

    return dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True, **changes)


def with_torchao(model, recipe, **changes):
    """A copy in which the layers that autotp would choose are torchao's."""
    from torchao import float8

    def is_chosen(layer, name):
        return name != "lm_head" and all(size >= 32 and size % 16 == 0 for size in layer.weight.shape)

    config = torchao_config(recipe, **changes)
    return float8.convert_to_float8_training(copy.deepcopy(model), module_filter_fn=is_chosen, config=config)


class Blocks(nn.Module):
    depth = None

    def __init__(self, count=2, hidden=96):
        super().__init__()
        self.blocks = nn.ModuleList(Gated(32, hidden) for _ in range(count))
        with torch.no_grad():
            for block in self.blocks:  # the largest values are in the last piece and the last shard alone
                block.up.weight[-1] *= 7
                block.down.weight[-1, -1] *= 9

    def forward(self, x):
        for block in self.blocks[: self.depth]:
            x = block(x)
        return x


def tokens(length=16, seed=0, dtype=torch.float32, device="cpu"):
    x = torch.randn(2, length, 32, generator=torch.Generator().manual_seed(seed))
    x[-1, length // 2] *= 5  # in one stripe alone
    return (x.to(device, dtype),)


class GroupedExperts(nn.Module):
    """Its rows come sorted by expert. With ``by_torchao``, each expert is a rowwise layer of torchao's."""

    by_torchao = False

    def __init__(self, experts=4, width=32, hidden=48):
        super().__init__()
        self.up = nn.Parameter(torch.randn(experts, hidden, width) / 6)
        self.down = nn.Parameter(torch.randn(experts, width, hidden) / 6)
        self.gain = nn.Parameter(torch.ones(width))

    def product(self, x, weights, ends):
        if not self.by_torchao:
            return torch._grouped_mm(x, weights.mT, ends)
        from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

        layer = Float8Linear(16, 16, config=torchao_config("rowwise"))
        pairs = zip(x.tensor_split(ends.tolist()), weights, strict=False)
        settings = layer.linear_mm_config, layer.config
        return torch.cat([matmul_with_hp_or_float8_args.apply(x, w.T, *settings) for x, w in pairs if len(x)])

    def forward(self, x, ends):
        return self.product(F.relu(self.product(x * self.gain, self.up, ends)), self.down, ends)


def assert_experts_equal_torchaos(tp, device="cpu", by_expert=False, inductor=False):
    plain = GroupedExperts().to(device, torch.bfloat16)
    reference = copy.deepcopy(plain)
    reference.by_torchao = True
    x = torch.randn(37, 32).to(device, torch.bfloat16)
    batches = [(x, torch.tensor(ends, dtype=torch.int32, device=device)) for ends in ([5, 5, 21, 37], [0, 33, 36, 37])]
    plan = autotp.plan(plain, tp, example_inputs=batches[0])
    if by_expert:
        plan["up"] = plan["down"] = "expert"
    options = {"dtype": precision("tensorwise", torch.bfloat16), "plan": plan, "inductor": inductor}
    model = compare.compiled_copy(plain, tp, **options)
    tolerance = BFLOAT16 if device == "cpu" else ON_A_GPU
    for batch in batches:
        compare.step(model, batch), compare.step(reference, batch)
        compare.assert_same_gradients(model, reference, tolerance)
        compare.assert_close(model(*batch), reference(*batch), "output", tolerance)
    assert compare.parameter_share(model, plain) < 1.1 / tp
