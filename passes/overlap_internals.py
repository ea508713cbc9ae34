"""The private parts of torch that overlapping and generating code need."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed._symmetric_memory as symmetric_memory  # it defines the ops of async TP
from torch._dynamo.convert_frame import compile_lock
from torch._guards import TracingContext


@functools.cache
def lower_as_collective(op: Any) -> None:
    """Inductor then keeps the op in order with other collectives, and its first operand intact until the wait."""
    from torch._inductor import ir, lowering

    def lower(*args: Any) -> Any:
        result = ir._CollectiveKernel.create_out_of_place(op, *args)
        return list(map(ir.TensorBox.create, result)) if isinstance(result, list) else ir.TensorBox.create(result)

    lowering.register_lowering(op, type_promotion_kind=None)(lower)
    lowering.add_needs_realized_inputs(op)


def start_compile_workers() -> None:
    """Until these processes are up, Inductor builds its Triton kernels one at a time."""
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.wakeup()


@contextlib.contextmanager
def only_compilation() -> Iterator[None]:
    """Backward is compiled at its first call, on autograd's thread for the device, and the compilers share state."""
    with compile_lock:
        yield


def donate_no_buffers() -> None:
    """While forward is compiled. Left unsaid, AOTAutograd assumes that some are, and refuses ``retain_graph``."""
    metadata: Any = TracingContext.get().fw_metadata
    metadata.bw_donated_idxs = []


def symmetric_memory_is_mocked() -> bool:
    return symmetric_memory._is_test_mode
