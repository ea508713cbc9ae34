"""sentence-transformers, with negatives from all processes. Usage: sentence_pairs.py MODEL FOLDER [resume]"""

import json
import sys
from pathlib import Path

from accelerate import PartialState
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.evaluation import TripletEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

name, folder, *resume = sys.argv[1:]
model = SentenceTransformer(name)
questions, answers = [f"{n} times {n}?" for n in range(16)], [f"it is {n * n}" for n in range(16)]
arguments = SentenceTransformerTrainingArguments(
    folder,
    per_device_train_batch_size=4 // PartialState().num_processes,
    max_steps=4,
    save_steps=2,
    eval_strategy="steps",
    eval_steps=2,
    learning_rate=1e-3,
    adam_epsilon=1e-4,
)
trainer = SentenceTransformerTrainer(
    model,
    arguments,
    Dataset.from_dict({"question": questions, "answer": answers}),
    loss=MultipleNegativesRankingLoss(model, gather_across_devices=True),
    evaluator=TripletEvaluator(questions[:7], answers[:7], answers[7:14]),
)
trainer.train(f"{folder}/checkpoint-2" if resume else None)
accuracy = trainer.evaluate()["eval_cosine_accuracy"]
trainer.save_model(f"{folder}/final")
if trainer.is_world_process_zero():
    Path(folder, "result.json").write_text(json.dumps(accuracy))
