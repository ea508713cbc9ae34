"""The C++ kernels of ``csrc/optimizer.cpp``."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from autotp.core import native
from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals

from .update import FLOATS, Update

PATHS = ("portable", "avx2", "avx512")
_SCALARS = ("grad_scale", "l2", "keep", "beta1", "rest1", "beta2", "rest2", "step_size", "second_scale", "eps")


class _Array(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("type", ctypes.c_int64))


class _Update(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_int64),
        *((name, _Array) for name in ("master", "grad", "first", "second", "copy")),
        *((name, ctypes.c_int64) for name in ("follow_copy", "seed")),
        *((name, ctypes.c_float) for name in _SCALARS),
    )


def _library() -> ctypes.CDLL:
    library = native.library()
    assert library is not None
    library.optimizer_run.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    library.optimizer_run.restype = ctypes.c_double
    return library


def available_paths() -> tuple[str, ...]:
    return PATHS[: _library().optimizer_best_path() + 1]


def _run(entries: Sequence[_Update], threads: int | None) -> float:
    paths = available_paths()
    path = os.environ.get("AUTOTP_CPU_PATH", paths[-1])
    if path not in paths:
        raise UsageError(f"AUTOTP_CPU_PATH is {path!r}; this processor has {', '.join(paths)}")
    table = (_Update * len(entries))(*entries)
    return _library().optimizer_run(table, len(entries), PATHS.index(path), threads or torch.get_num_threads())


def _array(tensor: Tensor | None) -> _Array:
    return _Array() if tensor is None else _Array(tensor.data_ptr(), FLOATS.index(tensor.dtype))


def sum_of_squares(tensors: Sequence[Tensor], threads: int | None) -> Tensor:
    return torch.tensor(_run([_Update(x.numel(), grad=_array(x)) for x in tensors], threads), dtype=torch.float64)


def apply(updates: Sequence[Update], scale: Tensor | None, threads: int | None) -> None:
    factor = 1.0 if scale is None else float(scale)
    if not math.isfinite(factor):
        return
    entries, steps = [], [u.step for u in updates]
    internals.add_each_(steps, 1)
    for u, step in zip(updates, torch.stack(steps).tolist(), strict=True):
        r = u.rates
        corrections = r.corrections(step)
        arrays = map(_array, u.tensors())
        blends = (r.beta1, 1 - r.beta1, r.beta2, 1 - r.beta2)
        scalars = (factor, r.l2, 1 - r.lr * r.decay, *blends, r.lr / corrections[0], corrections[1] ** -0.5, r.eps)
        entries.append(_Update(u.master.numel(), *arrays, u.follow_copy, u.seed + int(step), *scalars))
    _run(entries, threads)
