"""Check a model in bfloat16 on a CUDA device, under each attention kernel, against float32 on the CPU."""

import copy

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

import autotp

from . import compare

KERNELS = {"cuDNN": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION"}
TOLERANCE = 0.05  # of a gradient's norm, beyond twice what bfloat16 costs one device


def _on_device(batch):
    return {key: x.to("cuda", torch.bfloat16 if x.is_floating_point() else x.dtype) for key, x in batch.items()}


def _errors(model, exact):
    """Each gradient's distance from the exact one. Those that are only rounding are measured against the largest."""
    floor = 1e-2 * max(p.grad.norm() for p in exact.parameters() if p.grad is not None)
    errors = {}
    for (name, parameter), expected in zip(model.named_parameters(), exact.parameters(), strict=True):
        grads = [autotp.get_full_grad(parameter), expected.grad]
        found, wanted = (torch.zeros_like(expected) if grad is None else grad.to(expected) for grad in grads)
        errors[name] = float((found - wanted).norm() / max(wanted.norm(), floor))
    return errors


def _reaches_fused_attention(loss):
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return any(node.name().startswith("ScaledDotProduct") for node in seen)


def survey(exact, batch, kernel, compiled):
    """torch takes its plain kernel where this one does not fit. Flash takes no mask, so it reads the padding."""
    if kernel == "flash":
        batch = {key: x for key, x in batch.items() if not key.endswith("attention_mask")}
    alone, ours = (copy.deepcopy(exact).to("cuda", torch.bfloat16) for _ in range(2))
    exact = copy.deepcopy(exact).bfloat16().float()
    exact_loss, batch = compare.step(exact, batch), _on_device(batch)
    with sdpa_kernel([getattr(SDPBackend, KERNELS[kernel]), SDPBackend.MATH], set_priority=True):
        try:
            loss_alone = compare.loss_of(alone, batch)
            is_fused = _reaches_fused_attention(loss_alone)
            loss_alone.backward()
        except Exception as error:
            return {"unbuilt": f"{type(error).__name__}: {error}"[:100]}
        model = compare.compiled_copy(ours) if compiled else autotp.shard(ours, dist.get_world_size())
        compare.assert_close(compare.step(model, batch).cpu(), exact_loss, "loss", TOLERANCE)
    errors, rounding = _errors(model, exact), _errors(alone, exact)
    for name, error in errors.items():
        assert error <= TOLERANCE + 2 * rounding[name], f"{name}: error {error:.2f}, on one device {rounding[name]:.2f}"
    return {"error": max(errors.values()), "rounding": max(rounding.values()), "is_fused": is_fused}
