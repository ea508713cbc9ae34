"""Check tiny versions of transformers' architectures against one process, and report each rank's share.

python benchmarks/architectures.py [--tp 2 | --axis cp|ep|pp|tp_cp] [--awkward] [--uncompiled] [NAME ...]

Results are noted in build/ as they come, and a sweep goes on where the last one stopped. Named models run again.
zoo-peers.tsv holds what the peers did with the same models at tp=2.
"""

import argparse
import collections
import copy
import functools
import math
import re
import sys
import warnings

import harness
import tables
import torch
import transformers
from survey_progress import Progress
from testbed import axes, compare, pipelines, zoo
from testbed.ranks import Ranks

import autotp

AWKWARD = {"heads": 12, "kv_heads": 6, "vocab": 263}
SURVEYS = {"cp": axes.survey_stripes, "ep": axes.survey_experts, "tp_cp": axes.survey_both_axes, "pp": pipelines.survey}


def survey(task, name, sizes, compiled, axis):
    transformers.logging.set_verbosity_error()
    try:
        reference, batch = zoo.build(name, task, **sizes)
        compare.step(copy.deepcopy(reference), batch)  # some models keep tensors that cannot be copied
    except Exception as error:
        return {"unbuilt": f"{type(error).__name__}: {error}"[:100]}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = autotp.plan(reference, 1 if axis else torch.distributed.get_world_size())
        run = functools.partial(SURVEYS.get(axis) or functools.partial(compare.survey, plan=plan), compiled=compiled)
        try:
            result = run(reference, batch)
        except AssertionError:
            wide = copy.deepcopy(reference).double()
            compare.step(wide, batch)
            rounding = compare.assert_same_gradients(reference, wide, tolerance=math.inf)
            if rounding <= compare.TOLERANCE:
                raise
            result = run(wide, batch) | {"rounding": rounding}
    whole = collections.Counter()
    for entry in plan.values():
        whole[entry.reason] += math.prod(entry.shape) if entry.style == "replicated" else 0
    messages = [str(each.message) for each in caught if each.category is autotp.SlowPathWarning]
    slow = [re.sub(r"(?<!\S)/\S*/", "", message)[8:140] for message in messages]  # without this machine's folders
    return result | {"slow": slow, "whole": whole.most_common(1)[0][0]}


def check(ranks, model, arguments):
    """Each figure is the worst rank's."""
    sizes, world = AWKWARD if arguments.awkward else {}, arguments.tp
    if arguments.axis == "tp_cp":
        sizes, world = sizes | {"kv_heads": 1}, 4
    try:
        how = sizes, not arguments.uncompiled, arguments.axis
        by_rank = ranks(world, survey, model["task"], model["name"], *how)
    except AssertionError as error:
        print(str(error)[-2500:], file=sys.stderr)
        ranks.close()
        return {"failed": str(error).strip().splitlines()[-1][:200]}
    worst = [key for key in ("error", "parameters", "work", "activations", "experts", "blocks") if key in by_rank[0]]
    return by_rank[0] | {key: max(figures[key] for figures in by_rank) for key in worst}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--axis", choices=SURVEYS, help="in place of tp, two ranks along each of these")
    parser.add_argument("--awkward", action="store_true", help="12 heads, 6 key-value heads and a vocabulary of 263")
    parser.add_argument("--uncompiled", action="store_true", help="the same rules op by op, which starts much sooner")
    arguments = parser.parse_args()
    name = "awkward" if arguments.awkward else "architectures"
    name = arguments.axis or name
    name += "" if arguments.tp == 2 else f"-tp{arguments.tp}"
    name += "-uncompiled" if arguments.uncompiled else ""
    progress = Progress(name)
    ranks = Ranks(timeout=300)
    for number, model in enumerate(progress.models_to_run(arguments.names)):
        if number % 25 == 0:  # compiled code is never freed
            ranks.close()
        figures = check(ranks, model, arguments)
        progress.note(model, figures)
        outcome = tables.axis_cell(figures) if arguments.axis else tables.shortfall(figures) or "right"
        outcome = outcome or figures.get("unbuilt", "")
        print(model["name"], outcome, *figures.get("slow", ()), flush=True)
    ranks.close()
    if not arguments.names:
        harness.keep(name, progress.done)
    sys.exit(any("failed" in figures for figures in progress.done.values()))


if __name__ == "__main__":
    main()
