"""Diffusion and convolutional models are split with the right gradients, and with no advice to rewrite them."""

import copy

import peft
import pytest
import torch
import transformers
from marks import slow
from testbed import compare

import autotp


def unet(lora=False):
    import diffusers

    blocks = {"down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "layers_per_block": 1}
    blocks["up_block_types"] = ["UpBlock2D", "CrossAttnUpBlock2D"]
    sizes = {"block_out_channels": [12, 24], "cross_attention_dim": 8, "norm_num_groups": 3, "attention_head_dim": 2}
    model = diffusers.UNet2DConditionModel(sample_size=8, **blocks, **sizes)
    if lora:
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["conv1", "conv2", "to_q"], init_lora_weights=False))
    return model, (torch.randn(2, 4, 8, 8), torch.tensor([3, 500]), torch.randn(2, 5, 8))


def autoencoder():
    import diffusers

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = diffusers.AutoencoderKL(block_out_channels=[8, 16], norm_num_groups=4, sample_size=8, **blocks)
    return model, (torch.randn(2, 3, 8, 8),)


def classifier(name, **sizes):
    config = transformers.AutoConfig.for_model(name, hidden_sizes=[32, 64], depths=[1, 2], **sizes)
    return transformers.AutoModelForImageClassification.from_config(config), (torch.randn(4, 3, 32, 32),)


MODELS = {
    "UNet": unet,
    "UNet with LoRA": lambda: unet(lora=True),
    "autoencoder": autoencoder,
    "ResNet": lambda: classifier("resnet", embedding_size=4),
    "RegNet": lambda: classifier("regnet", embedding_size=8, groups_width=4, layer_type="x"),
    "ConvNeXt": lambda: classifier("convnext", num_stages=2, layer_scale_init_value=0.5),
}


def check(name, is_compiled):
    reference, inputs = MODELS[name]()
    plan = autotp.plan(reference, 2)
    assert plan.share < 0.75 and not any("rule" in entry.reason for entry in plan.values()), plan
    model = (autotp.compile if is_compiled else autotp.shard)(copy.deepcopy(reference), 2, inductor=False)
    for each in (model, reference):
        each(*inputs)[0].square().mean().backward()
    compare.assert_same_gradients(model, reference)


@pytest.mark.parametrize(("name", "is_compiled"), [*((name, False) for name in MODELS), slow("UNet", True)])
def test_it_is_split_without_a_slow_path(ranks, name, is_compiled):
    ranks(2, check, name, is_compiled)
