"""Check tiny versions of transformers' causal language models under compact_tokens, and count their arithmetic.

python benchmarks/compact_architectures.py [--part 0/2] [NAME ...]

Each model takes one batch that is padded on both sides and one that is padded on the right, both with shared prompts.
Results are noted in build/ as they come. Several parts can run at once, and a run without --part joins them.
"""

import argparse
import copy
import json
import sys
import warnings
from pathlib import Path

import harness
import torch
import transformers
from survey_progress import Progress
from testbed import compare, real_batches, zoo
from testbed.ranks import Ranks

NAME = "compact_architectures"
BOTH_SIDES = [(13, [17, 6, 11]), (9, [4, 14, 8]), (12, [9, 15, 5])]
ON_THE_RIGHT = [(8, [22, 6, 15]), (12, [4, 17, 9]), (10, [12, 7, 16])]


def survey(name):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    batches = {
        "both sides": real_batches.batch_from(BOTH_SIDES, 256, pads_prompts=True),
        "right": real_batches.batch_from(ON_THE_RIGHT, 256),
    }
    try:
        reference, _ = zoo.build(name)
        needed = {kind: real_batches.needed_multiplications(copy.deepcopy(reference), x) for kind, x in batches.items()}
    except Exception as error:
        return {"unbuilt": f"{type(error).__name__}: {error}"[:100]}
    plain = copy.deepcopy(reference)
    compare.step(plain, batches["both sides"])
    if any(each.grad is not None and each.grad.isnan().any() for each in plain.parameters()):
        batches["both sides"]["input_ids"].clamp_(min=1)  # it takes the root of the padding's embedding, which is zero
    model = compare.compiled_copy(reference, compact_tokens=True)
    wide, figures = copy.deepcopy(reference).double(), {"error": 0.0}
    for kind, batch in batches.items():
        try:
            error = compare.assert_same_step(model, reference, batch)
        except AssertionError:  # it may be no further from float64 than one process is
            compare.step(wide, batch)
            rounding = compare.assert_same_gradients(reference, wide, tolerance=torch.inf)
            error = compare.assert_same_gradients(model, wide, tolerance=max(3 * rounding, compare.TOLERANCE))
        figures |= {
            "error": max(error, figures["error"]),
            kind: real_batches.multiplications(model, batch) / needed[kind],
        }
    torch.compiler.reset()
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--part", default="0/1")
    arguments = parser.parse_args()
    part, parts = map(int, arguments.part.split("/"))
    progress, ranks = Progress(NAME if parts == 1 else f"{NAME}-{part}"), Ranks(timeout=300)
    for path in Path("build").glob(f"{NAME}-*.json") if parts == 1 else ():
        progress.done = json.loads(path.read_text()) | progress.done
    causal = set(zoo.names()[part::parts])
    models = [each for each in progress.models_to_run(arguments.names) if each["task"] == "causal-lm"]
    for model in (each for each in models if each["name"] in causal):
        ranks.close_if_worn()
        try:
            (figures,) = ranks(1, survey, model["name"])
        except AssertionError as error:
            print(str(error)[-2500:], file=sys.stderr)
            ranks.close()
            figures = {"failed": str(error).strip().splitlines()[-1][:200]}
        progress.note(model, figures)
        print(
            model["name"], *(f"{key} {x:.3g}" if isinstance(x, float) else x for key, x in figures.items()), flush=True
        )
    ranks.close()
    if not arguments.names and parts == 1:
        harness.keep(NAME, progress.done)
    sys.exit(any("failed" in figures for figures in progress.done.values()))


if __name__ == "__main__":
    main()
