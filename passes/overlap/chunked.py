"""Collectives that run chunk by chunk, so that one chunk travels while the next one's product is computed.

They are ops, opaque to Inductor, because their products write straight into the buffers that their collectives use,
which a graph without mutation cannot say. A ``start_*`` op returns at once, and ``wait_tensor`` waits for its chunks.

Tensors here are matrices with a row for each token. The rows are cut into chunks, and each chunk is dealt to the ranks
in equal parts: a rank's *piece* is its part of each chunk. So a chunk is contiguous both in the whole and in a piece,
and nothing has to be rearranged. Rows that are missing from the last chunks are zeros in the pieces.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..extents import divide_rounding_up

_collectives = torch.ops._c10d_functional
_library = torch.library.Library("autotp_graph", "FRAGMENT")


def default_chunks(rows: int, device: torch.device) -> int:
    """Into how many chunks to cut the rows of a product when the user does not say.

    Half of 4,096 rows still fills a GPU. On a CPU, the same cores would do the product and the collective.
    The count must not fall as the rows grow.
    """
    return 2 if device.type != "cpu" and rows >= 4096 else 1


def piece_rows(rows: Any, ranks: int) -> Any:
    """How many rows each rank's piece has, with its padding."""
    return divide_rounding_up(rows, ranks)


def _spans(rows: int, ranks: int, chunks: int | None, device: torch.device) -> list[tuple[slice, slice]]:
    """Where each chunk lies in the whole, and in a piece. It is decided at run time, so it needs no shape guard."""
    length = piece_rows(rows, ranks)
    wanted = chunks or default_chunks(rows, device)
    count = max(min(wanted, length), 1)
    edges = [length * index // count for index in range(count + 1)]
    return [(slice(start * ranks, stop * ranks), slice(start, stop)) for start, stop in itertools.pairwise(edges)]


def _define(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Make an op of ``function``. Unlike ``custom_op``, this adds no Python wrappers to each call."""
    name = _library.define(schema, tags=[torch.Tag.needs_fixed_stride_order])
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autotp_graph::{name}", fake, lib=_library)
    return getattr(torch.ops.autotp_graph, name).default


def own_rows(whole: Tensor, rank: int, ranks: int, chunks: int | None) -> Tensor:
    """This rank's piece of a matrix that all ranks have."""
    rows, width = whole.shape
    piece = whole.new_zeros(piece_rows(rows, ranks), width)
    for in_whole, in_piece in _spans(rows, ranks, chunks, whole.device):
        length = in_piece.stop - in_piece.start
        part = whole[in_whole][rank * length : (rank + 1) * length]
        piece[in_piece][: len(part)].copy_(part)
    return piece


def start_gather(piece: Tensor, rows: int, ranks: int, chunks: int | None, group: str) -> Tensor:
    """The whole matrix, from each rank's piece."""
    piece = piece.contiguous()
    whole = piece.new_empty(len(piece) * ranks, piece.shape[1])
    for in_whole, in_piece in _spans(rows, ranks, chunks, piece.device):
        _collectives.all_gather_into_tensor_out.default(piece[in_piece], ranks, group, out=whole[in_whole])
    return whole[:rows]


def gather_products(
    piece: Tensor, rights: list[Tensor], rows: int, ranks: int, chunks: int | None, group: str
) -> list[Tensor]:
    """The whole matrix, then its product with each of ``rights``. The collectives are those of ``start_gather``."""
    piece = piece.contiguous()
    padded = piece.new_empty(len(piece) * ranks, piece.shape[1])
    whole = padded[:rows]
    products = [piece.new_empty(rows, right.shape[1]) for right in rights]

    def start(in_whole: slice, in_piece: slice) -> None:
        _collectives.all_gather_into_tensor_out.default(piece[in_piece], ranks, group, out=padded[in_whole])

    spans = _spans(rows, ranks, chunks, piece.device)
    start(*spans[0])
    for index, (in_whole, _) in enumerate(spans):
        _collectives.wait_tensor.default(padded)  # for all that was started on this memory, so the next starts after
        if index + 1 < len(spans):
            start(*spans[index + 1])
        left = whole[in_whole]
        for right, product in zip(rights, products, strict=True):
            torch.mm(left, right, out=product[in_whole])
    return [whole, *products]


def start_all_reduce(
    addend: Tensor | None, lefts: list[Tensor], rights: list[Tensor], chunks: int | None, group: str
) -> Tensor:
    """The sum over the ranks of ``addend + lefts[0] @ rights[0] + lefts[1] @ rights[1] + ...``."""
    like, rows, width = _describe_sum(addend, lefts, rights)
    total = like.new_empty(rows, width)
    for span, _ in _spans(rows, 1, chunks, like.device):
        chunk = total[span]
        _add_up(addend, lefts, rights, span, chunk)
        _collectives.all_reduce_.default(chunk, "sum", group)
    return total if lefts else total.view(like.shape)


def start_reduce_scatter(
    addend: Tensor | None, lefts: list[Tensor], rights: list[Tensor], ranks: int, chunks: int | None, group: str
) -> Tensor:
    """This rank's piece of what ``start_all_reduce`` would give."""
    like, rows, width = _describe_sum(addend, lefts, rights)
    piece = like.new_empty(piece_rows(rows, ranks), width)
    is_even = rows % ranks == 0
    is_ready = not lefts and is_even and like.is_contiguous()  # the addend can be sent as it is
    padded = like if is_ready else like.new_empty(len(piece) * ranks, width)
    if not is_even:
        padded[rows:].zero_()
    partial = padded[:rows]
    for in_whole, in_piece in _spans(rows, ranks, chunks, like.device):
        if not is_ready:
            _add_up(addend, lefts, rights, in_whole, partial[in_whole])
        _collectives.reduce_scatter_tensor_out.default(padded[in_whole], "sum", ranks, group, out=piece[in_piece])
    return piece


def _describe_sum(addend: Tensor | None, lefts: list[Tensor], rights: list[Tensor]) -> tuple[Tensor, Any, Any]:
    """A tensor of the sum's type and device, and the sum's rows and width."""
    if lefts:
        return lefts[0], lefts[0].shape[0], rights[0].shape[1]
    assert addend is not None
    return addend, addend.shape[:-1].numel(), addend.shape[-1]


def _add_up(addend: Tensor | None, lefts: list[Tensor], rights: list[Tensor], span: slice, out: Tensor) -> None:
    """Write these rows of the sum to ``out``. Beside products, an addend of one row is added to every row."""
    if not lefts:
        assert addend is not None
        out.copy_(addend.reshape(-1, out.shape[1])[span])
        return
    if addend is None:
        torch.mm(lefts[0][span], rights[0], out=out)
    else:
        torch.addmm(addend[0] if len(addend) == 1 else addend[span], lefts[0][span], rights[0], out=out)
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        out.addmm_(left[span], right)


def _fake_own_rows(whole: Tensor, rank: int, ranks: int, chunks: int | None) -> Tensor:
    return whole.new_empty(piece_rows(whole.shape[0], ranks), whole.shape[1])


def _fake_gather(piece: Tensor, rows: Any, *_: Any) -> Tensor:
    return piece.new_empty(rows, piece.shape[1])


def _fake_gather_products(piece: Tensor, rights: list[Tensor], rows: Any, *_: Any) -> list[Tensor]:
    return [piece.new_empty(rows, x.shape[1]) for x in (piece, *rights)]


def _fake_all_reduce(addend: Any, lefts: list[Tensor], rights: list[Tensor], *_: Any) -> Tensor:
    if lefts:
        return lefts[0].new_empty(lefts[0].shape[0], rights[0].shape[1])
    return addend.new_empty(addend.shape)


def _fake_reduce_scatter(addend: Any, lefts: list[Tensor], rights: list[Tensor], ranks: int, *_: Any) -> Tensor:
    whole = _fake_all_reduce(addend, lefts, rights)
    return whole.new_empty(piece_rows(whole.shape[0], ranks), whole.shape[1])


_SUM = "Tensor? addend, Tensor[] lefts, Tensor[] rights"
_DEALING = "int ranks, int? chunks, str group"
OWN_ROWS = _define("own_rows(Tensor whole, int rank, int ranks, int? chunks) -> Tensor", own_rows, _fake_own_rows)
START_GATHER = _define(f"start_gather(Tensor piece, SymInt rows, {_DEALING}) -> Tensor", start_gather, _fake_gather)
GATHER_PRODUCTS = _define(
    f"gather_products(Tensor piece, Tensor[] rights, SymInt rows, {_DEALING}) -> Tensor[]",
    gather_products,
    _fake_gather_products,
)
START_ALL_REDUCE = _define(
    f"start_all_reduce({_SUM}, int? chunks, str group) -> Tensor", start_all_reduce, _fake_all_reduce
)
START_REDUCE_SCATTER = _define(
    f"start_reduce_scatter({_SUM}, {_DEALING}) -> Tensor", start_reduce_scatter, _fake_reduce_scatter
)
COLLECTIVES = (START_GATHER, GATHER_PRODUCTS, START_ALL_REDUCE, START_REDUCE_SCATTER)
