"""Compare a parallel step with the same step in one plain process."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from autotp import api
from autotp.core.errors import UsageError
from autotp.core.layout import own_shard
from autotp.core.mesh import Mesh, arrange, sizes_in
from autotp.core.options import Options, Precision
from autotp.core.replicas import dense_gradient
from autotp.passes.call import op_name
from autotp.passes.float8.choosing import is_large_enough
from autotp.passes.float8.scaling import PRECISE, WIDE, scale_for, to_float8
from autotp.passes.torch_internals import TorchDispatchMode, pytree, running_backward_node, schema_of
from autotp.planner.example_inputs import Arguments, Inputs, as_arguments
from autotp.runtime.data_parallel import keep_mean_of_means
from autotp.runtime.parameters.access import get_full_grad
from autotp.runtime.regions.graph_compiler import device_of

_TOLERANCE = 1e-4
_MOST_ROUNDING = 1e-2  # that float32 is ever excused
_LOSS_SCALE = 128.0  # a dynamic scale starts by overflowing
_FLOOR = 1e-3  # a gradient that is zero in theory is only rounding, so it is judged against this share of the largest


@dataclass(frozen=True)
class CheckResult:
    """What :func:`check` found. An error is the largest difference on any rank, over the reference's largest value."""

    loss: float
    reference_loss: float
    loss_error: float
    gradient_errors: Mapping[str, float]
    parameter_share: float
    tolerance: float

    @property
    def mismatches(self) -> list[str]:
        """The loss and the gradients whose error is above the tolerance."""
        errors = {"loss": self.loss_error, **self.gradient_errors}
        return [name for name, error in errors.items() if not error <= self.tolerance]

    @property
    def ok(self) -> bool:
        """Whether the loss and every gradient are within the tolerance."""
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
            f"{'OK: none' if self.ok else f'MISMATCH: {len(self.mismatches)}'} above {self.tolerance:.2g}",
        ])  # fmt: skip


class InFloat64(TorchDispatchMode):
    """Models cast to float32 for their norms and their loss. Under this, such a cast keeps float64."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(x: Any) -> Any:
            if isinstance(x, Tensor) and x.dtype == torch.float32 and not schema_of(op).is_mutable:
                return x.double()
            return torch.float64 if x is torch.float32 else x

        args, kwargs = pytree.tree_map(widened, (args, kwargs or {}))
        return op(*args, **kwargs)


class WithFloat8Operands(TorchDispatchMode):
    """Rounds the operands of large products about as ``precision`` would, to show how much error that explains."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self._precision = precision

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op_name(op) not in ("mm", "addmm", "_grouped_mm"):
            return result
        first = int(op_name(op) == "addmm")
        left, right = args[first : first + 2]
        if not any(is_large_enough(x.shape, self._precision.float8_min_width) for x in (left, right, result)):
            return result
        is_wide = self._precision.float8 == "tensorwise" and running_backward_node() is not None
        rounded = _rounded(left, WIDE if is_wide else PRECISE), _rounded(right, PRECISE)
        return op(*args[:first], *rounded, *args[first + 2 :], **(kwargs or {}))


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    scale = scale_for(x.nan_to_num(0, 0, 0).abs().max(), dtype, power_of_two=False)
    return (to_float8(x, scale, dtype).float() / scale).to(x.dtype)


def check(
    model: nn.Module,
    inputs: Inputs,
    tp: int = 1,
    *,
    loss_fn: Callable[[Any], Tensor] | None = None,
    tolerance: float | None = None,
    dtype: torch.dtype | Precision | None = None,
    **options: Any,
) -> CheckResult:
    """Run one forward and backward on two copies of ``model``, one plain and one compiled. Every rank must call this.

    Args:
        inputs: Forward's arguments, as a tuple or a dict. Rank 0's weights and inputs are used on all ranks.
            Where dp divides their first dimension, each dp rank takes a part of it.
        loss_fn: Makes a loss of the output. By default its ``loss``, or a fixed random weighting of its first tensor.
        tolerance: By default 1e-4, or three times plain PyTorch's own rounding error where that is more:
            in the 16-bit ``dtype`` against float32, or in float32 against float64.
        dtype, options: Passed to :func:`autotp.compile`.

    Dropout is compared too where the masks can be those of one process: in float32, on a CPU, with dp=1 and pp=1.
    Elsewhere the check runs in eval mode.
    """
    device = device_of(list(model.parameters()))
    precision = Options(dtype=dtype).precision
    precision = replace(precision, loss_scale=precision.loss_scale or _LOSS_SCALE)
    mesh = arrange(device, **sizes_in(Options(tp, **options)))
    arguments = pytree.tree_map_only(Tensor, Tensor.clone, as_arguments(inputs))
    same_masks = device.type == "cpu" and mesh["dp"].size == mesh["pp"].size == 1 and not precision.is_mixed
    plain = copy.deepcopy(model) if same_masks else copy.deepcopy(model).eval()
    for tensor in [*plain.parameters(), *plain.buffers(), *pytree.tree_leaves(arguments)]:
        if isinstance(tensor, Tensor):
            mesh.take_from_first(tensor)
    options = {"example_inputs": inputs, "exact_rng": True} | options
    parallel = api.compile(copy.deepcopy(plain), tp, dtype=precision, **options)
    keep_mean_of_means(parallel)  # as the reference does, which knows the losses and not their labels

    reference = _Reference(plain, _parts(arguments, mesh["dp"].size), loss_fn or _default_loss)
    expected = reference.losses[mesh["dp"].rank]
    [loss] = reference.step(parallel, [reference.batches[mesh["dp"].rank]])
    errors = reference.errors_of(parallel)
    if tolerance is None:
        tolerance = reference.tolerance_for(precision, max(errors, default=0))
    share = _elements(parallel) / _elements(plain)
    loss_error = abs(loss - expected) / max(abs(expected), 1.0)
    tolerance, share, loss_error, *errors = _largest_over_ranks([tolerance, share, loss_error, *errors], mesh)
    if math.isinf(tolerance):
        raise UsageError(f"plain PyTorch gives no finite gradients for this model in {precision.dtype}")
    gradient_errors = dict(zip(reference.gradients, errors, strict=True))
    return CheckResult(loss, expected, loss_error, gradient_errors, share, tolerance)


class _Reference:
    """The step of one plain process, on the batches of all dp ranks."""

    def __init__(self, model: nn.Module, batches: list[Arguments], loss_fn: Callable[[Any], Tensor]) -> None:
        self.model = model
        self.batches = batches
        self.loss_fn = loss_fn
        self.losses = self.step(model, batches)
        self.gradients = {
            name: dense_gradient(each.grad) for name, each in model.named_parameters() if each.requires_grad
        }
        sizes = [float(grad.abs().max()) for grad in self.gradients.values() if grad is not None]
        self.floor = _FLOOR * max(sizes, default=0.0)

    def step(self, model: nn.Module, batches: list[Arguments]) -> list[float]:
        losses = []
        for args, kwargs in batches:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                loss = self.loss_fn(model(*args, **kwargs))
                (loss / len(batches)).backward()
            losses.append(loss.item())
        return losses

    def errors_of(self, model: nn.Module) -> list[float]:
        return [
            _error(dense_gradient(get_full_grad(model.get_parameter(name))), expected, self.floor)
            for name, expected in self.gradients.items()
        ]

    def tolerance_for(self, precision: Precision, largest_error: float) -> float:
        """Three times plain PyTorch's own rounding error, which is measured only where it may matter."""
        if precision.dtype and precision.float8:
            return 3 * self._error_in(precision.dtype, WithFloat8Operands(precision))
        if precision.dtype and precision.is_mixed:
            return 3 * self._error_in(precision.dtype, contextlib.nullcontext())
        if _TOLERANCE < largest_error < _MOST_ROUNDING:
            return min(max(_TOLERANCE, 3 * self._error_in(torch.float64, InFloat64())), _MOST_ROUNDING)
        return _TOLERANCE

    def _error_in(self, dtype: torch.dtype, mode: Any) -> float:
        model = copy.deepcopy(self.model).to(dtype)
        batches = pytree.tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, self.batches)
        with mode:
            self.step(model, batches)
        return max(self.errors_of(model))


def _elements(model: nn.Module) -> int:
    return sum(own_shard(parameter).numel() for parameter in model.parameters())


def _largest_over_ranks(figures: list[float], mesh: Mesh) -> list[float]:
    largest = torch.tensor(figures, dtype=torch.float64).nan_to_num(math.inf, math.inf)
    return mesh.world.max_over_ranks(largest).tolist()


def _parts(arguments: Arguments, dp: int) -> list[Arguments]:
    """Each dp rank's rows of the inputs, or all of them for each where they cannot be divided."""
    rows = {len(x) for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor) and x.ndim}
    if len(rows) != 1 or rows.pop() % dp:
        return [arguments] * dp

    def part(dp_rank: int) -> Arguments:
        return pytree.tree_map_only(Tensor, lambda x: x.chunk(dp)[dp_rank] if x.ndim else x, arguments)

    return [part(dp_rank) for dp_rank in range(dp)]


def _default_loss(output: Any) -> Tensor:
    if isinstance(loss := getattr(output, "loss", None), Tensor):
        return loss
    tensors = [x for x in pytree.tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
    if not tensors:
        raise UsageError("the model's output has no tensor with a gradient. Pass loss_fn=")
    first = next((x for x in tensors if x.ndim == 0), tensors[0])
    weights = torch.randn(first.shape, generator=torch.Generator().manual_seed(0)) if first.ndim else torch.ones(())
    return (first * weights.to(first.device)).mean()


def _error(actual: Tensor | None, expected: Tensor | None, floor: float) -> float:
    if actual is None or expected is None:  # no gradient is the same as a zero one
        present = actual if expected is None else expected
        return math.inf if present is not None and present.any() else 0.0
    if expected.numel() == 0:
        return 0.0
    difference = float((actual.to(expected.device) - expected).abs().max())
    return difference / max(float(expected.abs().max()), floor, 1e-30)
