"""Run a job on several ranks: start them here, or join those of torchrun."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from autotp.core.errors import NonFiniteError, UsageError
from autotp.core.mesh import everyone, join_process_group, local_device, shared_errors
from autotp.passes.torch_internals import join_fake_group
from autotp.runtime import out_of_memory

from . import models

_STOPS = (signal.SIGINT, signal.SIGTERM)


class Job(Protocol):
    def validate(self) -> None:
        """Raise ``UsageError`` for what can be seen to be wrong without loading weights."""

    def run(self, device: torch.device) -> int:
        """One rank's work. Returns the exit status."""


def run(job: Job, ranks_a_batch: int, dp: int | None, default_dp: int) -> None:
    processes = ranks_a_batch * (dp or default_dp)
    if "RANK" in os.environ and dp and processes != int(os.environ["WORLD_SIZE"]):
        raise UsageError(f"tp, cp, pp and dp={dp} need {processes} ranks, and {os.environ['WORLD_SIZE']} were started")
    if "RANK" in os.environ or processes == 1:
        sys.exit(_run_rank(job))
    job.validate()
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        arguments = job, processes, os.path.join(folder, "store")
        method = "fork" if sys.platform == "linux" and not torch.cuda.device_count() else "spawn"  # fork skips imports
        ranks = mp.start_processes(_spawned, arguments, processes, join=False, start_method=method)

        def pass_on(number: int, _: object) -> None:
            for process in filter(mp.Process.is_alive, ranks.processes):
                os.kill(process.pid, number)

        for number in _STOPS:
            signal.signal(number, pass_on)
        try:
            while not ranks.join(grace_period=2):
                pass
        except mp.ProcessExitedException as ended:
            if ended.exit_code < 0:
                hint = ", as happens when memory runs out" if ended.signal_name == "SIGKILL" else ""
                sys.exit(f"autotp: error: rank {ended.error_index} was killed by {ended.signal_name}{hint}")
            errors = sorted(Path(folder).glob("error-*"))
            print(errors[0].read_text() if errors else "", end="", file=sys.stderr)
            sys.exit(ended.exit_code)


def run_one_rank(job: Job, ranks: int) -> None:
    """Be the first of that many ranks. The others do not exist, and collectives with them return at once."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("--one-rank runs in one process. Start it without a launcher")
    join_fake_group(ranks)
    status = _run_rank(job)
    dist.destroy_process_group()
    sys.exit(status)


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Ctrl-C and SIGTERM only ask to stop. The function, which every rank calls, gives the signal that any has had."""
    mesh = everyone()
    asked = torch.zeros((), dtype=torch.int32)
    before = {number: signal.signal(number, lambda got, _: asked.fill_(got)) for number in _STOPS}

    def should_stop() -> int:
        return int(mesh.world.max_over_ranks(asked.clone()))

    try:
        yield should_stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _spawned(rank: int, job: Job, processes: int, store: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(processes), LOCAL_WORLD_SIZE=str(processes))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // processes, 1))
    models.quiet_transformers()
    join_process_group(dist.FileStore(store, processes))
    try:
        status = _run_rank(job)
    except KeyboardInterrupt:  # before training began
        os._exit(128 + signal.SIGINT)
    except Exception as error:  # the others fail too when this rank is gone, so only the earliest error is shown
        out_of_memory.explain(error)
        expected = isinstance(error, (UsageError, NonFiniteError))
        text = f"autotp: error: {error}\n" if expected else f"{traceback.format_exc()}autotp: rank {rank} failed\n"
        draft = Path(store).with_name(f"draft-{rank}")
        draft.write_text(text)
        draft.rename(draft.with_name(f"error-{time.monotonic_ns():024}"))
        sys.stdout.flush()
        time.sleep(0 if expected else 0.5)  # a rank that was killed is noticed first
        os._exit(2 if expected else 1)
    everyone().first_text("")  # the first rank to end stops the others
    dist.destroy_process_group()
    sys.exit(status)


def _run_rank(job: Job) -> int:
    join_process_group()
    if not is_first_rank():
        warnings.filterwarnings("ignore", "autotp")
    with shared_errors():
        job.validate()
    return job.run(local_device())


def say(text: object) -> None:
    if is_first_rank():
        with contextlib.suppress(OSError):  # the output may go to a full disk
            print(text, flush=True)


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
