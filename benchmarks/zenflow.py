"""Fine-tune distilgpt2 with AdamW, offloaded AdamW and ZenFlow. Keeps the losses, and times the optimizers.

python benchmarks/zenflow.py [--steps 120]

The text is Python's own language reference, which ships with the interpreter.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import harness
import torch
import transformers

import autotp


def run(arguments, rows, offload, cls, **options):
    device = rows.device
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2") if not arguments.random else None
    model = model or transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=12, n_embd=1536))
    model = autotp.compile(model.to(device).train(), dtype=torch.bfloat16, offload=offload, inductor=False)
    optimizer = cls(model.parameters(), 5e-5, max_grad_norm=1.0, **options)
    torch.manual_seed(0)
    losses, whole, stalled = [], [], []

    def now():
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    for ids in rows[16:].split(4)[: arguments.steps]:
        start = now()
        loss = model(ids, labels=ids).loss
        loss.backward()
        middle = now()
        optimizer.step()
        optimizer.zero_grad()
        whole.append(now() - start)
        stalled.append(now() - middle)
        losses.append(loss.item())
    with torch.no_grad():
        held_out = model.eval()(rows[:16], labels=rows[:16]).loss.item()
    return {
        "losses": losses,
        "Loss, last 20 steps": statistics.mean(losses[-20:]),
        "Held out": held_out,
        "ms a step": 1000 * statistics.mean(whole[8:]),
        "In the optimizer": 1000 * statistics.mean(stalled[8:]),
        "Waiting for the CPU": 1000 * getattr(optimizer, "waited", sum(stalled)) / len(losses),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--random", action="store_true", help="time a larger, random model on bytes; needs no network")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    text = "\n".join(dict.fromkeys(" ".join(part.split()) for part in "\n\n".join(topics.values()).split("\n\n")))
    tokenizer = None if arguments.random else transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = torch.tensor(tokenizer.encode(text) if tokenizer else list(text.encode()))
    rows = ids[: len(ids) // 64 * 64].view(-1, 64)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    rows = rows.to("cuda" if torch.cuda.is_available() else "cpu")
    results = {
        "AdamW, offloaded": run(arguments, rows, "cpu", autotp.AdamW),
        "ZenFlow": run(arguments, rows, "cpu", autotp.ZenFlow, update_interval=4),
        "ZenFlow, overlapped": run(arguments, rows, "cpu", autotp.ZenFlow, update_interval=4, overlap_step=True),
    }
    harness.keep("zenflow", results, rows.device)


if __name__ == "__main__":
    main()
