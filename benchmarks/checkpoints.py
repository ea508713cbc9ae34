"""Time and peak memory of loading, saving and exporting, and a change of topology beside DeepSpeed's.

python benchmarks/checkpoints.py [--layers 24]

Each phase is a job of its own on two ranks. Files are in the page cache. Memory is resident bytes, on Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import peers
import torch
import torch.distributed as dist
import transformers

import autotp

CONFIG = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}}


def measured(name, function, state, idle):
    """``state`` gives the tensors that a rank has to hold anyway."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    dist.barrier()
    start = time.perf_counter()
    result = function()
    dist.barrier()
    seconds = time.perf_counter() - start
    own = sum((x.memory.local if hasattr(x, "memory") else x).nbytes for x in state(result))
    over = torch.tensor(harness.resident("VmHWM") - idle - own)
    dist.all_reduce(over, dist.ReduceOp.MAX)
    memory = {"Own state, MB": own / 1e6, "Peak above it, MB": over.item() / 1e6} if own else {}
    harness.say("RESULT " + json.dumps([name, {"Seconds": seconds} | memory]))
    return result


def ours(folder, resume):
    options = {"tp": 2} if resume else {"zero": 3}
    autotp.from_pretrained(folder / "tiny", **options).save_pretrained(folder / "warm")  # the idle process has its code
    idle = harness.resident("VmRSS")
    model = measured(
        f"from_pretrained at {'tp=2' if resume else 'dp=2, stage 3'}",
        lambda: autotp.from_pretrained(folder / "model", **options),
        torch.nn.Module.parameters,
        idle,
    )
    optimizer = autotp.AdamW(model.parameters())

    def state(_):
        return [*model.parameters(), *(x for own in optimizer.state.values() for x in own.values())]

    if resume:
        measured("load at tp=2", lambda: autotp.load(folder / "ours", model, optimizer), state, idle)
        measured("save_pretrained", lambda: model.save_pretrained(folder / "export"), state, idle)
        return
    for parameter in model.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    optimizer.zero_grad()
    measured("save at dp=2, stage 3", lambda: autotp.save(folder / "ours", model, optimizer), state, idle)


def theirs(folder, resume):
    import deepspeed

    peers.give_deepspeed_shared_memory()
    config = CONFIG | {"zero_optimization": {"stage": 1, "reduce_bucket_size": 2**24}}
    config |= {"checkpoint": {"load_universal": True}, "tensor_parallel": {"autotp_size": 2}} if resume else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    engine = deepspeed.initialize(model=model, config=config)[0]
    if resume:
        measured("DeepSpeed: load at tp=2", lambda: engine.load_checkpoint(folder / "universal", "t"), lambda _: [], 0)
        return
    ids = torch.ones(1, 4, dtype=torch.long)
    engine.backward(engine(ids, labels=ids).loss)
    engine.step()
    engine.save_checkpoint(folder / "theirs", "t")


def run_phase(phase, folder):
    """The figures that the phase's job prints, by name."""
    if phase == "theirs-convert":
        paths = ["--input_folder", f"{folder}/theirs/t", "--output_folder", f"{folder}/universal/t"]
        command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *paths]
    else:
        command = [sys.executable, __file__, "--phase", phase, "--folder", folder]
    start = time.perf_counter()
    output = subprocess.check_output(command, text=True, env=os.environ | {"DS_ACCELERATOR": "cpu"})
    if phase == "theirs-convert":
        return {"DeepSpeed: convert": {"Seconds": time.perf_counter() - start}}
    return dict(json.loads(line.removeprefix("RESULT ")) for line in output.splitlines() if line.startswith("RESULT "))


def run_phases(arguments):
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        harness.llama(arguments, torch.float32).save_pretrained(f"{folder}/model")
        tiny = transformers.LlamaConfig(num_hidden_layers=1, hidden_size=64, intermediate_size=64, vocab_size=64)
        transformers.LlamaForCausalLM(tiny).save_pretrained(f"{folder}/tiny")
        for phase in ["ours-save", "ours-resume", "theirs-save", "theirs-convert", "theirs-resume"]:
            figures |= run_phase(phase, folder)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    harness.model_arguments(parser)
    parser.add_argument("--phase", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.set_defaults(layers=20, vocab=8192)
    arguments = parser.parse_args()
    if arguments.phase:
        harness.start(2)
        side, action = arguments.phase.split("-")
        {"ours": ours, "theirs": theirs}[side](arguments.folder, action == "resume")
        dist.destroy_process_group()
        return
    transformers.logging.disable_progress_bar()
    harness.keep("checkpoints", run_phases(arguments))


if __name__ == "__main__":
    main()
