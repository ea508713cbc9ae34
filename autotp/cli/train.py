"""``autotp train``."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist
from rich import progress

from autotp import api
from autotp.checkpoint import files, folder
from autotp.checkpoint.loading import find
from autotp.checkpoint.saving import save
from autotp.core.errors import UsageError
from autotp.core.mesh import everyone, shared_errors
from autotp.core.options import Precision
from autotp.frontends.deepspeed.config import Config
from autotp.frontends.deepspeed.engine import Engine, make_engine
from autotp.huggingface import finding

from . import data, launch, models
from .data import Source
from .measuring import peak_memory


@dataclass
class Recipe:
    """The flags that a DeepSpeed config could also set. ``None`` means that the flag was not given."""

    config: Path | None
    tp: int | None
    zero: int | None
    dtype: torch.dtype | None
    lr: float | None
    rows: int | None
    steps: int
    offload: str | None = None
    offload_parameters: str | None = None
    nvme_path: Path | None = None
    default_rows: int = 4

    def _flags(self) -> dict[str, tuple[str, Any]]:
        flags = {
            "tensor_parallel.autotp_size": ("--tp", self.tp),
            "zero_optimization.stage": ("--zero", self.zero),
            "bf16.enabled": ("--dtype", self.dtype and self.dtype == torch.bfloat16),
            "fp16.enabled": ("--dtype", self.dtype and self.dtype == torch.float16),
            "optimizer.params.lr": ("--lr", self.lr),
            "zero_optimization.offload_optimizer.device": ("--offload", self.offload),
            "zero_optimization.offload_param.device": ("--offload-parameters", self.offload_parameters),
            "zero_optimization.offload_optimizer.nvme_path": ("--nvme-path", self.nvme_path and str(self.nvme_path)),
        }
        return {key: flag for key, flag in flags.items() if flag[1] is not None}

    def auto(self, dp: int) -> dict[str, Any]:
        forwards = Config(self.config or {}).given.get("gradient_accumulation_steps", 1)
        return {
            "optimizer.type": "AdamW",
            "optimizer.params.lr": 5e-5,
            "scheduler.params.total_num_steps": self.steps,
            "scheduler.params.warmup_num_steps": self.steps // 10,
            "train_micro_batch_size_per_gpu": -(-(self.rows or self.default_rows) // (dp * forwards)),
        } | {key: value for key, (_, value) in self._flags().items()}

    def settings(self, dp: int) -> Config:
        with warnings.catch_warnings(action="ignore"):  # rank 0 gives them, once
            settings = Config(self.config or {}, self.auto(dp))
        for key, (flag, value) in self._flags().items():
            if settings.values[key] != value:
                raise UsageError(f"{flag} disagrees with {key} in {self.config}; leave one out")
        return settings

    def for_world(self, ranks: int) -> Config:
        return Config(self.config or {}, self.auto(max(ranks // self.settings(1).tp, 1)))

    def require_rows(self, engine: Engine) -> None:
        if self.rows not in (None, engine.train_batch_size()):
            raise UsageError(
                f"--batch-size must be a multiple of dp and agree with the config: {engine.train_batch_size()} would"
            )


@dataclass
class Job:
    model: str
    recipe: Recipe
    options: dict[str, Any]
    data: Path | None
    log: Path | None
    length: int
    seed: int
    out: Path | None = None
    save_every: int | None = None
    keep: int | None = None
    resume: Path | None = None
    field: str | None = None

    def validate(self) -> None:
        if self.log and self.data and self.log.resolve() == self.data.resolve():
            raise UsageError(f"--log would overwrite the data file {self.data}")
        if self.field and not self.data:
            raise UsageError("--field needs --data")
        if (self.save_every or self.keep) and not self.out:
            raise UsageError("--save-every and --keep need --out")
        if self.out:
            with files.blaming("write to", self.out):
                self.out.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.out).close()
                if self.resume is None and folder.checkpoints_in(self.out):
                    raise UsageError(
                        f"{self.out} holds checkpoints. Go on with --resume {self.out}, or choose another --out"
                    )
        if self.resume:
            find(self.resume)
        models.causal_class(finding.load_config(self.model))
        data.require_text(self._source())

    def _source(self) -> Source:
        return Source(self.data or data.SAMPLE, self.field, models.load_tokenizer(self.model))

    def run(self, device: torch.device) -> int:
        with shared_errors():
            config, settings = finding.load_config(self.model), self.recipe.for_world(everyone().size)
        torch.manual_seed(self.seed)
        dtype = torch.float32 if settings.precision == Precision() else settings.precision
        options = {"zero": settings.zero, "dtype": dtype, "offload": settings.offload, **self.options}
        model = api.from_pretrained(self.model, settings.tp, model_class=models.causal_class(config), **options).train()
        engine = make_engine(model, settings, list(model.parameters()))[0]
        self.recipe.require_rows(engine)
        length = min(self.length, getattr(config, "max_position_embeddings", None) or self.length)
        torch.manual_seed(self.seed)
        state = engine.load_checkpoint(self.resume, "")[1] if self.resume else None
        with shared_errors():
            stream = data.Tokens(self._source(), (state or {}).get("data"))
        with self._reporter(engine.global_steps) as report, launch.stop_requests() as should_stop:
            batch = stream.take(engine.train_batch_size(), length)
            while engine.global_steps < self.recipe.steps:
                start = time.perf_counter()
                record: dict[str, Any] = {"step": engine.global_steps + 1, "lr": engine.get_lr()[0]}
                loss, position = _train_step(engine, batch), dict(stream.position)
                batch = stream.take(engine.train_batch_size(), length)  # while the device is still at work
                record |= {"loss": loss.item(), "grad_norm": engine.get_global_grad_norm()}
                record["skipped"] = not engine.was_step_applied()
                speed = batch.numel() / (time.perf_counter() - start)
                report(record | {"tokens_per_second": round(speed, 1), "memory_bytes": peak_memory(device)})
                stop, step = should_stop(), engine.global_steps
                if self.out and (stop or step == self.recipe.steps or step % (self.save_every or math.inf) == 0):
                    extra, scheduler = {"global_steps": step, "data": position}, engine.lr_scheduler
                    save(
                        self.out / f"step-{step}",
                        model,
                        engine.optimizer,
                        scheduler=scheduler,
                        extra=extra,
                        keep=self.keep,
                    )
                    launch.say(f"saved {self.out / f'step-{step}'}")
                if stop:
                    launch.say(f"stopped after step {step}")
                    return 128 + stop
        return 0

    @contextlib.contextmanager
    def _reporter(self, done: int) -> Iterator[Callable[[dict[str, Any]], None]]:
        with shared_errors():
            log = _open_log(self.log, done) if self.log and launch.is_first_rank() else None
        bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            disable=not launch.is_first_rank() or not sys.stdout.isatty(),
        )
        task = bar.add_task("compiling", total=self.recipe.steps, completed=done)

        def report(record: dict[str, Any]) -> None:
            speed, memory = record["tokens_per_second"], record["memory_bytes"] / 2**30
            status = f"loss {record['loss']:.4f}  {speed:,.0f} tokens/s  {memory:.2f} GiB a rank"
            bar.update(task, advance=1, description=status)
            if launch.is_first_rank() and bar.disable:
                print(f"step {record['step']}/{self.recipe.steps}  {status}", flush=True)
            if log:
                finite = {
                    key: value if value is None or math.isfinite(value) else None for key, value in record.items()
                }
                print(json.dumps(finite), file=log, flush=True)

        with log or contextlib.nullcontext(), contextlib.nullcontext() if bar.disable else bar:
            yield report


def _train_step(engine: Engine, batch: torch.Tensor) -> torch.Tensor:
    """The mean loss, which stays on the device."""
    topology, total = api.topology(engine), torch.zeros((), device=engine.device)
    for ids in batch.chunk(topology.dp)[topology.dp_rank].to(engine.device).chunk(engine.gradient_accumulation_steps()):
        total += engine.backward(engine(input_ids=ids, labels=ids).loss).detach() / topology.dp
        engine.step()
    if topology.mesh and topology.dp > 1:
        dist.all_reduce(total, group=topology.mesh.get_group("dp"))
    return total


def _open_log(path: Path, done: int) -> TextIO:
    """A resumed run adds to its log."""
    with files.blaming("write the log", path):
        return path.open("a" if done else "w", encoding="utf-8")
