"""Batches of random tokens with the lengths of real fine-tuning data, padded as the trainers pad them.

``lengths.json`` has the number of tokens in each record's prompt and answers, by SmolLM2's tokenizer. Those of SFT are
counted in Alpaca-GPT4, and those of DPO in DPO-En-Zh-20k, both as sampled in hiyouga/LLaMA-Factory. Those of GRPO are
counted in the four model solutions to each GSM8K question in openai/grade-school-math.
"""

import json
from pathlib import Path

import torch

from . import compare

LENGTHS = json.loads(Path(__file__).with_name("lengths.json").read_text())
ROWS = 8
IGNORED = -100


def batch_from(records, vocabulary, pads_prompts=False, seed=0):
    """A row for each answer of each ``(prompt, answers)``, which are lengths. The labels are on the answers."""
    generator = torch.Generator().manual_seed(seed)
    longest_prompt = max(prompt for prompt, _ in records)
    rows = []
    for prompt, answers in records:
        start = longest_prompt - prompt if pads_prompts else 0
        prompt_ids = torch.randint(3, vocabulary, (prompt,), generator=generator)
        rows += [(start, prompt_ids, torch.randint(3, vocabulary, (each,), generator=generator)) for each in answers]
    ids = torch.zeros(len(rows), max(start + len(prompt) + len(answer) for start, prompt, answer in rows)).long()
    labels = torch.full_like(ids, IGNORED)
    for row, (start, prompt, answer) in enumerate(rows):
        end = start + len(prompt) + len(answer)
        ids[row, start:end], labels[row, end - len(answer) : end] = torch.cat([prompt, answer]), answer
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def batch(kind, number, vocabulary, shrink=1):
    """Eight rows of ``"sft"``, ``"dpo"`` or ``"grpo"``. With ``shrink`` they are that many times shorter."""
    count = ROWS // len(LENGTHS[kind][0][1])
    records = LENGTHS[kind][number * count % len(LENGTHS[kind]) :][:count]
    records = [(-(-prompt // shrink), [-(-each // shrink) for each in answers]) for prompt, answers in records]
    return batch_from(records, vocabulary, pads_prompts=kind == "grpo", seed=number)


def distinct_tokens(batch):
    """Each different beginning of a row that ends in a real token."""
    rows = zip(batch["input_ids"].tolist(), batch["attention_mask"].tolist(), strict=True)
    return len({tuple(ids[: column + 1]) for ids, mask in rows for column, is_real in enumerate(mask) if is_real})


def multiplications(model, batch):
    """In the products of a step on this rank, without attention's."""
    events = compare.profiled(lambda: compare.step(model, batch), r"aten::(add|_grouped_)?mm$")
    pairs = zip(events, [*events[1:], None], strict=True)
    return sum(compare.multiplications_in(a) for a, b in pairs if b is None or b.start_ns() >= a.end_ns())


def needed_multiplications(reference, batch):
    """Those of the plain model, if it computed each distinct token once, and its head only where there is a label."""
    positions = batch["input_ids"].numel()
    head = 3 * reference.get_output_embeddings().weight.numel()
    in_blocks = multiplications(reference, batch) / positions - head
    return in_blocks * distinct_tokens(batch) + head * int((batch["labels"] != IGNORED).sum())
