"""trl's trainers on CUDA tensors and NCCL, against the same classes in one plain process on a CPU."""

import contextlib
import copy
from unittest import mock

import pytest
import simulated_gpu
import torch
from scripts import SETTINGS

peft, trl = pytest.importorskip("peft"), pytest.importorskip("trl")
import trl_runs  # noqa: E402

pytestmark = [pytest.mark.gpu, trl_runs.needs_trl("1.16")]
SHORT = {"max_steps": 2, "eval_strategy": "no"}
LORA = {"peft_config": peft.LoraConfig(target_modules=["q_proj", "down_proj"])}
OPTIONS = {
    "tp": {"tp": 2},
    "offload": SETTINGS["offload"][1],
    "tp and offload": {"tp": 2, "zero": 2, "offload": "cpu"},  # the teacher stays on the GPU
}


@contextlib.contextmanager
def kernels_that_can_run():
    """Triton's interpreter cannot run trl's kernels, so a simulated device gets their forms in torch's ops."""
    with contextlib.ExitStack() as stack:
        for module in ("chunked_logprob", "chunked_divergence") if simulated_gpu.is_active() else ():
            stack.enter_context(mock.patch(f"trl.kernels.{module}._use_triton", lambda device: False))
        yield


def on_gpus(run, *args, **kwargs):
    """Results travel on the host. Also gives the kinds of device that the last of them was on."""
    with kernels_that_can_run():
        *results, last = run(*args, use_cpu=False, **kwargs)
    devices = {x.device.type for x in torch.utils._pytree.tree_leaves(last) if isinstance(x, torch.Tensor)}
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (*results, last)), devices


@pytest.mark.parametrize(
    ("name", "changes", "setting"),
    [
        pytest.param("Distillation", {}, "offload", id="distillation, offload"),
        pytest.param("Distillation", {}, "tp and offload", id="distillation, tp and offload"),
        pytest.param(
            "Distillation", {"two_teachers": True}, "offload", id="teachers", marks=trl_runs.needs_trl("1.20")
        ),
        pytest.param("DPO", {}, "offload", id="DPO, offload"),
        pytest.param("GRPO", {}, "tp and offload", id="GRPO, tp and offload"),
    ],
)
def test_a_trainer_follows_one_process(ranks, tmp_path, name, changes, setting):
    expected = trl_runs.run(name, tmp_path, **SHORT, **changes)
    dp = 2 // OPTIONS[setting].get("tp", 1)
    (ours, _), _ = ranks(2, on_gpus, trl_runs.on_ranks, name, tmp_path, dp, OPTIONS[setting], **SHORT, **changes)
    trl_runs.require_same_run(ours, expected)


@pytest.mark.parametrize(
    ("changes", "setting"),
    [
        pytest.param({}, "offload", id="weights"),
        pytest.param(LORA, "tp and offload", id="merged"),
        pytest.param(LORA | {"serves_adapters": True}, "offload", id="adapter", marks=trl_runs.needs_trl("1.21")),
    ],
)
def test_offloaded_weights_go_to_vllm_from_the_gpu(ranks, tmp_path, changes, setting):
    expected = trl_runs.run_with_vllm(tmp_path, **SHORT, **copy.deepcopy(changes))
    dp = 2 // OPTIONS[setting].get("tp", 1)
    (ours, devices), _ = ranks(2, on_gpus, trl_runs.run_with_vllm, tmp_path, dp, OPTIONS[setting], **SHORT, **changes)
    trl_runs.require_same_run(ours, expected)
    torch.testing.assert_close(ours[2], expected[2], rtol=1e-4, atol=1e-5)
    assert devices == {"cpu" if "serves_adapters" in changes else "cuda"}  # an adapter goes through a file
