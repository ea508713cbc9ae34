"""Steps on batches with the lengths of real SFT, DPO and GRPO data, with compact_tokens and without.

python benchmarks/real_data.py [steps] [trainers] [--tp 2] [--shrink 2]

`steps` sets forward and backward beside torch's compiled DTensor plan, and beside the gain of a Llama that leaves out
the same tokens by hand. `trainers` times whole steps of TRL's trainers. On one GPU it adds TRL alone, with
flash-attention and with `padding_free` where the trainer has it.
"""

import argparse
import itertools
import statistics
import tempfile
import time

import datasets
import harness
import peers
import torch
import torch.distributed as dist
import transformers
import trl
from testbed import real_batches
from tokenizers import Tokenizer, models, pre_tokenizers

import autotp

KINDS = ("sft", "dpo", "grpo")
BATCHES = 2
ON, OFF, TRL_ALONE = "autotp", "autotp, compact_tokens=False", "TRL alone"
LEAST_AGAINST_TRL = {"sft": 1.0, "dpo": 1.15, "grpo": 1.15}


def steps(arguments, device, dtype):
    def llama():
        return harness.llama(arguments, dtype).to(device)

    # DTensor cannot be compiled for changing sizes, so it gets a graph for each batch.
    torch.compiler.config.recompile_limit = 64
    on, off = (autotp.compile(llama(), arguments.tp, compact_tokens=choice) for choice in (True, False))
    dtensor, plain = peers.with_dtensor_plan(llama(), device.type, dynamic=False), llama()
    contenders = {
        ON: (on, lambda batch: on(**batch).loss.backward()),
        OFF: (off, lambda batch: off(**batch).loss.backward()),
        "DTensor, compiled": (dtensor, lambda batch: peers.dtensor_step(dtensor, *batch.values())),
        "one process, by hand": (plain, lambda batch: peers.loss_on_distinct_tokens(plain, batch).backward()),
        "one process": (plain, lambda batch: plain(**batch).loss.backward()),
    }
    figures = {}
    for kind in KINDS:
        batches = [real_batches.batch(kind, number, arguments.vocab, arguments.shrink) for number in range(BATCHES)]
        batches = [{name: x.to(device) for name, x in batch.items()} for batch in batches]

        def in_turn(model, run, batches=batches):
            turns = itertools.cycle(batches)
            return lambda: (model.zero_grad(), run(next(turns)))

        times = harness.race({name: in_turn(*each) for name, each in contenders.items()}, arguments.rounds, device)
        figures |= {f"{kind}: {name}": {"ms": each} for name, each in times.items()}
    return figures


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(1000 * time.perf_counter())


def as_text(ids):
    """All words are equally long, or the special ones would be found inside others."""
    return "".join(f"{number:06} " for number in ids[ids > 0].tolist())


def tokenizer_of(vocabulary):
    words = Tokenizer(models.WordLevel({f"{number:06}": number for number in range(vocabulary)}, unk_token="000000"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="000000", eos_token="000001")


def records_of(kind, arguments):
    """Each prompt with its answers, as text."""
    found = {}
    for number in range(BATCHES):
        batch = real_batches.batch(kind, number, arguments.vocab, arguments.shrink)
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
            found.setdefault(as_text(ids[labels < 0]), []).append(as_text(labels))
    return found


def answer_from(records):
    """Stands for ``generate``, whose time is not in question here."""

    def generate(input_ids, **_):
        prompts = list(map(as_text, input_ids))
        answers = [records[prompt][row % len(records[prompt])] for row, prompt in enumerate(prompts)]
        rows = [torch.tensor([*map(int, answer.split()), 1]) for answer in answers]
        return torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(rows, True).to(input_ids.device)], 1)

    return generate


def time_trainer(kind, arguments, device, options):
    """Milliseconds of each step after the first epoch. Without ``options`` it is TRL's own trainer."""
    records, name = records_of(kind, arguments), kind.upper()
    model = harness.llama(arguments, torch.float32)
    columns, parts = {"prompt": list(records)}, {}
    settings = {"per_device_train_batch_size": real_batches.ROWS // (2 if kind == "dpo" else 1)}
    if kind == "grpo":
        parts["reward_funcs"] = lambda completion_ids, **_: [float(len(ids) % 7) for ids in completion_ids]
        settings |= {"num_generations": 4, "max_completion_length": 1024}
    else:
        fields = ["completion"] if kind == "sft" else ["chosen", "rejected"]
        columns |= dict(zip(fields, zip(*records.values(), strict=True), strict=True))
        settings |= {"max_length": None, "padding_free": options is None}
    if kind == "dpo":
        parts["ref_model"] = harness.llama(arguments, torch.float32)
    for each in (model, parts.get("ref_model")) if options is None else ():
        each and each.set_attn_implementation("flash_attention_2")
    settings |= {"num_train_epochs": 1 + arguments.rounds // BATCHES, "save_strategy": "no", "logging_strategy": "no"}
    settings |= {"bf16": device.type == "cuda", "use_cpu": device.type == "cpu", "gradient_checkpointing": False}
    cls, clock = getattr(trl, f"{name}Trainer"), Clock()
    with tempfile.TemporaryDirectory() as folder:
        trainer = (cls if options is None else autotp.trainer(cls, **options))(
            model,
            args=getattr(trl, f"{name}Config")(folder, disable_tqdm=True, **settings),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer_of(arguments.vocab),
            callbacks=[clock],
            **parts,
        )
        trainer.model.generate = answer_from(records)
        trainer.train()
    return {"ms": [after - before for before, after in itertools.pairwise(clock.times[BATCHES - 1 :])]}


def trainers(arguments, device, dtype):
    options = {"tp": arguments.tp, "inductor": device.type == "cuda"}
    contenders = {ON: options, OFF: options | {"compact_tokens": False}}
    if device.type == "cuda" and arguments.tp == 1:
        contenders[TRL_ALONE] = None
    cases = itertools.product(KINDS, contenders.items())
    return {f"{kind}: {name}": time_trainer(kind, arguments, device, each) for kind, (name, each) in cases}


def is_too_slow(figures):
    """Against TRL alone, where that has run."""
    medians = {name: statistics.median(each["ms"]) for name, each in figures.items()}
    least = {kind: factor for kind, factor in LEAST_AGAINST_TRL.items() if f"{kind}: {TRL_ALONE}" in medians}
    return any(medians[f"{kind}: {TRL_ALONE}"] < factor * medians[f"{kind}: {ON}"] for kind, factor in least.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["steps", "trainers"])
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--shrink", type=int, default=2, help="make all rows this many times shorter")
    harness.model_arguments(parser)
    parser.set_defaults(layers=2, hidden=512, mlp=1792, heads=8, kv_heads=4, vocab=2000, rounds=6)
    arguments = parser.parse_args()
    device, has_missed = harness.start(arguments.tp), False
    for part in arguments.parts:
        run = {"steps": steps, "trainers": trainers}[part]
        figures = run(arguments, device, torch.bfloat16 if device.type == "cuda" else torch.float32)
        harness.keep(f"real_data-{part}", figures, device)
        has_missed |= is_too_slow(figures)
    dist.destroy_process_group()
    return has_missed


if __name__ == "__main__":
    raise SystemExit(main())
