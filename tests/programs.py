"""Run a whole program in fresh processes: as it is, or on the ranks of ``autotp run``."""

import os
import runpy
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch
from testbed.ranks import processes

from autotp.frontends.programs import running
from autotp.frontends.programs.request import Request


def _process(program, flags, environment, folder, log, is_compiled):
    os.environ.update(environment, OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=f"{folder}/cache")
    os.chdir(folder)
    torch.set_num_threads(1)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    torch.compiler.set_stance("default" if is_compiled else "force_eager")
    is_module = program[0] == "-m"
    if flags is not None:
        return running.run(Request(program[is_module:], is_module, flags | {"inductor": False}))
    sys.argv = program[is_module:]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")


def run(program, folder, flags=None, world=2, is_compiled=False, fails=False):
    """Returns what it printed. Without ``flags`` it is one plain process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GROUP_RANK": "0"}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world))
    ranks = [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(world)]
    with tempfile.NamedTemporaryFile("r") as log:
        started = []
        for environment in [{}] if flags is None else ranks:
            arguments = list(map(str, program)), flags, environment, str(folder), log.name, is_compiled
            started.append(processes.Process(target=_process, args=arguments))
            started[-1].start()
        deadline = time.monotonic() + 600
        while any(each.is_alive() for each in started) and time.monotonic() < deadline:
            if any(each.exitcode for each in started):
                deadline = min(deadline, time.monotonic() + 5)
            time.sleep(0.1)
        statuses = [each.exitcode for each in started]
        for process in started:
            process.kill()
        printed = log.read()
    assert statuses == [int(fails)] * len(started), printed
    return printed


def script(folder, text):
    Path(folder, "script.py").write_text(text)
    return [Path(folder, "script.py")]


def forget(*paths):
    for path in map(Path, paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
