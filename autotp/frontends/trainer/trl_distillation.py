"""What trl's ``DistillationTrainer`` needs: it reads the models' heads outside forward, and may skip a teacher."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core import patches
from autotp.core.layout import layout_of
from autotp.passes.torch_internals.versions import unsupported
from autotp.runtime.context import context_of, require_context
from autotp.runtime.parameters.whole_tensor import WholeTensor, piece_of_parameter
from autotp.runtime.running import running
from autotp.runtime.tensors.distributions import Pieces
from autotp.runtime.tensors.outputs import whole
from autotp.runtime.tensors.split_tensor import wrap
from autotp.serving import scope

from .trl_heads import Divergence, OnWholeTensors

MODULE = "trl.trainer.distillation_trainer"
_Trainer: Any = object  # the class that comes next in the subclass's order


class Distilling(_Trainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._takes_split_heads = patches.wrap(f"{MODULE}.ChunkedDivergenceFunction", Divergence, OnWholeTensors)
        teachers = self.accelerator.other_models
        self._scores_every_teacher = len(teachers) > 1 and any(map(_needs_all_dp_ranks, teachers))
        if self._scores_every_teacher:
            _require_asking_for_stage(type(self))

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for model in (self.model, *self.accelerator.other_models):
                if getattr(model, "get_output_embeddings", lambda: None)() is not None:
                    stack.enter_context(_lending_head(model, self.accelerator.device, self._takes_split_heads))
            if self._scores_every_teacher:
                stack.enter_context(_as_at_stage_3(self.args))
            return super().compute_loss(*args, **kwargs)


class _HeadAsInForward:
    """A model's head, whose weight and bias read as in forward: at their whole shapes, on the device that computes.

    Each is gathered over dp once, so ranks make the same collectives however many teachers they have rows for.
    """

    def __init__(self, head: nn.Module, device: torch.device, stays_split: bool) -> None:
        self._head, self._device, self._stays_split = head, device, stays_split

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._head(*args, **kwargs)

    @functools.cached_property
    def weight(self) -> Tensor | None:
        return self._as_in_forward(self._head.weight)

    @functools.cached_property
    def bias(self) -> Tensor | None:
        return self._as_in_forward(self._head.bias)

    @torch.enable_grad()  # a later use may need the gradient
    def _as_in_forward(self, parameter: Any) -> Tensor | None:
        if not isinstance(parameter, WholeTensor):
            return None if parameter is None else parameter.to(self._device)
        piece, memory = piece_of_parameter(parameter, self._device), parameter.memory
        placement = memory.layout.placement
        tensor = wrap(piece, Pieces(placement), memory.context) if placement.cut else piece
        return tensor if self._stays_split else whole(tensor)


@contextlib.contextmanager
def _lending_head(model: Any, device: torch.device, stays_split: bool) -> Iterator[None]:
    """Have ``get_output_embeddings`` give a ``_HeadAsInForward``."""
    head = model.get_output_embeddings()
    lent = _HeadAsInForward(head, device, stays_split)
    vars(model)["get_output_embeddings"] = lambda: head if running.in_forward or scope.is_together() else lent
    try:
        yield
    finally:
        del vars(model)["get_output_embeddings"]


def _needs_all_dp_ranks(teacher: nn.Module) -> bool:
    """Whether its forward gathers weights from other dp ranks, or sends them tokens."""
    mesh = require_context(teacher).mesh
    layouts = [layout_of(parameter) for parameter in teacher.parameters() if context_of(parameter)]
    return mesh["dp"].size > 1 and (mesh.ep.size > 1 or any(layout and layout.shards > 1 for layout in layouts))


@contextlib.contextmanager
def _as_at_stage_3(args: Any) -> Iterator[None]:
    """Under DeepSpeed's stage 3, trl runs a teacher for which a rank has no rows on one row that is masked out."""
    before, args.deepspeed_plugin = args.deepspeed_plugin, types.SimpleNamespace(zero_stage=3)
    try:
        yield
    finally:
        args.deepspeed_plugin = before


def _require_asking_for_stage(trainer: type) -> None:
    """Some method that computes the loss must read what ``_as_at_stage_3`` sets."""
    members = [member for cls in trainer.__mro__ if cls.__module__ == MODULE for member in vars(cls).items()]
    methods = [inspect.unwrap(member) for name, member in members if "loss" in name and inspect.isfunction(member)]
    if not any({"deepspeed_plugin", "zero_stage"} <= set(method.__code__.co_names) for method in methods):
        raise unsupported("trl", "DistillationTrainer cannot be told to run every teacher on every rank")
