"""What ``autotp train`` shows and logs after each step."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich import progress

from autotp.checkpoint import files
from autotp.core.mesh import shared_errors

from . import launch


@contextlib.contextmanager
def reporter(log_path: Path | None, done: int, steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that takes a step's record. A terminal gets a progress bar, and a pipe a line a step."""
    has_bar = launch.is_first_rank() and sys.stdout.isatty()
    bar = progress.Progress(
        progress.MofNCompleteColumn(),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        disable=not has_bar,
    )
    task = bar.add_task("compiling", total=steps, completed=done)
    log = None

    def report(record: dict[str, Any]) -> None:
        gibibytes = record["memory_bytes"] / 2**30
        status = f"loss {record['loss']:.4f}  {record['tokens_per_second']:,.0f} tokens/s  {gibibytes:.2f} GiB a rank"
        if "eval_loss" in record:
            status += f"  held-out loss {record['eval_loss']:.4f}"
        bar.update(task, advance=1, description=status)
        if not has_bar:
            launch.say(f"step {record['step']}/{steps}  {status}")
        if log:
            print(json.dumps({key: _finite_or_none(value) for key, value in record.items()}), file=log, flush=True)

    with contextlib.ExitStack() as stack:
        with shared_errors():
            if log_path and launch.is_first_rank():
                with files.blaming("write the log", log_path):  # a resumed run adds to its log
                    log = stack.enter_context(log_path.open("a" if done else "w", encoding="utf-8"))
        if has_bar:
            stack.enter_context(bar)
        yield report


def _finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
