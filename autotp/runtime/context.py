"""What the parts of one parallel model share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn

from autotp.core import agreement
from autotp.core.batch_check import Batch, BatchCheck, different_batches
from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh
from autotp.core.options import Options
from autotp.passes.redistribute import Group
from autotp.passes.strategy import Settings
from autotp.passes.torch_internals import named_range
from autotp.zero.coordinator import Runtime

from .slow_paths import SlowPaths


@dataclass(eq=False)
class Context:
    mesh: Mesh
    options: Options
    compiled: bool = False
    runtime: Runtime | None = None  # with dp > 1, a compute type or offload
    device: torch.device | None = None  # that the last forward computed on
    slow_paths: SlowPaths = field(default_factory=SlowPaths)

    def __post_init__(self) -> None:
        self.batch_check = BatchCheck(self.mesh)

    def __reduce__(self) -> NoReturn:
        raise UsageError("a sharded model cannot be copied or pickled. Copy it before sharding, or use state_dict()")

    @property
    def tp_group(self) -> Group:
        return self.mesh["tp"].for_passes

    @property
    def settings(self) -> Settings:
        return Settings(self.mesh["tp"].size, self.options.exact_rng)

    @contextlib.contextmanager
    def in_step(self, device: torch.device, batch: Batch) -> Iterator[None]:
        """Around a forward: a tp group checks that it has one batch, and takes its first rank's generator state.

        Each dp rank gets a stream of its own. The group keeps the shared state afterwards, so ranks that go on to
        draw data or tokens draw the same.
        """
        generators: list[Any] = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index or 0])
        topology, group = self.mesh.topology, self.mesh["tp"].host_group
        if topology.tp > 1 and group:
            mark, *states = parts = [agreement.digest(batch.description), *(each.get_state() for each in generators)]
            with named_range("autotp::agree"):
                rows = agreement.gather_bytes(torch.cat(parts), group)
            if not agreement.are_equal(rows[:, : len(mark)]):
                raise different_batches(agreement.difference(batch.description, group))
            for generator, state in zip(generators, rows[0][len(mark) :].split(list(map(len, states))), strict=True):
                generator.set_state(state.clone())
            self.batch_check.compare(batch)
        if topology.dp == 1:
            yield
            return
        before = [generator.get_state() for generator in generators]
        seed = int(torch.randint(2**62, ()))
        advanced = [generator.get_state() for generator in generators]
        forked = [generator.manual_seed(seed + topology.dp_rank).get_state() for generator in generators]
        try:
            yield
        finally:  # a forward that draws nothing leaves the generator where it was
            used = any(not g.get_state().equal(state) for g, state in zip(generators, forked, strict=True))
            for generator, state in zip(generators, advanced if used else before, strict=True):
                generator.set_state(state)


def context_of(owner: object) -> Context | None:
    """The context of a sharded module or of one of its parameters."""
    return getattr(owner, "__dict__", {}).get("_autotp_context")


def runtime_of(owner: object) -> Runtime | None:
    context = context_of(owner)
    return context.runtime if context else None


def find_context(model: nn.Module) -> Context | None:
    return next(filter(None, map(context_of, model.modules())), None)


def require_context(model: nn.Module) -> Context:
    if (context := find_context(model)) is None:
        raise UsageError("this model has not been through autotp.compile or autotp.shard")
    return context
