"""The ZeRO pass: what a graph may keep of its weights, and when weights are gathered and released.

A region's graph takes gathered weights as inputs. :func:`save_only_weights` makes those inputs the only form in which
a weight reaches the backward graph, so the two graphs' inputs say exactly when each weight is needed. A step is then
a sequence of *uses*, each the weights that one graph takes, and the other functions schedule over that sequence.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

Weight = TypeVar("Weight")


def save_only_weights(joint: fx.Graph, weights: Collection[fx.Node]) -> None:
    """Have backward redo whatever is computed from weights alone. A saved cast or copy could not be released."""
    derived = set(weights)
    for node in joint.nodes:
        tensors = [source for source in node.all_input_nodes if not isinstance(source.meta.get("val"), torch.SymInt)]
        repeatable = torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())
        if node.op == "call_function" and tensors and repeatable and derived.issuperset(tensors):
            derived.add(node)
            if not node.meta.get("is_scale"):
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def buckets(weights: Iterable[Weight], size: Callable[[Weight], int], limit: float) -> Iterator[list[Weight]]:
    """The weights in their order, in buckets of at most ``limit`` elements. A larger weight travels alone."""
    bucket: list[Weight] = []
    filled = 0
    for weight in weights:
        if bucket and filled + size(weight) > limit:
            yield bucket
            bucket = []
            filled = 0
        bucket.append(weight)
        filled += size(weight)
    if bucket:
        yield bucket


def lookahead(
    upcoming: Iterable[Sequence[Weight]],
    held: Collection[Weight],
    size: Callable[[Weight], int],
    prefetch: float | None,
    reuse_distance: float,
    room: float,
    busy: Collection[Weight] = (),
) -> list[Weight]:
    """The weights to hold for the uses to come, soonest first, in at most ``room`` elements besides the ``busy`` ones.

    Those within the next ``prefetch`` elements (by default, the next use) are wanted in any case. Those already
    ``held`` are kept if no more than ``reuse_distance`` other elements are used before they are needed again.
    """
    wanted: list[Weight] = []
    seen: set[Weight] = set()
    distance = 0  # the elements of the uses before this one
    for use in upcoming:
        if distance > max(prefetch or 0, reuse_distance):
            break
        reached = distance
        for weight in use:
            if weight in seen:
                continue
            seen.add(weight)
            reached += size(weight)
            is_prefetched = (distance == 0) if prefetch is None else (reached <= prefetch)
            is_reused = weight in held and distance <= reuse_distance
            if weight not in busy and (is_prefetched or is_reused):
                if size(weight) > room:
                    return wanted
                room -= size(weight)
                wanted.append(weight)
        distance = reached
    return wanted
