"""What a step asks of the host, which is what a fast GPU waits for.

python benchmarks/host.py [tp] [padded] [decode] [zero] [update]

A 32-layer Llama, so thin that its kernels cost nothing, runs on a CPU as one rank of torch's fake process group.
`tp` and `decode` set autotp at tp=8 beside a model split by hand, and `zero` sets stage 3 beside FSDP2.
`padded` is `tp` on a batch with padding and a shared prompt, under `compact_tokens`.
`update` times what follows backward at tp=8: clipping, the optimizer's step and `zero_grad`.
"""

import argparse
import functools
import time

import harness
import peers
import torch
import torch.distributed as dist
import transformers
from testbed import real_batches

import autotp
from autotp.passes.torch_internals import join_fake_group

SIZES = {"intermediate_size": 128, "num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 256}
IDS = torch.randint(32, (1, 8))
COUNTED = {"torch calls": "aten::", "collectives": "c10d::", "reads of a value": "aten::item"}


def join(world):
    if dist.is_initialized():
        dist.destroy_process_group()
    join_fake_group(world)
    torch.compiler.reset()


def llama(tp=1):
    sizes = peers.one_ranks_sizes(SIZES, tp)
    config = transformers.LlamaConfig(**sizes, hidden_size=64, head_dim=4, num_hidden_layers=32, use_cache=False)
    return transformers.LlamaForCausalLM(config).train()


def training(model, batch=None):
    def step():
        model(**batch or {"input_ids": IDS, "labels": IDS}).loss.backward()
        model.zero_grad()

    return step


def updating(model, optimizer):
    def step():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def race(steps, rounds, prepare=lambda name: None):
    """Processor time, with the steps taking turns, and what the profiler counts in one step."""
    results = {name: {"ms": []} for name in steps}
    for turn in range(3 + rounds):
        for name, step in steps.items():
            prepare(name)
            start = time.process_time()
            step()
            if turn >= 3:
                results[name]["ms"].append(1000 * (time.process_time() - start))
    for name, step in steps.items():
        prepare(name)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            step()
        ops = [event.name() for event in profiler.profiler.kineto_results.events()]
        results[name] |= {what: sum(op.startswith(prefix) for op in ops) for what, prefix in COUNTED.items()}
    return results


def tp(rounds):
    join(8)
    ours = autotp.compile(llama(), tp=8, inductor=False)
    theirs = peers.compile_blocks(peers.with_all_reduces(llama(8)), backend="aot_eager")
    return race({"autotp": training(ours), "split by hand": training(theirs)}, rounds)


def padded(rounds):
    join(8)
    batch = real_batches.batch_from([(5, [7, 1])], 32)
    ours = autotp.compile(llama(), tp=8, inductor=False, compact_tokens=True)
    theirs = peers.compile_blocks(peers.with_all_reduces(llama(8)), backend="aot_eager")
    return race({"autotp": training(ours, batch), "split by hand": training(theirs, batch)}, rounds)


def decode(rounds):
    join(8)
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "use_cache": True, "suppress_tokens": list(range(8, 256))}
    ours, theirs = autotp.compile(llama().eval(), tp=8, inductor=False), peers.with_all_reduces(llama(8)).eval()
    steps = {"autotp": lambda: ours.generate(IDS, **options), "split by hand": lambda: theirs.generate(IDS, **options)}
    return race(steps, rounds // 3)


def zero(rounds):
    def ours():
        precision = autotp.Precision(torch.bfloat16, skip_nonfinite=False)
        return training(autotp.compile(llama(), zero=3, dtype=precision, inductor=False))

    join(8)
    few = race({"autotp, dp=8": ours()}, rounds // 3)
    join(64)
    theirs = peers.with_fsdp2(peers.compile_blocks(llama(), backend="aot_eager"), "cpu")
    return few | race({"autotp, dp=64": ours(), "FSDP2, dp=64": training(theirs)}, rounds // 3)


def update(rounds):
    join(8)
    foreach, fused = (functools.partial(torch.optim.AdamW, **{kernel: True}) for kernel in ("foreach", "fused"))
    kinds = {"autotp's AdamW": autotp.AdamW, "torch's AdamW, foreach": foreach, "torch's AdamW, fused": fused}
    models = {name: autotp.shard(llama(), tp=8) for name in kinds} | {"split by hand, fused": llama(8)}
    steps = {name: updating(model, kinds.get(name, fused)(model.parameters())) for name, model in models.items()}
    return race(steps, rounds // 3, lambda name: models[name](input_ids=IDS, labels=IDS).loss.backward())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tp", "padded", "decode", "zero", "update"])
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    for part in arguments.parts:
        results = {"tp": tp, "padded": padded, "decode": decode, "zero": zero, "update": update}[part](arguments.rounds)
        harness.keep(f"host-{part}", results)


if __name__ == "__main__":
    main()
