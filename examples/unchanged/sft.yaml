# For TRL's command line. The folder `chats` has train.jsonl and test.jsonl.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: chats
output_dir: sft
per_device_train_batch_size: 4
per_device_eval_batch_size: 2
max_steps: 4
save_steps: 2
eval_strategy: steps
eval_steps: 4
learning_rate: 0.001
adam_epsilon: 0.0001
bf16: false
