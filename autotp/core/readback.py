"""Bring a small value from the device to the host without stopping either."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Readback:
    """The copy is queued behind the device's work so far. Read a step later, it has long arrived."""

    def __init__(self, value: Tensor) -> None:
        self._arrived: torch.cuda.Event | None = None
        self._copy = value.detach().to("cpu", non_blocking=True, copy=True)  # from a GPU, into pinned memory
        if value.is_cuda:
            self._arrived = torch.cuda.current_stream(value.device).record_event()

    def read(self) -> Any:
        """As ``tolist``. It waits for the copy alone, and not for what was queued after it."""
        if self._arrived:
            self._arrived.synchronize()
        return self._copy.tolist()
