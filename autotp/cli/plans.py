"""``autotp plan``."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from pathlib import Path

import pydantic
import torch

from autotp.checkpoint import files
from autotp.core.errors import UsageError
from autotp.huggingface import finding
from autotp.planner import choosing
from autotp.planner.choosing import Setting
from autotp.planner.costs import Costs
from autotp.planner.planning import plan
from autotp.planner.plans import table

from . import page

_SHOWN = 10


@dataclass
class Cluster:
    devices: int | None
    memory: str
    batch: int
    length: int
    dtype: torch.dtype | None
    capacity: int = field(init=False)  # ``memory`` in bytes

    def __post_init__(self) -> None:
        try:
            size = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(self.memory))
        except pydantic.ValidationError:
            size = 0
        if size < 10**6:
            raise UsageError(f"--memory must be a size with its unit, such as 80GB or 24GiB, not {self.memory!r}")
        self.capacity = size


def show(name: str, tp: int | None, cluster: Cluster, out: Path | None, html: Path | None) -> None:
    model = finding.empty_model(finding.load_config(name))
    if cluster.devices is None:
        tp = tp or 2
    elif tp and cluster.devices % tp:
        raise UsageError(f"--tp {tp} does not divide --devices {cluster.devices}")
    fits = True
    if cluster.devices or html:
        tp, fits = _show_settings(Costs(model, cluster.dtype), tp, cluster, html)
    derived = plan(model, tp or 2)
    print(derived)
    if out:
        with files.blaming("write", out):
            derived.save(out)
    if cluster.devices and not fits:
        sys.exit(1)


def _show_settings(costs: Costs, tp: int | None, cluster: Cluster, html: Path | None) -> tuple[int, bool]:
    """Returns the best tp that has a plan to show, and whether any setting fits."""
    devices = cluster.devices or tp or 2
    ranked = choosing.settings(costs, devices, cluster.batch, cluster.length, (0, 2, 3), (False, True), tp)
    fitting = [setting for setting in ranked if setting.cost.memory <= choosing.HEADROOM * cluster.capacity]
    caption = f"{devices} devices of {cluster.memory}, {cluster.batch} x {cluster.length:,} tokens in a micro-batch"
    if fitting:
        shown = fitting[:_SHOWN]
        caption += ". Predicted, fastest first"
    else:
        shown = sorted(ranked, key=lambda setting: setting.cost.memory)[:3]
        caption += f". Nothing fits in {choosing.HEADROOM:.0%} of that"
    best = next((setting.tp for setting in shown if setting.tp > 1), 1)
    print(caption, *_table(shown), "", sep="\n")
    if html:
        with files.blaming("write", html):
            html.write_text(page.render(costs.under(best), cluster, caption, shown), encoding="utf-8")
    return best, bool(fitting)


def _table(settings: list[Setting]) -> list[str]:
    rows: list[tuple[str, ...]] = [("tp", "dp", "zero", "checkpointing", "GB a rank", "GB sent a step", "speed")]
    for setting in settings:
        mesh = (str(setting.tp), str(setting.dp), str(setting.stage))
        sizes = (f"{setting.cost.memory / 1e9:,.1f}", f"{setting.cost.traffic / 1e9:,.1f}")
        speed = f"{settings[0].seconds / setting.seconds:.2f}"
        rows.append((*mesh, "yes" if setting.checkpointing else "no", *sizes, speed))
    return table(rows)
