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

import autotp
from autotp.passes.torch_internals import join_fake_group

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
    peak = harness.peak_bytes(lambda: step(2)) + harness.live_tensor_bytes() - before
    return {
        "MB predicted": predicted.memory / 1e6,
        "MB measured": peak / 1e6,
        "MB sent, predicted": predicted.traffic / 1e6,
        "MB sent, counted": sent / 1e6,
    }


def simulate(config):
    """Rank 0 of 512, on tensors without values."""
    start = time.perf_counter()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    plan = autotp.plan(model, 8)
    collectives = sum(plan.collectives.values())
    planned = time.perf_counter()
    join_fake_group(512)
    with mock.patch("autotp.sharding.initial_values", return_value={}):
        autotp.compile(model, 8, zero=3, plan=plan, inductor=False)
    ids = torch.ones(1, 8192, dtype=torch.long, device="meta")
    mask = torch.ones(1, 1, 8192, 8192, dtype=torch.bool, device="meta")
    model.model(input_ids=ids, attention_mask=mask).last_hidden_state.sum().backward()
    stepped = time.perf_counter()
    dist.destroy_process_group()
    return {
        "Seconds to plan": planned - start,
        "To compile and step": stepped - planned,
        "Graphs": sum(region.compilations for region in model._autotp.regions.values()),
        "tp collectives a step": collectives,
        "Billions of parameters a rank": sum(parameter.numel() for parameter in model.parameters()) / 1e9,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", action="store_true")
    harness.model_arguments(parser)
    arguments = parser.parse_args()
    if arguments.simulated:
        harness.keep("simulated", {name: simulate(config) for name, config in SHAPES.items()})
        return
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that resident memory follows the tensors
    ranks, figures = Ranks(timeout=900), {}
    for setting in SETTINGS:
        tp, dp, stage, rows, length, vocabulary, checkpointing = setting
        name = f"tp={tp}, dp={dp}, stage {stage}, {rows} x {length:,} tokens, vocabulary {vocabulary:,}"
        if checkpointing:
            name += ", checkpointing"
        figures[name] = ranks(tp * dp, measure, arguments, *setting)[0]
    ranks.close()
    harness.keep("cost_model", figures)


if __name__ == "__main__":
    main()
