"""The C++ library that was built at installation. ctypes releases the GIL for each call."""

from __future__ import annotations

import ctypes
import functools
import importlib.util


@functools.cache
def library() -> ctypes.CDLL | None:
    """``None`` if the package was installed without a C++ compiler."""
    spec = importlib.util.find_spec("autotp._kernels")
    return ctypes.CDLL(spec.origin) if spec and spec.origin else None
