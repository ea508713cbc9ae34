"""Check tiny versions of transformers' architectures against one process, and report each rank's share.

python benchmarks/architectures.py [--tp 2] [--awkward] [--uncompiled] [--table docs/architectures.md] [NAME ...]

Results are added to --results as they come, and a sweep goes on where the last one stopped. Named models run again.
zoo-peers.tsv holds what the peers did with the same models at tp=2.
"""

import argparse
import collections
import copy
import csv
import json
import math
import re
import sys
import warnings
from pathlib import Path

import torch
import transformers
from testbed import compare, zoo
from testbed.ranks import Ranks

import autotp

PEERS = list(csv.DictReader(Path(__file__).with_name("zoo-peers.tsv").read_text().splitlines(), delimiter="\t"))
AWKWARD = {"heads": 12, "kv_heads": 6, "vocab": 263}
HEAD = """# Architectures

Tiny random versions of transformers {version}'s models at tp=2, in float32 on CPUs. *Right* means that the loss
and every gradient are within 1e-4 of one process. The numbers are the largest share of the parameters, and of the
matrix work, on a rank. `benchmarks/architectures.py` writes this page.

| Of {count} causal language models | Right | And at most 0.6 of the parameters |
|---|---|---|
{totals}

For autotp the last column also needs at most 0.6 of the matrix work, and no weight gathered. transformers counts with
the better of its tensor and expert parallelism. The peers have no result for the models marked *excluded*.

| Model | autotp | Work | transformers 5.27.1 | With `ep_size=2` | DeepSpeed 0.20.3 | Remark |
|---|---|---|---|---|---|---|
"""


def survey(task, name, sizes, compiled):
    transformers.logging.set_verbosity_error()
    try:
        reference, batch = zoo.build(name, task, **sizes)
        compare.step(copy.deepcopy(reference), batch)  # some models keep tensors that cannot be copied
    except Exception as error:
        return {"unbuilt": f"{type(error).__name__}: {error}"[:100]}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = autotp.plan(reference, torch.distributed.get_world_size())
        try:
            result = compare.survey(reference, batch, compiled, plan=plan)
        except AssertionError:
            wide = copy.deepcopy(reference).double()
            compare.step(wide, batch)
            rounding = compare.assert_same_gradients(reference, wide, tolerance=math.inf)
            if rounding <= compare.TOLERANCE:
                raise
            result = compare.survey(wide, batch, compiled, plan=plan) | {"rounding": rounding}
    whole = collections.Counter()
    for entry in plan.values():
        whole[entry.reason] += math.prod(entry.shape) * (entry.style == "replicated")
    slow = [str(each.message)[8:140] for each in caught if each.category is autotp.SlowPathWarning]
    return result | {"slow": slow, "whole": whole.most_common(1)[0][0]}


def shortfall(result):
    if "failed" in result or "unbuilt" in result:
        return result.get("failed") or f"one process fails too: {result['unbuilt']}"
    if result["weights_gathered"]:
        return "a weight is gathered"
    if max(result["parameters"], result["work"]) > 0.6:
        return f"most of what stays whole: {result['whole']}"
    return ""


def write_table(path, results):
    rows, totals = [], collections.defaultdict(lambda: [0, 0])
    for peer in PEERS:
        result = results[peer["task"], peer["name"]]
        right, theirs = "error" in result, list(peer.values())[2:]
        ours = f"right {result['parameters']:.2f} | {result['work']:.2f}" if right else "fails | "
        name = peer["name"] + f" ({peer['task']})" * (peer["task"] != "causal-lm")
        why = re.sub(r"[|\n]", " ", shortfall(result))
        remark = (
            f"checked in float64: one process in float32 is {result['rounding']:.0e} off"
            if "rounding" in result
            else ""
        )
        rows.append(f"| {name} | {ours} | {' | '.join(theirs)} | {why or remark} |\n")
        shares = [float(x[6:10]) if x.startswith("right") else math.inf for x in theirs]
        verdicts = [(right, not why), *((x <= 1, x <= 0.6) for x in (min(shares[:2]), shares[2]))]
        for system, verdict in zip(("autotp", "transformers", "DeepSpeed"), verdicts, strict=True):
            totals[system] = [
                a + b * (peer["task"] == "causal-lm") for a, b in zip(totals[system], verdict, strict=True)
            ]
    summary = "\n".join(f"| {system} | {right} | {small} |" for system, (right, small) in totals.items())
    count = sum(peer["task"] == "causal-lm" for peer in PEERS)
    path.write_text(HEAD.format(version=transformers.__version__, count=count, totals=summary) + "".join(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--awkward", action="store_true", help="12 heads, 6 key-value heads and a vocabulary of 263")
    parser.add_argument("--uncompiled", action="store_true", help="the same rules op by op, which starts much sooner")
    parser.add_argument("--results", type=Path, default=Path("build/architectures.jsonl"))
    parser.add_argument("--table", type=Path)
    arguments = parser.parse_args()
    setting = [arguments.tp, arguments.awkward, arguments.uncompiled]
    arguments.results.parent.mkdir(exist_ok=True)
    arguments.results.touch()
    earlier = map(json.loads, arguments.results.read_text().splitlines())
    results, ranks = {tuple(each["model"]): each for each in earlier if each["setting"] == setting}, Ranks(timeout=300)
    for model in ((peer["task"], peer["name"]) for peer in PEERS):
        if model[1] not in arguments.names if arguments.names else model in results:
            continue
        if len(results) % 25 == 0:  # compiled code is never freed
            ranks.close()
        try:
            each = ranks(arguments.tp, survey, *model, AWKWARD if arguments.awkward else {}, not arguments.uncompiled)
            result = each[0] | {
                key: max(rank[key] for rank in each) for key in ("error", "parameters", "work") if key in each[0]
            }
        except AssertionError as error:
            result = {"failed": str(error).strip().splitlines()[-1][:200]}
            print(str(error)[-2500:], file=sys.stderr)
            ranks.world = 0  # a new process group
        results[model] = result | {"model": model, "setting": setting}
        with arguments.results.open("a") as file:
            print(json.dumps(results[model]), file=file)
        figures = [f"{result[key]:.2g}" for key in ("error", "parameters", "work") if key in result]
        print(model[1], *figures, shortfall(result), *result.get("slow", ()), flush=True)
    ranks.close()
    counts = collections.Counter(
        "right" if "error" in each else "failed" if "failed" in each else "unbuilt" for each in results.values()
    )
    print(dict(counts))
    if arguments.table:
        write_table(arguments.table, results)
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
