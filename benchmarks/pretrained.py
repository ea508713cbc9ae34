"""The check of architectures.py on real weights.

python benchmarks/pretrained.py [--tp 2 3 4]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import compare
import torch
import transformers
from ranks import Ranks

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
    return compare.survey(model, batch | {"use_cache": False})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, nargs="+", default=[2, 3, 4])
    ranks = Ranks()
    print("| model | tp | largest error | parameters | matrix work | all-gathers |\n" + "|---" * 6 + "|")
    for tp in parser.parse_args().tp:
        for name in MODELS:
            results = ranks(tp, survey, name)
            error, parameters, work = (max(each[key] for each in results) for key in ("error", "parameters", "work"))
            gathers = results[0]["collectives"]["all_gather"]
            print(f"| {name} | {tp} | {error:.0e} | {parameters:.3f} | {work:.3f} | {gathers} |", flush=True)
    ranks.close()


if __name__ == "__main__":
    main()
