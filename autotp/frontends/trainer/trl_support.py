"""What trl's trainers need beyond transformers' ``Trainer``. trl has no hooks for it, so its private names are here."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from autotp.core import patches
from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh
from autotp.runtime.outside.whole_tensor import plain
from autotp.runtime.whole import whole

from .trl_heads import Divergence, LogProbabilities

_HEADS = {
    "trl.trainer.utils._ChunkedLogProbFunction": LogProbabilities,
    "trl.trainer.distillation_trainer.ChunkedDivergenceFunction": Divergence,
}
_accelerator: contextvars.ContextVar[Any] = contextvars.ContextVar("of the trainer that is in a step", default=None)


def is_trl_trainer(cls: type) -> bool:
    return any(base.__module__.startswith("trl.") for base in cls.__mro__)


@functools.cache
def install() -> None:
    """Older versions lack some of these names, and then compute from the logits, which is right too."""
    for target in (*_HEADS, *patches.TRL_GATHERS):
        with contextlib.suppress(ImportError, AttributeError):
            patches.replace(target, _HEADS.get(target, _over_dp)(pkgutil.resolve_name(target)))


def _over_dp(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """trl calls accelerate's free functions, which would count each rank of a tp group as a process."""

    @functools.wraps(stock)
    def gather(value: Any) -> Any:
        accelerator = _accelerator.get()
        if accelerator is None:
            return stock(value)
        if isinstance(value, Tensor):  # rewards: a function that draws or times must not part the ranks of a group
            return accelerator.gather(accelerator.from_first_of_group(value))
        return accelerator.gather_objects(value)

    return gather


@contextlib.contextmanager
def in_step(accelerator: Any) -> Iterator[None]:
    token = _accelerator.set(accelerator)
    try:
        yield
    finally:
        _accelerator.reset(token)


def count_groups_as_processes(args: Any, mesh: Mesh) -> None:
    """The configs of GRPO and RLOO have multiplied by the world size, where only dp ranks see different prompts."""
    if mesh.cp_tp.size == 1 or not getattr(args, "generation_batch_size", None):
        return
    size = args.per_device_train_batch_size * mesh["dp"].size * args.steps_per_generation
    if size % args.num_generations:
        raise UsageError(
            f"a tp group counts as one device, so {size} completions are generated at a time, which num_generations="
            f"{args.num_generations} does not divide. Raise per_device_train_batch_size or steps_per_generation"
        )
    if size != args.generation_batch_size and args.steps_per_generation != args.gradient_accumulation_steps:
        warnings.warn(
            f"autotp: a tp group counts as one device, so generation_batch_size is {size} and not "
            f"{args.generation_batch_size}. To choose it, set steps_per_generation, now {args.steps_per_generation}",
            stacklevel=2,
        )
    args.generation_batch_size = size


def send_whole_weights(trainer: Any, model: nn.Module, mesh: Mesh) -> None:
    """Have vLLM get each weight whole, with its adapters merged, and one at a time."""
    generation = getattr(trainer, "vllm_generation", None)
    if generation is None:
        return
    if generation.mode == "colocate" and mesh.cp_tp.size > 1:
        raise UsageError('with tp or cp > 1, vLLM cannot run in the same processes. Set vllm_mode="server"')
    stock = generation._iter_named_params

    def whole_weights() -> Iterator[tuple[str, Tensor]]:
        weights = stock()
        while True:
            with whole(model):  # for trl's code alone, and not for the client's
                found = next(weights, None)
            if found is None:
                return
            name, weight = found
            yield name, plain(weight).detach()

    generation._iter_named_params = whole_weights
