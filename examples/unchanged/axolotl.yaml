base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: chats/train.jsonl
    type: chat_template
output_dir: axolotl
sequence_len: 128
micro_batch_size: 4
max_steps: 4
save_steps: 2
learning_rate: 0.001
optimizer: adamw_torch
bf16: false
