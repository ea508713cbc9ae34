"""Generating code with Inductor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.compile_fx import _recursive_joint_graph_passes, compile_fx_inner, partition_fn
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.ir import TensorBox, _CollectiveKernel
from torch._inductor.lowering import add_needs_realized_inputs, register_lowering
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.virtualized import V
from torch.utils._triton import has_triton

from .versions import require

require(inductor_config, "fallback_random reorder_for_peak_memory shape_padding")
require(AsyncCompile, "wakeup")
require(_CollectiveKernel, "create_out_of_place")


class Inductor:
    """Inductor's stages, which ``compile_fx`` would run in one go, so that the passes can come first."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)

    @contextlib.contextmanager
    def _settings(self, inputs: Any = None) -> Iterator[None]:
        with inductor_config.patch(self._options), V.set_fake_mode(detect_fake_mode(inputs)):
            yield

    def decompositions(self) -> Mapping[Any, Callable[..., Any]]:
        """How Inductor wants ops taken apart before it sees them."""
        with self._settings():
            return select_decomp_table()

    def partition(self, joint: fx.GraphModule, inputs: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        """Divide a joint graph into forward and backward."""
        with self._settings(inputs):
            return partition_fn(joint, inputs, **kwargs)

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any], stage: str) -> Any:
        """Generate the code of a graph, whose ``stage`` is "forward", "backward" or "inference"."""
        with self._settings(inputs):
            if stage == "inference":
                module = _recursive_joint_graph_passes(module)
            output = module.graph.output_node()
            values: Any = output.args[0]
            # Outputs keep their traced strides, which the next graph was traced with.
            computed = [index for index, value in enumerate(values) if isinstance(value, fx.Node)]
            output.meta["user_visible_output_idxs"] = computed
            return compile_fx_inner(module, inputs, is_backward=stage == "backward", is_inference=stage == "inference")


def cache_folder() -> str | None:
    """Where Inductor keeps compiled graphs. ``None`` if the user has turned its caches off."""
    return None if inductor_config.force_disable_caches else cache_dir()


def inductor_can_run(device: torch.device) -> bool:
    """Whether the compilers that Inductor needs for this device are installed."""
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return False
    return device.type == "cpu" or has_triton()


@functools.cache
def lower_as_collective(op: Any) -> None:
    """Have Inductor keep the op in order with other collectives, and its first operand intact until the wait."""

    def lower(*args: Any) -> Any:
        result = _CollectiveKernel.create_out_of_place(op, *args)
        return list(map(TensorBox.create, result)) if isinstance(result, list) else TensorBox.create(result)

    register_lowering(op, type_promotion_kind=None)(lower)
    add_needs_realized_inputs(op)


def start_compile_workers() -> None:
    """Start Inductor's worker processes. Until they are up, it builds its Triton kernels one at a time."""
    AsyncCompile.wakeup()


@contextlib.contextmanager
def only_compilation() -> Iterator[None]:
    """Keep other threads from compiling meanwhile.

    Backward is compiled at its first call, on autograd's thread for the device, and the compilers share state.
    """
    with compile_lock:
        yield
