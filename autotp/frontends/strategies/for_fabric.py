"""The strategy of Lightning's ``Fabric``."""

from __future__ import annotations

import contextlib
from typing import Any

from lightning.fabric.strategies import DDPStrategy
from torch import nn

from autotp.core.options import Options
from autotp.runtime.data_parallel import no_sync

from .grouped import Grouped
from .lightning_internals import BackwardSyncControl, set_backward_sync_control


class _SyncControl(BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return no_sync(module) if enabled else contextlib.nullcontext()


class FabricStrategy(Grouped, DDPStrategy):
    def __init__(self, options: Options, **keywords: Any) -> None:
        super().__init__(options, **keywords)
        set_backward_sync_control(self, _SyncControl())

    def module_to_device(self, module: nn.Module) -> None:
        self.compile_and_move(module)

    def setup_module(self, module: nn.Module) -> Any:
        self.compile_and_move(module)
        return module

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self.over_dp(super().all_reduce, tensor, group, reduce_op=reduce_op)
