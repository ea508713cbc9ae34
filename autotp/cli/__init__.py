"""The ``autotp`` command. Its commands and flags are all declared here.

It may import every other layer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from autotp.core.errors import NonFiniteError, UsageError
from autotp.core.options import OPTION_NAMES, Options, Precision, Zero
from autotp.frontends.programs.request import Request
from autotp.planner.costs.choosing import Workload
from autotp.planner.costs.cluster import Cluster

from . import bench, check, checkpoints, launch, models, plans, resuming, running, train
from .recipe import Recipe
from .reporting import Logs

app = typer.Typer(
    help="Tensor parallelism for any PyTorch model, derived from its graph.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, typer.Argument(help="A Hugging Face model name, or a folder.", show_default=False)]
Checkpoint = Annotated[Path, typer.Argument(help="A checkpoint of autotp or DeepSpeed.", show_default=False)]
PlanFile = Annotated[Path | None, typer.Option("--plan", help="A saved plan to use in place of the derived one.")]
Inductor = Annotated[bool | None, typer.Option(help="Generate fused kernels. By default, wherever Inductor can run.")]
Length = Annotated[int, typer.Option(min=2, help="Tokens in a row.")]
Dp = Annotated[int | None, typer.Option(min=1, help="How many tp groups see different data. By default, 1, or --ep.")]
Stage = Annotated[int | None, typer.Option(min=0, max=3, help="The ZeRO stage. By default, 0.")]
Dtype = Annotated[str | None, typer.Option(help="The compute type: fp32 (the default), bf16 or fp16.")]
Float8 = Annotated[
    str | None, typer.Option(help="Run large products in float8, and the rest in bf16: tensorwise or rowwise.")
]
Tp = Annotated[int | None, typer.Option(min=1, help="How many ranks share each layer. By default, 1.")]
Cp = Annotated[int, typer.Option(min=1, help="How many tp groups share each sequence.")]
Ep = Annotated[int, typer.Option(min=1, help="How many ranks divide the experts between them.")]
Pp = Annotated[int, typer.Option(min=1, help="Over how many ranks the layers are divided, as stages of a pipeline.")]
MicroBatches = Annotated[int | None, typer.Option(min=1, help="With --pp, into how many parts to cut a batch.")]
PpSchedule = Annotated[str | None, typer.Option(help="The pipeline's schedule: 1f1b, interleaved or zero-bubble.")]
OffloadTo = Annotated[str | None, typer.Option(help="Keep masters and optimizer state in: cpu or nvme.")]
ParametersTo = Annotated[str | None, typer.Option(help="At stage 3, keep weights in: cpu or nvme.")]
NvmePath = Annotated[Path | None, typer.Option(help="A folder for the files of nvme offload.")]
ConfigFile = Annotated[Path | None, typer.Option(help="A DeepSpeed config. Flags fill what it leaves open.")]
Rate = Annotated[float | None, typer.Option(min=0, help="The learning rate. By default, 5e-5.")]
Seed = Annotated[int, typer.Option(help="Seeds dropout and any new weights.")]
ExactRng = Annotated[bool, typer.Option(help="Draw the same dropout masks at every tp.")]
SequenceParallel = Annotated[bool, typer.Option(help="Between split products, keep only a slice of the tokens.")]
Chunks = Annotated[int | None, typer.Option(min=1, help="Cut products into parts that hide their collectives.")]
AsyncTp = Annotated[bool | None, typer.Option(help="With --sequence-parallel, use torch's async tensor parallelism.")]
Accumulate = Annotated[int | None, typer.Option(min=1, help="Micro-batches in a step. By default, 1.")]
Schedule = Annotated[str | None, typer.Option(help="The rate after its warm-up: constant, linear or cosine.")]
Warmup = Annotated[int | None, typer.Option(min=0, help="Steps of warm-up. With --schedule, by default a tenth.")]
Checkpointing = Annotated[bool, typer.Option(help="Compute each block again in backward, to save memory.")]
Recompute = Annotated[str | None, typer.Option(help="Recompute activations in backward: all, or the share to keep.")]
CompactTokens = Annotated[
    bool | None, typer.Option(help="Skip padding and repeated prompts. By default, where autotp knows the loss.")
]
DataField = Annotated[str | None, typer.Option(help="The field to train on, or QUESTION,ANSWER.")]
LossOn = Annotated[str, typer.Option(help="What counts in the loss of chats and pairs: answers or all.")]
GroupSize = Annotated[int | None, typer.Option(min=1, help="Shard over this many dp ranks. By default, over all.")]
Lora = Annotated[int | None, typer.Option(min=1, help="Train LoRA of this rank on all linear layers.")]
FourBit = Annotated[bool, typer.Option("--4bit", help="With --lora, keep the frozen weights in NF4, as in QLoRA.")]
Unused = Annotated[str | None, typer.Option(hidden=True)]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}


def _dtype(name: str | None, float8: str | None = None) -> torch.dtype | None:
    if name is None:
        return torch.bfloat16 if float8 else None
    if name.lower() not in _DTYPES:
        raise UsageError(f"--dtype must be fp32, bf16 or fp16, not {name!r}")
    return _DTYPES[name.lower()]


def _share(recompute: str | None) -> Any:
    with contextlib.suppress(TypeError, ValueError):  # ``Options`` says what is wrong with any other text
        return float(recompute)  # type: ignore[arg-type]
    return recompute


def _recipe(flags: dict[str, Any], default_rows: int) -> Recipe:
    """From a command's arguments by name. One that is named as a field of ``Options`` needs no other mention."""
    own = {field.name: flags[field.name] for field in dataclasses.fields(Recipe) if field.name in flags}
    own["dtype"] = _dtype(flags["dtype"], flags["float8"])
    others = {name: flags[name] for name in OPTION_NAMES if name in flags and name not in own}
    others |= {"recompute": _share(flags["recompute"]), "schedule": flags["pp_schedule"]}
    return Recipe(**own, default_rows=default_rows, other_options=others)


@app.command("train")
def train_command(
    context: typer.Context,
    model: Model,
    tp: Tp = None,
    dp: Dp = None,
    zero: Stage = None,
    dtype: Dtype = None,
    float8: Float8 = None,
    offload: OffloadTo = None,
    offload_parameters: ParametersTo = None,
    nvme_path: NvmePath = None,
    config: ConfigFile = None,
    data: Annotated[Path | None, typer.Option(help="Text, JSON, CSV or Parquet. By default, a short sample.")] = None,
    field: DataField = None,
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps.")] = 20,
    log: Annotated[Path | None, typer.Option(help="Write a JSON line for each step to this file.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Rows in a step, over all ranks. By default, 4.")
    ] = None,
    seq_len: Annotated[
        int | None, typer.Option(min=2, help="Tokens in a row. By default, what the data needs and the model allows.")
    ] = None,
    lr: Rate = None,
    seed: Seed = 0,
    exact_rng: ExactRng = True,
    sequence_parallel: SequenceParallel = False,
    chunks: Chunks = None,
    async_tp: AsyncTp = None,
    plan: PlanFile = None,
    inductor: Inductor = None,
    out: Annotated[Path | None, typer.Option(help="Save checkpoints in this folder, as step-N.")] = None,
    save_every: Annotated[
        int | None, typer.Option(min=1, help="Steps between saves. By default, only at the end.")
    ] = None,
    keep: Annotated[int | None, typer.Option(min=1, help="How many checkpoints to keep. By default, all.")] = None,
    resume: Annotated[Path | None, typer.Option(help="A checkpoint, or a folder of them, to go on from.")] = None,
    accumulate: Accumulate = None,
    schedule: Schedule = None,
    warmup: Warmup = None,
    gradient_checkpointing: Checkpointing = False,
    recompute: Recompute = None,
    compact_tokens: CompactTokens = None,
    group_size: GroupSize = None,
    cp: Cp = 1,
    ep: Ep = 1,
    pp: Pp = 1,
    micro_batches: MicroBatches = None,
    pp_schedule: PpSchedule = None,
    lora: Lora = None,
    four_bit: FourBit = False,
    loss_on: LossOn = "answers",
    eval_data: Annotated[Path | None, typer.Option(help="A file to evaluate on.")] = None,
    held_out: Annotated[int, typer.Option(min=0, help="Evaluate on this many first documents of --data.")] = 0,
    eval_every: Annotated[
        int | None, typer.Option(min=1, help="Steps between evaluations. By default, only at the end.")
    ] = None,
    tensorboard: Annotated[Path | None, typer.Option(help="Log each step to this folder, for TensorBoard.")] = None,
    wandb: Annotated[str | None, typer.Option(help="Log each step to this project on Weights & Biases.")] = None,
) -> None:
    """Fine-tune a causal language model."""
    flags = dict(locals())
    checkpoint = resuming.checkpoint_to_resume(resume, out)
    past = resuming.Past.of(checkpoint) if checkpoint else None
    if past:
        sources: dict[str, Any] = {name: context.get_parameter_source(name) for name in context.params}
        flags = past.completed(flags, given=[name for name, source in sources.items() if source.name != "DEFAULT"])
    del flags["context"]
    recipe = _recipe(flags, default_rows=4)
    own = {field.name: flags[field.name] for field in dataclasses.fields(train.TrainingJob) if field.name in flags}
    job = train.TrainingJob(flags, recipe, Logs(log, tensorboard, wandb), past, **own)
    launch.run(job, recipe.ranks_a_batch(dp or 1), dp, recipe.default_dp())


@app.command("run", context_settings={"allow_interspersed_args": False})
def run_command(
    program: Annotated[list[str], typer.Argument(help="A script, and its arguments.", show_default=False)],
    module: Annotated[bool, typer.Option("-m", "--module", help="The script is a module, as for python -m.")] = False,
    tp: Annotated[str | None, typer.Option(help="How many ranks share each layer, or auto. By default, 1.")] = None,
    dp: Annotated[
        int | None, typer.Option(min=1, help="How many tp groups to start. By default, all that fit.")
    ] = None,
    cp: Cp = 1,
    ep: Ep = 1,
    pp: Pp = 1,
    micro_batches: MicroBatches = None,
    pp_schedule: PpSchedule = None,
    zero: Stage = None,
    group_size: GroupSize = None,
    dtype: Annotated[str | None, typer.Option(help="The compute type. By default, the program's own.")] = None,
    float8: Float8 = None,
    offload: OffloadTo = None,
    offload_parameters: ParametersTo = None,
    nvme_path: NvmePath = None,
    plan: PlanFile = None,
    example_inputs: Annotated[Path | None, typer.Option(help="A forward's arguments, from torch.save.")] = None,
    inductor: Inductor = None,
    exact_rng: ExactRng = True,
    sequence_parallel: SequenceParallel = False,
    chunks: Chunks = None,
    async_tp: AsyncTp = None,
    lazy_logits: Annotated[bool, typer.Option(help="Take a script's own loss without making the logits.")] = False,
    recompute: Recompute = None,
    compact_tokens: CompactTokens = None,
) -> None:
    """Run a training script as it is. Its Trainer, Accelerator or Lightning trainer becomes autotp's."""
    flags = {name: value for name, value in locals().items() if name not in ("program", "module", "dp")}
    flags |= {name: os.path.abspath(value) for name, value in flags.items() if isinstance(value, Path)}
    flags["tp"] = int(tp) if tp and tp.isdecimal() else tp
    flags["dtype"] = (dtype or float8) and str(_dtype(dtype, float8)).removeprefix("torch.")
    flags |= {"recompute": _share(recompute), "schedule": flags.pop("pp_schedule")}
    unchanged = vars(Options()) | {"tp": None, "zero": None}
    given = {name: value for name, value in flags.items() if value != unchanged.get(name)}
    running.run(Request(program, module, given), dp)


@app.command("bench")
def bench_command(
    model: Model,
    tp: Tp = None,
    dp: Dp = None,
    one_rank: Annotated[bool, typer.Option("--one-rank", help="Let one device stand for the first rank.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Also time the options that depend on hardware.")] = False,
    trace: Annotated[Path | None, typer.Option(help="Write a profile of two steps, for Perfetto.")] = None,
    zero: Stage = None,
    dtype: Dtype = None,
    float8: Float8 = None,
    offload: OffloadTo = None,
    offload_parameters: ParametersTo = None,
    nvme_path: NvmePath = None,
    config: ConfigFile = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time.")] = 10,
    log: Annotated[Path | None, typer.Option(help="Write the figures to this file, as JSON.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Rows in a step, over all ranks. By default, one for each tp group.")
    ] = None,
    seq_len: Annotated[
        int | None, typer.Option(min=2, help="Tokens in a row. By default, 2,048, or what --data needs.")
    ] = None,
    lr: Rate = None,
    seed: Seed = 0,
    exact_rng: ExactRng = True,
    sequence_parallel: SequenceParallel = False,
    chunks: Chunks = None,
    async_tp: AsyncTp = None,
    plan: PlanFile = None,
    inductor: Inductor = None,
    accumulate: Accumulate = None,
    schedule: Schedule = None,
    warmup: Warmup = None,
    gradient_checkpointing: Checkpointing = False,
    recompute: Recompute = None,
    compact_tokens: CompactTokens = None,
    group_size: GroupSize = None,
    cp: Cp = 1,
    ep: Ep = 1,
    pp: Pp = 1,
    micro_batches: MicroBatches = None,
    pp_schedule: PpSchedule = None,
    lora: Lora = None,
    four_bit: FourBit = False,
    data: Annotated[Path | None, typer.Option(help="Time batches of this file, as train makes them.")] = None,
    loss_on: LossOn = "answers",
    eval_data: Unused = None,
    held_out: Unused = None,
    eval_every: Unused = None,
    field: DataField = None,
    out: Unused = None,
    save_every: Unused = None,
    keep: Unused = None,
    resume: Unused = None,
    tensorboard: Unused = None,
    wandb: Unused = None,
) -> None:
    """Measure how fast a model trains, and where a step goes. Its weights are not read.

    It takes the options of train. Those for evaluation and checkpoints have no effect.
    """
    recipe = _recipe(locals(), default_rows=1)
    job = bench.Bench(model, recipe, seq_len, seed, one_rank, compare, trace, log, data, field, loss_on)
    ranks_a_batch = recipe.ranks_a_batch(dp or 1)
    if one_rank:
        launch.run_one_rank(job, ranks_a_batch * (dp or recipe.default_dp()))
    else:
        launch.run(job, ranks_a_batch, dp, recipe.default_dp())


@app.command("plan")
def plan_command(
    model: Model,
    tp: Annotated[
        int | None, typer.Option(min=1, help="Ranks that share a layer: 2, or the best for --devices.")
    ] = None,
    devices: Annotated[int | None, typer.Option(min=1, help="Rank the settings that fit this many devices.")] = None,
    memory: Annotated[str, typer.Option(help="The memory of each device.")] = "80GB",
    seq: Annotated[int, typer.Option("--seq", "--seq-len", min=1, help="Tokens in a row.")] = 2048,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows in a micro-batch of a tp group.")] = 1,
    dtype: Annotated[str, typer.Option(help="The compute type: fp32, bf16 or fp16.")] = "bf16",
    out: Annotated[Path | None, typer.Option(help="Save the plan as JSON.")] = None,
    html: Annotated[Path | None, typer.Option(help="Draw a block and the memory on a web page.")] = None,
    cp: Annotated[int | None, typer.Option(min=1, help="Try only this cp.")] = None,
    ep: Annotated[int | None, typer.Option(min=1, help="Try only this ep.")] = None,
    pp: Annotated[int | None, typer.Option(min=1, help="Try only this pp.")] = None,
    global_batch: Annotated[
        int | None, typer.Option(min=1, help="Rows in a step. By default, one micro-batch on each dp rank, or 4 x pp.")
    ] = None,
    lora: Lora = None,
    devices_a_host: Annotated[int, typer.Option(min=1, help="Devices that share fast links.")] = 8,
    link: Annotated[str, typer.Option(help="What a device sends in a second within its host.")] = "200GB",
    network: Annotated[str, typer.Option(help="What a device sends in a second to other hosts.")] = "40GB",
    tflops: Annotated[float, typer.Option(min=0.001, help="The TFLOP/s that a device reaches.")] = 500,
) -> None:
    """Show how a model would be split, and what would fit. Only its config is read."""
    if devices is None:
        tp = tp or 2
    fixed = {name: size for name, size in (("tp", tp), ("cp", cp), ("ep", ep), ("pp", pp)) if size}
    texts = {"--memory": memory, "--link": link, "--network": network}
    capacity, within, between = (plans.parse_bytes(flag, text) for flag, text in texts.items())
    count = devices or (tp or 1) * (pp or 1) * math.lcm(cp or 1, ep or 1)
    cluster = Cluster(count, capacity, devices_a_host, tflops * 1e12, within, between)
    request = plans.PlanRequest(
        model, _dtype(dtype), lora, Workload(batch_size, seq, global_batch, fixed), cluster, memory
    )
    plans.show(request, devices is not None, out, html)


@app.command("check")
def check_command(
    model: Model,
    tp: Annotated[int | None, typer.Option(min=1, help="Ranks that share a layer: 2, or with another axis, 1.")] = None,
    dp: Dp = None,
    zero: Stage = None,
    dtype: Dtype = None,
    float8: Float8 = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows for each dp rank.")] = 2,
    seq_len: Length = 32,
    tolerance: Annotated[float | None, typer.Option(min=0, help="The largest relative error that passes.")] = None,
    plan: PlanFile = None,
    inductor: Inductor = None,
    cp: Cp = 1,
    ep: Ep = 1,
    pp: Pp = 1,
    micro_batches: MicroBatches = None,
    pp_schedule: PpSchedule = None,
    group_size: GroupSize = None,
    recompute: Recompute = None,
) -> None:
    """Compare the loss and every gradient with one process. Exits with 1 on a mismatch."""
    if tp is None:
        tp = 1 if dp or max(cp, ep, pp) > 1 else 2
    options = {"cp": cp, "ep": ep, "zero": Zero(zero or 0, group_size=group_size), "recompute": _share(recompute)}
    precision = Precision(_dtype(dtype, float8), float8=float8)
    options |= {"dtype": precision, "plan": plan, "inductor": inductor, "tolerance": tolerance}
    options |= {"pp": pp, "micro_batches": micro_batches, "schedule": pp_schedule}
    launch.run(check.Check(model, tp, options, batch_size, seq_len), tp * cp * pp, dp, ep // math.gcd(ep, cp))


@app.command("export")
def export_command(
    checkpoint: Checkpoint,
    out: Annotated[Path, typer.Argument(help="The folder to write.", show_default=False)],
    model: Annotated[
        str | None, typer.Option(help="Take the config, the tokenizer and an adapter's base from this model.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="fp32, bf16 or fp16. By default, as saved.")] = None,
) -> None:
    """Write a checkpoint's weights as an ordinary transformers folder."""
    checkpoints.export(checkpoint, out, model, _dtype(dtype))


@app.command("inspect")
def inspect_command(checkpoint: Checkpoint) -> None:
    """List a checkpoint's tensors, and verify all of them."""
    checkpoints.inspect(checkpoint)


def main() -> None:
    models.quiet_transformers()
    try:
        app()
    except (UsageError, NonFiniteError) as error:
        print(f"autotp: error: {error}", file=sys.stderr)
        sys.exit(2)
