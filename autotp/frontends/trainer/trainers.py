"""``autotp.trainer``."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import warnings
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from autotp import api
from autotp.checkpoint.loading import is_checkpoint
from autotp.checkpoint.saving import require_shared_folder, save
from autotp.core import patches, transformers_internals
from autotp.core.errors import UsageError
from autotp.core.mesh import shared_errors
from autotp.core.options import OPTION_NAMES
from autotp.frontends.deepspeed.config import Source
from autotp.huggingface.gathering import write_once
from autotp.huggingface.loading import load
from autotp.optim.optimizers import AdamW
from autotp.runtime.calls import adopt_forward
from autotp.runtime.context import find_context, require_context
from autotp.runtime.parameters.whole import whole

from . import arguments, sentence_transformers_support, trl_support
from .known_loss import WithKnownLoss
from .last_batch import WithoutRepeatedRows
from .loss_scale import with_one_devices_loss
from .micro_batches import AccumulatingInPipeline

Base = TypeVar("Base", bound=type)
FOLDER = "autotp"  # inside each checkpoint-N
is_making_accelerator = contextvars.ContextVar("a trainer is making its Accelerator", default=False)


def trainer(base: Base, tp: int | str | None = None, *, config: Source | None = None, **options: Any) -> Base:
    """A subclass of transformers' ``Trainer``, or of a class derived from it, that compiles its model.

    Args:
        config: A DeepSpeed config, whose ``"auto"`` values come from the training arguments.
            By default, the arguments' own ``deepspeed``.
        tp, options: Those of :func:`autotp.compile`. They win over the config's.
    """
    if not (isinstance(base, type) and hasattr(base, "create_accelerator_and_postprocess")):
        raise UsageError(f"autotp.trainer takes a class such as transformers.Trainer, not {base!r:.80}")
    patches.check_all("transformers.Trainer")
    if unknown := options.keys() - OPTION_NAMES:
        raise UsageError(f"autotp.trainer has no option {min(unknown)}")
    if tp is not None:
        options["tp"] = tp
    sentence_transformers_support.install(base)
    bases = (
        *trl_support.install(base),
        Parallel,
        AccumulatingInPipeline,
        WithKnownLoss,
        WithoutRepeatedRows,
        *with_one_devices_loss(base),
    )
    return type(base.__name__, bases, {"_autotp_options": options, "_autotp_config": config})  # type: ignore[return-value]


def _by_deepspeed(checkpoint: str) -> Path | None:
    """The folder that DeepSpeed wrote inside a ``Trainer``'s checkpoint."""
    return next(filter(is_checkpoint, Path(checkpoint).glob("global_step*")), None)


def _keep_to_one_gpu(args: Any) -> None:
    """A lone process that sees several GPUs would wrap the model in ``DataParallel``, which copies modules."""
    if args.n_gpu > 1:
        warnings.warn(
            f"autotp: a process trains on one GPU, so {args.n_gpu - 1} stay idle and a batch is {args.n_gpu} times "
            f"smaller than under DataParallel. To use all, run: torchrun --nproc-per-node {args.n_gpu}",
            stacklevel=2,
        )
        transformers_internals.keep_to_one_gpu(args)


_Trainer: Any = object  # the class that comes next in the subclass's order


class Parallel(_Trainer):
    _autotp_options: dict[str, Any]
    _autotp_config: Source | None
    _before_trainer: contextlib.ExitStack  # lasts until a subclass's constructor has called ``Trainer``'s
    optimizer: Any
    lr_scheduler: Any
    place_model_on_device = property(lambda self: False, lambda self, _: None)  # only its shards would fit

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as self._before_trainer:
            if trl_support.is_trl_trainer(type(self)):  # it reads and copies the weights of an adapter
                for model in (each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)):
                    self._before_trainer.enter_context(whole(model))
            super().__init__(*args, **kwargs)  # a subclass may add adapters, or replace the model's forward
        for module in self._compiled_model().modules():
            adopt_forward(module)
        if self.args.save_strategy != "no":
            require_shared_folder(Path(self.args.output_dir), self.accelerator.mesh)
        trl_support.serve_vllm(self)

    def _compiled_model(self) -> nn.Module:
        """The model is compiled when the constructor ends, or earlier if that prepares data or another model."""
        if self.accelerator.mesh is None:
            self._compile()
        return self.model

    def _compile(self) -> None:
        if self.model_init is not None:
            raise UsageError("autotp compiles one model, so pass model= in place of model_init=")
        with shared_errors():
            if any(hasattr(parameter, "ds_id") for parameter in self.model.parameters()):
                raise UsageError("DeepSpeed partitioned this model as it was loaded. Give the JSON to config= instead")
            settings = arguments.settings(self._autotp_config, self.args)
        if find_context(self.model) is None:
            from_config: dict[str, Any] = {"tp": settings.tp, "zero": settings.zero, "offload": settings.offload}
            if settings.precision.dtype:
                from_config["dtype"] = settings.precision
            api.compile_for_trainer(self.model, api.checked_options(**from_config | self._autotp_options))
        elif self._autotp_options or self._autotp_config:
            raise UsageError("the model is already compiled, so autotp.trainer takes no options")
        api.give_compute_type(self.model, settings.precision)
        api.move_unless_offloaded(self.model, self.args.device)
        for module in self.model.modules():
            adopt_forward(module)
        mesh = require_context(self.model).mesh
        self.accelerator.use_mesh(mesh)
        trl_support.count_prompts_by_groups(self.args, mesh)
        if "train_batch_size" in settings.given:
            sizes = {"train_micro_batch_size_per_gpu": self.args.per_device_train_batch_size}
            settings.given |= sizes | {"gradient_accumulation_steps": self.args.gradient_accumulation_steps}
            settings.batch(mesh["dp"].size)

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """trl's. A dataset in memory has its cache in a temporary folder, of which each process has its own."""
        self.accelerator.writes_for_itself = not getattr(dataset, "cache_files", None)
        try:
            with self._knowing_the_loss():
                return super()._precompute_ref_logps(dataset, *args, **kwargs)
        finally:
            self.accelerator.writes_for_itself = False

    def _offloads(self) -> bool:
        coordinator = require_context(self.model).coordinator
        return bool(coordinator and coordinator.host)

    def create_accelerator_and_postprocess(self) -> None:
        from ..accelerators.for_trainer import TrainerAccelerator  # accelerate is optional

        self._before_trainer.close()
        patches.check_all("transformers.TrainingArguments", self.args)
        trl_support.check_precomputing(self)
        named = arguments.take_over(self.args)
        self._autotp_config = self._autotp_config or named
        _keep_to_one_gpu(self.args)
        making = is_making_accelerator.set(True)
        try:
            super().create_accelerator_and_postprocess()
        finally:
            is_making_accelerator.reset(making)
        TrainerAccelerator.adopt(self.accelerator, self._compiled_model)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // require_context(self.model).mesh.same_batch.size

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = self.optimizer or arguments.settings(self._autotp_config, self.args).make_optimizer(trained)
        return super().create_optimizer(*args, **kwargs)

    def get_optimizer_cls_and_kwargs(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        cls, options = super().get_optimizer_cls_and_kwargs(*args, **kwargs)
        if cls is torch.optim.AdamW and self._offloads():  # ours overlaps the update with the copies
            return AdamW, {key: value for key, value in options.items() if key != "fused"}
        return cls, options

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        if self.lr_scheduler is None:
            settings = arguments.settings(self._autotp_config, self.args, num_training_steps)
            self.lr_scheduler = settings.make_scheduler(optimizer or self.optimizer)
        return super().create_scheduler(num_training_steps, optimizer)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A rank that writes nothing returns when the folder is whole."""
        write = functools.partial(super().save_model, output_dir, _internal_call)
        path = Path(output_dir or self.args.output_dir)
        if self.args.process_index > 0:
            write()
        write_once(self.model, path, write, may_write=self.args.process_index == 0, call="save_model")

    # Trainer has no public hook for its optimizer's files, which would hold one rank's shards.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """``Trainer`` has already replaced the weights of any earlier checkpoint in this folder."""
        options: dict[str, Any] = {"frozen": not hasattr(self.model, "peft_config"), "overwrite": True}
        save(Path(output_dir, FOLDER), self.model, self.optimizer, scheduler=self.lr_scheduler, **options)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights come with the optimizer's state, unless a subclass loads the best ones after training."""
        ours = Path(resume_from_checkpoint, FOLDER)
        if ours.is_dir() and self.control.should_training_stop:
            load(ours, self.model)
        elif not (ours.is_dir() or _by_deepspeed(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        read = functools.partial(torch.load, map_location="cpu", weights_only=True)
        if checkpoint and Path(checkpoint, FOLDER).is_dir():
            load(Path(checkpoint, FOLDER), self.model, self.optimizer, scheduler=self.lr_scheduler)
        elif checkpoint and (theirs := _by_deepspeed(checkpoint)):
            schedule = Path(checkpoint, "scheduler.pt")  # Trainer writes it unless the schedule is DeepSpeed's own
            load(theirs, self.model, self.optimizer, scheduler=None if schedule.exists() else self.lr_scheduler)
            if schedule.exists():
                self.lr_scheduler.load_state_dict(read(schedule))
        elif checkpoint and Path(checkpoint, "optimizer.pt").exists():  # a plain Trainer's: whole tensors
            self.optimizer.load_state_dict(read(Path(checkpoint, "optimizer.pt"), mmap=True))
            self.lr_scheduler.load_state_dict(read(Path(checkpoint, "scheduler.pt")))
        elif checkpoint:
            message = f"autotp: {checkpoint} holds no optimizer state, so the optimizer and the schedule restart"
            warnings.warn(message, stacklevel=2)
