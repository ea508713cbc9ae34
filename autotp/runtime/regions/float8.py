"""Apply the float8 pass to a region's graph, and tell ZeRO how the graph reads each weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from autotp.core.errors import UsageError
from autotp.core.options import Precision
from autotp.passes.float8.choosing import choose_products, is_large_enough
from autotp.passes.float8.rewriting import run_in_float8
from autotp.passes.float8.scaling import ALIGNMENT
from autotp.runtime.context import Context

_FIRST_GPU_WITH_FLOAT8 = (8, 9)  # compute capability
_GENERATION_WITH_GROUPED_KERNEL = 9


def require_float8(device: torch.device) -> None:
    if device.type in ("cpu", "meta"):
        return
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if not (is_nvidia and torch.cuda.get_device_capability(device) >= _FIRST_GPU_WITH_FLOAT8):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
        raise UsageError(
            f"float8 needs an NVIDIA GPU of compute capability 8.9 or more, such as an L40S or an H100, and this is "
            f"{name}. Leave float8 out"
        )


def warn_if_none_is_large_enough(model: nn.Module, context: Context) -> None:
    least = context.options.precision.float8_min_width
    if not any(is_large_enough(parameter.shape, least) for parameter in model.parameters()):
        context.slow_paths.warn_once(
            "float8",
            f"float8 does nothing, since no weight has sides of at least {least} that are multiples of {ALIGNMENT}. "
            "Leave it out, or lower float8_min_width",
        )


class Float8Products:
    """Of one graph that Dynamo captured. ``weights`` are the positions of its inputs that ZeRO lends."""

    def __init__(self, precision: Precision, weights: Sequence[int], device: torch.device) -> None:
        self._precision = precision
        self._weights = weights
        self._device = device
        self._only_multiplied: set[int] = set()

    def rewrite(self, module: fx.GraphModule) -> None:
        """Change the joint or inference graph that AOTAutograd has made of it."""
        require_float8(self._device)
        module.graph.eliminate_dead_code()
        takes_groups = self._device.type == "cpu" or _has_grouped_kernel(self._device)
        choice = choose_products(module, self._weights, self._precision.float8_min_width, takes_groups)
        run_in_float8(module, choice.products, by_row=self._precision.float8 == "rowwise")
        self._only_multiplied = choice.only_multiplied

    def reporting(self, compiled: Callable[..., Any], inputs: Sequence[Any], context: Context) -> Callable[..., Any]:
        """Blocks share the graph, so each call says which weights it is about to read, and how."""
        gathers = context.coordinator and context.coordinator.rounded_gathers
        if not gathers:
            return compiled
        matrices = [index for index in self._weights if isinstance(inputs[index], Tensor) and inputs[index].ndim == 2]
        reports = {
            index: gathers.note_product if index in self._only_multiplied else gathers.make_exact for index in matrices
        }

        def run(*args: Any) -> Any:
            for index, report in reports.items():
                report(args[index])
            return compiled(*args)

        return run


def _has_grouped_kernel(device: torch.device) -> bool:
    major, _ = torch.cuda.get_device_capability(device)
    return major == _GENERATION_WITH_GROUPED_KERNEL
