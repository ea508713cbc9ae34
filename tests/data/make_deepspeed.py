"""Write further checkpoints into build/deepspeed/ with DeepSpeed itself, each with its next three batches and losses.

DS_ACCELERATOR=cpu torchrun --nproc-per-node RANKS tests/data/make_deepspeed.py CASE

Then add the new folder to deepspeed-checkpoints.tar.xz.
"""

import subprocess
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

SCHEDULE = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 8, "warmup_type": "linear"}}
FUSED = {
    "use_default_specs": False,
    "layer_specs": [
        {"patterns": [".*gate_up_proj.weight"], "partition_type": "column", "shape": [2, -1], "partition_dim": 0},
        {"patterns": [".*down_proj.weight"], "partition_type": "row"},
    ],
}
CASES = {  # ranks, architecture, tied, DeepSpeed's settings
    "round-robin-dp3": (3, "llama", True, {"zero_optimization": {"stage": 2, "round_robin_gradients": True}}),
    "fused-zero3-tp2-dp2": (
        4,
        "phi3",
        False,
        {
            "zero_optimization": {"stage": 3, "sub_group_size": 200},
            "tensor_parallel": {"autotp_size": 2, "partition_config": FUSED},
        },
    ),
    "tied-zero3-dp3": (3, "llama", True, {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}),
    "aligned-zero1-tp2-dp2": (
        4,
        "qwen2",
        True,
        {"zero_optimization": {"stage": 1, "parameter_alignment": True}, "tensor_parallel": {"autotp_size": 2}},
    ),
    "bf16-zero2-dp2": (2, "llama", False, {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}),
}


def build(architecture, tied):
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 37, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": tied}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, num_hidden_layers=1, **sizes, **tokens)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.model.norm.weight.data.normal_(1, 0.1)
    model.model.norm.requires_grad_(False)
    trained = [p for p in model.parameters() if p.requires_grad]
    return model, [
        {"params": [p for p in trained if (p.ndim > 1) == wide], "weight_decay": 0.1 * wide} for wide in (True, False)
    ]


def main(case):
    _, architecture, tied, settings = CASES[case]
    out, (model, groups) = Path("build", "deepspeed", case), build(architecture, tied)
    model.config.save_pretrained(out)
    optimizer = {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4}}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "optimizer": optimizer,
        "scheduler": SCHEDULE,
    }
    engine = deepspeed.initialize(model=model, model_parameters=groups, config=config | settings)[0]
    batches, losses = torch.randint(37, (6, 2, 8), generator=torch.Generator().manual_seed(0)), []
    for step, ids in enumerate(batches):  # every rank sees the same rows
        if step == 3:
            engine.save_checkpoint(out / "raw", client_state={"epoch": 7})
        losses.append(engine(ids, labels=ids).loss)
        engine.backward(losses[-1])
        engine.step()
    dist.barrier()
    if dist.get_rank() == 0:
        save_file(
            {"ids": batches[3:].clone(), "losses": torch.stack(losses[3:]).detach()}, out / "expected.safetensors"
        )
        folders = ["--input_folder", out / "raw/global_step3", "--output_folder", out / "universal/global_step3"]
        subprocess.check_call([sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--no_strict", *folders])
        for script in out.rglob("*.py"):
            script.unlink()


if __name__ == "__main__":
    main(sys.argv[1])
