"""Train combinations of models, options and scripts on real ranks, each against one plain process.

python benchmarks/combinations.py [--ranks 4] [--count 300] [--inductor] [--seed 0] [--minutes 10] [--shrink]
python benchmarks/combinations.py --case "{'tp': 2, 'cp': 2, 'heads': '2 and 1'}" [--shrink]

Outcomes are noted in build/ as they come, and a sweep goes on where the last one stopped. Failures run again.
"""

import argparse
import ast
import collections
import itertools
import json
import math
import os
import sys
import time
from pathlib import Path

import harness
from testbed.combinations.choices import PLAINEST, unusual
from testbed.combinations.covering import Space, not_met_by
from testbed.combinations.shrinking import shrink
from testbed.combinations.training import FAILURES, outcome_of
from testbed.ranks import Ranks

from autotp.core.mesh import local_device


def check(case, ranks, shrinks):
    result = outcome_of(case, ranks)
    print(f"{result['outcome'].upper()} {unusual(case)}\n    {result['why']} [{result.get('seconds')} s]", flush=True)
    if shrinks and result["outcome"] in FAILURES:
        least = shrink(case, lambda plainer: outcome_of(plainer, ranks)["outcome"] == result["outcome"])
        print(f"    least case, for tests/api/test_combinations.py: {unusual(least)}", flush=True)
    return result


def outcomes_in(path):
    lines = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {line["case"]: line["outcome"] for line in lines}


def sweep(arguments, ranks):
    space = Space(arguments.ranks, inductor=arguments.inductor, **{"pp": arguments.pp} if arguments.pp else {})
    cases = list(itertools.islice(space.combinations(arguments.seed), arguments.count))
    cases.sort(key=lambda case: case["entry"] == "compile")  # the others take a tenth of the time
    name = f"combinations-{arguments.ranks}{'-inductor' * arguments.inductor}{'-pp' * bool(arguments.pp)}"
    progress = Path("build", f"{name}-{local_device().type}.jsonl")
    progress.parent.mkdir(exist_ok=True)
    part, parts = map(int, arguments.part.split("/"))
    done, deadline = outcomes_in(progress), time.monotonic() + 60 * arguments.minutes
    for number, case in enumerate(case for case in cases[part::parts] if done.get(str(case)) != "right"):
        if time.monotonic() > deadline:
            break
        if number % 25 == 0:  # compiled code is never freed
            ranks.close()
        ranks.close_if_worn()
        result = check(case, ranks, arguments.shrink)
        with progress.open("a") as file:
            print(json.dumps({"case": str(case)} | result), file=file)

    done = outcomes_in(progress)
    counts = collections.Counter(done.get(str(case), "not run") for case in cases)
    meetings = list(space.meetings())
    unmet = not_met_by([case for case in cases if done.get(str(case)) == "right"], meetings)
    harness.keep(name, {"all": {**counts, "meetings": len(meetings), "unmet": len(unmet)}}, local_device())
    return any(outcome in counts for outcome in FAILURES)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4, choices=[2, 4, 8])
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--inductor", action="store_true")
    parser.add_argument("--pp", type=int, help="only combinations with this pp")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", default="0/1", help="K/N: every Nth combination, so that N commands share a sweep")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no combination after that long")
    parser.add_argument("--case", type=ast.literal_eval, action="append", help="run only this one, as it was printed")
    parser.add_argument("--shrink", action="store_true", help="find the least case of each failure")
    arguments = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # on a CPU, loops without vector types compile sooner
    ranks = Ranks(timeout=1800)
    if arguments.case:
        results = [check(PLAINEST | case, ranks, arguments.shrink) for case in arguments.case]
        has_failed = any(result["outcome"] in FAILURES for result in results)
    else:
        has_failed = sweep(arguments, ranks)
    ranks.close()
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
