"""One rank at a real model's size on one GPU, beside the peers: forward and backward in bfloat16.

python benchmarks/one_rank.py [--model llama-8b] [--tokens 8192] [CONTENDER ...]

Collectives go to torch's fake process group and send nothing. A contender is a name with options, as in
`autotp:tp=4:chunks=1`. Each has a process. They compile at the same time, on two layers, and then take turns.
One that ends in `:float8=tensorwise` or `:float8=rowwise` is compared with the same contender without that.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import struct
import tempfile
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import harness
import peers
import torch
import torch.nn.functional as F
import transformers
from transformers.distributed import DistributedConfig

from autotp import api
from autotp.cli import measuring, timeline
from autotp.cli.bench import random_values
from autotp.core.layout import own_shard
from autotp.core.mesh import local_device
from autotp.core.options import Options, Precision
from autotp.passes.torch_internals import join_fake_group

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS = {
    "llama-8b": ("llama", (4096, 14336, 32, 32, 8), {"head_dim": 128, "vocab_size": 128256}),
    "gemma-9b": ("gemma2", (3584, 14336, 42, 16, 8), {"head_dim": 256, "vocab_size": 256000, "sliding_window": 8192}),
    "llama-8b-short": ("llama", (4096, 14336, 8, 32, 8), {"head_dim": 128, "vocab_size": 32000}),
    "qwen3-30b-short": ("qwen3_moe", (2048, 6144, 8, 32, 4), {"head_dim": 128, "vocab_size": 32000} | EXPERTS),
    "tiny-mixture": (
        "qwen3_moe",
        (64, 128, 3, 8, 8),
        {"vocab_size": 256, "moe_intermediate_size": 32, "num_experts": 16},
    ),
    "tiny": ("llama", (64, 128, 3, 8, 8), {"head_dim": 8, "vocab_size": 256}),
}
TENSOR_PARALLEL = ("autotp", "autotp:sequence_parallel=1", "transformers", "dtensor", "by-hand-liger", "floor")
EVERYONE = [f"{name}:tp={tp}" for tp in (4, 8) for name in TENSOR_PARALLEL] + ["autotp:zero=3:dp=64", "fsdp2:dp=64"]
FLOAT8_TARGET = 1.25  # times the speed of bfloat16, for llama-8b


def dearest_kernels(events, count):
    """Name, milliseconds and number of launches."""
    times = defaultdict(float)
    for kernel in timeline.device_work(events):
        times[kernel["name"]] += kernel["dur"] / 1000
    launches = Counter(kernel["name"] for kernel in timeline.device_work(events))
    return [(name, times[name], launches[name]) for name in sorted(times, key=lambda name: -times[name])[:count]]


def make_model(name, dtype, device="meta", tp=1):
    kind, sizes, others = MODELS[name]
    sizes = peers.one_ranks_sizes(dict(zip(KEYS, sizes, strict=True)) | others, tp)
    config = transformers.AutoConfig.for_model(kind, **sizes, max_position_embeddings=32768, use_cache=False)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def filled(model):
    model.to_empty(device=local_device())
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(local_device())
    return model


def with_labels(model):
    return model, lambda ids: model(input_ids=ids, labels=ids).loss.backward()


def ours(name, tp, float8=None, **options):
    model = make_model(name, torch.float32 if "zero" in options else torch.bfloat16)
    if float8 or "zero" in options:
        least = min(model.config.hidden_size, Precision().float8_min_width)  # so that a rehearsal has such products
        options["dtype"] = Precision(torch.bfloat16, float8=float8, float8_min_width=least)
    return with_labels(api.compile_with(model, Options(tp, **options), random_values(model, 0)))


def transformers_tp(name, tp, ep=1):
    """It loads only from files. A sparse one takes no disk."""
    model, header, end = make_model(name, torch.bfloat16), {"__metadata__": {"format": "pt"}}, 0
    for key, x in model.named_parameters():
        header[key] = {"dtype": "BF16", "shape": list(x.shape), "data_offsets": [end, end + x.nbytes]}
        end += x.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with tempfile.TemporaryDirectory() as folder:
        with open(Path(folder, "model.safetensors"), "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(8 + len(text) + end)
        model.config.save_pretrained(folder)
        split = DistributedConfig(tp_size=tp) if ep == 1 else DistributedConfig(ep_size=ep, fsdp_size=ep)
        return with_labels(type(model).from_pretrained(folder, dtype=torch.bfloat16, distributed_config=split).train())


def dtensor(name, tp):
    model = filled(peers.with_dtensor_plan(make_model(name, torch.bfloat16), local_device().type))
    return model, lambda ids: peers.dtensor_step(model, ids)


def by_hand_liger(name, tp):
    """A model of one rank's sizes, with compiled blocks and Liger's fused loss. It makes no collective at all."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    model = peers.compile_blocks(filled(make_model(name, torch.bfloat16, tp=tp)))
    loss = LigerFusedLinearCrossEntropyLoss(softcap=getattr(model.config, "final_logit_softcapping", None))
    return model, lambda ids: loss(model.lm_head.weight, model.model(ids)[0].flatten(0, 1), ids.flatten()).backward()


def fsdp2(name, tp):
    model = filled(peers.with_fsdp2(peers.compile_blocks(make_model(name, torch.float32)), local_device().type))
    loss = torch.compile(lambda logits, ids: F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten()))
    return model, lambda ids: loss(model(ids).logits, ids).backward()


def ulysses(name, tp, cp):
    """DeepSpeed's, with compiled blocks. It reduces no gradients."""
    model = peers.with_ulysses(filled(make_model(name, torch.bfloat16)), compiles=True)
    return model, lambda ids: peers.ulysses_step(model, ids)


def ring(name, tp, cp):
    """torch's context parallelism, which has kernels only for GPUs. It reduces no gradients."""
    model = peers.compile_blocks(filled(make_model(name, torch.bfloat16)))
    mesh = torch.distributed.init_device_mesh(local_device().type, (cp,))
    return model, lambda ids: peers.ring_step(model, ids, mesh)


def floor(name, tp):
    """The products and the attention alone."""
    model, operands = filled(make_model(name, torch.bfloat16, tp=tp)), {}
    config, layers = model.config, [module for module in model.modules() if isinstance(module, torch.nn.Linear)]

    def operand(*shape):
        if shape not in operands:
            operands[shape] = torch.randn(shape, device=local_device(), dtype=torch.bfloat16)
        return operands[shape].detach()

    def step(ids):
        for weight in (layer.weight.detach() for layer in layers):
            grad, x = (operand(ids.numel(), width) for width in weight.shape)
            torch.mm(x, weight.T), torch.mm(grad, weight), torch.mm(grad.T, x)
        heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
        inputs = [operand(1, count, ids.numel(), config.head_dim).requires_grad_() for count in heads]
        for _ in range(config.num_hidden_layers):
            output = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
            torch.autograd.grad(output, inputs, inputs[0])

    return model, step


BUILDERS = {
    "autotp": ours,
    "transformers": transformers_tp,
    "dtensor": dtensor,
    "by-hand-liger": by_hand_liger,
    "fsdp2": fsdp2,
    "ulysses": ulysses,
    "ring": ring,
    "floor": floor,
}


def local_tensors(module):
    return [getattr(parameter, "_local_tensor", own_shard(parameter)).data for parameter in module.parameters()]


def set_aside(module):
    """Free the weights while the others need the GPU. Returns a function that gives them memory again."""
    storages = [x.untyped_storage() for x in local_tensors(module)]
    sizes = [(storage, storage.nbytes()) for storage in storages if storage.resizable()]
    for storage, _ in sizes:
        storage.resize_(0)
    torch.cuda.empty_cache()
    return lambda: [storage.resize_(size) for storage, size in sizes]


def measure(step, device, trace):
    measuring.seconds_a_step(step, 3, device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = [1000 * measuring.seconds_a_step(step, 1, device) for _ in range(7)]
    unbroken = 1000 * measuring.seconds_a_step(step, 5, device)
    memory, events = measuring.peak_memory(device), measuring.profile(step, 1, device, trace)
    return {
        "ms": times,
        "unbroken_ms": unbroken,
        "peak_bytes": memory,
        "kernel_ms": timeline.milliseconds_by_kind(events),
        "dearest_kernels": [(name[:100], ms, count) for name, ms, count in dearest_kernels(events, 30)],
    }


def contend(contender, arguments, pipe):
    name, *assignments = contender.split(":")
    options = {
        key: int(value) if value.isdecimal() else value for key, value in (each.split("=") for each in assignments)
    }
    tp, dp, device = options.pop("tp", 1), options.pop("dp", 1), local_device()
    world = tp * dp * options.get("cp", options.get("ep", 1))
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world))
    join_fake_group(world)
    if name == "transformers":
        peers.answer_own_counts()
    transformers.logging.disable_progress_bar()
    model, run = BUILDERS[name](arguments.model, tp, **options)
    ids = torch.randint(MODELS[arguments.model][2]["vocab_size"] // tp, (1, arguments.tokens), device=device)

    def step():
        model.zero_grad()
        run(ids)

    restore = set_aside(model.model.layers[2:]) if world == tp else list
    if name not in ("transformers", "floor"):
        depth, model.config.num_hidden_layers = model.config.num_hidden_layers, 2
        step()
        model.config.num_hidden_layers = depth
    model.zero_grad()
    torch.cuda.empty_cache()
    pipe.send("ready")
    pipe.recv()
    restore()
    for x in local_tensors(model):  # a GPU multiplies zeros faster than it does real weights
        x.normal_(float(x.ndim == 1), 0.02)
    pipe.send(measure(step, device, arguments.traces and arguments.traces / f"{contender}.json"))


def serve(contender, arguments, pipe):
    try:
        contend(contender, arguments, pipe)
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


def report_float8(results):
    """Each contender with float8 beside the same without. Returns whether tensorwise scales met their target."""
    is_met = True
    for contender, figures in results.items():
        plain, _, recipe = contender.partition(":float8=")
        if recipe and plain in results:
            gain = statistics.median(results[plain]["ms"]) / statistics.median(figures["ms"])
            print(f"{contender}: {gain:.2f}x bfloat16", flush=True)
            is_met &= recipe != "tensorwise" or gain >= FLOAT8_TARGET
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=EVERYONE)
    parser.add_argument("--model", default="llama-8b", choices=MODELS)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--traces", type=Path, help="keep each contender's profile in this folder")
    arguments = parser.parse_args()
    context, waiting, results = multiprocessing.get_context("spawn"), {}, {}
    for contender in arguments.contenders:
        pipe, theirs = context.Pipe()
        process = context.Process(target=serve, args=(contender, arguments, theirs))
        process.start()
        theirs.close()
        waiting[contender] = process, pipe
    replies = {contender: pipe.recv() for contender, (_, pipe) in waiting.items()}
    for contender, (process, pipe) in waiting.items():
        reply = replies[contender]
        if reply == "ready":
            pipe.send("go")
            reply = pipe.recv()
        process.join()
        if isinstance(reply, Exception):
            print(f"{contender} failed: {reply}", flush=True)
        else:
            results[contender] = reply
            print(f"{contender}: {statistics.median(reply['ms']):.1f} ms", flush=True)
    if results:
        with_float8 = "-float8" if any(":float8=" in contender for contender in results) else ""
        harness.keep(f"one_rank-{arguments.model}{with_float8}", results, local_device())
    misses_target = not report_float8(results) and arguments.model == "llama-8b"
    if misses_target:
        print(f"float8 misses its target of {FLOAT8_TARGET}x")
    return len(results) < len(waiting) or misses_target


if __name__ == "__main__":
    raise SystemExit(main())
