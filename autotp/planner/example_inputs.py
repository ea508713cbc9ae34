"""Guess inputs with which a model's forward can be traced. A poor guess can cost speed, never correctness."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError

Inputs = Sequence[Any] | Mapping[str, Any] | Tensor
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_arguments(inputs: Inputs) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if not isinstance(inputs, (Tensor, tuple, list)):
        raise UsageError(
            f"example_inputs must be a tuple or a dict of forward's arguments, not {type(inputs).__name__}"
        )
    return ((inputs,) if isinstance(inputs, Tensor) else tuple(inputs)), {}


def guess_inputs(model: nn.Module, rows: int = 2, tokens: int = 8) -> Iterator[Arguments]:
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    ids = torch.ones(rows, tokens, dtype=torch.long)
    if isinstance(main := getattr(model, "main_input_name", None), str):
        yield from _from_config(model.config, main, ids, dtype)
    formals = inspect.signature(model.forward).parameters.values()
    required = [f for f in formals if f.default is f.empty and f.kind in (f.POSITIONAL_ONLY, f.POSITIONAL_OR_KEYWORD)]
    for first in _from_weights(model, ids, dtype):
        for rest in (first, ids) if len(required) > 1 else (first,):
            yield (first, *(rest.clone() for _ in required[1:])), {}


def _from_config(config: Any, main: str, ids: Tensor, dtype: torch.dtype) -> Iterator[Arguments]:
    """The conventions of transformers: a main input, and sizes in the config."""
    first = ids
    if main == "pixel_values":
        size = getattr(config, "image_size", None) or 224
        shape = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        first = torch.zeros(len(ids), *shape, dtype=dtype)
    elif main == "input_features":
        frames = 2 * getattr(config, "max_source_positions", 32)
        first = torch.zeros(len(ids), getattr(config, "num_mel_bins", 80), frames, dtype=dtype)
    elif main == "input_values":
        first = torch.zeros(len(ids), 4000, dtype=dtype)
    batch: dict[str, Any] = {main: first}
    if getattr(config, "is_encoder_decoder", False):
        batch["decoder_input_ids"] = ids.clone()
    if getattr(config.get_text_config(), "use_cache", False):
        batch["use_cache"] = False
    if first is ids or "decoder_input_ids" in batch:
        yield (), batch | {"labels": ids.clone()}
    yield (), batch
    yield (), {name: x[:1] if isinstance(x, Tensor) else x for name, x in batch.items()}  # if it cannot pad


def _from_weights(model: nn.Module, ids: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    if any(isinstance(module, nn.Embedding) for module in model.modules()):
        yield ids
    matrices = [p.shape for p in model.parameters() if p.ndim > 1][:3]
    for shape in matrices:
        for size in (32, 224) if len(shape) > 2 else ():
            yield torch.zeros(len(ids), shape[1], *[size] * (len(shape) - 2), dtype=dtype)
    for width in dict.fromkeys(size for shape in matrices for size in (shape[-1], shape[0])):
        yield torch.zeros(*ids.shape, width, dtype=dtype)
        yield torch.zeros(len(ids), width, dtype=dtype)
        yield torch.zeros(*ids.shape, ids.shape[1], width, dtype=dtype)
    yield ids
