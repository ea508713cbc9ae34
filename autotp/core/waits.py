"""See from another thread whether the training thread waits for other ranks, and in what."""

from __future__ import annotations

import inspect
import sys
import time
from types import FrameType

import torch.distributed as dist

from autotp.passes.torch_internals import gpu_groups_behind, unfinished_collectives

from .places import running_layer, users_line

_UNRECORDED = (inspect.unwrap(dist.send).__code__, inspect.unwrap(dist.recv).__code__)  # by the flight recorder
_IDLE = 0.1  # of a core. A long transfer keeps the process busier than this


class Waits:
    """On gloo, a thread waits while it is idle and has a collective that is unfinished.

    A thread that waits for a GPU spins. So on NCCL it is enough that a group's oldest collective stays the same.
    """

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._sampled_at, self._worked = time.monotonic(), time.process_time()
        self._first_seen: dict[object, float] = {}  # by something that tells one wait from the next

    def sample(self) -> float:
        """For how many seconds the present wait has lasted. 0 if there is none."""
        now, worked = time.monotonic(), time.process_time()
        is_idle = worked - self._worked < _IDLE * (now - self._sampled_at)
        present: list[object] = list(gpu_groups_behind().items())
        top = self._top() if is_idle else None  # to walk the frames of a thread that runs can crash the process
        if top is not None:
            unfinished = tuple(entry["record_id"] for entry in unfinished_collectives(on_gpu=False))
            if unfinished or top.f_code in _UNRECORDED:
                present.append((id(top), unfinished))
        self._first_seen = {wait: self._first_seen.get(wait, now) for wait in present}
        self._sampled_at, self._worked = now, time.process_time()
        return now - min(self._first_seen.values(), default=now)

    def describe(self) -> str:
        """The collective, the layer and the user's line. A GPU may be some layers behind its host."""
        oldest = next(iter(unfinished_collectives(on_gpu=True) or unfinished_collectives(on_gpu=False)), None)
        collective = f"{oldest['profiling_name']} of {oldest['input_sizes']}" if oldest else "a transfer"
        top = self._resting_top()
        if top is None:
            return f"waits in {collective}"
        layer = running_layer(top)
        return f"waits at {users_line(top)}, in {collective}" + (f" of {layer}" if layer else "")

    def _top(self) -> FrameType | None:
        return sys._current_frames().get(self._thread)

    def _resting_top(self) -> FrameType | None:
        """The thread's frame, if it stays in one call."""
        top = self._top()
        instruction = top and top.f_lasti
        time.sleep(0.05)
        return top if top is not None and top is self._top() and top.f_lasti == instruction else None
