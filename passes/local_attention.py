"""Run attention on one rank's heads, where the kernel needs more than its pieces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from .attention_rules import FLEX
from .call import Arguments
from .site import Site, lowering
from .spans import Spans

_BIAS_ALIGNMENT = 16  # elements between the rows of a bias


@lowering(*FLEX)
def _flex(site: Site, a: Arguments) -> Any:
    """The kernel counts this rank's heads from zero, and the user's functions expect the model's numbers."""
    heads = site.piece(site.call["query"].shape[1])
    *blocks, mask_mod = a["block_mask"]
    # The kernel finds a head's blocks as in a contiguous tensor.
    blocks = [x.contiguous() if isinstance(x, Tensor) else x for x in blocks]
    changes = {name: _renumbering(a[name], 2, heads) for name in ("score_mod", "score_mod_backward") if name in a}
    return site.run(a, block_mask=[*blocks, _renumbering(mask_mod, 1, heads)], **changes)


def _renumbering(function: fx.GraphModule, position: int, heads: Spans) -> Callable[..., Any]:
    """``function``, whose argument at ``position`` is a head, for a kernel that has only ``heads``."""
    if not function.graph.find_nodes(op="placeholder")[position].users:
        return function

    def renumbered(*args: Any) -> Any:
        local = args[position]
        (first, _), *later = heads
        head = local + first
        for start, _ in later:
            before = heads.position(start)
            head = torch.where(local >= before, local + (start - before), head)
        return function(*args[:position], head, *args[position + 1 :])

    return renumbered


@lowering("_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward")
def _efficient(site: Site, a: Arguments) -> Any:
    """torch aligned the rows of the whole bias. Heads that were joined from several places have lost that."""
    bias = a["attn_bias"]
    if bias is None or len(site.piece(site.call["query"].shape[1]).spans) == 1:
        return site.run(a)
    length = bias.shape[-1]
    return site.run(a, attn_bias=torch.constant_pad_nd(bias, (0, -length % _BIAS_ALIGNMENT))[..., :length])
