"""Ops whose CUDA kernels take or return other types than their CPU kernels do."""

import torch

from . import native
from .stand_in import require, stand_in

aten = torch.ops.aten


def _widened(tensor):
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _narrowed(tensors, like):
    return tuple(None if x is None else x.to(other.dtype) for x, other in zip(tensors, like, strict=True))


@stand_in("histc")
def histogram(values, bins=100, low=0, high=0):
    """CUDA counts integers too. Given no range, it reads one from the device."""
    if low == high:
        native.wait_for_stream_of_device(native.get_device())
    return torch.histc(values.double(), bins, low, high).to(values.dtype)


def _define_softmax(name):
    """CUDA can give float32 for float16."""
    forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward_data")
    stand_in(name)(lambda x, dim, widens: forward(x.float() if widens else x, dim, False))
    stand_in(f"{name}_backward_data")(lambda grad, y, dim, dtype: backward(grad, y, dim, y.dtype).to(dtype))


_define_softmax("_softmax")
_define_softmax("_log_softmax")


# CUDA keeps a norm's statistics in float32.


def _require_contiguous(*statistics):
    require(all(each.is_contiguous() for each in statistics), "a norm's backward reads its statistics as contiguous")


@stand_in("native_layer_norm")
def layer_norm(x, shape, weight, bias, eps):
    require(all(p is None or p.dtype == x.dtype for p in (weight, bias)), "a layer norm's operands must have one dtype")
    output, mean, inverse_deviation = aten.native_layer_norm(_widened(x), shape, _widened(weight), _widened(bias), eps)
    return output.to(x.dtype), mean, inverse_deviation


@stand_in("native_layer_norm_backward")
def layer_norm_backward(grad, x, shape, mean, inverse_deviation, weight, bias, wanted):
    _require_contiguous(mean, inverse_deviation)
    grads = aten.native_layer_norm_backward(
        _widened(grad), _widened(x), shape, mean, inverse_deviation, _widened(weight), _widened(bias), wanted
    )
    return _narrowed(grads, [x, weight, bias])


@stand_in("_fused_rms_norm")
def rms_norm(x, shape, weight, eps):
    wide = _widened(x.contiguous())
    squares = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    inverse_root = (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * inverse_root * (1 if weight is None else weight)).to(x.dtype), inverse_root


@stand_in("_fused_rms_norm_backward")
def rms_norm_backward(grad, x, shape, inverse_root, weight, wanted):
    _require_contiguous(inverse_root)
    grad, normalised = _widened(grad.contiguous()), x.contiguous() * inverse_root
    scaled = grad * (1 if weight is None else weight)
    along = (scaled * normalised).mean(list(range(-len(shape), 0)), keepdim=True)
    of_x = (scaled - normalised * along) * inverse_root if wanted[0] else None
    of_weight = (grad * normalised).reshape(-1, *shape).sum(0) if wanted[1] else None
    return _narrowed([of_x, of_weight], [x, weight])
