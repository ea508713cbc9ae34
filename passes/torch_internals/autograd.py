"""What autograd is doing."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import (
    DispatchKey,
    _current_autograd_node,
    _current_graph_task_id,
    _dispatch_tls_local_exclude_set,
    _dispatch_tls_local_include_set,
    _ForceDispatchKeyGuard,
    _is_fwd_grad_enabled,
)
from torch._C import _will_engine_execute_node as will_run_in_backward
from torch._C._autograd import _get_current_graph_task_keep_graph as keeps_graph
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd import _get_sequence_nr

from .versions import require

require(torch._C._FunctionBase, "_sequence_nr _set_sequence_nr")
_engine = torch.autograd.Variable._execution_engine


def recomputing() -> bool:
    """Whether backward is running forward code again. Hooks also run during backward, but with gradients off."""
    return _current_graph_task_id() != -1 and torch.is_grad_enabled()


def current_backward() -> int:
    """A number for the backward pass that is running."""
    return _current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward call ``callback`` when it ends."""
    _engine.queue_callback(callback)


def next_node_number() -> int:
    """The sequence number of the next autograd node that this thread makes."""
    return _get_sequence_nr()


def current_node_number() -> int:
    """Under a dispatch mode: that of the autograd node for the op being run, in forward and in backward alike."""
    node = _current_autograd_node()
    return next_node_number() - 1 if node is None else node._sequence_nr()


def running_node() -> Any:
    """The autograd node whose backward this thread is running."""
    return _current_autograd_node()


def saved_tensor_hooks() -> tuple[Any, Any]:
    """The innermost pack and unpack hooks that are in force, or two ``None``."""
    return _top_saved_tensors_default_hooks(False) or (None, None)


def in_custom_function() -> bool:
    """Whether a custom autograd function's forward is running. Unlike ``no_grad``, it turns off forward mode too."""
    return not (_is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@contextlib.contextmanager
def autograd_inside_op() -> Iterator[None]:
    """The body of a custom op runs below autograd. Inside this, it records gradients again."""
    keys = DispatchKey
    excluded = _dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with _ForceDispatchKeyGuard(_dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        yield


def node_number(node: Any) -> int:
    """An autograd node's sequence number. Nodes are numbered in the order in which a thread makes them."""
    return node._sequence_nr()


def run_last(nodes: Sequence[Any]) -> None:
    """Have backward run these nodes only when no other is ready, the last of them first."""
    for number, node in enumerate(nodes):
        node._set_sequence_nr(number)


def custom_function_of(node: Any) -> type | None:
    """The ``autograd.Function`` that made a node, if one did."""
    return getattr(node, "_forward_cls", None)


def wrap_backward(node: Any, wrapper: Callable[..., Any]) -> None:
    """Have a custom function's node call ``wrapper(its backward, *gradients)``."""
    reference = weakref.ref(node)  # a cycle would keep the graph alive
    apply = type(node).apply
    node.apply = functools.partial(wrapper, lambda *grads: apply(reference(), *grads))
