"""Predicted beside measured memory and traffic, and planning and compiling for clusters that are only simulated.

python benchmarks/cost_model.py [--simulated | --stages | --published]

A step is two micro-batches and an AdamW update. Memory is the peak of resident tensors, on Linux.
"""

import argparse
import contextlib
import dataclasses
import functools
import math
import os
import time
from unittest import mock

import harness
import torch
import torch.distributed as dist
import transformers
from testbed import compare, published
from testbed.ranks import Ranks

import autotp
from autotp import api
from autotp.cli.recipe import with_lora
from autotp.core.mesh import Mesh
from autotp.core.options import OPTION_NAMES, Options
from autotp.passes.torch_internals import join_fake_group
from autotp.planner.costs import choosing
from autotp.planner.costs.cluster import Cluster
from autotp.planner.costs.pricing import Costs
from autotp.runtime.pipeline.links import Link, Message
from autotp.runtime.pipeline.outcomes import Outcomes

# The formulas were adjusted to the first list, and not to the second. Left out: one rank, stage 0, 2 x 256 tokens.
FITTED = [
    {"tp": 2, "vocab": 32000},
    {"tp": 2, "rows": 4, "length": 1024},
    {"tp": 2, "rows": 4, "length": 1024, "checkpointing": True},
    {"dp": 2, "stage": 2, "vocab": 8192},
    {"dp": 2, "stage": 3},
    {"tp": 2, "dp": 2, "stage": 3, "length": 512, "vocab": 8192},
    {"cp": 2, "stage": 3, "rows": 1, "length": 4096},
    {"dp": 2, "ep": 2, "stage": 3, "experts": 8, "length": 512},
    {"tp": 2, "dp": 2, "ep": 2, "stage": 3, "experts": 4, "length": 1024},
    {"tp": 2, "length": 2048, "recompute": "all"},
    {"tp": 2, "rows": 3, "length": 1024, "recompute": 0.5},
    {"dp": 2, "stage": 3, "length": 1024, "lora": 16},
    {"dp": 2, "stage": 2, "rows": 1, "length": 3072, "recompute": 0.7},
]
HELD_OUT = [
    {"cp": 2, "stage": 1, "length": 1536, "vocab": 8192},
    {"cp": 4, "stage": 3, "rows": 1, "length": 4096, "kv_heads": 2},
    {"cp": 2, "stage": 2, "rows": 1, "length": 4096, "checkpointing": True},
    {"tp": 2, "cp": 2, "stage": 3, "rows": 1, "length": 3072},
    {"dp": 2, "ep": 2, "experts": 4, "length": 1024},
    {"tp": 2, "dp": 2, "ep": 2, "stage": 2, "experts": 8, "length": 384},
    {"dp": 4, "stage": 3, "group_size": 2, "length": 512},
    {"tp": 2, "length": 1536, "sequence_parallel": True},
    {"cp": 2, "stage": 3, "length": 2048, "recompute": 0.6},
    {"tp": 2, "length": 1536, "lora": 64},
]
LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8}
# The devices of 80 GB, the tokens in a row, the rows in a step, and the shape.
JOBS = {
    "Llama-3 70B": (
        64,
        131072,
        32,
        {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80},
    ),
    "Llama-3 405B": (
        512,
        8192,
        512,
        {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_hidden_layers": 126},
    ),
    "DeepSeek-V3": (512, 4096, 4096, None),
}


def measure(arguments, tp=1, dp=1, stage=0, group_size=None, checkpointing=False, lora=None, **others):
    options = {name: others.pop(name) for name in OPTION_NAMES if name in others} | {"dtype": arguments.dtype}
    vars(arguments).update(others)
    before = harness.live_tensor_bytes()
    model = harness.llama(arguments, torch.float32)
    model = with_lora(model, lora) if lora else model
    cost = autotp.cost(model, tp, checkpointing=checkpointing, group_size=group_size, **options)
    predicted = cost.at(arguments.rows, arguments.length, dp, stage)
    if checkpointing:
        model.gradient_checkpointing_enable()
    autotp.compile(model, tp, zero=autotp.Zero(stage, group_size=group_size), inductor=arguments.inductor, **options)
    optimizer = autotp.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    generator = torch.Generator().manual_seed(autotp.topology(model).dp_rank)
    ids = torch.randint(arguments.vocab, (arguments.rows, arguments.length), generator=generator)

    def step(micro_batches):
        for _ in range(micro_batches):
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(1)
    peak = harness.peak_bytes(lambda: step(2)) + harness.live_tensor_bytes() - before
    figures = {"MB predicted": predicted.memory / 1e6, "MB measured": peak / 1e6, "Ratio": predicted.memory / peak}
    if max(tp, dp) == 2 and options.keys() == {"dtype"}:  # the profiler's sizes tell only for these
        sent = compare.bytes_sent(lambda: step(1), model)
        figures |= {"MB sent, predicted": predicted.traffic / 1e6, "MB sent, counted": sent / 1e6}
    return figures


def simulate(devices, length, rows, sizes):
    """Choose a setting, and step as its rank 0, on tensors without values."""
    start = time.perf_counter()
    config = transformers.LlamaConfig(**sizes, **LLAMA) if sizes else transformers.DeepseekV3Config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    cluster = Cluster(devices, 80 * 10**9)
    ranked = choosing.candidates(Costs(model, torch.bfloat16), cluster, choosing.Workload(1, length, rows, {"pp": 1}))
    best = choosing.fitting(ranked, cluster)[0]
    planned = time.perf_counter()
    join_fake_group(devices)
    if best.setting.recompute == "blocks":
        model.gradient_checkpointing_enable()
    with mock.patch("autotp.sharding.shards.initial_values", return_value={}):
        api.compile_with(model, choosing.with_setting(Options(inductor=False), best.setting))
    with without_values():
        ids = torch.ones(1, length, dtype=torch.long, device="meta")
        model.model(input_ids=ids, use_cache=False).last_hidden_state.sum().backward()
    stepped = time.perf_counter()
    dist.destroy_process_group()
    return {
        "Setting": described(best.setting),
        "GB a rank": best.cost.memory / 1e9,
        "Seconds to choose": planned - start,
        "To compile and step": stepped - planned,
        "Graphs": sum(region.compilations for region in model._autotp.regions.values()),
    }


def described(setting):
    return choosing.as_arguments(setting) + (", checkpointing" if setting.recompute == "blocks" else "")


class MadeUpLink(Link):
    """A stage gets what the one before has sent, and made-up gradients for what it sends itself."""

    class Done(BaseException):
        """The stage has run its schedule, and waits for the last one's outputs."""

    def __init__(self, arriving, sent, pp, device):
        super().__init__(pp, torch.device("cpu"))  # meta has neither autocast nor random numbers
        self.arriving, self.sent = arriving, sent

    def send(self, peer, header, tensors):
        if peer > self.pp.rank:
            self.sent.append(Message(header, list(tensors), []))

    def receive(self, peer):
        if peer < self.pp.rank:
            return self.arriving.pop(0)
        (_, parts), tensors = self.sent[-1].header, self.sent[-1].tensors
        gradients = {part[0]: torch.empty_like(x) for part, x in zip(parts, tensors, strict=True) if part[2]}
        return Message([list(gradients), []], list(gradients.values()), [])

    def broadcast(self, *_):
        raise self.Done


ON_META = mock.patch(
    "autotp.runtime.pipeline.passes.Outcomes", lambda *given: Outcomes(*given[:2], torch.device("meta"), *given[3:])
)


def hearing_rank_0(texts):
    """A fake group sends nothing. Rank 0 notes what it would, such as the plan, and later ranks read that."""
    earlier = iter(list(texts))

    def first_text(mesh, text):
        if mesh.rank == 0:
            texts.append(text)
        return (0, text) if (text := text or next(earlier, "")) else None

    return mock.patch.multiple(Mesh, first_text=first_text, take_from_first=mock.DEFAULT)


def simulate_stages(name):
    """Choose a pipeline, and take two micro-batches forwards and backwards on one rank of each stage in turn."""
    start, known = time.perf_counter(), published.PUBLISHED[name]
    pipelines = [each for each in published.fitting(name) if each.setting.pp > 1]
    best = next(filter(known.has_axes, pipelines), pipelines[0])
    planned, pp, sent, graphs = time.perf_counter(), best.setting.pp, [], 0
    options = choosing.with_setting(Options(inductor=False), best.setting)
    texts = []
    for stage in range(pp):
        model = published.empty_model(name).bfloat16()
        join_fake_group(known.devices, rank=stage * known.devices // pp)
        if best.setting.recompute == "blocks":
            model.gradient_checkpointing_enable()
        with mock.patch("autotp.sharding.shards.initial_values", return_value={}), hearing_rank_0(texts):
            api.compile_with(model, dataclasses.replace(options, pp=pp, schedule="1f1b"))
        arriving, sent = sent, []
        link = mock.patch("autotp.runtime.pipeline.calls.Link", functools.partial(MadeUpLink, arriving, sent))
        with without_values(), link, ON_META, contextlib.suppress(MadeUpLink.Done):
            ids = torch.ones(2, known.length, dtype=torch.long, device="meta")
            model(input_ids=ids, labels=ids, use_cache=False)
        graphs = max(graphs, sum(region.compilations for region in model._autotp.regions.values()))
        dist.destroy_process_group()
        torch.compiler.reset()
    return {
        "Setting": described(best.setting),
        "GB a rank": best.cost.memory / 1e9,
        "Seconds to choose": planned - start,
        "To compile and step": (time.perf_counter() - planned) / pp,
        "Graphs": graphs,
    }


def beside_published(name):
    known, fitting = published.PUBLISHED[name], published.fitting(name, published.H100_BYTES)
    figures = {"Chosen": described(fitting[0].setting), "Its speed": fitting[0].tokens_a_second / known.devices}
    if known.axes:
        figures["Published"] = ", ".join(f"{axis}={size}" for axis, size in known.axes.items())
        figures["Published speed"] = known.tokens_a_second
        if same := next(filter(known.has_axes, fitting), None):
            figures["Predicted for those axes, if they fit"] = same.tokens_a_second / known.devices
    return {name: choosing.two_digits(x) if isinstance(x, float) else x for name, x in figures.items()}


def without_values():
    """Answer what a step reads: the batch is not packed, and each rank gets 4 tokens with one choice each."""
    stock = torch.Tensor.tolist

    def tolist(tensor):
        return torch.full(tensor.shape, 4).tolist() if tensor.is_meta else stock(tensor)

    patches = contextlib.ExitStack()
    patches.enter_context(mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None))
    patches.enter_context(mock.patch.object(torch.Tensor, "tolist", tolist))
    return patches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--stages", action="store_true")
    parser.add_argument("--published", action="store_true")
    parser.add_argument("--inductor", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--float32", dest="dtype", action="store_const", const=None, default=torch.bfloat16)
    parser.add_argument("--only", type=int, nargs="*", help="the numbers of some settings, whose results are not kept")
    harness.model_arguments(parser)
    arguments = parser.parse_args()
    if arguments.simulated:
        names = {name: f"{name}, {job[0]} devices, {job[1]:,} tokens" for name, job in JOBS.items()}
        harness.keep("simulated", {names[name]: simulate(*job) for name, job in JOBS.items()})
        return
    if arguments.stages or arguments.published:
        names = ("Llama-3.1 405B", "DeepSeek-V3") if arguments.stages else published.PUBLISHED
        label, run = ("simulated-stages", simulate_stages) if arguments.stages else ("published", beside_published)
        harness.keep(label, {f"{name}, {published.PUBLISHED[name].devices} devices": run(name) for name in names})
        return
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that resident memory follows the tensors
    ranks, figures = Ranks(timeout=900), {}
    for number, setting in enumerate(FITTED + HELD_OUT):
        if arguments.only is None or number in arguments.only:
            name = ", ".join(f"{key}={value}" for key, value in setting.items()) + (
                " (fitted)" if setting in FITTED else ""
            )
            size = math.prod(setting.get(axis, 1) for axis in ("tp", "cp", "dp"))
            figures[name] = max(ranks(size, measure, arguments, **setting), key=lambda each: each["MB measured"])
            print(name, figures[name], flush=True)
    ranks.close()
    if arguments.only is None:
        harness.keep("cost_model", figures)


if __name__ == "__main__":
    main()
