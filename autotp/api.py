"""``compile``, ``shard``, ``from_pretrained``, ``plan``, ``cost`` and ``topology``."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import nn

from autotp.checkpoint.stored import Stored
from autotp.core.errors import UsageError
from autotp.core.mesh import Topology, shared_errors
from autotp.core.options import OPTION_NAMES, Options, Precision
from autotp.huggingface.arguments import named_dtype
from autotp.huggingface.reading import open_model
from autotp.planner import planning
from autotp.planner.costs import pricing
from autotp.runtime.context import require_context
from autotp.sharding.adding import knowing_peft
from autotp.sharding.shards import shard_again, shard_model

Model = TypeVar("Model", bound=nn.Module)
Keywords = ParamSpec("Keywords")

plan = knowing_peft(planning.plan)
cost = knowing_peft(pricing.cost)


class _EntryPoint(Protocol[Keywords]):
    def __call__(self, model: Model, *args: Keywords.args, **kwargs: Keywords.kwargs) -> Model: ...


def _takes(options: Callable[Keywords, Options]) -> Callable[[Callable[..., Any]], _EntryPoint[Keywords]]:
    """Show the fields of ``Options`` as a function's own arguments, to ``help`` and to type checkers."""

    def decorate(function: Callable[..., Any]) -> _EntryPoint[Keywords]:
        own = inspect.signature(function)
        arguments = [own.parameters["model"], *inspect.signature(options).parameters.values()]
        vars(function)["__signature__"] = own.replace(parameters=arguments)
        function.__doc__ = f"{inspect.getdoc(function)}\n\n{options.__doc__}"
        return cast(_EntryPoint[Keywords], function)

    return decorate


@_takes(Options)
def compile(model: Model, tp: int | Literal["auto"] = 1, **options: Any) -> Model:
    """Plan, shard and compile ``model`` in place, and return it. Every rank must call this.

    A model on the meta device is initialised shard by shard.
    """
    return compile_with(model, checked_options(tp=tp, **options))


@_takes(Options)
def shard(model: Model, tp: int | Literal["auto"] = 1, **options: Any) -> Model:
    """Like :func:`compile`, but the model runs op by op until it is given to ``torch.compile``."""
    shard_model(model, checked_options(tp=tp, **options))
    return model


def from_pretrained(
    name_or_path: str | os.PathLike[str], tp: int | Literal["auto"] = 1, *, model_class: Any = None, **options: Any
) -> Any:
    """Load and compile a transformers model. Each rank reads only its own shards. Every rank must call this.

    Args:
        model_class: A model class or an Auto class. By default, the class that the model was saved from.
        options: Those of :func:`compile`; others, such as ``num_labels`` or ``revision``, go to transformers.
            Without a ``dtype`` the weights keep the type in which they were saved.
    """
    ours = {name: options.pop(name) for name in OPTION_NAMES if name in options}
    ours["dtype"] = named_dtype(ours.get("dtype"))
    return load_with(name_or_path, checked_options(tp=tp, **ours), model_class, **options)


def topology(model: nn.Module) -> Topology:
    """Where this rank sits in the mesh of a compiled or sharded model."""
    return require_context(model).mesh.topology


def checked_options(**options: Any) -> Options:
    """A bad value on any rank is raised on all. Every rank must call this."""
    with shared_errors():
        return Options(**options)


def compile_with(model: Model, options: Options, sources: Mapping[str, Stored] | None = None) -> Model:
    """:func:`compile`, for the front ends. ``sources`` has the values of the tensors on the meta device."""
    shard_model(model, options, sources).compiled = True
    return model


def compile_for_trainer(model: nn.Module, options: Options) -> None:
    """Where no inputs can be guessed, the first batch gives them."""
    shard_model(model, options, may_wait=True).compiled = True


def give_compute_type(model: nn.Module, precision: Precision) -> None:
    """For a front end that is given a compiled model. A type that the model has stands. Every rank must call this."""
    context = require_context(model)
    if precision.dtype and not context.options.precision.dtype:
        assert context.root is not None
        shard_again(context.root, context, dataclasses.replace(context.options, dtype=precision))


def require_same_groups(model: nn.Module, options: Options, front_end: str) -> None:
    """A front end deals batches by its own options, so a model that comes compiled must have the same."""
    mesh = require_context(model).mesh
    for axis in ("tp", "cp", "pp"):
        if mesh[axis].size != getattr(options, axis):
            raise UsageError(f"the model has {axis}={mesh[axis].size}. Pass the same to {front_end}")


def move_unless_offloaded(model: nn.Module, device: torch.device) -> None:
    if require_context(model).options.offload_settings is None:
        model.to(device)


def load_with(name_or_path: str | os.PathLike[str], options: Options, model_class: Any, **loader_options: Any) -> Any:
    """:func:`from_pretrained`, for the front ends."""
    asked_for = loader_options.pop("torch_dtype", None) or "auto"
    stored_as = torch.float32 if options.dtype else asked_for
    with shared_errors():
        model, sources = open_model(name_or_path, model_class, stored_as, **loader_options)
    if options.dtype == torch.float32:
        options = dataclasses.replace(options, dtype=None)  # there is nothing to cast
    return compile_with(model, options, sources)
