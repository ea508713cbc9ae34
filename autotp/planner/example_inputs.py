"""Guess inputs with which a model's forward can be traced. A poor guess can cost speed, never correctness."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError

Inputs = Sequence[Any] | Mapping[str, Any] | Tensor
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class ExampleCall(NamedTuple):
    """Example inputs that have positional and keyword arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class CannotGuessInputs(UsageError):
    """A front end then plans from the first batch."""


_IMAGE_SIZES = (32, 224)
_MATRICES_TO_TRY = 3
_SIDE = 4  # of a grid of patches
_TEXT_WIDTHS = (
    "caption_channels",
    "joint_attention_dim",
    "text_dim",
    "text_embed_dim",
    "encoder_hid_dim",
    "cross_attention_dim",
)


def as_arguments(inputs: Inputs) -> Arguments:
    """The positional and keyword arguments that a user's ``example_inputs`` mean."""
    if isinstance(inputs, ExampleCall):
        return inputs.args, inputs.kwargs
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    if isinstance(inputs, (tuple, list)):
        return tuple(inputs), {}
    raise UsageError(f"example_inputs must be a tuple or a dict of forward's arguments, not {type(inputs).__name__}")


def guess_inputs(model: nn.Module, rows: int = 2, tokens: int = 8) -> Iterator[Arguments]:
    """Arguments that forward might take, the likeliest first."""
    dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    ids = torch.ones(rows, tokens, dtype=torch.long)
    main_name = getattr(model, "main_input_name", None)
    if isinstance(main_name, str):
        yield from _from_config(model.config, main_name, ids, dtype)

    yield from _from_argument_names(model, rows, tokens, dtype)

    further_arguments = _count_required_arguments(model) - 1
    for first in _from_weights(model, ids, dtype):
        if further_arguments < 1:
            yield (first,), {}
            continue
        for other in (first, ids):
            yield (first, *(other.clone() for _ in range(further_arguments))), {}


def _count_required_arguments(model: nn.Module) -> int:
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    formals = inspect.signature(model.forward).parameters.values()
    return len([formal for formal in formals if formal.default is formal.empty and formal.kind in positional])


def _from_config(config: Any, main_name: str, ids: Tensor, dtype: torch.dtype) -> Iterator[Arguments]:
    """Guesses by the conventions of transformers: a main input, and sizes in the config."""
    main_input = _main_input(config, main_name, ids, dtype)
    batch: dict[str, Any] = {main_name: main_input}
    if getattr(config, "is_encoder_decoder", False):
        batch["decoder_input_ids"] = ids.clone()
    if getattr(config.get_text_config(), "use_cache", False):
        batch["use_cache"] = False
    if main_input is ids or "decoder_input_ids" in batch:
        yield (), batch | {"labels": ids.clone()}
    yield (), batch
    one_row = {name: value[:1] if isinstance(value, Tensor) else value for name, value in batch.items()}
    yield (), one_row  # for a model that cannot pad


def _from_argument_names(model: nn.Module, rows: int, tokens: int, dtype: torch.dtype) -> Iterator[Arguments]:
    """Guesses by the conventions of diffusers' denoisers, and of vision towers that take patches and their grid."""
    names = list(inspect.signature(model.forward).parameters)
    first_weight = next((weight for weight in model.parameters() if weight.ndim > 1), None)
    if len(names) > 1 and "grid" in names[1] and first_weight is not None:
        patches = torch.zeros(_SIDE * _SIDE, first_weight.shape[1:].numel(), dtype=dtype)
        yield (patches, torch.tensor([[1, _SIDE, _SIDE]])), {}
    config = getattr(model, "config", None)
    if "timestep" not in names or not isinstance(config, Mapping):
        return

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    conditions = {"timestep": zeros(rows), "img_ids": zeros(tokens, 3), "txt_ids": zeros(tokens, 3)}
    text_width = next(filter(None, map(config.get, _TEXT_WIDTHS)), None)
    if text_width:
        conditions["encoder_hidden_states"] = zeros(
            rows, tokens, text_width if isinstance(text_width, int) else text_width[0]
        )
    if config.get("pooled_projection_dim"):
        conditions["pooled_projections"] = zeros(rows, config["pooled_projection_dim"])
    if config.get("guidance_embeds"):
        conditions["guidance"] = zeros(rows)
    if config.get("num_class_embeds") or not text_width:
        conditions["class_labels"] = torch.zeros(rows, dtype=torch.long)
    conditions = {name: value for name, value in conditions.items() if name in names}
    channels, side = config.get("in_channels") or 4, config.get("sample_size") or _IMAGE_SIZES[0]
    sides = (side, side) if isinstance(side, int) else side
    for shape in ((channels, *sides), (tokens, channels), (channels, 1, *sides), (1, channels, *sides)):
        yield (zeros(rows, *shape),), conditions
        yield (zeros(rows, *shape),), {name: value for name, value in conditions.items() if name != "class_labels"}


def _main_input(config: Any, name: str, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Images, a spectrogram, a waveform or tokens."""
    rows = len(ids)
    if name == "pixel_values":
        size = getattr(config, "image_size", None) or 224
        sides = (size, size) if isinstance(size, int) else size
        return torch.zeros(rows, getattr(config, "num_channels", 3), *sides, dtype=dtype)
    if name == "input_features":
        frames = 2 * getattr(config, "max_source_positions", 32)
        return torch.zeros(rows, getattr(config, "num_mel_bins", 80), frames, dtype=dtype)
    if name == "input_values":
        return torch.zeros(rows, 4000, dtype=dtype)
    return ids


def _from_weights(model: nn.Module, ids: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Guesses at the first argument, from what the first few weights could be applied to."""
    rows, tokens = ids.shape
    if any(isinstance(module, nn.Embedding) for module in model.modules()):
        yield ids
    shapes = [weight.shape for weight in model.parameters() if weight.ndim > 1][:_MATRICES_TO_TRY]
    for _, channels, *kernel in shapes:
        if kernel:  # it may be a convolution's
            for size in _IMAGE_SIZES:
                yield torch.zeros(rows, channels, *(size for _ in kernel), dtype=dtype)
    widths = []
    for shape in shapes:
        widths += [shape[-1], shape[0]]
    for width in dict.fromkeys(widths):
        yield torch.zeros(rows, tokens, width, dtype=dtype)
        yield torch.zeros(rows, width, dtype=dtype)
        yield torch.zeros(rows, tokens, tokens, width, dtype=dtype)
    yield ids
