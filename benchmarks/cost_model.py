"""Predicted beside measured memory and traffic, and planning and compiling for clusters that are only simulated.

python benchmarks/cost_model.py [--simulated]

A step is two micro-batches and an AdamW update. Memory is the peak of resident tensors, on Linux.
"""

import argparse
import os
import time
from unittest import mock

import harness
import torch
import torch.distributed as dist
import transformers
from testbed import compare
from testbed.ranks import Ranks
from torch.testing._internal.distributed.fake_pg import FakeStore

import autotp

# tp, dp, stage, rows, length, vocabulary, checkpointing
SETTINGS = [
    (2, 1, 0, 2, 256, 32000, False),
    (2, 1, 0, 4, 1024, 512, False),
    (2, 1, 0, 4, 1024, 512, True),
    (1, 2, 2, 2, 256, 8192, False),
    (1, 2, 3, 2, 256, 512, False),
    (2, 2, 3, 2, 512, 8192, False),
]
LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8}
SHAPES = {
    "Llama-3 70B": transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_attention_heads=64, num_hidden_layers=80, **LLAMA
    ),
    "Llama-3 405B": transformers.LlamaConfig(
        hidden_size=16384, intermediate_size=53248, num_attention_heads=128, num_hidden_layers=126, **LLAMA
    ),
    "DeepSeek-V3": transformers.DeepseekV3Config(),
}


def measure(arguments, tp, dp, stage, rows, length, vocabulary, checkpointing):
    arguments.vocab, before = vocabulary, harness.live_tensor_bytes()
    model = harness.llama(arguments, torch.float32)
    predicted = autotp.cost(model, tp, dtype=torch.bfloat16, checkpointing=checkpointing).at(rows, length, dp, stage)
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = autotp.AdamW(autotp.compile(model, tp, zero=stage, dtype=torch.bfloat16).parameters())
    ids = torch.randint(vocabulary, (rows, length))

    def step(micro_batches):
        for _ in range(micro_batches):
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(1)
    sent = compare.bytes_sent(lambda: step(1), model)
    return (
        predicted.memory,
        harness.peak_bytes(lambda: step(2)) + harness.live_tensor_bytes() - before,
        predicted.traffic,
        sent,
    )


def simulate(name, config):
    """Rank 0 of 512, on tensors without values."""
    start = time.perf_counter()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    plan = autotp.plan(model, 8)
    collectives, planned = sum(plan.collectives.values()), time.perf_counter()
    total = sum(parameter.numel() for parameter in model.parameters())
    dist.init_process_group("fake", rank=0, world_size=512, store=FakeStore())
    with mock.patch("autotp.sharding.initial_values", return_value={}):
        autotp.compile(model, 8, zero=3, plan=plan, inductor=False)
    ids = torch.ones(1, 8192, dtype=torch.long, device="meta")
    model.model(
        input_ids=ids, attention_mask=torch.ones(1, 1, 8192, 8192, dtype=torch.bool, device="meta")
    ).last_hidden_state.sum().backward()
    held, graphs = (
        sum(p.numel() for p in model.parameters()),
        sum(each.compilations for each in model._autotp.regions.values()),
    )
    seconds = f"{planned - start:.1f} | {collectives} | {time.perf_counter() - planned:.1f}"
    print(f"| {name} | {total / 1e9:.0f} | {seconds} | {graphs} | {held / 1e9:.2f} |", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", action="store_true")
    harness.model_arguments(parser)
    arguments = parser.parse_args()
    if arguments.simulated:
        print("| simulated | billions | s to plan | collectives | s to compile and step | graphs | billions a rank |")
        print("|---" * 7 + "|")
        for name, config in SHAPES.items():
            simulate(name, config)
        return
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that resident memory follows the tensors
    ranks = Ranks(timeout=900)
    print("| tp | dp | stage | tokens | vocabulary | checkpointing | MB predicted | measured | MB sent | counted |")
    print("|---" * 10 + "|")
    for tp, dp, stage, rows, length, *rest in SETTINGS:
        figures = ranks(tp * dp, measure, arguments, tp, dp, stage, rows, length, *rest)[0]
        cells = [f"{size / 1e6:.{digits}f}" for size, digits in zip(figures, (0, 0, 3, 3), strict=True)]
        print("|", " | ".join(map(str, [tp, dp, stage, f"{rows} x {length}", *rest, *cells])), "|", flush=True)
    ranks.close()


if __name__ == "__main__":
    main()
