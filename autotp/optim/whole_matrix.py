"""Run an optimizer that looks at whole tensors, such as Muon, as one device would.

Each parameter has an owner. Bucket by bucket, the owners get their whole weights and gradients, run the optimizer's
own ``step`` on them, and hand the result back to the shards.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from autotp.core.layout import ExpertLayout, layout_of
from autotp.core.mesh import shared_errors
from autotp.passes import torch_internals as internals
from autotp.passes.zero import buckets

from .deal import Deal, ExpertDeal
from .owners import OwnedState, adopt, layout_in, owned_state, size_of
from .stand_in import StandIn, parameters_of
from .trial import NoCollectives, coupling_refused

BUCKET_ELEMENTS = 2**24  # that an owner holds whole at a time, unless one tensor is larger


class _Bucket(NamedTuple):
    parameters: list[Tensor]
    deal: Deal | ExpertDeal


@dataclass
class _Schedule:
    """What is kept on an optimizer from one step to the next."""

    trained: list[int] = field(default_factory=list)  # the ids of the parameters that the buckets were made for
    buckets: list[_Bucket] = field(default_factory=list)
    has_stepped: bool = False
    hook: Any = None


def take_over_step(optimizer: Optimizer) -> None:
    """Have the step that is beginning run on the owners, after any hooks that the script has added."""
    schedule = vars(optimizer).setdefault("_autotp_schedule", _Schedule())
    if schedule.hook:
        schedule.hook.remove()
    schedule.hook = optimizer.register_step_pre_hook(_step)


def _step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make the update. torch then calls ``step`` itself, which is left a copy without parameters to work on."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    with torch.enable_grad():
        loss = closure() if closure else None

    def arguments_for(stand_in: Optimizer) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not closure:
            return (stand_in, *args[1:]), kwargs
        repeat = _repeating(loss, stand_in, optimizer)
        if len(args) > 1:
            return (stand_in, repeat, *args[2:]), kwargs
        return (stand_in,), kwargs | {"closure": repeat}

    def call_step(stand_in: Optimizer) -> None:
        own_args, own_kwargs = arguments_for(stand_in)
        internals.unhooked_step(stand_in)(*own_args, **own_kwargs)

    with internals.without_subclass_functions(), internals.named_range("autotp::optimizer"):
        _update(optimizer, call_step)
        return arguments_for(StandIn(optimizer, [], owned_state(optimizer).flags).optimizer)


def _repeating(loss: Any, stand_in: Optimizer, optimizer: Optimizer) -> Any:
    """A closure that gives the loss that is known. Once the weights have moved, that would be the wrong one."""
    parameters = parameters_of(stand_in)
    versions = list(map(internals.version_of, parameters))

    def closure() -> Any:
        if list(map(internals.version_of, parameters)) != versions:
            raise coupling_refused(optimizer)
        return loss

    return closure


def _update(optimizer: Optimizer, call_step: Any) -> None:
    schedule: _Schedule = vars(optimizer)["_autotp_schedule"]
    state = owned_state(optimizer)
    parameters = parameters_of(optimizer)
    trained = [parameter for parameter in parameters if parameter.grad is not None and layout_of(parameter)]
    if list(map(id, trained)) != schedule.trained or not all(parameter in state.owners for parameter in trained):
        adopt(optimizer, trained)
        schedule.trained, schedule.buckets = list(map(id, trained)), _plan_buckets(trained, state)

    def step_on(chosen: list[Tensor]) -> StandIn:
        stand_in = StandIn(optimizer, chosen, state.flags)
        with contextlib.ExitStack() as checks:
            if not schedule.has_stepped:
                checks.enter_context(shared_errors(state.mesh))
                checks.enter_context(NoCollectives(optimizer))
            call_step(stand_in.optimizer)
        stand_in.keep_state()
        return stand_in

    last = None
    for bucket in schedule.buckets:
        with _whole_on_owners(bucket) as owned:
            last = step_on(owned)
    of_no_parallel_model = [parameter for parameter in parameters if layout_of(parameter) is None]
    if of_no_parallel_model or last is None:
        last = step_on(of_no_parallel_model)
    last.keep_counters()
    schedule.has_stepped = True


def forget_buckets(optimizer: Optimizer) -> None:
    """The owners have changed."""
    if schedule := vars(optimizer).get("_autotp_schedule"):
        schedule.trained = []


def _plan_buckets(parameters: Sequence[Tensor], state: OwnedState) -> list[_Bucket]:
    """In each bucket every owner works on its largest tensors that are left, so that they all take about as long."""
    kinds: dict[Any, dict[int, list[Tensor]]] = defaultdict(functools.partial(defaultdict, list))
    for parameter in sorted(parameters, key=size_of, reverse=True):
        layout = layout_in(parameter)
        kind = (type(layout), layout.mesh, layout.shards, parameter.dtype, parameter.device)
        kinds[kind][state.owners[parameter]].append(parameter)
    planned = []
    for by_owner in kinds.values():
        queues = [buckets(by_owner[owner], size_of, BUCKET_ELEMENTS) for owner in sorted(by_owner)]
        for turns in itertools.zip_longest(*queues, fillvalue=[]):
            members = list(itertools.chain.from_iterable(turns))
            layouts = [layout_in(member) for member in members]
            deal_class = ExpertDeal if isinstance(layouts[0], ExpertLayout) else Deal
            deal = deal_class(layouts, [state.owners[member] for member in members])
            planned.append(_Bucket(members, deal))
    return planned


@contextlib.contextmanager
def _whole_on_owners(bucket: _Bucket) -> Iterator[list[Tensor]]:
    """Inside this, the parameters that this rank owns are whole and plain. They stay the objects that they are."""
    shards = [parameter.detach() for parameter in bucket.parameters]
    grads: list[Any] = [parameter.grad for parameter in bucket.parameters]
    whole_weights = bucket.deal.collect(shards)
    whole_grads = bucket.deal.collect([grad.detach() for grad in grads])
    owned = [bucket.parameters[index] for index in bucket.deal.owned]
    notes = [{key: value for key, value in vars(parameter).items() if key.startswith("_autotp")} for parameter in owned]
    try:
        for parameter, note, weight, grad in zip(owned, notes, whole_weights, whole_grads, strict=True):
            for key in note:
                del vars(parameter)[key]
            parameter.grad, parameter.data = None, weight
            parameter.grad = grad
        yield owned
        updated = [parameter.detach() for parameter in owned]
    finally:
        for parameter, note, index in zip(owned, notes, bucket.deal.owned, strict=True):
            parameter.grad, parameter.data = None, shards[index]
            parameter.grad = grads[index]
            vars(parameter).update(note)
    bucket.deal.hand_back(updated, shards)
