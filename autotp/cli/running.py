"""``autotp run``: start the ranks of a program, or become one of those that a launcher has started."""

from __future__ import annotations

import importlib.util
import math
import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch

from autotp.checkpoint import files
from autotp.core.errors import UsageError
from autotp.core.options import Options
from autotp.frontends.programs.request import RANK_COMMAND, Request

_FIRST_PORT, _PORTS = 20_000, 10_000


def run(request: Request, dp: int | None) -> NoReturn:
    request = replace(request, program=[_located(request), *request.program[1:]])
    with files.blaming("read", request.flags.get("example_inputs", "the options")):
        options = Options(**request.options)
    group = options.cp * options.pp * (1 if options.tp == "auto" else int(options.tp))
    environment = {**os.environ, **from_slurm(os.environ), **request.environment}
    command = RANK_COMMAND
    if "RANK" not in environment:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={group * (dp or _default_dp(options, group))}", *RANK_COMMAND[1:]]
    elif (world := int(environment["WORLD_SIZE"])) % group or (dp and world != group * dp):
        raise UsageError(
            f"{world} ranks were started, and tp, cp, pp and dp need {group * dp if dp else f'a multiple of {group}'}"
        )
    os.execve(command[0], command, environment)


def _located(request: Request) -> str:
    """A script may also be a command on the path, such as ``trl``."""
    name = request.program[0]
    if request.is_module:
        sys.path.insert(0, os.getcwd())
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            raise UsageError(f"there is no module {name}")
        return name
    found = name if Path(name).is_file() else shutil.which(name)
    if found is None:
        raise UsageError(f"there is no script {name}. The options of autotp run come before the script")
    return found


def _default_dp(options: Options, group: int) -> int:
    """All the GPUs of this host, or the least that has room for ep."""
    least = options.ep // math.gcd(options.ep, options.cp)
    return max(torch.cuda.device_count() // (group * least), 1) * least


def from_slurm(environment: Mapping[str, str]) -> dict[str, str]:
    """torchrun's variables for one of several tasks of ``srun``."""
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", "1"))
    if tasks == 1 or "RANK" in environment:
        return {}
    nodes = environment["SLURM_STEP_NODELIST"]
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # as in gpu[03-07,9],other
    port = _FIRST_PORT + (int(environment["SLURM_JOB_ID"]) + 97 * int(environment["SLURM_STEP_ID"])) % _PORTS
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": str(tasks),
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(tasks // int(environment["SLURM_STEP_NUM_NODES"])),
        "GROUP_RANK": environment["SLURM_NODEID"],
        "MASTER_ADDR": environment.get("MASTER_ADDR", first_node),
        "MASTER_PORT": environment.get("MASTER_PORT", str(port)),
    }
