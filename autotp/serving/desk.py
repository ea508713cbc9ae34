"""Ask other ranks for something, and answer them from a thread.

A request is JSON, and goes through the process group's store. The answer comes over a gloo group of its own, which
outlives the script's groups. A rank that has ended goes on answering until all have.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core import values
from autotp.core.errors import UsageError, first_line
from autotp.core.mesh import Mesh
from autotp.core.ranks import ending, watchdog
from autotp.core.ranks.board import AT_MEETING, TICK, Board, short_patience, summary
from autotp.passes.torch_internals import default_store, own_store

from .tickets import Tickets

_FOREVER = timedelta(days=20)  # the watchdog names a lost rank, and a wait that times out prints warnings
_STOP = b"stop"
Answer = Callable[..., Any]

changed = threading.Condition()  # held while an answer is made, and notified whenever one may have become possible
_answers: dict[str, Answer] = {}


class NotYet(Exception):
    """This rank has still to get to where the asker is."""


class Refused(UsageError):
    """Some rank cannot answer. The text begins with that rank."""


def answers(function: Answer) -> Answer:
    """Let other ranks ask for this function's result, which is plain data with CPU tensors."""
    _answers[function.__name__] = function
    return function


class Desk:
    def __init__(self, mesh: Mesh) -> None:
        self.rank, self.size = mesh.rank, mesh.size
        self.world = weakref.ref(dist.group.WORLD)
        self.name = mesh.text_of_rank_0(secrets.token_hex(8))
        prefix = f"autotp/desk {self.name}"
        self._hosted = default_store()  # if this rank hosts it, it must outlive the script's groups
        self._store = dist.PrefixStore(prefix, own_store())
        self._board = Board(own_store(), self.rank, self.size)
        self._group: Any = dist.ProcessGroupGloo(self._store, self.rank, self.size, _FOREVER)
        self.tickets = Tickets(self._store, self.rank, self.size)
        self._process = os.getpid()
        self._asking = threading.Lock()
        self._asked = 0
        self._has_ended = False
        requests = dist.PrefixStore(prefix, own_store())
        self._listener = threading.Thread(target=self._listen, args=[requests], name="autotp desk", daemon=True)
        self._listener.start()

    # Asking

    def ask(self, ranks: Sequence[int], call: str, answer: Answer, arguments: str) -> list[Any]:
        """What ``answer`` gives on each of these ranks. ``arguments`` is JSON, and ``call`` says what waits for it."""
        with self._asking, watchdog.waiting(AT_MEETING + call):
            self._asked = tag = self._asked % 2**30 + 1
            others = [rank for rank in ranks if rank != self.rank]
            for rank in others:
                self._post(rank, json.dumps([self.rank, tag, answer.__name__, arguments]).encode())
            replies = {rank: self._outcome(answer.__name__, arguments) for rank in ranks if rank == self.rank}
            try:
                replies |= zip(others, self._receive(others, tag), strict=True)
            except RuntimeError as error:
                raise Refused(f"a rank has left the job ({first_line(error)})") from None
        for rank, (is_answer, content) in replies.items():
            if not is_answer:
                raise Refused(f"rank {rank} {content}")
        return [replies[rank][1] for rank in ranks]

    def ask_all(self, call: str, answer: Answer, arguments: str, combine: Callable[[list[Any]], Any]) -> Any:
        """``combine`` of all ranks' answers, which is JSON. Of ranks that ask the same, only the first has to."""
        everyone = range(self.size)
        return self.tickets.once(
            answer.__name__ + arguments, call, lambda: combine(self.ask(everyone, call, answer, arguments)), Refused
        )

    def tell_all_if_last(self, key: str, answer: Answer, arguments: str) -> None:
        """Once every rank has called this, each runs ``answer``. It waits for nothing, so a finalizer may call it."""
        with contextlib.suppress(RuntimeError):  # the store has gone
            if os.getpid() == self._process and self._store.add(key, 1) == self.size:
                for rank in range(self.size):
                    self._post(rank, json.dumps([None, 0, answer.__name__, arguments]).encode())

    def _post(self, rank: int, request: bytes) -> None:
        self._store.set(f"request/{rank}/{self._store.add(f'requests/{rank}', 1)}", request)  # type: ignore[arg-type]

    def _receive(self, ranks: Sequence[int], tag: int) -> list[Any]:
        """A reply is the length of its JSON, that JSON, and the tensors that it describes."""

        def fill(buffers: list[tuple[int, Tensor]]) -> list[Tensor]:
            for work in [self._group.recv([buffer], rank, tag) for rank, buffer in buffers if buffer.numel()]:
                work.wait()
            return [buffer for _, buffer in buffers]

        def empty(rank: int, description: str) -> Tensor:
            shape, dtype = json.loads(description)
            tensor = torch.empty(shape, dtype=values.decode(dtype, Tensor), device="cpu")
            tensors.append((rank, _bytes_of(tensor)))
            return tensor

        tensors: list[tuple[int, Tensor]] = []
        lengths = fill([(rank, torch.empty(1, dtype=torch.int64, device="cpu")) for rank in ranks])
        texts = {rank: bytearray(int(length)) for rank, length in zip(ranks, lengths, strict=True)}
        fill([(rank, torch.frombuffer(text, dtype=torch.uint8)) for rank, text in texts.items()])
        replies = [values.decode(json.loads(texts[rank]), lambda x, r=rank: empty(r, x)) for rank in ranks]  # type: ignore[misc]
        fill(tensors)
        return replies

    # Answering

    def _listen(self, store: Any) -> None:
        """Each request gets a thread, since one that has to wait must not hold up the others."""
        with contextlib.suppress(RuntimeError):  # the store has gone
            for number in range(1, 2**62):
                key = f"request/{self.rank}/{number}"
                store.wait([key], _FOREVER)
                request = store.get(key)
                if request == _STOP:
                    return
                threading.Thread(target=self._reply, args=json.loads(request), daemon=True).start()
                store.delete_key(key)

    def _reply(self, asker: int | None, tag: int, name: str, arguments: str) -> None:
        def describe(tensor: Tensor) -> str:
            tensors.append(_bytes_of(tensor))
            return json.dumps([tensor.shape, values.encode(tensor.dtype, name, str)])

        tensors: list[Tensor] = []
        try:
            reply = values.encode(self._outcome(name, arguments), name, describe)
        except UsageError as error:
            tensors, reply = [], [False, str(error)]
        if asker is not None:
            text = torch.frombuffer(bytearray(json.dumps(reply).encode()), dtype=torch.uint8)
            with contextlib.suppress(RuntimeError):  # the asker has gone
                for message in (torch.tensor([len(text)], device="cpu"), text, *tensors):
                    if message.numel():
                        self._group.send([message], asker, tag).wait()

    def _outcome(self, name: str, arguments: str) -> list[Any]:
        """Whether there is an answer, and that answer or why there is none."""
        try:
            return [True, self._when_ready(_answers[name], arguments)]
        except Exception as error:
            return [False, str(error) if isinstance(error, UsageError) else f"has failed with {error!r}"]

    def _when_ready(self, answer: Answer, arguments: str) -> Any:
        """If all other ranks wait for the asker, this one will never get to where the asker is."""
        start, is_overdue = time.monotonic(), False
        with contextlib.ExitStack() as stack:
            while True:
                with changed, torch.no_grad():
                    try:
                        return answer(arguments)
                    except NotYet:
                        if self._has_ended:
                            raise UsageError("has ended without coming there") from None
                        changed.wait(TICK / 2)
                if is_overdue and (notes := self._board.standstill()):
                    raise UsageError(f"has not come there, and no rank can go on:{summary(notes)}\n")
                if not is_overdue and time.monotonic() - start > short_patience() / 2:
                    is_overdue = True
                    self._board.hurry()
                    stack.callback(self._board.hurry, -1)

    # Ending

    def serve_until_all_have_ended(self) -> None:
        with changed:
            self._has_ended = True
            changed.notify_all()
        with contextlib.suppress(RuntimeError):  # the store has gone
            have_all_ended = ending.wait_for_the_others(self._store, self._board)
            self.close()
            self._store.add("left", 1)
            deadline = time.monotonic() + 4 * TICK  # rank 0 may host the store, which the others still use
            while have_all_ended and self.rank == 0 and self._store.add("left", 0) < self.size:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)

    def close(self) -> None:
        """A thread that is inside torch while Python shuts down would abort the process."""
        with contextlib.suppress(RuntimeError):
            self._post(self.rank, _STOP)
        self._listener.join(2 * TICK)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


_open: list[Desk] = []


def desk_for(mesh: Mesh) -> Desk | None:
    """The desk of the present process group, if that has other ranks. Every rank must call this."""
    if mesh.size == 1 or dist.get_backend() == "fake":
        return None
    if not _open:  # a thread, since a forked rank runs no exit handler
        threading.Thread(target=_serve_after_the_script, name="autotp end", daemon=False).start()
    elif _open[0].world() is dist.group.WORLD:
        return _open[0]
    else:
        _open[0].close()
    _open[:] = [Desk(mesh)]
    return _open[0]


def _serve_after_the_script() -> None:
    threading.main_thread().join()
    for desk in _open:
        desk.serve_until_all_have_ended()
