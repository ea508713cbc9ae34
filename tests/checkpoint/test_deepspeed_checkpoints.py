"""Checkpoints that DeepSpeed 0.20.3 wrote resume here, and give its own next steps."""

import json
import os
import shutil
import types
from pathlib import Path
from unittest import mock

import pytest
import stored
import torch
import transformers
from safetensors.torch import load_file
from testbed import compare

import autotp
from autotp import UsageError
from autotp.checkpoint.boxes import Box
from autotp.checkpoint.deepspeed.joining import Joiner
from autotp.checkpoint.loading import open_checkpoint
from autotp.checkpoint.stored import Stored

DATA = stored.unpacked("deepspeed-checkpoints")
LLAMAS = ["llama-zero1-tp2", "llama-zero2-dp2", "llama-zero3-dp2"]


def empty(case, **changes):
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(DATA / case, **changes)
    )


def resume(case, form, tp, stage):
    expected, losses = (
        load_file(DATA / case / "expected.safetensors"),
        json.loads((DATA / case / "expected.json").read_text())["next_losses"],
    )
    model = autotp.shard(empty(case), tp, zero=stage)
    optimizer, topology = (
        (autotp.AdamW if stage else torch.optim.AdamW)(model.parameters(), lr=9.0),
        autotp.topology(model),
    )
    assert autotp.load(DATA / case / form, model, optimizer)["global_steps"] == 3
    for name, p in model.named_parameters():
        assert autotp.get_full_param(p).equal(expected[f"weights/{name}"])
        assert all(
            autotp.get_full_state(optimizer, p, key).equal(expected[f"{key}/{name}"])
            for key in ("exp_avg", "exp_avg_sq")
        )
    for step, loss in zip((4, 5), losses, strict=True):
        ids = expected[f"input_ids/step{step}"].chunk(topology.dp)[topology.dp_rank]
        mean = compare.step(model, {"input_ids": ids, "labels": ids}) / 2
        torch.distributed.all_reduce(mean)
        optimizer.step()
        assert mean.item() == pytest.approx(loss, rel=1e-6)
        for name, weight in model.state_dict().items():
            torch.testing.assert_close(weight, expected[f"weights_after_step{step}/{name}"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("tp", "stage"), [(2, 0), (1, 3)])
@pytest.mark.parametrize("form", ["raw", "universal"])
@pytest.mark.parametrize("case", LLAMAS)
def test_the_next_two_steps_are_deepspeeds(ranks, case, form, tp, stage):
    ranks(2, resume, case, form, tp, stage)


def engine_for(case):
    """As in data/make_deepspeed.py: two groups, a frozen weight and a schedule."""
    model = empty(case)
    model.model.norm.requires_grad_(False)
    groups = [
        {"params": [p for p in model.parameters() if p.requires_grad and (p.ndim > 1) == wide]}
        for wide in (False, True)
    ]
    schedule = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 8, "warmup_type": "linear"}}
    config = {"optimizer": {"type": "AdamW", "params": {"lr": 1}}, "scheduler": schedule, "gradient_clipping": 0}
    config["bf16"] = {"enabled": "bf16" in case}
    return autotp.initialize(model=model, model_parameters=groups, config=config, inductor=False)[0]


def losses_of(engine, batches):
    losses = []
    with torch.compiler.set_stance("force_eager"):
        for ids in batches:
            losses.append(engine.backward(engine(ids, labels=ids).loss).detach())
            engine.step()
    return torch.stack(losses)


@pytest.mark.parametrize("form", ["raw", "universal"])
@pytest.mark.parametrize("case", sorted({path.name for path in DATA.iterdir()} - set(LLAMAS)))
def test_groups_ties_frozen_and_fused_weights(case, form):
    engine, expected = engine_for(case), load_file(DATA / case / "expected.safetensors")
    if (case, form) == ("round-robin-dp3", "universal"):
        with pytest.raises(UsageError, match="round_robin_gradients"):
            engine.load_checkpoint(DATA / case / form)
        return
    path, state = engine.load_checkpoint(DATA / case / form)
    assert (Path(path).name, state["epoch"], engine.global_steps) == ("global_step3", 7, 3)
    compare.assert_close(
        losses_of(engine, expected["ids"]), expected["losses"], tolerance=2**-8 if "bf16" in case else 1e-6
    )


def test_the_engine_saves_and_resumes(tmp_path):
    (engine, resumed), batches = (engine_for("bf16-zero2-dp2") for _ in range(2)), torch.randint(37, (4, 2, 8))
    with pytest.warns(match="no checkpoint"):
        assert engine.load_checkpoint(tmp_path) == (None, None)
    losses_of(engine, batches[:2])
    engine.save_checkpoint(tmp_path, client_state={"epoch": 1})
    assert resumed.load_checkpoint(tmp_path) == (str(tmp_path / "global_step2"), {"epoch": 1, "global_steps": 2})
    assert losses_of(resumed, batches[2:]).equal(losses_of(engine, batches[2:]))
    for name, read in (("pytorch_model.bin", torch.load), ("model.safetensors", load_file)):
        engine.save_16bit_model(tmp_path, name)
        torch.testing.assert_close(
            read(tmp_path / name), {k: x.bfloat16() for k, x in engine.module.state_dict().items()}, rtol=0, atol=0
        )


@pytest.mark.parametrize("padding", [0, 27])
def test_a_padded_vocabulary(tmp_path, padding):
    shutil.copytree(DATA / LLAMAS[0] / "universal" / "global_step3", tmp_path, dirs_exist_ok=True)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        whole = torch.load(tmp_path / "zero" / name / "fp32.pt")["param"]
        padded = torch.nn.functional.pad(whole, (0, 0, 0, padding))
        torch.save({"param": padded, "vocab_tensor": True, "cat_dim": 0}, tmp_path / "zero" / name / "fp32.pt")
    autotp.load(tmp_path, model := empty(LLAMAS[0], vocab_size=104))
    assert model.model.embed_tokens.weight.equal(torch.nn.functional.pad(whole, (0, 0, 0, 3)))


@pytest.mark.parametrize(
    ("info", "rows"),
    [
        ({"parameter_with_2_sub_params_cat_dim_0": ["w"]}, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (
            {"parameter_with_sub_params": [{"patterns": ["w"], "shape": (2, -1), "partition_dim": 0}]},
            [[0, 1, 4, 5], [2, 3, 6, 7]],
        ),
        (
            {"parameter_with_sub_params": [{"patterns": ["w"], "shape": ((4, 2, 2), 3), "partition_dim": 0}]},
            [[0, 1, 4, 6], [2, 3, 5, 7]],
        ),
        (
            {
                "parameter_with_sub_params": [{"patterns": ["w"], "shape": ((5, 3), 3), "partition_dim": 0}],
                "sub_param_shard_widths": {"w": [[3, 2], [2, 1]]},
            },
            [[0, 1, 2, 5, 6], [3, 4, 7]],
        ),
        ({"vocabulary_parameter_patterns": ["w"], "original_vocab_size": 8}, [[0, 1, 2, 3, 4], [5, 6, 7, 0, 0]]),
    ],
)
def test_older_descriptions_of_tp_pieces(info, rows):
    whole = torch.randn(8, 3)
    pieces = [Stored.of(whole[each]) for each in rows]
    assert Joiner(info, 2).join("w", pieces, "fp32").whole().equal(whole)


@pytest.mark.parametrize("case", LLAMAS)
def test_a_raw_checkpoint_is_read_in_slices(case):
    name = "model.layers.0.mlp.down_proj.weight"
    stored = open_checkpoint(DATA / case / "raw").state[name]["exp_avg"]
    with mock.patch.object(Stored, "whole", side_effect=AssertionError("it was put together")):
        parts = [(box, read()) for box, read in stored.all_parts]
    expected = load_file(DATA / case / "expected.safetensors")[f"exp_avg/{name}"]
    assert all(values.equal(expected[Box.whole(stored.shape).selector(box)]) for box, values in parts)
    assert all(values.untyped_storage().nbytes() > values.nbytes for _, values in parts)  # views of the files


def test_a_missing_file_is_named_and_no_code_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (os.devnull, str(tmp_path / "ran"))

    shutil.copytree(DATA / LLAMAS[1] / "raw" / "global_step3", tmp_path, dirs_exist_ok=True)
    file = tmp_path / "mp_rank_00_model_states.pt"
    torch.save(torch.load(file) | {"args": types.SimpleNamespace(seed=3), "payload": Payload()}, file)
    assert autotp.load(tmp_path, empty(LLAMAS[1]))["args"].seed == 3 and not (tmp_path / "ran").exists()
    (tmp_path / "zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
    with pytest.raises(UsageError, match=r"zero_pp_rank_1_mp_rank_00_optim_states\.pt: No such file"):
        autotp.load(tmp_path, empty(LLAMAS[1]))
