"""Every use of a private part of Lightning."""

from __future__ import annotations

from typing import Any

from autotp.core import patches
from autotp.passes.torch_internals.versions import private_parts_of

with private_parts_of("lightning"):
    from lightning.fabric.strategies.strategy import _BackwardSyncControl

BackwardSyncControl: Any = _BackwardSyncControl


def set_backward_sync_control(strategy: Any, control: Any) -> None:
    patches.check_all("lightning.fabric.strategies.strategy._BackwardSyncControl")
    patches.check_all("lightning.fabric.strategies.DDPStrategy", strategy)
    strategy._backward_sync_control = control
