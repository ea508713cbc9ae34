"""Rules for the fused attention kernels. Each is cut by heads, the factor ``h``."""

from __future__ import annotations

from ..call import Call, Spec
from .rule import Dims, Part, Rule
from .table import rule_of

# Kernels that take (batch, heads, tokens, width).
HEADS_FIRST = [
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_cudnn_attention_backward",
]
FLEX = ["flex_attention", "flex_attention_backward"]
# Kernels that take (batch, tokens, heads, width), or packed rows without the batch.
_TOKENS_FIRST = [
    "_flash_attention_forward",
    "_flash_attention_backward",
    "torch_attn::_varlen_attn",
    "torch_attn::_varlen_attn_backward",
    "flash_attn::_flash_attn_forward",
    "flash_attn::_flash_attn_backward",
    "flash_attn::_flash_attn_varlen_forward",
    "flash_attn::_flash_attn_varlen_backward",
]
ATTENTION = frozenset([*HEADS_FIRST, *FLEX, *_TOKENS_FIRST])

# The operands of the kernels that take tokens first, under the names that the libraries give them.
_QUERY_LIKE = ("query", "q", "qv", "out", "grad_out", "dout", "dq")
_KEY_LIKE = ("key", "k", "value", "v", "dk", "dv")
_STATISTICS = ("logsumexp", "lse", "softmax_lse")
_ONE_A_HEAD = ("alibi_slopes", "s_aux", "sinks")
_ONE_A_KEY_HEAD = ("q_descale", "k_descale", "v_descale")
_NO_HEADS = ("cu_seq", "cum_seq", "seqused", "sequed", "leftpad", "block_table", "page_table", "rng_state", "unused")


def query_and_key(call: Call) -> tuple[Spec, Spec]:
    return (call["query"], call["key"]) if "query" in call.operands else (call["q"], call["k"])


def key_length(call: Call) -> int:
    """How many keys a query meets. For packed rows it is an upper bound."""
    _, key = query_and_key(call)
    return key.shape[-3] if call.name in _TOKENS_FIRST else key.shape[-2]


def key_heads(heads: object, groups: object) -> Part | str | None:
    """The factor of the key heads, each of which serves a group of query heads. ``None`` if that is not known."""
    if not (isinstance(heads, int) and isinstance(groups, int)) or heads % groups:
        return None
    return "h" if groups == heads else Part("h", repeat=heads // groups)


def _heads_second(spec: Spec | None) -> Dims:
    """Seeds and offsets have fewer dimensions, and no heads."""
    if spec is None or spec.ndim <= 2:
        return []
    return [None, "h"] + [None] * (spec.ndim - 2)


def _heads_first_operands(call: Call) -> dict[str, Dims] | None:
    query, key = query_and_key(call)
    if query.ndim != 4 or call["value"].shape[1] != key.shape[1]:
        return None
    group = key_heads(query.shape[1], key.shape[1])
    if group is None:
        return None
    heads, groups = [None, "h", None, None], [None, group, None, None]
    operands: dict[str, Dims] = {"key": groups, "value": groups}
    operands |= dict.fromkeys(("query", "attn_mask", "attn_bias", "out", "grad_out", "grad_out_"), heads)
    return operands | {name: _heads_second(call.operands.get(name)) for name in ("logsumexp", "grad_logsumexp")}


@rule_of(*HEADS_FIRST)
def by_heads(call: Call) -> Rule | None:
    """The rule of a kernel that takes its heads before its tokens."""
    operands = _heads_first_operands(call)
    if operands is None:
        return None
    if not call.is_backward:
        return Rule(call, operands, [_heads_second(result) for result in call.results])
    results = [operands[name] for name in ("query", "key", "value", "attn_bias")]
    # The kernel redraws the forward's dropout mask from head positions, so both must see the same heads.
    pinned = "logsumexp" if call.arguments.get("dropout_p") else None
    return Rule(call, operands, results, linear=[["grad_out", "grad_out_"]], summed="h", pinned=pinned)


@rule_of(*FLEX)
def _flex(call: Call) -> Rule | None:
    """What the score and mask functions capture stays whole, so its gradient is a sum over the ranks' heads."""
    operands = _heads_first_operands(call)
    if operands is None:
        return None
    for name, spec in call.operands.items():
        if name.startswith("block_mask."):
            if spec.ndim < 3 or spec.shape[1] not in (1, call["query"].shape[1]):
                return None
            operands[name] = _heads_second(spec)
    if not call.is_backward:
        return Rule(call, operands, [_heads_second(result) for result in call.results])
    results = [operands[name] for name in ("query", "key", "value")]
    return Rule(call, operands, results, linear=[["grad_out", "grad_logsumexp"]], summed="h")


@rule_of(*_TOKENS_FIRST)
def _flash(call: Call) -> Rule | None:
    """These libraries gain arguments with each release. A tensor that is not known here makes the op run whole."""
    query, key = query_and_key(call)
    group = key_heads(query.shape[-2], key.shape[-2])
    if group is None:
        return None
    heads, groups = ["h", None], [group, None]
    known: dict[str, Dims] = dict.fromkeys(_QUERY_LIKE + _STATISTICS, heads) | dict.fromkeys(_KEY_LIKE, groups)
    known |= dict.fromkeys(_ONE_A_HEAD, "h") | dict.fromkeys(_ONE_A_KEY_HEAD, (group,))
    if not all(name in known or name.startswith(_NO_HEADS) for name in call.operands):
        return None
    if not call.is_backward:
        extras = [_extra_result(call, index) for index in range(2, len(call.results))]
        return Rule(call, known, [heads, heads, *extras])
    if "dout" in call.operands:  # it returns row sums, and writes the gradients
        results = [heads, *(known[name] for name in ("dq", "dk", "dv") if name in call.operands)]
    else:
        results = [heads, groups, groups]
    if len(results) != len(call.results):
        return None
    statistics = next(name for name in _STATISTICS if name in call.operands)
    pinned = statistics if call.arguments.get("dropout_p") else None
    return Rule(call, known, results, linear=[["grad_out", "dout"]], summed="h", pinned=pinned)


def _extra_result(call: Call, index: int) -> Dims:
    """A generator's state has no heads. Probabilities and partial outputs have, and so have the latter's statistics."""
    spec = call.results[index]
    if spec is None or spec.ndim < 2:
        return []
    return ["h", None] if index == 3 else ["h", None, None]
