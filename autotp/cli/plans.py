"""``autotp plan``."""

from __future__ import annotations

import importlib.util
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic
import torch

from autotp.checkpoint import files
from autotp.core.errors import UsageError
from autotp.huggingface import finding
from autotp.planner.costs import advice, choosing
from autotp.planner.costs.choosing import Candidate, Workload
from autotp.planner.costs.cluster import HEADROOM, Cluster
from autotp.planner.costs.pricing import Costs
from autotp.planner.planning import plan
from autotp.planner.plans import Plan, table

from . import page
from .recipe import empty_with_lora, require_peft

_SHOWN = 10
_TIE = 0.05
_ADVISED_RANK = 16


def parse_bytes(flag: str, text: str) -> int:
    try:
        size = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text))
    except pydantic.ValidationError:
        size = 0
    if size < 10**6:
        raise UsageError(f"{flag} must be a size with its unit, such as 80GB or 24GiB, not {text!r}")
    return size


@dataclass
class PlanRequest:
    model: str
    dtype: torch.dtype | None
    lora: int | None
    job: Workload
    cluster: Cluster
    memory: str  # as it was typed

    def empty_model(self, lora: int | None) -> Any:
        return empty_with_lora(finding.empty_model(finding.load_config(self.model)), lora)


def show(request: PlanRequest, ranks_settings: bool, out: Path | None, html: Path | None) -> None:
    """Print the plan, after the settings if they are asked for. It is then the plan of the first of those."""
    if request.lora:
        require_peft()
    model = request.empty_model(request.lora)
    if ranks_settings or html:
        derived, fits = _show_settings(Costs(model, request.dtype), request, html)
    else:
        derived, fits = plan(model, request.job.fixed.get("tp", 1)), True
    print(derived if derived.tp > 1 else f"{derived.model} at tp=1: no weight is split")
    if out:
        with files.blaming("write", out):
            derived.save(out)
    if ranks_settings and not fits:
        sys.exit(1)


def _show_settings(costs: Costs, request: PlanRequest, html: Path | None) -> tuple[Plan, bool]:
    """Returns the plan of the first setting, and whether that fits."""
    job, cluster = request.job, request.cluster
    _require_possible(costs, job, cluster)
    ranked = choosing.candidates(costs, cluster, job)
    if not ranked:
        raise UsageError(
            f"no dp on {cluster.devices} devices makes --global-batch {job.global_rows} of micro-batches with "
            f"{job.rows} rows. Choose a multiple of --batch-size, or other sizes for the axes"
        )
    fitting = choosing.fitting(ranked, cluster)
    caption = f"{cluster.devices} devices of {request.memory}, {job.rows} x {job.length:,} tokens in a micro-batch"
    if job.global_rows:
        caption += f", {job.global_rows} rows in a step"
    if fitting:
        shown = _best_of_each_mesh(fitting)
        caption += ". Predicted, fastest first"
        conclusion = [*_ties(shown), *_call(shown[0], request)]
    else:
        shown = _best_of_each_mesh(sorted(ranked, key=lambda each: each.cost.memory))[:3]
        caption += f". Nothing fits in {HEADROOM:.0%} of that"
        conclusion = _advice(costs, request, shown[0])
    rows = [_row(each) for each in shown]
    print(caption, *table([tuple(rows[0]), *(tuple(row.values()) for row in rows)]), "", *conclusion, "", sep="\n")
    tp = shown[0].setting.tp
    derived = costs.for_ep(plan(costs.model, tp), shown[0].setting.ep)
    if html:
        with files.blaming("write", html):
            text = page.render(costs.under(tp), derived, request, caption, shown, rows, conclusion)
            html.write_text(text, encoding="utf-8")
    return derived, bool(fitting)


def _require_possible(costs: Costs, job: Workload, cluster: Cluster) -> None:
    tp, ep = (job.fixed.get(axis, 1) for axis in ("tp", "ep"))
    for within_dp in ("cp", "ep"):
        sizes = {axis: job.fixed[axis] for axis in ("tp", within_dp, "pp") if axis in job.fixed}
        if cluster.devices % math.prod(sizes.values()):
            asked = " x ".join(f"--{axis} {size}" for axis, size in sizes.items())
            raise UsageError(f"{asked} does not divide --devices {cluster.devices}")
    if ep > max(costs.profile(tp).experts, 1):
        raise UsageError(f"--ep {ep} is more than the model's {costs.profile(tp).experts} experts")


def _best_of_each_mesh(ranked: list[Candidate]) -> list[Candidate]:
    """Settings that differ only in a detail would fill the table."""
    best: dict[Any, Candidate] = {}
    for each in ranked:
        best.setdefault((each.setting.tp, each.setting.cp, each.setting.pp, each.setting.ep, each.setting.stage), each)
    return list(best.values())[:_SHOWN]


def _row(candidate: Candidate) -> dict[str, str]:
    """By column. Memory is in GB a rank."""
    setting, cost = candidate.setting, candidate.cost
    row = {name: str(getattr(setting, name)) for name in ("tp", "cp", "pp", "dp", "ep")}
    row["zero"] = f"{setting.stage} in {setting.group_size}s" if setting.group_size else str(setting.stage)
    row["sequence"] = "yes" if setting.sequence_parallel else "no"
    row["recompute"] = str(setting.recompute or "no")
    row["offload"] = f"{cost.offloaded / 1e9:,.1f}" if setting.offload else "no"
    row |= {kind: f"{getattr(cost, kind) / 1e9:,.1f}" for kind in advice.KINDS}
    return row | {
        "GB a rank": f"{cost.memory / 1e9:,.1f}",
        "tokens/s": f"{choosing.two_digits(candidate.tokens_a_second):,.0f}",
    }


def _ties(shown: list[Candidate]) -> list[str]:
    speeds = [each.tokens_a_second for each in shown]
    ties = max(place for place, speed in enumerate(speeds, 1) if speed >= (1 - _TIE) * speeds[0])
    return [f"# The first {ties} tie, within {_TIE:.0%}. `autotp bench` can tell them apart."] if ties > 1 else []


def _call(best: Candidate, request: PlanRequest) -> list[str]:
    setting = best.setting
    lines = [
        f"model = autotp.from_pretrained({request.model!r}, {choosing.as_arguments(setting)}, dtype={request.dtype})"
    ]
    if setting.recompute == "blocks":
        lines.append("model.gradient_checkpointing_enable()")
    if setting.pp > 1:
        lines.append(f"# {setting.micro_batches * request.job.rows} rows in a call, on each of {setting.dp} dp ranks")
    elif setting.micro_batches > 1:
        lines.append(f"# {setting.micro_batches} micro-batches in a step, on each of {setting.dp} dp ranks")
    return lines


def _advice(costs: Costs, request: PlanRequest, smallest: Candidate) -> list[str]:
    def adapted() -> Costs | None:
        if request.lora or importlib.util.find_spec("peft") is None:
            return None
        return Costs(request.empty_model(_ADVISED_RANK), request.dtype)

    kind = advice.largest_kind(smallest.cost)
    size, total = getattr(smallest.cost, kind) / 1e9, smallest.cost.memory / 1e9
    return [
        f"The smallest setting needs {total:,.1f} GB a rank, of which {size:,.1f} GB are {kind}.",
        "Any one of these would fit:",
        *(f"  {change}" for change in advice.changes(costs, request.cluster, request.job, smallest, adapted)),
    ]
