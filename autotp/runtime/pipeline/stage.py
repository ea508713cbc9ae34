"""One stage's forward of one micro-batch. Every stage runs the model's own code, from its first line.

An *event* is a call of a layer, or a torch function between layers that uses a weight, a random number or the result of
an event. A stage replays the events of earlier stages from a *journal*, as handles without memory. It computes its own
and adds them to the journal, and it stops at the first event of a later stage. All else, such as masks and rotary
tables, is computed by each stage for itself. The results that the code still holds at the stop are sent on.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.places import model_line
from autotp.passes import torch_internals as internals
from autotp.runtime.parameters.functions import Kind, describe, tensors_in
from autotp.runtime.running import running
from autotp.runtime.tensors.outputs import Postponed

from .buffers import StageBuffers
from .effects import Effects, left_on, tensor_attributes
from .encoding import CannotEncode, Json, decode, decode_kind, encode, encode_kind, mapped
from .handles import StageResult, StageWeight, source_of
from .stages import Stages

Keywords = dict[str, Any]
Compute = Callable[[tuple[Any, ...], Keywords], Any]

_FACTS = "shape dtype device ndim is_cuda is_cpu is_meta is_sparse is_nested layout grad_fn is_leaf"
# What a handle answers by itself.
_METADATA = {getattr(Tensor, name).__get__ for name in _FACTS.split()}
_METADATA |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__hash__, Tensor.element_size}
_METADATA |= {Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex}
_READS = {Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__}
_ABSENT = object()


class _NextStage(BaseException):
    """It is not an ``Exception``, which the model's code might catch."""


class FollowStage(TorchFunctionMode):
    """Shows the calls of the code between layers to the running stage."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or running.stage is None or function in _METADATA:
            return function(*args, **(kwargs or {}))
        return running.stage.call_function(function, args, kwargs or {})


class StageRun:
    def __init__(self, stages: Stages, index: int, device: torch.device, buffers: StageBuffers) -> None:
        self.stages, self.index, self.device = stages, index, device
        self.section = 0  # the stage whose part of forward is running
        self.journal: list[Json] = []
        self.received: dict[str, StageResult] = {}
        self.leaving: dict[str, Tensor] = {}  # for the next stage
        self.has_branched = False  # its own part has read a value, so another forward may take another path
        self._buffers = buffers
        self._position = 0  # in the journal
        self._handles: weakref.WeakValueDictionary[str, Postponed] = weakref.WeakValueDictionary()
        self._by_value: weakref.WeakValueDictionary[int, Postponed] = weakref.WeakValueDictionary()
        self._written: dict[int, tuple[Tensor, Postponed]] = {}  # by id: plain tensors that hold what events computed
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []  # attributes of layers, with what they were

    def take(self, journal: list[Json], values: dict[str, Tensor]) -> None:
        """What an earlier stage has sent."""
        self.journal = journal
        self.received = {key: StageResult(key, value) for key, value in values.items()}
        for key in values.keys() & self._handles.keys():
            self._bind(self._handles[key], self.received[key])

    def forward(self, run: Callable[[], Any]) -> Any:
        """The model's outputs on the last stage. Any other fills ``leaving``."""
        try:
            with internals.temporarily(running, stage=self):
                outputs = run()
                self.go_to(self.stages.count - 1)
            return outputs
        except _NextStage:
            return None
        finally:
            for attributes, name, before in reversed(self._replaced):
                attributes[name] = before
                if before is _ABSENT:
                    del attributes[name]

    def go_to(self, section: int) -> None:
        self.section = section
        if section > self.index:
            self.leaving = self.held()
            raise _NextStage

    @property
    def records(self) -> bool:
        """Whether another stage will need the events that this one computes."""
        return self.index < self.stages.count - 1

    def held(self) -> dict[str, Tensor]:
        values = {key: source_of(handle).value for key, handle in self._handles.items()}
        return {key: value for key, value in values.items() if value is not None}

    def value_of(self, tensor: Tensor) -> Tensor:
        if source := source_of(tensor):
            return source()
        if not self._written:
            return tensor
        if id(tensor) in self._written:
            return self._written[id(tensor)][1].read()
        base, handle = self._written.get(id(internals.base_of(tensor)), (None, None))
        if handle is not None and source_of(handle).value is not base:
            raise self._refused("reads an older view of a tensor that an earlier stage has written to", "Take it anew")
        return tensor

    # What forward calls

    def read_weight(self, shard: Tensor, dtype: torch.dtype, read: Callable[[Tensor], Tensor]) -> Tensor:
        layout = layout_of(shard)
        assert layout is not None
        if self.section == self.index and not (self.records or layout.is_elsewhere):
            with internals.temporarily(running, stage=None):
                return read(shard)  # so that a loss may be an autograd function
        return Postponed.standing_for(StageWeight(shard, read), layout.shape, dtype, self.device)

    def call_function(self, function: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        tensors, described = tensors_in(args, kwargs), describe(function)
        self.has_branched |= self.section == self.index and (function in _READS or described.kind is Kind.RANDOM)
        writes_buffer = described.writes and tensors and id(tensors[0]) in self._buffers.ids
        if not (described.kind is Kind.RANDOM or writes_buffer or any(map(self._makes_event, tensors))):
            return function(*args, **kwargs)
        weights = _weights_among(tensors)
        if weights and described.name == "requires_grad":
            return weights[0].requires_grad
        if weights:
            self.go_to(self.stages.of_weights(weights, self.section, described.name))

        def compute() -> Any:
            own_args, own_kwargs = mapped(self.value_of, (args, kwargs), (tuple, list, dict))
            return function(*own_args, **own_kwargs)

        return self._event(described.name, compute, tensors, tensors)

    def call_layer(self, layer: nn.Module, call: Compute, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        tensors = tensors_in(args, kwargs)
        self.go_to(self.stages.of_layer(layer, self.section, _weights_among(tensors)))
        effects, mode = Effects([*args, *kwargs.values()]), (layer, layer.training, torch.is_grad_enabled())

        def compute() -> Any:
            effects.substitute(self.value_of)
            self._buffers.ran.add(layer)
            own_args = mapped(self.value_of, args, (tuple,))
            own_kwargs = {name: mapped(self.value_of, value, (tuple,)) for name, value in kwargs.items()}
            if not self.records:
                return call(own_args, own_kwargs), [], []
            before = None if mode in self.stages.leave_nothing else tensor_attributes(layer)
            result = call(own_args, own_kwargs)
            left = {} if before is None else left_on(layer, before)
            if not left:
                self.stages.leave_nothing.add(mode)
            return [result, effects.take_changes(), list(left.items())]  # lists are the quickest to encode

        result, changes, left = self._event(self.stages.names[layer], compute, tensors, effects.known)
        effects.apply(changes)
        for (number, name), handle in left:
            self._note_attribute(vars(list(layer.modules())[number]), name, handle)
        return result

    def _note_attribute(self, attributes: dict[str, Any], name: str, handle: Postponed) -> None:
        if self.section == self.index:
            self._written[id(attributes[name])] = attributes[name], handle
        else:
            self._replaced.append((attributes, name, attributes.get(name, _ABSENT)))
            attributes[name] = handle

    def _makes_event(self, tensor: Tensor) -> bool:
        if source_of(tensor) or layout_of(tensor):
            return True
        return bool(self._written) and (id(tensor) in self._written or id(internals.base_of(tensor)) in self._written)

    # Events

    def _event(self, name: str, compute: Callable[[], Any], operands: list[Tensor], known: list[Any]) -> Any:
        """``known`` are objects that each stage has its own copy of. The journal gives only their positions."""
        made: list[Postponed] = []  # they must live until the caller has them
        if self.section == self.index:
            with internals.temporarily(running, stage=None):
                if not self.records:
                    return compute()
                self.journal.append([name, *self._record(name, compute, operands, known, made)])
        entry: Json = self.journal[self._position] if self._position < len(self.journal) else ["", None, []]
        seen, result, written = entry
        if seen != name:
            raise self._refused(
                f"comes to {name} on stage {self.index}, where an earlier stage came to {seen or 'its end'}",
                "Each rank must have the same hooks, and forward must take the same path each time it runs on a batch",
            )
        self._position += 1
        find = functools.partial(self._find, known)
        for position, is_base, reference in written:
            tensor: Any = internals.base_of(operands[position]) if is_base else operands[position]
            self._written[id(tensor)] = tensor, find(reference)
        return decode(result, find)

    def _record(
        self, name: str, compute: Callable[[], Any], operands: list[Tensor], known: list[Any], made: list[Postponed]
    ) -> list[Json]:
        is_plain = lambda tensor: not (source_of(tensor) or layout_of(tensor) or tensor.is_inference())  # noqa: E731
        versions = {place: internals.version_of(x) for place, x in enumerate(operands) if is_plain(x)}
        result = compute()
        positions = {id(each): position for position, each in enumerate(known)}

        def describe_result(tensor: Tensor) -> Json:
            handle = tensor if source_of(tensor) else self._by_value.get(id(tensor))
            key = f"{self._position}.{len(made)}" if handle is None else source_of(handle).key
            reference = [key, list(tensor.shape), *encode_kind(tensor)]
            made.append(self._find(known, reference))
            if handle is None:
                self._bind(made[-1], StageResult(key, tensor))
            return reference

        def refer(value: Any) -> Json:
            if id(value) in positions:
                return positions[id(value)]
            return describe_result(value) if isinstance(value, Tensor) else None

        written = []
        for place in (place for place, version in versions.items() if internals.version_of(operands[place]) != version):
            written.append([place, False, describe_result(operands[place])])
            if (base := internals.base_of(operands[place])) is not None:
                written.append([place, True, describe_result(base)])
        try:
            return [encode(result, refer), written]
        except CannotEncode as error:
            raise cannot_follow(name, error) from None

    def _find(self, known: list[Any], reference: Json) -> Any:
        if isinstance(reference, int):
            return known[reference]
        key, shape, *kind = reference
        handle = self._handles.get(key)
        if handle is None:
            result = self.received.get(key) or StageResult(key, None)
            handle = self._handles[key] = Postponed.standing_for(result, shape, *decode_kind(*kind))
            self._bind(handle, result)
        return handle

    def _bind(self, handle: Postponed, result: StageResult) -> None:
        self._by_value.pop(id(source_of(handle).value), None)  # another tensor may get the id of one that is freed
        handle.source = result
        if result.value is not None:
            self._by_value[id(result.value)] = handle

    def _refused(self, what: str, remedy: str) -> UsageError:
        return UsageError(f"pp cannot follow forward at {model_line(sys._getframe())}: it {what}. {remedy}")


def cannot_follow(name: str, error: CannotEncode) -> UsageError:
    return UsageError(
        f"pp cannot pass on what {name} gives at {model_line(sys._getframe())}: it holds a {error}. "
        "Return tensors, numbers, tuples, lists, dicts and dataclasses"
    )


def _weights_among(tensors: list[Tensor]) -> list[Tensor]:
    weights = [source.shard if isinstance(source := source_of(each), StageWeight) else each for each in tensors]
    return [each for each in weights if layout_of(each)]
