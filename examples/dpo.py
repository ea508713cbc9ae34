"""Teach a model to prefer short answers, with TRL's DPO. Run: torchrun --nproc-per-node 2 examples/dpo.py"""

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import autotp

DPOTrainer = autotp.trainer(DPOTrainer)

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
rows = [
    {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "chosen": [{"role": "assistant", "content": f"{a + b}"}],
        "rejected": [{"role": "assistant", "content": f"The sum of {a} and {b} is {a + b}."}],
    }
    for a in range(1, 7)
    for b in range(1, 5)
]
model = autotp.from_pretrained(NAME, tp=2, dtype=torch.float32)  # no rank loads either whole
reference = autotp.from_pretrained(NAME, tp=2, dtype=torch.float32)
args = DPOConfig(
    "dpo", per_device_train_batch_size=4, num_train_epochs=1, learning_rate=1e-5, logging_steps=1, bf16=False
)
trainer = DPOTrainer(model, reference, args, train_dataset=Dataset.from_list(rows))
trainer.train()  # rewards/margins rises
trainer.save_model()
