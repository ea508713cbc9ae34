"""Markdown tables of the raw results. Each function is named after the script whose results it takes."""

import collections
import csv
import re
import statistics
from pathlib import Path

from results import Results

TP_PEERS = ("transformers", "DeepSpeed", "DTensor")
OPTIMIZER_STEPS = {"step": "Step", "clipped": "Norm, clip and step", "bfloat16": "The same, bfloat16 to bfloat16"}
SURVEY = list(csv.DictReader(Path(__file__).with_name("zoo-peers.tsv").read_text().splitlines(), delimiter="\t"))
SMALL_SHARE = 0.6


def table_for(name):
    """The function for a results file, such as ``host-tp-cpu``."""
    return globals()[name.partition("-")[0]]


def markdown(heads, rows):
    lines = [heads, *rows]
    text = [f"| {' | '.join(map(str, cells))} |" for cells in lines]
    return "\n".join([text[0], "|---" * len(heads) + "|", *text[1:]])


def _time(results, contender):
    low, median, high = statistics.quantiles(results.figures[contender]["ms"], n=4)
    return f"{median:,.0f} ({low:,.0f} to {high:,.0f})"


def tensor_parallel(results):
    peer = results.fastest(*TP_PEERS)
    heads = ["", "ms (quartiles)", "Against the fastest peer"]
    has_memory = "activation_mb" in results.figures[peer]
    rows = []
    for name, figures in results.figures.items():
        rows.append([name, _time(results, name), f"{results.speedup(name, peer):.2f}x"])
        if has_memory:
            rows[-1].append(figures.get("activation_mb", ""))
    return markdown([*heads, "Peak activations, MB"] if has_memory else heads, rows)


def axes(results):
    peer = results.fastest("DeepSpeed", "transformers")
    rows = [[name, _time(results, name), f"{results.speedup(name, peer):.2f}x"] for name in results.figures]
    return markdown(["", "ms (quartiles)", "Against the fastest peer"], rows)


def real_data(results):
    """Rows differ in length, so each figure is the mean over the same batches."""
    means = {name: statistics.mean(figures["ms"]) for name, figures in results.figures.items()}
    kinds, names = (list(dict.fromkeys(each)) for each in zip(*(name.split(": ") for name in means), strict=True))
    rows = [[f"{name}, ms", *(f"{means[f'{kind}: {name}']:,.0f}" for kind in kinds)] for name in names]
    gains = [("autotp", name) for name in names[1:] if not name.startswith("one process")]
    gains += [("one process, by hand", "one process")] * ("one process" in names)
    for fast, slow in gains:
        ratios = (means[f"{kind}: {slow}"] / means[f"{kind}: {fast}"] for kind in kinds)
        rows.append([f"**{fast} against {slow}**", *(f"{ratio:.2f}x" for ratio in ratios)])
    return markdown(["", *map(str.upper, kinds)], rows)


def compact_architectures(results):
    right = [figures for figures in results.figures.values() if "error" in figures]
    near = sum(max(figures["both sides"], figures["right"]) <= 1.25 for figures in right)
    unbuilt = sum("unbuilt" in figures for figures in results.figures.values())
    heads = ["Causal language models", "Right", "Within 1.25x the needed arithmetic", "Fail without autotp"]
    return markdown(heads, [[len(results.figures), len(right), near, unbuilt]])


def lone_save(results):
    together = results.fastest("All ranks")
    rows = [[name, _time(results, name), f"{results.speedup(together, name):.2f}x"] for name in results.figures]
    return markdown(["", "ms (quartiles)", "Of the faster save by all ranks"], rows)


def start_up(results):
    columns = {"Seconds": ".1f", "Seconds at 10 times": ".1f", "Growth": ".1f", "MB": ".0f", "MB at 10 times": ".0f"}
    return _plain(results, "", columns)


def scale(results):
    return _plain(results, "Ranks", {"Host connections": ".1f", "Files opened to load": "d", "KB read": ",.0f"})


def kills(results):
    return _plain(results, "Storage", dict.fromkeys(["Kills", "Saves", "Lost", "Left after the next"], "d"))


def stripes(results):
    return _plain(results, "Setting", {"Peak MB a rank": ".0f", "Of cp=1": ".2f"})


def zero(results):
    peers = results.fastest("DeepSpeed ZeRO-3"), results.fastest("FSDP2")
    rows = []
    for name, figures in results.figures.items():
        ratios = [f"{results.speedup(name, peer):.2f}x" for peer in peers]
        rows.append([name, _time(results, name), *ratios, figures.get("peak_mib", "")])
    return markdown(["", "ms (quartiles)", "Against ZeRO-3", "Against the faster FSDP2", "Peak MiB a rank"], rows)


def host(results):
    *_, peer = results.figures
    rows = []
    for name, figures in results.figures.items():
        share = f"{results.speedup(peer, name):.2f}x"
        rows.append([name, _time(results, name), share, f"{figures['torch calls']:,}", figures["collectives"]])
    return markdown(["", "ms (quartiles)", "Of the peer's time", "torch calls", "Collectives"], rows)


def optimizers(results):
    rows = {}
    for key in results.figures:
        name, _, step = key.rpartition(", ")
        cell = f"{results.milliseconds(key):.1f}"
        if name != "autotp":
            cell += f" ({results.speedup(f'autotp, {step}', key):.2f}x)"
        rows.setdefault(name, dict.fromkeys(OPTIMIZER_STEPS, ""))[step] = cell
    return markdown(["", *OPTIMIZER_STEPS.values()], [[name, *cells.values()] for name, cells in rows.items()])


def one_rank(results):
    rows = []
    for name, figures in results.figures.items():
        step, kernels = results.milliseconds(name), figures["kernel_ms"]
        times = [f"{step:.1f}", f"{figures['unbroken_ms']:.1f}", f"{sum(kernels.values()) / step:.1%}"]
        rows.append([name, *times, f"{figures['peak_bytes'] / 1e9:.1f}", *(f"{ms:.1f}" for ms in kernels.values())])
    kinds = next(iter(results.figures.values()))["kernel_ms"]
    return markdown(["", "ms", "Without a wait", "Busy", "GB", *kinds], rows)


def _plain(results, first_head, formats):
    """A column for each figure, with its format."""
    rows = []
    for name, figures in results.figures.items():
        cells = [format(figures[head], spec) if head in figures else "" for head, spec in formats.items()]
        rows.append([name, *cells])
    return markdown([first_head, *formats], rows)


def restart(results):
    return _plain(results, "Start", {"Seconds": ".1f", "Of the first": ".2f"})


def first_step(results):
    rows = [[layers, f"{statistics.median(figures['seconds']):.1f}"] for layers, figures in results.figures.items()]
    return markdown(["Layers", "Seconds"], rows)


def cost_model(results):
    formats = {"MB predicted": ".0f", "MB measured": ".0f", "Ratio": ".2f"}
    return _plain(results, "Setting", formats | {"MB sent, predicted": ".1f", "MB sent, counted": ".1f"})


def simulated(results):
    formats = {"Setting": "s", "GB a rank": ".0f", "Seconds to choose": ".1f", "To compile and step": ".1f"}
    return _plain(results, "Shape of", formats | {"Graphs": "d"})


def published(results):
    formats = {"Chosen": "s", "Its speed": ",.0f", "Published": "s", "Published speed": ",d"}
    return _plain(results, "", formats | {"Predicted for those axes, if they fit": ",.0f"})


def pretrained(results):
    errors = dict.fromkeys(["autotp against float32", "autotp against float64", "PyTorch against float64"], ".1e")
    return _plain(results, "Model", errors | {"Parameters": ".3f", "Matrix work": ".3f"})


def zenflow(results):
    times = dict.fromkeys(["ms a step", "In the optimizer", "Waiting for the CPU"], ".0f")
    return _plain(results, "", {"Loss, last 20 steps": ".3f", "Held out": ".3f"} | times)


def checkpoints(results):
    return _plain(results, "", {"Seconds": ".2f", "Own state, MB": ",.0f", "Peak above it, MB": ".0f"})


def post_training(results):
    return _plain(results, "", {"Shard, MB": ",.0f", "Peak, MB": ",.0f"})


def contract(results):
    return _plain(results, "", {"Difference": ".0e"})


def curve(results):
    formats = {"Largest difference of a loss": ".0e", "ms for forward and backward": ".0f", "ms for the checks": ".2f"}
    return _plain(results, "", formats)


def soak(results):
    return _plain(results, "Step", {"Resident MB": ".1f", "Open files": "d", "Compilations": "d"})


def hosts(results):
    return _plain(results, "", {"Seconds until the other host ends": ".1f", "Error of the resumed run": ".0e"})


def shortfall(figures):
    """Why autotp's result for an architecture is not all that it should be, or nothing."""
    if "failed" in figures:
        return figures["failed"]
    if "unbuilt" in figures:
        return f"one process fails too: {figures['unbuilt']}"
    if figures["weights_gathered"]:
        return "a weight is gathered"
    if max(figures["parameters"], figures["work"]) > SMALL_SHARE:
        return f"most of what stays whole: {figures['whole']}"
    return ""


def label_of(model):
    return model["name"] if model["task"] == "causal-lm" else f"{model['name']} ({model['task']})"


def _outcome(*cells):
    """A peer's outcome, from its best setting, and whether a rank then held a small share."""
    shares = [float(cell.split()[1]) for cell in cells if cell.startswith("right")]
    if shares:
        return "right", min(shares) <= SMALL_SHARE
    return cells[0].split()[0], False


def outcomes(results):
    """For each system, how many causal language models ended in each way."""
    counts = collections.defaultdict(collections.Counter)
    for model in SURVEY:
        if model["task"] != "causal-lm":
            continue
        figures = results.figures[label_of(model)]
        _, _, tensor_parallel, expert_parallel, deepspeed = model.values()
        found = {
            "autotp": ("right" if "error" in figures else "error", not shortfall(figures)),
            "transformers": _outcome(tensor_parallel, expert_parallel),
            "DeepSpeed": _outcome(deepspeed),
        }
        for system, (outcome, is_small) in found.items():
            counts[system].update([outcome, "small"] if is_small else [outcome])
    return counts


def architectures(results):
    heads = {"right": "Right", "refused": "Refused", "error": "Raised an error", "wrong": "Silently wrong"}
    heads |= {"excluded": "Not tried", "small": f"Right, with at most {SMALL_SHARE} of the parameters a rank"}
    totals = [[system, *(counts[key] for key in heads)] for system, counts in outcomes(results).items()]
    rows, other_axes = [], [Results.read(f"{axis}-cpu") for axis in ("cp", "ep")]
    for model in SURVEY:
        figures = results.figures[label_of(model)]
        remark = re.sub(r"[|\n]", " ", shortfall(figures))
        if not remark and "rounding" in figures:
            remark = f"checked in float64: one process in float32 is {figures['rounding']:.0e} off"
        ours = [f"right {figures['parameters']:.2f}", f"{figures['work']:.2f}"] if "error" in figures else ["fails", ""]
        ours += [axis_cell(sweep.figures[label_of(model)]) for sweep in other_axes]
        rows.append([label_of(model), *ours, *list(model.values())[2:], remark])
    columns = ["Model", "autotp", "Work", "cp=2", "ep=2", *list(SURVEY[0])[2:], "Remark"]
    return markdown(["Causal language models", *heads.values()], totals) + "\n\n" + markdown(columns, rows)


def axis_cell(figures):
    """How a model did along other axes, with the share of the activations, experts or parameters that a rank held."""
    if "error" not in figures:
        return "fails" if "failed" in figures else ""
    gathers = ", gathered" if figures.get("weights_gathered") else ""
    share = next(figures[key] for key in ("activations", "experts", "blocks", "parameters") if key in figures)
    return f"right {share:.2f}{gathers}"


def cp(results):
    shares = [figures["activations"] for figures in _of_causal_models(results) if "error" in figures]
    counts = [len(_of_causal_models(results)), len(shares), sum(share <= SMALL_SHARE for share in shares)]
    return markdown(
        ["Causal language models", "Right at cp=2", f"With at most {SMALL_SHARE} of the activations"], [counts]
    )


def tp_cp(results):
    runs = _of_causal_models(results)
    counts = [len(runs), *(sum(key in figures for figures in runs) for key in ("error", "unbuilt"))]
    heads = ["Causal language models", "Right at tp=2 and cp=2", "Fail with one key head without autotp"]
    return markdown(heads, [counts])


def ep(results):
    mixtures = [figures for figures in results.figures.values() if axis_cell(figures)]
    right = [figures for figures in mixtures if "error" in figures]
    divided = sum(figures["experts"] <= 0.55 and not figures["weights_gathered"] for figures in right)
    heads = ["Mixtures of experts", "Right at ep=2", "With at most 0.55 of the experts, and none gathered"]
    return markdown(heads, [[len(mixtures), len(right), divided]])


def pp(results):
    shares = [figures["blocks"] for figures in results.figures.values() if "error" in figures]
    counts = [len(results.figures), len(shares), sum(share <= 0.6 for share in shares)]
    return markdown(["Models", "Right at pp=2", "With at most 0.6 of the blocks' weights on a rank"], [counts])


def pipeline_steps(results):
    rows = []
    for name in dict.fromkeys(key.partition(", ")[2] for key in results.figures):
        ours, peer = f"autotp, {name}", f"by hand, {name}"
        best = results.fastest(*(key for key in results.figures if key.startswith("by hand")))
        ratios = (f"{results.speedup(ours, each):.2f}x" for each in (peer, best))
        rows.append([name, _time(results, ours), _time(results, peer), *ratios])
    return markdown(["", "autotp, ms", "By hand, ms", "Against the same schedule", "Against the fastest by hand"], rows)


def pipeline_host(results):
    ours, peer = (figures["µs a block"] for figures in results.figures.values())
    return markdown(
        ["autotp, µs a block", "By hand", "Ratio"], [[f"{ours:,.0f}", f"{peer:,.0f}", f"{ours / peer:.2f}x"]]
    )


def pipeline_idle(results):
    return _plain(results, "At pp=4 with 16 micro-batches", {"Idle, simulated": ".1%"})


def _of_causal_models(results):
    return [results.figures[label_of(model)] for model in SURVEY if model["task"] == "causal-lm"]


def combinations(results):
    counts = collections.Counter(results.figures["all"])
    outcomes = ["right", "wrong", "crashed", "hung", "refused", "unbuilt", "not run"]
    met = f"{counts['meetings'] - counts['unmet']:,} of {counts['meetings']:,}"
    return markdown(
        [*map(str.capitalize, outcomes), "Pairs and triples met"], [[*(counts[key] for key in outcomes), met]]
    )


def awkward(results):
    right = sum("error" in figures for figures in results.figures.values())
    return markdown(["Architectures", "Right"], [[len(results.figures), right]])


def gpu_architectures(results):
    heads = ["Kernel", "Tried", "Right", "Of those, through the kernel", "Right on a later seed", "Fail without autotp"]
    rows = []
    for kernel in next(iter(results.figures.values())):
        runs = [figures[kernel] for figures in results.figures.values()]
        right = [run for run in runs if "error" in run]
        counts = sum(run["is_fused"] for run in right), sum(run["seed"] > 0 for run in right)
        rows.append([kernel, f"{len(runs)} of {len(SURVEY)}", len(right), *counts, sum("unbuilt" in x for x in runs)])
    return markdown(heads, rows)


def stream_waits(results):
    rows = []
    for name, figures in results.figures.items():
        place, code = name.split(" ", 1)
        rows.append([place, f"`{code}`", figures["test"] or "**none**", figures["by"]])
    return markdown(["Place in the package", "What was removed", "The case that failed", "With"], rows)
