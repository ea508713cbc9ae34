"""Gradients on real weights, against one process in float32 and in float64. Errors are those of autotp.check.

python benchmarks/pretrained.py [--tp 2]
"""

import argparse
import copy
import functools
import math

import harness
import torch
import transformers
from testbed import compare
from testbed.ranks import Ranks

from autotp.checking import InFloat64

MODELS = {
    "HuggingFaceTB/SmolLM2-135M": "AutoModelForCausalLM",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
}
TEXT = ["The mill at the bend of the river had four stones, and no miller could lift one alone.", "So she divided it."]


def survey(name):
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, MODELS[name]).from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = dict(tokenizer(TEXT, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["use_cache"] = False
    parallel, exact = compare.compiled_copy(model), copy.deepcopy(model).double()
    compare.step(parallel, batch)
    work, whole = (compare.measure(functools.partial(compare.step, each, batch)) for each in (parallel, model))
    with InFloat64():
        compare.step(exact, batch)
    return {
        "autotp against float32": compare.assert_same_gradients(parallel, model, math.inf),
        "autotp against float64": compare.assert_same_gradients(parallel, exact, math.inf),
        "PyTorch against float64": compare.assert_same_gradients(model, exact, math.inf),
        "Parameters": compare.parameter_share(parallel, model),
        "Matrix work": work.multiplications / whole.multiplications,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, nargs="+", default=[2])
    ranks, figures = Ranks(timeout=900), {}
    for tp in parser.parse_args().tp:
        for name in MODELS:
            by_rank = ranks(tp, survey, name)
            figures[f"{name}, tp={tp}"] = {key: max(each[key] for each in by_rank) for key in by_rank[0]}
    ranks.close()
    harness.keep("pretrained", figures)


if __name__ == "__main__":
    main()
