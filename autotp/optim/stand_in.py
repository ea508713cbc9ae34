"""A throwaway copy of an optimizer, on which its ``step`` runs for some of the parameters.

One update takes several such calls. Each starts from the counters that the optimizer had before the update, and only
the last one's are kept, so that ``self.steps += 1`` counts once.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotp.core.layout import face_of, own_shard
from autotp.passes import torch_internals as internals

from .state import local_state

Table = dict[Any, Any]


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's attributes, without its hooks and without what autotp and schedulers have put on it."""
    attributes = {}
    for name, value in vars(optimizer).items():
        if not name.startswith("_autotp") and not (name in ("step", "zero_grad") and callable(value)):
            attributes[name] = OrderedDict() if internals.is_hook_table(name) else value
    return attributes


class StandIn:
    """``optimizer`` is the copy. It shares the state of the chosen parameters with the real one."""

    def __init__(self, real: Optimizer, chosen: Collection[Tensor], needs_gradients: bool) -> None:
        self._chosen = dict.fromkeys(chosen)
        self._flags = local_state(real).flags
        self._needs_gradients = needs_gradients
        self._copies: dict[int, Any] = {}  # an optimizer that wraps another shares groups or state with it
        self._counters: list[tuple[Table, Table, list[Any]]] = []  # a real table, its copy, and the keys to leave
        self._states: list[tuple[Table, Table]] = []
        self._placeholders: dict[Tensor, Table] = {}
        self.optimizer = self._copy_optimizer(real)

    def _copy_optimizer(self, real: Optimizer) -> Optimizer:
        if id(real) in self._copies:
            return self._copies[id(real)]
        copied = self._copies[id(real)] = object.__new__(type(real))
        attributes = own_attributes(real)
        replaced = {"param_groups": [self._copy_group(group) for group in real.param_groups]}
        replaced |= {name: value for name, value in attributes.items() if internals.is_hook_table(name)}
        for name, value in attributes.items():
            if isinstance(value, Optimizer):
                replaced[name] = self._copy_optimizer(value)  # type: ignore[assignment]
        vars(copied).update(_with_own_counters(attributes) | replaced, state=self._copy_state(local_state(real)))
        self._counters.append((vars(real), vars(copied), [*replaced, "state"]))
        return copied

    def _copy_group(self, real: Table) -> Table:
        if id(real) not in self._copies:
            copied = self._copies[id(real)] = _with_own_counters(real)
            copied["params"] = [parameter for parameter in real["params"] if parameter in self._chosen]
            if real["params"] and not copied["params"]:
                copied["params"] = [self._placeholder_for(real["params"][0])]
            self._counters.append((real, copied, ["params"]))
        return self._copies[id(real)]

    def _placeholder_for(self, parameter: Tensor) -> Tensor:
        """Some optimizers look at the first parameter of a group, for its device."""
        placeholder = nn.Parameter(torch.ones((1,) * parameter.ndim, dtype=parameter.dtype, device=parameter.device))
        placeholder.grad = torch.ones_like(placeholder) if self._needs_gradients else None
        self._placeholders[placeholder] = dict(self._flags.get(own_shard(parameter), {}))
        return placeholder

    def _copy_state(self, real: Table) -> Table:
        if id(real) not in self._copies:
            copied = self._copies[id(real)] = defaultdict(dict, self._placeholders)
            for key, value in dict.items(real):
                if not isinstance(key, Tensor):
                    copied[key] = _with_own_counters(value) if isinstance(value, dict) else _own(value)
                elif face_of(key) in self._chosen:
                    copied[face_of(key)] = value
            self._states.append((real, copied))
        return self._copies[id(real)]

    def keep_state(self) -> None:
        """Give the real optimizer what the step has made of the chosen parameters' state."""
        for real, copied in self._states:
            real.update({own_shard(key): value for key, value in copied.items() if key in self._chosen})

    def keep_counters(self) -> None:
        """Give it all else that the step has changed."""
        for real, copied in self._states:
            real.update({key: value for key, value in copied.items() if not isinstance(key, Tensor)})
        for real, copied, left in self._counters:
            for key in copied.keys() - left:
                if _is_counter(real.get(key)) and _is_counter(copied[key]):
                    real[key].copy_(copied[key])  # a scheduler may hold the tensor
                else:
                    real[key] = copied[key]


def _is_counter(value: Any) -> bool:
    return type(value) is Tensor and value.numel() == 1


def _own(value: Any) -> Any:
    return value.clone() if _is_counter(value) else value


def _with_own_counters(table: Table) -> Table:
    return {key: _own(value) for key, value in table.items()}
