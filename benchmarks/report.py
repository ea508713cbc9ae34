"""Write the figures of the README and the manual from the raw results.

python benchmarks/report.py

A page marks the place of each with `<!-- results: NAME -->` and `<!-- end -->`. NAME is a file in results/, or
`headline`. The pictures need matplotlib.
"""

import re
import statistics
import textwrap
from pathlib import Path

import tables
from results import Results

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *(ROOT / "docs" / f"{name}.md" for name in ("benchmarks", "architectures", "combinations", "simulated-gpu")),
]
TENSOR_PARALLEL = "tensor_parallel-vocabulary-32000-bfloat16-cpu"


def headline():
    counts = tables.outcomes(Results.read("architectures-cpu"))
    ours, transformers, deepspeed = counts.values()
    total = ours.total() - ours["small"]
    tp, zero, adam = map(Results.read, [TENSOR_PARALLEL, "zero-cpu", "optimizers-cpu"])
    host_tp, host_zero = map(Results.read, ["host-tp-cpu", "host-zero-cpu"])
    peer = tp.fastest(*tables.TP_PEERS)
    memory = tp.figures["autotp"]["activation_mb"] / tp.figures[peer]["activation_mb"]
    host = host_tp.speedup("split by hand", "autotp"), host_zero.speedup("FSDP2, dp=64", "autotp, dp=64")
    stage_3 = [zero.speedup("autotp, stage 3", zero.fastest(name)) for name in ("DeepSpeed ZeRO-3", "FSDP2")]
    update = [adam.speedup("autotp, bfloat16", f"{name}, bfloat16") for name in ("torch, fused", "DeepSpeedCPUAdam")]
    long, sparse = map(Results.read, ["axes-cp-cpu", "axes-ep-cpu"])
    axes = [
        each.speedup("autotp", each.fastest(peer)) for each, peer in ((long, "DeepSpeed"), (sparse, "transformers"))
    ]
    real = Results.read("real_data-steps-cpu").figures
    means = {name: statistics.mean(figures["ms"]) for name, figures in real.items()}
    gains = [means[f"{kind}: DTensor, compiled"] / means[f"{kind}: autotp"] for kind in ("sft", "dpo", "grpo")]
    claims = [
        f"At tp=2 and without Inductor, tiny versions of {ours['right']} of {total} causal language models get the "
        f"right loss and gradients. transformers' plans get {transformers['right']} right and DeepSpeed's "
        f"{deepspeed['right']}. The two mostly refuse the rest, and are silently wrong on {transformers['wrong']} and "
        f"{deepspeed['wrong']}.",
        f"Forward and backward of a small Llama at tp=2 are {tp.speedup('autotp', peer):.2f}x as fast as with the "
        f"fastest peer ({peer}), in {memory:.2f} of its activation memory.",
        f"On padded batches for SFT, DPO and GRPO they are {min(gains):.1f}x to {max(gains):.1f}x as fast as with the "
        "compiled DTensor plan.",
        f"Context parallelism is {axes[0]:.2f}x as fast as DeepSpeed's Ulysses with compiled blocks, and expert "
        f"parallelism {axes[1]:.2f}x as fast as transformers'.",
        f"The host's time for a step is {host[0]:.2f}x a hand-split model's at tp=8, and {host[1]:.2f}x FSDP2's at "
        "stage 3 on 64 ranks.",
        f"A ZeRO-3 step is {stage_3[0]:.2f}x as fast as DeepSpeed's and {stage_3[1]:.2f}x as fast as FSDP2's.",
        f"A bfloat16 AdamW step with clipping is {update[0]:.2f}x as fast as torch's fused one and {update[1]:.2f}x "
        "as fast as DeepSpeed's.",
    ]
    return "\n".join(textwrap.fill(claim, 120, initial_indent="- ", subsequent_indent="  ") for claim in claims)


def filled(page):
    """The page's text, with today's results between its marks."""

    def fill(match):
        name = match[1]
        if name == "headline":
            text = headline()
        else:
            results = Results.read(name)
            text = f"{tables.table_for(name)(results)}\n\n<sub>`{results.command}`. {results.machine}.</sub>"
        return f"<!-- results: {name} -->\n{text}\n<!-- end -->"

    return re.sub(r"<!-- results: (\S+) -->.*?<!-- end -->", fill, page.read_text(), flags=re.DOTALL)


def draw_headline(pyplot):
    counts = tables.outcomes(Results.read("architectures-cpu"))
    tp, adam = Results.read(TENSOR_PARALLEL), Results.read("optimizers-cpu")
    panels = {
        "Causal LMs trained right at tp=2 (the peers refuse most of the rest)": {
            system: outcomes["right"] for system, outcomes in counts.items()
        },
        "Forward and backward at tp=2 on CPUs, ms": {
            name: round(tp.milliseconds(name)) for name in tp.figures if "alone" not in name
        },
        "bfloat16 AdamW step with clipping on CPUs, ms": {
            name.removesuffix(", bfloat16"): round(adam.milliseconds(name))
            for name in adam.figures
            if name.endswith("bfloat16")
        },
    }
    heights = [len(values) for values in panels.values()]
    _, axes = pyplot.subplots(len(panels), figsize=(6.4, 3.8), layout="constrained", height_ratios=heights)
    for axis, (title, values) in zip(axes, panels.items(), strict=True):
        colors = ["tab:blue" if name.startswith("autotp") else "silver" for name in values]
        axis.bar_label(axis.barh(list(values), list(values.values()), color=colors), padding=3)
        axis.set(xticks=[], frame_on=False)
        axis.set_title(title, loc="left", fontweight="bold", fontsize=9)
        axis.tick_params(length=0)
        axis.invert_yaxis()
    pyplot.savefig(ROOT / "docs" / "headline.svg", metadata={"Date": None})


def draw_zenflow(pyplot):
    _, axis = pyplot.subplots(figsize=(6.4, 3.2), layout="constrained")
    for name, figures in Results.read("zenflow-cpu").figures.items():
        steps = range(10, len(figures["losses"]) + 1)
        axis.plot(steps, [statistics.mean(figures["losses"][step - 10 : step]) for step in steps], label=name)
    axis.set(xlabel="step", ylabel="loss, mean of 10 steps")
    axis.legend()
    pyplot.savefig(ROOT / "docs" / "zenflow.svg", metadata={"Date": None})


def main():
    for page in PAGES:
        page.write_text(filled(page))
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    draw_headline(pyplot)
    draw_zenflow(pyplot)


if __name__ == "__main__":
    main()
