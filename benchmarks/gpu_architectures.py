"""Check tiny versions of transformers' architectures at tp=2 in bfloat16, with padding, under each attention kernel.

tests/simulated_gpu/run python benchmarks/gpu_architectures.py [--compiled] [--minutes M] [NAME ...]

Without the prefix it needs a GPU. Results are noted in build/ as they come, and a sweep goes on where the last one
stopped. Named models run again.
"""

import argparse
import sys
import time
import warnings

import harness
import torch
import transformers
from survey_progress import Progress
from testbed import attention_kernels, zoo
from testbed.ranks import Ranks, simulated_gpu

import autotp

SEEDS = 3


def survey(task, name, kernel, seed, compiled):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", autotp.SlowPathWarning)
    try:
        model, batch = zoo.build(name, task, seed=seed)
    except Exception as error:
        return {"unbuilt": f"{type(error).__name__}: {error}"[:100]}
    return attention_kernels.survey(model, batch, kernel, compiled) | {"attention": model.config._attn_implementation}


def check(ranks, model, kernel, compiled):
    """Rounding can send a token to another expert, on one device too. So wrong numbers get other weights and tokens."""
    for seed in range(SEEDS):
        try:
            return ranks(2, survey, model["task"], model["name"], kernel, seed, compiled)[0] | {"seed": seed}
        except AssertionError as error:
            last_line = str(error).strip().splitlines()[-1][:200]
            if "on one device" not in last_line:
                print(str(error)[-2500:], file=sys.stderr)
                ranks.close()
                break
    return {"failed": last_line}


def check_all_kernels(ranks, model, compiled):
    figures = {}
    for kernel in attention_kernels.KERNELS:
        figures[kernel] = check(ranks, model, kernel, compiled)
        if figures[kernel].get("attention") == "eager":  # the choice of a kernel changes nothing
            return dict.fromkeys(attention_kernels.KERNELS, figures[kernel])
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--compiled", action="store_true", help="through the graph passes, and not op by op")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no model after this time")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU. Start this through tests/simulated_gpu/run")
    name = "gpu_architectures" + "-compiled" * arguments.compiled + "-simulated" * simulated_gpu.is_active()
    progress = Progress(name)
    ranks, deadline = Ranks(timeout=300), time.monotonic() + 60 * arguments.minutes
    for number, model in enumerate(progress.models_to_run(arguments.names)):
        if time.monotonic() > deadline:
            break
        if number % 25 == 0:  # compiled code is never freed
            ranks.close()
        ranks.close_if_worn()
        figures = check_all_kernels(ranks, model, arguments.compiled)
        progress.note(model, figures)
        print(
            model["name"], *(each.get("failed", each.get("unbuilt", "right")) for each in figures.values()), flush=True
        )
    ranks.close()
    if not arguments.names:
        harness.keep(name, progress.done, "cpu" if simulated_gpu.is_active() else "cuda")
    sys.exit(any("failed" in each for figures in progress.done.values() for each in figures.values()))


if __name__ == "__main__":
    main()
