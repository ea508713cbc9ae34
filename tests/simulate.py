"""Ranks as threads, for the many small cases that hypothesis draws. Whole models use real processes."""

import concurrent.futures
import threading

import torch

from autotp.passes.redistribute import Group


def on_threads(size, function):
    """``function(group)`` on each rank; returns the results, and the collectives that rank 0 issued."""
    barrier, slots, issued = threading.Barrier(size, timeout=20), [None] * size, []

    class ThreadGroup(Group):
        def all_gather(self, x, kind="all_gather"):
            issued.extend([kind] if self.rank == 0 else [])
            slots[self.rank] = x
            barrier.wait()
            stacked = torch.stack(slots)
            barrier.wait()
            return stacked

        def all_reduce(self, x):
            return self.all_gather(x, "all_reduce").sum(0)

    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        return list(pool.map(function, [ThreadGroup("", rank, size) for rank in range(size)])), issued


def _indices(placement, shape, rank):
    return torch.tensor([k for span in placement.cut.over(shape[placement.dim])[rank] for k in range(*span)])


def scatter(whole, placement, size):
    """Each rank's piece. The shares of a partial sum are random."""
    shares = [whole] * size
    if placement.partial:
        weights = [torch.rand(whole.shape, dtype=whole.dtype) + 0.1 for _ in range(size)]
        if placement.cut:
            for rank, weight in enumerate(weights):
                index = _indices(placement, whole.shape, rank)
                weights[rank] = torch.zeros_like(weight).index_add(
                    placement.dim, index, weight.index_select(placement.dim, index)
                )
        shares = [whole * weight / sum(weights) for weight in weights]
    if not placement.cut:
        return [share.clone() for share in shares]
    return [share.index_select(placement.dim, _indices(placement, whole.shape, r)) for r, share in enumerate(shares)]


def assert_pieces_of(pieces, placement, whole, tolerance=1e-9):
    close = {"rtol": tolerance, "atol": tolerance} if whole.is_floating_point() else {}
    if not placement.partial:
        for piece, expected in zip(pieces, scatter(whole, placement, len(pieces)), strict=True):
            torch.testing.assert_close(piece, expected, **close)
        return
    total = torch.zeros_like(whole)
    for rank, piece in enumerate(pieces):
        total = (
            total.index_add(placement.dim, _indices(placement, whole.shape, rank), piece)
            if placement.cut
            else total + piece
        )
    torch.testing.assert_close(total, whole, **close)
