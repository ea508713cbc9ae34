"""Recognise the libraries' quantized weights, by their attributes, and bring them into autotp's form."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.layout import mark_as_packed
from autotp.core.model_copy import copy_structure
from autotp.passes import torch_internals as internals

from .linear import QuantizedLinear, pack, packed_shape

_SUPPORTED = "autotp splits bitsandbytes' 4-bit linear layers, and torchao's int8 and float8 weight-only ones"
_OTHER_LIBRARIES = ("bitsandbytes", "auto_gptq", "gptqmodel", "awq", "hqq", "optimum", "compressed_tensors", "aqlm")
_ROW_BLOCK = 64  # a scale for a whole row is repeated for each block of this size


class Format(NamedTuple):
    kind: str
    block: int
    shape: torch.Size  # of the matrix
    stored_as: torch.dtype
    packed: Callable[[], Tensor]


def format_of(weight: Any, name: str) -> Format | None:
    """``None`` for a weight that is not quantized."""
    library = type(weight).__module__.partition(".")[0]
    if library == "bitsandbytes" and getattr(weight, "quant_state", None) is not None:
        return of_four_bits(weight.data, weight.quant_state, name)
    is_torchao = library == "torchao" and not weight.requires_grad  # float8 training has weights that are trained
    if is_torchao and _has_a_scale_for_each_row(weight):
        return _of_one_byte(weight)
    if is_torchao or library in _OTHER_LIBRARIES:
        raise UsageError(f"{name} is a {type(weight).__name__} of {library}. {_SUPPORTED}")
    return None


def of_four_bits(data: Tensor, state: Any, name: str) -> Format:
    import bitsandbytes  # whoever has made the state has it

    if getattr(state, "packing_format_for_cpu", False):
        raise UsageError(
            f"bitsandbytes has rearranged {name} for inference on a CPU. Compile the model before using it"
        )
    require_whole_blocks(name, state.shape, state.blocksize)

    def packed() -> Tensor:
        scales = state.absmax
        if state.nested:  # the scales are quantized too, in blocks that no cut would respect
            scales = bitsandbytes.functional.dequantize_blockwise(scales, state.state2) + state.offset
        return pack(data.view(torch.uint8).view(state.shape[0], -1, state.blocksize // 2), scales)

    return Format(state.quant_type, state.blocksize, torch.Size(state.shape), state.dtype, packed)


def require_whole_blocks(name: str, shape: torch.Size, block: int) -> None:
    if shape[1] % block:
        raise UsageError(
            f"a row of {name} has {shape[1]} elements, which are not whole blocks of {block}. Leave it unquantized"
        )


def _has_a_scale_for_each_row(weight: Any) -> bool:
    codes, scales = getattr(weight, "qdata", None), getattr(weight, "scale", None)
    if codes is None or scales is None or codes.shape != weight.shape or codes.ndim != 2 or codes.itemsize != 1:
        return False
    changes_inputs = any(getattr(weight, name, None) is not None for name in ("act_quant_kwargs", "act_pre_scale"))
    zero_point = getattr(weight, "zero_point", None)
    is_symmetric = zero_point is None or not zero_point.any()
    return is_symmetric and not changes_inputs and scales.shape in ((len(codes), 1), (len(codes),), (1, 1))


def _of_one_byte(weight: Any) -> Format:
    outputs, inputs = weight.shape
    block = math.gcd(inputs, _ROW_BLOCK)

    def packed() -> Tensor:
        codes = weight.qdata.contiguous().view(outputs, -1, block)
        return pack(codes, weight.scale.reshape(-1, 1).expand(codes.shape[:2]))

    return Format(str(weight.qdata.dtype).removeprefix("torch."), block, weight.shape, weight.dtype, packed)


def make_quantized(layer: nn.Module, form: Format, with_values: bool = True) -> None:
    """Turn a linear layer into a ``QuantizedLinear``, in place."""
    shape = packed_shape(form.shape, form.kind, form.block)
    packed = form.packed() if with_values else torch.empty(shape, dtype=torch.uint8, device="meta")
    internals.parameter_table(layer)["weight"] = mark_as_packed(nn.Parameter(packed, requires_grad=False))
    layer.__class__ = QuantizedLinear
    vars(layer).update(kind=form.kind, block=form.block, stored_as=form.stored_as)
    vars(layer).setdefault("compute_dtype", None)
    for name in ("quant_state", "extra_repr"):  # they would keep, or describe, the old weight
        vars(layer).pop(name, None)


def unwrap_for_fsdp(model: nn.Module) -> None:
    """torchao's ``enable_fsdp_float8_all_gather`` wraps a weight in FSDP2's hooks, which hide its memory from ZeRO.

    The layer casts a plain weight to the same bytes. Each parameter stays the object that it is, for optimizers' sake.
    """
    for weight in model.parameters():
        cls = type(weight)
        if cls.__module__.startswith("torchao.") and cls.__name__ == "WeightWithDynamicFloat8CastTensor":
            attributes = vars(weight)
            plain = nn.Parameter(attributes["_tensor"].detach(), weight.requires_grad)
            for name in ("_tensor", "_linear_mm_config", "_dtype", "_precomputed_scale", "_is_param"):
                attributes.pop(name, None)
            internals.swap_contents(weight, plain)


def convert(model: nn.Module, with_values: bool = True) -> None:
    """Convert every quantized layer, or refuse the model before anything has changed."""
    found = []
    for path, layer in model.named_modules():
        for name, weight in layer.named_parameters(path, recurse=False):
            form = format_of(weight, name)
            if form and not (isinstance(layer, nn.Linear) and weight is layer.weight):
                raise UsageError(f"{name} is quantized, and is not the weight of a linear layer. {_SUPPORTED}")
            found += [(layer, form)] if form else []
        if getattr(layer, "lora_magnitude_vector", None) and any(format_of(each, path) for each in layer.parameters()):
            raise UsageError(f"DoRA reads the quantized weight of {path}, which autotp would split. Use plain LoRA")
        library = type(layer).__module__.partition(".")[0]
        if library in _OTHER_LIBRARIES[1:] and not any(layer.children()):
            raise UsageError(f"{path} is a {type(layer).__name__} of {library}. {_SUPPORTED}")
    while found:  # one at a time, so that each old weight is freed
        make_quantized(*found.pop(), with_values)


def converted_outline(model: nn.Module) -> nn.Module:
    """The model as it would be split. It is itself left as it is."""
    if not any(format_of(weight, name) for name, weight in model.named_parameters()):
        return model
    outline = copy_structure(model, lambda tensor: tensor)
    convert(outline, with_values=False)
    return outline
