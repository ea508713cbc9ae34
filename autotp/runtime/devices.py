"""Where a model seems to be under offload, when its parameters are on the host and it computes on a GPU.

A script finds the device in one of two ways. ``model.device`` names the GPU. A parameter's device is the host, so
a call whose tensors all come from there gets its results there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.host_copies import to_device
from autotp.passes import torch_internals as internals
from autotp.zero.offload.host import Host

from .tensors.outputs import Postponed
from .tensors.split_tensor import map_tensors

Keywords = dict[str, Any]


def needs_device(module: nn.Module, host: Host | None) -> bool:
    """Whether the module has a ``device`` that would look at an offloaded parameter, and so needs ours."""
    return host is not None and isinstance(getattr(type(module), "device", None), property)


def device_property(cls: Any) -> property:
    return cls.device.getter(lambda module: module._autotp.context.coordinator.host.device)


def call_on(device: torch.device, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """Make ``call(args, kwargs)`` with its tensors on the device."""
    tensors = internals.tensors_in((args, kwargs))
    outputs = call(*map_tensors(lambda tensor: to_device(tensor, device), (args, kwargs), Tensor))
    is_from_host = bool(tensors) and all(tensor.is_cpu for tensor in tensors) and device.type != "cpu"
    return map_tensors(_on_host, outputs, Tensor) if is_from_host else outputs


def _on_host(output: Tensor) -> Tensor:
    """Logits that wait beside a training loss are left unmade, since they would take gigabytes to copy."""
    return output if isinstance(output, Postponed) and output.requires_grad else output.cpu()
