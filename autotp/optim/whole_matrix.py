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

from autotp.core.layout import ExpertLayout, face_of, layout_of, own_shard
from autotp.core.mesh import shared_errors
from autotp.passes import torch_internals as internals
from autotp.passes.zero import buckets
from autotp.runtime.parameters.whole_parameter import standing_for

from .deal import Deal, DealOneByOne
from .owners import hand_to_owners, layout_in, size_of
from .stand_in import StandIn
from .state import LocalState, local_state, parameters_of, with_inner_ones
from .trial import NoCollectives, coupling_refused, needs_gradients

BUCKET_ELEMENTS = 2**24  # that an owner holds whole at a time, unless one tensor is larger


class _Bucket(NamedTuple):
    parameters: list[Tensor]
    deal: Deal | DealOneByOne


@dataclass
class _OwnersState:
    """What is kept on an optimizer from one step to the next."""

    trained: list[int] = field(default_factory=list)  # the ids of the parameters that the buckets were made for
    buckets: list[_Bucket] = field(default_factory=list)
    owners: dict[Tensor, int] | None = None  # likewise
    needs_gradients: bool | None = None  # known from the first step on


def step_on_owners(optimizer: Optimizer, state: LocalState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = args[0] if args else kwargs.get("closure")
    with torch.enable_grad():
        loss = closure() if closure else None
    results: list[Any] = []

    def call_step(stand_in: Optimizer) -> None:
        repeat = _repeating(loss, stand_in, optimizer) if closure else None
        own_args = (repeat, *args[1:]) if args else args
        own_kwargs = kwargs | {"closure": repeat} if closure and not args else kwargs
        results[:] = [internals.unhooked_step(stand_in)(stand_in, *own_args, **own_kwargs)]

    with internals.named_range("autotp::optimizer"):
        _update(optimizer, state, call_step)
    return results[0]


def _repeating(loss: Any, stand_in: Optimizer, optimizer: Optimizer) -> Any:
    """A closure that gives the loss that is known. Once the weights have moved, that would be the wrong one."""
    parameters = parameters_of(stand_in)
    versions = list(map(internals.version_of, parameters))

    def closure() -> Any:
        if list(map(internals.version_of, parameters)) != versions:
            raise coupling_refused(optimizer)
        return loss

    return closure


def _update(optimizer: Optimizer, state: LocalState, call_step: Any) -> None:
    schedule: _OwnersState = vars(optimizer).setdefault("_autotp_schedule", _OwnersState())
    is_first = schedule.needs_gradients is None
    wants_gradients = needs_gradients(optimizer) if is_first else schedule.needs_gradients
    parameters = parameters_of(optimizer)
    trained = [shard for shard in map(own_shard, parameters) if shard.grad is not None and layout_of(shard)]
    if list(map(id, trained)) != schedule.trained or state.owners is not schedule.owners:
        hand_to_owners(state, trained)
        for inner in map(local_state, with_inner_ones(optimizer)):
            if inner is not state:
                hand_to_owners(inner, trained, state.owners)
        schedule.trained, schedule.owners = list(map(id, trained)), state.owners
        schedule.buckets = _plan_buckets(trained, state)

    def step_on(chosen: list[Tensor]) -> StandIn:
        stand_in = StandIn(optimizer, chosen, bool(wants_gradients))
        with contextlib.ExitStack() as checks:
            if is_first:
                checks.enter_context(shared_errors())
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
    schedule.needs_gradients = wants_gradients


def _plan_buckets(parameters: Sequence[Tensor], state: LocalState) -> list[_Bucket]:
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
            is_dealt_evenly = not (isinstance(layouts[0], ExpertLayout) or layouts[0].mesh["pp"].size > 1)
            deal_class = Deal if is_dealt_evenly else DealOneByOne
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
    owned = [face_of(bucket.parameters[index]) for index in bucket.deal.owned]
    with contextlib.ExitStack() as stack:
        for parameter, weight, grad in zip(owned, whole_weights, whole_grads, strict=True):
            stack.enter_context(standing_for(parameter, weight, grad))
        yield owned
        updated = [parameter.detach() for parameter in owned]
    bucket.deal.hand_back(updated, shards)
