"""Teach a model to answer in digits, with TRL's GRPO. Run: torchrun --nproc-per-node 2 examples/grpo.py"""

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import autotp

GRPOTrainer = autotp.trainer(GRPOTrainer, tp=2)


def share_of_digits(completions, **_):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


rows = [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}]} for a in range(1, 7) for b in range(1, 5)]
sizes = {"per_device_train_batch_size": 8, "num_generations": 8, "max_completion_length": 6, "max_steps": 10}
args = GRPOConfig("grpo", **sizes, learning_rate=2e-5, logging_steps=1, bf16=False)
trainer = GRPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", share_of_digits, args, Dataset.from_list(rows))
trainer.train()  # reward rises
trainer.save_model()
