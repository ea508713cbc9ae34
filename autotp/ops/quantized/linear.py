"""The linear layer of such a weight. It is widened only for the length of one product, in forward and in backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.ops.user_rules import register_rule

_SCALE_BYTES = torch.float32.itemsize
FOUR_BIT_KINDS = ("nf4", "fp4")


def pack(codes: Tensor, scales: Tensor) -> Tensor:
    """``codes`` has the shape (outputs, blocks, bytes), and ``scales`` one number for each block."""
    scale_bytes = scales.float().reshape(*codes.shape[:2], 1).contiguous().view(torch.uint8)
    return torch.cat([codes.view(torch.uint8), scale_bytes], 2)


def packed_shape(shape: torch.Size, kind: str, block: int) -> tuple[int, int, int]:
    return shape[0], shape[1] // block, (block // 2 if kind in FOUR_BIT_KINDS else block) + _SCALE_BYTES


def _block_size(packed: Tensor, kind: str) -> int:
    return (packed.shape[2] - _SCALE_BYTES) * (2 if kind in FOUR_BIT_KINDS else 1)


def widened(packed: Tensor, kind: str, stored_as: torch.dtype) -> Tensor:
    """The matrix. ``kind`` is one of the 4-bit ones, or the name of a torch type of one byte."""
    codes = packed[..., :-_SCALE_BYTES].contiguous()
    scales = packed[..., -_SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    block = _block_size(packed, kind)
    shape = [packed.shape[0], packed.shape[1] * block]
    if kind not in FOUR_BIT_KINDS:
        return (codes.view(getattr(torch, kind)).float() * scales).to(stored_as).view(shape)
    return torch.ops.bitsandbytes.dequantize_4bit(codes.view(-1, 1), scales.view(-1), block, kind, shape, stored_as)


@torch.library.custom_op("autotp_quantized::product", mutates_args=())
def product(x: Tensor, packed: Tensor, kind: str, stored_as: torch.dtype) -> Tensor:
    """``x`` ends in (blocks, elements of a block)."""
    return x.flatten(-2) @ widened(packed, kind, stored_as).to(x.dtype).T


@torch.library.custom_op("autotp_quantized::product_backward", mutates_args=())
def product_backward(grad: Tensor, packed: Tensor, kind: str, stored_as: torch.dtype) -> Tensor:
    return (grad @ widened(packed, kind, stored_as).to(grad.dtype)).unflatten(-1, (packed.shape[1], -1))


@product.register_fake
def _(x: Tensor, packed: Tensor, kind: str, stored_as: torch.dtype) -> Tensor:
    return x.new_empty(*x.shape[:-2], packed.shape[0])


@product_backward.register_fake
def _(grad: Tensor, packed: Tensor, kind: str, stored_as: torch.dtype) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], packed.shape[1], _block_size(packed, kind))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, ctx.kind, ctx.stored_as = inputs
    ctx.save_for_backward(packed)


def _backward(ctx: Any, grad: Tensor) -> Any:
    return product_backward(grad, *ctx.saved_tensors, ctx.kind, ctx.stored_as), None, None, None


product.register_autograd(_backward, setup_context=_save)
register_rule(product, "...k_,nk_->...n; sum k")
register_rule(product_backward, "...n,nk_->...k_; sum n")


class QuantizedLinear(nn.Linear):
    """A layer is given this class in place. PEFT takes it for a linear layer, and puts its adapters beside it."""

    kind: str
    block: int
    stored_as: torch.dtype  # the type that its library widens the weight to
    compute_dtype: torch.dtype | None  # of the product, if not that of its input

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        given = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        blocks = x.to(self.compute_dtype or given).unflatten(-1, (-1, self.block))
        output = product(blocks, self.weight, self.kind, self.stored_as).to(given)
        return output if self.bias is None else output + self.bias.to(given)


def require_unquantized(module: nn.Module, what: str) -> None:
    if any(isinstance(inner, QuantizedLinear) for inner in module.modules()):
        raise UsageError(
            f"{what} is not possible with quantized weights in a parallel model. "
            "Train plain LoRA, save the adapter, and apply that to the original model"
        )
