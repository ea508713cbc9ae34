"""Refuse changes to a parallel model's parameters and modules that its plan and ZeRO would not follow."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.utils.parametrize import ParametrizationList

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.places import users_line
from autotp.passes import torch_internals as internals
from autotp.runtime.context import context_of, coordinator_of, find_context

from . import wrappers
from .own_parameters import can_replace, replacement_refused
from .weight_reads import weight_reads_of


class _Thread(threading.local):
    changes_are_allowed = False


_thread = _Thread()


def changes_allowed() -> contextlib.AbstractContextManager[None]:
    """For a change after which the model is sharded again."""
    return internals.temporarily(_thread, changes_are_allowed=True)


def are_changes_allowed() -> bool:
    return _thread.changes_are_allowed


@functools.cache  # the hooks are global, and are added once
def watch_registrations() -> None:
    register_module_module_registration_hook(_check_module)
    register_module_parameter_registration_hook(_check_parameter)


def _check_module(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is None or are_changes_allowed():
        return
    cls: type = type(parent)
    tool = wrappers.wrapping_tool(cls)
    if tool and (context := find_context(module)) and context.mesh.size > 1:
        raise wrappers.refusal(tool)
    context = context_of(parent)
    if context is None:
        return
    if any(layout_of(parameter) is None for parameter in module.parameters()):
        raise _new_parameters_refused(parent, name)
    if weight_reads_of(parent) and name == "parametrizations":  # where torch.nn.utils.parametrize keeps its modules
        raise replacement_refused(f"a parametrization of {type(parent).__name__}")


def _check_parameter(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    if are_changes_allowed():
        return
    context, layout = context_of(module), layout_of(parameter)
    if isinstance(module, ParametrizationList) and layout and (layout.is_split or coordinator_of(parameter)):
        raise replacement_refused(f"a parametrization of {layout.name}")
    if context is None or parameter is None:
        return
    cls: type = type(parameter)
    if tool := wrappers.wrapping_tool(cls):
        raise wrappers.refusal(tool)
    if layout is None:
        raise _new_parameters_refused(module, name)
    old = internals.parameter_table(module).get(name)
    if old is None and (layout.is_split or context.coordinator):
        raise replacement_refused(f"giving {layout.name} the name {name}, as pruning does,")
    if old is not None and old is not parameter and not can_replace(old, parameter, context):
        raise replacement_refused(f"tying {name} of {type(module).__name__} to {layout.name}")


def _new_parameters_refused(module: nn.Module, name: str) -> UsageError:
    return UsageError(
        f"setting {name} of {type(module).__name__} would give a sharded model new parameters, which no rank would "
        "keep in step. Change the model first, and call autotp.compile last. For PEFT it is enough to import it first. "
        f"Seen at {users_line(sys._getframe())}"
    )
