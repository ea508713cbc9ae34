"""``quantization_config=``: quantize each weight as it is read, so that no rank holds more than one of them whole."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from autotp.checkpoint.stored import Stored
from autotp.core import transformers_internals
from autotp.core.errors import UsageError
from autotp.core.mesh import local_device
from autotp.ops.quantized import converting
from autotp.ops.quantized.converting import Format


def quantize_while_reading(model: Any, sources: dict[str, Stored], config: Any) -> None:
    """The model is on the meta device. Its linear layers and their ``sources`` are changed in place."""
    if getattr(config, "load_in_4bit", False):
        quantize, skipped = functools.partial(_to_four_bits, config), config.llm_int8_skip_modules
    elif getattr(config, "quant_method", None) == "torchao":
        quantize, skipped = functools.partial(_by_torchao, config), config.modules_to_not_convert
    else:
        raise UsageError(
            f"this {type(config).__name__} is not supported. Pass BitsAndBytesConfig(load_in_4bit=True), or a "
            "TorchAoConfig of Int8WeightOnlyConfig or Float8WeightOnlyConfig"
        )
    for path, layer in transformers_internals.layers_to_quantize(model, skipped):
        name = f"{path}.weight"
        if name in sources:
            form = quantize(
                torch.ones(1, layer.in_features, dtype=layer.weight.dtype), name
            )  # one row shows the format
            converting.make_quantized(layer, form._replace(shape=layer.weight.shape), with_values=False)
            vars(layer)["compute_dtype"] = getattr(config, "bnb_4bit_compute_dtype", None)
            read = functools.partial(_read_packed, quantize, sources[name], name)
            sources[name] = Stored.computed(layer.weight.shape, torch.uint8, read)


def _read_packed(quantize: Any, stored: Stored, name: str) -> Tensor:
    return quantize(stored.whole().to(local_device()), name).packed()


def _to_four_bits(config: Any, weight: Tensor, name: str) -> Format:
    import bitsandbytes  # it is optional

    options = {"quant_type": config.bnb_4bit_quant_type, "compress_statistics": config.bnb_4bit_use_double_quant}
    return converting.of_four_bits(*bitsandbytes.functional.quantize_4bit(weight, **options), name)


def _by_torchao(config: Any, weight: Tensor, name: str) -> Format:
    from torchao.quantization import quantize_  # it is optional

    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    quantize_(layer, config.quant_type)
    form = converting.format_of(layer.weight, name)
    if form is None:
        raise UsageError(
            f"{type(config.quant_type).__name__} leaves {name} unquantized. Add it to modules_to_not_convert"
        )
    return form
