"""A loop for Accelerate, whose main process saves alone. Usage: with_accelerate.py MODEL FOLDER [resume]"""

import json
import sys
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import gather_object, set_seed
from torch.utils.data import DataLoader

name, folder, *resume = sys.argv[1:]
accelerator = Accelerator()
set_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
rows = torch.randint(100, (21, 12))
training, held_out = (DataLoader(part, 4 // accelerator.num_processes) for part in (rows[:16], rows[16:]))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)
scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 5 * accelerator.num_processes)
model, optimizer, scheduler, training, held_out = accelerator.prepare(model, optimizer, scheduler, training, held_out)
if resume:
    accelerator.load_state(f"{folder}/middle")
    training = accelerator.skip_first_batches(training, 2)

for step, ids in enumerate(training, 3 if resume else 1):
    accelerator.backward(model(input_ids=ids, labels=ids).loss)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if step == 2 and accelerator.is_main_process:
        accelerator.save_state(f"{folder}/middle")

with torch.no_grad():
    scores = [accelerator.gather_for_metrics(model(input_ids=ids).logits[:, -1, 0]) for ids in held_out]
assert gather_object([accelerator.process_index]) == list(range(accelerator.num_processes))
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(f"{folder}/final")
    Path(folder, "result.json").write_text(json.dumps(torch.cat(scores).tolist()))
accelerator.end_training()
