"""See from another thread whether the training thread waits for other ranks, and in what."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Hashable
from types import FrameType

import torch
import torch.distributed as dist

from autotp.core.places import is_of_torch, outside_standard_library, running_layer, users_line
from autotp.passes.torch_internals import Collective, collective_of_frame, group_progress, unfinished_collectives

from .board import patience

_IDLE = 0.1  # of a core
_COLLECTIVES_FILE = dist.distributed_c10d.__file__


class _FlightRecorder:
    """Follows the collectives of gloo or of NCCL. Their records are dear to read, so it reads them once they stall."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self.progress: dict[str, tuple[int, int]] = {}
        self.behind: dict[str, tuple[int, int]] = {}  # the groups with a collective that is not finished
        self.stalled: dict[str, tuple[int, int]] = {}  # those of them that have not moved since the sample before
        self._unfinished: list[Collective] | None = None

    def sample(self) -> None:
        before, self.progress = self.progress, group_progress(self._on_gpu)
        self.behind = {group: (begun, ended) for group, (begun, ended) in self.progress.items() if 0 <= begun != ended}
        stalled = {group: numbers for group, numbers in self.behind.items() if before.get(group) == numbers}
        if stalled != self.stalled:
            self.stalled, self._unfinished = stalled, None

    def unfinished(self) -> list[Collective]:
        if self._unfinished is None:
            self._unfinished = unfinished_collectives(self._on_gpu) if self.stalled else []
        return self._unfinished


class Waits:
    """A rank waits in one of three ways. What its other threads do, such as a loader's, does not matter.

    - Its GPU has a collective to finish, and finishes none in any group.
    - Its training thread is idle, and a collective on the host does not finish.
    - Its training thread stays in a call of ``torch.distributed`` that leaves no record.
    """

    def __init__(self, thread: int) -> None:
        self._gpu, self._host = _FlightRecorder(on_gpu=True), _FlightRecorder(on_gpu=False)
        self._on_host: list[Collective] = []  # that the training thread waits for
        self._first_seen: dict[Hashable, float] = {}  # by something that tells one wait from the next
        self._description: str | None = None  # of those waits
        self._sampled_at = self._moved_at = time.monotonic()  # the second, by any collective
        self._follow(thread)

    def _follow(self, thread: int) -> None:
        self.thread, self._clock = thread, time.pthread_getcpuclockid(thread)
        self._worked = time.clock_gettime(self._clock)

    def sample(self) -> float:
        """For how many seconds the present wait has lasted. 0 if there is none."""
        now, before = time.monotonic(), (self._gpu.progress, self._host.progress)
        self._gpu.sample()
        self._host.sample()
        if before != (self._gpu.progress, self._host.progress):
            self._moved_at = now
        is_idle = self._work_since_last_sample() < _IDLE * (now - self._sampled_at)
        may_be_connecting = torch.cuda.is_initialized() and now - self._moved_at > patience() / 2  # NCCL spins then
        recorded = self._awaited() if is_idle else []
        unrecorded = self._called() if not recorded and (is_idle or may_be_connecting) else []
        self._on_host = recorded + unrecorded

        present: list[Hashable] = [*recorded, *((call, self._moved_at) for call in unrecorded)]
        if self._gpu.behind:
            present.append(tuple(ended for _, ended in self._gpu.progress.values()))
        if present != list(self._first_seen):
            self._description = None
        self._first_seen = {wait: self._first_seen.get(wait, now) for wait in present}
        self._sampled_at = now
        return now - min(self._first_seen.values(), default=now)

    def collectives(self) -> list[Collective]:
        """Those that this rank is in. Of a GPU's, only the oldest is sure to run as soon as the others come."""
        return self._gpu.unfinished()[:1] + self._on_host

    def is_closing_groups(self) -> bool:
        return any(each.text == "destroy_process_group" for each in self._on_host)

    def describe(self) -> str:
        """The collective, the layer and the user's line. A GPU may be some layers behind its host."""
        self._description = self._description or self._describe()
        return self._description

    def _describe(self) -> str:
        collective = next((each.text for each in self.collectives()), "a collective")
        top = self._resting_top()
        if top is None:
            return f"waits in {collective}"
        layer = running_layer(top)
        return f"waits at {users_line(top)}, in {collective}" + (f" of {layer}" if layer else "")

    def _work_since_last_sample(self) -> float:
        try:
            before, self._worked = self._worked, time.clock_gettime(self._clock)
        except OSError:  # the thread only built the model
            self._follow(threading.main_thread().ident or 0)
            return float("inf")
        return self._worked - before

    def _awaited(self) -> list[Collective]:
        """The recorded collectives on the host that an idle training thread waits for."""
        top = self._top() if self._host.stalled else None
        if top is None:
            return []
        caller = outside_standard_library(top)
        if caller is top:
            return [each for each in self._host.unfinished() if each.thread in (self.thread, None)]
        if caller is not None and is_of_torch(caller):  # it waits for the compiler's processes, or for a loader's
            return []
        return [each for each in self._host.unfinished() if each.thread != self.thread]  # it waits for another thread

    def _called(self) -> list[Collective]:
        """The call of ``torch.distributed`` that the training thread is in."""
        top = self._resting_top() if _is_in_collectives_file(self._top()) else None
        found = collective_of_frame(top) if top and _is_in_collectives_file(top) else None
        return [found] if found else []

    def _top(self) -> FrameType | None:
        return sys._current_frames().get(self.thread)

    def _resting_top(self) -> FrameType | None:
        """The thread's frame, if it stays in one call. To walk the frames of a thread that runs can crash it."""
        top = self._top()
        instruction = top and top.f_lasti
        time.sleep(0.05)
        return top if top is not None and top is self._top() and top.f_lasti == instruction else None


def _is_in_collectives_file(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_filename == _COLLECTIVES_FILE
