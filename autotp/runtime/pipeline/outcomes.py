"""On the last stage: join the outputs of the micro-batches into those of the call.

A micro-batch's loss weighs as its number of labels. Their total is known only at the end, so each backward starts from
the count over an estimate of it, and the gradients' sums are corrected afterwards.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotp.core.mesh import Axis
from autotp.passes import torch_internals as internals
from autotp.runtime.compact.batches import IGNORED
from autotp.runtime.generation.kv_cache import NoCache, find_cache
from autotp.runtime.loss.logits import Logits
from autotp.runtime.means.following import LabelMeans
from autotp.runtime.tensors.outputs import Postponed, whole
from autotp.zero.label_counts import Mean

from .encoding import CannotEncode, Json, encode, encode_kind
from .micro_batches import COUNT, MicroBatch
from .stage import StageRun, cannot_follow

_DIFFERENT_COUNTS = (
    "forward takes several means over different numbers of labels, and pp can weigh a micro-batch by only one. "
    "Compute the loss outside forward"
)


class NoteMeans:
    """Stands in for dp's ``LabelShares`` while a micro-batch runs."""

    def __init__(self) -> None:
        self.means: list[Mean] = []

    def weighed(self, loss: Tensor, mean: Mean) -> Tensor:
        self.means.append(mean)
        return loss


@dataclass
class Outcome:
    """Of one micro-batch, by the outputs' positions. It may lack some, as one without images does their features."""

    tensors: dict[int, Tensor]  # those that are wanted, whole
    shapes: dict[int, torch.Size]
    weight: Tensor | float
    means: list[Mean]


class Outcomes:
    def __init__(
        self, batches: list[MicroBatch], wants_all: bool, device: torch.device, dp: Axis | None = None
    ) -> None:
        """With ``dp``, all its ranks take the same estimate."""
        self._batches, self._wants_all, self._device, self._dp = batches, wants_all, device, dp
        self.each: list[Outcome] = []
        self.loss: int | None = None  # its position among the outputs' tensors
        self.correction: Tensor | float = 1.0  # what the weights must yet be multiplied by
        self._positions: dict[Hashable, int] = {}  # by where a tensor is in the outputs
        self._nest: Json = None  # of the latest micro-batch that has had all tensors so far
        self._kinds: dict[int, dict[str, Any]] = {}
        self._are_sums: dict[int, bool] = {}
        self._have_names = True
        self._estimate: Tensor | float = 1.0

    def add(self, outputs: Any, stage: StageRun, means: LabelMeans, taken: list[Mean]) -> Outcome:
        batch = self._batches[len(self.each)]
        nest, given = take_tensors(outputs, self._positions)
        self._have_names &= isinstance(outputs, Mapping)
        if len(given) == len(self._positions):
            self._nest = nest
        if not self.each:
            self.loss = find_loss(outputs, list(given.values()))
        values = {position: stage.value_of(x) for position, x in given.items() if self._is_wanted(x, batch)}
        tensors = {position: whole(x.read() if isinstance(x, Postponed) else x) for position, x in values.items()}
        taken = [mean for mean in taken if mean.is_weighed] if torch.is_grad_enabled() else means.unweighed[:1]
        for position in sorted(given.keys() - self._kinds.keys()):
            self._kinds[position] = _kind_of(given[position], tensors.get(position))
            self._are_sums[position] = not given[position].is_floating_point()
        if not self.each:
            self._estimate = self._estimate_labels(taken[0] if taken else None)
        if not self.each and batch.arguments[1].get(COUNT) is None:
            if self.loss is not None and not taken:
                self._are_sums[self.loss] = means.is_sum(values[self.loss])
            known = batch.facts.are_sums
            self._are_sums |= {position: known[key] for key, position in self._positions.items() if key in known}
        weight = taken[0].count.to(self._device) / self._estimate if taken else batch.share
        self.each.append(Outcome(tensors, {position: x.shape for position, x in given.items()}, weight, taken))
        return self.each[-1]

    def _is_wanted(self, tensor: Tensor, batch: MicroBatch) -> bool:
        """Beside a loss, what is as large as an activation would make memory grow with the micro-batches."""
        is_small = tensor.ndim == 0 or (
            tensor.ndim < 3 and len(tensor) == batch.rows and not isinstance(tensor, Logits)
        )
        return self._wants_all or self.loss is None or is_small

    def _estimate_labels(self, first: Mean | None) -> Tensor:
        """The first micro-batch tells whether the model leaves out each row's first label."""
        labels: list[Any] = [batch.arguments[1].get("labels") for batch in self._batches]
        total = torch.full((), sum(batch.rows for batch in self._batches), device=self._device)
        if first and all(isinstance(each, Tensor) and each.ndim and not each.is_floating_point() for each in labels):
            count = lambda start: torch.stack([(x[..., start:] != IGNORED).sum() for x in labels]).to(self._device)  # noqa: E731
            shifted = count(1)
            total = shifted.where(shifted[0] == first.count.to(shifted), count(0)).sum()
        total = total.clamp(min=1).double()
        return self._dp.max_over_ranks(total) if self._dp else total

    def seed(self, number: int, position: int, gradient: Tensor | float) -> Tensor | float:
        """One micro-batch's part of the gradient of an output."""
        if isinstance(gradient, Tensor) and gradient.ndim:
            start = sum(each.shapes[position][0] for each in self.each[:number])
            return gradient[start : start + self.each[number].shapes[position][0]]
        return gradient if self._are_sums[position] else gradient * self.each[number].weight * self.correction

    def joined(self, weighs_over_dp: bool) -> tuple[dict[str, Any], list[Tensor]]:
        """For all stages: a description, and the tensors that are wanted. The count and the correction come last."""
        header: dict[str, Any] = {"nest": self._nest, "loss": self.loss, "refusal": self._refusal(weighs_over_dp)}
        if header["refusal"]:
            return header, []
        means = [each.means[0] for each in self.each if each.means]
        count = torch.zeros((), dtype=torch.float64, device=self._device)
        if means:
            count = torch.stack([mean.count.to(count) for mean in means]).sum()
            self.correction = (self._estimate / count).nan_to_num(0, 0)
        outputs: list[Json] = [kind | {"shape": self._joined_shape(position)} for position, kind in self._kinds.items()]
        for output in outputs:
            output["is_sent"] &= output["shape"] is not None
        tensors = [self._join(position, count, bool(means)) for position, x in enumerate(outputs) if x["is_sent"]]
        is_sum = self.loss is not None and self._are_sums[self.loss]
        kind = means[0].kind if means and not is_sum else None
        facts = torch.stack([count, count.new_ones(()) * (1.0 if is_sum else self.correction)])
        return header | {"outputs": outputs, "mean": kind}, [*tensors, facts]

    def _refusal(self, weighs_over_dp: bool) -> str | None:
        are_complete = [len(each.shapes) == len(self._positions) for each in self.each]
        lacks_loss = self.loss is not None and any(self.loss not in each.shapes for each in self.each)
        if lacks_loss or not (any if self._have_names else all)(are_complete):
            return "forward returns other tensors for some micro-batches than for others, so pp cannot join them"
        several = [each.means for each in self.each if len(each.means) > 1]
        if not several or (len(self.each) == 1 and not weighs_over_dp):
            return None
        ratios = [[mean.count.double() / means[0].count.to(mean.count.device) for mean in means] for means in several]
        found = {tuple(round(float(ratio), 9) for ratio in row) for row in ratios if row[0].isfinite()}
        return _DIFFERENT_COUNTS if len(found) > 1 else None

    def _joined_shape(self, position: int) -> list[int] | None:
        """``None`` if the output does not have the rows in its first dimension, or some micro-batch lacks it."""
        if any(position not in each.shapes for each in self.each):
            return None
        shapes = [each.shapes[position] for each in self.each]
        if len(shapes) == 1 or not any(shapes):
            return list(shapes[0])
        pairs = zip(shapes, self._batches, strict=True)
        is_by_rows = all(shape and shape[1:] == shapes[0][1:] and shape[0] % batch.rows == 0 for shape, batch in pairs)
        return [sum(shape[0] for shape in shapes), *shapes[0][1:]] if is_by_rows else None

    def _join(self, position: int, count: Tensor, has_means: bool) -> Tensor:
        parts: list[Any] = [each.tensors[position] for each in self.each]
        if len(parts) == 1:
            return parts[0]
        if parts[0].ndim:
            return torch.cat(parts)
        if self._are_sums[position]:
            return torch.stack(parts).sum(dtype=parts[0].dtype)
        weights = torch.stack([count.new_ones(()) * self.seed(n, position, 1.0) for n in range(len(parts))])
        terms = (weights * torch.stack(parts).to(weights)).masked_fill(weights == 0, 0)
        total = terms.sum().masked_fill(count == 0, torch.nan) if has_means and position == self.loss else terms.sum()
        return total.to(parts[0])


def take_tensors(outputs: Any, positions: dict[Hashable, int]) -> tuple[Json, dict[int, Tensor]]:
    """The outputs with positions in place of their tensors. A cache that nobody has asked for is -1."""
    tensors: dict[int, Tensor] = {}
    entries = outputs.items() if isinstance(outputs, Mapping) else ()
    names = {id(leaf): name for name, value in entries for leaf in internals.pytree.tree_leaves(value)}
    counts: Counter[Any] = Counter()

    def refer(value: Any) -> int | None:
        if isinstance(value, Tensor):
            counts[name := names.get(id(value))] += 1
            position = positions.setdefault((name, counts[name]), len(positions))
            tensors[position] = value
            return position
        return -1 if isinstance(value, NoCache) or find_cache([value]) is not None else None

    try:
        return encode(outputs, refer), tensors
    except CannotEncode as error:
        raise cannot_follow("forward", error) from None


def find_loss(outputs: Any, tensors: list[Tensor]) -> int | None:
    """The output of that name, or else the first if it is one number."""
    named = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    position = next((number for number, tensor in enumerate(tensors) if tensor is named), 0)
    return position if tensors and tensors[position].ndim == 0 and tensors[position].is_floating_point() else None


def _kind_of(given: Tensor, value: Tensor | None) -> dict[str, Any]:
    has_gradient = given.is_floating_point() if value is None else value.requires_grad
    kind = encode_kind(given)
    return {"kind": kind, "is_sent": value is not None, "has_gradient": has_gradient and torch.is_grad_enabled()}
