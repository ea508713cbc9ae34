"""A pool of real processes that many tests share, so that torch is imported once a rank."""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[2] / "tests"))  # benchmarks use the tests' simulated GPU too
import simulated_gpu

HAS_REAL_GPU = torch.cuda.is_available() and not simulated_gpu.is_active()
processes = multiprocessing.get_context("forkserver")  # a new process has the imports already
IMPORTS = ["autotp.cli", "transformers.modeling_utils", "torch._inductor.compile_fx"]
processes.set_forkserver_preload([] if HAS_REAL_GPU else IMPORTS)  # an import may start CUDA


def _connect(port, prefix):
    return dist.PrefixStore(prefix, dist.TCPStore("127.0.0.1", port))


def _serve(rank, pipe):
    torch.set_num_threads(1)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    gc.freeze()
    gc.set_threshold(50_000)  # tracing makes so many objects that collecting them takes much of a rank's time
    current = None
    while job := pipe.recv():
        store, world, function, args, kwargs = job
        try:
            if store != current:
                if dist.is_initialized():
                    dist.destroy_process_group()
                dist.init_process_group("gloo", store=_connect(*store), rank=rank, world_size=world)
                current = store
            torch.manual_seed(0)
            torch.autograd.set_multithreading_enabled(True)  # an earlier job may have turned it off
            with warnings.catch_warnings(), simulated_gpu.failing_on_faults():
                warnings.filterwarnings("error", "autotp")  # a test that expects the slow path says so
                reply = (True, function(*args, **kwargs))
            pipe.send_bytes(pickle.dumps(reply))  # by value: tensors must not go through shared memory
        except BaseException:
            pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))


def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
    return mock.patch.dict(os.environ, launcher)


class Ranks:
    """``ranks(2, function, *args)`` runs a module-level function on two ranks and returns each one's result.

    With ``simulated``, each rank has a CUDA device: a real one where there is one, and otherwise the simulated one.
    """

    def __init__(self, timeout=300, simulated=False):
        self.timeout = timeout
        self.needs_simulation = simulated and not torch.cuda.is_available()
        self.server = None  # of the store, as torchrun's agent has it
        self.workers, self.store, self.world = [], None, 0

    def __call__(self, world, function, /, *args, **kwargs):
        while len(self.workers) < world:
            self._start_rank()
        if world != self.world:
            self.server = self.server or dist.TCPStore("127.0.0.1", 0, is_master=True)
            self.store, self.world = (self.server.port, str(time.monotonic_ns())), world
        pipes = [pipe for _, pipe in self.workers[:world]]
        for pipe in pipes:
            pipe.send((self.store, world, function, args, kwargs))
        replies, deadline = {}, time.monotonic() + self.timeout
        while len(replies) < world:
            waiting = [pipe for rank, pipe in enumerate(pipes) if rank not in replies]
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                self._show_stacks(rank for rank in range(world) if rank not in replies)
                break
            for pipe in ready:
                try:
                    reply = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    reply = (False, "the process died")
                replies[pipes.index(pipe)] = reply
                if not reply[0]:
                    deadline = min(deadline, time.monotonic() + 3)
        failures = [(rank, text) for rank, (ok, text) in replies.items() if not ok]
        if len(replies) < world or any("process died" in text for _, text in failures):
            self.close()
        if failures:
            raise AssertionError("rank {} failed:\n{}".format(*failures[0]))
        assert len(replies) == world, f"ranks {sorted(set(range(world)) - set(replies))} hung"
        return [replies[rank][1] for rank in range(world)]

    def _start_rank(self):
        ours, theirs = processes.Pipe()
        # The simulation has to be loaded before torch, which the fork server has imported.
        context = multiprocessing.get_context("spawn") if self.needs_simulation else processes
        process = context.Process(target=_serve, args=(len(self.workers), theirs), daemon=True)
        with mock.patch.dict(os.environ, simulated_gpu.environment() if self.needs_simulation else {}):
            process.start()
        theirs.close()
        self.workers.append((process, ours))

    def _show_stacks(self, ranks):
        for rank in ranks:
            os.kill(self.workers[rank][0].pid, signal.SIGUSR1)
            time.sleep(0.2)

    def close_if_worn(self):
        """Process groups outlive the jobs that made them, and a thread of each wakes every 10 ms to poll.

        After some hundred jobs, those threads would take half of the processor's time.
        """
        if any(len(os.listdir(f"/proc/{process.pid}/task")) > 150 for process, _ in self.workers if process.is_alive()):
            self.close()

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers, self.world = [], 0
