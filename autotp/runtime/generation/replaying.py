"""Replay a token's forward as a CUDA graph, so that the host launches one thing and not every kernel.

A replay repeats the kernels on the same addresses, and runs no Python. So it needs a static cache, inputs of the same
shapes, weights that stay where they are, and a forward that never reads a value on the host.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autotp.passes.torch_internals import has_forward_hooks, pytree
from autotp.runtime.context import Context
from autotp.runtime.tensors.outputs import Postponed, whole
from autotp.runtime.tensors.split_tensor import SplitTensor, map_tensors

from . import kv_cache

Forward = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Replayer:
    """Serves one ``generate``. Its first forward compiles, the second is watched, and the third is recorded."""

    def __init__(self, model: nn.Module, context: Context) -> None:
        self._context = context
        self._is_possible = not any(has_forward_hooks(module) for module in model.modules() if module is not model)
        self._signature: list[Any] = []  # of the latest call
        self._repeats = 0  # calls in a row that had it
        self._inputs: list[Tensor] = []  # that the graph reads
        self._outputs: Any = None  # that it writes
        self._replay: Callable[[], None] | None = None

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        cache = kv_cache.find_cache(leaves)
        is_on_device = all(tensor.device == self._context.device for tensor in _tensors(leaves))
        if not (self._is_possible and is_on_device and _can_replay(cache, self._context)):
            return forward(args, kwargs)
        self._note(_signature_of(leaves, cache))
        if self._repeats == 1:
            return forward(args, kwargs)
        if self._repeats == 2:
            return self._watch(forward, args, kwargs)
        if self._replay is None:
            self._record(forward, args, kwargs)
        assert self._replay is not None
        for fixed, given in zip(self._inputs, _tensors(leaves), strict=True):
            fixed.copy_(given)
        self._replay()
        return map_tensors(Tensor.clone, self._outputs, Tensor)

    def _note(self, signature: list[Any]) -> None:
        if signature != self._signature:
            self._signature, self._repeats, self._replay = signature, 0, None
        self._repeats += 1

    def _watch(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _noting_waits() as waits:
            outputs = _computed(forward(args, kwargs))
        if waits:
            self._is_possible = False
            message = f"generate() replays no CUDA graph, since forward waits for the GPU at {waits[0]}"
            self._context.slow_paths.warn_once("replay", message)
        return outputs

    def _record(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        fixed = map_tensors(Tensor.clone, (args, kwargs), Tensor)
        self._inputs = _tensors(pytree.tree_leaves(fixed))
        self._outputs, self._replay = record(lambda: _computed(forward(*fixed)))


def record(function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    """The function's result, whose tensors have no values yet, and a call that runs its kernels."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog thread goes on polling
        result = function()
    return result, graph.replay


def can_record(context: Context) -> bool:
    return context.device is not None and context.device.type == "cuda" and _has_device_collectives(context)


def _has_device_collectives(context: Context) -> bool:
    tp = context.mesh["tp"]
    return tp.size == 1 or "nccl" in torch.distributed.get_backend(tp.group)


def _can_replay(cache: Any, context: Context) -> bool:
    if not can_record(context) or (context.coordinator and not context.coordinator.keeps_copies):
        return False
    if context.mesh.ep.size > 1:  # the host reads how many tokens go to each rank
        return False
    layers = getattr(cache, "layers", ())
    is_static = bool(layers) and all(kv_cache.is_static(layer) and not kv_cache.is_empty(layer) for layer in layers)
    return is_static and not cache.offloading


def _signature_of(leaves: list[Any], cache: Any) -> list[Any]:
    """All that must stay the same from one replay to the next. Beam search gives a cache new tensors."""
    arguments = [(leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return [*arguments, *(_Same(layer.keys) for layer in cache.layers)]


class _Same:
    """Compares by identity, and keeps the object alive meanwhile."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _computed(outputs: Any) -> Any:
    """Outputs as plain tensors, with no product or gather left for later."""

    def compute(output: Tensor) -> Tensor:
        return whole(output.read() if isinstance(output, Postponed) else output)

    return map_tensors(compute, outputs, (Postponed, SplitTensor))


@contextlib.contextmanager
def _noting_waits() -> Iterator[list[str]]:
    """Gives a list that afterwards holds the lines that waited for the GPU."""
    waits: list[str] = []
    with warnings.catch_warnings(record=True) as caught, _warning_of_waits():
        warnings.simplefilter("always")
        yield waits
    waits += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@contextlib.contextmanager
def _warning_of_waits() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
