"""Sums, norms and maxima of a whole tensor. Each rank reduces its shard, so that only numbers travel."""

from __future__ import annotations

import collections
import math
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core.layout import Layout

from . import reads, recipes
from .desk import NotYet, answers, changed
from .history import GRAD, UPDATES, History, Place, Stamp, history_named
from .memory import Memory
from .recipes import Recipe

_BEFORE_A_BATCH = 3  # parameters that are read in one way, before the same is asked for all the others
_FOR_AN_OFFER = 0.2  # seconds


class Reduction(NamedTuple):
    name: str  # sum, norm, max, min, any or all
    order: float = 0
    dtype: torch.dtype | None = None  # that it computes in

    def of_shard(self, local: Tensor, layout: Layout) -> Tensor:
        """Of replicas, only one counts."""
        if self.name in ("sum", "norm"):
            local = next(iter(layout.owned(local)), local.new_zeros(1))
        if not local.numel():
            local = local.new_full([1], {"max": -math.inf, "min": math.inf, "all": 1}.get(self.name, 0))
        value = self.of_all(local)
        return value.int() if value.dtype == torch.bool else value

    def of_all(self, values: Tensor) -> Tensor:
        if self.name == "norm":
            return torch.linalg.vector_norm(values, self.order, dtype=self.dtype)
        return values.sum(dtype=self.dtype) if self.name == "sum" else getattr(values, self.name)()


class _Lately:
    """What this rank has reduced since the last update."""

    moment: tuple[str, int] = ("", -1)
    offer: tuple[str, list[Any]] = ("", [])  # its own numbers for its last request
    has_offered = False
    read: dict[str, set[str]]  # the parameters, by the way in which they were read
    ahead: dict[str, Any]  # results that came in a batch, by their request

    def at(self, history: History) -> _Lately:
        moment = history.name, history.mark(UPDATES)
        if moment != self.moment:
            self.moment, self.read, self.ahead = moment, collections.defaultdict(set), {}
        return self


_lately = _Lately()
_first_asked: dict[str, float] = {}


def reduce(memory: Memory, reduction: Reduction) -> Tensor:
    recipe = reads.recipe_to_ask_with(memory)
    if recipe is None:
        mesh, own = memory.layout.mesh, reduction.of_shard(memory.local, memory.layout)
        values = own.new_zeros(mesh.size)  # a place for each rank, so that the sum rounds nothing
        values[mesh.rank].copy_(own)
        dist.all_reduce(values, group=mesh.world.group_for(own))
        return reduction.of_all(values)
    with reads.asking(memory, recipe):
        request, lately = recipes.to_json([reduction, recipe]), _lately.at(memory.history)
        if request not in lately.ahead:
            lately.ahead |= _ask(memory, reduction, [recipe, *_likely_next(memory.history, reduction, recipe)])
        number = lately.ahead.pop(request)
    dtype = reduction.of_all(torch.ones(1, dtype=memory.local.dtype, device="cpu")).dtype
    return torch.tensor(number, dtype=dtype, device=memory.device)


def _likely_next(history: History, reduction: Reduction, recipe: Recipe) -> list[Recipe]:
    """A loop that takes each gradient's norm then makes a few requests, and not one for each parameter."""
    places = recipes.places_in(recipe)
    holder = places[0].holder
    is_of_one = all(place[:2] == (history.name, holder) and place.detail in ("", GRAD) for place in places)
    if not is_of_one or holder not in history.parameters or recipes.has_numbers(recipe):
        return []
    read = _lately.read[recipes.to_json([reduction, recipes.with_leaves(recipe, lambda place: place.detail)])]
    read.add(holder)
    if len(read) < _BEFORE_A_BATCH:
        return []
    read.clear()
    dtype = _own_shard(places[0], []).dtype

    def fits(other: str) -> bool:
        found = [history.find(place._replace(holder=other)) for place in places]
        return all(each and each[1] and each[1].is_split and each[0].dtype == dtype for each in found)

    def moved(place: Place, other: str) -> Recipe:
        return recipes.leaf(place._replace(holder=other), history.stamp(place._replace(holder=other)))

    later = filter(fits, history.parameters[history.parameters.index(holder) + 1 :])
    return [recipes.with_leaves(recipe, lambda place, other=other: moved(place, other)) for other in later]  # type: ignore[misc]


def _ask(memory: Memory, reduction: Reduction, batch: list[Recipe]) -> dict[str, Any]:
    """Each rank that makes the call has its device compute its numbers, and leaves them for its thread to send."""
    desk = memory.history.desk
    assert desk is not None
    own = [reduction.of_shard(memory.local, memory.layout)]
    own += [reduction.of_shard(recipes.evaluate(each, _own_shard), _layout_of(each)).to(own[0]) for each in batch[1:]]
    request, numbers = recipes.to_json([reduction, batch]), torch.stack(own).tolist()
    with changed:
        _lately.offer, _lately.has_offered = (request, numbers), True
        changed.notify_all()

    def combine(replies: list[Any]) -> list[Any]:
        by_rank = torch.tensor([reply for reply in replies if reply], dtype=own[0].dtype, device="cpu")
        return [reduction.of_all(values).item() for values in by_rank.T]

    try:
        results = desk.ask_all(f"a read of {memory.layout.name}", numbers_of_recipes, request, combine)
    finally:
        _lately.offer = "", []
    return {recipes.to_json([reduction, recipe]): result for recipe, result in zip(batch, results, strict=True)}


def _own_shard(place: Place, _: Stamp) -> Tensor:
    found = history_named(place.model).find(place)
    assert found is not None
    return found[0].detach()


def _layout_of(recipe: Recipe) -> Layout:
    place = recipes.places_in(recipe)[0]
    found = history_named(place.model).find(place)
    if found is None or found[1] is None:
        raise NotYet
    return found[1]


@answers
def numbers_of_recipes(request: str) -> list[Any]:
    """A rank that has made such calls before is given a moment to make this one, which spares copies to the host."""
    if _lately.offer[0] == request:
        _first_asked.pop(request, None)
        return _lately.offer[1]
    if _lately.has_offered and time.monotonic() - _first_asked.setdefault(request, time.monotonic()) < _FOR_AN_OFFER:
        raise NotYet
    _first_asked.pop(request, None)
    _lately.has_offered = False
    settings, batch = recipes.from_json(request)
    numbers = []
    for recipe in batch:
        shard = recipes.evaluate(recipe, reads.copy_of_leaf)
        numbers.append(Reduction(*settings).of_shard(shard, _layout_of(recipe)).item())
    return numbers
