"""Seconds from ``autotp.compile`` to the end of the first backward, by depth. Each depth gets fresh processes.

python benchmarks/first_step.py [--inductor | --restart]
"""

import argparse
import os
import tempfile
import time

import harness
import torch
import transformers
from testbed.ranks import Ranks

import autotp


def first_step(layers, inductor):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=256, **sizes))
    ids = torch.randint(256, (2, 16))
    start = time.perf_counter()
    autotp.compile(model, 2, inductor=inductor)(input_ids=ids, labels=ids).loss.backward()
    return time.perf_counter() - start


def restart():
    ranks, seconds = Ranks(timeout=900), {}
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        for start in ("First", "Second"):
            seconds[start] = max(ranks(2, first_step, 32, True))
            ranks.close()
    return {start: {"Seconds": each, "Of the first": each / seconds["First"]} for start, each in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inductor", action="store_true")
    parser.add_argument("--restart", action="store_true", help="with Inductor, from an empty cache and then again")
    arguments = parser.parse_args()
    if arguments.restart:
        return harness.keep("restart", restart())
    inductor = arguments.inductor
    ranks, figures = Ranks(), {2: {"seconds": []}, 32: {"seconds": []}}
    for _ in range(3):
        for layers in figures:
            figures[layers]["seconds"].append(max(ranks(2, first_step, layers, inductor)))
            ranks.close()
    harness.keep("first_step", figures)


if __name__ == "__main__":
    main()
