"""The positions that one forward computes under ``compact_tokens``, and tensors that hold only those."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.readback import Readback
from autotp.core.replicas import plain_gradient
from autotp.passes import torch_internals as internals
from autotp.passes.compact.dims import FLAT, ROWS_FIRST, OtherSizes
from autotp.passes.compact.ops import Indices, Sequences, spread, take
from autotp.passes.context.stripes import Stripe
from autotp.passes.placement import WHOLE
from autotp.runtime.context import Context

from .distributions import Distribution
from .split_tensor import SplitTensor, stripe_of, wrap

_NEGLIGIBLE = 1e-4  # of the largest gradient. A convolution by Fourier transform leaves that much rounding
_IN_FLIGHT = 2  # backwards whose finding the host need not have read, where it must not wait


class Watch:
    """What one model's forwards check, and the host reads only rarely or late."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reached: Tensor | None = None  # whether this backward has sent a gradient to a skipped position
        self._backward = -1
        self._unread: deque[Readback] = deque()
        self.plain_masks: dict[nn.Module, tuple[bool, int, int]] = {}  # the answer, up to a length and a longest row

    def note_gradient(self, grad: Tensor, is_skipped: Tensor) -> None:
        """``grad`` has a row for each position. One that has overflowed says nothing."""
        sizes = plain_gradient(grad.abs().flatten(1).amax(1)).nan_to_num(0, 0)
        reached = (sizes * is_skipped.flatten()).amax() > _NEGLIGIBLE * sizes.amax()
        if self._backward != internals.current_backward():
            self._backward, self._reached = internals.current_backward(), None
            internals.after_backward(self._end_backward)
        self._reached = reached if self._reached is None else self._reached | reached

    def _end_backward(self) -> None:
        reached, self._reached, self._backward = self._reached, None, -1
        if reached is None:
            return
        self._unread.append(Readback(self._context.mesh["cp"].max_over_ranks(reached.int())))
        may_wait = reached.is_cpu or self._context.options.compact_tokens
        while len(self._unread) > (0 if may_wait else _IN_FLIGHT):
            if self._unread.popleft().read():
                self._unread.clear()
                raise UsageError(
                    "the loss depends on a position whose attention_mask is 0, which compact_tokens does not compute. "
                    "Mask that position in the loss, pass its label to the model, or pass compact_tokens=False"
                )


@dataclass(eq=False)
class Compaction:
    context: Context
    indices: Indices
    is_skipped: Tensor  # of the shape of ``indices.stands_for``
    stripe: Stripe | None  # under cp, that of a ``(batch, length)`` tensor, to which all of this then refers
    sequences: Sequences | None  # if the device has a kernel for them, and the batch allows it
    longest: int  # from a row's first real token to its last
    takers: Collection[nn.Module]  # the modules whose first tensor holds the tokens
    others: OtherSizes
    watch: Watch
    _masks: list[tuple[Tensor, bool]] = field(default_factory=list)  # that have been looked at

    def flatness(self, tensor: Any) -> bool | None:
        """Whether a tensor has these positions in its first dimension, or in its first two. ``None`` if in neither."""
        batch, columns = self.is_skipped.shape
        length = self.stripe.length if self.stripe else columns
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.ndim > 1):
            return None
        is_flat = tensor.shape[:2] != (batch, length)
        if is_flat and len(tensor) != batch * length:
            return None
        return is_flat if stripe_of(tensor) == (self.stripe and self.stripe.at(0 if is_flat else 1)) else None

    def is_plain_mask(self, module: nn.Module, mask: Any) -> bool:
        """Whether a module's argument hides just the padding and later tokens.

        A window shows only in a long row. So the host reads the mask whenever the rows are longer than ever before.
        """
        batch, length = self.is_skipped.shape
        if self.sequences is None or type(mask) is not Tensor or mask.dtype != torch.bool:
            return False
        if mask.shape != (batch, 1, length, length):
            return False
        is_plain, most_columns, longest = self.watch.plain_masks.get(module, (True, 0, 0))
        if is_plain and (length > most_columns or self.longest > longest):
            is_plain = self._read(mask)
            self.watch.plain_masks[module] = is_plain, max(length, most_columns), max(self.longest, longest)
        return is_plain

    def _read(self, mask: Tensor) -> bool:
        if not any(mask is seen for seen, _ in self._masks):
            is_real = ~self.is_skipped[:, None]
            differs = (mask != (is_real[:, :, None] & torch.ones_like(mask[:1]).tril())) & is_real[..., None]
            self._masks.append((mask, not differs.any()))
        return next(answer for seen, answer in self._masks if seen is mask)

    def end_forward(self) -> None:
        self._masks.clear()


@dataclass(frozen=True)
class Compact(Distribution):
    """A tensor of all positions, of which ``local`` has those that are computed, as ``(1, tokens, ...)``.

    A gradient has the sum for all the positions that a token stands for. As a whole tensor, it has that at one of them.
    """

    compaction: Compaction
    is_flat: bool  # whether the whole has its rows and columns in one dimension
    is_gradient: bool = False
    placement = WHOLE
    holds_pieces = True
    keeps_gathered = True

    @property
    def for_gradient(self) -> Compact:
        return replace(self, is_gradient=True)

    def whole(self, local: Tensor, context: Context) -> Tensor:
        indices = self.compaction.indices
        if self.is_gradient:
            flat = _summed(local.squeeze(0), indices.kept, indices.stands_for.numel())
            return flat if self.is_flat else flat.unflatten(0, indices.stands_for.shape)
        padded = spread(local, indices.stands_for, indices.counts, ROWS_FIRST, isinstance(local, SplitTensor))
        return padded.flatten(0, 1) if self.is_flat else padded

    def own(self, whole: Tensor, context: Context) -> Tensor:
        indices, flat = self.compaction.indices, whole if self.is_flat else whole.flatten(0, 1)
        if not self.is_gradient:
            return take(flat, indices.kept, FLAT).unsqueeze(0)
        if indices.counts is not None:
            flat = flat.masked_fill(~indices.counts.view(-1, *[1] * (flat.ndim - 1)), 0)
        self.compaction.watch.note_gradient(flat.reshape(len(flat), -1), self.compaction.is_skipped)
        return _summed(flat, indices.stands_for.flatten(), len(indices.kept)).unsqueeze(0)

    def whole_like(self, local: Tensor, context: Context) -> Tensor:
        positions = self.compaction.is_skipped.shape
        return torch.empty(*([positions.numel()] if self.is_flat else positions), *local.shape[2:], device="meta")


def _summed(rows: Tensor, places: Tensor, count: int) -> Tensor:
    return torch.zeros(count, *rows.shape[1:], dtype=rows.dtype, device=rows.device).index_add(0, places, rows)


def as_padded(local: Tensor, compact: Compact) -> Tensor:
    """The tensor of all positions. One that tp splits is spread at once, so that it stays in pieces."""
    if isinstance(local, SplitTensor) and local.placement.cut:
        return compact.whole(local, compact.compaction.context)
    return wrap(local, compact, compact.compaction.context)
