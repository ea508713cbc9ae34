"""The private parts of torch that splitting GPU kernels needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.attention.flex_attention as flex_module
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode

__all__ = ["auto_functionalized_v2", "flex_attention", "flex_attention_backward"]


def is_tracing() -> bool:
    return get_proxy_mode() is not None


def untraced() -> Any:
    """While tracing: ops inside this give their results' shapes, and do not enter the graph."""
    return disable_proxy_modes_tracing()


def parse_schema(text: str) -> Any:
    return torch._C.parse_schema(text)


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


def refusing_pointers() -> Any:
    """Fake modes made inside refuse ``data_ptr``. A kernel that was launched on null pointers would end the process."""
    return torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False)


def refuse_pointer(tensor: Tensor) -> None:
    """C++ code that asks for this tensor's memory then raises, where it would have been given a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


@contextlib.contextmanager
def autograd_inside_op() -> Iterator[None]:
    """The body of a custom op runs below autograd. Inside this, it records gradients again."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        yield
