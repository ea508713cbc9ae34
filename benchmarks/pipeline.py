"""A pipeline's step beside that of a Llama split by hand for torch's PipelineStage, and the time that its ranks wait.

python benchmarks/pipeline.py [steps | host | idle]

`steps` times training steps on two ranks. `host` does so for two depths of a model so thin that its kernels cost
nothing, and gives the time that a block adds. `idle` measures the processor time of each stage's forwards and
backwards on four ranks, and plays the schedules through with those times, as if each rank had a processor to itself.
"""

import argparse
import collections
import copy
import statistics
import time
from unittest import mock

import harness
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import pipelining

import autotp
from autotp.planner.schedules import Schedule
from autotp.runtime.pipeline.scheduling import ScheduleRun

SCHEDULES = {
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
}
THIN = {"hidden": 64, "mlp": 128, "heads": 4, "kv_heads": 2, "length": 8, "rows": 1}


class LlamaStage(torch.nn.Module):
    def __init__(self, model, index, count, backend):
        super().__init__()
        inner, depth = model.model, len(model.model.layers)
        self.rotary = inner.rotary_emb
        self.first = inner.embed_tokens if index == 0 else torch.nn.Identity()
        self.blocks = inner.layers[index * depth // count : (index + 1) * depth // count]
        self.last = torch.nn.Sequential(*[inner.norm, model.lm_head] * (index == count - 1))
        for block in self.blocks:
            block.compile(backend=backend)

    def forward(self, x):
        x = self.first(x)
        tables = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for block in self.blocks:
            x = block(x, position_embeddings=tables)
        return self.last(x)


def next_token_loss(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())


def with_update(backward, parameters):
    optimizer = torch.optim.AdamW(parameters, fused=True)

    def step():
        loss = backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def by_hand(model, name, ids, arguments):
    ranks = dist.get_world_size()
    count, backend = ranks * (1 if name == "1f1b" else 2), "inductor" if arguments.inductor else "aot_eager"
    parts = {index: LlamaStage(model, index, count, backend) for index in range(dist.get_rank(), count, ranks)}
    stages = [pipelining.PipelineStage(part, index, count, ids.device) for index, part in parts.items()]
    schedule = SCHEDULES[name](stages[0] if name == "1f1b" else stages, arguments.micro_batches, next_token_loss)

    def backward():
        losses = []
        schedule.step(*[ids] * (0 in parts), target=ids, losses=losses, return_outputs=False)
        return sum(losses) / arguments.micro_batches

    return with_update(backward, [weight for part in parts.values() for weight in part.parameters()])


def with_autotp(model, name, ids, arguments):
    options = {"micro_batches": arguments.micro_batches, "schedule": name, "inductor": arguments.inductor}
    autotp.compile(model, pp=dist.get_world_size(), **options)

    def backward():
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss

    return with_update(backward, model.parameters())


def model_and_batch(arguments, device):
    model = harness.llama(arguments, torch.float32).to(device)
    return model, torch.randint(arguments.vocab, (arguments.rows * arguments.micro_batches, arguments.length)).to(
        device
    )


def contenders(arguments, device, names):
    model, ids = model_and_batch(arguments, device)
    makers = {"autotp": with_autotp, "by hand": by_hand}
    steps = {
        f"{who}, {name}": make(copy.deepcopy(model), name, ids, arguments)
        for who, make in makers.items()
        for name in names
    }
    losses = [[step() for _ in range(2)][-1] for step in steps.values()]
    if dist.get_rank() == dist.get_world_size() - 1:
        torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-3, atol=0)
    return steps


def steps(arguments, device):
    # torch's own zero-bubble keeps each graph for a second backward, which compiled blocks allow only so.
    with torch._functorch.config.patch(donated_buffer=False):
        times = harness.race(contenders(arguments, device, SCHEDULES), arguments.rounds, device)
    return {name: {"ms": each} for name, each in times.items()}


def host(arguments, device):
    vars(arguments).update(THIN, inductor=False, micro_batches=8)
    racing = {}
    for arguments.layers in (8, 40):
        racing |= {(name, arguments.layers): step for name, step in contenders(arguments, device, ["1f1b"]).items()}
    times = {key: statistics.median(each) for key, each in harness.race(racing, arguments.rounds, device).items()}
    blocks_in_turn = 16 * (arguments.micro_batches + 1)  # that the deeper model adds to a step
    return {name: {"µs a block": 1000 * (times[name, 40] - times[name, 8]) / blocks_in_turn} for name, _ in times}


def idle(arguments, device):
    vars(arguments).update(layers=32, micro_batches=16, length=128, inductor=False)
    measured, compute, figures = collections.defaultdict(list), ScheduleRun._compute, {}

    def timed(run, job, schedule):
        begin = time.thread_time()
        compute(run, job, schedule)
        measured[job.kind, job.stage].append(time.thread_time() - begin)

    for name in SCHEDULES:
        model, ids = model_and_batch(arguments, device)
        step = with_autotp(model, name, ids, arguments)
        step()
        measured.clear()
        with mock.patch.object(ScheduleRun, "_compute", timed):
            step()
        of_ranks = [None] * 4
        dist.all_gather_object(of_ranks, {key: statistics.median(each) for key, each in measured.items()})
        costs = collections.ChainMap(*of_ranks)
        schedule = Schedule(name, 4, 1 + max(stage for _, stage in costs), arguments.micro_batches)
        figures[name] = {"Idle, simulated": schedule.idle_share(lambda job, costs=costs: costs[job.kind, job.stage])}
        figures[name]["ms"] = {f"{kind} {stage}": 1000 * seconds for (kind, stage), seconds in sorted(costs.items())}
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="steps", choices=["steps", "host", "idle"])
    parser.add_argument("--inductor", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--micro-batches", type=int, default=4)
    harness.model_arguments(parser)
    parser.set_defaults(layers=8, hidden=512, mlp=1408, heads=8, kv_heads=4, rows=1, rounds=11)
    arguments = parser.parse_args()
    device = harness.start(4 if arguments.part == "idle" else 2)
    harness.keep(f"pipeline_{arguments.part}", globals()[arguments.part](arguments, device), device)


if __name__ == "__main__":
    main()
