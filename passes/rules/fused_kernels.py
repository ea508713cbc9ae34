"""The linear-attention and state-space kernels that autotp can split, as data, and their rules.

Their libraries offer them as Python functions, which the runtime turns into ops in the namespace ``NAMESPACE``.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..call import Call
from .attention_rules import key_heads
from .rule import Dims, Rule
from .table import rule_of

NAMESPACE = "autotp_kernels"


@dataclass(frozen=True)
class FusedKernel:
    """Dimensions are letters. The kernel treats each ``h``, a head or a channel, by itself; a ``g`` serves several.

    A tensor that may have several numbers of dimensions has a word for each.
    """

    module: str
    operands: Mapping[str, str]
    output_like: str  # the operand whose shape and type the output has
    state: str = ""  # the dimensions of the final state, which is float32. There is an "n" for each sequence
    state_flag: str = ""  # the argument that asks for it
    always_pair: bool = False  # without it, ``None`` is returned in its place
    unsupported: tuple[str, ...] = ()  # arguments that change what is returned

    def letters(self, operand: str, ndim: int) -> str | None:
        """The operand's word with this many dimensions, if it has one."""
        return next((word for word in self.operands[operand].split() if len(word) == ndim), None)


def _delta_rule(module: str, gate: str) -> FusedKernel:
    operands = {"q": "btgk", "k": "btgk", "v": "bthv", "g": gate, "beta": "bth", "initial_state": "nhkv"}
    return FusedKernel(
        module,
        operands | {"cu_seqlens": "c"},
        output_like="v",
        state="nhkv",
        state_flag="output_final_state",
        always_pair=True,
        unsupported=("return_intermediate_states", "state_v_first", "transpose_state_layout", "head_first"),
    )


KERNELS = {
    "chunk_gated_delta_rule": _delta_rule("fla.ops.gated_delta_rule", "bth"),
    "fused_recurrent_gated_delta_rule": _delta_rule("fla.ops.gated_delta_rule", "bth"),
    "chunk_kda": _delta_rule("fla.ops.kda", "bthk"),
    "fused_recurrent_kda": _delta_rule("fla.ops.kda", "bthk"),
    "causal_conv1d_fn": FusedKernel(
        "causal_conv1d",
        {"x": "bht", "weight": "hw", "bias": "h", "seq_idx": "bt", "initial_states": "bhs"},
        output_like="x",
        unsupported=("return_final_states",),
    ),
    "selective_scan_fn": FusedKernel(
        "mamba_ssm.ops.selective_scan_interface",
        {"u": "bht", "delta": "bht", "A": "hs", "B": "hs bst bgst", "C": "hs bst bgst"}
        | {"D": "h", "z": "bht", "delta_bias": "h"},
        output_like="u",
        state="nhs",
        state_flag="return_last_state",
    ),
    "mamba_chunk_scan_combined": FusedKernel(
        "mamba_ssm.ops.triton.ssd_combined",
        {"x": "bthp", "dt": "bth", "A": "h", "B": "btgs", "C": "btgs", "D": "h hp", "z": "bthp"}
        | {"dt_bias": "h", "initial_states": "nhps", "seq_idx": "bt"},
        output_like="x",
        state="nhps",
        state_flag="return_final_states",
        unsupported=("return_varlen_states",),
    ),
}


@rule_of(*(f"{NAMESPACE}::{name}" for name in KERNELS))
@rule_of(*(f"{NAMESPACE}::{name}_backward" for name in KERNELS))
def _by_heads(call: Call) -> Rule | None:
    """Backward takes the results' gradients, and returns one for each floating-point operand."""
    kernel = KERNELS[call.name.removeprefix(f"{NAMESPACE}::").removesuffix("_backward")]
    given = {name: call.operands[name] for name in kernel.operands if name in call.operands}
    words = {name: kernel.letters(name, spec.ndim) or "" for name, spec in given.items()}
    heads_dim = words[kernel.output_like].index("h")
    heads = given[kernel.output_like].shape[heads_dim]
    operands: dict[str, Dims] = {}
    for name, word in words.items():
        group = key_heads(heads, given[name].shape[word.index("g")]) if "g" in word else "h"
        if group is None:
            return None
        factors = {"h": "h", "g": group}  # every other letter is needed whole
        operands[name] = [factors.get(letter) for letter in word]
    state = ["h" if letter == "h" else None for letter in kernel.state]
    results = [operands[kernel.output_like], state]
    if not call.is_backward:
        return Rule(call, operands, results)
    gradients = [operands[name] for name, spec in given.items() if spec.dtype.is_floating_point]
    operands |= {"grads.0": results[0], "grads.1": results[1]}
    return Rule(call, operands, gradients, linear=[["grads.0", "grads.1"]], summed="h")
