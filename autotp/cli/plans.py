"""``autotp plan``."""

from __future__ import annotations

import sys
from dataclasses import dataclass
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

    @property
    def capacity(self) -> int:
        try:
            size = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(self.memory))
        except pydantic.ValidationError:
            size = 0
        if size < 10**6:
            raise UsageError(f"--memory must be a size with its unit, such as 80GB or 24GiB, not {self.memory!r}")
        return size


def show(name: str, tp: int | None, cluster: Cluster, out: Path | None, html: Path | None) -> None:
    capacity, model = cluster.capacity, finding.empty_model(finding.load_config(name))
    devices = cluster.devices or tp or 2
    if devices % (tp or 1):
        raise UsageError(f"--tp {tp} does not divide --devices {devices}")
    tp = tp or (None if cluster.devices else devices)
    if cluster.devices or html:
        costs = Costs(model, cluster.dtype)
        ranked = choosing.settings(costs, devices, cluster.batch, cluster.length, (0, 2, 3), (False, True), tp)
        fitting = [each for each in ranked if each.cost.memory <= choosing.HEADROOM * capacity][:_SHOWN]
        smallest = sorted(ranked, key=lambda each: each.cost.memory)[:3]
        tp = next((each.tp for each in fitting or smallest if each.tp > 1), 1)  # the best that has a plan to show
        caption = f"{devices} devices of {cluster.memory}, {cluster.batch} x {cluster.length:,} tokens in a micro-batch"
        caption += ". Predicted, fastest first" if fitting else f". Nothing fits in {choosing.HEADROOM:.0%} of that"
        print(caption, *_table(fitting or smallest), "", sep="\n")
        if html:
            with files.blaming("write", html):
                html.write_text(page.render(costs.under(tp), cluster, caption, fitting or smallest), encoding="utf-8")
    derived = plan(model, tp or 2)
    print(derived)
    if out:
        with files.blaming("write", out):
            derived.save(out)
    if cluster.devices and not fitting:
        sys.exit(1)


def _table(settings: list[Setting]) -> list[str]:
    rows = [("tp", "dp", "zero", "checkpointing", "GB a rank", "GB sent a step", "speed")]
    for each in settings:
        sizes = (f"{size / 1e9:,.1f}" for size in (each.cost.memory, each.cost.traffic))
        speed = f"{settings[0].seconds / each.seconds:.2f}"
        rows.append((str(each.tp), str(each.dp), str(each.stage), "yes" if each.checkpointing else "no", *sizes, speed))  # type: ignore[arg-type]
    return table(rows)
