"""What the parts of one parallel model share."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from autotp.core.batch_check import Batch, BatchCheck, different_batches
from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh
from autotp.core.options import Options
from autotp.core.places import Line
from autotp.core.ranks import agreement
from autotp.core.replicas import AfterBackward
from autotp.passes.context.stripes import Stripe
from autotp.passes.redistribute import Group
from autotp.passes.strategy import Settings
from autotp.passes.torch_internals import named_range
from autotp.serving.history import History
from autotp.zero.coordinator import Coordinator
from autotp.zero.loss_scale.scaling import Scaler

from .slow_paths import SlowPaths


@dataclass(eq=False)
class Context:
    """One for each sharded model. Its modules and parameters all point to it."""

    mesh: Mesh
    options: Options
    compiled: bool = False
    coordinator: Coordinator | None = None  # of ZeRO: with dp > 1, a compute type or offload
    device: torch.device | None = None  # that the last forward computed on
    slow_paths: SlowPaths = field(default_factory=SlowPaths)
    root: nn.Module | None = None  # the model
    blocks: int = 1  # how often its most repeated kind of region comes
    backward: Any = None  # sees each backward begin and end, if the parameters are wrappers
    after_backward: AfterBackward | None = None  # without a coordinator
    on_own_experts: bool = False  # the ranks of a tp group are computing different things, and must not compare them
    replayer: Callable[..., Any] | None = None  # runs the forwards, while ``generate`` decodes with a static cache
    gradient_factor: Callable[[], float] | None = None  # for what comes back to the outputs; asked in backward
    replaced: list[Any] = field(default_factory=list)  # parameters whose places others took in the last forward
    lines_warned: set[Line] = field(default_factory=set)  # the script's lines that have had a ``ShardWarning``
    optimizers: weakref.WeakSet[Optimizer] = field(default_factory=weakref.WeakSet)  # that have stepped or loaded
    plan_from_batch: Callable[..., None] | None = None  # takes this and the first forward's arguments
    compactor: Any = None  # decides which positions each forward computes
    compaction: Any = None  # what it has decided, while a region runs on compact tensors
    pipeline: Any = None  # runs each call through the stages, under pp
    flex_attention: Callable[..., Any] | None = None  # compiled for this model, and so freed with it
    count: ClassVar[int] = 0  # of those that this process has made

    def __post_init__(self) -> None:
        Context.count += 1
        self.batch_check = BatchCheck(self.mesh)
        self.history = History("", self.mesh, None)
        self._own_scaler = Scaler(replace(self.options.precision, dtype=None, float8=None))

    @property
    def scaler(self) -> Scaler:
        """It counts the skipped steps, also where nothing is scaled."""
        return self.coordinator.scaler if self.coordinator else self._own_scaler

    def __reduce__(self) -> NoReturn:
        raise cannot_pickle()

    def attach(self, parameter: Tensor) -> None:
        """Make this what ``context_of`` finds for a parameter."""
        vars(parameter)["_autotp_context"] = self

    @property
    def tp_group(self) -> Group:
        return self.mesh["tp"].for_passes

    @property
    def cp_group(self) -> Group:
        return self.mesh["cp"].for_passes

    def cp_settings(self, tokens: Sequence[Stripe] = ()) -> Settings:
        return Settings(self.mesh["cp"].size, self.options.exact_rng, self.mesh["tp"].size, tokens)

    @property
    def settings(self) -> Settings:
        return Settings(self.mesh["tp"].size, self.options.exact_rng)

    @contextlib.contextmanager
    def in_step(self, device: torch.device, batch: Batch) -> Iterator[None]:
        """Surround a forward: the ranks that take one batch check that, and take the first one's generators.

        Each dp rank gets a stream of its own. The group keeps the shared state afterwards, so ranks that go on to
        draw data or tokens draw the same.
        """
        generators = generators_of(device)
        topology = self.mesh.topology
        hosts = self.mesh.same_batch.host_group
        if self.mesh.same_batch.size > 1 and hosts:
            drew_alike = _agree_on_batch_and_generators(batch, generators, hosts)
            self.batch_check.compare(batch, drew_alike)
        if topology.dp == 1:
            yield
        else:
            with own_random_stream(device, topology.dp_rank):
                yield


def cannot_pickle() -> UsageError:
    return UsageError(
        "a parallel model cannot be pickled, as by torch.save(model), since a rank holds only a part of it. "
        "Save model.state_dict(), or call autotp.save(path, model) on every rank"
    )


def _agree_on_batch_and_generators(
    batch: Batch, generators: Sequence[torch.Generator], group: dist.ProcessGroup
) -> bool:
    """Compare the batch's description and take the first rank's generator states. Returns whether all had those."""
    digest = agreement.digest(batch.description)
    states = states_of(generators)
    with named_range("autotp::agree"):
        messages = agreement.gather_bytes(torch.cat([digest, *states]), group)
    drew_alike = agreement.are_equal(messages[:, len(digest) :])
    if not agreement.are_equal(messages[:, : len(digest)]):
        raise different_batches(agreement.difference(batch.description, group), drew_alike)
    first_states = messages[0][len(digest) :].split([len(state) for state in states])
    set_states(generators, [state.clone() for state in first_states])
    return drew_alike


def generators_of(device: torch.device) -> list[torch.Generator]:
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    return generators


@contextlib.contextmanager
def own_random_stream(device: torch.device, rank: int) -> Iterator[None]:
    """Seed the generators for this rank of an axis. If nothing is drawn inside, they end where they were before."""
    generators = generators_of(device)
    before = states_of(generators)
    seed = int(torch.randint(2**62, ()))
    advanced = states_of(generators)
    for generator in generators:
        generator.manual_seed(seed + rank)
    seeded = states_of(generators)
    try:
        yield
    finally:
        drew_nothing = all(map(torch.equal, states_of(generators), seeded))
        set_states(generators, before if drew_nothing else advanced)


def states_of(generators: Sequence[torch.Generator]) -> list[Tensor]:
    return [generator.get_state() for generator in generators]


def set_states(generators: Sequence[torch.Generator], states: Sequence[Tensor]) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)


def context_of(owner: object) -> Context | None:
    """The context of a sharded module or of one of its parameters."""
    attributes = getattr(owner, "__dict__", {})
    return attributes["_autotp"].context if "_autotp" in attributes else attributes.get("_autotp_context")


def coordinator_of(owner: object) -> Coordinator | None:
    context = context_of(owner)
    return context.coordinator if context else None


def find_context(model: nn.Module) -> Context | None:
    """The context of a sharded model, which may be wrapped in other modules."""
    for module in model.modules():
        if context := context_of(module):
            return context
    return None


def require_context(model: nn.Module) -> Context:
    if (context := find_context(model)) is None:
        raise UsageError("this model has not been through autotp.compile or autotp.shard")
    return context
