"""Small models around one GPU kernel each, and the check that they run split."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from testbed import compare
from torch import nn
from torch.nn.attention import flex_attention as flex

import autotp


def assert_split(reference, batch, how="compiled", gathers=0, share=0.75, tolerance=compare.TOLERANCE):
    """The numbers of one device, from pieces. In a rank's process, the warning of a gathered operand is an error."""
    model = copy.deepcopy(reference)
    options = {"example_inputs": batch, "inductor": how == "inductor"}
    (autotp.shard if how == "eager" else autotp.compile)(model, dist.get_world_size(), **options)
    compare.assert_same_step(model, reference, batch, tolerance)
    assert compare.parameter_share(model, reference) < share
    if gathers is not None:
        gathered = compare.measure(lambda: compare.step(model, batch)).gathered
        assert len(gathered) == gathers, gathered
    return model


class Attention(nn.Module):
    """``attend`` takes the module and (batch, tokens, heads, width) tensors, and gives one."""

    def __init__(self, attend, heads=4, key_heads=2, head_width=4, width=16):
        super().__init__()
        self.attend, self.head_width = attend, head_width
        self.q, self.v = nn.Linear(width, heads * head_width), nn.Linear(width, key_heads * head_width)
        self.k = nn.Linear(width, key_heads * head_width, bias=False)  # its gradient would be rounding alone
        self.out = nn.Linear(heads * head_width, width)
        self.learned = nn.Parameter(torch.rand(heads))
        self.register_buffer("slopes", torch.rand(heads))

    def forward(self, x, *rest):
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_width)) for layer in (self.q, self.k, self.v))
        return x + self.out(self.attend(self, q, k, v, *rest).flatten(-2))


def window_of_each_head(batch, head, query, key):
    return (query >= key) & (query - key <= 2 + head)


def causal(batch, head, query, key):
    return query >= key


def flexible(module, q, k, v, blocks):
    learned, slopes = module.learned, module.slopes

    def score_mod(score, batch, head, query, key):
        return score * learned[head] + slopes[head] * (key - query) / 8 + head * 0.1 * (key == 0)

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, aux = flex.flex_attention(q, k, v, score_mod, blocks, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))
    return (out * aux.lse[..., None].sigmoid().to(out.dtype)).transpose(1, 2)


def flex_case(heads, key_heads, mask_heads, tokens=8, head_width=4, device="cpu"):
    mask_mod = causal if mask_heads is None else window_of_each_head
    blocks = flex.create_block_mask(mask_mod, 2, mask_heads, tokens, tokens, device=device)
    model = Attention(flexible, heads, key_heads, head_width).to(device)
    return model, (torch.randn(2, tokens, 16, device=device), blocks)


def batch_norm_case(device="cpu"):
    layers = nn.Conv2d(3, 10, 3, bias=False), nn.BatchNorm2d(10), nn.SiLU(), nn.Conv2d(10, 3, 1)
    return nn.Sequential(*layers).to(device), (torch.randn(4, 3, 6, 6, device=device),)


def assert_batch_norm_is_split(how, device="cpu", gathers=2):
    """Buffers are whole, so the two running statistics are gathered."""
    reference, batch = batch_norm_case(device)
    model = assert_split(reference, batch, how, gathers)
    if gathers is not None:
        compare.step(reference, batch)  # as often as the model
    for actual, expected in zip(model.buffers(), reference.buffers(), strict=True):
        compare.assert_close(actual, expected)
    compare.assert_same_step(model.eval(), reference.eval(), batch)


class Gated(nn.Module):
    def __init__(self, width=32, hidden=96):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def float8_case(recipe, emulate, device="cpu", dtype=torch.float32):
    import dataclasses

    from torchao import float8

    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
    model = float8.convert_to_float8_training(Gated().to(device, dtype), config=config)
    with torch.no_grad():
        model.up.weight[-1] *= 7  # the largest values are on the last rank alone
    return model, (torch.randn(2, 16, 32, device=device, dtype=dtype),)
