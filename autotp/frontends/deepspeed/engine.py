"""``autotp.initialize``: DeepSpeed's loop over the plain interface."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from autotp import api
from autotp.checkpoint import files
from autotp.checkpoint.loading import find
from autotp.checkpoint.saving import save
from autotp.core.errors import UsageError
from autotp.core.mesh import everyone, local_device, shared_errors
from autotp.huggingface.gathering import whole_tensors, write_once
from autotp.huggingface.loading import load
from autotp.huggingface.writing import write_state_dict
from autotp.optim.optimizers import FusedOptimizer
from autotp.optim.trial import need_of
from autotp.optim.zenflow import ZenFlow
from autotp.runtime.context import coordinator_of, require_context
from autotp.runtime.data_parallel import keep_mean_of_means, no_sync, sampler, step_status
from autotp.runtime.parameters.clipping import clip_grad_norm_

from .config import Config, Source

Folder = str | os.PathLike[str]


class Engine(nn.Module):
    """Accumulates, clips and steps as the config says. Other attributes are the model's."""

    _autotp_wraps = "module"
    _running_backwards = 0  # calls of ``backward`` on any engine: one's loss may come through another's model

    def __init__(self, module: nn.Module, optimizer: Optimizer | None, lr_scheduler: Any, config: Config) -> None:
        super().__init__()
        self.module = module
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self._config = config
        self._topology = api.topology(module)
        self._rows, self._micro_batches = config.batch(self._topology.dp)
        self._norm: Tensor | None = None
        self._stepped = False  # whether the last call of ``step`` reached the optimizer
        self._undo_schedule: Callable[[], None] | None = None
        self._is_boundary: bool | None = None  # as the script has set it
        self.micro_steps = self.global_steps = self.global_samples = 0
        self.dp_world_size, self.mp_world_size = self._topology.dp, self._topology.tp
        self.device = local_device()
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        mesh = require_context(module).mesh
        self.global_rank = mesh.rank
        self.world_size = mesh.size
        keep_mean_of_means(module)  # as DeepSpeed does

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """As in DeepSpeed, a plain ``loss.backward()`` is divided by the number of micro-batches too."""
        context = require_context(self.module)
        context.gradient_factor = self._factor_of_plain_backward if self._micro_batches > 1 else None
        try:
            return self.module(*args, **kwargs)
        finally:
            context.gradient_factor = None

    def _factor_of_plain_backward(self) -> float:
        return 1.0 if Engine._running_backwards else 1 / self._micro_batches

    def scale(self, loss: Tensor) -> Tensor:
        """For ``engine.scale(loss).backward()``. The model applies float16's loss scale by itself."""
        return loss

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Returns the loss, divided by the number of micro-batches unless ``scale_wrt_gas`` is false."""
        loss = loss / self._micro_batches if scale_wrt_gas else loss
        Engine._running_backwards += 1
        try:
            with contextlib.nullcontext() if self.is_gradient_accumulation_boundary() else no_sync(self.module):
                loss.backward(retain_graph=retain_graph)
        finally:
            Engine._running_backwards -= 1
        return loss

    def step(self) -> None:
        """Call it after every ``backward``. It updates the weights after the last micro-batch."""
        if self.optimizer is None:
            raise UsageError("there is no optimizer: give the config an optimizer block, or pass optimizer=")
        self._stepped = self.is_gradient_accumulation_boundary()
        if self._stepped:
            self._settle_schedule()
            fused = self.optimizer if isinstance(self.optimizer, FusedOptimizer) else None
            if fused:
                fused.max_grad_norm = self._config.clipping or fused.max_grad_norm
            elif self._config.clipping:
                trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
                self._norm = clip_grad_norm_(trained, self._config.clipping)
            self.optimizer.step()
            self._norm = fused.grad_norm if fused else self._norm
            self.module.zero_grad()
            if self.lr_scheduler is not None:
                self._advance_schedule(self.optimizer)
            self.global_steps += 1
            self.global_samples += self.train_batch_size() if self._rows else 0
        self.micro_steps += 1

    def _advance_schedule(self, optimizer: Optimizer) -> None:
        """A skipped update does not count. While only the device knows of that, advance, and undo it if need be."""
        coordinator = coordinator_of(self.module)
        scheduler = self.lr_scheduler
        if coordinator and coordinator.scaler.is_waiting and hasattr(scheduler, "load_state_dict"):
            self._undo_schedule = _restorer(scheduler, optimizer)
            scheduler.step()
        elif self.was_step_applied():
            scheduler.step()

    def _settle_schedule(self) -> None:
        undo, self._undo_schedule = self._undo_schedule, None
        if undo and step_status(self.module).last_step_skipped:
            undo()

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
    ) -> bool:
        """Writes autotp's format, which opens on any topology. Every rank must call this."""
        self._settle_schedule()
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        extra = {"global_steps": self.global_steps} | dict(client_state or {})
        save(Path(save_dir, tag), self.module, self.optimizer, scheduler=self.lr_scheduler, extra=extra)
        with shared_errors():
            pointer = Path(save_dir, "latest")
            if save_latest and self.global_rank == 0:
                files.replace(pointer, tag)
            elif self.global_rank == 0 and pointer.exists():  # or it would seem out of date
                files.replace(pointer, pointer.read_text(encoding="utf-8"))
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Reads autotp's and DeepSpeed's. Returns the path and the client state, or ``None`` twice if there is none."""
        self._settle_schedule()
        path = Path(load_dir) if tag is None else Path(load_dir, str(tag))
        is_empty = tag is None and not (path.exists() and any(path.iterdir()))
        everyone().require_same(f"what {load_dir} holds", {"the folder": "empty" if is_empty else "not empty"})
        if is_empty:
            warnings.warn(f"autotp: {load_dir} holds no checkpoint, so nothing was loaded", stacklevel=2)
            return None, None
        optimizer = self.optimizer if load_optimizer_states and not load_module_only else None
        scheduler = self.lr_scheduler if load_lr_scheduler_states and not load_module_only else None
        extra = load(path, self.module, optimizer, scheduler=scheduler, strict=load_module_strict)
        state = extra if isinstance(extra, dict) else {}
        if not load_module_only:
            self.global_steps = state.get("global_steps", 0)
            self.global_samples = self.global_steps * self.train_batch_size() if self._rows else 0
            self.micro_steps = self.global_steps * self._micro_batches
        return str(find(path)), state

    def save_16bit_model(self, save_dir: Folder, save_filename: str = "pytorch_model.bin") -> bool:
        """The whole weights in the compute type, in one file: safetensors if so named."""
        path, dtype = Path(save_dir, save_filename), self._config.precision.dtype

        def write() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_state_dict(path, self.module, whole_tensors(self.module), dtype)

        write_once(self.module, path, write)
        return True

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return no_sync(self.module)

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._is_boundary is not None:
            return self._is_boundary
        return (self.micro_steps + 1) % self._micro_batches == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """From now on the script says which micro-batch is the last, before its forward."""
        self._is_boundary = is_boundary

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of micro-batches."""
        rows = self.train_micro_batch_size_per_gpu() * self._topology.dp
        if train_batch_size < rows or train_batch_size % rows:
            raise UsageError(f"train_batch_size must be a multiple of the {rows} rows of one micro-batch on all ranks")
        self._micro_batches = train_batch_size // rows

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._rows = micro_batch_size

    def was_step_applied(self) -> bool:
        self._settle_schedule()
        return self._stepped and not step_status(self.module).last_step_skipped

    @property
    def skipped_steps(self) -> int:
        self._settle_schedule()
        return step_status(self.module).skipped_steps

    def get_global_grad_norm(self) -> float | None:
        """The norm before clipping at the last update; ``None`` if nothing needed it."""
        return None if self._norm is None else self._norm.item()

    def get_lr(self) -> list[float]:
        self._settle_schedule()
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def gradient_accumulation_steps(self) -> int:
        return self._micro_batches

    def train_micro_batch_size_per_gpu(self) -> int:
        if self._rows is None:
            raise UsageError("the config gives no number for train_micro_batch_size_per_gpu or train_batch_size")
        return self._rows

    def train_batch_size(self) -> int:
        return self.train_micro_batch_size_per_gpu() * self._micro_batches * self._topology.dp

    def gradient_clipping(self) -> float:
        return self._config.clipping

    def zero_optimization(self) -> bool:
        return self._config.zero.stage > 0

    def zero_optimization_stage(self) -> int:
        return self._config.zero.stage

    def fp16_enabled(self) -> bool:
        return self._config.precision.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.precision.dtype == torch.bfloat16


def _restorer(scheduler: Any, optimizer: Optimizer) -> Callable[[], None]:
    """A function that puts the scheduler, and the rates that it sets, back as they are now."""
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    state, groups = copy.deepcopy((scheduler.state_dict(), groups))

    def restore() -> None:
        scheduler.load_state_dict(state)
        for group, saved in zip(optimizer.param_groups, groups, strict=False):
            group.update(saved)

    return restore


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    *,
    config: Source | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config_params: Source | None = None,
    dist_init_required: bool | None = None,
    auto: Mapping[str, Any] | None = None,
    **options: Any,
) -> tuple[Engine, Optimizer | None, DataLoader[Any] | None, Any]:
    """As ``deepspeed.initialize``: returns the engine, the optimizer, a data loader and the scheduler.

    Args:
        config: A path or a dict. By default ``config_params``, or else ``args.deepspeed_config``.
        optimizer, lr_scheduler: Objects, or functions that make them. They win over the config's.
        dist_init_required: Has no effect: an existing process group is used, and otherwise one is made.
        auto: Values, by dotted key, for what the config leaves out or sets to ``"auto"``.
        options: Passed to :func:`autotp.compile`.
    """
    with shared_errors():
        sources = (config, config_params, getattr(args, "deepspeed_config", None))
        source = next((source for source in sources if source is not None), None)
        if model is None or source is None:
            raise UsageError("autotp.initialize needs model= and config=")
        settings = Config(source, auto)
    groups = list(model.parameters() if model_parameters is None else model_parameters)
    offload = options.pop("offload", settings.offload)
    api.compile(model, settings.tp, zero=settings.zero, dtype=settings.precision, offload=offload, **options)
    if not offload:
        model.to(local_device())
    return make_engine(model, settings, groups, optimizer, lr_scheduler, training_data, collate_fn)


def make_engine(
    model: nn.Module,
    settings: Config,
    groups: Any,
    optimizer: Any = None,
    lr_scheduler: Any = None,
    training_data: Any = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
) -> tuple[Engine, Optimizer | None, DataLoader[Any] | None, Any]:
    """The rest of :func:`initialize`, for a model that is already compiled."""
    if not isinstance(optimizer, Optimizer):
        steps = _steps_in_epoch(settings, training_data, api.topology(model).dp)
        optimizer = optimizer(groups) if optimizer else settings.make_optimizer(groups, steps)
    if settings.uses_zenflow and not isinstance(optimizer, ZenFlow):
        raise UsageError("zenflow needs the config's optimizer block, or optimizer=autotp.ZenFlow(...)")
    if optimizer is not None:
        need_of(optimizer)  # one that cannot work is refused before the first step
    if not hasattr(lr_scheduler, "step"):
        lr_scheduler = lr_scheduler(optimizer) if lr_scheduler else settings.make_scheduler(optimizer)
    engine = Engine(model, optimizer, lr_scheduler, settings)
    loader = None
    if training_data is not None:
        loader = DataLoader(
            training_data,
            engine.train_micro_batch_size_per_gpu(),
            sampler=sampler(model, training_data),
            collate_fn=collate_fn,
            drop_last=settings.values.get("dataloader_drop_last", False),
        )
    return engine, optimizer, loader, lr_scheduler


def _steps_in_epoch(settings: Config, training_data: Any, dp: int) -> int | None:
    with warnings.catch_warnings(action="ignore"):  # the engine gives them
        rows, micro_batches = settings.batch(dp)
    if not rows or training_data is None:
        return None
    return math.ceil(len(training_data) / (rows * micro_batches * dp)) or None
