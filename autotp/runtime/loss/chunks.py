"""An output head over a rank's part of the vocabulary, a chunk of the tokens at a time.

A chunk's logits are made by one product, reduced to statistics, and overwritten by their gradient, which two more
products carry to the head's input and weight. CPUs and GPUs differ only in what ``kernels.py`` does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from autotp.passes.redistribute import Group
from autotp.passes.torch_internals import named_range
from autotp.planner.costs.loss_sizes import CHUNK_BYTES, NARROW_SUMS

from .kernels import STATISTICS, Transform, ceil_div, kernels_for, padded_width

_TILE_ROWS = 128  # of a product on a GPU
_FLOAT16_PEAK = 2.0**14  # the largest gradient of a logit that is written before the loss scale is known


@dataclass(frozen=True)
class Vocabulary:
    """This rank's part of the head's outputs, which starts at ``first``. Without a ``group`` it has them all."""

    size: int
    first: int
    widest: int  # the largest part of any rank
    group: Group | None = None


class Needs(NamedTuple):
    """Which gradients are wanted."""

    x: bool
    weight: bool
    bias: bool


def chunk_rows(tokens: int, width: int, row_bytes: int) -> int:
    """How many tokens a chunk has, for a head that takes ``width`` inputs and gives ``row_bytes`` a token.

    A chunk has ``CHUNK_BYTES``, and more in two cases. It is at least a quarter of the weight's size, or its products
    would wait for the weight. And it grows, up to the weight's size, where that spares the sums in float32.
    """
    for_narrow_sums = min(ceil_div(tokens, NARROW_SUMS), width)
    most_rows = max(CHUNK_BYTES // row_bytes, width // 4, for_narrow_sums, 1)
    chunk_count = ceil_div(tokens, most_rows)
    rows = ceil_div(tokens, chunk_count)  # the chunks are about equal
    if rows <= _TILE_ROWS:
        return rows
    in_whole_tiles = ceil_div(rows, _TILE_ROWS) * _TILE_ROWS
    return min(in_whole_tiles, tokens)


@dataclass
class Gradients:
    """The unfinished gradients of a head's operands.

    They are ``boost`` times too large, they may be in float32, and that of ``x`` is a partial sum.
    """

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    boost: Tensor | None = None

    def finish(self, head: Head, factor: Tensor | None = None) -> tuple[Tensor | None, ...]:
        """The true gradients times ``factor``, in the head's type. They may be the tensors that this object holds."""
        dtype = head.x.dtype
        group = head.vocabulary.group
        if factor is not None and self.boost is not None:
            factor = factor / self.boost

        def scaled(grad: Tensor | None) -> Tensor | None:
            if grad is None:
                return None
            return grad.to(dtype) if factor is None else kernels_for(head.x).rescale(grad, factor, dtype)

        with head.running():
            grad_x, grad_weight, grad_bias = map(scaled, (self.x, self.weight, self.bias))
            if group and grad_x is not None:
                grad_x = group.all_reduce(grad_x)
            return grad_x, grad_weight, grad_bias


@dataclass
class Head:
    """Computes the statistics of a head's logits and their gradients, with one chunk of logits in memory.

    ``x`` is whole, with a row for each token. The weight and the bias are this rank's pieces.
    Statistics are as ``kernels.py`` describes them, over the whole vocabulary. Every rank computes them from the same
    gathered numbers, so all get the same bits.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    vocabulary: Vocabulary
    transform: Transform

    def statistics(self, targets: Tensor) -> Tensor:
        """The statistics of all tokens. Each chunk takes one product and one collective."""
        with self.running():
            return _combined([self._gathered_statistics(logits, targets[span]) for span, logits in self._chunks()])

    def gradients(self, targets: Tensor, log_sum_exp: Tensor, grads: Tensor, needs: Needs) -> Gradients:
        """The operands' gradients, from the statistics'. A chunk takes three products, as its logits are made again."""
        kernels = kernels_for(self.x)
        first = self.vocabulary.first
        with self.running():
            result = self._empty_gradients(needs, self.x.dtype)
            for span, logits in self._chunks():
                kernels.gradient(logits, targets[span], first, self.transform, log_sum_exp[None, span], grads[:, span])
                self._add_gradients(result, span, logits)
            return result

    def statistics_and_gradients(self, targets: Tensor, grads: Tensor, needs: Needs) -> tuple[Tensor, Gradients]:
        """Both at once, where the statistics' ``grads`` are known in advance.

        Each chunk takes three products and one collective.
        """
        kernels = kernels_for(self.x)
        first = self.vocabulary.first
        gathered = []
        with self.running():
            if self.x.dtype == torch.float16:
                # The loss scale comes only in backward. So the logits' gradient is made to fill the type's range,
                # and the products give float32, which cannot overflow.
                result = self._empty_gradients(needs, torch.float32)
                largest = grads.abs().amax() * self.transform.steepest_slope
                result.boost = (_FLOAT16_PEAK / largest).nan_to_num(posinf=1)
                grads = grads * result.boost
            else:
                result = self._empty_gradients(needs, self.x.dtype)
            for span, logits in self._chunks():
                chunk_targets = targets[span]
                of_each_rank = self._gathered_statistics(logits, chunk_targets)
                gathered.append(of_each_rank)
                log_sum_exps = of_each_rank[:, 0]
                kernels.gradient(logits, chunk_targets, first, self.transform, log_sum_exps, grads[:, span])
                self._add_gradients(result, span, logits)
            del logits  # the last view of the chunks' buffer
            return _combined(gathered), result

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The setting for all of this work: a profiler range, no autograd, and the device on which Triton launches.

        Autocast need not be turned off, since it leaves products alone that are given their output.
        """
        with named_range("autotp::loss"), torch.no_grad(), torch.cuda.device_of(self.x):
            yield

    @property
    def _chunk_rows(self) -> int:
        """The tokens in a chunk. It is the same on all ranks, however uneven their pieces."""
        tokens, width = self.x.shape
        return chunk_rows(tokens, width, self.vocabulary.widest * self.x.itemsize)

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's tokens and logits. All use one buffer."""
        tokens = self.x.shape[0]
        outputs = self.weight.shape[0]
        rows = self._chunk_rows
        buffer = self.x.new_empty(rows, padded_width(outputs))[:, :outputs]
        transposed = self.weight.T
        for start in range(0, tokens, rows):
            span = slice(start, start + rows)
            logits = buffer if span.stop <= tokens else buffer[: tokens - start]
            if self.bias is None:
                torch.mm(self.x[span], transposed, out=logits)
            else:
                torch.addmm(self.bias, self.x[span], transposed, out=logits)
            yield span, logits

    def _gathered_statistics(self, logits: Tensor, targets: Tensor) -> Tensor:
        """A chunk's statistics on each rank, with the shape ``(ranks, 3, tokens)``."""
        group = self.vocabulary.group
        local = logits.new_empty(STATISTICS, logits.shape[0], dtype=wide_type(logits.dtype))
        kernels_for(logits).statistics(logits, targets, self.vocabulary.first, self.transform, local)
        return group.all_gather(local) if group else local[None]

    def _empty_gradients(self, needs: Needs, dtype: torch.dtype) -> Gradients:
        """Room for the gradients. The weight's is summed in float32 if there are many chunks, and the bias's always."""
        wide = wide_type(dtype)
        has_few_chunks = self.x.shape[0] <= NARROW_SUMS * self._chunk_rows
        weight_dtype = dtype if has_few_chunks else wide
        return Gradients(
            x=self.x.new_empty(self.x.shape, dtype=dtype) if needs.x else None,
            weight=self.x.new_empty(self.weight.shape, dtype=weight_dtype) if needs.weight else None,
            bias=self.x.new_zeros(self.weight.shape[0], dtype=wide) if needs.bias else None,
        )

    def _add_gradients(self, result: Gradients, span: slice, grad_logits: Tensor) -> None:
        if result.x is not None:
            _multiply(grad_logits, self.weight, result.x[span], add=False)
        if result.weight is not None:
            _multiply(grad_logits.T, self.x[span], result.weight, add=span.start > 0)
        if result.bias is not None:
            result.bias += grad_logits.sum(0, dtype=result.bias.dtype)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which numbers of this type are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def _multiply(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """Write or add the product to ``out``, which may be float32 where the factors have 16 bits."""
    if out.dtype != left.dtype and out.is_cuda:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=1 if add else 0, out=out)
        return
    if out.dtype != left.dtype:  # only GPUs have a product that widens
        left, right = left.to(out.dtype), right.to(out.dtype)
    if add:
        torch.addmm(out, left, right, out=out)
    else:
        torch.mm(left, right, out=out)


def _combined(chunks: list[Tensor]) -> Tensor:
    """The statistics of the whole vocabulary, from each rank's."""
    gathered = torch.cat(chunks, 2)
    if gathered.shape[0] == 1:
        return gathered[0]
    result = gathered.sum(0)  # right for the picked logit and the sum
    torch.logsumexp(gathered[:, 0], 0, out=result[0])
    return result
