"""Refuse Liger's patches where they would be given shards, or could only be given gathered tensors."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals

REMEDY = "autotp already fuses the norms, the activations and the loss, and splits them"


def refuse_liger(model: nn.Module) -> None:
    """Raise if a model that is about to be split runs one of Liger's kernels."""
    for name, module in model.named_modules():
        if _is_ligers(type(module)) or _is_ligers(module.forward):
            raise _refusal(f"{name or type(module).__name__} runs a kernel of Liger's, which cannot be split")
    sources = {type(module).__module__ for module in model.modules()}
    for source in sources & sys.modules.keys():
        if _is_ligers(vars(sys.modules[source]).get("apply_rotary_pos_emb")):
            raise _refusal(f"{source} has been patched with a kernel of Liger's, which cannot be split")


def refuse_later_patch(model: nn.Module) -> None:
    """Have each call raise if Liger has patched the model since.

    Such a patch replaces the model's forward, which would then read bare shards.
    """
    if _check_forward not in internals.forward_pre_hooks(model):
        model.register_forward_pre_hook(_check_forward)


def _check_forward(model: nn.Module, args: Any) -> None:
    is_sharded = "_autotp" in vars(model)
    if is_sharded and _is_ligers(model.forward) and not _is_ligers(type(model).forward):
        raise _refusal(f"Liger has replaced the forward of this {type(model).__name__}, which is sharded")


def _is_ligers(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("liger_kernel.")


def _refusal(problem: str) -> UsageError:
    return UsageError(f"{problem}. Leave out apply_liger_kernel_to_* and AutoLigerKernelForCausalLM: {REMEDY}")
