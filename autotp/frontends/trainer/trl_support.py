"""What trl's trainers need beyond transformers' ``Trainer``."""

from __future__ import annotations

import warnings
from typing import Any

from autotp.core import patches
from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh

from . import trl_distillation, trl_vllm
from .trl_heads import LogProbabilities, OnWholeTensors


def _trl_modules(trainer: type) -> list[str]:
    return [base.__module__ for base in trainer.__mro__ if base.__module__.startswith("trl.")]


def is_trl_trainer(trainer: type) -> bool:
    return bool(_trl_modules(trainer))


def install(trainer: type) -> tuple[type, ...]:
    """Wrap what this class of trainers uses. Returns the further bases that its subclass needs."""
    modules = _trl_modules(trainer)
    if trl_distillation.MODULE in modules:
        return (trl_distillation.Distilling,)
    if modules:
        patches.wrap("trl.trainer.utils._ChunkedLogProbFunction", LogProbabilities, OnWholeTensors)
    return ()


def check_precomputing(trainer: Any) -> None:
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        for module in _trl_modules(type(trainer)):
            patches.check_all(module)


def serve_vllm(trainer: Any) -> None:
    generation = getattr(trainer, "vllm_generation", None)
    if generation is not None:
        trl_vllm.send_whole_weights(generation, trainer.accelerator.mesh)


def count_prompts_by_groups(args: Any, mesh: Mesh) -> None:
    """The configs of GRPO and RLOO have multiplied by the world size, where only dp ranks see different prompts."""
    if mesh.same_batch.size == 1 or not getattr(args, "generation_batch_size", None):
        return
    size = args.per_device_train_batch_size * mesh["dp"].size * args.steps_per_generation
    if size % args.num_generations:
        raise UsageError(
            f"a tp group counts as one device, so {size} completions are generated at a time, which num_generations="
            f"{args.num_generations} does not divide. Raise per_device_train_batch_size or steps_per_generation"
        )
    if size != args.generation_batch_size and args.steps_per_generation != args.gradient_accumulation_steps:
        warnings.warn(
            f"autotp: a tp group counts as one device, so generation_batch_size is {size} and not "
            f"{args.generation_batch_size}. To choose it, set steps_per_generation, now {args.steps_per_generation}",
            stacklevel=2,
        )
    args.generation_batch_size = size
