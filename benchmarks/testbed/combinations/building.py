"""The model, the options and the batches of one combination."""

import random

import peft
import torch
import transformers

import autotp
from autotp.core.mesh import local_device

from .. import compare, zoo
from .choices import CAN_BE_DEEPER, FLOAT8, OPTIONS, WITH_EXPERTS

BUCKETS = {
    None: {},
    "small": {"reduce_bucket_size": 3000, "allgather_bucket_size": 3000},
    "persistent": {"param_persistence_threshold": 200},
    "reused": {"max_reuse_distance": 1e9},
}
DTYPES = {None: None, "bfloat16": torch.bfloat16, "float16": autotp.Precision(torch.float16, loss_scale=256.0)}
DTYPES |= {recipe: autotp.Precision(torch.bfloat16, float8=recipe, float8_min_width=16) for recipe in FLOAT8}
OFFLOADS = {None: None, "optimizer": "cpu", "parameters": autotp.Offload("cpu", parameters="cpu")}
LONG_FORMS = {
    "zero": lambda case, model: autotp.Zero(case["zero"], group_size=case["group_size"], **BUCKETS[case["buckets"]]),
    "dtype": lambda case, model: DTYPES[case["dtype"]],
    "offload": lambda case, model: OFFLOADS[case["offload"]],
    "plan": lambda case, model: case["plan"] and _edited_plan(case, model),
    "example_inputs": lambda case, model: case["example_inputs"] and batch_of(case, step=0, micro=0, dp_rank=0),
}
ADAPTED = {"q_proj", "v_proj", "o_proj", "down_proj", "c_attn", "query", "value", "q", "v", "wo"}


def options_of(case, model):
    return {name: LONG_FORMS[name](case, model) if name in LONG_FORMS else case[name] for name in OPTIONS}


def _edited_plan(case, model):
    """Any plan must give the right numbers, so a third of the weights are left whole."""
    plan, generator = autotp.plan(model, case["tp"]), random.Random(case["seed"])
    for name in plan:
        if generator.random() < 1 / 3:
            plan[name] = "replicated"
    return plan


def task_of(case):
    return compare.TASKS.get(case["model"], "causal-lm")


def _config_of(case):
    name, width = case["model"], case["width"]
    heads, key_heads = map(int, case["heads"].split(" and "))
    config = zoo.config(name, task_of(case), heads, key_heads, case["vocabulary"], dropout=0.0)
    if name in WITH_EXPERTS:
        width += -width % 8  # torch's grouped product needs rows of whole 16 bytes
    changes = dict.fromkeys(("intermediate_size", "moe_intermediate_size", "d_ff", "n_inner"), width)
    changes |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), case["experts"])
    changes |= {"output_router_logits": True, "router_aux_loss_coef": 0.3, "initializer_range": 0.08}
    if case["dtype"]:  # a rounding could tip a router's choice or a ReLU, and no tolerance would cover that
        changes |= {"num_experts_per_tok": case["experts"], "dense_act_fn": "gelu"}
    if case["pp"] > 1 and name in CAN_BE_DEEPER and name != "t5":
        changes["num_hidden_layers"] = 4
    if name == "gemma3_text":
        config.sliding_window, config.final_logit_softcapping = 4, 5.0
    if task_of(case) == "causal-lm":
        changes["tie_word_embeddings"] = case["tied"]
    for key, value in changes.items():
        if getattr(config, key, None) is not None:
            setattr(config, key, value)
    return config


def model_of(case):
    torch.manual_seed(case["seed"])
    attention = {} if case["model"] == "t5" else {"attn_implementation": case["attention"]}
    auto = getattr(transformers, zoo.AUTO_CLASSES[task_of(case)])
    model = auto.from_config(_config_of(case), dtype=torch.float32, **attention).train()
    if case["checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": case["checkpointing"] == "reentrant"})
    if case["frozen"] == "lora":
        layers = {name.rpartition(".")[2] for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=sorted(layers & ADAPTED)))
    zoo.vary_constants(model)
    freeze(model, case, step=0)
    return model.to(local_device())


def freeze(model, case, step):
    parameters, generator = list(model.parameters()), random.Random(f"{case['seed']} {step}")
    if case["frozen"] == "changing" or (case["frozen"] == "some" and step == 0):
        for parameter in parameters:
            parameter.requires_grad_(generator.random() < 0.5)
        parameters[-2].requires_grad_(True)
    if case["frozen"] == "the first half" and step == 0:
        for parameter in parameters[: len(parameters) // 2]:
            parameter.requires_grad_(False)


def _length_of(case, step, dp_rank):
    lengths = {
        "same": case["length"],
        "changing": case["length"] + 3 * step,
        "one is short": 1 + case["seed"] % 4 if step == case["seed"] % 2 else case["length"],
        "each rank's own": case["length"] + 2 * dp_rank,
    }
    return lengths[case["lengths"]]


def batch_of(case, step, micro, dp_rank):
    generator = random.Random(f"{case['seed']} {step} {micro} {dp_rank}")
    rows, length, task = case["rows"], _length_of(case, step, dp_rank), task_of(case)

    def tokens(count):
        return torch.tensor([generator.choices(range(3, case["vocabulary"]), k=count) for _ in range(rows)])

    ids = tokens(length)
    if case["prompts"] == "shared":
        ids[1:, : length // 2] = ids[0, : length // 2]
    labels = ids.clone() if task == "causal-lm" else tokens(length + 2 * (task == "seq2seq"))
    batch = {"input_ids": ids, "labels": labels}
    if case["mask"] in ("right", "left"):
        kept = torch.tensor([[generator.randint(min(2, length), length)] for _ in range(rows)])
        mask = (torch.arange(length) < kept).long()
        batch["attention_mask"] = mask = mask.flip(1) if case["mask"] == "left" else mask
        if task != "seq2seq":
            labels[mask == 0] = -100
        if task == "causal-lm":  # what a position of padding predicts is arbitrary
            labels[:, 1:][mask[:, :-1] == 0] = -100
    if case["mask"] == "packed":
        cuts = [generator.randint(1, length) for _ in range(rows)]
        batch["position_ids"] = torch.tensor([[*range(cut), *range(length - cut)] for cut in cuts])
    if case["unlabelled"] and (rows > 1 or (task == "causal-lm" and (step + micro + dp_rank) % 2)):
        labels[-1] = -100
    batch = {name: tensor.to(local_device()) for name, tensor in batch.items()}
    return batch | ({"num_items_in_batch": float(rows * length), "use_cache": False} if task == "causal-lm" else {})
