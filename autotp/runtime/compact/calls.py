"""Run a module's call on the positions that the running forward computes, if its tensors allow that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from autotp.passes import torch_internals as internals
from autotp.runtime.experts.modules import HeldExperts, Run
from autotp.runtime.generation.kv_cache import find_cache
from autotp.runtime.module_state import ModuleState
from autotp.runtime.regions.region import CaptureFailed
from autotp.runtime.running import running
from autotp.runtime.tensors.compaction import Compaction
from autotp.runtime.tensors.outputs import Postponed

from .rows import Keywords, first_tensor, on_compact


def run_compact(module: nn.Module, state: ModuleState, run_padded: Run, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """A module that needs all positions gets them. Its parts may still do without."""
    first = first_tensor(args, kwargs)
    compaction = _compaction_for(module, first)
    if compaction is None or isinstance(first, Postponed) or find_cache([*args, *kwargs.values()]) is not None:
        return run_padded(args, kwargs)
    if state.region and state.context.compiled and not (state.routes_rows or internals.under_dispatch_mode()):
        with contextlib.suppress(CaptureFailed):
            return state.region.on_compact(module, args, kwargs, first, compaction)
    is_linear = type(module).forward is nn.Linear.forward and not state.own_forward
    if compaction.stripe or not (is_linear or state.routes_rows):
        return run_padded(args, kwargs)
    with internals.temporarily(running, compaction=None):
        return on_compact(run_padded, args, kwargs, compaction)


def run_held_experts(experts: HeldExperts, run: Run, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    compaction = _compaction_for(experts.module, first_tensor(args, kwargs))

    def around(call: Callable[..., Tensor], routed: tuple[Tensor, ...]) -> Tensor:
        return on_compact(lambda rows, _: call(*rows), routed, {}, compaction) if compaction else call(*routed)

    with internals.temporarily(running, compaction=None):
        return experts(run, args, kwargs, around)


def _compaction_for(module: nn.Module, first: Tensor | None) -> Compaction | None:
    """That of the running forward, if this call's first tensor holds its tokens."""
    compaction: Compaction | None = running.compaction
    return compaction if compaction and module in compaction.takers and compaction.flatness(first) is not None else None
