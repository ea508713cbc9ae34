"""The ``autotp`` command."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..errors import UsageError
from . import jobs, launch, models, train

app = typer.Typer(
    help="Tensor parallelism for any PyTorch model, derived from its graph.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, typer.Argument(help="A Hugging Face model name, or a folder.", show_default=False)]
Tp = Annotated[int, typer.Option(min=1, help="How many ranks share each layer.")]
PlanFile = Annotated[Path | None, typer.Option("--plan", help="A saved plan to use in place of the derived one.")]
Inductor = Annotated[bool | None, typer.Option(help="Generate fused kernels. By default, wherever Inductor can run.")]
Rows = Annotated[int, typer.Option(min=1, help="Rows in a batch.")]
Length = Annotated[int, typer.Option(min=2, help="Tokens in a row.")]


@app.command("train")
def train_command(
    model: Model,
    tp: Tp = 1,
    data: Annotated[Path | None, typer.Option(help="A text or JSON Lines file. By default, a short sample.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps.")] = 20,
    log: Annotated[Path | None, typer.Option(help="Write a JSON line for each step to this file.")] = None,
    batch_size: Rows = 2,
    seq_len: Length = 128,
    lr: Annotated[float, typer.Option(min=0, help="AdamW's learning rate.")] = 5e-5,
    seed: Annotated[int, typer.Option(help="Seeds dropout and any new weights.")] = 0,
    exact_rng: Annotated[bool, typer.Option(help="Draw the same dropout masks at every tp.")] = True,
    plan: PlanFile = None,
    inductor: Inductor = None,
) -> None:
    """Fine-tune a causal language model."""
    options = {"tp": tp, "plan": plan, "inductor": inductor, "exact_rng": exact_rng}
    launch.run(train.Job(model, options, data, steps, log, batch_size, seq_len, lr, seed), tp)


@app.command("plan")
def plan_command(
    model: Model,
    tp: Tp = 2,
    out: Annotated[Path | None, typer.Option(help="Save the plan as JSON.")] = None,
) -> None:
    """Show how a model would be split. Only its config is read."""
    jobs.show_plan(model, tp, out)


@app.command("check")
def check_command(
    model: Model,
    tp: Tp = 2,
    batch_size: Rows = 2,
    seq_len: Length = 32,
    tolerance: Annotated[float, typer.Option(min=0, help="The largest relative error that passes.")] = 1e-4,
    plan: PlanFile = None,
    inductor: Inductor = None,
) -> None:
    """Compare the loss and every gradient with one process. Exits with 1 on a mismatch."""
    options = {"tp": tp, "plan": plan, "inductor": inductor, "tolerance": tolerance}
    launch.run(jobs.Check(model, options, batch_size, seq_len), tp)


def main() -> None:
    models.quiet_transformers()
    try:
        app()
    except UsageError as error:
        print(f"autotp: error: {error}", file=sys.stderr)
        sys.exit(2)
