"""Rank the ways to train a model on a cluster."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from autotp.core.errors import UsageError
from autotp.core.options import MICRO_BATCHES_A_RANK, Offload, Options
from autotp.planner.tracing import checkpointed_modules

from .cluster import Cluster
from .pricing import Costs, cost_of
from .profile import Profile
from .terms import Cost, Setting

_LARGEST_TP = _LARGEST_PP = 32
_FEWEST_TOKENS = 256  # of a row on one cp rank. With fewer, its kernels would be slower than the cost model thinks
_LENGTH = 2048  # of the one row that tp="auto" assumes


@dataclass(frozen=True)
class Workload:
    """What is to be trained. ``fixed`` holds the fields of ``Setting`` that are not to be searched."""

    rows: int  # in a micro-batch of one dp rank
    length: int
    global_rows: int | None = None  # in a step. ``None``: one micro-batch on each dp rank, or a pipeline's default
    fixed: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Candidate:
    setting: Setting
    cost: Cost
    tokens_a_second: float

    @property
    def rank(self) -> tuple[float, int, float, float]:
        """The prediction is good for two digits. Among equals, the setting with fewer axes comes first."""
        axes = sum(size > 1 for size in (self.setting.tp, self.setting.cp, self.setting.ep, self.setting.pp))
        return -two_digits(self.tokens_a_second), axes, -float(f"{self.tokens_a_second:.6g}"), self.cost.memory


def two_digits(number: float) -> float:
    return float(f"{number:.2g}")


def candidates(costs: Costs, cluster: Cluster, job: Workload) -> list[Candidate]:
    """Every way to use the devices: the fastest first."""
    tps = [tp for tp in _divisors(cluster.devices) if tp <= _LARGEST_TP]
    can_checkpoint = any(getattr(module, "supports_gradient_checkpointing", False) for module in costs.model.modules())
    found = []
    for tp in _fixed_or(job, "tp", tps):
        profile = costs.profile(tp).at(job.rows, job.length)
        blocks = sum(block.count for block in profile.blocks)
        pps = [pp for pp in _divisors(cluster.devices // tp) if pp == 1 or pp <= min(blocks // 2, _LARGEST_PP)]
        settings = (_settings(profile, pp, cluster, job, can_checkpoint) for pp in _fixed_or(job, "pp", pps))
        for setting in itertools.chain.from_iterable(settings):
            rows_at_once = job.rows * setting.dp
            by_default = rows_at_once * (MICRO_BATCHES_A_RANK * setting.pp if setting.pp > 1 else 1)
            micro_batches, left_over = divmod(job.global_rows or by_default, rows_at_once)
            if micro_batches and not left_over:
                setting = dataclasses.replace(setting, micro_batches=micro_batches)
                cost = cost_of(profile, setting)
                seconds = cluster.step_seconds(profile, setting, cost, job.rows * job.length)
                tokens = micro_batches * rows_at_once * job.length
                found.append(Candidate(setting, cost, tokens / max(seconds, 1e-12)))
    return sorted(found, key=lambda each: each.rank)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _fixed_or(job: Workload, name: str, searched: Sequence[Any]) -> Sequence[Any]:
    return [job.fixed[name]] if name in job.fixed else searched


def _settings(profile: Profile, pp: int, cluster: Cluster, job: Workload, can_checkpoint: bool) -> Iterator[Setting]:
    tp = profile.tp
    ranks, left_over = divmod(cluster.devices, tp * pp)
    on_a_host = cluster.devices_a_host // tp
    if left_over:
        return
    options = functools.partial(_fixed_or, job)
    for cp, ep, stage, sequence_parallel, recompute, offload in itertools.product(
        options("cp", [cp for cp in _divisors(ranks) if cp == 1 or job.length >= cp * _FEWEST_TOKENS]),
        options("ep", [ep for ep in _divisors(ranks) if ep <= max(profile.experts, 1)]),
        options("stage", _stages(ranks, pp)),
        options("sequence_parallel", (False, True) if tp > 1 else (False,)),
        options("recompute", (None, 0.5, "all", "blocks") if can_checkpoint else (None, 0.5, "all")),
        options("offload", (False, True)),
    ):
        can_group = stage and 1 < on_a_host < ranks and ranks % on_a_host == 0
        for group_size in options("group_size", (None, on_a_host) if can_group else (None,)):
            size = min(group_size or ranks, ranks)
            if not (ranks % cp or ranks % ep or ranks % size or (size % ep and ep % size)):
                setting = Setting(tp, ranks // cp, stage, cp, ep, group_size, sequence_parallel, recompute, offload)
                for parameters in options("offloads_parameters", (False, True) if offload and stage == 3 else (False,)):
                    if parameters or stage == 0 or ranks > 1 or "stage" in job.fixed:
                        yield dataclasses.replace(setting, offloads_parameters=parameters, pp=pp)


def _stages(ranks: int, pp: int) -> tuple[int, ...]:
    """Stage 1 costs what stage 2 does, and in a pipeline's step so does stage 3."""
    if pp > 1:
        return (0, 1) if ranks > 1 else (0,)
    return (0, 2, 3) if ranks > 1 else (0, 3)


def fitting(ranked: Sequence[Candidate], cluster: Cluster) -> list[Candidate]:
    """Those that fit. Offload is a last resort, since its speed depends most on what the cost model does not know."""
    found = [each for each in ranked if cluster.fits(each.cost)]
    return [each for each in found if not each.setting.offload] or found


def choose_options(model: nn.Module, options: Options, ranks: int, memory: int) -> Options:
    """For ``tp="auto"``: the fastest tp that fits ``memory`` bytes a rank with the other options as they are.

    If none does, the options that were left at their defaults are searched too.
    """
    config = getattr(model, "config", None)
    length = min(getattr(config, "max_position_embeddings", None) or _LENGTH, _LENGTH)
    lengths = [x.shape[1] for x in _example_tensors(options.example_inputs) if x.ndim > 1]
    checkpoints = bool(checkpointed_modules(model))
    zero = options.zero_settings
    given = {
        "cp": options.cp,
        "ep": options.ep,
        "stage": zero.stage,
        "group_size": zero.group_size,
        "sequence_parallel": options.sequence_parallel,
        "recompute": "blocks" if checkpoints else options.recompute,
        "offload": options.offload is not None,
        "offloads_parameters": bool(options.offload_settings and options.offload_settings.parameters),
    }
    defaults = vars(Setting(stage=0))
    asked_for = {name: value for name, value in given.items() if value != defaults[name]}
    costs = Costs(model, options.precision.dtype, options.example_inputs)
    cluster = Cluster(ranks, memory)
    ranked: list[Candidate] = []
    for fixed in (given, asked_for):
        ranked = candidates(costs, cluster, Workload(1, max(lengths, default=length), fixed=fixed | {"pp": options.pp}))
        ranked = [each for each in ranked if checkpoints or each.setting.recompute != "blocks"]
        if best := next((each.setting for each in fitting(ranked, cluster)), None):
            if fixed is asked_for:
                warnings.warn(f'autotp: to make the model fit, tp="auto" took {as_arguments(best)}', stacklevel=2)
            return with_setting(options, best)
    if not ranked:
        raise UsageError(f'tp="auto" found no tp that goes with cp={options.cp} and ep={options.ep} on {ranks} ranks')
    raise UsageError(
        f'tp="auto" found no tp that fits: a rank needs at least {min(each.cost.memory for each in ranked) / 1e9:,.1f} '
        f"GB and has {memory / 1e9:,.1f}. `autotp plan --devices {ranks}` says what would"
    )


def _example_tensors(inputs: Any) -> list[torch.Tensor]:
    values = inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else [inputs]
    return [value for value in values if isinstance(value, torch.Tensor)]


def with_setting(options: Options, setting: Setting) -> Options:
    offload = options.offload_settings or (Offload() if setting.offload else None)
    if offload and setting.offloads_parameters and not offload.parameters:
        offload = dataclasses.replace(offload, parameters="cpu")
    return dataclasses.replace(
        options,
        tp=setting.tp,
        cp=setting.cp,
        ep=setting.ep,
        zero=dataclasses.replace(options.zero_settings, stage=setting.stage, group_size=setting.group_size),
        sequence_parallel=setting.sequence_parallel,
        recompute=options.recompute if setting.recompute == "blocks" else setting.recompute,
        offload=offload,
    )


def as_arguments(setting: Setting) -> str:
    """The setting as ``compile`` takes it. A model's own checkpointing is turned on by a call of its own."""
    arguments = [f"tp={setting.tp}"]
    arguments += [f"{name}={size}" for name, size in (("cp", setting.cp), ("ep", setting.ep)) if size > 1]
    if setting.pp > 1:
        arguments += [f"pp={setting.pp}", f"micro_batches={setting.micro_batches}"]
    if setting.group_size:
        arguments.append(f"zero=autotp.Zero({setting.stage}, group_size={setting.group_size})")
    elif setting.stage:
        arguments.append(f"zero={setting.stage}")
    if setting.sequence_parallel:
        arguments.append("sequence_parallel=True")
    if setting.recompute not in (None, "blocks"):
        arguments.append('recompute="all"' if setting.recompute == "all" else f"recompute={setting.recompute}")
    if setting.offload:
        arguments.append('offload=autotp.Offload(parameters="cpu")' if setting.offloads_parameters else 'offload="cpu"')
    return ", ".join(arguments)


def device_memory() -> int:
    """The bytes that a rank has: its GPU's, or its share of the host's."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties().total_memory
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return host_memory // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
