"""A forward with a key-value cache, as in ``generate``. Each rank runs it once, to its end, and keeps its own cache."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

import torch

from autotp.core.errors import UsageError
from autotp.core.ranks.agreement import gather_json
from autotp.runtime.context import Context

from .buffers import StageBuffers
from .links import Link
from .parts import put_together, take_apart
from .stage import StageRun
from .stages import Stages


class RelayRun(StageRun):
    """When a stage ends, its rank tells all others. So each can replay later stages as well as earlier ones."""

    def __init__(self, stages: Stages, context: Context, link: Link) -> None:
        super().__init__(stages, link.pp.rank, link.device, StageBuffers([]))
        self._context, self._link = context, link

    @property
    def records(self) -> bool:
        return True

    def forward(self, run: Callable[[], Any]) -> Any:
        self._begin_section()
        outputs = super().forward(run)
        self._end_section()
        return outputs

    def go_to(self, section: int) -> None:
        while self.section < section:
            self._end_section()
            self.section += 1
            self._begin_section()

    def _begin_section(self) -> None:
        if self.section != self.index:
            message = self._link.broadcast(self.section % self.stages.ranks)
            journal, described = message.header
            pairs = zip(described.items(), message.tensors, strict=True)
            self.take(journal, {key: put_together(local, how, self._context, None) for (key, how), local in pairs})

    def _end_section(self) -> None:
        if self.section == self.index:
            parts = {key: take_apart(value) for key, value in self.held().items()}
            described = {key: how for key, (_, how) in parts.items()}
            self._link.broadcast(self._link.pp.rank, [self.journal, described], [local for local, _ in parts.values()])
            self.index += self.stages.ranks


def _own_attention(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def require_plain_cache(cache: Any) -> None:
    classes = sys.modules["transformers.cache_utils"]
    cache, plain = _own_attention(cache), (classes.DynamicLayer, classes.DynamicSlidingWindowLayer)
    others = [layer for layer in getattr(cache, "layers", [cache]) if type(layer) not in plain]
    if others or getattr(cache, "offloading", False):
        raise UsageError(
            f"under pp, a cache needs the dynamic layers of attention, not a {type([*others, cache][0]).__name__}. "
            "Leave cache_implementation out, or pass use_cache=False"
        )


def level_cache(cache: Any, link: Link) -> None:
    """The model asks any layer for the length so far. So those of other stages grow too, by one number a token."""
    cache = _own_attention(cache)
    own = [(len(layer.keys), length) if (length := layer.get_seq_length()) else (0, 0) for layer in cache.layers]
    assert link.pp.host_group is not None
    longest: dict[int, tuple[int, int]] = {}
    for layers in map(json.loads, gather_json(own, link.pp.host_group)):
        longest |= {index: (x[0], x[1]) for index, x in enumerate(layers) if x[1] > longest.get(index, (0, 0))[1]}
    for index, (rows, length) in sorted(longest.items()):
        if missing := length - (own[index][1] if index < len(own) else 0):
            blank = torch.full((rows, 1, missing, 1), torch.nan, device=link.device)
            cache.update(blank, blank, index)
