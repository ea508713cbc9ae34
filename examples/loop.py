"""A plain PyTorch loop with tensor parallelism, ZeRO-3, bfloat16 and a checkpoint that resumes on any topology.

torchrun --nproc-per-node 4 examples/loop.py

Four ranks make two tp groups, so dp is 2, and ZeRO shards each piece of the model over those two.
"""

import os

import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import autotp

NAME, FOLDER = "HuggingFaceTB/SmolLM2-135M", "loop-checkpoint"

model = autotp.from_pretrained(NAME, tp=2, zero=3, dtype=torch.bfloat16).train()
where = autotp.topology(model)
optimizer = autotp.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0)
done = autotp.load(FOLDER, model, optimizer)["epochs"] if os.path.exists(FOLDER) else 0

text = " ".join(f"{n} times {n} is {n * n}." for n in range(20))
rows = torch.tensor(AutoTokenizer.from_pretrained(NAME).encode(text)[:128]).view(-1, 16)
sampler = autotp.sampler(model, rows)

for epoch in range(done, done + 2):
    for ids in DataLoader(rows, batch_size=2, sampler=sampler):
        loss = model(input_ids=ids.to(model.device), labels=ids.to(model.device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if where.tp_rank == 0:
        print(f"epoch {epoch}, dp rank {where.dp_rank}: loss {loss.item():.3f}")
    autotp.save(FOLDER, model, optimizer, extra={"epochs": epoch + 1})
