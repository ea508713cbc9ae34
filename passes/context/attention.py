"""Attention for a stripe of the queries, over all keys and values."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..call import Arguments, Call, named
from ..kernel_operands import run_kernel
from ..rules.attention_rules import by_heads
from ..rules.rule import Dims, Rule
from ..rules.table import rule_of
from .moves import Mover
from .stripes import Stripe

# The efficient kernel pads the rows of its statistics to a multiple of this.
_STATISTICS_ALIGNMENT = 32


def can_stripe_queries(call: Call) -> bool:
    """A causal call is made in blocks, for which a kernel could not redraw one dropout mask."""
    if not call["is_causal"]:
        return True
    has_mask = "attn_mask" in call.operands or "attn_bias" in call.operands
    return not (has_mask or call["dropout_p"]) and call["query"].shape[2] == call["key"].shape[2]


class _QueriesRule(Rule):
    """Its statistics may be longer than the queries, since a kernel pads them."""

    def repeats(self, factor: Any) -> dict[Any, int]:
        slots: list[Any] = [*self.call.operands, *range(len(self.call.results))]
        return {slot: 1 for slot in slots if self.dim_of(slot, factor) is not None}


def queries_rule(call: Call) -> Rule:
    """The rule that cuts the queries, ``q``. The gradients of keys and values are sums over them."""
    rows: Dims = [None, None, "q", None]
    operands = dict.fromkeys(("query", "attn_mask", "attn_bias", "out", "grad_out", "grad_out_"), rows)
    if not call.is_backward:
        statistics = call.results[1]
        has_statistics = statistics is not None and statistics.numel > 0
        return _QueriesRule(call, operands, [rows, rows[: statistics.ndim] if statistics and has_statistics else []])
    operands["logsumexp"] = rows[: call["logsumexp"].ndim]
    return _QueriesRule(call, operands, [rows, [], [], rows], linear=[["grad_out", "grad_out_"]], summed="q")


def run_on_queries(call: Call, stripe: Stripe, mover: Mover, args: Arguments) -> Any:
    """``args`` hold this rank's queries, and all keys and values. The results are those of the call's own kernel."""
    query, key, value = args["query"], args["key"], args["value"]
    if not call["is_causal"]:
        return run_kernel(call.op, args | {"max_q": query.shape[2]})
    place = (str(call.op), args["scale"], mover.group.rank, mover.group.size)
    if call.is_backward:
        grad_out = args["grad_out"] if "grad_out" in args else args["grad_out_"]
        grads = causal_attention_backward(grad_out, query, key, value, args["out"], args["logsumexp"], *place)
        return (*grads, None)[: len(call.results)]
    out, statistics = causal_attention(query, key, value, *place)
    if call.results[1] and call.results[1].ndim == 4:
        statistics = statistics[..., None]
    # The others are a generator's state and the like, which only the kernel's own backward would have read.
    absent = [None if isinstance(each.type, torch.TensorType) else 0 for each in internals.schema_of(call.op).returns]
    others = [query.new_zeros(x.sizes, dtype=x.dtype) if x else absent[n] for n, x in enumerate(call.results) if n > 1]
    return (out, statistics, *others)


class _Chunk(NamedTuple):
    """One of a stripe's two chunks, without its padding."""

    rows: slice  # of the stripe
    blocks: list[tuple[slice, bool]]  # the keys that it meets, and whether it meets them causally


def _chunks(rows: int, length: int, rank: int, ranks: int) -> Iterator[_Chunk]:
    size = rows // 2
    for first_row, number in ((0, rank), (size, 2 * ranks - 1 - rank)):
        start = number * size
        count = min(size, length - start)
        if count == 1:  # cuDNN refuses a block of one key. A lone query needs no mask, and it is never the first
            yield _Chunk(slice(first_row, first_row + 1), [(slice(0, start + 1), False)])
        elif count > 1:
            earlier = [(slice(0, start), False)] if start else []
            yield _Chunk(slice(first_row, first_row + count), [(slice(start, start + count), True), *earlier])


def _run_block(kernel: str, **given: Any) -> Any:
    """The kernels differ in their arguments. Each takes those of ``given`` that it has, and no mask or dropout."""
    op = operator.attrgetter(kernel)(torch.ops)
    given |= {"dropout_p": 0.0, "compute_log_sumexp": True, "grad_input_mask": [True, True, True, False]}
    return run_kernel(op, {name: given.get(name, default) for name, default in named(op, [], {}).items()})


def _empty_results(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, rows, _ = query.shape
    out = query.new_empty(batch, rows, heads, value.shape[-1]).transpose(1, 2)
    return out, query.new_empty(batch, heads, rows, dtype=torch.promote_types(query.dtype, torch.float32))


def in_blocks(
    query: Tensor, key: Tensor, value: Tensor, kernel: str, scale: float | None, rank: int, ranks: int
) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp. It is one op so that all ranks have the same graph."""
    out, statistics = (result.zero_() for result in _empty_results(query, value))
    for rows, blocks in _chunks(query.shape[2], key.shape[2], rank, ranks):
        parts = []
        for keys, is_causal in blocks:
            operands = {"query": query[:, :, rows], "key": key[:, :, keys], "value": value[:, :, keys]}
            part, log_sum_exp, *_ = _run_block(kernel, **operands, is_causal=is_causal, scale=scale)
            parts.append((part, log_sum_exp.flatten(2)[:, :, : part.shape[2]]))
        total, log_total = parts[0]
        for part, log_sum_exp in parts[1:]:
            share = torch.sigmoid(log_sum_exp - log_total)[..., None]
            total = torch.lerp(total.to(share.dtype), part.to(share.dtype), share)
            log_total = torch.logaddexp(log_total, log_sum_exp)
        out[:, :, rows], statistics[:, :, rows] = total, log_total
    return out, statistics


causal_attention = torch.library.custom_op("autotp_graph::causal_attention", in_blocks, mutates_args=())


@causal_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_results(query, value)


def in_blocks_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    kernel: str,
    scale: float | None,
    rank: int,
    ranks: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of these queries, and their terms of the gradients of all keys and values."""
    grad_query, grad_key, grad_value = (x.new_zeros(x.shape) for x in (query, key, value))
    unused_state = query.new_zeros((), dtype=torch.long)
    for rows, blocks in _chunks(query.shape[2], key.shape[2], rank, ranks):
        count = rows.stop - rows.start
        statistics = logsumexp[:, :, rows].contiguous()
        if "efficient" in kernel:
            statistics = torch.constant_pad_nd(statistics, (0, -count % _STATISTICS_ALIGNMENT), torch.inf)
        given = dict.fromkeys(("grad_out", "grad_out_"), grad_out[:, :, rows])
        given |= {"query": query[:, :, rows], "out": out[:, :, rows], "logsumexp": statistics}
        given |= dict.fromkeys(("philox_seed", "philox_offset"), unused_state)
        for keys, is_causal in blocks:
            given |= {"key": key[:, :, keys], "value": value[:, :, keys]}
            sizes = {"max_q": count, "max_k": keys.stop - keys.start}
            grads = _run_block(kernel, **given, **sizes, is_causal=is_causal, scale=scale)
            grad_query[:, :, rows] += grads[0]
            grad_key[:, :, keys] += grads[1]
            grad_value[:, :, keys] += grads[2]
    return grad_query, grad_key, grad_value


causal_attention_backward = torch.library.custom_op(
    "autotp_graph::causal_attention_backward", in_blocks_backward, mutates_args=()
)


@causal_attention_backward.register_fake
def _(grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


# tp cuts these as it does the kernels inside. A key head that ranks share gets a term of its gradient from each.
rule_of("autotp_graph::causal_attention", "autotp_graph::causal_attention_backward")(by_heads)
