"""What this thread's running forward has done so far."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from torch import Tensor


class KnownLoss(NamedTuple):
    labels: Tensor | None
    may_wait: bool


class Running(threading.local):
    in_forward = False
    in_hook = False  # a module's hook is running, which only this rank may have
    has_logits = False  # a head's product has been postponed
    has_all_tokens = False  # under cp: it is inside a call that must not be striped
    lengths: set[int] | None = None  # under cp, those of the batch's sequences, while it is outside the blocks
    compaction: Any = None  # its ``Compaction``, under ``compact_tokens``
    follows_on_host = False  # its batch has host copies
    known_loss: KnownLoss | None = None  # what a front end has said of the loss that this forward is for
    stage: Any = None  # its ``StageRun``, under pp and while it is between the layers
    means: Any = None  # its ``LabelMeans``, under dp and in training


running = Running()
