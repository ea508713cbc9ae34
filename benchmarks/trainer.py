"""LoRA on SmolLM2-135M under Trainer at tp=2 beside one process, the cost of the checks, and a long run.

python benchmarks/trainer.py curve
python benchmarks/trainer.py soak
"""

import argparse
import os
import tempfile
import time
from pydoc_data.topics import topics

import harness
import peft
import torch
import transformers
from testbed import compare
from testbed.ranks import Ranks, as_under_torchrun

import autotp
from autotp.core.batch_check import Batch

NAME = "HuggingFaceTB/SmolLM2-135M"
QUIET = {"use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 2}


def train(cls, model, folder, rows, callbacks=(), **options):
    rows = [{"input_ids": ids, "labels": ids} for ids in rows]
    arguments = transformers.TrainingArguments(folder, **QUIET | options)
    trainer = cls(model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=list(callbacks))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return trainer


def curve(cls, folder):
    ids = transformers.AutoTokenizer.from_pretrained(NAME).encode(
        " ".join(topics["execmodel"].split() + topics["types"].split())
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    rows = torch.tensor(ids[: 64 * 60]).view(-1, 64)
    trainer = train(cls, model, folder, rows, max_steps=30, learning_rate=1e-3, logging_steps=1, save_strategy="no")
    return [each["loss"] for each in trainer.state.log_history[:-1]], model, rows[:2]


def parallel_curve(folder):
    with as_under_torchrun():
        losses, model, ids = curve(autotp.trainer(transformers.Trainer, 2), folder)
    batch, context = {"input_ids": ids, "labels": ids}, model._autotp.context

    def checks():
        with context.in_step(ids.device, Batch.of((), batch)):
            pass

    def seconds(function, times):
        function()  # it may compile
        start = time.perf_counter()
        for _ in range(times):
            function()
        return (time.perf_counter() - start) / times

    return losses, seconds(lambda: compare.step(model, batch), 5), seconds(checks, 200)


class Watch(transformers.TrainerCallback):
    def __init__(self):
        self.figures = {}

    def on_save(self, args, state, control, model, **kwargs):
        compare.trim_heap()
        compilations = sum(region.compilations for region in model._autotp.regions.values())
        self.figures[state.global_step] = {
            "Resident MB": harness.resident("VmRSS") / 1e6,
            "Open files": len(os.listdir("/proc/self/fd")),
            "Compilations": compilations,
        }


def soak(folder):
    model, watch = compare.build("llama")[0], Watch()
    rows = [torch.randint(256, (int(torch.randint(8, 64, ())),)) for _ in range(200)]
    options = {"max_steps": 1000, "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "save_steps": 200}
    options |= {"eval_strategy": "steps", "eval_steps": 50, "save_total_limit": 2}
    with as_under_torchrun():
        train(autotp.trainer(transformers.Trainer, 2, inductor=False), model, folder, rows, [watch], **options)
    return watch.figures


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["curve", "soak"])
    arguments, ranks = parser.parse_args(), Ranks(timeout=1800)
    if arguments.part == "soak":
        harness.keep("soak", ranks(2, soak, folder)[0])
        return ranks.close()
    (ours, step, checks), _ = ranks(2, parallel_curve, folder)
    ranks.close()
    plain = curve(transformers.Trainer, folder)[0]
    difference = max(abs(a - b) for a, b in zip(ours, plain, strict=True))
    figures = {"Largest difference of a loss": difference, "losses": ours}
    figures |= {"ms for forward and backward": 1000 * step, "ms for the checks": 1000 * checks}
    harness.keep("curve", {"tp=2": figures})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
