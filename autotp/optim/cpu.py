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

PATHS = ("portable", "avx2", "avx512")  # in the order of ``Path`` in optimizer.cpp


class _Array(ctypes.Structure):
    """``Array`` in optimizer.cpp."""

    _fields_ = (("data", ctypes.c_void_p), ("type", ctypes.c_int64))


class _CUpdate(ctypes.Structure):
    """``Update`` in optimizer.cpp, which says what the fields mean."""

    _fields_ = (
        ("size", ctypes.c_int64),
        ("master", _Array),
        ("grad", _Array),
        ("first", _Array),
        ("second", _Array),
        ("copy", _Array),
        ("follow_copy", ctypes.c_int64),
        ("seed", ctypes.c_int64),
        ("grad_scale", ctypes.c_float),
        ("l2", ctypes.c_float),
        ("keep", ctypes.c_float),
        ("beta1", ctypes.c_float),
        ("rest1", ctypes.c_float),
        ("beta2", ctypes.c_float),
        ("rest2", ctypes.c_float),
        ("step_size", ctypes.c_float),
        ("second_scale", ctypes.c_float),
        ("eps", ctypes.c_float),
    )


def _library() -> ctypes.CDLL:
    library = native.library()
    assert library is not None
    library.optimizer_run.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    library.optimizer_run.restype = ctypes.c_double
    return library


def available_paths() -> tuple[str, ...]:
    """The instruction sets that this processor has, with the best last."""
    return PATHS[: _library().optimizer_best_path() + 1]


def _run(entries: Sequence[_CUpdate], threads: int | None) -> float:
    paths = available_paths()
    path = os.environ.get("AUTOTP_CPU_PATH", paths[-1])
    if path not in paths:
        raise UsageError(f"AUTOTP_CPU_PATH is {path!r}; this processor has {', '.join(paths)}")
    table = (_CUpdate * len(entries))(*entries)
    return _library().optimizer_run(table, len(entries), PATHS.index(path), threads or torch.get_num_threads())


def _array(tensor: Tensor | None) -> _Array:
    return _Array() if tensor is None else _Array(tensor.data_ptr(), FLOATS.index(tensor.dtype))


def sum_of_squares(tensors: Sequence[Tensor], threads: int | None) -> Tensor:
    entries = [_CUpdate(tensor.numel(), grad=_array(tensor)) for tensor in tensors]
    return torch.tensor(_run(entries, threads), dtype=torch.float64)


def apply(updates: Sequence[Update], scale: Tensor | None, threads: int | None) -> None:
    factor = 1.0 if scale is None else float(scale)
    if not math.isfinite(factor):
        return
    counters = [update.step for update in updates]
    internals.add_each_(counters, 1)
    steps = torch.stack(counters).tolist()
    _run([_entry(update, step, factor) for update, step in zip(updates, steps, strict=True)], threads)


def _entry(update: Update, step: float, grad_scale: float) -> _CUpdate:
    rates = update.rates
    first_correction, second_correction = rates.corrections(step)
    keep = 1 - rates.lr * rates.decay
    blends = (rates.beta1, 1 - rates.beta1, rates.beta2, 1 - rates.beta2)
    step_size = rates.lr / first_correction
    second_scale = second_correction**-0.5
    scalars = (grad_scale, rates.l2, keep, *blends, step_size, second_scale, rates.eps)
    arrays = map(_array, update.tensors())
    return _CUpdate(update.master.numel(), *arrays, update.follow_copy, update.seed + int(step), *scalars)
