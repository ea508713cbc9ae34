"""How ``autotp train`` and ``autotp bench`` train: their flags, joined with a DeepSpeed config."""

from __future__ import annotations

import importlib.util
import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from autotp.core.errors import UsageError
from autotp.core.options import SCHEDULES, Options, Precision
from autotp.frontends.deepspeed.config import Config
from autotp.frontends.deepspeed.engine import Engine
from autotp.sharding.adding import replace_lora_on_parameters

_SCHEDULES = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}


def require_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        raise UsageError("--lora needs PEFT. Run: pip install peft")


def lora_settings(rank: int) -> dict[str, Any]:
    return {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def with_lora(model: Any, rank: int) -> Any:
    import peft  # it is optional

    return peft.get_peft_model(model, peft.LoraConfig(**lora_settings(rank)))


def empty_with_lora(model: Any, rank: int | None) -> Any:
    """For a model on the meta device that is only traced."""
    if rank is None:
        return model
    with torch.device("meta"):
        model = with_lora(model, rank)
    replace_lora_on_parameters(model)
    return model


@dataclass
class Recipe:
    """Most fields are flags that the config could also set. ``None`` means that a flag was not given."""

    config: Path | None
    tp: int | None
    zero: int | None
    group_size: int | None
    dtype: torch.dtype | None
    float8: str | None
    lr: float | None
    batch_size: int | None
    steps: int
    offload: str | None
    offload_parameters: str | None
    nvme_path: Path | None
    accumulate: int | None
    schedule: str | None
    warmup: int | None
    gradient_checkpointing: bool
    lora: int | None
    four_bit: bool
    default_rows: int
    other_options: dict[str, Any]

    def __post_init__(self) -> None:
        if self.schedule in SCHEDULES:
            raise UsageError(f"--schedule is the learning rate's. Pass --pp-schedule {self.schedule}")
        Options(schedule=self.other_options["schedule"])
        if self.schedule not in (None, *_SCHEDULES):
            raise UsageError(f"--schedule must be one of {', '.join(_SCHEDULES)}, not {self.schedule!r}")
        if self.float8 and self.dtype != torch.bfloat16:
            raise UsageError("--float8 computes the rest in bfloat16, so leave --dtype out")
        Precision(self.dtype, float8=self.float8)  # it checks itself, before any rank is started
        if self.lora:
            require_peft()
        if self.four_bit and not (self.lora and importlib.util.find_spec("bitsandbytes")):
            raise UsageError("--4bit needs --lora, and the package bitsandbytes")

    def settings(self, dp: int) -> Config:
        """The config with the flags filled in. A flag that contradicts it is refused."""
        with warnings.catch_warnings(action="ignore"):  # rank 0 gives them, once
            settings = Config(self.config or {}, self._fallback(dp))
        for key, (flag, value) in self._flags().items():
            if settings.values[key] != value:
                raise UsageError(f"{flag} disagrees with {key} in {self.config}; leave one out")
        return settings

    def for_world(self, ranks: int) -> Config:
        dp = max(ranks // self.ranks_a_batch(1), 1)
        return Config(self.config or {}, self._fallback(dp))

    def ranks_a_batch(self, dp: int) -> int:
        """How many ranks take the same batch."""
        return self.settings(dp).tp * self.other_options["cp"] * self.other_options["pp"]

    def default_dp(self) -> int:
        """The least dp that has room for ep."""
        return self.other_options["ep"] // math.gcd(self.other_options["ep"], self.other_options["cp"])

    @property
    def default_warmup(self) -> int:
        return self.steps // 10

    def settings_of_the_optimizer(self) -> set[str]:
        """Those that flags or the config give."""
        keys = {*Config(self.config or {}).given, *self._flags()}
        return {key.removeprefix("optimizer.params.") for key in keys if key.startswith("optimizer.params.")}

    def options(self, settings: Config) -> Options:
        precision = replace(settings.precision, float8=self.float8)
        return Options(settings.tp, zero=settings.zero, dtype=precision, offload=settings.offload, **self.other_options)

    def loader_options(self, settings: Config) -> dict[str, Any]:
        """For ``from_pretrained``."""
        if not self.four_bit:
            return {}
        import transformers

        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": settings.precision.dtype}
        return {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)}

    def adapt(self, model: Any) -> Any:
        """The model with recomputation and adapters, if they were asked for."""
        if self.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UsageError(f"{type(model).__name__} does not support --gradient-checkpointing")
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model if self.lora is None else with_lora(model, self.lora)

    def require_rows(self, engine: Engine) -> None:
        if self.batch_size not in (None, engine.train_batch_size()):
            raise UsageError(
                "--batch-size must be a multiple of dp and --accumulate, and agree with the config: "
                f"{engine.train_batch_size()} would"
            )

    def _flags(self) -> dict[str, tuple[str, Any]]:
        """Each flag that was given, and its value, under the config's key for it."""
        flags: dict[str, tuple[str, Any]] = {
            "tensor_parallel.autotp_size": ("--tp", self.tp),
            "zero_optimization.stage": ("--zero", self.zero),
            "zero_optimization.mics_shard_size": ("--group-size", self.group_size),
            "optimizer.params.lr": ("--lr", self.lr),
            "gradient_accumulation_steps": ("--accumulate", self.accumulate),
            "scheduler.type": ("--schedule", _SCHEDULES.get(self.schedule or "")),
            "scheduler.params.warmup_num_steps": ("--warmup", self.warmup),
            "zero_optimization.offload_optimizer.device": ("--offload", self.offload),
            "zero_optimization.offload_param.device": ("--offload-parameters", self.offload_parameters),
        }
        if self.dtype is not None:
            flags["bf16.enabled"] = ("--dtype", self.dtype == torch.bfloat16)
            flags["fp16.enabled"] = ("--dtype", self.dtype == torch.float16)
        if self.nvme_path is not None:
            flags["zero_optimization.offload_optimizer.nvme_path"] = ("--nvme-path", str(self.nvme_path))
        return {key: (flag, value) for key, (flag, value) in flags.items() if value is not None}

    def _fallback(self, dp: int) -> dict[str, Any]:
        """Values for what the config leaves open."""
        given = Config(self.config or {}).given
        micro_batches = given.get("gradient_accumulation_steps", self.accumulate or 1)
        rows = self.batch_size or self.default_rows
        defaults: dict[str, Any] = {
            "optimizer.type": "AdamW",
            "optimizer.params.lr": 5e-5,
            "scheduler.params.total_num_steps": self.steps,
            "scheduler.params.warmup_num_steps": self.default_warmup,
            "train_micro_batch_size_per_gpu": math.ceil(rows / (dp * micro_batches)),
        }
        if "scheduler.type" not in given and (self.schedule or self.warmup is not None):
            defaults |= {"scheduler.type": _SCHEDULES["constant"], "scheduler.params.warmup_type": "linear"}
            defaults["scheduler.params.warmup_max_lr"] = None  # the optimizer's rate
        return defaults | {key: value for key, (_, value) in self._flags().items()}
