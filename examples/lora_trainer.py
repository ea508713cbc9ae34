"""LoRA with transformers' Trainer. Two lines differ from the script for one device.

torchrun --nproc-per-node 2 examples/lora_trainer.py
"""

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import autotp  # the first

Trainer = autotp.trainer(Trainer, tp=2)  # the second

NAME = "HuggingFaceTB/SmolLM2-135M"

model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), LoraConfig(target_modules="all-linear"))
tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = [tokenizer.encode(f"{n} times {n} is {n * n}.") for n in range(10, 26)]
arguments = TrainingArguments("lora-run", per_device_train_batch_size=4, learning_rate=1e-3, logging_steps=4)

trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in rows])
trainer.train()
trainer.save_model("lora-adapter")
