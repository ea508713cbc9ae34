"""float16's loss scale, and skipping steps whose gradients are not finite.

Whether a step overflowed is a flag on the device, which blocks the update there. The host reads it when it next needs
to: at the next backward if the scale is dynamic, and otherwise at the next step. By then the device has work queued.
"""

from __future__ import annotations

import functools
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core import batch_check, patches
from autotp.core.errors import NonFiniteError, SkippedStepWarning, UsageError
from autotp.core.mesh import Mesh
from autotp.core.options import Precision
from autotp.core.readback import Readback
from autotp.passes import torch_internals as internals

from .seen import Seen


@dataclass(frozen=True)
class StepStatus:
    """What became of the optimizer steps so far."""

    skipped_steps: int = 0
    last_step_skipped: bool = False
    loss_scale: float = 1.0


_COUNTS = ("skipped_steps", "last_step_skipped", "good_steps", "hopeless_steps", "patience")
_roots: list[Tensor] = []  # what the running backward started from


@functools.cache
def _watch_roots() -> None:
    """autograd does not tell a running backward's roots, so they are noted on the way in."""
    stock = torch.autograd.backward

    @functools.wraps(stock)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        outer = _roots[:]
        _roots[:] = outer or [x for x in internals.pytree.tree_leaves(tensors) if isinstance(x, Tensor)]
        try:
            stock(tensors, *args, **kwargs)
        finally:
            _roots[:] = outer

    patches.replace("torch.autograd.backward", backward)


class Scaler:
    def __init__(self, precision: Precision, mesh: Mesh) -> None:
        self.precision, self.mesh = precision, mesh
        self.scales = precision.dtype == torch.float16
        self.scale = (precision.loss_scale or precision.initial_scale) if self.scales else 1.0
        self.skipped_steps, self.last_step_skipped = 0, False
        self.good_steps, self.hopeless_steps, self.patience = 0, 0, precision.hysteresis
        self._forwards: deque[range] = deque(maxlen=256)  # the autograd nodes that each recent forward made
        self._checked_losses = Seen()
        self._unread: Readback | None = None  # whether the last step overflowed
        self._reads_at_once = False
        if self.scales:
            _watch_roots()

    @property
    def status(self) -> StepStatus:
        self.catch_up()
        return StepStatus(self.skipped_steps, self.last_step_skipped, self.scale)

    @property
    def is_waiting(self) -> bool:
        """Whether ``status`` would wait for the device."""
        return self._unread is not None

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        counts = {key: getattr(self, key) for key in _COUNTS}
        return counts | {"scale": self.scale if self._dynamic else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unread = None
        vars(self).update({key: state[key] for key in _COUNTS if key in state})
        if self._dynamic and state["scale"]:
            self.scale = float(state["scale"])

    def entering(self, x: Tensor) -> Tensor:
        return _Rescale.apply(x, self, False) if self.scales and x.requires_grad else x

    def leaving(self, x: Tensor) -> Tensor:
        """Outputs become float32, so that a loss computed from them has gradients that do not underflow."""
        return _Rescale.apply(x, self, True) if self.scales and x.requires_grad else x

    def note_forward(self, first_node: int) -> None:
        self._forwards.append(range(first_node, internals.next_node_number()))

    def begin_backward(self) -> None:
        if self._dynamic:
            self.catch_up()
        if self.scales and self._forwards:
            # A loss that is built in another way has another last node, or another number of nodes.
            made, nodes = self._forwards[-1], [root.grad_fn for root in _roots if root.grad_fn]
            shape = (len(made), *((node.name(), internals.node_number(node) - made.stop) for node in nodes))
            self._checked_losses.once(shape, self._require_scaled_paths)

    def _require_scaled_paths(self) -> None:
        """During backward: a gradient that enters a forward other than by its outputs would miss the scale."""

        def inside(node: Any) -> bool:
            return any(internals.node_number(node) in made for made in reversed(self._forwards))

        waiting, seen = [root.grad_fn for root in _roots], set()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen or getattr(node, "scaler", None) is self:
                continue
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            if inside(node):
                raise UsageError(
                    "in float16 the loss must be computed from what forward returns, in tensors, tuples or dicts. "
                    f"This one also uses a tensor that left another way ({node.name()}), which cannot be scaled"
                )

    def find_overflow(self, grads: Sequence[Tensor], device: torch.device) -> Tensor:
        """Whether a gradient on any rank is not finite, as a flag on the gradients' device."""
        grads = [grad for grad in grads if grad.numel()]
        overflow = torch.zeros((), dtype=torch.int32, device=device)
        if grads:
            overflow += ~torch.stack(internals.norm_of_each(grads)).isfinite().all()
        if self.mesh.size > 1:
            dist.all_reduce(overflow, dist.ReduceOp.MAX, self.mesh.world_host if overflow.is_cpu else None)
        return overflow.bool()

    def note(self, overflow: Tensor) -> None:
        """Once a step. The flag is counted in ``catch_up``."""
        self.catch_up()
        self._unread, self._reads_at_once = Readback(overflow), batch_check.is_on_host(overflow)

    def after_step(self) -> None:
        if self._reads_at_once:
            self.catch_up()

    def catch_up(self, overflowed: bool | None = None) -> None:
        """Count the last step, if that is still to do. A caller that has read its flag passes it."""
        unread, self._unread = self._unread, None
        if unread is None:
            return
        self.last_step_skipped = unread.read() if overflowed is None else overflowed
        if self.last_step_skipped:
            self._overflowed()
        else:
            self._succeeded()

    @property
    def _dynamic(self) -> bool:
        return self.scales and self.precision.loss_scale is None

    def _succeeded(self) -> None:
        self.hopeless_steps, self.good_steps = 0, self.good_steps + 1
        grows = self.good_steps % self.precision.growth_interval == 0
        if grows or self.precision.consecutive_hysteresis:
            self.patience = self.precision.hysteresis
        if grows and self._dynamic:
            self.scale *= 2

    def _overflowed(self) -> None:
        self.skipped_steps, self.good_steps = self.skipped_steps + 1, 0
        if not self._dynamic or self.scale <= self.precision.min_scale:
            self.hopeless_steps += 1
        elif self.patience > 1:
            self.patience -= 1
        else:
            self.scale = max(self.scale / 2, self.precision.min_scale)
        scale = f"; the loss scale is {self.scale:g}" if self.scales else ""
        if self.hopeless_steps >= self.precision.max_skipped_steps:
            raise NonFiniteError(f"gradients were not finite for {self.hopeless_steps} steps in a row{scale}")
        message = f"autotp: skipped a step whose gradients were not finite ({self.skipped_steps} so far){scale}"
        warnings.warn(message, SkippedStepWarning, stacklevel=2)


class _Rescale(torch.autograd.Function):
    """Backward: multiplies by the loss scale at an output, and divides by it at an input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scaler: Scaler, is_output: bool) -> Tensor:
        ctx.scaler, ctx.is_output = scaler, is_output
        return x.to(torch.float32 if is_output else x.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad * ctx.scaler.scale if ctx.is_output else grad / ctx.scaler.scale, None, None
