"""``AdamW``, ``Adam`` and ``Lion``."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from autotp.core.layout import layout_of
from autotp.passes.torch_internals import named_range
from autotp.runtime.clipping import over_all_ranks, owned_parts
from autotp.runtime.context import runtime_of
from autotp.zero.offload.host import Host

from . import kernels, offloaded
from .update import FLOATS, Rates, Update, is_dense, same_order

Group = dict[str, Any]


class FusedOptimizer(Optimizer):
    """A 16-bit parameter gets a float32 master in its state. Gradients are read and never changed."""

    moments: tuple[str, ...]

    def __init__(
        self, params: ParamsT, defaults: Group, max_grad_norm: float | None, moment_dtype: torch.dtype
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm >= 0:
            raise ValueError(f"max_grad_norm must be at least 0, not {max_grad_norm}")
        if moment_dtype not in FLOATS[:2]:
            raise ValueError(f"moment_dtype must be torch.float32 or torch.bfloat16, not {moment_dtype}")
        self.max_grad_norm, self.moment_dtype = max_grad_norm, moment_dtype
        self.grad_norm: Tensor | None = None  # before clipping, at the last step that needed it
        self.vetoes: list[Tensor] = []  # flags on the device, any of which blocks the step that is about to run
        self._checked: dict[int, list[Any]] = {}  # by seed: the signature of each parameter's last update
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return (
            super().__getstate__()
            | {key: getattr(self, key) for key in ("max_grad_norm", "moment_dtype", "grad_norm")}
            | {"vetoes": [], "_checked": {}}
        )

    def add_param_group(self, param_group: Group) -> None:
        settings = self.defaults | param_group
        for key in ("lr", "eps", "weight_decay"):
            if not settings.get(key, 0) >= 0:
                raise ValueError(f"{key} must be at least 0, not {settings[key]}")
        if len(settings["betas"]) != 2 or not all(0 <= beta < 1 for beta in settings["betas"]):
            raise ValueError(f"betas must be two numbers in [0, 1), not {settings['betas']}")
        super().add_param_group(param_group)

    def rates(self, group: Group) -> Rates:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, grad_scale: float | Tensor = 1.0) -> Any:
        """``grad_scale`` is the factor by which the loss was multiplied, if you scale it yourself."""
        with torch.enable_grad():
            loss = closure() if closure else None
        vetoes, self.vetoes = self.vetoes, []
        with named_range("autotp::optimizer"):
            if updates := dict(self._updates()):
                self._apply(updates, self._scale(updates, grad_scale, vetoes))
                written = [x for p, u in updates.items() for x in (p, u.copy) if x is not None]
                torch.autograd.graph.increment_version(written)
        return loss

    def _apply(self, updates: dict[Tensor, Update], scale: Tensor | None) -> None:
        for runtime in dict.fromkeys(map(runtime_of, updates)):
            own = {p: u for p, u in updates.items() if runtime_of(p) is runtime}
            targets = [runtime.cast_target(p) if runtime else None for p in own]
            if runtime and runtime.host:
                offloaded.apply(runtime.host, list(own.values()), targets, scale)
                continue
            for update, target in zip(own.values(), targets, strict=True):
                update.copy = update.copy if target is None else target
            kernels.apply(list(own.values()), scale)

    def _updates(self) -> Iterator[tuple[Tensor, Update]]:
        index = 0
        for group in self.param_groups:
            rates = self.rates(group)
            for parameter in group["params"]:
                index += 1
                if parameter.grad is not None:
                    yield parameter, self._update(parameter, parameter.grad, rates, index << 20)

    def _update(self, parameter: Tensor, grad: Tensor, rates: Rates, seed: int) -> Update:
        if parameter.dtype not in FLOATS or grad.layout != torch.strided:
            raise TypeError(
                f"{type(self).__name__} takes {FLOATS} with dense gradients, not {parameter.dtype}, {grad.layout}"
            )
        if not is_dense(parameter):
            raise ValueError(
                f"a parameter of shape {tuple(parameter.shape)} has gaps in memory: strides {parameter.stride()}"
            )
        state, narrow = self.state[parameter], parameter.dtype != torch.float32
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state.update({key: self.new_state(parameter, key) for key in self.moments})
        if narrow and "master" not in state:
            state["master"] = self.new_state(parameter, "master").copy_(parameter)
        if not same_order(grad, parameter):
            grad = torch.empty_like(parameter, dtype=grad.dtype).copy_(grad)
        master, copy = (state["master"], parameter) if narrow else (parameter, None)
        moments = state["exp_avg"], state.get("exp_avg_sq")
        update = Update(rates, master, grad, *moments, state["step"], copy, narrow, seed)
        if (signature := update.signature()) != self._checked.get(seed):
            update.check()
            self._checked[seed] = signature
        return update

    def _scale(self, updates: dict[Tensor, Update], grad_scale: float | Tensor, vetoes: list[Tensor]) -> Tensor | None:
        """What to multiply gradients by, or NaN to skip the step. It stays on the device."""
        scale = None
        runtimes = list(filter(None, dict.fromkeys(map(runtime_of, updates))))
        scaled = isinstance(grad_scale, Tensor) or grad_scale != 1
        if self.max_grad_norm or scaled or any(runtime.awaits_verdict for runtime in runtimes):
            with named_range("autotp::clip"):
                self.grad_norm = norm = self._norm(updates, runtimes[0].host if runtimes else None) / grad_scale
                clip = ((self.max_grad_norm or math.inf) / (norm + 1e-6)).clamp(max=1.0)
                scale = torch.where(norm.isfinite(), clip / grad_scale, math.nan)
            for runtime in runtimes:
                runtime.take_verdict(norm)
        for veto in vetoes:
            scale = torch.where(veto, math.nan, 1.0 if scale is None else scale)
        return scale

    @staticmethod
    def _norm(updates: dict[Tensor, Update], host: Host | None) -> Tensor:
        pieces = [(update.grad, layout_of(parameter)) for parameter, update in updates.items()]
        owned = owned_parts(pieces)
        mine = offloaded.norm(host, owned) if host else kernels.norm(owned, pieces[0][0].device)
        return over_all_ranks(mine, pieces, 2.0)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of torch's Adam. torch would cast all of it to each parameter's type."""
        super().load_state_dict(state_dict | {"state": {}})
        saved = (key for group in state_dict["param_groups"] for key in group["params"])
        for key, parameter in zip(saved, (p for group in self.param_groups for p in group["params"]), strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                if name == "step":
                    value = torch.tensor(float(value), dtype=torch.float32, device=parameter.device)
                elif isinstance(value, Tensor):
                    if value.shape != parameter.shape:
                        raise ValueError(f"the saved {name} is {tuple(value.shape)}, not {tuple(parameter.shape)}")
                    value = self.new_state(parameter, name).copy_(value)
                self.state[parameter][name] = value
        for group in self.param_groups:
            group.update(self.defaults | group)

    def new_state(self, parameter: Tensor, name: str) -> Tensor:
        """Zeros, in the type and the place in which this optimizer keeps the elementwise state ``name``."""
        dtype, runtime = self.moment_dtype if name in self.moments else torch.float32, runtime_of(parameter)
        if runtime and runtime.host and runtime.host.offload.optimizer == "nvme":
            return runtime.host.zeros(parameter.shape, dtype, "nvme")
        return torch.zeros_like(parameter, dtype=dtype)


class Adam(FusedOptimizer):
    """As ``torch.optim.Adam``: weight decay is added to the gradient.

    Args:
        max_grad_norm: Clip by the whole model's gradient norm, and skip a step in which it is not finite.
        bias_correction: Whether to correct the moments for having started at zero.
        moment_dtype: ``torch.bfloat16`` halves the moments, which are then rounded stochastically.
    """

    moments = ("exp_avg", "exp_avg_sq")
    _decay, _default_decay = "l2", 0.0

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
        (beta1, beta2), decay = map(float, group["betas"]), {self._decay: group["weight_decay"]}
        return Rates(float(group["lr"]), beta1, beta2, group["eps"], bias_correction=group["bias_correction"], **decay)


class AdamW(Adam):
    """As ``torch.optim.AdamW``: weight decay, 0.01 by default, shrinks the weight. Otherwise as :class:`Adam`."""

    _decay, _default_decay = "decay", 0.01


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
