"""Whole programs on a GPU: the command line, generation from a CUDA graph, and scripts under offload."""

import copy
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from testbed import compare

import autotp

pytestmark = pytest.mark.gpu


def test_the_command_trains_a_pretrained_model(tmp_path):
    command = [sys.executable, "-m", "autotp", "train", "HuggingFaceTB/SmolLM2-135M", "--tp", "2", "--dtype", "bf16"]
    short = ["--steps", "2", "--batch-size", "2", "--seq-len", "16", "--log", tmp_path / "log"]
    environment = os.environ | {"USE_HUB_KERNELS": "YES"}  # transformers' default, which the command must not follow
    result = subprocess.run([*command, *short], env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0 and "SlowPathWarning" not in result.stderr, result.stderr[-3000:]
    records = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert len(records) == 2
    for record in records:  # random weights would have a loss of 10.8
        assert record["loss"] < 6 and 0 < record["grad_norm"] < 100 and not record["skipped"]
        assert 1e9 < record["memory_bytes"] < 2e9  # half of the weights, with masters and moments, on the device


def replayed(make, **options):
    reference = compare.build("llama")[0].cuda().eval()
    model, ids = make(copy.deepcopy(reference), **options), torch.arange(3, 13, device="cuda").view(2, 5)
    settings = {"max_new_tokens": 7, "min_new_tokens": 7, "use_cache": True, "attention_mask": torch.ones_like(ids)}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        ours = model.generate(ids, cache_implementation="static", **settings)
    assert replay.call_count == 7 - 3
    torch.testing.assert_close(ours.logits, reference.generate(ids, **settings).logits, rtol=1e-3, atol=1e-4)


REPLAYS = {
    "uncompiled": (autotp.shard, {"tp": 2}),
    "stage 3": (autotp.shard, {"zero": 3}),
    "graph": (autotp.compile, {"tp": 2, "inductor": False}),
    "inductor": (autotp.compile, {"tp": 2}),
}


@pytest.mark.parametrize("case", REPLAYS)
def test_tokens_come_from_a_cuda_graph(ranks, case):
    make, options = REPLAYS[case]
    ranks(2, replayed, make, **options)


def generation_under_offload():
    reference = compare.build("llama")[0].cuda().eval()
    zero, ids = autotp.Zero(3, max_live_parameters=10), torch.arange(3, 35, device="cuda").view(2, 16)
    model = autotp.shard(copy.deepcopy(reference), zero=zero, offload="cpu", dtype=torch.bfloat16)
    settings = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (each.generate(ids.to(model.device), **settings).logits[0] for each in (model, reference))
    compare.assert_close(ours, theirs, tolerance=0.05)


def test_generation_that_gathers_each_weight_anew(ranks):
    ranks(2, generation_under_offload)


def own_loss_under_offload():
    reference, batch = compare.build("llama")
    model = autotp.shard(copy.deepcopy(reference), zero=3, offload="cpu", dtype=torch.bfloat16)
    for each in (model, reference):
        ids = batch["input_ids"].to(each.device)
        torch.nn.functional.cross_entropy(each(input_ids=ids).logits.flatten(0, 1).float(), ids.flatten()).backward()
    compare.assert_same_gradients(model, reference, 0.05)


def test_a_scripts_own_loss_in_bfloat16_under_offload(ranks):
    ranks(2, own_loss_under_offload)
