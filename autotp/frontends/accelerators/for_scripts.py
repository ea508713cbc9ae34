"""The ``Accelerator`` of a script with its own loop."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer

from autotp import api
from autotp.checkpoint.saving import save
from autotp.core import patches
from autotp.core.counting.accelerate_state import counting_ranks
from autotp.core.errors import UsageError
from autotp.core.mesh import arrange, sizes_in
from autotp.core.options import Options
from autotp.huggingface.loading import load
from autotp.optim.state_dicts import contexts_of
from autotp.runtime.context import find_context, require_context
from autotp.serving.history import UPDATES

from .grouped import GroupedAccelerator

_COMPUTE_TYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_FOLDER = "autotp_"  # and a number, inside that of ``save_state``
_PLACE_OF_CPU = 4  # among Accelerator's arguments
_OWN_WAYS = ("NO", "MULTI_CPU", "MULTI_GPU")  # in which accelerate leaves the model alone


class ScriptAccelerator(GroupedAccelerator):
    _models: list[nn.Module]
    _optimizers: list[Any]
    _options: Options

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = self._options
        if options.tp == "auto":
            raise UsageError('data may be prepared before the model, so tp cannot be "auto". autotp plan suggests one')
        if len(args) <= _PLACE_OF_CPU and not torch.cuda.is_available():
            kwargs["cpu"] = True  # or each rank would act as the only one
        super().__init__(*args, **kwargs)
        patches.check_all("accelerate.Accelerator", self)
        if self.distributed_type.name not in _OWN_WAYS or self.parallelism_config:
            raise UsageError("autotp shards the model itself. Leave out DeepSpeed, FSDP and parallelism_config")
        if self.mixed_precision not in _COMPUTE_TYPES:
            raise UsageError(f"mixed_precision={self.mixed_precision!r} is not supported. Use bf16 or fp16")
        self._options = dataclasses.replace(options, dtype=options.dtype or _COMPUTE_TYPES[self.mixed_precision])
        self.use_mesh(arrange(self.device, **sizes_in(options)))
        self.leave_precision_and_batches_to_autotp()

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        if any(isinstance(each, nn.Module) for each in args):  # so all ranks are here
            self.share_random_state()
        return prepared

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        if find_context(model) is None:
            api.compile_for_trainer(model, self._options)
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

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """If all ranks call it, models and optimizers go into autotp's checkpoints inside the folder.

        One rank alone writes accelerate's own files, with whole tensors. Both open on any topology.
        """

        def write(models: Any, weights: list[Any], folder: str) -> None:
            weights.clear()
            for name, model, optimizer in parts:
                save(Path(folder, name), model, optimizer, frozen=not hasattr(model, "peft_config"), overwrite=True)

        def remove_ours(models: Any, weights: Any, folder: str) -> None:
            for path in Path(folder).glob(f"{_FOLDER}[0-9]*") if self.is_main_process else ():
                shutil.rmtree(path)  # loading would take an earlier save for this one

        histories = [require_context(model).history for model in self._models]
        desk = next((history.desk for history in histories if history.desk), None)
        marks = [history.mark(UPDATES) for history in histories]
        with counting_ranks():  # each has a file of random state
            if desk and not desk.tickets.all_come(f"save_state {marks}", "save_state"):
                with self.register_save_state_pre_hook(remove_ours):
                    return super().save_state(*args, **kwargs)
            parts = self._parts()
            with self._own_list_of_optimizers() as optimizers, self.register_save_state_pre_hook(write):
                optimizers[:] = itertools.filterfalse(_is_of_one_model, optimizers)
                return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        def read(models: list[nn.Module], folder: str) -> None:
            if Path(folder, f"{_FOLDER}0").exists():
                models.clear()
                for name, model, optimizer in self._parts():
                    load(Path(folder, name), model, optimizer)
                optimizers[:] = itertools.filterfalse(_is_of_one_model, optimizers)

        with counting_ranks(), self._own_list_of_optimizers() as optimizers, self.register_load_state_pre_hook(read):
            super().load_state(*args, **kwargs)
        self.share_random_state()

    def _parts(self) -> list[tuple[str, nn.Module, Optimizer | None]]:
        """Each model with each of its optimizers, and the name of their checkpoint.

        An optimizer of several models is left to accelerate.
        """
        pairs: list[tuple[nn.Module, Optimizer | None]] = []
        for model in self._models:
            own = [each.optimizer for each in self._optimizers if list(contexts_of(each)) == [find_context(model)]]
            pairs += [(model, optimizer) for optimizer in own or [None]]
        return [(f"{_FOLDER}{number}", *pair) for number, pair in enumerate(pairs)]

    @contextlib.contextmanager
    def _own_list_of_optimizers(self) -> Iterator[list[Any]]:
        """accelerate saves or loads those that are still in it when the hooks have run."""
        optimizers, self._optimizers = self._optimizers, list(self._optimizers)
        try:
            yield self._optimizers
        finally:
            self._optimizers = optimizers


def _is_of_one_model(optimizer: Optimizer) -> bool:
    return len(contexts_of(optimizer)) == 1


def with_options(options: Options, base: type = accelerate.Accelerator) -> type:
    """The class whose instances compile with these options. ``base`` may be a script's own subclass."""
    bases = (ScriptAccelerator,) if base is accelerate.Accelerator else (base, ScriptAccelerator)
    return type(base.__name__, bases, {"_options": options})


class _Optimizer(AcceleratedOptimizer):
    @property
    def step_was_skipped(self) -> bool:
        """As in accelerate, only float16 counts. To ask at every step would make the host wait for the device."""
        contexts = [context for context in contexts_of(self) if context.options.precision.dtype == torch.float16]
        return any(context.scaler.status.last_step_skipped for context in contexts)
