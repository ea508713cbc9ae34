"""Seconds from ``autotp.compile`` to the end of the first backward, by depth. Each depth gets fresh processes.

python benchmarks/first_step.py [--inductor]
"""

import argparse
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inductor", action="store_true")
    inductor = parser.parse_args().inductor
    ranks, figures = Ranks(), {2: {"seconds": []}, 32: {"seconds": []}}
    for _ in range(3):
        for layers in figures:
            figures[layers]["seconds"].append(max(ranks(2, first_step, layers, inductor)))
            ranks.close()
    harness.keep("first_step", figures)


if __name__ == "__main__":
    main()
