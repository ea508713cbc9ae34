"""``autotp train``."""

from __future__ import annotations

import contextlib
import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist
from rich import progress

from .. import api
from ..clipping import clip_grad_norm_
from ..errors import UsageError
from ..mesh import shared_errors
from . import data, launch, models


@dataclass
class Job:
    model: str
    options: dict[str, Any]
    data: Path | None
    steps: int
    log: Path | None
    rows: int
    length: int
    lr: float
    seed: int

    def validate(self) -> None:
        data.require_text(self.data or data.SAMPLE)
        if self.log and self.data and self.log.resolve() == self.data.resolve():
            raise UsageError(f"--log would overwrite the data file {self.data}")
        models.causal_class(models.load_config(self.model))

    def run(self, device: torch.device) -> int:
        with shared_errors():
            tokenizer, config = models.load_tokenizer(self.model), models.load_config(self.model)
            torch.manual_seed(self.seed)
            model = models.load_model(self.model, models.causal_class(config))
        model = api.compile(model, **self.options).to(device)
        topology = api.topology(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.lr, weight_decay=0.0, fused=True)
        length = min(self.length, getattr(config, "max_position_embeddings", None) or self.length)
        batches = data.batches(self.data or data.SAMPLE, tokenizer, self.rows * topology.dp, length)
        torch.manual_seed(self.seed)
        with self._reporter() as report:
            for step, batch in zip(range(1, self.steps + 1), batches, strict=False):
                start = time.perf_counter()
                ids = batch.chunk(topology.dp)[topology.dp_rank].to(device)
                loss = model(input_ids=ids, labels=ids).loss
                loss.backward()
                norm = clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                mean = loss.detach() / topology.dp
                if topology.mesh and topology.dp > 1:
                    dist.all_reduce(mean, group=topology.mesh.get_group("dp"))
                record = {"step": step, "loss": mean.item(), "grad_norm": norm.item()}
                speed = batch.numel() / (time.perf_counter() - start)
                report(record | {"tokens_per_second": round(speed, 1), "memory_bytes": _peak_memory(device)})
        return 0

    @contextlib.contextmanager
    def _reporter(self) -> Iterator[Callable[[dict[str, Any]], None]]:
        with shared_errors():
            log = _open_log(self.log) if self.log and launch.is_first_rank() else None
        bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            disable=not launch.is_first_rank() or not sys.stdout.isatty(),
        )
        task = bar.add_task("compiling", total=self.steps)

        def report(record: dict[str, Any]) -> None:
            speed, memory = record["tokens_per_second"], record["memory_bytes"] / 2**30
            status = f"loss {record['loss']:.4f}  {speed:,.0f} tokens/s  {memory:.2f} GiB a rank"
            bar.update(task, advance=1, description=status)
            if launch.is_first_rank() and bar.disable:
                print(f"step {record['step']}/{self.steps}  {status}", flush=True)
            if log:
                print(json.dumps(record), file=log, flush=True)

        with log or contextlib.nullcontext(), contextlib.nullcontext() if bar.disable else bar:
            yield report


def _open_log(path: Path) -> TextIO:
    try:
        return path.open("w", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write the log {path}: {error.strerror}") from error


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
