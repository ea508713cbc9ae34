"""What ``autotp train`` shows and logs after each step."""

from __future__ import annotations

import contextlib
import datetime
import importlib.util
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import progress

from autotp.checkpoint import files
from autotp.core.errors import UsageError, first_line
from autotp.core.mesh import shared_errors

from . import launch

Record = dict[str, Any]
Write = Callable[[Record], None]


@dataclass
class Logs:
    """Where rank 0 writes each step's record."""

    file: Path | None = None
    tensorboard: Path | None = None
    wandb: str | None = None  # a project

    def require_packages(self) -> None:
        for package in ("tensorboard", "wandb"):
            if getattr(self, package) and importlib.util.find_spec(package) is None:
                raise UsageError(f"--{package} needs its library. Run: pip install {package}")


@contextlib.contextmanager
def reporter(logs: Logs, name: str, settings: Record, done: int, steps: int) -> Iterator[Write]:
    """Gives a function that takes a step's record. ``name`` is the run's, and the same when it is resumed."""
    opened: dict[Any, contextlib.AbstractContextManager[Write]] = {}
    if logs.file:
        opened[logs.file] = _file(logs.file, done)
    if logs.tensorboard:
        opened[logs.tensorboard] = _tensorboard(logs.tensorboard, done)
    if logs.wandb:
        opened[f"{logs.wandb} on Weights & Biases"] = _wandb(logs.wandb, name, settings)
    with contextlib.ExitStack() as stack:
        writers = []
        with shared_errors():
            for place, log in opened.items() if launch.is_first_rank() else ():
                with files.blaming("write the log", place):
                    writers.append(stack.enter_context(_dispensable(log, place)))
        if launch.is_first_rank():
            writers.append(stack.enter_context(_screen(done, steps)))

        def report(record: Record) -> None:
            for write in writers:
                write(record)

        yield report


@contextlib.contextmanager
def _dispensable(log: contextlib.AbstractContextManager[Write], place: object) -> Iterator[Write]:
    """Once it is open, a log that fails does not end the run. Each step tries again, as room may have been made."""
    has_failed = False

    def attempt(action: Callable[..., object], *arguments: Any) -> None:
        nonlocal has_failed
        try:
            action(*arguments)
        except Exception as error:
            if not has_failed:
                with contextlib.suppress(OSError):
                    print(
                        f"autotp: cannot write the log {place}: {first_line(error)}. Training goes on", file=sys.stderr
                    )
            has_failed = True

    stack = contextlib.ExitStack()
    write = stack.enter_context(log)
    try:
        yield lambda record: attempt(write, record)
    finally:
        attempt(stack.close)


@contextlib.contextmanager
def _file(path: Path, done: int) -> Iterator[Write]:
    with path.open("a" if done else "w", encoding="utf-8") as file:  # a resumed run adds to its log
        yield lambda record: print(json.dumps(dict.fromkeys(record) | _finite(record)), file=file, flush=True)


@contextlib.contextmanager
def _tensorboard(folder: Path, done: int) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter  # it is optional

    def write(record: Record) -> None:
        for key, value in _finite(record).items():
            if key != "step":
                writer.add_scalar(key, value, record["step"])

    with SummaryWriter(str(folder), purge_step=done + 1 if done else None) as writer:
        yield write


@contextlib.contextmanager
def _wandb(project: str, name: str, settings: Record) -> Iterator[Write]:
    import wandb  # it is optional

    with wandb.init(project=project, id=name, resume="allow", config=settings, allow_val_change=True) as run:
        run.define_metric("*", step_metric="step")  # its own step cannot go back to that of a checkpoint
        yield lambda record: run.log(_finite(record))


def _finite(record: Record) -> Record:
    return {key: value for key, value in record.items() if value is not None and math.isfinite(value)}


@contextlib.contextmanager
def _screen(done: int, steps: int) -> Iterator[Write]:
    """A terminal gets a progress bar, and a pipe a line a step."""
    has_bar = sys.stdout.isatty()
    columns = progress.MofNCompleteColumn(), progress.BarColumn(bar_width=12), progress.TextColumn("{task.description}")
    bar = progress.Progress(*columns, disable=not has_bar)
    task = bar.add_task("compiling", total=steps, completed=done)
    times: list[float] = []  # at which the last steps ended. The first step's length is mostly that of compiling

    def write(record: Record) -> None:
        times[:] = [*times[-50:], time.monotonic()]
        parts = [f"loss {record['loss']:.4f}", f"{record['tokens_per_second']:,.0f} tokens/s"]
        if record["mfu"] is not None:
            parts.append(f"MFU {record['mfu']:.0%}")
        parts.append(f"{record['memory_bytes'] / 2**30:.2f} GiB a rank")
        if len(times) > 1:
            seconds = (times[-1] - times[0]) / (len(times) - 1) * (steps - record["step"])
            parts.insert(0, f"{datetime.timedelta(seconds=round(seconds))} left")
        if "eval_loss" in record:
            parts.append(f"held-out loss {record['eval_loss']:.4f}")
        bar.update(task, advance=1, description="  ".join(parts))
        if not has_bar:
            launch.say(f"step {record['step']}/{steps}  {'  '.join(parts)}")

    with bar if has_bar else contextlib.nullcontext():
        yield write
