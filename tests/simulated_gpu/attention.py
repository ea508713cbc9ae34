"""The three fused attention kernels, with the layouts that they return and the contracts that they have.

The contracts are those of torch's aten/src/ATen/native: transformers/cuda/attention.cu and attention_backward.cu for
all three, and the files that each section names.
"""

import ctypes

import torch
import torch.nn.functional as F

from .attention_math import Attention, causal_bias, new_seed
from .stand_in import is_aligned, require, stand_in

HALVES = (torch.float16, torch.bfloat16)


def _require_operands(query, key, value, dtypes):
    require(query.dtype in dtypes, f"this attention kernel does not take {query.dtype}")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(len(query) == len(key) == len(value), "query, key and value must have the same batch size")
    require(query.shape[3] == key.shape[3] and key.shape[2] == value.shape[2], "the key's shape does not fit")
    for operand in (query, key, value):
        require(operand.numel(), "an operand of attention is empty")
        require(query.shape[1] % operand.shape[1] == 0, "the number of key heads must divide that of query heads")
        require(operand.stride(3) == 1, "an operand of attention must have a contiguous last dimension")
        require(is_aligned(operand), f"an operand of attention is not correctly aligned: {operand.stride()}")


def _require_saved(grad, query, value, output, statistics):
    shape = (*query.shape[:3], value.shape[3])
    require(grad.shape == output.shape == shape, f"the output and its gradient must have the shape {shape}")
    require(grad.dtype == output.dtype == query.dtype, "the output and its gradient must have the query's dtype")
    require(statistics.dtype == torch.float32, "the log-sum-exp must be float32")


def _causal(query, key, is_causal, from_the_end=False):
    return causal_bias(query.shape[2], key.shape[2], from_the_end) if is_causal else None


def _stored_like(operands, values):
    return [torch.empty_like(operand).copy_(each) for operand, each in zip(operands, values, strict=False)]


# FlashAttention 2: flash_attn/flash_api.cpp. Its causal mask ends at the last key, unlike the others'.


def _require_flash(query, key, value):
    _require_operands(query, key, value, HALVES)
    require(key.shape == value.shape, "flash attention needs keys and values of one shape")
    require(query.shape[3] % 8 == 0 and query.shape[3] <= 256, "head_size must be a multiple of 8, and at most 256")


def _flash_state(seed):
    return torch.tensor([seed, 0], dtype=torch.uint64), torch.empty((), dtype=torch.uint64)


def _flash_forward(query, key, value, bias, dropout, scale):
    _require_flash(query, key, value)
    seed = new_seed(dropout)
    output, statistics = Attention(query, key, value, [bias], scale, dropout, seed).forward()
    return torch.empty_like(query).copy_(output), statistics, *_flash_state(seed), query.new_empty(0)


def _flash_backward(grad, query, key, value, output, statistics, bias, dropout, state, scale):
    _require_flash(query, key, value)
    _require_saved(grad, query, value, output, statistics)
    is_dense = statistics.shape == query.shape[:3] and statistics.is_contiguous()
    require(is_dense, "flash attention reads the log-sum-exp as contiguous, whatever its strides")
    attention = Attention(query, key, value, [bias], scale, dropout, state.tolist()[0] if dropout else 0)
    return _stored_like([query, key, value], attention.backward(grad, output, statistics))


@stand_in("_scaled_dot_product_flash_attention")
def flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    bias = _causal(query, key, is_causal, from_the_end=True)
    output, statistics, *rest = _flash_forward(query, key, value, bias, dropout, scale)
    return output, statistics, None, None, query.shape[2], key.shape[2], *rest


@stand_in("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad, query, key, value, output, statistics, *rest, scale=None):
    *_, dropout, is_causal, state, _ = rest
    bias = _causal(query, key, is_causal, from_the_end=True)
    return tuple(_flash_backward(grad, query, key, value, output, statistics, bias, dropout, state, scale))


def _packed_bias(query_ends, key_ends, longest, is_causal, *, window_size_left=None, window_size_right=None, **others):
    """For rows that are packed as (tokens, heads, width)."""
    is_simulated = query_ends is not None and all(option is None for option in others.values())
    require(is_simulated, "only packed rows with no cache and no slopes are simulated")
    for ends, most in zip((query_ends, key_ends), longest, strict=True):
        require(ends.dtype == torch.int32 and ends.is_contiguous(), "cu_seqlens must be contiguous int32")
        require(ends.diff().max() <= most, "a row is longer than max_seqlen, which sizes the kernel's grid")
    queries, keys = torch.arange(query_ends[-1])[:, None], torch.arange(key_ends[-1])
    query_rows, key_rows = torch.bucketize(queries, query_ends, right=True), torch.bucketize(keys, key_ends, right=True)
    ahead = (keys - key_ends[key_rows]) - (queries - query_ends[query_rows])
    left, right = (torch.inf if size in (None, -1) else size for size in (window_size_left, window_size_right))
    return torch.where(
        (query_rows == key_rows) & (-left <= ahead) & (ahead <= (0 if is_causal else right)), 0, -torch.inf
    )


def _as_one_row(*packed):
    return [tensor.transpose(0, 1)[None] for tensor in packed]


@stand_in("_flash_attention_forward")
def packed_flash(query, key, value, query_ends, key_ends, *rest, scale=None, **options):
    *longest, dropout, is_causal, _ = rest
    bias = _packed_bias(query_ends, key_ends, longest, is_causal, **options)
    output, statistics, *state = _flash_forward(*_as_one_row(query, key, value), bias, dropout, scale)
    return output[0].transpose(0, 1), statistics[0], *state


@stand_in("_flash_attention_backward")
def packed_flash_backward(grad, query, key, value, output, statistics, *rest, scale=None, **options):
    query_ends, key_ends, *longest, dropout, is_causal, state, _ = rest
    bias = _packed_bias(query_ends, key_ends, longest, is_causal, **options)
    operands = _as_one_row(grad, query, key, value, output)
    grads = _flash_backward(*operands, statistics[None], bias, dropout, state, scale)
    return tuple(each[0].transpose(0, 1) for each in grads)


# cuDNN: cudnn/MHA.cpp, and check_cudnn_tensor_shapes in transformers/cuda/sdp_utils.cpp

_cudnn_graphs = {}  # the strides that each backward graph was built with


def _require_cudnn(query, key, value, bias, dropout):
    _require_operands(query, key, value, HALVES)
    require(all(x.shape[3] % 8 == 0 and x.shape[3] <= 128 for x in (query, value)), "head_dim does not fit cuDNN")
    require(key.shape[2] != 1, "cuDNN's attention does not support a key length of 1")
    require(query.shape[2] != 1 or not dropout, "cuDNN's attention does not support a query length of 1 with dropout")
    if bias is not None:
        require(bias.dtype in (query.dtype, torch.float32), "cuDNN adds the bias, which cannot be a boolean mask")
        require(bias.ndim == 4 or bias.ndim == 2 or len(bias) in (1, len(query)), "cuDNN cannot expand this bias")


def _in_order_of(query, values):
    """A dense tensor whose dimensions lie in memory in the order of the query's."""
    order = sorted(range(4), key=lambda dim: -(query.stride(dim) or torch.inf))
    return torch.empty_permuted(values.shape, order, dtype=query.dtype).copy_(values)


@stand_in("_scaled_dot_product_cudnn_attention")
def cudnn(query, key, value, bias, wants_statistics, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    _require_cudnn(query, key, value, bias, dropout)
    seed, biases = new_seed(dropout), [bias, _causal(query, key, is_causal)]
    output, statistics = Attention(query, key, value, biases, scale, dropout, seed).forward()
    statistics = statistics[..., None] if wants_statistics else None
    lengths = query.shape[2], key.shape[2]
    return _in_order_of(query, output), statistics, None, None, *lengths, torch.tensor(seed), torch.tensor(0), None


@stand_in("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad, query, key, value, output, statistics, seed, offset, bias, *rest, scale=None):
    *_, queries, keys, dropout, is_causal = rest
    _require_cudnn(query, key, value, bias, dropout)
    _require_saved(grad, query, value, output, statistics)
    require((queries, keys) == (query.shape[2], key.shape[2]), "max_q and max_k size cuDNN's graph")
    require(output.stride(3) == 1 and is_aligned(output), "the output is not correctly aligned")
    require(statistics.is_contiguous(), "cuDNN reads the log-sum-exp as contiguous")
    grad = grad if grad.stride(3) == 1 else torch.empty_like(output).copy_(grad)
    graph = (*((x.shape, x.stride()) for x in (query, key, value, bias) if x is not None), query.dtype, is_causal)
    strides = [x.stride(dim) for x in (output, grad) for dim in range(4) if x.shape[dim] > 1]
    is_as_built = _cudnn_graphs.setdefault(graph, strides) == strides
    require(
        is_as_built, "cuDNN's cached graph has the strides of an earlier output or gradient, which its key leaves out"
    )
    biases = [bias, _causal(query, key, is_causal)]
    attention = Attention(query, key, value, biases, scale, dropout, int(seed))
    return tuple(_stored_like([query, key, value], attention.backward(grad, output, statistics.view(query.shape[:3]))))


# The memory-efficient kernel: mem_eff_attention/kernel_forward.h and kernel_backward.h

_STATISTICS_BLOCK = 32


def _require_efficient(query, key, value, bias):
    _require_operands(query, key, value, (*HALVES, torch.float32))
    require(query.shape[1] == key.shape[1] == value.shape[1], "the efficient kernel has no grouped heads")
    if bias is not None:
        require(bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
        require(bias.shape == (*query.shape[:3], key.shape[2]), f"attn_bias: wrong shape {tuple(bias.shape)}")
        require(bias.stride(3) == 1 and is_aligned(bias), f"attn_bias is not correctly aligned: {bias.stride()}")


def _tokens_first(values, dtype):
    return torch.empty_permuted(values.shape, (0, 2, 1, 3), dtype=dtype).copy_(values)


def _with_state_on_host(result):
    """Outside a graph, this kernel returns its random state in CPU tensors, without waiting for the device."""
    if torch.cuda.is_current_stream_capturing():
        return result
    state = [torch.tensor(ctypes.c_int64.from_address(each.data_ptr()).value) for each in result[2:]]
    return *result[:2], *state


@stand_in("_scaled_dot_product_efficient_attention", then=_with_state_on_host)
def efficient(query, key, value, bias, wants_statistics, dropout=0.0, is_causal=False, *, scale=None):
    _require_efficient(query, key, value, bias)
    seed, biases = new_seed(dropout), [bias, _causal(query, key, is_causal)]
    output, statistics = Attention(query, key, value, biases, scale, dropout, seed).forward()
    padded = F.pad(statistics, (0, -query.shape[2] % _STATISTICS_BLOCK), value=torch.inf)
    statistics = padded if wants_statistics else padded.new_empty(*query.shape[:2], 0)
    return _tokens_first(output, query.dtype), statistics, torch.tensor(seed), torch.tensor(0)


@stand_in("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    grad, query, key, value, bias, output, statistics, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    _require_efficient(query, key, value, bias)
    _require_saved(grad, query, value, output, statistics)
    batch, heads, queries, width = output.shape
    is_padded = statistics.shape == (batch, heads, queries + -queries % _STATISTICS_BLOCK)
    steps = [stride for stride, size in zip(statistics.stride(), (batch, heads), strict=False) if size > 1]
    require(is_padded and statistics.stride(2) == 1 and not any(x % 8 for x in steps), "LSE is not correctly aligned")
    if query.dtype in HALVES:  # in float32, torch multiplies the output by its gradient before the kernel
        has_assumed_rows = output.stride(3) == 1 and (queries == 1 or output.stride(2) == heads * width)
        require(has_assumed_rows, f"the kernel assumes the output's row stride, and would misread {output.stride()}")
    biases = [bias, _causal(query, key, is_causal)]
    attention = Attention(query, key, value, biases, scale, dropout, int(seed))
    *grads, of_bias = attention.backward(grad, output, statistics[..., :queries])
    keys = key.shape[2]
    of_bias = F.pad(of_bias.to(query.dtype), (0, -keys % 16))[..., :keys] if wanted[3] else None
    return *(_tokens_first(each, query.dtype) for each in grads), of_bias
