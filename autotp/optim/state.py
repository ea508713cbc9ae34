"""An optimizer's state: shards for its step, and whole tensors for the script."""

from __future__ import annotations

import contextlib
import inspect
import json
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autotp.core.layout import face_of, layout_of, own_shard
from autotp.runtime.context import context_of
from autotp.runtime.parameters.whole_parameter import PLACE
from autotp.runtime.parameters.whole_tensor import WholeTensor, plain, shard_from
from autotp.serving import changes, reads
from autotp.serving.desk import changed
from autotp.serving.history import Found, History, Place
from autotp.serving.memory import Memory

_COUNTERS = ("step", "eta", "mu", "mu_product")
Table = dict[Any, Any]


def is_elementwise(key: str, value: Any, shape: tuple[int, ...]) -> bool:
    """Whether state has a value for each element of a parameter, or of a shard, of this shape."""
    if not isinstance(value, Tensor) or value.shape != shape:
        return False
    return value.ndim > 0 or key not in _COUNTERS  # for a scalar parameter, only the name tells torch's counters


class LocalState(defaultdict[Any, Any]):
    """What this rank holds, under the parameters' shards.

    If the optimizer needs whole tensors, each parameter has an *owner*, the one rank that has its state.
    """

    def __init__(self, synchronize: Callable[[], Any] = lambda: None) -> None:
        super().__init__(dict)
        self.owners: dict[Tensor, int] = {}
        self.flags: dict[Tensor, Table] = {}  # what each entry held, other than tensors, before the first step
        self.has_stepped = False
        self._synchronize = synchronize  # a weak reference to the optimizer's method
        self._names: dict[History, str] = {}

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())

    def settle(self) -> None:
        """End the work that the optimizer does in the background."""
        if synchronize := self._synchronize():
            with changed:
                synchronize()

    def is_mine(self, shard: Tensor) -> bool:
        layout = layout_of(shard)
        return layout is not None and self.owners.get(shard) == layout.mesh.rank

    def take_name(self, history: History, kind: str) -> None:
        history.holders.pop(self._names.get(history, ""), None)
        self._names[history] = history.new_name(kind)
        history.holders[self._names[history]] = self

    def place_in(self, history: History) -> Place | None:
        return Place(history.name, self._names[history]) if history in self._names else None

    def place_of(self, shard: Tensor, key: Any = None) -> Place:
        """Without a key, it is that of the whole entry."""
        model, holder, _ = vars(shard)[PLACE]
        name = next((name for history, name in self._names.items() if history.name == model), "")
        return Place(model, name, json.dumps([model, holder, None if key is None else str(key)]))

    def find(self, detail: str) -> Found | None:
        model, holder, key = json.loads(detail)
        history = next(history for history in self._names if history.name == model)
        shard, layout = history.find(Place(model, holder)) or (None, None)
        entry = self.get(shard, {})
        return (entry, None) if key is None else next(((entry[k], layout) for k in entry if str(k) == key), None)

    def __del__(self) -> None:
        left: dict[History, dict[str, Found]] = {history: {} for history in self._names if history.desk}
        for shard, entry in self.items() if left else ():
            context, layout = context_of(shard), layout_of(shard)
            if context and layout and context.history in left and PLACE in vars(shard):
                found = {None: entry} if shard in self.owners else entry
                left[context.history] |= {self.place_of(shard, key).detail: (found[key], layout) for key in found}
        for history, tensors in left.items():
            history.leave(self._names[history], tensors)


class State(MutableMapping[Any, Any]):
    """``optimizer.state`` outside its step. A parameter's entry has whole tensors, and a shard's has shards."""

    def __init__(self, shards: LocalState) -> None:
        self.shards = shards

    def __getitem__(self, key: Any) -> Any:
        shard = own_shard(key)
        entry = self.shards[shard]
        return ParameterState(self.shards, shard) if isinstance(key, WholeTensor) and shard is not key else entry

    def __setitem__(self, key: Any, value: Any) -> None:
        if own_shard(key) is key or not isinstance(value, Mapping):
            self.shards[own_shard(key)] = value
        elif not (isinstance(value, ParameterState) and value.shard is own_shard(key) and value.state is self.shards):
            items = dict(value)
            self.shards[own_shard(key)] = {}
            self[key].update(items)

    def __delitem__(self, key: Any) -> None:
        del self.shards[own_shard(key)]

    def __contains__(self, key: object) -> bool:
        return own_shard(key) in self.shards

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return self.shards.pop(key, *default)
        value = _as_dict(self[key])
        del self[key]
        return value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def clear(self) -> None:
        self.shards.clear()

    def __iter__(self) -> Iterator[Any]:
        return map(face_of, list(self.shards))

    def __len__(self) -> int:
        return len(self.shards)

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, ((key, _as_dict(value)) for key, value in self.items())

    def __repr__(self) -> str:
        return f"State({len(self)} entries)"


class ParameterState(MutableMapping[Any, Any]):
    """One parameter's state. What its owner holds is copied here when it is first read."""

    def __init__(self, state: LocalState, shard: Tensor, on_host: bool = False) -> None:
        self.state, self.shard, self._on_host = state, shard, on_host
        self._memory: Memory = face_of(shard).memory
        self._from_owner: Table | None = None

    def _table(self) -> Table:
        self.state.settle()
        owner = self.state.owners.get(self.shard)
        if owner is None:
            return self.state[self.shard]
        if self._from_owner is None:
            own, place = self.state[self.shard], self.state.place_of(self.shard)
            self._from_owner = reads.from_rank(owner, own, place, self._memory, self._on_host)
        return self._from_owner

    def __getitem__(self, key: Any) -> Any:
        value, layout = self._table()[key], self._memory.layout
        if not (self._is_in_shards() and is_elementwise(key, value, layout.local_shape)):
            return value
        memory = Memory(value, layout, self._memory.context)
        memory.name(self.state.place_of(self.shard, key), is_of_model=True)
        return WholeTensor.of(memory)

    def __setitem__(self, key: Any, value: Any) -> None:
        table, memory = self._table(), self._memory
        given = value.memory if isinstance(value, WholeTensor) else None
        if not (self._is_in_shards() and is_elementwise(key, value, memory.layout.shape)):
            table[key] = plain(value).detach() if given else value
        elif given is None or given.local is not table.get(key):
            with changes.counting(memory.history, self.state.place_of(self.shard)):
                table[key] = shard_from(value, memory).to(memory.device)
            if given and given.local is table[key] and not given.is_of_model:  # the script's tensor is the state now
                given.name(self.state.place_of(self.shard, key), is_of_model=True)

    def __delitem__(self, key: Any) -> None:
        del self._table()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _is_in_shards(self) -> bool:
        return self._memory.layout.is_split and self.shard not in self.state.owners


def _as_dict(value: Any) -> Any:
    return dict(value) if isinstance(value, ParameterState) else value


def with_plain_entries(_: Optimizer, saved: dict[str, Any]) -> None:
    """A hook for ``state_dict``. State that has owners comes to the host, where all of it fits."""
    for number, entry in saved["state"].items():
        if isinstance(entry, ParameterState):
            saved["state"][number] = dict(ParameterState(entry.state, entry.shard, on_host=True))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def innermost(optimizer: Any) -> Any:
    """Accelerate's and Lightning's optimizers only pass calls on."""
    while "state" not in vars(optimizer) and isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def with_inner_ones(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer and those that it holds, as Lookahead does."""
    found = [optimizer]
    for each in found:
        found += [inner for inner in vars(each).values() if isinstance(inner, Optimizer) and inner not in found]
    return found


def local_state(optimizer: Optimizer) -> LocalState:
    """At the first call, and if the script has replaced ``state``, what is there is cut into shards."""
    optimizer = innermost(optimizer)
    before = optimizer.state
    if isinstance(before, (State, LocalState)):
        return before.shards if isinstance(before, State) else before
    method: Any = getattr(optimizer, "synchronize", None)
    state = State(LocalState(weakref.WeakMethod(method)) if inspect.ismethod(method) else LocalState())
    for each in with_inner_ones(optimizer):
        if each.state is before:
            each.state = state  # type: ignore[assignment]
    name_in_models(optimizer, state.shards)
    with torch.no_grad():
        state.update(before)
    return state.shards


def settled_state(optimizer: Any) -> Mapping[Any, Any]:
    """This rank's state of any optimizer, once the work that it does in the background has ended."""
    if hasattr(optimizer, "synchronize"):
        with changed:
            optimizer.synchronize()
    return local_state(optimizer) if any(map(context_of, parameters_of(optimizer))) else optimizer.state


def name_in_models(optimizer: Optimizer, state: LocalState, anew: bool = False) -> None:
    """A rank may make an optimizer alone. So one takes a new name at its first step, which all ranks make."""
    for context in filter(None, dict.fromkeys(map(context_of, parameters_of(optimizer)))):
        if anew or not state.place_in(context.history):
            state.take_name(context.history, "optimizer" if anew else f"new {type(optimizer).__name__}")


@contextlib.contextmanager
def on_shards(optimizer: Optimizer) -> Iterator[LocalState]:
    """Inside this, the optimizer has the parameters' shards in their place, and this rank's shards of its state."""
    optimizer = innermost(optimizer)
    state = local_state(optimizer)
    outer, lists = optimizer.state, [group["params"] for group in optimizer.param_groups]
    try:
        for group in optimizer.param_groups:
            group["params"] = list(map(own_shard, group["params"]))
        optimizer.state = state
        yield state
    finally:
        if optimizer.state is not state:  # torch's loading makes it anew
            state.clear()
            state.update(optimizer.state)
        optimizer.state = outer
        for group, parameters in zip(optimizer.param_groups, lists, strict=False):
            group["params"] = parameters
