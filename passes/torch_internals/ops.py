"""Ops, their schemas, and the modes that watch them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.attention.flex_attention as flex_module
from torch._C import _are_functorch_transforms_active, _current_autograd_node, parse_schema
from torch._C._profiler import _RecordFunctionFast as named_range  # free until a profiler runs
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._ops import OpOverload
from torch.overrides import _get_current_function_mode, _pop_mode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, return_and_correct_aliasing

from .versions import require, temporarily

Mode = TypeVar("Mode")
require(torch.ops.aten.add.Tensor, "_schema _opname")
require(flex_module, "flex_attention_hop _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG _validate_device")
read_scalar = torch.ops.aten._local_scalar_dense.default  # the op behind ``item()``, ``int()`` and ``bool()``


def schema_of(op: Any) -> Any:
    """The names and types of an op's arguments and results, and which of them it writes or aliases."""
    return op._schema


def packet_name(op: Any) -> str:
    """An op's name without its namespace and overload: ``"add"`` for ``aten.add.Tensor``."""
    return op._opname


def is_out_variant(op: Any) -> bool:
    """Whether the op writes its results into ``out=`` arguments."""
    return "out" in op._schema.overload_name.split("_")


def leave_function_mode(cls: type[Mode]) -> Mode | None:
    """Leave the innermost function mode, if it is of this class. The caller enters it again."""
    mode = _get_current_function_mode()
    return _pop_mode() if isinstance(mode, cls) else None


def under_dispatch_mode() -> bool:
    """Whether a mode such as ``FlopCounterMode`` is watching ops. Dynamo does not compile under one."""
    return _get_current_dispatch_mode() is not None


def under_transform() -> bool:
    """Whether ``vmap``, another transform of ``torch.func`` or ``torch.jit.trace`` is running."""
    return _are_functorch_transforms_active() or torch.jit.is_tracing()


def running_backward_node() -> str | None:
    """The name of the autograd node that this thread is running, such as ``"MmBackward0"``."""
    node = _current_autograd_node()
    return None if node is None else node.name()


@contextlib.contextmanager
def flex_attention_replaced(stand_in: Callable[..., Any]) -> Iterator[None]:
    """Have ``flex_attention`` call ``stand_in`` in place of its op, on any device and without compiling."""
    changes = {
        "flex_attention_hop": lambda *args, **_: stand_in(*args),
        "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True,
        "_validate_device": lambda *_, **__: None,
    }
    with temporarily(flex_module, **changes):
        yield
