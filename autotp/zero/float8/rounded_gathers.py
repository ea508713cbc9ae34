"""Decide which weights travel as float8, and keep their scales.

A weight may if nothing but float8 products with tensorwise scales reads it. Its compute copy then holds the rounded
values, from which those products find the same scale and the same bytes again. So the numbers do not change.

A block's first training step shows how its weights are read, and the ranks agree on that when backward ends. Should
anything else read a rounded copy later, the weight is first gathered again with all its bits, and travels so from then.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autotp.core.mesh import Mesh
from autotp.passes import torch_internals as internals
from autotp.passes.float8.scaling import PRECISE, scale_for

from ..gathering import Gatherer
from ..lockstep import Action, Lockstep
from ..references import lent_weight
from ..transport import is_rounded
from ..weight import Unit, Weight


class RoundedGathers:
    def __init__(self, weights: Sequence[Weight], mesh: Mesh, gatherer: Gatherer, lockstep: Lockstep) -> None:
        self._weights = weights
        self._world = mesh.world
        self._gatherer = gatherer
        self._lockstep = lockstep
        self._is_undecided = True
        self._used: set[Unit] = set()  # in training. Where weights are released, all ranks use the same
        self._trains = False  # whether the latest forward does. Others gather all bits, so their uses do not count
        self._multiplied: set[Weight] = set()
        self._read_exactly: set[Weight] = set()
        self._chosen: list[Weight] = []  # alike on all ranks, even on those where one is persistent
        self._scales = torch.empty(0)
        self._own_peaks = torch.empty(0)
        self._renewals = -1  # the gatherer's, when those were found

    def note_product(self, copy: Tensor) -> None:
        """A graph is about to read this compute copy, in float8 products alone."""
        if self._trains and (weight := lent_weight(copy)):
            self._multiplied.add(weight)

    def make_exact(self, copy: Tensor) -> None:
        """Something else is about to read this compute copy."""
        weight = lent_weight(copy)
        if weight and self._trains:
            self._read_exactly.add(weight)
        if weight and is_rounded(copy):
            self._gatherer.gather_exactly(weight, copy)

    @torch.no_grad()
    def begin_forward(self, trains: bool) -> None:
        """Find every scale in one collective. Any one rank may have written its shard, so each forward makes it."""
        self._trains = trains and not self._gatherer.keeps_all
        if not (self._trains and self._chosen):
            return
        if self._renewals != self._gatherer.renewals:
            self._renewals = self._gatherer.renewals
            self._own_peaks = _peaks_of(self._chosen)
        self._lockstep.announce(Action("share peaks", tuple(self._chosen)))
        peaks = self._world.max_over_ranks(self._own_peaks.clone())
        self._scales.copy_(scale_for(peaks, PRECISE, power_of_two=False))
        self._gatherer.rounds = True

    def end_forward(self, uses: Sequence[Unit]) -> None:
        if self._trains and not self._used.issuperset(uses):
            new = [unit for unit in set(uses) - self._used if not all(weight.is_optional for weight in unit)]
            self._used.update(new)
            self._is_undecided |= bool(new and self._chosen)  # with none chosen, the ranks may not be in lockstep

    def abandon(self) -> None:
        """The ranks have used different blocks."""
        self._used.clear()
        self._is_undecided = True

    def end_backward(self) -> None:
        """The ranks have just met."""
        if not self._is_undecided:
            return
        self._is_undecided = False
        uses = [[weight in self._multiplied, weight in self._read_exactly] for weight in self._weights]
        on_any_rank = self._world.max_over_ranks(torch.tensor(uses, dtype=torch.int32, device="cpu")).tolist()
        chosen = [weight for weight, use in zip(self._weights, on_any_rank, strict=True) if use == [1, 0]]
        if chosen != self._chosen:
            self._choose(chosen)

    def _choose(self, chosen: list[Weight]) -> None:
        for weight in self._chosen:
            weight.travel_rounded(None)
        self._chosen = chosen
        self._renewals = -1
        self._gatherer.rounds = False  # until a forward has found the scales
        self._scales = torch.ones(len(chosen), 1, dtype=torch.float32, device=self._weights[0].device)
        for weight, scale in zip(self._chosen, self._scales, strict=True):
            weight.travel_rounded(scale)
        self._lockstep.forget_scripts()


def _peaks_of(weights: Sequence[Weight]) -> Tensor:
    """A column with the largest magnitude in each of this rank's shards, as the compute type rounds it."""
    shards = [weight.source() for weight in weights]
    filled = [shard if shard.numel() else shard.new_zeros(1) for shard in shards]
    return torch.stack(internals.norm_of_each(filled, math.inf)).to(weights[0].dtype).float()[:, None]
