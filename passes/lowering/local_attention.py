"""Run FlexAttention on one rank's heads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..call import Arguments
from ..rules.attention_rules import FLEX
from ..spans import Spans
from .site import Site, lowering

_HEAD_IN_SCORE_MOD = 2  # score_mod(score, batch, head, query, key)
_HEAD_IN_MASK_MOD = 1  # mask_mod(batch, head, query, key)


@lowering(*FLEX)
def _flex(site: Site, args: Arguments) -> Any:
    """The kernel counts this rank's heads from zero, and the user's functions expect the model's numbers."""
    heads = site.piece(site.call["query"].shape[1])
    *blocks, mask_mod = args["block_mask"]
    # The kernel finds a head's blocks as in a contiguous tensor.
    blocks = [x.contiguous() if isinstance(x, Tensor) else x for x in blocks]
    score_mods = [name for name in ("score_mod", "score_mod_backward") if name in args]
    changes = {name: _renumbering(args[name], _HEAD_IN_SCORE_MOD, heads) for name in score_mods}
    return site.run(args, block_mask=[*blocks, _renumbering(mask_mod, _HEAD_IN_MASK_MOD, heads)], **changes)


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
