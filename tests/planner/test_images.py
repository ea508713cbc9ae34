"""Planning ends whatever guessed values drive, and reaches towers and denoisers without example inputs."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from testbed import compare, pipelines
from torch import nn

import autotp
from autotp.runtime.context import coordinator_of


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        while x.sum().long().item() != 7:
            pass
        return self.layer(x)


def test_a_loop_that_no_guess_ends(monkeypatch):
    monkeypatch.setattr("autotp.planner.recording._MOST_GUESSES", 50)
    with torch.device("meta"), pytest.raises(autotp.UsageError, match="loops over values that planning can only guess"):
        autotp.plan(Counting(), 2)


def vision_language():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    sizes = {"hidden_size": 32, "intermediate_size": 48}
    text = sizes | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64}
    vision = sizes | {"depth": 2, "num_heads": 4, "out_hidden_size": 32, "fullatt_block_indexes": [1], "patch_size": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": rope}, vision_config=vision | {"window_size": 8}, image_token_id=60
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def test_both_towers_are_split():
    plan = autotp.plan(vision_language(), 2)
    for name in ("language_model.layers.0.mlp.up_proj", "visual.blocks.0.mlp.up_proj", "visual.blocks.1.attn.qkv"):
        assert plan[f"model.{name}.weight"].placement.cut, plan[f"model.{name}.weight"].reason


def with_an_image():
    reference, ids = vision_language(), torch.tensor([[3, 60, 60, 60, 60, 5, 6]])
    batch = {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == 60).int()}
    batch |= {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    with warnings.catch_warnings(action="ignore", category=autotp.SlowPathWarning):
        compare.assert_same_step(compare.compiled_copy(reference), reference, batch)


@pytest.mark.slow
def test_a_step_with_an_image(ranks):
    ranks(2, with_an_image)


def one_micro_batch_has_the_image():
    reference, ids = vision_language(), torch.tensor([[3, 60, 60, 60, 60, 5, 6]])
    image = {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == 60).int()}
    image |= {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    text = {"input_ids": ids[:, :5] % 7, "labels": ids[:, :5] % 7}
    model = autotp.shard(copy.deepcopy(reference), pp=2)
    for batches in ([text, text], [text, image, text], [image, text]):
        model.zero_grad()
        (loss := model(micro_batches=batches).loss).backward()
        compare.assert_close(loss, pipelines.accumulate(reference, batches))
        compare.assert_same_gradients(model, reference)


def test_a_pipeline_with_an_image_in_some_micro_batches(ranks):
    ranks(2, one_micro_batch_has_the_image)


def one_rank_has_the_image(recomputes, frozen_tower):
    reference, ids = vision_language(), torch.tensor([[3, 60, 60, 60, 60, 5, 6]])
    reference.model.visual.requires_grad_(not frozen_tower)
    if recomputes:
        reference.gradient_checkpointing_enable()
    image = {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == 60).int()}
    image |= {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    text = dict.fromkeys(("input_ids", "labels"), ids % 7)
    model = autotp.shard(copy.deepcopy(reference), zero=3)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    for batches in [(image, text), (text, image), (text, text), (image, text), (image, image), (text, image)]:
        model(**batches[dist.get_rank()]).loss.backward()
        for batch in batches:
            (reference(**batch).loss / 2).backward()
        compare.assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    weights = {name: coordinator_of(model).weight_of(parameter) for name, parameter in model.named_parameters()}
    assert all((weight.copy is not None) == ("visual" in name) for name, weight in weights.items())


@pytest.mark.parametrize(("recomputes", "frozen_tower"), [(False, False), (True, False), (True, True)])
def test_at_stage_3_one_rank_may_have_an_image_and_another_none(ranks, recomputes, frozen_tower):
    ranks(2, one_rank_has_the_image, recomputes, frozen_tower)


DENOISERS = {
    "UNet2DConditionModel": {
        **{"sample_size": 8, "block_out_channels": (32, 32), "layers_per_block": 1, "cross_attention_dim": 16},
        **{"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "attention_head_dim": 4},
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    },
    "FluxTransformer2DModel": {
        **{"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16},
        **{
            "num_attention_heads": 2,
            "joint_attention_dim": 32,
            "pooled_projection_dim": 8,
            "axes_dims_rope": (4, 4, 8),
        },
    },
    "SD3Transformer2DModel": {
        **{"sample_size": 8, "in_channels": 4, "num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 4},
        **{"joint_attention_dim": 16, "caption_projection_dim": 32, "pooled_projection_dim": 8, "out_channels": 4},
    },
    "DiTTransformer2DModel": {"sample_size": 8, "num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 4},
}


@pytest.mark.parametrize("name", DENOISERS)
def test_a_denoiser_needs_no_example(name):
    model = getattr(pytest.importorskip("diffusers"), name)(**DENOISERS[name])
    plan = autotp.plan(model, 2)
    queries = [entry for key, entry in plan.items() if key.endswith("to_q.weight")]
    assert queries[0].placement.cut, queries[0].reason


def with_padding_and_two_images():
    """The rows begin with the same ids and have different images, so nothing is shared."""
    reference, ids = vision_language(), torch.tensor([[3, 60, 60, 60, 60, *range(5, 40)]] * 2)
    mask = (torch.arange(40) < torch.tensor([[40], [8]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where((mask == 1) & (ids != 60), -100)}
    batch |= {"mm_token_type_ids": (ids == 60).int(), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    batch |= {"pixel_values": torch.randn(32, 24)}
    model = compare.compiled_copy(reference, compact_tokens=True)
    with warnings.catch_warnings(action="ignore", category=autotp.SlowPathWarning):
        compare.assert_same_step(model, reference, batch)
    rows = {event.shapes()[0][0] for event in compare.profiled(lambda: model(**batch), "aten::mm")}
    assert 48 in rows and 80 not in rows


@pytest.mark.slow
def test_compact_tokens_beside_images(ranks):
    ranks(2, with_padding_and_two_images)
