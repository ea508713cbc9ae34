"""A rank's peak private memory at tp=2: loading a model for LoRA or QLoRA, and a DPO step beside one process.

python benchmarks/post_training.py

Private memory leaves out mapped files, which ranks share. It is sampled each millisecond, on Linux.
"""

import argparse
import os
import tempfile
import threading
from pathlib import Path

import datasets
import harness
import peft
import torch
import torch.distributed as dist
import transformers
import trl
from testbed.models import make_tokenizer

import autotp


def peak_private_bytes(function):
    """The function's result, and the most that it added to this process's private memory."""
    samples, done = [harness.resident("RssAnon")], threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(harness.resident("RssAnon"))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        return function(), max(*samples, harness.resident("RssAnon")) - samples[0]
    finally:
        done.set()
        thread.join()


def loading(folder, **options):
    def load(name):
        model = autotp.from_pretrained(folder / name, tp=2, **options)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))

    load("tiny")  # the process now has its code
    model, peak = peak_private_bytes(lambda: load("model"))
    return {
        "Shard, MB": sum(autotp.get_local_param(each).nbytes for each in model.parameters()) / 1e6,
        "Peak, MB": peak / 1e6,
    }


def dpo_step(folder, trainer_class):
    """The peak of a second micro-batch, when the gradients exist already."""
    sizes = argparse.Namespace(layers=1, hidden=128, mlp=352, heads=4, kv_heads=4, vocab=128_000, experts=0)
    model, reference = (harness.llama(sizes, torch.float32) for _ in range(2))
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "~"
    rows = datasets.Dataset.from_list([{"prompt": "a" * 15, "chosen": "b" * 240, "rejected": "c" * 240}] * 4)
    args = trl.DPOConfig(str(folder), per_device_train_batch_size=4, bf16=False, use_cpu=True)
    trainer = trainer_class(model, reference, args, train_dataset=rows, processing_class=tokenizer)
    batch = trainer.data_collator(list(trainer.train_dataset))

    def step():
        trainer.compute_loss(trainer.model, batch).backward()

    step()
    return {"Peak, MB": peak_private_bytes(step)[1] / 1e6}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    harness.model_arguments(parser)
    parser.set_defaults(layers=20, vocab=8192)
    arguments = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # what is freed goes back to the system
    harness.start(2)
    with tempfile.TemporaryDirectory() as own_folder:
        folders = [Path(own_folder)]
        dist.broadcast_object_list(folders)
        (folder,) = folders
        if dist.get_rank() == 0:
            harness.llama(arguments, torch.float32).save_pretrained(folder / "model")
            tiny = argparse.Namespace(layers=1, hidden=128, mlp=128, heads=2, kv_heads=2, vocab=64, experts=0)
            harness.llama(tiny, torch.float32).save_pretrained(folder / "tiny")
        dist.barrier()
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        figures = {"Loading for LoRA": loading(folder)}
        figures["Loading for QLoRA"] = loading(folder, quantization_config=four_bits)
        figures["DPO, TRL alone"] = dpo_step(folder, trl.DPOTrainer)
        figures["DPO at tp=2"] = dpo_step(folder, autotp.trainer(trl.DPOTrainer, tp=2, inductor=False))
        harness.keep("post_training", figures)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
