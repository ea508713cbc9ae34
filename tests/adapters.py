"""A config for each of PEFT's common methods."""

import peft

TARGETS = ["q_proj", "v_proj", "o_proj", "down_proj"]
METHODS = {
    "LoRA": lambda: peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    "DoRA": lambda: peft.LoraConfig(target_modules=TARGETS, use_dora=True),
    "PiSSA": lambda: peft.LoraConfig(target_modules=TARGETS, init_lora_weights="pissa"),
    "modules to save": lambda: peft.LoraConfig(target_modules=TARGETS, modules_to_save=["lm_head", "norm"]),
    "embeddings": lambda: peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    "tokens": lambda: peft.LoraConfig(target_modules=TARGETS, trainable_token_indices=[1, 5, 70]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prompt with an encoder": lambda: peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8
    ),
    "IA3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "experts": lambda: peft.LoraConfig(target_modules=[], target_parameters=["gate_up_proj", "down_proj"]),
}
