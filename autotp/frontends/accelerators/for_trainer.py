"""The ``Accelerator`` of a ``Trainer`` that compiles its own model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

from autotp import api
from autotp.core.layout import layout_of
from autotp.runtime.calls import adopt_forward
from autotp.runtime.context import find_context, require_context
from autotp.runtime.data_parallel import step_status

from .grouped import GroupedAccelerator


class TrainerAccelerator(GroupedAccelerator):
    compiled_model: Callable[[], nn.Module]  # a trainer's constructor may need it before it has ended
    other_models: list[nn.Module]  # that were prepared beside the trained one
    writes_for_itself = False  # for code in which the main process writes a file that only it could read
    has_uneven_rows = False  # in the last batch of an evaluation

    @classmethod
    def adopt(cls, stock: Any, compiled_model: Callable[[], nn.Module]) -> None:
        stock.__class__ = cls
        stock.compiled_model = compiled_model
        stock.other_models = []
        stock.leave_precision_and_batches_to_autotp()

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """A reference, reward or teacher model is split as the trained one is, and computes in its type."""
        trained = require_context(self.compiled_model())
        context = find_context(model)
        if context is trained:
            return model
        if kwargs.get("evaluation_mode"):
            model.requires_grad_(False)  # so that it needs no float32 masters
        if context is None:
            options = trained.options
            offload = options.offload if options.offload_settings and options.offload_settings.parameters else None
            is_twin = _shapes_of(model) == _shapes_of(self.compiled_model())
            given: dict[str, Any] = {} if is_twin else {"plan": None, "example_inputs": None}
            api.compile_for_trainer(
                model, dataclasses.replace(options, tp=trained.mesh["tp"].size, offload=offload, **given)
            )
        else:
            api.give_compute_type(model, trained.options.precision)
        api.move_unless_offloaded(model, self.device)
        for module in model.modules():
            adopt_forward(module)
        if model not in self.other_models:
            self.other_models.append(model)
        return model

    @property
    def is_main_process(self) -> bool:
        return self.writes_for_itself or super().is_main_process

    def gather(self, tensor: Any) -> Any:
        """The ranks with fewer rows come last, so ``gather_for_metrics`` cuts their padding off."""
        return super().gather(self.pad_across_processes(tensor, dim=0) if self.has_uneven_rows else tensor)

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return optimizer

    def prepare_data_loader(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        self.compiled_model()
        return super().prepare_data_loader(loader, *args, **kwargs)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return step_status(self.compiled_model()).last_step_skipped


def _shapes_of(model: nn.Module) -> dict[str, Any]:
    return {name: tuple((layout_of(weight) or weight).shape) for name, weight in model.named_parameters()}
