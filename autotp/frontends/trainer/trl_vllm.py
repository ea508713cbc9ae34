"""The weights that trl sends to vLLM: whole, unquantized, on the GPU, and from one rank."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from autotp.core import patches
from autotp.core.counting.accelerate_state import counting_ranks
from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh
from autotp.ops.quantized.linear import QuantizedLinear, widened
from autotp.passes import torch_internals as internals
from autotp.runtime.context import find_context
from autotp.runtime.parameters.access import get_full_param
from autotp.runtime.parameters.whole import whole
from autotp.runtime.parameters.whole_tensor import WholeTensor

MODULE = "trl.generation.vllm_generation"
Weights = Iterator[tuple[str, Tensor]]


def send_whole_weights(generation: Any, mesh: Mesh) -> None:
    """For trl's ``VLLMGeneration``. The wrappers leave one whose model is not autotp's as it is."""
    if generation.mode == "colocate" and mesh.same_batch.size > 1:
        raise UsageError('with tp or cp > 1, vLLM cannot run in the same processes. Set vllm_mode="server"')
    if getattr(generation, "lora_sync", False):  # trl saves the adapter, which needs no help
        return
    patches.wrap(f"{MODULE}.VLLMGeneration.sync_weights", _from_one_rank)
    patches.wrap(f"{MODULE}.VLLMGeneration._iter_named_params", _one_whole_weight_at_a_time)
    if _quantized_layers(generation.model) and TorchVersion(importlib.metadata.version("trl")) < "1.20":
        raise UsageError("this trl merges adapters into the quantized weights for vLLM. Install trl 1.20 or later")


def _from_one_rank(stock: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM sends from each process whose index is 0, and all ranks of the first tp group have that index."""

    @functools.wraps(stock)
    def sync_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
        with counting_ranks():
            return stock(self, *args, **kwargs)

    return sync_weights


def _one_whole_weight_at_a_time(stock: Callable[[Any], Weights]) -> Callable[[Any], Weights]:
    """trl names the weights, and merges the adapters into them."""

    def whole_weights(generation: Any) -> Weights:
        weights = stock(generation)
        with _reading_as_matrices(_quantized_layers(generation.model)):
            while True:
                with whole(generation.model):  # for trl's code alone, and not for the client's
                    found = next(weights, None)
                if found is None:
                    return
                name, weight = found
                yield name, _gathered_on(weight, generation.accelerator.device)

    @functools.wraps(stock)
    def iterate(self: Any) -> Weights:
        return whole_weights(self) if find_context(self.model) else stock(self)

    return iterate


def _gathered_on(weight: Tensor, device: torch.device) -> Tensor:
    """NCCL cannot send an offloaded weight. Its shards go to the GPUs first, which gather faster than the hosts."""
    if not isinstance(weight, WholeTensor):
        return weight.detach().to(device)
    return weight.view_in(weight.memory.layout.whole_from(weight.memory.local.to(device)).contiguous())


def _quantized_layers(model: nn.Module) -> list[QuantizedLinear]:
    return [layer for layer in model.modules() if isinstance(layer, QuantizedLinear)]


class _Matrix(Tensor):
    """Stands for a quantized weight. Whatever reads it gets the whole matrix, which is widened then and not kept."""

    __torch_function__: Any = internals.NO_TORCH_FUNCTION
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, layer: QuantizedLinear, packed: Tensor) -> _Matrix:
        shape = layer.out_features, layer.in_features
        matrix = internals.wrapper_tensor(cls, shape, (layer.in_features, 1), 0, packed, layer.stored_as)
        matrix.read = lambda: widened(get_full_param(packed), layer.kind, layer.stored_as)
        return matrix

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return self.read()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = internals.pytree.tree_map_only(_Matrix, lambda matrix: matrix.read(), (args, kwargs or {}))
        return op(*args, **kwargs)


@contextlib.contextmanager
def _reading_as_matrices(layers: list[QuantizedLinear]) -> Iterator[None]:
    """trl knows only bitsandbytes' own class, and would send autotp's packed bytes as they are."""
    packed = [internals.parameter_table(layer)["weight"] for layer in layers]
    for layer, weight in zip(layers, packed, strict=True):
        internals.parameter_table(layer)["weight"] = _Matrix.of(layer, weight)
    try:
        yield
    finally:
        for layer, weight in zip(layers, packed, strict=True):
            internals.parameter_table(layer)["weight"] = weight
