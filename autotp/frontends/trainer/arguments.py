"""What autotp takes from ``TrainingArguments``, and from a DeepSpeed config beside them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from autotp.core import transformers_internals
from autotp.core.errors import UsageError
from autotp.frontends.deepspeed.config import Config, Source
from autotp.frontends.deepspeed.reading import is_auto, load
from autotp.ops import liger


def take_over(args: Any) -> Source | None:
    """Have the arguments describe plain ranks, and return the DeepSpeed config that they named."""
    if args.fsdp or args.parallelism_config:
        raise UsageError("autotp shards the model itself, so leave fsdp and parallelism_config out")
    if getattr(args, "auto_find_batch_size", False):
        raise UsageError("auto_find_batch_size would shrink the batch on one rank alone. Set the size yourself")
    if getattr(args, "use_liger_kernel", False):
        raise UsageError(f"use_liger_kernel would replace the sharded model's forward. Leave it out: {liger.REMEDY}")
    source = args.deepspeed
    if source:
        transformers_internals.forget_deepspeed_config(args)
    unaware = args.device.type == "cpu" and "RANK" in os.environ and not args.use_cpu  # each would act as the first
    if source or unaware:
        args.use_cpu |= unaware
        transformers_internals.set_up_devices_again(args)
    return source


def _auto_keys(block: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in block.items():
        if isinstance(value, Mapping):
            yield from _auto_keys(value, f"{prefix}{key}.")
        elif is_auto(value):
            yield prefix + key


def settings(source: Source | None, args: Any, steps: int = 0) -> Config:
    """The config, with each ``"auto"`` filled in. A value that contradicts the arguments is refused."""
    shared = {
        "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", args.per_device_train_batch_size),
        "gradient_accumulation_steps": ("gradient_accumulation_steps", args.gradient_accumulation_steps),
        "gradient_clipping": ("max_grad_norm", args.max_grad_norm),
        "bf16.enabled": ("bf16", args.bf16),
        "fp16.enabled": ("fp16", args.fp16),
    }
    blocks = {
        "optimizer.params.lr": ("learning_rate", args.learning_rate),
        "optimizer.params.betas": ("adam_beta1 and adam_beta2", (args.adam_beta1, args.adam_beta2)),
        "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
        "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
        "scheduler.params.warmup_max_lr": ("learning_rate", args.learning_rate),
    }
    if steps:
        blocks["scheduler.params.total_num_steps"] = ("the number of steps", steps)
        blocks["scheduler.params.warmup_num_steps"] = ("warmup_steps", max(args.get_warmup_steps(steps), 1))
    data = load(source) if source else {}
    filled = shared | {key: blocks[key] for key in _auto_keys(data) if key in blocks}
    config = Config(data, {key: value for key, (_, value) in filled.items()})
    for key, (name, value) in (shared | blocks).items():
        given = config.given.get(key, value)
        if (tuple(given) if isinstance(given, list) else given) != value:
            raise UsageError(f'{key} is {given} in the DeepSpeed config and {name} is {value}. Set the first to "auto"')
    return config
