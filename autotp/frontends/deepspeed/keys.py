"""Every key of a DeepSpeed config, and what becomes of it here. docs/deepspeed.md lists the same.

A key leads to a function that reads its value, to the table of a block of keys, or to one of the three classes below.
These are tables and not pydantic models, because most keys are never read, and the refused ones differ in what is off.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Reader = Callable[[Any], Any]  # returns the checked value, or raises ValueError with what it expected


@dataclass(frozen=True)
class NoEffect:
    """Accepted with any value, because it tunes or reports on a mechanism that autotp does not have."""


@dataclass(frozen=True)
class OnlyIfOff:
    """Accepted only with a value that turns the feature off."""

    why: str
    off: tuple[Any, ...]


@dataclass(frozen=True)
class Alias:
    """An older spelling of a key in the same block."""

    key: str


def flag(value: Any) -> bool:
    spelling = str(value).lower()
    if spelling not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return spelling in ("true", "1")


def number(value: Any) -> float:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    raise ValueError("a number of at least 0")


def size(value: Any) -> int:
    """Sizes are often worked out as a share of something, and so written with a fraction."""
    return int(number(value))


def count(value: Any) -> int:
    if not number(value).is_integer():
        raise ValueError("a whole number")
    return size(value)


def count_or_off(value: Any) -> int:
    return 0 if value is False or str(value) == "-1" else count(value)


def positive(value: Any) -> int:
    if count(value) < 1:
        raise ValueError("a whole number of at least 1")
    return count(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value


def anything(value: Any) -> Any:
    return value


def one_of(*choices: str) -> Reader:
    def read(value: Any) -> str:
        for choice in choices:
            if str(value).lower() == choice.lower():
                return choice
        raise ValueError(f"one of {', '.join(choices)}")

    return read


def rates(value: Any) -> float | list[float]:
    """One learning rate, or one for each parameter group."""
    return [number(item) for item in value] if isinstance(value, (list, tuple)) else number(value)


def betas(value: Any) -> tuple[float, float]:
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        raise ValueError("two numbers")
    return number(value[0]), number(value[1])


def _no_effect(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), NoEffect())


def _refused(names: str, why: str, off: tuple[Any, ...] = (False,)) -> dict[str, Any]:
    return dict.fromkeys(names.split(), OnlyIfOff(why, off))


_DEVICE = one_of("none", "cpu", "nvme")
_STAGE_3 = {
    "prefetch_bucket_size": size,
    "param_persistence_threshold": size,
    "model_persistence_threshold": size,
    "max_live_parameters": size,
    "max_reuse_distance": size,
    **_no_effect("gather_16bit_weights_on_model_save module_granularity_threshold"),
    **_no_effect("use_all_reduce_for_fetch_params allgather_sequential"),
}
_OFFLOAD = {"device": _DEVICE, "nvme_path": text, "pin_memory": flag, "buffer_count": positive}
_ZERO = {
    "stage": count,
    "reduce_bucket_size": size,
    "allgather_bucket_size": size,
    "overlap_comm": flag,
    "ignore_unused_parameters": flag,
    "sub_group_size": size,
    **_STAGE_3,
    **{f"stage3_{key}": Alias(key) for key in _STAGE_3},
    "cpu_offload": flag,
    "cpu_offload_param": flag,
    "cpu_offload_params": Alias("cpu_offload_param"),
    "offload_optimizer": {
        **_OFFLOAD,
        **_no_effect("pipeline_read pipeline_write pipeline fast_init cpuadam_cores_perc"),
        **_refused("ratio", "all of the optimizer state is offloaded, or none", off=(1,)),
        **_refused("super_offload", "there is no special path for superchips"),
    },
    "offload_param": {**_OFFLOAD, **_no_effect("buffer_size max_in_cpu")},
    "zenflow": {
        "topk_ratio": number,
        "select_strategy": one_of("step", "epoch"),
        "select_interval": positive,
        "update_interval": positive,
        "full_warm_up_rounds": count,
        "overlap_step": flag,
        "auto_ratio": number,
        "steps_per_epoch": positive,
        **_no_effect("offload pt_reserved_cores_perc"),
    },
    **_no_effect("contiguous_gradients reduce_scatter allgather_partitions use_multi_rank_bucket_allreduce"),
    **_no_effect("round_robin_gradients parameter_alignment compute_grad_norm retain_gpu_grad_partition_until_step"),
    **_no_effect("stage3_gather_fp16_weights_on_model_save leaf_module memory_efficient_linear override_module_apply"),
    **_no_effect("elastic_checkpoint pipeline_loading_checkpoint log_trace_cache_warnings enable_sanity_checks"),
    **_no_effect("save_muon_momentum_buffer_in_memory cpu_offload_use_pin_memory load_from_fp32_weights"),
    **_no_effect("legacy_stage1 mics_hierarchical_params_gather"),
    "zero_hpz_partition_size": count_or_off,
    "mics_shard_size": count_or_off,
    **_refused(
        "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param",
        "communication is never lossy",
    ),
    **_refused("reflow", "the optimizer runs after backward"),
}
_MASTERS = "masters and optimizer state are float32"
_TYPE = one_of("fp32", "float32", "float", "fp16", "float16", "half", "bf16", "bfloat16")
_PLANNED = "the split is derived from the graph; pass plan= to override it"

KEYS: dict[str, Any] = {
    "train_batch_size": positive,
    "train_micro_batch_size_per_gpu": positive,
    "gradient_accumulation_steps": positive,
    "gradient_clipping": number,
    "dataloader_drop_last": flag,
    "communication_data_type": _TYPE,
    "allgather_size": size,
    "optimizer": {"type": text, "params": anything, **_no_effect("legacy_fusion")},
    "scheduler": {"type": one_of("WarmupLR", "WarmupDecayLR", "WarmupCosineLR"), "params": anything},
    "fp16": {
        "enabled": flag,
        "loss_scale": number,
        "initial_scale_power": count,
        "loss_scale_window": positive,
        "hysteresis": positive,
        "consecutive_hysteresis": flag,
        "min_loss_scale": number,
        **_no_effect("auto_cast"),
        **_refused("fp16_master_weights_and_grads", _MASTERS),
    },
    "bf16": {
        "enabled": flag,
        "check_grad_overflow": flag,
        **_no_effect("immediate_grad_update"),
        **_refused("bf16_master_weights_and_grads bf16_optimizer_states", _MASTERS),
    },
    "bfloat16": Alias("bf16"),
    "zero_optimization": _ZERO,
    "tensor_parallel": {
        "autotp_size": count,
        "tp": {
            "tp_size": positive,
            **_no_effect("tp_grain_size"),
            **_refused("mpu tp_group", "autotp makes the groups"),
        },
        "tensor_parallel": Alias("tp"),
        **_no_effect("tp_overlap_comm vocab_parallel_lm_head vocab_parallel_embedding vocab_parallel_ce_backend"),
        **_no_effect("preset_model keep_module_on_host dtype"),
        **_refused("partition_config injection_policy_tuple replace_with_kernel_inject kernel_inject", _PLANNED),
    },
    "data_types": {
        **_no_effect("grad_accum_dtype"),
        **_refused("param_dtype buffer_dtype keep_in_fp32_modules", _MASTERS),
    },
    **_no_effect("steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level disable_python_gc"),
    **_no_effect("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_allgather vocabulary_size"),
    **_no_effect("prescale_gradients gradient_predivide_factor seq_parallel_communication_data_type"),
    **_no_effect("aio checkpoint compile activation_checkpointing timers"),
    **_no_effect("tensorboard wandb comet csv_monitor flops_profiler comms_logger"),
    **_refused("gradient_allreduce_op", "gradients are averaged over dp", off=("mean",)),
    **_refused("managed_gradient_accumulation", "the engine counts micro-batches", off=(True,)),
    **_refused("torch_autocast amp", "use the bf16 or fp16 block, or torch.autocast around forward"),
    **_refused(
        "pipeline hybrid_engine autotuning data_efficiency weight_quantization nebula elasticity "
        "compression_training quantize_training sparse_gradients eigenvalue sparse_attention graph_harvesting "
        "curriculum_learning progressive_layer_drop use_data_before_expert_parallelism",
        "autotp does not have this feature",
    ),
    **_refused("expert_parallel", "leave it out, and pass ep= or --ep"),
    **_refused("sequence_parallel_size", "leave it out, and pass cp= or --cp", off=(1,)),
}

_WARMUP = {
    "warmup_num_steps": count,
    "warmup_type": one_of("log", "linear"),
    **_refused("last_batch_iteration", "load the scheduler's state", off=(-1,)),
}
_RAMP = {**_WARMUP, "warmup_min_lr": rates, "warmup_max_lr": rates}
SCHEDULER_KEYS: dict[str, dict[str, Any]] = {
    "WarmupLR": _RAMP,
    "WarmupDecayLR": {**_RAMP, "total_num_steps": positive},
    "WarmupCosineLR": {**_WARMUP, "total_num_steps": positive, "warmup_min_ratio": number, "cos_min_ratio": number},
}
ADAM_KEYS: dict[str, Any] = {
    "lr": number,
    "betas": betas,
    "eps": number,
    "weight_decay": number,
    "adam_w_mode": flag,
    "adamw_mode": Alias("adam_w_mode"),
    "torch_adam": flag,
    "bias_correction": flag,
    "fp32_optimizer_states": flag,
    **_refused("amsgrad", "DeepSpeed's Adam has no AMSGrad either"),
    **_refused("max_grad_norm", "use gradient_clipping", off=(0,)),
}
