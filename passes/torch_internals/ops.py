"""Ops, their schemas, and the modes that watch them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.nn.attention.flex_attention as flex_module
from torch._C import parse_schema
from torch._C._profiler import _RecordFunctionFast as named_range  # free until a profiler runs
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._ops import OpOverload
from torch.overrides import _get_current_function_mode, _pop_mode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, return_and_correct_aliasing

from .versions import require

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "auto_functionalized_v2",
    "flex_attention",
    "flex_attention_backward",
    "flex_attention_replaced",
    "is_out_variant",
    "leave_function_mode",
    "named_range",
    "packet_name",
    "parse_schema",
    "return_and_correct_aliasing",
    "schema_of",
    "under_dispatch_mode",
]

Mode = TypeVar("Mode")
require(torch.ops.aten.add.Tensor, "_schema _opname")
require(flex_module, "flex_attention_hop _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG _validate_device")


def schema_of(op: Any) -> Any:
    return op._schema


def packet_name(op: Any) -> str:
    """``"add"`` for ``aten.add.Tensor``."""
    return op._opname


def is_out_variant(op: Any) -> bool:
    """Whether the op writes its results into ``out=`` arguments."""
    return "out" in op._schema.overload_name.split("_")


def leave_function_mode(cls: type[Mode]) -> Mode | None:
    """Leave the innermost function mode, if it is of this class. The caller enters it again."""
    mode = _get_current_function_mode()
    return _pop_mode() if isinstance(mode, cls) else None


def under_dispatch_mode() -> bool:
    """Dynamo does not compile while a mode such as ``FlopCounterMode`` is watching ops."""
    return _get_current_dispatch_mode() is not None


@contextlib.contextmanager
def flex_attention_replaced(stand_in: Callable[..., Any]) -> Iterator[None]:
    """Have ``flex_attention`` call ``stand_in`` in place of its op, on any device and without compiling."""
    changes = {
        "flex_attention_hop": stand_in,
        "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True,
        "_validate_device": lambda *_: None,
    }
    with mock.patch.multiple(flex_module, **changes):  # type: ignore[call-overload]
        yield
