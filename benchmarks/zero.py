"""A whole bfloat16 AdamW step of a Llama under autotp, DeepSpeed ZeRO and FSDP2.

python benchmarks/zero.py [--dp 2]

Time is measured with all contenders taking turns in one run. Peak memory needs a fresh run for each.
"""

import argparse
import json
import os
import re
import subprocess
import sys

import harness
import peers
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import autotp


def plain_loop(model, ids):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.0, fused=True)

    def step():
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ours(stage):
    return lambda model, ids: plain_loop(autotp.compile(model.to(ids.device), zero=stage, dtype=torch.bfloat16), ids)


def fsdp(compiled):
    def make(model, ids):
        mesh = dist.init_device_mesh(ids.device.type, (dist.get_world_size(),))
        for module in [*model.model.layers, model]:
            if compiled and module is not model:
                module.compile()
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        return plain_loop(model, ids)

    return make


def deepspeed_zero(stage):
    def make(model, ids):
        import deepspeed

        peers.give_deepspeed_shared_memory()
        hidden = model.config.hidden_size  # the sizes that transformers' Trainer chooses
        zero = {"stage": stage, "reduce_bucket_size": hidden**2, "stage3_param_persistence_threshold": 10 * hidden}
        zero["stage3_prefetch_bucket_size"] = int(0.9 * hidden**2)
        config = {"train_micro_batch_size_per_gpu": len(ids), "bf16": {"enabled": True}, "zero_optimization": zero}
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.0, fused=True)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config | {"gradient_clipping": 1.0})[0]

        def step():
            loss = engine(input_ids=ids, labels=ids).loss
            engine.backward(loss)
            engine.step()
            return loss

        return step

    return make


CONTENDERS = {
    "autotp, stage 2": ours(2),
    "autotp, stage 3": ours(3),
    "DeepSpeed ZeRO-2": deepspeed_zero(2),
    "DeepSpeed ZeRO-3": deepspeed_zero(3),
    "FSDP2": fsdp(False),
    "FSDP2, compiled": fsdp(True),
}


def peak_memory(make, arguments, ids):
    """MiB: the tensors alive between steps, and the most that a step adds to them."""
    step = make(harness.llama(arguments, torch.float32), ids)
    for _ in range(3):
        step()
    if ids.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() / 2**20
    return (harness.live_tensor_bytes() + harness.peak_bytes(step)) / 2**20


def measure_peaks():
    """Each in a job of its own, in which malloc returns freed tensors, so that resident memory follows them."""
    environment, peaks = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}, {}
    for name in CONTENDERS:
        output = subprocess.check_output([sys.executable, *sys.argv, "--memory", name], env=environment, text=True)
        peaks[name] = int(re.search(r"peak memory .*: (\d+) MiB", output)[1])
    return peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--memory", choices=CONTENDERS, help="only measure this one's peak memory")
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also print where autotp's time goes")
    harness.model_arguments(parser)
    arguments = parser.parse_args()
    if "RANK" not in os.environ and not arguments.memory and not arguments.no_memory:
        os.environ["PEAKS"] = json.dumps(measure_peaks())  # for the ranks that start next
    device = harness.start(arguments.dp)
    torch.manual_seed(dist.get_rank())
    ids = torch.randint(arguments.vocab, (arguments.rows, arguments.length)).to(device)
    if arguments.memory:
        peak = torch.tensor(peak_memory(CONTENDERS[arguments.memory], arguments, ids))
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        harness.say(f"peak memory of {arguments.memory}: {peak:.0f} MiB a rank")
        return
    steps = {name: make(harness.llama(arguments, torch.float32), ids) for name, make in CONTENDERS.items()}
    times = harness.race(steps, arguments.rounds, device)
    figures = {name: {"ms": times[name], "last_loss": step().item()} for name, step in steps.items()}
    for name, peak in json.loads(os.environ.get("PEAKS", "{}")).items():
        figures[name]["peak_mib"] = peak
    harness.keep("zero", figures, device)
    if arguments.profile:
        harness.profile(steps["autotp, stage 3"])


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
