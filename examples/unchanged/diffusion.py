"""A diffusers UNet with a moving average, or with LoRA. Usage: diffusion.py UNET FOLDER [lora] [resume]"""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMScheduler, UNet2DConditionModel
from diffusers.training_utils import EMAModel
from peft import LoraConfig

name, folder, *words = sys.argv[1:]
accelerator = Accelerator()
set_seed(0)
unet, noising = UNet2DConditionModel.from_pretrained(name), DDPMScheduler()
if "lora" in words:
    unet.requires_grad_(False)
    unet.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v", "to_out.0"]))
trained = [parameter for parameter in unet.parameters() if parameter.requires_grad]
unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(trained, lr=1e-3, eps=1e-4))
average = EMAModel(trained, decay=0.5)
accelerator.register_for_checkpointing(average)


def save(models, weights, path):
    if accelerator.is_main_process:
        for model in models:
            (model.save_lora_adapter if "lora" in words else model.save_pretrained)(f"{path}/unet")


def loss_at(step):
    """Each step has its own random latents, texts and noise, of which a process takes its rows."""
    generator, config = torch.Generator().manual_seed(step), accelerator.unwrap_model(unet).config
    latents, noise = torch.randn(2, 4, config.in_channels, config.sample_size, config.sample_size, generator=generator)
    texts = torch.randn(4, 5, config.cross_attention_dim, generator=generator)
    batch = latents, noise, texts, torch.randint(1000, (4,), generator=generator)
    own = slice(accelerator.process_index, None, accelerator.num_processes)
    latents, noise, texts, times = (each[own].to(accelerator.device) for each in batch)
    return F.mse_loss(unet(noising.add_noise(latents, noise, times), times, texts).sample, noise)


accelerator.register_save_state_pre_hook(save)
if "resume" in words:
    accelerator.load_state(f"{folder}/middle")
    average.to(accelerator.device)
for step in range(2 if "resume" in words else 0, 4):
    accelerator.backward(loss_at(step))
    optimizer.step()
    optimizer.zero_grad()
    average.step(trained)
    if step == 1:
        accelerator.save_state(f"{folder}/middle")
        assert Path(folder, "middle", "unet").exists()

average.copy_to(trained)
with torch.no_grad():
    loss = accelerator.reduce(loss_at(9), "mean").item()
if accelerator.is_main_process:
    model = accelerator.unwrap_model(unet)
    (model.save_lora_adapter if "lora" in words else model.save_pretrained)(f"{folder}/final")
    Path(folder, "result.json").write_text(json.dumps(loss))
