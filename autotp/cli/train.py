"""``autotp train``."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from autotp import api
from autotp.checkpoint import files, folder, runs
from autotp.checkpoint.saving import require_shared_folder, save
from autotp.core.errors import UsageError
from autotp.core.mesh import everyone, shared_errors
from autotp.core.options import Precision
from autotp.frontends.deepspeed.config import Config
from autotp.frontends.deepspeed.engine import Engine, make_engine
from autotp.huggingface import finding
from autotp.planner.costs.pricing import Costs

from . import data, launch, measuring, models, resuming, steps
from .data import Survey
from .packing import keeps_documents_apart
from .recipe import Recipe, empty_with_lora
from .reporting import Logs, reporter
from .resuming import Past

_FOR_THE_SAMPLE = 64  # tokens in a row


@dataclass
class TrainingJob:
    """Most fields are the flags of the same name. ``flags`` has all of them."""

    flags: dict[str, Any]
    recipe: Recipe
    logs: Logs
    past: Past | None
    model: str
    data: Path | None
    field: str | None
    loss_on: str
    seq_len: int | None
    seed: int
    out: Path | None
    save_every: int | None
    keep: int | None
    eval_data: Path | None
    held_out: int
    eval_every: int | None

    def validate(self) -> None:
        for path in filter(None, (self.data, self.eval_data, self.recipe.config)):
            if self.logs.file and self.logs.file.resolve() == path.resolve():
                raise UsageError(f"--log would overwrite the file {path}")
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
        self.logs.require_packages()
        models.causal_class(finding.load_config(self.model))
        if self.out:
            self._require_own_folder(self.out)

    def _require_own_folder(self, out: Path) -> None:
        with files.blaming("write to", out):
            out.mkdir(parents=True, exist_ok=True)
            run = runs.Run()
            if self.past:
                run.resume(self.past.path)
            others = [path for path in folder.checkpoints_in(out) if not run.owns(path)]
        if self.past and self.past.path.resolve().parent == out.resolve():
            others = [path for path in others if folder.read_manifest(path).run]  # earlier releases recorded none
        if others:
            raise UsageError(
                f"{out} holds checkpoints of another run, such as {others[-1].name}. "
                f"Go on with that by --resume {out}, or choose another --out"
            )

    def run(self, device: torch.device) -> int:
        mesh = everyone()
        if self.out:
            require_shared_folder(self.out, mesh)
        mesh.require_same("the checkpoint to go on from", {"it": self.past and self.past.path})
        with shared_errors():
            config = finding.load_config(self.model)
            settings = self.recipe.for_world(mesh.size)
            tokenizer = models.load_tokenizer(self.model)
            if self.past and mesh.rank == 0:
                self.past.require_same_model(self.model)
        trained, held_out, length = self._survey(config, tokenizer)
        with shared_errors():
            position = self.past.place_in(trained, self.flags) if self.past else None
            description = self._description(length)
        seconds_a_token = self._least_seconds_a_token(config, settings, length, device)
        engine = self._make_engine(config, settings)
        packs = keeps_documents_apart(engine)
        if not packs:
            launch.say("This model cannot keep the documents of a row apart, so each begins a row of its own.")
        torch.manual_seed(self.seed)
        if self.past:
            self._resume(engine, self.past, is_at_top=position is None)
        stream = data.TokenStream(trained.source, position, self.held_out, packs)
        rows, last_step = engine.train_batch_size(), self.recipe.steps
        reporting = reporter(self.logs, description["name"], description["flags"], engine.global_steps, last_step)
        with reporting as report, launch.stop_requests() as should_stop:
            batch = stream.take(rows, length)
            while engine.global_steps < last_step:
                start, tokens = time.perf_counter(), int(batch.lengths.sum())
                record: dict[str, Any] = {"step": engine.global_steps + 1, "lr": engine.get_lr()[0]}
                loss = steps.train_step(engine, batch)
                extra = {"data": stream.position | {"sha256": trained.digest}, "autotp train": description}
                batch = stream.take(rows, length)  # while the device is still at work
                record |= {"loss": loss.item(), "grad_norm": engine.get_global_grad_norm()}
                record["skipped"] = not engine.was_step_applied()
                speed = tokens / (time.perf_counter() - start)
                record |= {"tokens_per_second": round(speed, 1), "mfu": seconds_a_token and speed * seconds_a_token}
                if held_out and self._is_time(engine.global_steps, self.eval_every):
                    batches = data.batches(held_out.source, self.held_out or None, rows, length, packs)
                    record["eval_loss"] = steps.evaluate(engine, batches)
                report(record | {"memory_bytes": measuring.peak_memory(device)})
                signal = should_stop()
                if signal or self._is_time(engine.global_steps, self.save_every):
                    self._save(engine, extra)
                if signal:
                    launch.say(f"stopped after step {engine.global_steps}")
                    return 128 + signal
        return 0

    def _survey(self, config: Any, tokenizer: Any) -> tuple[Survey, Survey | None, int]:
        """The data to train on, that to evaluate on, and the length of a row."""
        source = data.Source(self.data or data.SAMPLE, self.field, tokenizer, self.loss_on == "answers")
        trained, held_out = data.require_text(source, slice(self.held_out, None), everyone()), None
        if self.eval_data:
            held_out = data.require_text(dataclasses.replace(source, path=self.eval_data), mesh=everyone())
        elif self.held_out:
            held_out = data.require_text(source, slice(self.held_out), everyone())
        surveys = list(filter(None, (trained, held_out)))
        positions = models.positions_of(config)
        from_data = max(each.default_length(positions) for each in surveys) if self.data else _FOR_THE_SAMPLE
        length = int(min(self.seq_len or from_data, positions))
        for survey in surveys:
            survey.require_enough(length)
        if self.data:
            launch.say(f"Training on {trained.describe(length)}\n{trained.example()}")
        if held_out:
            launch.say(f"Evaluating on {held_out.describe(length)}")
        return trained, held_out, length

    def _description(self, length: int) -> dict[str, Any]:
        """What checkpoints record of the run. Only rank 0's is kept."""
        earlier = self.past.run if self.past else {}
        flags = self.flags | {"seq_len": length}
        if self.recipe.schedule and self.recipe.warmup is None and not self.recipe.config:
            flags["warmup"] = self.recipe.default_warmup  # which must not move with --steps
        weights = finding.fingerprint(self.model) if self.out and launch.is_first_rank() else ""
        return {
            "name": earlier.get("name") or secrets.token_hex(8),
            "flags": resuming.recorded_flags(flags),
            "model": finding.lasting_name(self.model),
            "weights": earlier.get("weights") or weights,
        }

    def _least_seconds_a_token(self, config: Any, settings: Config, length: int, device: torch.device) -> float | None:
        """What a token would take if all devices ran at their peak. Rank 0 alone needs it, for the MFU."""
        if not launch.is_first_rank():
            return None
        with contextlib.suppress(UsageError):  # a model that cannot be traced still trains at tp=1
            model = empty_with_lora(finding.empty_model(config, models.causal_class(config)), self.recipe.lora)
            flops = Costs(model.train(), settings.precision.dtype).profile(1).at(1, length).flops
            peak, _ = measuring.peak_flops(device, settings.precision.dtype or torch.float32)
            return flops / length / peak / everyone().size
        return None

    def _make_engine(self, config: Any, settings: Config) -> Engine:
        with shared_errors():
            options = self.recipe.options(settings)
        if settings.precision == Precision():  # weights that were saved in 16 bits are widened
            options = dataclasses.replace(options, dtype=torch.float32)
        torch.manual_seed(self.seed)
        model = api.load_with(self.model, options, models.causal_class(config), **self.recipe.loader_options(settings))
        model = self.recipe.adapt(model).train()
        engine, *_ = make_engine(model, settings, [weight for weight in model.parameters() if weight.requires_grad])
        self.recipe.require_rows(engine)
        return engine

    def _resume(self, engine: Engine, past: Past, is_at_top: bool) -> None:
        """The optimizer's settings are the checkpoint's, unless flags or a config give them."""
        assert engine.optimizer is not None
        schedule, groups = engine.lr_scheduler, engine.optimizer.param_groups
        if past.has_schedule and schedule is None:
            raise UsageError(f"{past.path} was trained with a schedule for its rate. Pass its --schedule or --config")
        asked = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        engine.load_checkpoint(past.path, "", load_lr_scheduler_states=past.has_schedule)
        for group, own in zip(engine.optimizer.param_groups, asked, strict=True):
            group.update({key: own[key] for key in self.recipe.settings_of_the_optimizer() if key in own})
        if schedule is not None:
            if not past.has_schedule:
                schedule.load_state_dict({"last_batch_iteration": engine.global_steps - 1})
            for group, rate in zip(engine.optimizer.param_groups, schedule.get_last_lr(), strict=True):
                group["lr"] = rate
        where = ", at the top of the data" if is_at_top else ""
        launch.say(f"going on from step {engine.global_steps} of {past.path}{where}")
        if engine.global_steps >= self.recipe.steps:
            launch.say(f"That is all of --steps {self.recipe.steps}. To train on, pass more")

    def _is_time(self, step: int, every: int | None) -> bool:
        return step == self.recipe.steps or (every is not None and step % every == 0)

    def _save(self, engine: Engine, extra: dict[str, Any]) -> None:
        if self.out is None:
            return
        path = self.out / f"step-{engine.global_steps}"
        options: dict[str, Any] = {"keep": self.keep, "frozen": not self.recipe.lora}
        extra = extra | {"global_steps": engine.global_steps}
        save(path, engine.module, engine.optimizer, scheduler=engine.lr_scheduler, extra=extra, **options)
        if self.recipe.lora:
            model: Any = engine.module
            model.save_pretrained(self.out / "adapter")
        launch.say(f"saved {path}")
