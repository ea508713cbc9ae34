"""Large models, and the settings that NeMo AutoModel's performance summary and torchtitan's benchmark give on H100s."""

from typing import NamedTuple

import torch
import transformers

from autotp.planner.costs import choosing
from autotp.planner.costs.cluster import Cluster
from autotp.planner.costs.pricing import Costs


def _llama(layers, width, mlp, heads):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "num_attention_heads": heads}
    return transformers.LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192)


def _qwen(layers, width, expert, heads):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "moe_intermediate_size": expert, "head_dim": 128}
    return transformers.Qwen3MoeConfig(**sizes, num_attention_heads=heads, num_key_value_heads=4, num_experts=128)


def _kimi():
    sizes = {"n_routed_experts": 384, "num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840}
    return transformers.DeepseekV3Config(**sizes, first_k_dense_replace=1, n_group=1, topk_group=1)


class Published(NamedTuple):
    config: object
    devices: int
    length: int
    axes: dict | None  # the others are 1
    tokens_a_second: int | None  # on each GPU

    def has_axes(self, candidate):
        return all(getattr(candidate.setting, axis) == self.axes.get(axis, 1) for axis in ("tp", "cp", "ep", "pp"))


PUBLISHED = {
    "Llama-3 70B": Published(_llama(80, 8192, 28672, 64), 64, 8192, {"cp": 2}, 867),
    "Qwen3 30B-A3B": Published(_qwen(48, 2048, 768, 32), 8, 4096, {"ep": 8}, 12040),
    "Qwen3 235B-A22B": Published(_qwen(94, 4096, 1536, 64), 256, 4096, None, None),
    "DeepSeek-V3": Published(transformers.DeepseekV3Config(), 256, 4096, {"pp": 4, "ep": 64}, 1002),
    "Kimi K2": Published(_kimi(), 256, 4096, {"pp": 8, "ep": 32}, 924),
    "Llama-3.1 405B": Published(_llama(126, 16384, 53248, 128), 512, 8192, {"tp": 8, "pp": 8}, 128),
}


def empty_model(name):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(PUBLISHED[name].config).train()


H100_BYTES = 78 * 2**30  # what a process gets of its 80 GiB


def fitting(name, memory=80 * 10**9):
    """The settings that fit on such devices, the fastest first."""
    known = PUBLISHED[name]
    cluster = Cluster(known.devices, memory)
    ranked = choosing.candidates(Costs(empty_model(name), torch.bfloat16), cluster, choosing.Workload(1, known.length))
    return choosing.fitting(ranked, cluster)
