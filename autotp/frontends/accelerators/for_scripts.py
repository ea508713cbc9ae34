"""The ``Accelerator`` of a script with its own loop."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from torch.optim import Optimizer

from autotp import api
from autotp.checkpoint.saving import save
from autotp.core import patches
from autotp.core.errors import UsageError
from autotp.core.mesh import arrange
from autotp.core.options import Options
from autotp.huggingface.loading import load
from autotp.optim.state_dicts import contexts_of
from autotp.runtime.context import find_context

from .grouped import GroupedAccelerator

_COMPUTE_TYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_OWN_WAYS = ("NO", "MULTI_CPU", "MULTI_GPU")  # in which accelerate leaves the model alone


class ScriptAccelerator(GroupedAccelerator):
    _models: list[nn.Module]
    _optimizers: list[Any]

    def __init__(self, options: Options, **kwargs: Any) -> None:
        if options.tp == "auto":
            raise UsageError('data may be prepared before the model, so tp cannot be "auto". autotp plan suggests one')
        kwargs.setdefault("cpu", not torch.cuda.is_available())  # or each rank would act as the only one
        super().__init__(**kwargs)
        patches.check_all("accelerate.Accelerator", self)
        if self.distributed_type.name not in _OWN_WAYS or self.parallelism_config:
            raise UsageError("autotp shards the model itself. Leave out DeepSpeed, FSDP and parallelism_config")
        if self.mixed_precision not in _COMPUTE_TYPES:
            raise UsageError(f"mixed_precision={self.mixed_precision!r} is not supported. Use bf16 or fp16")
        self._options = dataclasses.replace(options, dtype=options.dtype or _COMPUTE_TYPES[self.mixed_precision])
        self.mesh = arrange(options.tp, self.device, options.cp)
        self.leave_precision_and_batches_to_autotp()

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        if find_context(model) is None:
            api.compile_with(model, self._options)
        else:
            api.require_same_groups(model, self._options, "autotp.accelerator")
            api.give_compute_type(model, self._options.precision)
        if self.device_placement if device_placement is None else device_placement:
            api.move_unless_offloaded(model, self.device)
        if model not in self._models:
            self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        prepared = super().prepare_optimizer(optimizer, device_placement=False)  # offloaded state stays on the host
        prepared.__class__ = _Optimizer
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        prepared.__class__ = _Scheduler
        prepared.steps_per_update = 1 if self.split_batches else self.num_processes
        prepared.split_batches = True  # or it would step once for each rank of the world
        return prepared

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Models and optimizers go into autotp's checkpoints inside the folder, and so open on any topology."""

        def write(models: Any, weights: Any, folder: str) -> None:
            for name, model, optimizer in parts:
                save(Path(folder, name), model, optimizer, frozen=not hasattr(model, "peft_config"), overwrite=True)

        with self._taken_over() as parts, self.register_save_state_pre_hook(write):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        def read(models: Any, folder: str) -> None:
            for name, model, optimizer in parts:
                load(Path(folder, name), model, optimizer)

        with self._taken_over() as parts, self.register_load_state_pre_hook(read):
            super().load_state(*args, **kwargs)

    @contextlib.contextmanager
    def _taken_over(self) -> Iterator[list[tuple[str, nn.Module, Optimizer | None]]]:
        """Hide the models and their optimizers from accelerate. Each pair comes with the name of its checkpoint."""
        models, optimizers = self._models, self._optimizers
        pairs: list[tuple[nn.Module, Optimizer | None]] = []
        for model in models:
            own = [each.optimizer for each in optimizers if find_context(model) in contexts_of(each)]
            if any(len(contexts_of(optimizer)) > 1 for optimizer in own):
                raise UsageError("save_state needs an optimizer for each model. Or put the models into one module")
            pairs += [(model, optimizer) for optimizer in own or [None]]
        self._models, self._optimizers = [], [each for each in optimizers if not contexts_of(each)]
        try:
            yield [(f"autotp_{number}", *pair) for number, pair in enumerate(pairs)]
        finally:
            self._models, self._optimizers = models, optimizers


class _Optimizer(AcceleratedOptimizer):
    @property
    def step_was_skipped(self) -> bool:
        """As in accelerate, only float16 counts. To ask at every step would make the host wait for the device."""
        contexts = [context for context in contexts_of(self) if context.options.precision.dtype == torch.float16]
        return any(context.scaler.status.last_step_skipped for context in contexts)


class _Scheduler(AcceleratedScheduler):
    steps_per_update: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        is_update = self.step_with_optimizer and self.gradient_state.sync_gradients
        for _ in range(self.steps_per_update if is_update else 1):
            has_ended = self.scheduler.last_epoch >= getattr(self.scheduler, "total_steps", float("inf"))
            if not has_ended:
                super().step(*args, **kwargs)
