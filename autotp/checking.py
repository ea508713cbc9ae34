"""Compare a parallel step with the same step in one plain process."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import api
from .access import get_full_grad
from .errors import UsageError
from .example_inputs import Inputs, as_arguments
from .graph_compiler import device_of
from .mesh import arrange
from .passes.torch_internals import pytree

_FLOOR = 1e-3  # a gradient that is zero in theory is only rounding, so it is judged against this share of the largest


@dataclass(frozen=True)
class CheckResult:
    """Errors are the largest difference over all ranks, relative to the largest value of the reference tensor."""

    loss: float
    reference_loss: float
    loss_error: float
    gradient_errors: Mapping[str, float]
    parameter_share: float
    tolerance: float

    @property
    def mismatches(self) -> list[str]:
        errors = {"loss": self.loss_error, **self.gradient_errors}
        return [name for name, error in errors.items() if not error <= self.tolerance]

    @property
    def ok(self) -> bool:
        return not self.mismatches

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        worst = sorted(self.gradient_errors.items(), key=lambda item: -item[1])
        listed = [item for item in worst if item[1] > self.tolerance][:10] or worst[:1]
        return "\n".join([
            f"loss {self.loss:.6f}, one process {self.reference_loss:.6f} (error {self.loss_error:.1e})",
            f"{len(worst)} gradients; largest error: " + ", ".join(f"{error:.1e} in {name}" for name, error in listed),
            f"a rank holds at most {self.parameter_share:.1%} of the parameters",
            f"{'OK: none' if self.ok else f'MISMATCH: {len(self.mismatches)}'} above {self.tolerance:g}",
        ])  # fmt: skip


def check(
    model: nn.Module,
    inputs: Inputs,
    tp: int = 1,
    *,
    loss_fn: Callable[[Any], Tensor] | None = None,
    tolerance: float = 1e-4,
    **options: Any,
) -> CheckResult:
    """Run one forward and backward on two copies of ``model``, one plain and one compiled. Every rank must call this.

    Args:
        inputs: Forward's arguments, as a tuple or a dict. Rank 0's weights and inputs are used on all ranks.
        loss_fn: Makes a loss of the output. By default its ``loss``, or a fixed random weighting of its first tensor.
        options: Passed to :func:`autotp.compile`.

    Dropout is compared too where the masks can be those of one process: on a CPU with dp=1. Elsewhere the check
    runs in eval mode.
    """
    device = device_of(list(model.parameters()))
    ranks = arrange(tp, device)
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, as_arguments(inputs))
    reference = copy.deepcopy(model).train(model.training and device.type == "cpu" and ranks.topology.dp == 1)
    for tensor in [*reference.parameters(), *reference.buffers(), *pytree.tree_leaves((args, kwargs))]:
        if isinstance(tensor, Tensor):
            ranks.take_from_first(tensor)
    options = {"example_inputs": inputs, "exact_rng": True} | options
    parallel = api.compile(copy.deepcopy(reference), tp, **options)

    def step(module: nn.Module) -> float:
        module.zero_grad()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            loss = (loss_fn or _default_loss)(module(*args, **kwargs))
            loss.backward()
        return loss.item()

    expected, loss = step(reference), step(parallel)
    wanted = {name: p.grad for name, p in reference.named_parameters() if p.requires_grad}
    floor = _FLOOR * max((float(grad.abs().max()) for grad in wanted.values() if grad is not None), default=0.0)
    errors = [_error(get_full_grad(parallel.get_parameter(name)), grad, floor) for name, grad in wanted.items()]
    share = sum(p.numel() for p in parallel.parameters()) / sum(p.numel() for p in reference.parameters())
    worst = torch.tensor([share, abs(loss - expected) / max(abs(expected), 1.0), *errors]).nan_to_num(math.inf)
    if ranks.size > 1:
        dist.all_reduce(worst, dist.ReduceOp.MAX, ranks.world_host)
    share, loss_error, *errors = worst.tolist()
    return CheckResult(loss, expected, loss_error, dict(zip(wanted, errors, strict=True)), share, tolerance)


def _default_loss(output: Any) -> Tensor:
    if isinstance(loss := getattr(output, "loss", None), Tensor):
        return loss
    tensors = [x for x in pytree.tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
    if not tensors:
        raise UsageError("the model's output has no tensor with a gradient. Pass loss_fn=")
    first = min(tensors, key=lambda x: x.ndim > 0)
    weights = torch.randn(first.shape, generator=torch.Generator().manual_seed(0)) if first.ndim else torch.ones(())
    return (first * weights.to(first.device)).mean()


def _error(actual: Tensor | None, expected: Tensor | None, floor: float) -> float:
    if actual is None or expected is None:  # no gradient is the same as a zero one
        present = actual if expected is None else expected
        return math.inf if present is not None and present.any() else 0.0
    difference = float((actual - expected).abs().max()) if expected.numel() else 0.0
    return difference and difference / max(float(expected.abs().max()), floor, 1e-30)
