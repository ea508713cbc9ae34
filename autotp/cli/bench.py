"""``autotp bench``: how fast a model would train, from its config alone."""

from __future__ import annotations

import dataclasses
import itertools
import json
import statistics
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autotp import api
from autotp.checkpoint import files
from autotp.checkpoint.initialising import initial_values
from autotp.checkpoint.stored import Stored
from autotp.core.errors import SlowPathWarning, UsageError
from autotp.core.layout import Layout
from autotp.core.mesh import everyone, shared_errors
from autotp.frontends.deepspeed.config import Config
from autotp.frontends.deepspeed.engine import Engine, make_engine
from autotp.huggingface import finding
from autotp.huggingface.quantizing import quantize_while_reading
from autotp.planner.costs.cluster import Cluster
from autotp.planner.costs.pricing import Costs, cost_of
from autotp.planner.costs.terms import Setting
from autotp.runtime.context import require_context
from autotp.runtime.pipeline.micro_batches import GIVEN

from . import data, launch, measuring, models, steps, timeline
from .packing import keeps_documents_apart
from .recipe import Recipe

_LENGTH = 2048
_WARM_UP = 2  # steps after the first, in which the order of blocks is learnt and the allocator settles
_PROFILED = 2
_WORTH_IT = 0.98  # of the plain step's time. A smaller gain may be noise


@dataclass
class Result:
    """Times are the slowest rank's, and memory the fullest one's."""

    first_step_seconds: float
    step_seconds: float
    memory_bytes: int


@dataclass
class Bench:
    model: str
    recipe: Recipe
    length: int | None
    seed: int
    one_rank: bool = False
    compare: bool = False
    trace: Path | None = None
    log: Path | None = None
    data_file: Path | None = None
    field: str | None = None
    loss_on: str = "answers"

    def validate(self) -> None:
        if self.loss_on not in ("answers", "all"):
            raise UsageError(f"--loss-on must be answers or all, not {self.loss_on!r}")
        if self.one_rank and self.recipe.other_options["pp"] > 1:
            raise UsageError("--one-rank cannot stand for a pipeline, whose stages wait for each other. Leave --pp out")
        if self.data_file and self.data_file.resolve() in [path.resolve() for path in (self.trace, self.log) if path]:
            raise UsageError(f"--log or --trace would overwrite the file {self.data_file}")
        models.causal_class(finding.load_config(self.model))
        for path in (self.trace, self.log):
            if path and launch.is_first_rank():
                with files.blaming("write", path):
                    path.open("a").close()

    def run(self, device: torch.device) -> int:
        with shared_errors():
            config = finding.load_config(self.model)
            settings = self.recipe.for_world(everyone().size)
        if self.one_rank:  # what the missing ranks would send is arbitrary, and may not be finite
            settings.precision = dataclasses.replace(settings.precision, skip_nonfinite=False)
        engine = self._make_engine(config, settings)
        self.recipe.require_rows(engine)
        step, length, tokens = (self._on_real_rows if self.data_file else self._on_random_rows)(engine, config)
        where = api.topology(engine)
        dtype = str(settings.precision.dtype or torch.float32).removeprefix("torch.")
        dtype += f" with {self.recipe.float8} float8" if self.recipe.float8 else ""
        real = f", of which {tokens:,.0f} are real" if self.data_file else ""
        others = "".join(
            f", {name}={size}" for name, size in (("cp", where.cp), ("ep", where.ep), ("pp", where.pp)) if size > 1
        )
        launch.say(
            f"{self.model} at tp={where.tp}{others}, dp={where.dp}, stage {settings.zero.stage}, {dtype}: "
            f"{engine.train_batch_size()} x {length:,} tokens a step{real}\n"
            f"{'Rank 0 alone' if self.one_rank else 'Each rank'} on {measuring.device_name(device)}, random weights\n"
        )
        result = self._measure(step, device)
        record = vars(result) | {"tokens_per_second": tokens / result.step_seconds}
        shape = torch.Size([engine.train_micro_batch_size_per_gpu(), length])
        record |= self._from_cost_model(config, settings, engine, shape, result, device)
        record["mfu"] *= tokens / (engine.train_batch_size() * length)
        record["milliseconds"] = self._breakdown(step, result, device)
        launch.say(_report(record, is_real=bool(self.data_file)))
        if self.compare:
            record["comparison"] = self._compare(engine, step, device)
        if self.log and launch.is_first_rank():
            self.log.write_text(json.dumps(record) + "\n")
        return 0

    def _make_engine(self, config: Any, settings: Config) -> Engine:
        torch.manual_seed(self.seed)
        model = finding.empty_model(config, models.causal_class(config)).float().train()
        values = random_values(model, self.seed)
        for quantization in self.recipe.loader_options(settings).values():
            quantize_while_reading(model, values, quantization)
        api.compile_with(model, self.recipe.options(settings), values)
        model = self.recipe.adapt(model)
        return make_engine(model, settings, [weight for weight in model.parameters() if weight.requires_grad])[0]

    def _vocabulary(self, engine: Engine, config: Any) -> int:
        """Alone, a rank can embed only its own tokens."""
        return config.get_text_config().vocab_size // (api.topology(engine).tp if self.one_rank else 1)

    def _on_random_rows(self, engine: Engine, config: Any) -> tuple[measuring.Step, int, float]:
        """A step, the length of its rows, and its real tokens over all ranks."""
        length = int(min(self.length or _LENGTH, models.positions_of(config.get_text_config())))
        generator = torch.Generator().manual_seed(self.seed + api.topology(engine).dp_rank)
        shape = engine.train_micro_batch_size_per_gpu(), length
        ids = torch.randint(self._vocabulary(engine, config), shape, generator=generator).to(engine.device)

        calls = [{"input_ids": ids, "labels": ids}] * engine.gradient_accumulation_steps()
        if api.topology(engine).pp > 1 and len(calls) > 1:
            calls = [{GIVEN: calls}]  # type: ignore[dict-item]
            engine.set_gradient_accumulation_boundary(True)

        def step() -> None:
            for inputs in calls:
                engine.backward(engine(**inputs).loss)
                engine.step()

        return step, length, engine.train_batch_size() * length

    def _on_real_rows(self, engine: Engine, config: Any) -> tuple[measuring.Step, int, float]:
        """The steps go round the file's first batches, so that the timed ones take each once."""
        assert self.data_file is not None
        with shared_errors():
            tokenizer = models.load_tokenizer(self.model)
        source = data.Source(self.data_file, self.field, tokenizer, self.loss_on == "answers")
        survey, positions = data.require_text(source, mesh=everyone()), models.positions_of(config)
        length = int(min(self.length or survey.default_length(positions), positions))
        survey.require_enough(length)
        stream = data.TokenStream(source, packs=self.one_rank or keeps_documents_apart(engine))
        batches = [stream.take(engine.train_batch_size(), length) for _ in range(self.recipe.steps)]
        words = self._vocabulary(engine, config)
        turns = itertools.cycle(
            [rows._replace(ids=rows.ids % words, labels=rows.labels.where(rows.labels < words, 0)) for rows in batches]
        )
        tokens = statistics.mean(int(rows.lengths.sum()) for rows in batches)
        return lambda: steps.train_step(engine, next(turns)), length, tokens

    def _measure(self, step: measuring.Step, device: torch.device) -> Result:
        first = measuring.seconds_a_step(step, 1, device)
        measuring.seconds_a_step(step, max(_WARM_UP, self.recipe.steps if self.data_file else 0), device)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        seconds = measuring.seconds_a_step(step, self.recipe.steps, device)
        mine = [first, seconds, measuring.peak_memory(device)]
        by_rank = [json.loads(text) for text in everyone().exchange(json.dumps(mine))]
        return Result(*(max(figure) for figure in zip(*by_rank, strict=True)))

    def _from_cost_model(
        self, config: Any, settings: Config, engine: Engine, shape: torch.Size, result: Result, device: torch.device
    ) -> dict[str, Any]:
        where = api.topology(engine)
        forwards = engine.gradient_accumulation_steps()
        stage = settings.zero.stage
        costs = Costs(finding.empty_model(config, models.causal_class(config)).train(), settings.precision.dtype)
        flops = costs.profile(1).at(*shape).flops * forwards / (where.tp * where.cp * where.pp)
        peak, source = measuring.peak_flops(device, settings.precision.dtype or torch.float32)
        record = {"mfu": flops / result.step_seconds / peak, "peak_flops": peak, "peak_flops_source": source}
        if self.one_rank:
            profile = costs.profile(where.tp).at(*shape)
            setting = Setting(
                where.tp, where.dp, stage, where.cp, where.ep, settings.zero.group_size, micro_batches=forwards
            )
            cluster = Cluster(everyone().size, memory=0)
            seconds = cluster.communication_seconds(profile, setting, cost_of(profile, setting))
            record["estimated_communication_seconds"] = seconds
        return record

    def _breakdown(self, step: measuring.Step, result: Result, device: torch.device) -> dict[str, float]:
        """Profiling slows the host and not a GPU's kernels, so idle time is what they leave of an unprofiled step."""
        events = measuring.profile(step, _PROFILED, device, self.trace if launch.is_first_rank() else None)
        times = {kind: total / _PROFILED for kind, total in timeline.milliseconds_by_kind(events).items()}
        whole, busy = 1000 * result.step_seconds, sum(times.values())
        times = {kind: time * min(whole / busy, 1) for kind, time in times.items()}
        return times | {"idle": max(whole - busy, 0)}

    def _compare(self, engine: Engine, step: measuring.Step, device: torch.device) -> dict[str, Any]:
        context = require_context(engine)
        if context.mesh["tp"].size == 1:
            launch.say("\nThere is nothing to compare at tp=1.")
            return {}
        launch.say(f"\n{'Options':48}{'ms':>10}{'GiB':>8}")
        results = {}
        for choice in _CHOICES:
            # These options decide only what the compiler makes, so the weights and the optimizer can stay.
            context.options = dataclasses.replace(context.options, **dataclasses.asdict(choice))
            torch.compiler.reset()
            with warnings.catch_warnings(record=True, action="always", category=SlowPathWarning) as caught:
                result = self._measure(step, device)
            refusals = [str(warning.message) for warning in caught if "async_tp" in str(warning.message)]
            if choice.async_tp and refusals:
                launch.say(f"{choice.flags:48}{refusals[0].removeprefix('autotp: ')}")
                continue
            results[choice.flags] = result
            memory = f"{result.memory_bytes / 2**30:8.2f}" if device.type == "cuda" else ""
            launch.say(f"{choice.flags:48}{1000 * result.step_seconds:10.1f}{memory}")
        plain = _CHOICES[0].flags
        fastest = min(results, key=lambda flags: results[flags].step_seconds)
        best = fastest if results[fastest].step_seconds < _WORTH_IT * results[plain].step_seconds else plain
        launch.say(f"\nBest options: {best}")
        if self.one_rank:
            launch.say("One rank alone shows what an option costs. What it hides shows only with real ranks.")
        return {"best": best, "step_seconds": {flags: result.step_seconds for flags, result in results.items()}}


@dataclass(frozen=True)
class _Contender:
    sequence_parallel: bool
    chunks: int
    async_tp: bool = False

    @property
    def flags(self) -> str:
        overlap = "--async-tp" if self.async_tp else f"--chunks {self.chunks}"
        return f"--sequence-parallel {overlap}" if self.sequence_parallel else overlap


_CHOICES = (
    *(_Contender(sequence_parallel=False, chunks=chunks) for chunks in (1, 2, 4)),
    *(_Contender(sequence_parallel=True, chunks=chunks) for chunks in (1, 2, 4)),
    _Contender(sequence_parallel=True, chunks=1, async_tp=True),
)


@dataclass
class _Random(Stored):
    """A rank draws only its own part of a matrix, on its device."""

    seed: int = 0

    def read_into(self, local: Tensor, layout: Layout | None) -> Tensor:
        own = layout.mesh.rank if layout and layout.is_split else 0
        return local.detach().normal_(0, 0.02, generator=torch.Generator(local.device).manual_seed(self.seed + own))


def random_values(model: nn.Module, seed: int) -> dict[str, Stored]:
    """Where ``compile_with`` finds random weights for a model on the meta device."""
    values = initial_values(model, seed)
    matrices = [(name, parameter) for name, parameter in model.named_parameters() if parameter.ndim > 1]
    for number, (name, matrix) in enumerate(matrices):
        values[name] = _Random(tuple(matrix.shape), matrix.dtype, [], seed=seed + 2**16 * number)
    return values


def _report(record: dict[str, Any], is_real: bool) -> str:
    step = 1000 * record["step_seconds"]
    rows = {
        "Step": f"{step:,.1f} ms",
        "Tokens a second": f"{record['tokens_per_second']:,.0f}{' real ones' if is_real else ''} over all ranks",
        "MFU": f"{record['mfu']:.1%} of {record['peak_flops'] / 1e12:.3g} TFLOP/s, {record['peak_flops_source']}",
        "Peak memory": f"{record['memory_bytes'] / 2**30:.2f} GiB a rank",
        "First step": f"{record['first_step_seconds']:.1f} s",
    }
    lines = [f"{name:18}{value}" for name, value in rows.items()] + ["", "Where rank 0's step goes"]
    lines += [f"  {kind:24}{time:10.1f} ms{time / step:8.1%}" for kind, time in record["milliseconds"].items()]
    if seconds := record.get("estimated_communication_seconds"):
        lines.append(
            f"\nCollectives sent nothing here. The cost model estimates {1000 * seconds:,.1f} ms for them "
            "on hosts of eight H100s, of which overlap hides a part."
        )
    return "\n".join(lines)
