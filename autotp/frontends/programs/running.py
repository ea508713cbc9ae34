"""Run a program as ``python`` would, and see that it does not train as independent copies."""

from __future__ import annotations

import dataclasses
import functools
import os
import runpy
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autotp.core import patches
from autotp.core.errors import UsageError
from autotp.core.imports import after_import
from autotp.runtime.context import Context

from .request import RANK_COMMAND, Request
from .taking_over import take_over

_LINES_TO_ADD = """Give the model to an Accelerator's prepare, or add these lines, and start the script with torchrun:

    model = autotp.compile(model, tp={tp})  # in place of DistributedDataParallel
    loader = DataLoader(dataset, sampler=autotp.sampler(model, dataset), batch_size=...)
"""


def run_from_environment() -> None:
    run(Request.from_environment())


def run(request: Request) -> None:
    take_over(request.options)
    _Supervisor(request).run()


class _Supervisor:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._has_delegated = False
        self._models_before = Context.count

    def run(self) -> None:
        patches.wrap("torch.Tensor.backward", self._checking)
        register_optimizer_step_pre_hook(lambda *_: self._require_model("trains"))
        patches.wrap("subprocess.Popen.__init__", self._taking_over_scripts)
        after_import(
            "torch.distributed.run", lambda: patches.wrap("torch.distributed.run.run", self._without_launching)
        )
        try:
            _execute(self._request.program, self._request.is_module)
        except SystemExit as ending:
            if ending.code or not self._must_have_trained:
                raise
        if self._must_have_trained:
            self._require_model("has ended")

    @property
    def _must_have_trained(self) -> bool:
        asks_for_help = not {"-h", "--help"}.isdisjoint(self._request.program)
        return self._request.must_train and not (self._has_delegated or asks_for_help)

    def _require_model(self, event: str) -> None:
        if Context.count == self._models_before:
            raise UsageError(
                f"{self._request.program[0]} {event} without a model in a Trainer, an Accelerator or Lightning, so its "
                "ranks would be independent copies. " + _LINES_TO_ADD.format(tp=self._request.flags.get("tp", 1))
            )

    def _checking(self, stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def backward(*args: Any, **kwargs: Any) -> None:
            self._require_model("trains")
            stock(*args, **kwargs)

        return backward

    # Command lines such as TRL's start the real script themselves. This rank is then one of that script's.

    def _without_launching(self, stock: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(stock)
        def run(args: Any) -> None:
            if args.no_python:
                raise UsageError(f"{self._request.program[0]} starts ranks of its own. Give their script to autotp run")
            _execute([args.training_script, *args.training_script_args], args.module)

        return run

    def _taking_over_scripts(self, stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def start(process: subprocess.Popen[Any], args: Any, *rest: Any, **options: Any) -> None:
            words = list(map(os.fsdecode, args)) if isinstance(args, (list, tuple)) else []
            is_script = len(words) > 1 and words[0] == sys.executable and words[1].endswith(".py")
            is_torchs = is_script and Path(words[1]).is_relative_to(Path(torch.__file__).parent)
            if is_script and not is_torchs and Context.count == self._models_before:
                child = dataclasses.replace(self._request, program=words[1:], is_module=False, must_train=False)
                environment = {**(options.get("env") or os.environ), **child.environment}
                if dist.is_initialized():  # reading a config is enough for that. The scripts must meet elsewhere
                    environment["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
                    environment["TORCHELASTIC_USE_AGENT_STORE"] = "False"
                args, options["env"] = RANK_COMMAND, environment
                self._has_delegated = True
            stock(process, args, *rest, **options)

        return start


def _execute(program: list[str], is_module: bool) -> None:
    """The program stays ``__main__``, so that its classes can be pickled and its workers find it."""
    sys.argv[:] = program
    if is_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(program[0]).resolve().parent)
        runpy.run_path(program[0], run_name="__main__")
