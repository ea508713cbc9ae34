"""Small models from outside transformers."""

import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import nn


def parameter(*shape):
    return nn.Parameter(torch.randn(shape) / shape[0] ** 0.5)


class EinsumBlock(nn.Module):
    """Bare parameters with a heads dimension, and a fused gate and up whose columns alternate."""

    def __init__(self, width=24, heads=6):
        super().__init__()
        self.qkv, self.out = parameter(width, 3, heads, 4), parameter(heads, 4, width)
        self.gate_up, self.down = parameter(width, 2 * 40), parameter(40, width)
        self.slopes = nn.Parameter(torch.rand(heads))

    def forward(self, x):
        q, k, v = torch.einsum("bsd,dthe->tbhse", x, self.qkv)
        distance = torch.arange(x.shape[1], device=x.device).to(x.dtype)
        scores = torch.einsum("bhse,bhte->bhst", q, k) + self.slopes[:, None, None] * distance
        x = x + torch.einsum("bhse,hed->bsd", torch.einsum("bhst,bhte->bhse", scores.softmax(-1), v), self.out)
        both = x @ self.gate_up
        return x + (F.silu(both[..., ::2]) * both[..., 1::2]) @ self.down


class BmmBlock(nn.Module):
    """Heads folded into the batch, and a LayerNorm over all heads."""

    def __init__(self, width=24, heads=6):
        super().__init__()
        self.heads = heads
        self.q, self.kv, self.out = nn.Linear(width, width), nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.norm, self.q_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        rows, length, width = x.shape
        normed = self.norm(x)
        q, k, v = (
            part.reshape(rows, length, self.heads, -1).transpose(1, 2).reshape(rows * self.heads, length, -1)
            for part in (self.q_norm(self.q(normed)), *self.kv(normed).chunk(2, -1))
        )
        mixed = torch.bmm(torch.bmm(q, k.transpose(1, 2)).softmax(-1), v)
        return x + self.out(mixed.view(rows, self.heads, length, -1).transpose(1, 2).reshape(rows, length, width))


class LanguageModel(nn.Module):
    """Holds its blocks, a bare tied table and its loss itself."""

    def __init__(self, block, vocabulary=101, width=24, **loss_options):
        super().__init__()
        self.table, self.loss_options = parameter(vocabulary, width), loss_options
        self.blocks = nn.ModuleList(block(width) for _ in range(2))

    def forward(self, ids, labels=None):
        x = self.table[ids] * 4
        for block in self.blocks:
            x = block(x)
        logits = x @ self.table.T
        if labels is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **self.loss_options), logits


class Mlp(nn.Module):
    def __init__(self, between=F.gelu, width=16, hidden=50):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(width, hidden), nn.Linear(hidden, width), between

    def forward(self, x):
        return self.down(self.between(self.up(x)))


def make_tokenizer():
    vocabulary = {chr(code): code for code in range(128)} | {"<end>": 128}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


def tokens(rows=2, length=7, vocabulary=101):
    ids = torch.randint(vocabulary, (rows, length))
    labels = torch.randint(vocabulary, (rows, length))
    labels[0, :3] = torch.tensor([vocabulary - 1, 0, 5])
    return ids, labels


class Routed(nn.Module):
    """Calls the blocks that it is told to. Let them differ in size, so that their collectives cannot be mistaken."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x, route=(0, 1, 2), cut=None):
        for index in route:
            x = x.detach() if index == cut else x
            x = x + self.blocks[index](x)
        return x.square().mean()
