"""A checkpoint and a plan that the released commit wrote open whole. tests/data/make_released.py made them."""

import copy
import json
import math

import pytest
import stored
import torch
import torch.distributed as dist
import transformers
from data import make_rank_states
from safetensors.torch import load_file
from testbed import compare

import autotp

FILES = stored.unpacked("released-b4c5a9f")
GROUPS = [  # after three steps of a schedule that halves the rate every second step
    {"lr": 0.005, "initial_lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.95), "eps": 1e-4},
    {"lr": 0.01, "initial_lr": 0.02, "weight_decay": 0.0, "betas": (0.8, 0.95), "eps": 1e-4},
]


def untrained():
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(FILES))
    model.register_buffer("rows_seen", torch.zeros((), dtype=torch.int64))
    return model


def resume(cls, **options):
    """The checkpoint was saved at tp=2 and dp=2, at stage 3 and in bfloat16."""
    model = autotp.shard(untrained(), **options) if options else untrained()
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    optimizer = cls([{"params": matrices}, {"params": vectors}])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 99)
    extra = autotp.load(FILES / "checkpoint", model, optimizer, scheduler=scheduler)

    assert extra.pop("order").equal(torch.arange(3))
    assert extra == {"step": 3, "seen": {1, 2}, "best": (math.inf, b"\0")}
    assert (scheduler.last_epoch, scheduler.step_size, scheduler.gamma) == (3, 2, 0.5)
    for group, settings in zip(optimizer.param_groups, GROUPS, strict=True):
        assert {key: group[key] for key in settings} == settings
    expected = load_file(FILES / "expected.safetensors")
    ids, next_losses = expected.pop("ids"), expected.pop("next_losses")
    loaded = {f"weights/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        assert autotp.get_full_state(optimizer, parameter, "step") == 3
        for key in ("exp_avg", "exp_avg_sq"):
            loaded[f"{key}/{name}"] = autotp.get_full_state(optimizer, parameter, key)
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert model.rows_seen == 12

    for loss in next_losses:  # every rank takes all the rows
        compare.assert_close(compare.step(model, {"input_ids": ids, "labels": ids}), loss, tolerance=2**-9)
        optimizer.step()
        scheduler.step()


def test_the_released_checkpoint_opens_in_one_plain_process():
    resume(torch.optim.AdamW)


@pytest.mark.parametrize(
    ("world", "tp", "stage"), [(3, 3, 0), (2, 1, 2), pytest.param(4, 2, 3, marks=pytest.mark.slow)]
)
def test_the_released_checkpoint_opens_on_ranks(ranks, world, tp, stage):
    ranks(world, resume, autotp.AdamW, tp=tp, zero=stage, dtype=torch.bfloat16)


@pytest.mark.parametrize(("world", "tp"), [(2, 1), pytest.param(4, 2, marks=pytest.mark.slow)])
def test_the_released_checkpoint_opens_on_stages(ranks, world, tp):
    ranks(world, resume, autotp.AdamW, tp=tp, pp=2, dtype=torch.bfloat16)


def test_the_released_plan_opens_whole():
    plan = autotp.Plan.load(FILES / "plan.json")
    entries = {name: [entry.style, entry.dim, entry.pieces] for name, entry in plan.items()}
    assert json.loads(json.dumps(entries)) == json.loads((FILES / "plan-entries.json").read_text())
    assert plan["model.layers.0.self_attn.qkv_proj.weight"].pieces == [[(0, 12), (24, 32)], [(12, 32)]]
    assert plan["model.layers.1.mlp.gate_up_proj.weight"].style == "replicated"


def train_by_the_plan():
    reference = untrained()
    model = autotp.shard(copy.deepcopy(reference), dist.get_world_size(), plan=FILES / "plan.json")
    assert autotp.get_local_param(model.model.layers[0].self_attn.qkv_proj.weight).shape == (20, 24)
    assert autotp.get_local_param(model.model.layers[1].mlp.gate_up_proj.weight).shape == (44, 24)
    ids = load_file(FILES / "expected.safetensors")["ids"]
    for _ in range(2):
        compare.assert_same_step(model, reference, {"input_ids": ids, "labels": ids})
        for each in (model, reference):
            torch.optim.SGD(each.parameters(), 0.1).step()
    compare.assert_same_weights(model, reference)


def test_the_released_plan_trains(ranks):
    ranks(2, train_by_the_plan)


def check_optimizer_state_of_each_rank(folder):
    for setting, options in make_rank_states.SETTINGS.items():
        for name, cls in make_rank_states.OPTIMIZERS.items():
            saved = [torch.load(folder / f"{setting} {name} {rank}.pt") for rank in range(2)]
            model = autotp.shard(make_rank_states.build(), **options)
            optimizer, own = cls(model.parameters()), saved[dist.get_rank()]
            with pytest.raises(autotp.UsageError, match="holds only the part of"):
                optimizer.load_state_dict(saved[0]["optimizer"])
            with pytest.raises(autotp.UsageError, match="holds only the part of"):
                cls(make_rank_states.build().parameters()).load_state_dict(own["optimizer"])
            model.load_state_dict(own["model"])
            optimizer.load_state_dict(own["optimizer"])
            torch.testing.assert_close(optimizer.state_dict()["state"], own["whole state"], rtol=0, atol=0)
            make_rank_states.train(model, optimizer)
            torch.testing.assert_close(dict(model.state_dict()), own["later"])


def test_the_optimizer_state_that_each_rank_saved_loads_on_that_rank(ranks):
    ranks(2, check_optimizer_state_of_each_rank, stored.unpacked("rank-states-1494aa4"))
