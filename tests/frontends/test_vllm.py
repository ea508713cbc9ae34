"""What trl sends to vLLM, against what it sends from one plain process. A stand-in takes the server's place."""

import types
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from scripts import SETTINGS, llama, seeded
from testbed.ranks import as_under_torchrun
from trl.generation import vllm_generation
from trl_runs import VLLM, make, needs_trl, require_same_run, run_with_vllm, tokenizer, vllm_server

import autotp
from autotp.core.layout import Layout
from autotp.frontends.trainer import trl_support
from autotp.serving import reads

LORA = {"peft_config": peft.LoraConfig(target_modules=["q_proj", "down_proj"])}
SHORT = {"max_steps": 2, "eval_strategy": "no"}
SYNCS = {"weights": {}, "merged": LORA, "adapter": LORA | {"serves_adapters": True}}
QUICK = [("merged", "tp"), ("adapter", "tp")]


def run_noting_gathers(*args, **kwargs):
    """Also gives the names of the weights that were gathered while an adapter was saved."""
    names, stock = set(), vllm_generation.VLLMGeneration.sync_weights

    def sync_weights(self):
        with (
            mock.patch.object(Layout, "whole_from", autospec=True, side_effect=Layout.whole_from) as gather,
            mock.patch.object(reads, "fetch", side_effect=reads.fetch) as fetch,
        ):
            stock(self)
        names.update(call.args[0].layout.name for call in fetch.call_args_list)
        names.update(call.args[0].name for call in gather.call_args_list)

    with mock.patch.object(vllm_generation.VLLMGeneration, "sync_weights", sync_weights):
        return run_with_vllm(*args, **kwargs), names


@pytest.mark.parametrize(
    ("sync", "setting"),
    [
        pytest.param(
            sync,
            setting,
            marks=[*[pytest.mark.slow] * ((sync, setting) not in QUICK), *[needs_trl("1.21")] * (sync == "adapter")],
        )
        for sync in SYNCS
        for setting in ("tp", "offload")
    ],
)
def test_the_server_gets_one_process_s_weights(ranks, tmp_path, sync, setting):
    world, options = SETTINGS[setting]
    expected = run_with_vllm(tmp_path, **SYNCS[sync], **SHORT)
    (ours, gathered), _ = ranks(
        world, run_noting_gathers, tmp_path, world // options.get("tp", 1), options, **SYNCS[sync], **SHORT
    )
    require_same_run(ours, expected)
    assert len(ours[2]) == 2 and {type(weight) for weight in ours[2][1].values()} == {torch.Tensor}
    torch.testing.assert_close(ours[2], expected[2], rtol=1e-4, atol=1e-5)
    assert gathered and all("lora_" in name for name in gathered) == (sync == "adapter")


def quantized_weights(folder, name, options, device):
    torchao = pytest.importorskip("torchao.quantization") if name == "int8" else None
    config = (
        transformers.TorchAoConfig(torchao.Int8WeightOnlyConfig())
        if torchao
        else transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=name)
    )
    plain = transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    expected = {key: _widened(weight) for key, weight in plain.named_parameters()}
    model = autotp.from_pretrained(folder, quantization_config=config, **options)
    model = seeded(
        lambda: peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    )
    layer = model.get_submodule("model.model.layers.0.self_attn.q_proj")
    a, b = (autotp.get_full_param(half["default"].weight) for half in (layer.lora_A, layer.lora_B))
    expected["model.layers.0.self_attn.q_proj.weight"] += b @ a
    packed = layer.base_layer.weight
    sent = synced(model, device)
    assert layer.base_layer.weight is packed
    if dist.get_rank() == 0:
        torch.testing.assert_close(sent, [expected])


def _widened(weight):
    if getattr(weight, "quant_state", None):
        return pytest.importorskip("bitsandbytes").functional.dequantize_4bit(weight.data, weight.quant_state)
    return weight.dequantize() if hasattr(weight, "qdata") else weight.detach()


def synced(model, device):
    """What the server gets in one sync."""
    state = types.SimpleNamespace(deepspeed_plugin=None)
    mesh = model._autotp.context.mesh
    accelerator = types.SimpleNamespace(
        is_main_process=mesh.rank == 0, state=state, device=device, mesh=mesh, wait_for_everyone=dist.barrier
    )
    with vllm_server() as server, mock.patch.object(vllm_generation, "broadcast_object_list", lambda *_, **__: [False]):
        generation = vllm_generation.VLLMGeneration(model, accelerator, tokenizer(), mode="server")
        trl_support.serve_vllm(types.SimpleNamespace(vllm_generation=generation, accelerator=accelerator))
        generation.sync_weights()
    return server.syncs


@needs_trl("1.20")
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("nf4", "tp"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("int8", "stage 3"), ("fp4", "offload")]),
    ],
)
def test_a_quantized_base_is_sent_widened(ranks, tmp_path, name, setting):
    pytest.importorskip("torchao" if name == "int8" else "bitsandbytes")
    seeded(lambda: llama(hidden_size=128, intermediate_size=128, num_hidden_layers=1)).save_pretrained(tmp_path)
    world, options = SETTINGS[setting]
    ranks(world, quantized_weights, tmp_path, name, options, torch.device("cpu"))


def ranks_in_transfer(folder):
    """From version 0.33 on, vLLM's own engine sends the weights."""
    names = "NCCLTrainerWeightTransferEngine NCCLTrainerInitInfo HTTPVLLMWeightSyncClient _TrainerWeightSource get_ip"
    engine = {name: mock.Mock() for name in names.split()}
    with vllm_server() as server, as_under_torchrun():
        vars(server).update(base_url="", _preserved=[], get_world_size=lambda: 1, close_communicator=lambda: None)
        trainer = make("GRPO", folder, options={"tp": 2}, **VLLM)
        with mock.patch.multiple(vllm_generation, create=True, is_vllm_available=lambda **_: True, **engine):
            trainer.vllm_generation.sync_weights()
    assert trainer.vllm_generation.accelerator.process_index == 0
    return engine["NCCLTrainerInitInfo"].call_args.kwargs["rank"]


@needs_trl("1.20")
def test_only_one_rank_of_a_tp_group_is_the_sender(ranks, tmp_path):
    assert ranks(2, ranks_in_transfer, tmp_path) == [0, 1]
