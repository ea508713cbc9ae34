"""A subclass of transformers' Trainer. Usage: with_trainer.py MODEL FOLDER [resume]"""

import json
import sys
from pathlib import Path

import torch
import transformers
from accelerate import PartialState

name, folder, *resume = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
rows = [tokenizer(f"{n} times {n} is {n * n}" + ", truly" * (n % 4)) for n in range(21)]


class Trainer(transformers.Trainer):
    def log(self, logs, *args, **kwargs):
        super().log(logs | {"parameters": self.model.num_parameters()}, *args, **kwargs)


rows_a_process = 4 // PartialState().num_processes
arguments = transformers.TrainingArguments(
    folder,
    per_device_train_batch_size=rows_a_process,
    per_device_eval_batch_size=rows_a_process,
    max_steps=4,
    save_steps=2,
    learning_rate=1e-3,
    adam_epsilon=1e-4,
)
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = Trainer(model, arguments, collator, train_dataset=rows[:16], eval_dataset=rows[16:])
trainer.train(f"{folder}/checkpoint-2" if resume else None)
loss = trainer.evaluate()["eval_loss"]
trainer.save_model(f"{folder}/final")
if trainer.is_world_process_zero():
    Path(folder, "result.json").write_text(json.dumps(loss))
