"""``AdamW``, ``Adam`` and ``Lion``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.options import Precision
from autotp.passes.torch_internals import named_range
from autotp.runtime.context import context_of, coordinator_of
from autotp.runtime.parameters.clipping import over_all_ranks, owned_parts
from autotp.zero.coordinator import Coordinator
from autotp.zero.loss_scale.scaling import Scaler
from autotp.zero.offload.host import Host

from . import kernels, offloaded, state_dicts
from .update import FLOATS, MOMENT_TYPES, Rates, Update, is_dense, same_order

Group = dict[str, Any]
Updates = dict[Tensor, Update]  # by parameter
_SEED_SPACING = 2**20  # between parameters. The kernels add the step's number to the seed


class FusedOptimizer(Optimizer):
    """The base of autotp's optimizers, whose kernels unscale, clip, update and cast in one pass.

    A 16-bit parameter gets a float32 master in its state. Gradients are read and never changed.
    """

    moments: tuple[str, ...]  # their keys in the state
    _autotp_is_elementwise = True

    def __init__(
        self, params: ParamsT, defaults: Group, max_grad_norm: float | None, moment_dtype: torch.dtype
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm >= 0:
            raise ValueError(f"max_grad_norm must be at least 0, not {max_grad_norm}")
        if moment_dtype not in MOMENT_TYPES:
            raise ValueError(f"moment_dtype must be torch.float32 or torch.bfloat16, not {moment_dtype}")
        self.max_grad_norm = max_grad_norm
        self.moment_dtype = moment_dtype
        self.grad_norm: Tensor | None = None  # before clipping, at the last step that needed it
        self._skipped = Scaler(Precision())  # counts for parameters that are of no parallel model
        self._vetoes: list[Tensor] = []
        self._checked: dict[int, list[Any]] = {}  # by seed: the signature of each parameter's last update
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        kept = {"max_grad_norm": self.max_grad_norm, "moment_dtype": self.moment_dtype, "grad_norm": self.grad_norm}
        return super().__getstate__() | kept | {"_vetoes": [], "_checked": {}, "_skipped": Scaler(Precision())}

    def add_param_group(self, param_group: Group) -> None:
        settings = self.defaults | param_group
        for key in ("lr", "eps", "weight_decay"):
            if not settings.get(key, 0) >= 0:
                raise ValueError(f"{key} must be at least 0, not {settings[key]}")
        if len(settings["betas"]) != 2 or not all(0 <= beta < 1 for beta in settings["betas"]):
            raise ValueError(f"betas must be two numbers in [0, 1), not {settings['betas']}")
        super().add_param_group(param_group)

    def rates(self, group: Group) -> Rates:
        """A parameter group's settings, as the kernels take them."""
        raise NotImplementedError

    def add_vetoes(self, vetoes: Sequence[Tensor]) -> None:
        """Take flags on the device, any of which blocks the step that is about to run."""
        self._vetoes += vetoes

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, grad_scale: float | Tensor = 1.0) -> Any:
        """Update the parameters. ``grad_scale`` is the factor by which you have multiplied the loss, if you have."""
        with torch.enable_grad():
            loss = closure() if closure else None
        vetoes = self._vetoes
        self._vetoes = []
        with named_range("autotp::optimizer"):
            if updates := self._updates():
                self._apply(updates, self._scale(updates, grad_scale, vetoes))
                copies = [update.copy for update in updates.values() if update.copy is not None]
                torch.autograd.graph.increment_version([*updates, *copies])
        return loss

    def _apply(self, updates: Updates, scale: Tensor | None) -> None:
        """Run the kernels. Where they can, they also write the compute copies."""
        for coordinator, own in _by_model(updates).items():
            own_updates = list(own.values())
            if coordinator is None:
                kernels.apply(own_updates, scale)
                continue
            targets = [coordinator.updates.claim_cast_target(parameter) for parameter in own]
            if coordinator.host:
                offloaded.apply(coordinator.host, own_updates, targets, scale)
                continue
            for update, target in zip(own_updates, targets, strict=True):
                if target is not None:
                    update.copy = target
            kernels.apply(own_updates, scale)

    def _updates(self) -> Updates:
        """What is to be done to each parameter that has a gradient."""
        updates = {}
        seed = 0
        for group in self.param_groups:
            rates = self.rates(group)
            for parameter in group["params"]:
                seed += _SEED_SPACING
                if parameter.grad is not None:
                    updates[parameter] = self._update(parameter, parameter.grad, rates, seed)
        return updates

    def _update(self, parameter: Tensor, grad: Tensor, rates: Rates, seed: int) -> Update:
        if grad.is_sparse:
            raise UsageError(
                f"{type(self).__name__} takes no sparse gradient. Pass sparse=False to the embedding, or give its "
                "weight to SparseAdam, SGD or Adagrad"
            )
        if parameter.dtype not in FLOATS or grad.layout != torch.strided:
            raise TypeError(
                f"{type(self).__name__} takes {FLOATS} with dense gradients, not {parameter.dtype}, {grad.layout}"
            )
        if not is_dense(parameter):
            raise ValueError(
                f"a parameter of shape {tuple(parameter.shape)} has gaps in memory: strides {parameter.stride()}"
            )
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state.update({key: self.new_state(parameter, key) for key in self.moments})
        if not same_order(grad, parameter):
            grad = torch.empty_like(parameter, dtype=grad.dtype).copy_(grad)
        update = Update(rates, parameter, grad, state["exp_avg"], state.get("exp_avg_sq"), state["step"], seed=seed)
        if parameter.dtype != torch.float32:
            if "master" not in state:
                state["master"] = self.new_state(parameter, "master").copy_(parameter)
            update.master = state["master"]
            update.copy = parameter
            update.follow_copy = True
        signature = update.signature()
        if signature != self._checked.get(seed):
            update.check()
            self._checked[seed] = signature
        return update

    def _scale(self, updates: Updates, grad_scale: float | Tensor, vetoes: list[Tensor]) -> Tensor | None:
        """What to multiply gradients by, or NaN to skip the step. It stays on the device."""
        scale = None
        coordinators = [each for each in dict.fromkeys(map(coordinator_of, updates)) if each is not None]
        is_scaled = isinstance(grad_scale, Tensor) or grad_scale != 1
        norm_is_awaited = any(coordinator.verdict.awaits_norm for coordinator in coordinators)
        if self.max_grad_norm or is_scaled or norm_is_awaited:
            host = coordinators[0].host if coordinators else None
            with named_range("autotp::clip"):
                norm = _gradient_norm(updates, host) / grad_scale
                limit = self.max_grad_norm or math.inf
                clip = (limit / (norm + 1e-6)).clamp(max=1.0)
                scale = torch.where(norm.isfinite(), clip / grad_scale, math.nan)
            self.grad_norm = norm
            self._report(norm, updates)
        for veto in vetoes:
            scale = torch.where(veto, math.nan, 1.0 if scale is None else scale)
        return scale

    def _report(self, norm: Tensor, updates: Updates) -> None:
        """Have each model count the step as skipped if this norm is not finite, unless it has judged the step."""
        for context in dict.fromkeys(map(context_of, updates)):
            verdict = context.coordinator.verdict if context and context.coordinator else None
            if verdict and verdict.applies:
                verdict.take_norm(norm)
            elif context and self.max_grad_norm:
                context.scaler.note_step(~norm.isfinite())
        if self.max_grad_norm and not any(map(context_of, updates)):
            self._skipped.note_step(~norm.isfinite())
            self._skipped.after_step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's state, or that of torch's Adam. torch would cast all of it to each parameter's type."""
        with state_dicts.loading(self, state_dict) as own:
            super().load_state_dict(own | {"state": {}})
            for group, saved_group in zip(self.param_groups, own["param_groups"], strict=True):
                for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                    for name, value in own["state"].get(key, {}).items():
                        self.state[parameter][name] = self._loaded(parameter, name, value)
                group.update(self.defaults | group)

    def _loaded(self, parameter: Tensor, name: str, value: Any) -> Any:
        """A saved value, in the type and the place in which this optimizer keeps it."""
        if name == "step":
            return torch.tensor(float(value), dtype=torch.float32, device=parameter.device)
        if not isinstance(value, Tensor):
            return value
        if value.shape != parameter.shape:
            raise ValueError(f"the saved {name} is {tuple(value.shape)}, not {tuple(parameter.shape)}")
        return self.new_state(parameter, name).copy_(value)

    def new_state(self, parameter: Tensor, name: str) -> Tensor:
        """Zeros, in the type and the place in which this optimizer keeps the elementwise state ``name``."""
        dtype = self.moment_dtype if name in self.moments else torch.float32
        host = host_of(parameter)
        if host and host.keeps_state_in_files:
            return host.zeros(parameter.shape, dtype, "nvme")
        return torch.zeros_like(parameter, dtype=dtype)


def host_of(parameter: Tensor) -> Host | None:
    """Where a parameter lives, if it is offloaded."""
    coordinator = coordinator_of(parameter)
    return coordinator.host if coordinator else None


def _by_model(updates: Updates) -> dict[Coordinator | None, Updates]:
    """The updates of each model that uses ZeRO, and under ``None`` all others."""
    found: dict[Coordinator | None, Updates] = {}
    for parameter, update in updates.items():
        found.setdefault(coordinator_of(parameter), {})[parameter] = update
    return found


def _gradient_norm(updates: Updates, host: Host | None) -> Tensor:
    """The 2-norm of the whole gradients. Every rank must call this."""
    grads = [(update.grad, layout_of(parameter)) for parameter, update in updates.items()]
    owned = owned_parts(grads)
    first_grad, _ = grads[0]
    own_norm = offloaded.norm(host, owned) if host else kernels.norm(owned, first_grad.device)
    return over_all_ranks(own_norm, grads, 2.0)


class Adam(FusedOptimizer):
    """As ``torch.optim.Adam``: weight decay is added to the gradient.

    Args:
        max_grad_norm: Clip by the whole model's gradient norm, and skip a step in which it is not finite.
        bias_correction: Whether to correct the moments for having started at zero.
        moment_dtype: ``torch.bfloat16`` halves the moments, which are then rounded stochastically.
    """

    moments = ("exp_avg", "exp_avg_sq")
    _default_decay = 0.0

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        max_grad_norm: float | None = None,
        bias_correction: bool = True,
        moment_dtype: torch.dtype = torch.float32,
    ) -> None:
        decay = self._default_decay if weight_decay is None else weight_decay
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": decay, "bias_correction": bias_correction}
        super().__init__(params, defaults, max_grad_norm, moment_dtype)

    def rates(self, group: Group) -> Rates:
        beta1, beta2 = map(float, group["betas"])
        decay, corrects = group["weight_decay"], group["bias_correction"]
        return Rates(float(group["lr"]), beta1, beta2, group["eps"], l2=decay, bias_correction=corrects)


class AdamW(Adam):
    """As ``torch.optim.AdamW``: weight decay, 0.01 by default, shrinks the weight. Otherwise as :class:`Adam`."""

    _default_decay = 0.01

    def rates(self, group: Group) -> Rates:
        return super().rates(group)._replace(l2=0.0, decay=group["weight_decay"])


class Lion(FusedOptimizer):
    """Steps by the sign of a blend of gradient and momentum. Weight decay and the keywords are as in :class:`AdamW`."""

    moments = ("exp_avg",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        max_grad_norm: float | None = None,
        moment_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, max_grad_norm, moment_dtype)

    def rates(self, group: Group) -> Rates:
        beta1, beta2 = map(float, group["betas"])
        return Rates(float(group["lr"]), beta1, beta2, decay=group["weight_decay"])
