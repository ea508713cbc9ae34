"""``autotp train``."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from autotp import api
from autotp.checkpoint import files, folder
from autotp.checkpoint.loading import find
from autotp.checkpoint.saving import require_shared_folder, save
from autotp.core.errors import UsageError
from autotp.core.mesh import everyone, shared_errors
from autotp.core.options import Precision
from autotp.core.restarts import may_be_restarted
from autotp.frontends.deepspeed.engine import Engine, make_engine
from autotp.huggingface import finding

from . import data, launch, models, steps
from .data import Source
from .measuring import peak_memory
from .recipe import Recipe
from .reporting import reporter


@dataclass
class Job:
    model: str
    recipe: Recipe
    data: Path | None
    log: Path | None
    length: int
    seed: int
    out: Path | None = None
    save_every: int | None = None
    keep: int | None = None
    resume: Path | None = None
    field: str | None = None
    loss_on: str = "answers"
    eval_data: Path | None = None
    held_out: int = 0
    eval_every: int | None = None

    def validate(self) -> None:
        for path in filter(None, (self.data, self.eval_data)):
            if self.log and self.log.resolve() == path.resolve():
                raise UsageError(f"--log would overwrite the data file {path}")
        if self.loss_on not in ("answers", "all"):
            raise UsageError(f"--loss-on must be answers or all, not {self.loss_on!r}")
        if self.eval_data and self.held_out:
            raise UsageError("pass --eval-data or --held-out, and not both")
        if self.eval_every and not (self.eval_data or self.held_out):
            raise UsageError("--eval-every needs --eval-data or --held-out")
        if self.field and not self.data:
            raise UsageError("--field needs --data")
        if (self.save_every or self.keep) and not self.out:
            raise UsageError("--save-every and --keep need --out")
        if self.out:
            with files.blaming("write to", self.out):
                self.out.mkdir(parents=True, exist_ok=True)
                if may_be_restarted() and folder.checkpoints_in(self.out):
                    self.resume = self.out
                if self.resume is None and folder.checkpoints_in(self.out):
                    raise UsageError(
                        f"{self.out} holds checkpoints. Go on with --resume {self.out}, or choose another --out"
                    )
        if self.resume:
            find(self.resume)
        models.causal_class(finding.load_config(self.model))
        data.require_text(self._source(self.data), self.held_out)
        if self.eval_data:
            data.require_text(self._source(self.eval_data))

    def _source(self, path: Path | None) -> Source:
        return Source(path or data.SAMPLE, self.field, models.load_tokenizer(self.model), self.loss_on == "answers")

    def run(self, device: torch.device) -> int:
        if self.out:
            require_shared_folder(self.out, everyone())
        everyone().require_same("the checkpoint to go on from", {"it": self.resume})
        engine = self._make_engine()
        length = models.fitting_length(engine.module.config, self.length)
        torch.manual_seed(self.seed)
        position = None
        if self.resume:
            _, state = engine.load_checkpoint(self.resume, "")
            position = (state or {}).get("data")
            if may_be_restarted():
                launch.say(f"going on from step {engine.global_steps} of {self.resume}")
        with shared_errors():
            stream = data.Tokens(self._source(self.data), position, self.held_out)
        held_out = self._source(self.eval_data) if self.eval_data else stream.source
        if self.data:
            launch.say(data.describe(stream.source))
        with (
            reporter(self.log, engine.global_steps, self.recipe.steps) as report,
            launch.stop_requests() as should_stop,
        ):
            batch = stream.take(engine.train_batch_size(), length)
            while engine.global_steps < self.recipe.steps:
                start = time.perf_counter()
                record: dict[str, Any] = {"step": engine.global_steps + 1, "lr": engine.get_lr()[0]}
                loss = steps.train_step(engine, batch)
                position = dict(stream.position)
                batch = stream.take(engine.train_batch_size(), length)  # while the device is still at work
                record |= {"loss": loss.item(), "grad_norm": engine.get_global_grad_norm()}
                record["skipped"] = not engine.was_step_applied()
                speed = batch.ids.numel() / (time.perf_counter() - start)
                if (self.eval_data or self.held_out) and self._is_time(engine.global_steps, self.eval_every):
                    rows = data.batches(held_out, self.held_out or None, engine.train_batch_size(), length)
                    record["eval_loss"] = steps.evaluate(engine, rows)
                report(record | {"tokens_per_second": round(speed, 1), "memory_bytes": peak_memory(device)})
                signal = should_stop()
                if signal or self._is_time(engine.global_steps, self.save_every):
                    self._save(engine, position)
                if signal:
                    launch.say(f"stopped after step {engine.global_steps}")
                    return 128 + signal
        return 0

    def _make_engine(self) -> Engine:
        with shared_errors():
            config = finding.load_config(self.model)
            settings = self.recipe.for_world(everyone().size)
            options = self.recipe.options(settings)
        if settings.precision == Precision():  # weights that were saved in 16 bits are widened
            options = dataclasses.replace(options, dtype=torch.float32)
        torch.manual_seed(self.seed)
        model = api.load_with(self.model, options, models.causal_class(config), **self.recipe.loader_options(settings))
        model = self.recipe.adapt(model).train()
        engine, *_ = make_engine(model, settings, [weight for weight in model.parameters() if weight.requires_grad])
        self.recipe.require_rows(engine)
        return engine

    def _is_time(self, step: int, every: int | None) -> bool:
        return step == self.recipe.steps or (every is not None and step % every == 0)

    def _save(self, engine: Engine, position: dict[str, Any]) -> None:
        if self.out is None:
            return
        path = self.out / f"step-{engine.global_steps}"
        extra = {"global_steps": engine.global_steps, "data": position}
        options: dict[str, Any] = {"extra": extra, "keep": self.keep, "frozen": not self.recipe.lora}
        save(path, engine.module, engine.optimizer, scheduler=engine.lr_scheduler, **options)
        if self.recipe.lora:
            model: Any = engine.module
            model.save_pretrained(self.out / "adapter")
        launch.say(f"saved {path}")
